"""The speech side of `map`: unpacks rows into samples, and takes back what the maps return."""

from collections.abc import Collection, Mapping

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.datasets import collation
from shardfeed.datasets.base import Sample
from shardfeed.datasets.batches import BadRow, Batch, Call
from shardfeed.datasets.speech.encoding import packed
from shardfeed.datasets.speech.fields import TEXT_FIELDS, label_fields
from shardfeed.datasets.speech.planned import PlannedRows
from shardfeed.datasets.speech.rows import SourceFamily
from shardfeed.datasets.user_code import mapped

_OUR_KEYS = ("audio", "mel", "labels", *TEXT_FIELDS)  # a column of such a name is left out


class MappedStep:
    """Maps one step's rows. It writes their new texts and labels into those of the plan."""

    def __init__(self, planned: PlannedRows, step: int) -> None:
        self._utterances = planned.utterances
        self._rows = planned.utterances.rows.step(step)
        self._places = planned.places(step)
        self._texts = planned.texts
        self._labels = planned.labels
        self._fields = planned.layout.fields
        self._added: list[Sample | None] = [None] * len(self._rows.sample)
        self._returned_labels = False  # by a map of a source without a tokenizer

    def run(self, call: Call, signals: dict[int, np.ndarray]) -> list[BadRow]:
        """Replace `signals`, which are by row, with the mapped ones. Bad rows are removed."""
        begin = self._places.start
        given = self._unpack(signals)
        keys = [sample and {*sample} for sample in given]  # a map may add to its argument
        results, bad = mapped(call, self._rows, given)
        to_encode: dict[SourceFamily, list[int]] = {}
        for row, (sample, known) in enumerate(zip(results, keys, strict=True)):
            if sample is not None and known is not None:
                signals[row] = self._signal(begin + row, sample, signals[row])
                self._take_texts(begin + row, sample)
                self._added[row] = {k: v for k, v in sample.items() if k not in {*known, "labels"}}
                if not self._take_labels(begin + row, sample):
                    to_encode.setdefault(self._utterances[begin + row][0], []).append(begin + row)
        for places in to_encode.values():
            self._labels.encode_some(self._texts, places)
        bad += self._labels.bad_rows(self._places)
        for one in bad:
            signals.pop(one.row, None)
        return bad

    def new_fields(self, bad: Collection[int]) -> Batch:
        """The keys that the maps added."""
        added = [None if row in bad else sample for row, sample in enumerate(self._added)]
        batch = collation.new_fields(added, ())
        if taken := [name for name in batch if name in self._fields.names]:
            raise ConfigError(
                f"A map returned the key {taken[0]!r}, which is also one of the loader's fields. "
                "Give it another name, or leave that field out of fields=."
            )
        if self._returned_labels and "labels" not in self._fields.names:
            pairs = zip(self._labels.labels[self._places], self._rows.real, strict=True)
            kept = [
                ids if real and row not in bad else b"" for row, (ids, real) in enumerate(pairs)
            ]
            batch["labels"] = label_fields([ids or b"" for ids in kept])["labels"]
        return batch

    def _unpack(self, signals: Mapping[int, np.ndarray]) -> list[Sample | None]:
        begin = self._places.start
        samples: list[Sample | None] = [None] * len(self._rows.sample)
        for _, (corpus, settings, has_maps), places, in_corpus in self._utterances.groups:
            own = np.isin(places - begin, [*signals]) & has_maps
            if not own.any():
                continue
            # Not a second name for the transcript, as a change to that would have no effect.
            paths = [name for name, ours in corpus.table.renamed.items() if ours == "audio"]
            ours = (*_OUR_KEYS, "speed") if settings.augmentation.speeds else _OUR_KEYS
            names = [name for name in (*paths, *corpus.table.column_names) if name not in ours]
            columns = {name: corpus.table.column(name).take(in_corpus[own]) for name in names}
            for number, place in enumerate(places[own].tolist()):
                samples[place - begin] = {
                    "audio" if settings.decodes else "mel": signals[place - begin],
                    **{key: self._texts[name][place] for key, name in TEXT_FIELDS.items()},
                    "speed": float(self._utterances.speeds[place]),
                    **{name: values[number] for name, values in columns.items()},
                }
        return samples

    def _signal(self, place: int, sample: Sample, before: np.ndarray) -> np.ndarray:
        key = "audio" if before.ndim == 1 else "mel"
        if sample.get(key) is None:
            raise self._error(place, f"no {key!r}", "Return the whole sample")
        try:
            signal = np.asarray(sample[key])
        except (TypeError, ValueError, RuntimeError):
            signal = np.array(None)
        if signal.dtype.kind != "f" or signal.ndim != before.ndim:
            found = f"{key!r} of type {signal.dtype} and shape {signal.shape}"
            raise self._error(place, found, f"Return floats, shaped like {before.shape}")
        if signal.shape[:-1] != before.shape[:-1] or signal.shape[-1] > before.shape[-1]:
            raise self._error(
                place,
                f"{key!r} of shape {signal.shape} in place of {before.shape}",
                "It may get shorter but not grow, as batches are planned from the lengths. To slow "
                "audio down use augment(speeds=), and to pad it use the Loader's pad_to",
            )
        with np.errstate(over="ignore"):  # the kernel reports what is too large
            return np.ascontiguousarray(signal, np.float32)

    def _take_texts(self, place: int, sample: Sample) -> None:
        for key, name in TEXT_FIELDS.items():
            if not isinstance(text := sample.get(key, self._texts[name][place]), str):
                raise self._error(place, f"{repr(text)[:60]} as {key!r}", "Return a string")
            self._texts[name][place] = text
        for name in self._fields.columns:
            if name in sample and name not in _OUR_KEYS:
                self._texts[name][place] = sample[name]

    def _take_labels(self, place: int, sample: Sample) -> bool:
        """Whether the row needs no tokenizer now."""
        labeler = self._utterances[place][0].settings.labeler
        if sample.get("labels") is None:
            if labeler is None:
                self._fields.refuse_labels("neither is there one nor did a map return 'labels'")
            return labeler is None
        ids = packed(sample["labels"], "A map's 'labels'")
        self._labels.labels[place] = labeler.limited(ids) if labeler else ids
        self._returned_labels |= labeler is None
        return True

    def _error(self, place: int, returned: str, remedy: str) -> ConfigError:
        return ConfigError(
            f"For {self._utterances.describe(place)}, a map returned {returned}. {remedy}."
        )
