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

from shardfeed._errors import ConfigError, DataError, spelt
from shardfeed.formats.speech.shards import scan_tar
from shardfeed.formats.speech.sources import MEL_SUFFIX, Folder, Shard, Source, is_manifest, stem
from shardfeed.formats.tables import LINE, Column, Table
from shardfeed.storage.files import File, for_each

UNKNOWN = "unknown"  # stands for a language, or another value to group by, that is not given

_PIECE = 1 << 14
_Advance = Callable[[int], None]


class Listed(NamedTuple):
    """Some rows, as Arrow arrays without nulls."""

    ids: pa.Array
    transcripts: pa.Array
    labels: pa.Array  # the language, or whichever column was asked for
    shards: pa.Array | None  # paths as written; None if the source is the shard
    members: pa.Array | None  # files' names or tar members' keys, if they are known


def read_rows(
    source: Source, columns: Mapping[str, str], advance: _Advance, label: str | None = None
) -> Iterator[Listed]:
    """`columns` maps our names to the source's. `label` is read in place of the language."""
    if isinstance(source, File) and is_manifest(source):
        yield from _from_manifest(source, columns, advance, label)
    else:
        yield from _from_shard(source, columns, label)
        advance(source.size if isinstance(source, File) else 1)


def _from_manifest(
    file: File, columns: Mapping[str, str], advance: _Advance, label: str | None
) -> Iterator[Listed]:
    if file.name.endswith(".npy") or (file.size > 512 and file.read(257, 5) == b"ustar"):
        raise ConfigError(
            f"{file} is not a manifest. Give a tar under a name that ends in .tar, and "
            "spectrograms by their folder."
        )
    ours = ("segment_id", "transcript", "language", "shard_path", "mel_path")
    theirs = {name: columns.get(name, name) for name in ours}
    table = Table(file, theirs.values())
    found = {name for name in ours if table.find(theirs[name])}
    place = next((name for name in ("shard_path", "mel_path") if name in found), None)
    needed = ["transcript", *(["segment_id"] if place != "mel_path" else [])]
    for name in (*needed, *(name for name in ours if name in columns)):
        if name not in found:
            raise _no_column(table, name, theirs[name])
    if label is not None and not table.find(columns.get(label, label)):
        raise ConfigError(
            f"{file} has no column {label!r} to group by. Choose from {spelt(table.names)}."
        )
    wanted = {
        "segment_id": Column([theirs["segment_id"]], "key", required=False),
        "transcript": Column([theirs["transcript"]]),
        "label": Column([columns.get(label or "language", label or "language")], "key", False),
    }
    if place:
        wanted[place] = Column([theirs[place]], "key")
    keys = [name for name in ("segment_id", place) if name in found]
    for batch in table.read(wanted, advance):
        rows = _complete_rows(table, batch, keys, theirs)
        if not len(ids := rows["segment_id"]):
            continue
        members = None
        if place is None:  # the index of the shard that has its name
            shards = pa.repeat(stem(file.name) + ".tar", len(ids))
        else:
            shards = pc.replace_substring(rows[place], "\\", "/")
            _refuse_secrets(file, shards.unique() if place == "shard_path" else shards)
        if place == "mel_path":
            members = pc.replace_substring_regex(shards, "^.*/", "")
            shards = pc.replace_substring_regex(shards, "/?[^/]*$", "", max_replacements=1)
            if "segment_id" not in found:
                ids = pc.replace_substring_regex(members, r"(\.mel)?\.npy$", "")
        labels = pc.if_else(pc.equal(rows["label"], ""), UNKNOWN, rows["label"])
        yield Listed(ids, rows["transcript"], labels, shards, members)


