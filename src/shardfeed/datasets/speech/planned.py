"""What both kinds of plan work out for their rows, before any step starts."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from shardfeed import _native
from shardfeed.datasets.batches import BadRow, Batch
from shardfeed.datasets.speech.fields import BatchLayout, SpeechFields
from shardfeed.datasets.speech.labels import Transcripts, at_speed, tasks_of
from shardfeed.datasets.speech.payloads import RowPayloads
from shardfeed.datasets.speech.rows import UtteranceRows
from shardfeed.datasets.user_code import Failure


class RowLabels:
    """Each row's labels as int64 bytes, or None if it has too many or its tokenizer failed.

    Rows are named by their places in the plan.
    """

    def __init__(self, utterances: UtteranceRows, fields: SpeechFields) -> None:
        self._utterances = utterances
        self._wanted = fields.has_labels
        self.labels: list[bytes | None] = [b""] * len(utterances)
        self.failures: dict[int, Failure] = {}
        self._tasks = utterances.collect(tasks_of) if self._wanted else []

    def encode(self, texts: Mapping[str, list]) -> None:
        """Tokenize all rows but those with maps, whose transcripts are not final yet."""
        for group in self._utterances.groups:
            if not group.family.has_maps:
                self.encode_some(texts, group.places.tolist())

    def encode_some(self, texts: Mapping[str, list], places: Sequence[int]) -> None:
        """Tokenize some rows of one family."""
        settings = self._utterances[places[0]][0].settings
        if settings.labeler is None or not self._wanted:
            return
        columns = texts["transcripts"], texts["languages"], self._tasks
        labels, failures = settings.labeler.encode(
            Transcripts._make([column[place] for place in places] for column in columns),
            lambda number: texts["utterance_ids"][places[number]],
            fast=not settings.decodes,  # beside decoding, any tokenizer is fast enough
        )
        for place, ids in zip(places, labels, strict=True):
            self.labels[place] = ids
        self.failures.update({places[number]: failure for number, failure in failures.items()})

    def of(self, places: slice) -> list[bytes | None] | None:
        return self.labels[places] if self._wanted else None

    def bad_rows(self, places: slice) -> list[BadRow]:
        if not self.failures:
            return []
        failed = filter(self.failures.__contains__, range(places.start, places.stop))
        return [self.failures[place].bad_row(place - places.start) for place in failed]

    def count_unscored(self, places: slice) -> None:
        """Count the rows with too many labels, as their batch is handed over."""
        if None not in self.labels[places]:
            return
        for place in range(places.start, places.stop):
            real = self._utterances.rows.sample_ids[place] >= 0
            if real and self.labels[place] is None and place not in self.failures:
                (corpus, settings, _), row = self._utterances[place]
                assert settings.labeler is not None
                settings.labeler.count_unscored(row, corpus.table.ids[row])


class PlannedRows:
    """The rows of some steps, with their texts and labels, and ready for the kernel."""

    def __init__(
        self,
        layout: BatchLayout,
        utterances: UtteranceRows,
        payloads: RowPayloads,
        ranges: _native.Ranges,
    ) -> None:
        self.layout = layout
        self.utterances = utterances
        self.payloads = payloads
        self.ranges = ranges
        self.lengths = payloads.kernel_rows["kept"]  # as planned; audio may prove shorter
        self.has_maps = np.zeros(len(utterances), bool)
        everything = any(group.family.has_maps for group in utterances.groups)
        self.texts = layout.fields.texts(utterances, everything)
        for _, (_, settings, has_maps), places, _ in utterances.groups:
            self.has_maps[places] = has_maps
            if settings.augmentation.speeds and (texts := self.texts.get("transcripts")):
                for place in places.tolist():
                    texts[place] = at_speed(texts[place], utterances.speeds[place])
        self.labels = RowLabels(utterances, layout.fields)
        self.labels.encode(self.texts)
        left_to_python = [*self.labels.failures, *np.flatnonzero(self.has_maps).tolist()]
        self._for_kernel = payloads.for_kernel(ranges, layout.treatments, left_to_python)

    def places(self, step: int) -> slice:
        return slice(*self.utterances.rows.bounds[step : step + 2])

    def width(self, places: slice) -> int:
        return self.layout.width(int(self.lengths[places].max()))

    def job(
        self, places: slice, width: int, value_size: int, preface: np.ndarray, memory: np.ndarray
    ) -> _native.SpeechJob:
        """A job that fills `memory` with `preface`, and then with the mels or waveforms."""
        ids = "\0".join(self.texts["utterance_ids"][places]).encode(errors="surrogateescape")
        shape = self.layout.bands, width, value_size
        return _native.SpeechJob(
            self._for_kernel, places.start, places.stop, *shape, ids, preface, memory
        )

    def values(
        self,
        step: int,
        lengths: np.ndarray,
        width: int,
        bad: Collection[int],
        mask_memory: np.ndarray | None = None,
    ) -> Batch:
        """One step's fields, with None in place of the mels or waveforms."""
        fields, rows, places = (
            self.layout.fields,
            self.utterances.rows.step(step),
            self.places(step),
        )
        texts = {name: values[places] for name, values in self.texts.items()}
        batch = fields.values(rows, texts, self.labels.of(places), lengths, bad)
        if "attention_mask" in batch:
            batch["attention_mask"] = fields.attention_mask(rows, lengths, width, mask_memory)
        return batch
