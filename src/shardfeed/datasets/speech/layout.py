"""What all batches of one loader have in common."""

from collections.abc import Sequence

import numpy as np

from shardfeed.datasets.batches import BatchOptions
from shardfeed.datasets.speech.fields import SpeechFields
from shardfeed.datasets.speech.rows import SourceFamily


class BatchLayout:
    """The fields of a batch, and the shape and type of its mels or waveforms.

    The kernel sees a waveform as a spectrogram of one band, whose width counts samples.
    """

    def __init__(
        self, fields: SpeechFields, families: Sequence[SourceFamily], options: BatchOptions
    ) -> None:
        self.fields = fields
        self._settings = families[0].settings  # all agree on what is used of it
        self._pad_to, self._pad_multiple = options.pad_to, options.pad_multiple
        self.bands = self._settings.bands or 1
        self.dtype = self._settings.dtype
        self.treatments = tuple(family.settings.treatment() for family in families)

    def width(self, longest: int) -> int:
        """The last axis of a batch whose longest row has this many frames or samples."""
        if self._pad_to is None and self._pad_multiple in (None, 1):
            return longest
        frames = self._pad_to or rounded_up(self.frames_in(longest), self._pad_multiple or 1)
        return int(self._settings.values_in(frames))

    def frames_in(self, values: int) -> int:
        return int(self._settings.frames_in(values))

    def signal_fields(self, memory: np.ndarray, count: int, width: int) -> dict[str, np.ndarray]:
        """The fields that are the mels or waveforms at the start of `memory`."""
        own = self.fields.signal_names
        shape = (count, self.bands, width) if self._settings.bands else (count, width)
        names = [name for name in (own.signal, own.for_hf) if name in self.fields.names]
        return {name: np.ndarray(shape, self.dtype, memory) for name in names}


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
