"""Reads every spectrogram and decodes every clip, without the cache, which could hide a change."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from shardfeed import _native, audio
from shardfeed._errors import DataError
from shardfeed.datasets.audit import Audit, FileReading, Kind
from shardfeed.formats.speech.arrays import scratch_folder
from shardfeed.formats.speech.corpus import SpeechCorpus
from shardfeed.formats.speech.opening import find_speech
from shardfeed.formats.speech.paths import public
from shardfeed.formats.speech.payload import StoredAudio, StoredMels, advised
from shardfeed.formats.speech.sources import Reading, SpeechSource
from shardfeed.storage.arrays import group_by
from shardfeed.storage.files import File
from shardfeed.storage.indexes import IndexWriter

_INFINITY = {2: 0x7C00, 4: 0x7F80_0000, 8: 0x7FF0_0000_0000_0000}  # its bits, by a float's size
_CHECKS = 1024  # into which the clips are divided
_CLIP_BYTES = 1 << 17  # what a clip counts for in the progress bar


def check_files(audit: Audit, paths: Sequence[str], arguments: Mapping[str, Any]) -> None:
    """Queue the checks. `arguments` are those of `sf.utterances`; without a split, all are read."""
    reading = Reading(
        columns=arguments.get("columns") or {},
        root=arguments.get("root"),
        options=arguments.get("storage_options"),
        split=arguments.get("split") or "all",
        durations=arguments.get("durations", "check"),
        skip_missing=True,
        transcripts=arguments.get("transcripts", True),
        single_pass=True,
    )

    def report(path: str, error: DataError) -> None:
        audit.report("missing", path, str(error))

    for path in paths:
        with audit.watching(public(path), "missing"):
            found = find_speech(path, reading, report=report)
            _queue(audit, cast(Sequence[SpeechSource], found.sources), reading, found.is_chosen)


def _queue(audit: Audit, sources: Sequence[SpeechSource], reading: Reading, chosen: bool) -> None:
    if not sources:
        return
    try:
        corpus = SpeechCorpus(sources, reading, chosen)
    except DataError as error:
        if len(sources) == 1:
            audit.report("corrupt", sources[0], str(error))
            return
        middle = len(sources) // 2  # so that the sound ones are still checked
        _queue(audit, sources[:middle], reading, chosen)
        _queue(audit, sources[middle:], reading, chosen)
        return
    payload = corpus.payload
    for rows, kind, message in payload.faults:
        audit.report(cast(Kind, kind), payload.path(rows[0]), message)
    if isinstance(payload, StoredAudio):
        audit.count(files=len(payload.archives), bytes=sum(one.size for one in payload.archives))
        count = min(len(corpus), _CHECKS)
        for number in range(count):
            part = range(len(corpus) * number // count, len(corpus) * (number + 1) // count)
            check = partial(_decode, audit, payload, part)
            audit.queue((sources[0].path, number), sources[0].path, len(part) * _CLIP_BYTES, check)
        return
    assert isinstance(payload, StoredMels)
    for file in (source.files[0] for source in sources if source.is_manifest):
        audit.queue(file, file.path, file.size, FileReading(audit, file).finish)
    with scratch_folder() as scratch:  # a manifest may have 10^8 rows, so they are sorted in a file
        writer = IndexWriter(scratch)
        order, bounds = group_by(writer, payload.locations.numbers, len(payload.shards))
    for shard, begin, end in zip(payload.shards, bounds, bounds[1:], strict=False):
        if shard is not None:
            key = (sources[0].path, int(begin)) if audit.is_queued(shard) else shard
            check = partial(_check_shard, audit, payload, order[begin:end])
            audit.queue(key, shard.path, shard.size if isinstance(shard, File) else 0, check)


def _decode(audit: Audit, payload: StoredAudio, part: range) -> None:
    rows = np.array(part)
    for row in rows[~(payload.missing(rows) | payload.locations.table.marked(rows))].tolist():
        try:
            payload.clip(row).decode(audio.RATE)
        except audio.AudioError as error:
            kind: Kind = "bad audio" if payload.file(row) else "missing member"
            audit.report(kind, payload.path(row), f"{payload.place(row)}: {advised(error)}")
        except DataError as error:
            audit.report("missing member", payload.path(row), str(error))
        audit.count(utterances=1)
        audit.advance(_CLIP_BYTES)


def _check_shard(audit: Audit, payload: StoredMels, rows: np.ndarray) -> None:
    """A tar is read once from front to back, which also gives its checksum."""
    tar = payload.shards[payload.locations.numbers[rows[0]]]
    rows = rows[~payload.missing(rows)]
    audit.count(utterances=len(rows))
    if isinstance(tar, File):
        reading = FileReading(audit, tar)
        for row in rows[np.unique(payload.extents(rows).offset, return_index=True)[1]].tolist():
            _check_values(audit, payload, row, reading)
        reading.finish()
        return
    for row in rows.tolist():
        with audit.watching(payload.path(row)):
            reading = FileReading(audit, payload.loose_files(np.array([row]))[0])
            _check_values(audit, payload, row, reading)
            reading.finish()


def _check_values(audit: Audit, payload: StoredMels, row: int, reading: FileReading) -> None:
    rows = np.array([row])
    _, [offset], [size], _ = payload.extents(rows)
    width = int(payload.layouts(rows)[0]) % _native.FRAME_MAJOR
    # As integers, since NumPy is slow at float16.
    bits = np.frombuffer(reading.read(int(offset), int(size)), f"<u{width}")
    magnitudes = bits & bits.dtype.type(2 ** (8 * width - 1) - 1)
    if count := np.count_nonzero(magnitudes >= bits.dtype.type(_INFINITY[width])):
        path, name = payload.path(row), payload.locations.table.ids[row]
        audit.report(
            "not finite",
            path,
            f"{path}: {name}.mel.npy holds NaN or infinity in {count:,} of {len(bits):,} values. "
            "Write it again, or remove its row.",
        )
