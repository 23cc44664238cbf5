"""Turns rows of utterances into batches.

Python plans and tokenizes, and one native job per batch reads, decodes and normalises. For stored
mels that job is all there is (`mel_plan.py`). Audio and maps wrap it in a Python job
(`python_plan.py`), which makes the rows that the kernel cannot.
"""

import itertools
from functools import partial

import numpy as np

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Batcher, BatchOptions, Located, Piece, Plan, Rows
from shardfeed.datasets.speech.fields import SpeechFields, check_alike
from shardfeed.datasets.speech.layout import BatchLayout
from shardfeed.datasets.speech.mel_plan import MelPlan
from shardfeed.datasets.speech.payloads import PayloadFiles, RowPayloads
from shardfeed.datasets.speech.planned import PlannedRows
from shardfeed.datasets.speech.python_plan import PythonSpeechPlan
from shardfeed.datasets.speech.rows import SourceFamily, Sources, UtteranceRows
from shardfeed.datasets.user_code import Maps


class SpeechBatcher(Batcher):
    """The batcher of `Utterances`."""

    unit = "frames"

    def __init__(self, sources: Sources, options: BatchOptions, maps: Maps | None) -> None:
        if options.fold_to is not None:
            raise ConfigError("fold_to is for windows of tokens, not for speech. Leave it out.")
        check_alike(sources, options.pad_to)
        self.user_code = maps
        self._names = [*sources]
        self._selections = [source.selection for source in sources.values()]
        numbers: dict[SourceFamily, int] = {}
        families = [source.family for source in sources.values()]
        self._family_numbers = np.array([numbers.setdefault(f, len(numbers)) for f in families])
        self._families = [*numbers]

        self._files = PayloadFiles(self._families)
        self.files = self._files.set
        fields = SpeechFields(options.fields, sources, self._families)
        self._layout = BatchLayout(fields, self._families, options)
        # Only decoding tells the true length of audio, and whether it can be scored.
        measured = fields.wants(fields.signal_names.lengths, "attention_mask", "scored")
        self._in_python = bool(maps) or (self._files.decodes and (fields.has_signal or measured))

        # Few, as tokenizing and fetching them all delays the first batch.
        self.rows_per_plan = 128 if self._files.decodes else 512
        size = sum(s.frames * s.corpus.payload.mean_bytes_per_frame for s in self._selections)
        self.row_bytes = int(size // max(1, sum(len(s.rows) for s in self._selections)))

    def locate(self, rows: Rows) -> Located:
        utterances = self._trace(rows)
        read = self._in_python or self._layout.fields.has_signal
        payloads = RowPayloads(self._files, utterances, read)
        return Located(payloads.extents, partial(self._plan, utterances, payloads))

    def explain(self, rows: Rows) -> list[Piece]:
        utterances, pieces = self._trace(rows), []
        for begin, end in itertools.pairwise(rows.bounds):
            for place in range(begin, end):
                (corpus, *_), row = utterances[place]
                source, sample = self._names[rows.source[place]], int(rows.sample_ids[place])
                path, offset = corpus.payload.path(row), corpus.payload.first_frame(row)
                frames = int(utterances.frames[place])
                pieces.append(Piece(place - begin, source, sample, path, offset, frames))
        return pieces

    def _trace(self, rows: Rows) -> UtteranceRows:
        return UtteranceRows(rows, self._selections, self._families, self._family_numbers)

    def _plan(
        self, utterances: UtteranceRows, payloads: RowPayloads, ranges: _native.Ranges
    ) -> Plan:
        planned = PlannedRows(self._layout, utterances, payloads, ranges)
        return PythonSpeechPlan(planned) if self._in_python else MelPlan(planned)
