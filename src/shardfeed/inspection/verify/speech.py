"""Checks mel shards member by member. It uses no cached index, which could hide a change."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardfeed import _native
from shardfeed.config.settings import located
from shardfeed.config.sources import SourceConfig
from shardfeed.datasets.speech.dataset import checked_columns
from shardfeed.formats.speech import sources as speech
from shardfeed.formats.speech.arrays import Strings, group_by
from shardfeed.formats.speech.indexing import write_rows
from shardfeed.formats.speech.manifests import read_rows
from shardfeed.formats.speech.references import Reference
from shardfeed.formats.speech.shards import find_members, mel_files, scan_tar
from shardfeed.formats.speech.sources import MEL_SUFFIX, Folder, MelShard
from shardfeed.inspection.speech_splits import is_audio
from shardfeed.inspection.verify.audio import audio_checks
from shardfeed.inspection.verify.audit import Audit, FileReading
from shardfeed.storage.files import File
from shardfeed.storage.indexes import Index, IndexWriter
from shardfeed.storage.paths import resolve

_INFINITY = {2: 0x7C00, 4: 0x7F80_0000, 8: 0x7FF0_0000_0000_0000}  # its bits, by a float's size


class _Wanted(NamedTuple):
    """What a manifest lists of one shard."""

    names: Strings  # ids, or if `are_files` the names of files
    rows: np.ndarray
    are_files: bool

    def take(self) -> pa.Array:
        return self.names.arrow().take(self.rows)


def speech_checks(audit: Audit, source: SourceConfig) -> None:
    options, root = source.settings.get("storage_options"), source.settings.get("root")
    with located(source.place):
        columns = checked_columns(source.settings.get("columns", {}))
    bands = _Bands(audit)
    audit.afterwards.append(bands.judge)

    def queue_shards_of(manifest: File) -> None:
        for reference, wanted in _listed(audit, manifest, columns):
            with audit.watching(reference.path, "missing"):
                [shard] = speech.locate_shards([reference], [manifest], root, options)
                assert shard is not None  # only `skip_missing` gives None
                check = partial(_check_shard, audit, shard, wanted, bands)
                audit.queue((manifest, reference), shard.path, _size(shard), check)

    for path in source.paths:
        found: list[speech.MelSource] = []
        with audit.watching(shown := resolve(path, options)[1], "missing"):
            if is_audio(source, path):
                audio_checks(audit, source, path, shown)
            else:
                found = speech.find_sources(path, options)
        for one in (one for one in found if not audit.is_queued(one)):
            if isinstance(one, File) and speech.is_manifest(one):
                audit.queue(one, one.path, one.size, FileReading(audit, one).finish)
                with audit.watching(one):
                    queue_shards_of(one)
            else:
                check = partial(_check_described, audit, one, columns, bands)
                audit.queue(one, one.path, _size(one), check)


def _size(shard: MelShard) -> int:
    return shard.size if isinstance(shard, File) else 0


def _listed(
    audit: Audit, manifest: File, columns: Mapping[str, str]
) -> Iterator[tuple[Reference, _Wanted]]:
    """By way of arrays on disk, as a manifest may have a hundred million rows in any order."""
    folder = audit.scratch()
    writer = IndexWriter(folder / "rows")
    write_rows(writer, [manifest], columns)
    writer.finish("rows", [manifest])
    rows = Index(folder / "rows")
    references = [Reference(*fields) for fields in rows.facts["shards"]]
    order, bounds = group_by(IndexWriter(folder / "order"), rows["shard"], len(references))
    for reference, begin, end in zip(references, bounds, bounds[1:], strict=False):
        are_files = reference.first_file is not None
        names = Strings(rows, "member" if are_files else "id")
        yield reference, _Wanted(names, order[begin:end], are_files)


class _Bands:
    """The band count of most spectrograms is taken for right."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._seen: list[tuple[str, Counter[int], dict[int, str]]] = []

    def add(self, shard: MelShard, found: list[tuple[str, int]]) -> None:
        examples = {bands: name for name, bands in reversed(found)}
        self._seen.append((shard.path, Counter(bands for _, bands in found), examples))

    def judge(self) -> None:
        totals = sum((counts for _, counts, _ in self._seen), Counter[int]())
        usual = max(sorted(totals), key=totals.__getitem__, default=0)
        for path, counts, examples in self._seen:
            for bands in sorted(counts.keys() - {usual}):
                self._audit.report(
                    "corrupt",
                    path,
                    f"{path}: {counts[bands]:,} of its spectrograms, such as {examples[bands]}, "
                    f"have {bands} bands, and most have {usual}. Make them all with one recipe.",
                )


