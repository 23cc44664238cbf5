"""The texts and labels of a plan's rows: as planned, and as decoding and maps leave them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.audio.decoding import DURATION_SLACK
from shardfeed.audio.features import FRAMES_PER_SECOND
from shardfeed.datasets.base import Sample
from shardfeed.datasets.batches import BadRow, Batch, Call
from shardfeed.datasets.speech.encoding import packed
from shardfeed.datasets.speech.fields import TEXT_FIELDS, SpeechFields
from shardfeed.datasets.speech.labels import Labels, Transcripts
from shardfeed.datasets.speech.packing import joined
from shardfeed.datasets.speech.payloads import RowPayloads
from shardfeed.datasets.speech.rows import UtteranceSource
from shardfeed.datasets.speech.whisper import moved, spoils_timestamps, without_start
from shardfeed.datasets.user_code import Failure, Mapped, Maps
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.order.seeds import stream_seeds

_OUR_KEYS = ("audio", "mel", "labels", *TEXT_FIELDS)  # a column of such a name is left out


class SpeechMaps(Maps):
    """The map stage of utterances. `PlannedRows.map` takes the labels that a map returns."""

    def _new_keys(self, given: Any, sample: Sample) -> list[str]:
        return [key for key in sample if key not in given and key != "labels"]


class PlannedRows:
    """The rows of some steps, with their texts and labels, and ready for the kernel.

    A *place* counts rows from the first of them, and a *row* from the start of its step. A row has
    one *clip*, unless it is packed.
    """

    def __init__(self, fields: SpeechFields, payloads: RowPayloads, ranges: _native.Ranges) -> None:
        self.fields, self.payloads, self.ranges = fields, payloads, ranges
        self.clips = clips = payloads.utterances
        self.rows, firsts = clips.batch_rows, clips.starts[:-1]
        # As planned; audio may prove shorter.
        self.lengths = np.add.reduceat(payloads.kernel_rows["kept"], firsts)
        self.excluded = np.logical_or.reduceat(clips.excluded, firsts)
        self._groups = [
            (one, np.flatnonzero(np.bincount(clips.owners[places])))
            for one, places, _ in clips.groups
        ]
        self.has_maps, self._is_packed, self._is_timed, is_late = np.zeros((4, len(firsts)), bool)
        self._texts = fields.texts(clips, any(family.has_maps for family, _ in self._groups))
        self._tasks = clips.collect(UtteranceTable.tasks) if fields.has_labels else []
        for family, places in self._groups:
            settings = family.settings
            self.has_maps[places], self._is_packed[places] = family.has_maps, bool(settings.packing)
            is_late[places] = family.has_maps or bool(settings.packing and settings.decodes)
        self._clip_texts = self._texts.get("transcripts", [])
        for clip in np.flatnonzero(clips.speeds != 1).tolist() if self._clip_texts else ():
            self._clip_texts[clip] = moved(self._clip_texts[clip], speed=clips.speeds[clip])
        if self._is_packed.any():
            self._join_clips()
        self._labels: list[Labels | np.generic] = [b""] * len(firsts)
        self.tokenize(np.flatnonzero(~is_late))  # the transcripts of the others are not final yet
        left = self.has_maps | self.excluded | [type(ids) is Failure for ids in self._labels]
        left = left[clips.owners]
        self._for_kernel = payloads.for_kernel(ranges, fields.treatments, left, clips.starts)

    def places(self, step: int) -> slice:
        return slice(*self.rows.bounds[step : step + 2])

    def width(self, places: slice) -> int:
        return self.fields.width(int(self.lengths[places].max()))

    def source(self, place: int) -> UtteranceSource:
        return self.clips[self.clips.starts[place]][0]

    def describe(self, place: int) -> str:
        clips = self.clips.of_row(place)
        others = clips.stop - clips.start - 1
        return self.clips.describe(clips.start) + f" and {others} packed after it" * bool(others)

    def job(
        self, places: slice, width: int, preface: np.ndarray, memory: np.ndarray, value_size: int
    ) -> _native.SpeechJob:
        """A job that fills `memory` with `preface`, and then with the signal."""
        ids = "\0".join(map(_name, self._texts["utterance_ids"][places]))
        shape, names = (self.fields.bands, width, value_size), ids.encode(errors="surrogateescape")
        return _native.SpeechJob(
            self._for_kernel, places.start, places.stop, *shape, names, preface, memory
        )

    def values(
        self,
        step: int,
        lengths: np.ndarray,
        width: int,
        bad: Iterable[BadRow],
        mask_memory: np.ndarray | None = None,
    ) -> Batch:
        """One step's fields, with None in place of the signal."""
        fields, places, rows = self.fields, self.places(step), self.rows.step(step)
        values: Batch = {name: texts[places] for name, texts in self._texts.items()}
        if fields.is_packed:  # a source that is not has lists of one
            for name in ("utterance_ids", *fields.columns):
                pairs = zip(values[name], self._is_packed[places].tolist(), strict=True)
                values[name] = [own if is_list else [own] for own, is_list in pairs]
        else:
            values |= {name: fields.column_field(name, values[name]) for name in fields.columns}
        values |= {"source_ids": rows.source_ids, "sample_ids": rows.sample_ids}
        values[fields.lengths_name] = lengths
        if "seeds" in fields.names:
            values["seeds"] = rows.seeds_field
        if fields.has_labels:
            scored = self.counted(places, bad)
            values |= fields.label_fields(self._labels[places], scored, values["languages"])
        if "attention_mask" in fields.names:
            values["attention_mask"] = fields.mask(lengths, rows.real, width, mask_memory)
        return {name: values.get(name) for name in fields.names}

    def counted(self, places: slice, bad: Iterable[BadRow]) -> np.ndarray:
        """False for a step's filler rows, excluded rows and bad rows."""
        counted: np.ndarray = (self.rows.sample_ids[places] >= 0) & ~self.excluded[places]
        counted[[one.row for one in bad]] = False
        return counted

    def count_excluded(self, places: slice) -> int:
        """The utterances in a step's excluded rows."""
        hidden = self.excluded[places] & (self.rows.sample_ids[places] >= 0)
        return int(np.diff(self.clips.starts[places.start : places.stop + 1])[hidden].sum())

    def failed_rows(self, places: slice) -> list[BadRow]:
        """Those on which the tokenizer failed."""
        labels = enumerate(self._labels[places])
        return [ids.bad_row(row) for row, ids in labels if type(ids) is Failure]

    def count_unscored(self, places: slice) -> None:
        """Count the rows with too many labels, as their batch is handed over."""
        for place, ids in enumerate(self._labels[places], places.start):
            if ids is None and self.rows.sample_ids[place] >= 0:
                for clip in range(*self.clips.starts[place : place + 2]):
                    source, row = self.clips[clip]
                    assert source.settings.labeler is not None
                    source.settings.labeler.count_unscored(row, source.corpus.table.ids[row])

    def tokenize(self, chosen: np.ndarray) -> None:
        """Make the labels of the rows at these places."""
        for family, own in self._groups if self.fields.has_labels else ():
            places = own[np.isin(own, chosen) & ~self.excluded[own]].tolist()
            settings, texts = family.settings, self._texts
            if places and settings.labeler:
                columns = texts["transcripts"], texts["languages"], self._tasks
                labels = settings.labeler.encode(
                    Transcripts._make([column[place] for place in places] for column in columns),
                    [_name(texts["utterance_ids"][place]) for place in places],
                    fast=not settings.decodes,  # beside decoding, any tokenizer is fast enough
                )
                for place, ids in zip(places, labels, strict=True):
                    self._labels[place] = ids

    def place_clips(self, step: int, samples: Mapping[int, Any]) -> list[BadRow]:
        """Finish the texts of a step's packed audio, given each row's clips' true `samples`.

        A row is bad if more would be cut off its end than off a single clip's.
        """
        begin, placed, bad = self.places(step).start, [], []
        for row, counts in samples.items():
            place, settings = begin + row, self.source(begin + row).settings
            if not (settings.packing and settings.decodes):
                continue
            own = self.clips.of_row(place)
            kept = self.payloads.kernel_rows["kept"][own].sum()
            room = settings.frames_in(kept) / FRAMES_PER_SECOND
            ends = np.cumsum(counts) / settings.sample_rate
            if len(ends) > 1 and (excess := ends[-1] - room) > DURATION_SLACK:
                message = (
                    f"{self.describe(place)}: together they are {excess:.2f} s longer than their "
                    'stated durations allow. Pass durations="measure" to sf.utterances.'
                )
                bad.append(BadRow(row, message))
            elif self._clip_texts:
                self._join_transcripts(place, own, np.minimum(ends, room).tolist())
                placed.append(place)
        if placed:
            self.tokenize(np.array(placed)[~self.has_maps[placed]])
        return bad

    def map(self, step: int, call: Call, signals: dict[int, np.ndarray]) -> Mapped:
        """Run one step's maps. Their results replace its texts, labels and `signals`, by row."""
        begin = self.places(step).start
        mapped: Mapped = call((self.rows.step(step), self._samples(step, signals)))
        mapped.check_keys(self.fields.names)
        unlabeled = []
        for row, sample in enumerate(mapped.made):
            if sample is not None:
                signals[row] = self._mapped_signal(begin + row, sample, signals[row])
                self._check_timestamps(begin + row, sample)
                self._take_texts(begin + row, sample)
                if not self._take_labels(begin + row, sample):
                    unlabeled.append(begin + row)
        self.tokenize(np.array(unlabeled, np.int64))
        return mapped

    def new_fields(self, added: Batch, places: slice, bad: Sequence[BadRow]) -> Batch:
        """The keys that a step's maps have added, blank in bad rows and excluded rows."""
        for values in added.values():
            for row in (*(one.row for one in bad), *np.flatnonzero(self.excluded[places])):
                values[row] = 0 if isinstance(values, np.ndarray) else None
        labels, fields = self._labels[places], self.fields
        is_given = any(isinstance(one, np.generic) or one for one in labels)
        if is_given and not (fields.tokenizes or fields.wants("labels")):
            made = fields.label_fields(labels, self.counted(places, bad), [])
            return added | {"labels": made["labels"]}
        return added

    def _join_clips(self) -> None:
        """Turn the texts of clips into those of rows. A packed row's ids and columns are lists."""
        clips, firsts = self.clips, self.clips.starts[:-1].tolist()
        owns = [*map(slice, firsts, clips.starts[1:].tolist())]
        self._tasks = [self._tasks[first] for first in firsts] if self._tasks else []
        for name, values in self._texts.items():
            listed = (self._is_packed & (name not in ("languages", "transcripts"))).tolist()
            pairs = zip(owns, listed, strict=True)
            self._texts[name] = [values[own if is_list else own.start] for own, is_list in pairs]
        draws = (stream_seeds(self.rows.seeds, "timestamps") >> 10) / 2**53  # from 0 up to 1
        ends = clips.frames.cumsum()
        ends = ((ends - (ends - clips.frames)[firsts][clips.owners]) / FRAMES_PER_SECOND).tolist()
        for (_, settings, *_), places in self._groups:
            if not (packing := settings.packing):
                continue
            self._is_timed[places] = draws[places] < packing.timestamps
            for place in places.tolist() if self._clip_texts else ():
                self._join_transcripts(place, owns[place], ends[owns[place]])
            if self.fields.pad_to and settings.decodes:
                # Clips that are a little longer than stated may use the padding.
                room = settings.values_in(min(self.fields.pad_to, packing.frames))
                several = places[np.diff(clips.starts)[places] > 1]
                last = clips.starts[several + 1] - 1
                self.payloads.kernel_rows["kept"][last] += room - self.lengths[several]

    def _join_transcripts(self, place: int, clips: slice, ends: list[float]) -> None:
        """`ends` are those of the row's clips, in seconds."""
        texts, language = self._clip_texts[clips], self._texts["languages"][place]
        text = joined(texts, language, [0, *ends], self._is_timed[place])
        self._texts["transcripts"][place] = text

    def _samples(self, step: int, signals: Mapping[int, np.ndarray]) -> Sequence[Sample | None]:
        """What a step's maps are given: None for a row that has no maps, or no signal."""
        begin, end = self.rows.bounds[step : step + 2]
        samples: list[Sample | None] = [None] * (end - begin)
        for (corpus, settings, has_maps, *_), clips, in_corpus in self.clips.groups:
            own = np.isin(self.clips.owners[clips] - begin, [*signals]) & has_maps
            if not own.any():
                continue
            # Not a second name for the transcript, as a change to that would have no effect.
            paths = [name for name, ours in corpus.table.renamed.items() if ours == "audio"]
            ours = (*_OUR_KEYS, "speed") if settings.augmentation.speeds else _OUR_KEYS
            names = [name for name in (*paths, *corpus.table.column_names) if name not in ours]
            columns = {name: corpus.table.column(name).take(in_corpus[own]) for name in names}
            runs = np.unique(self.clips.owners[clips[own]], return_index=True, return_counts=True)
            for place, first, count in zip(*(run.tolist() for run in runs), strict=True):
                which = slice(first, first + count) if settings.packing else first
                samples[place - begin] = {
                    "audio" if settings.decodes else "mel": signals[place - begin],
                    **{key: self._texts[name][place] for key, name in TEXT_FIELDS.items()},
                    "speed": float(self.clips.speeds[self.clips.starts[place]]),
                    **{name: values[which] for name, values in columns.items()},
                }
        return samples

    def _mapped_signal(self, place: int, sample: Sample, before: np.ndarray) -> np.ndarray:
        key = "audio" if before.ndim == 1 else "mel"
        if sample.get(key) is None:
            raise self._map_error(place, f"no {key!r}", "Return the whole sample")
        try:
            signal = np.asarray(sample[key])
        except (TypeError, ValueError, RuntimeError):
            signal = np.array(None)
        if signal.dtype.kind != "f" or signal.ndim != before.ndim:
            found = f"{key!r} of type {signal.dtype} and shape {signal.shape}"
            raise self._map_error(place, found, f"Return floats, shaped like {before.shape}")
        if signal.shape[:-1] != before.shape[:-1] or signal.shape[-1] > before.shape[-1]:
            raise self._map_error(
                place,
                f"{key!r} of shape {signal.shape} in place of {before.shape}",
                "It may get shorter but not grow, as batches are planned from the lengths. To slow "
                "audio down use augment(speeds=), and to pad it use the Loader's pad_to",
            )
        with np.errstate(over="ignore"):  # the kernel reports what is too large
            return np.ascontiguousarray(signal, np.float32)

    def _check_timestamps(self, place: int, sample: Sample) -> None:
        before, after = self._texts["transcripts"][place], sample.get("transcript")
        if not isinstance(after, str) or sample.get("labels") is not None:
            return
        if spoils_timestamps(before, after, self._is_timed[place]):
            raise self._map_error(
                place,
                f"the transcript {after[:60]!r}, which has lost timestamps of {before[:60]!r}",
                'Change only the text between them: re.split(r"(<\\|.*?\\|>)", transcript) gives '
                "that at its even places",
            )

    def _take_texts(self, place: int, sample: Sample) -> None:
        for key, name in TEXT_FIELDS.items():
            before = self._texts[name][place]
            if not isinstance(text := sample.get(key, before), kind := type(before)):
                remedy = "Return a string" if kind is str else "Return a list"
                raise self._map_error(place, f"{repr(text)[:60]} as {key!r}", remedy)
            self._texts[name][place] = text
        for name in self.fields.columns:
            if name in sample and name not in _OUR_KEYS:
                self._texts[name][place] = sample[name]

    def _take_labels(self, place: int, sample: Sample) -> bool:
        """Whether the map has returned any."""
        labeler = self.source(place).settings.labeler
        if sample.get("labels") is None:
            if labeler is None:
                self.fields.refuse_labels("neither is there one nor did a map return 'labels'")
            return False
        if getattr(given := sample["labels"], "ndim", None) == 0 or isinstance(given, int | float):
            number: Any = np.asarray(given)[()]
            if number.dtype.kind not in "biuf" or not np.isfinite(number):
                raise self._map_error(place, f"{given!r} as 'labels'", "Return a finite number")
            self._labels[place] = number
            return True
        ids = without_start(packed(sample["labels"], "A map's 'labels'"))
        self._labels[place] = labeler.limited(ids) if labeler else ids
        return True

    def _map_error(self, place: int, returned: str, remedy: str) -> ConfigError:
        return ConfigError(f"For {self.describe(place)}, a map returned {returned}. {remedy}.")


def _name(ids: str | list[str]) -> str:
    """Of a row, in messages."""
    return ids if isinstance(ids, str) else " + ".join(ids)
