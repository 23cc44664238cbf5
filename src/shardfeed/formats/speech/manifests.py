"""The rows of a source: a manifest's, or those that a shard's .txt and .json files give.

Only the building of an index imports this.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfeed import _native
from shardfeed._errors import ConfigError, DataError, spelt
from shardfeed.formats.speech.corpus import MEL_COLUMNS, OR_SKIP_MISSING, TEXT_COLUMNS
from shardfeed.formats.speech.shards import scan_tar
from shardfeed.formats.speech.sources import (
    MEL_SUFFIX,
    Folder,
    MelShard,
    MelSource,
    has_tar_header,
    is_manifest,
    stem,
)
from shardfeed.formats.speech.table_writer import OtherColumns, columns_of
from shardfeed.formats.tables import LINE, Column, Table
from shardfeed.storage.files import File, for_each

_NOT_WITH_AUDIO = "If it is audio, open it apart from the mels; sf.mix can join the two."
_PIECE = 1 << 14
_Advance = Callable[[int], None]


class MelRows(NamedTuple):
    """Some rows, as Arrow arrays without nulls."""

    ids: pa.Array
    transcripts: pa.Array
    languages: pa.Array
    shards: pa.Array | None  # paths as written; None if the source is the shard
    members: pa.Array | None  # files' names or tar members' keys, if they are known
    others: OtherColumns  # empty unless they were asked for


def read_rows(
    source: MelSource,
    columns: Mapping[str, str],
    advance: _Advance,
    with_others: bool = False,
    skip_missing: bool = False,
) -> Iterator[MelRows]:
    """`columns` maps our names to the source's."""
    if isinstance(source, File) and is_manifest(source):
        yield from _from_manifest(source, columns, advance, with_others)
    else:
        yield from _from_shard(source, columns, with_others, skip_missing)
        advance(source.size if isinstance(source, File) else 1)


def _from_manifest(
    file: File, columns: Mapping[str, str], advance: _Advance, with_others: bool
) -> Iterator[MelRows]:
    if file.name.endswith(".npy") or has_tar_header(file):
        raise ConfigError(
            f"{file} is not a manifest. Give a tar under a name that ends in .tar, and "
            "spectrograms by their folder."
        )
    theirs = {name: columns.get(name, name) for name in MEL_COLUMNS}
    table = Table(file, theirs.values())
    found = {name for name in theirs if table.find(theirs[name])}
    place = next((name for name in ("shard_path", "mel_path") if name in found), None)
    needed = ["transcript", *(["segment_id"] if place != "mel_path" else [])]
    for name in (*needed, *(name for name in theirs if name in columns)):
        if name not in found:
            raise _no_column(table, name, theirs[name])
    wanted = {
        "segment_id": Column([theirs["segment_id"]], "key", required=False),
        "transcript": Column([theirs["transcript"]]),
        "language": Column([theirs["language"]], "key", required=False),
    }
    if place:
        wanted[place] = Column([theirs[place]], "key")
    keys = [name for name in ("segment_id", place) if name in found]
    taken = {table.find(theirs[name]) for name in TEXT_COLUMNS}
    others = [
        n for n in table.names if with_others and n not in taken and table.names.count(n) == 1
    ]
    kept = {f"other {name}": Column([name], "value") for name in others}
    for batch in table.read(wanted | kept, advance):
        batch = _complete_rows(table, batch, [*wanted], keys, theirs)
        rows = {name: batch[name].fill_null("") for name in wanted}
        if not len(ids := rows["segment_id"]):
            continue
        members = None
        if place is None:  # the index of the shard that has its name
            shards = pa.repeat(stem(file.name) + ".tar", len(ids))
        else:
            shards = pc.replace_substring(rows[place], "\\", "/")
            refuse_secrets(file, shards.unique() if place == "shard_path" else shards)
        if place == "mel_path":
            members = pc.replace_substring_regex(shards, "^.*/", "")
            shards = pc.replace_substring_regex(shards, "/?[^/]*$", "", max_replacements=1)
            if "segment_id" not in found:
                ids = pc.replace_substring_regex(members, r"(\.mel)?\.npy$", "")
        arrays = {name: batch[f"other {name}"] for name in others}
        rest = OtherColumns(arrays, typed=table.format != "csv")
        yield MelRows(ids, rows["transcript"], rows["language"], shards, members, rest)


