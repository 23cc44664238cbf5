"""Builds the indexes that `mels.py` describes, a chunk or a shard at a time."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from shardfeed._errors import DataError
from shardfeed._progress import progress
from shardfeed.formats.speech import shards as reading
from shardfeed.formats.speech.arrays import Strings, StringsWriter, group_by, scratch_array
from shardfeed.formats.speech.manifests import MelRows, read_rows
from shardfeed.formats.speech.references import Reference
from shardfeed.formats.speech.sources import Folder, MelShard, MelSource
from shardfeed.formats.speech.table_writer import ColumnsWriter, TableWriter, numbered
from shardfeed.storage.files import File
from shardfeed.storage.indexes import Index, IndexWriter


def write_rows(
    writer: IndexWriter,
    sources: Sequence[MelSource],
    columns: Mapping[str, str],
    skip_missing: bool = False,
) -> None:
    """The table of utterances, and the shard that each row names."""
    table, members = TableWriter(writer), StringsWriter(writer, "member")
    references: list[Reference] = []
    numbers: dict[tuple[int, str | None], int] = {}
    for source, rows in _all_rows(sources, columns, False, skip_missing):
        count = len(rows.ids)
        table.append(rows.ids, rows.transcripts, rows.languages)
        members.append(pa.repeat("", count) if rows.members is None else rows.members)

        paths: dict[str | None, int] = {None: 0} if rows.shards is None else {}
        shard = np.zeros(count, int) if rows.shards is None else numbered(rows.shards, paths)
        for path, first in zip(paths, np.unique(shard, return_index=True)[1], strict=True):
            if numbers.setdefault((source, path), len(references)) == len(references):
                named = path is not None and rows.members is not None
                name = rows.members[first].as_py() if rows.members is not None and named else None
                references.append(Reference(source, path, name))
        writer.append("shard", np.array([numbers[source, p] for p in paths])[shard], np.int32)
    if not len(table):
        raise DataError(f"{sources[0]} lists no utterances. Check that it is the right file.")
    table.finish()
    writer.facts["shards"] = references


def write_columns(
    writer: IndexWriter,
    sources: Sequence[MelSource],
    columns: Mapping[str, str],
    skip_missing: bool,
) -> None:
    """The sources' other columns."""
    others = ColumnsWriter(writer)
    for _, rows in _all_rows(sources, columns, True, skip_missing):
        others.append(len(rows.ids), rows.others)
    others.finish()


def write_places(
    writer: IndexWriter, rows: Index, shards: Sequence[MelShard | None], skip_missing: bool
) -> None:
    """Where each utterance's values lie in its shard, and their shape. A missing one has zeros."""
    count = len(rows["shard"])
    order, bounds = group_by(writer, rows["shard"], len(shards))
    ids, members = Strings(rows, "id"), Strings(rows, "member").arrow()
    types = {"offset": np.int64, "frames": np.int32, "layout": np.uint8}
    if any(isinstance(shard, Folder) for shard in shards):
        types["name_number"] = np.int64
    arrays = {name: scratch_array(writer, name, count, dtype) for name, dtype in types.items()}
    names = StringsWriter(writer, "name")

    def look(number: int) -> tuple[np.ndarray, np.ndarray, pa.Array | None]:
        shard, own = shards[number], order[bounds[number] : bounds[number + 1]]
        if shard is None:
            return own, np.zeros((len(own), 4), np.int64), None
        known = bool(members[own[0]].as_py())
        wanted = (members if known else ids.arrow()).take(own)
        if isinstance(shard, File):
            return own, reading.in_tar(shard, wanted, skip_missing), None
        files = wanted if known else reading.names_in_folder(shard, wanted, skip_missing)
        return own, reading.in_folder(shard, files, skip_missing), files

    bands, example = 0, ""
    with progress("Indexing shards", count, "utterances") as advance:
        looks = reading.in_threads(look, range(len(shards)))
        for shard, (own, headers, files) in zip(shards, looks, strict=True):
            present = np.flatnonzero(headers[:, 3])
            if len(present) and not bands:
                bands, example = int(headers[present[0], 1]), f"{ids[own[present[0]]]!r} in {shard}"
            if len(odd := present[headers[present, 1] != bands]):
                raise DataError(
                    f"{shard}: {ids[own[odd[0]]]!r} has {headers[odd[0], 1]} bands, but {example} "
                    f"has {bands}. Store every array as [bands, frames], and make them all with "
                    "one recipe."
                )
            for name, place in (("offset", 0), ("frames", 2), ("layout", 3)):
                arrays[name][own] = headers[:, place]
            if files is not None:
                arrays["name_number"][own] = names.count + np.arange(len(own))
                names.append(files)
            advance(len(own))
    for name, array in arrays.items():
        writer.append(name, array, array.dtype)
    writer.facts.update(bands=bands, digest=hashlib.sha256(arrays["frames"].data).hexdigest()[:32])


def _all_rows(
    sources: Sequence[MelSource], columns: Mapping[str, str], with_others: bool, skip_missing: bool
) -> Iterator[tuple[int, MelRows]]:
    total = sum(source.size if isinstance(source, File) else 1 for source in sources)
    with progress("Listing utterances", total) as advance:
        for number, source in enumerate(sources):
            for rows in read_rows(source, columns, advance, with_others, skip_missing):
                yield number, rows
