"""Decodes all audio as a loader would, where a loader would stop at the first bad clip."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from shardfeed._errors import DataError
from shardfeed.config.settings import located
from shardfeed.config.sources import SourceConfig
from shardfeed.datasets.batches import Batcher, BatchOptions, Rows
from shardfeed.datasets.speech.dataset import Utterances, utterances
from shardfeed.inspection.speech_splits import audio_sources, named_splits
from shardfeed.inspection.verify.audit import Audit

_READING = {"columns", "root", "sample_rate", "storage_options"}
_ANY_LENGTH = 2**31 - 1  # frames
_CHECKS = 1024  # into which the rows are divided


def audio_checks(audit: Audit, source: SourceConfig, path: str, shown: str) -> None:
    arguments: dict[str, Any] = source.arguments(_READING)
    with located(source.place), audit.watching(shown):
        paths = [part for parts in named_splits(source, [path]).values() for part in parts]
        speech = utterances(paths, skip_missing=True, max_frames=_ANY_LENGTH, **arguments)
        table, payload = speech._corpus.table, speech._corpus.payload
        manifests = {one.path for one in audio_sources(source, path) if one.is_listed}
        damaged: Counter[str] = Counter()  # records that cannot be read, by manifest
        for row in speech._selection.left_out("missing").tolist():
            if (file := payload.path(row)) in manifests:
                damaged[file] += 1
                continue
            message = f"The audio of {table.ids[row]!r} is missing or broken in {file}."
            audit.report("missing member", file, f"{message} Restore it, or remove its row.")
        for file, count in damaged.items():
            message = f"{count:,} of the records of {file} cannot be read."
            audit.report("corrupt", file, f"{message} `shardfeed inspect` names the first line.")
        batcher = speech._batcher({"default": speech}, BatchOptions(("audio", "audio_lengths")))
        audit.count(files=len(payload.archives), bytes=sum(one.size for one in payload.archives))
        for samples in np.array_split(np.arange(len(speech)), min(len(speech), _CHECKS)):
            frames = payload.frames(speech._selection.rows[samples]).sum()
            size = int(frames * payload.mean_bytes_per_frame)
            check = partial(_decode, audit, speech, batcher, samples)
            audit.queue((shown, int(samples[0])), shown, size, check)


def _decode(audit: Audit, speech: Utterances, batcher: Batcher, samples: np.ndarray) -> None:
    payload = speech._corpus.payload
    for sample in samples.tolist():
        row = int(speech._selection.rows[sample])
        path = payload.path(row)
        try:
            for bad in batcher.run(Rows.single(sample)).bad_rows():
                audit.report("bad audio", path, bad.message)
        except DataError as error:
            audit.report("missing member", path, str(error))
        audit.count(utterances=1)
        audit.advance(int(payload.frames(np.array([row]))[0] * payload.mean_bytes_per_frame))