def _complete_rows(
    table: Table,
    batch: pa.RecordBatch,
    names: Sequence[str],
    keys: Sequence[str],
    theirs: Mapping[str, str],
) -> pa.RecordBatch:
    """The batch, less the rows that have nothing in the columns `names`. All have the `keys`."""
    empty = {name: pc.binary_length(batch[name]).fill_null(0).to_numpy() == 0 for name in names}
    keep = ~np.logical_and.reduce([*empty.values()])
    for key in keys:
        if len(lacking := np.flatnonzero(empty[key] & keep)):
            raise DataError(
                f"{table.where(batch[LINE][lacking[0]].as_py())}: {theirs[key]!r} is empty. "
                "Fill it in, or remove the row."
            )
    return batch if keep.all() else batch.filter(keep)


def refuse_secrets(manifest: object, paths: pa.Array) -> None:
    """Raise for URLs with a login or a query, because the index would keep them."""
    if pc.any(pc.match_substring_regex(paths, r"://([^/]*@|[^/:]*:[^/]*/.*@|.*\?)")).as_py():
        raise DataError(
            f"{manifest} names files by URLs with a login or a query, which may be secret. Write "
            "plain paths there, and pass credentials in storage_options or in the URL of root=."
        )


def _no_column(table: Table, ours: str, theirs: str) -> DataError:
    remedy = f'Name the right one with columns={{"{ours}": ...}}.'
    if table.find("audio_filepath", "file_name") or (table.find("path") and table.find("sentence")):
        remedy += f" {_NOT_WITH_AUDIO}"
    return DataError(f"{table.file} has no column {theirs!r}, only {spelt(table.names)}. {remedy}")


def _from_shard(
    shard: MelShard, columns: Mapping[str, str], with_others: bool, skip_missing: bool
) -> Iterator[MelRows]:
    read_side: Callable[[str], bytes]
    if isinstance(shard, Folder):
        keys = [name[: -len(MEL_SUFFIX)] for name in shard.names if name.endswith(MEL_SUFFIX)]
        sides: Any = set(shard.names)

        def read_side(name: str) -> bytes:
            return file.read() if (file := shard.file(name)) else b""
    else:
        try:
            members = scan_tar(shard, with_sides=True)
        except _native.BrokenTar as error:
            if not skip_missing:
                raise DataError(f"{error} {OR_SKIP_MISSING}") from None
            name = pa.array([shard.name])  # its rows are unknown, so it counts as one
            yield MelRows(name, name, pa.array([""]), None, None, OtherColumns({}))
            return
        keys = [os.fsdecode(key) for key in members.keys.to_pylist()]
        names = map(os.fsdecode, members.side_names.to_pylist())
        sides = dict(zip(names, members.side_contents.to_pylist(), strict=True))
        read_side = sides.__getitem__
    described = {
        name[:-4] for name in sides if name.endswith(".txt") and f"{name[:-4]}.json" in sides
    }
    missing = sorted(described.difference(keys))
    if missing and not skip_missing:
        raise DataError(
            f"{shard} has {missing[0]}.txt and .json, but no {missing[0]}{MEL_SUFFIX}. Restore it, "
            f"or list the utterances to use in a manifest. {OR_SKIP_MISSING}"
        )
    keys += missing
    if not keys:
        raise DataError(f"{shard} holds no *{MEL_SUFFIX} file. {_NOT_WITH_AUDIO}")

    def side(name: str, parse: Callable[[str], Any]) -> Any:
        try:
            return parse(read_side(name).decode("utf-8-sig")) if name in sides else None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{shard}: cannot read {name} ({error}). Write it again.") from error

    theirs = [columns.get(name, name) for name in TEXT_COLUMNS]

    def row(key: str) -> tuple[Any, ...]:
        facts = side(f"{key}.json", _json_object) or {}
        text = side(f"{key}.txt", lambda text: text.rstrip("\r\n"))
        segment, language, transcript = (
            "" if (value := facts.get(name)) is None else str(value) for name in theirs
        )
        texts = segment or key.rpartition("/")[2], text or transcript, language.strip()
        member = key + MEL_SUFFIX if isinstance(shard, Folder) else key
        return *(text.encode(errors="replace") for text in texts), os.fsencode(member), facts

    for start in range(0, len(keys), _PIECE):
        piece = keys[start : start + _PIECE]
        rows = for_each(row, piece) if isinstance(shard, Folder) else [*map(row, piece)]
        *texts, stored, facts = zip(*rows, strict=True)
        ids, transcripts, languages = (pa.array(column, pa.string()) for column in texts)
        others = columns_of(facts if with_others else (), theirs)
        yield MelRows(ids, transcripts, languages, None, pa.array(stored, pa.binary()), others)


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(facts := json.loads(text), dict):
        raise ValueError("it is not a JSON object")
    return facts