def _complete_rows(
    table: Table, batch: pa.RecordBatch, keys: Sequence[str], theirs: Mapping[str, str]
) -> dict[str, pa.Array]:
    """The batch's columns, with "" for null, less the rows that hold nothing at all."""
    rows = {name: batch[name].fill_null("") for name in batch.schema.names if name != LINE}
    empty = {name: pc.binary_length(values).to_numpy() == 0 for name, values in rows.items()}
    keep = ~np.logical_and.reduce([*empty.values()])
    for key in keys:
        if len(lacking := np.flatnonzero(empty[key] & keep)):
            raise DataError(
                f"{table.where(batch[LINE][lacking[0]].as_py())}: {theirs[key]!r} is empty. "
                "Fill it in, or remove the row."
            )
    return rows if keep.all() else {name: values.filter(keep) for name, values in rows.items()}


def _refuse_secrets(manifest: File, paths: pa.Array) -> None:
    """The index would keep them."""
    if pc.any(pc.match_substring_regex(paths, r"://([^/]*@|[^/:]*:[^/]*/.*@|.*\?)")).as_py():
        raise DataError(
            f"{manifest} names shards by URLs with a login or a query, which may be secret. Write "
            "plain paths there, and pass credentials in storage_options or in the URL of root=."
        )


def _no_column(table: Table, ours: str, theirs: str) -> DataError:
    remedy = f'Name the right one with columns={{"{ours}": ...}}.'
    if table.find("audio_filepath", "file_name") or (table.find("path") and table.find("sentence")):
        remedy += " If it lists audio, first make mel shards with `shardfeed prepare speech`."
    return DataError(f"{table.file} has no column {theirs!r}, only {spelt(table.names)}. {remedy}")


def _from_shard(shard: Shard, columns: Mapping[str, str], label: str | None) -> Iterator[Listed]:
    read_side: Callable[[str], bytes]
    if isinstance(shard, Folder):
        keys = [name[: -len(MEL_SUFFIX)] for name in shard.names if name.endswith(MEL_SUFFIX)]
        sides: Any = set(shard.names)

        def read_side(name: str) -> bytes:
            return file.read() if (file := shard.file(name)) else b""
    else:
        members = scan_tar(shard, with_sides=True)
        keys = [os.fsdecode(key) for key in members.keys.to_pylist()]
        names = map(os.fsdecode, members.side_names.to_pylist())
        sides = dict(zip(names, members.side_contents.to_pylist(), strict=True))
        read_side = sides.__getitem__
    described = {
        name[:-4] for name in sides if name.endswith(".txt") and f"{name[:-4]}.json" in sides
    }
    if missing := sorted(described.difference(keys)):
        raise DataError(
            f"{shard} has {missing[0]}.txt and .json, but no {missing[0]}{MEL_SUFFIX}. Restore it, "
            "or list the utterances to use in a manifest."
        )
    if not keys:
        raise DataError(
            f"{shard} holds no *{MEL_SUFFIX} file. If it holds audio, first make mel shards with "
            "`shardfeed prepare speech`."
        )

    def side(name: str, parse: Callable[[str], Any]) -> Any:
        try:
            return parse(read_side(name).decode("utf-8-sig")) if name in sides else None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{shard}: cannot read {name} ({error}). Write it again.") from error

    def row(key: str) -> tuple[bytes, ...]:
        facts = side(f"{key}.json", _json_object) or {}
        text = side(f"{key}.txt", lambda text: text.rstrip("\r\n"))
        segment, transcript, group = (
            "" if (value := facts.get(columns.get(name, name))) is None else str(value)
            for name in ("segment_id", "transcript", label or "language")
        )
        texts = segment or key.rpartition("/")[2], text or transcript, group.strip() or UNKNOWN
        member = key + MEL_SUFFIX if isinstance(shard, Folder) else key
        return *(text.encode(errors="replace") for text in texts), os.fsencode(member)

    for start in range(0, len(keys), _PIECE):
        piece = keys[start : start + _PIECE]
        rows = for_each(row, piece) if isinstance(shard, Folder) else [*map(row, piece)]
        *texts, stored = zip(*rows, strict=True)
        ids, transcripts, labels = (pa.array(column, pa.string()) for column in texts)
        yield Listed(ids, transcripts, labels, None, pa.array(stored, pa.binary()))


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(facts := json.loads(text), dict):
        raise ValueError("it is not a JSON object")
    return facts
