"""What both kinds of plan work out for their rows, before any step starts."""

from collections.abc import Collection

import numpy as np

from shardfeed import _native
from shardfeed.datasets.batches import Batch
from shardfeed.datasets.speech.labeling import RowLabels
from shardfeed.datasets.speech.layout import BatchLayout
from shardfeed.datasets.speech.payloads import RowPayloads
from shardfeed.datasets.speech.rows import UtteranceRows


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
        for group in utterances.groups:
            self.has_maps[group.places] = group.family.has_maps
        self.texts = layout.fields.texts(utterances, everything=bool(self.has_maps.any()))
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
