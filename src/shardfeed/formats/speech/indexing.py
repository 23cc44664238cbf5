"""Builds the indexes that `corpus.py` describes, a chunk or a shard at a time."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfeed._errors import DataError
from shardfeed._progress import progress
from shardfeed.formats.speech import shards as reading
from shardfeed.formats.speech.arrays import Strings, StringsWriter, group_by, scratch_array
from shardfeed.formats.speech.manifests import Listed, read_rows
from shardfeed.formats.speech.sources import Folder, Reference, Shard, Source
from shardfeed.storage.files import File
from shardfeed.storage.indexes import Index, IndexWriter, digest


def write_rows(writer: IndexWriter, sources: Sequence[Source], columns: Mapping[str, str]) -> None:
    """What the sources say of each utterance."""
    ids, transcripts, members = (StringsWriter(writer, n) for n in ("id", "transcript", "member"))
    languages: dict[str, int] = {}
    references: list[Reference] = []
    numbers: dict[tuple[int, str | None], int] = {}
    # One hash an array, so that the result does not depend on where batches end.
    hashes = [hashlib.sha256() for _ in range(5)]
    for source, rows in _all_rows(sources, columns, None):
        language = _codes(rows.labels, languages)
        arrays = (*ids.append(rows.ids), *transcripts.append(rows.transcripts), language)
        for running, array in zip(hashes, arrays, strict=True):
            running.update(array.data)
        blank = pc.binary_length(pc.utf8_trim_whitespace(rows.transcripts)).to_numpy() == 0
        writer.append("language", language, np.int32)
        writer.append("blank", blank, np.bool_)
        members.append(pa.repeat("", len(blank)) if rows.members is None else rows.members)

        paths: dict[str | None, int] = {None: 0} if rows.shards is None else {}
        shard = np.zeros(len(blank), int) if rows.shards is None else _codes(rows.shards, paths)
        for path, first in zip(paths, np.unique(shard, return_index=True)[1], strict=True):
            if numbers.setdefault((source, path), len(references)) == len(references):
                named = path is not None and rows.members is not None
                name = rows.members[first].as_py() if rows.members is not None and named else None
                references.append(Reference(source, path, name))
        writer.append("shard", np.array([numbers[source, p] for p in paths])[shard], np.int32)
    if not ids.count:
        raise DataError(f"{sources[0]} lists no utterances. Check that it is the right file.")
    writer.facts.update(
        languages=[*languages],
        shards=references,
        digest=digest([[running.hexdigest() for running in hashes], [*languages]]),
    )


def write_labels(
    writer: IndexWriter, sources: Sequence[Source], columns: Mapping[str, str], column: str
) -> None:
    """Each utterance's value in another column."""
    values: dict[str, int] = {}
    for _, rows in _all_rows(sources, columns, column):
        writer.append("codes", _codes(rows.labels, values), np.int32)
    writer.facts["values"] = [*values]


def write_places(writer: IndexWriter, rows: Index, shards: Sequence[Shard]) -> None:
    """Where each utterance's values lie in its shard, and their shape."""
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
        known = bool(members[own[0]].as_py())
        wanted = (members if known else ids.arrow()).take(own)
        if isinstance(shard, File):
            return own, reading.in_tar(shard, wanted), None
        files = wanted if known else reading.names_in_folder(shard, wanted)
        return own, reading.in_folder(shard, files), files

    bands = 0
    with progress("Indexing shards", count, "utterances") as advance:
        looks = reading.in_threads(look, range(len(shards)))
        for shard, (own, headers, files) in zip(shards, looks, strict=True):
            bands = bands or int(headers[0, 1])
            if len(odd := np.flatnonzero(headers[:, 1] != bands)):
                raise DataError(
                    f"{shard}: {ids[own[odd[0]]]!r} has {headers[odd[0], 1]} bands, but "
                    f"{ids[order[0]]!r} in {shards[0]} has {bands}. Store every array as "
                    "[bands, frames], and make them all with one recipe."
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
    sources: Sequence[Source], columns: Mapping[str, str], label: str | None
) -> Iterator[tuple[int, Listed]]:
    total = sum(source.size if isinstance(source, File) else 1 for source in sources)
    with progress("Listing utterances", total) as advance:
        for number, source in enumerate(sources):
            for rows in read_rows(source, columns, advance, label):
                yield number, rows


def _codes(values: pa.Array, numbers: dict) -> np.ndarray:
    """Number the values as they first appear, carrying on from `numbers`."""
    encoded = values.dictionary_encode()
    own = [numbers.setdefault(value, len(numbers)) for value in encoded.dictionary.to_pylist()]
    codes: np.ndarray = np.array(own, np.int32)[encoded.indices.to_numpy()]
    return codes