def _check_described(
    audit: Audit, shard: MelShard, columns: Mapping[str, str], bands: _Bands
) -> None:
    with audit.watching(shard):
        for _ in read_rows(shard, columns, lambda size: None):
            audit.advance(0)
    _check_shard(audit, shard, None, bands)


def _check_shard(audit: Audit, shard: MelShard, wanted: _Wanted | None, bands: _Bands) -> None:
    found: list[tuple[str, int]] = []
    if isinstance(shard, Folder):
        found += _check_folder(audit, shard, wanted)
    else:
        reading = FileReading(audit, shard)
        with audit.watching(shard):
            found += _check_tar(audit, shard, wanted, reading)
        reading.finish()
    bands.add(shard, found)
    audit.count(utterances=len(found))


def _check_tar(
    audit: Audit, tar: File, wanted: _Wanted | None, reading: FileReading
) -> Iterator[tuple[str, int]]:
    members = scan_tar(tar)
    for number in _chosen(audit, tar, wanted, members.keys):
        name = _text(members.keys[number]) + MEL_SUFFIX
        header, fault = members.headers[number].tolist(), _text(members.faults[number])
        if _check_mel(audit, tar, f"{tar}: {name}", header, fault, reading):
            yield name, header[1]


def _check_folder(
    audit: Audit, folder: Folder, wanted: _Wanted | None
) -> Iterator[tuple[str, int]]:
    if wanted is None:
        names = [name for name in folder.names if name.endswith(MEL_SUFFIX) and name[0] != "."]
    elif wanted.are_files:
        names = [os.fsdecode(name) for name in wanted.take().to_pylist()]
    else:
        names = [*mel_files(folder)]
        keys = pa.array(
            [os.fsencode(name[: -len(MEL_SUFFIX)]) for name in names], pa.large_binary()
        )
        names = [names[number] for number in _chosen(audit, folder, wanted, keys)]
    for name in names:
        with audit.watching(path := f"{folder}/{name}"):
            if (file := folder.file(name)) is None:
                message = f"{path} is missing. Restore it, or remove its row."
                audit.report("missing member", folder, message)
                continue
            head = file.read(0, min(file.size, _native.LONGEST_MEL_HEADER))
            header, fault = _native.mel_header(head, file.size)
            reading = FileReading(audit, file)
            if _check_mel(audit, file, path, [*header], fault.decode(errors="replace"), reading):
                yield name, header[1]
            reading.finish()


def _chosen(audit: Audit, shard: MelShard, wanted: _Wanted | None, keys: pa.Array) -> list[int]:
    """The members in use, in the order in which they are stored."""
    if wanted is None:
        return [*range(len(keys))]
    chosen = find_members(shard, ids := wanted.take(), keys)
    for place in np.flatnonzero(chosen < 0):
        audit.report(
            "missing member",
            shard,
            f"{shard} has no {_text(ids[place])}{MEL_SUFFIX}, which the manifest lists. Restore "
            "the shard, or remove that row.",
        )
    return np.unique(chosen[chosen >= 0]).tolist()


def _check_mel(
    audit: Audit, file: File, name: str, header: list[int], fault: str, reading: FileReading
) -> bool:
    """Returns whether it is a spectrogram at all."""
    remedy = "Write it again, or remove its row."
    if fault:
        audit.report("corrupt", file, f"{name} {fault}. {remedy}")
        return False
    offset, bands, frames, layout = header
    width = layout % _native.FRAME_MAJOR
    # As integers, since NumPy is slow at float16.
    bits = np.frombuffer(reading.read(offset, bands * frames * width), f"<u{width}")
    magnitudes = bits & bits.dtype.type(2 ** (8 * width - 1) - 1)
    if int(magnitudes.max(initial=0)) >= _INFINITY[width]:
        count = np.count_nonzero(magnitudes >= bits.dtype.type(_INFINITY[width]))
        message = f"{name} holds NaN or infinity in {count:,} of {len(bits):,} values. {remedy}"
        audit.report("not finite", file, message)
    return True


def _text(value: pa.Scalar) -> str:
    return str(value.as_py().decode(errors="replace"))
