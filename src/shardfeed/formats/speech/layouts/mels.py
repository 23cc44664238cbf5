"""Stored mels: manifests, and tars or folders that describe themselves by .txt and .json files."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed import _native
from shardfeed._errors import ConfigError, DataError, spelt
from shardfeed._lazy import pa, pc
from shardfeed.discovery import Folder
from shardfeed.formats.metadata import NAME, folder_metadata
from shardfeed.formats.speech.arrays import each
from shardfeed.formats.speech.mel_shards import MEL_SUFFIX, MEL_TABLE, scan_tar, shard_stem
from shardfeed.formats.speech.paths import AUDIO_SUFFIXES, SIDE_SUFFIXES, TAR
from shardfeed.formats.speech.rows import HEEDED_COLUMNS, Row, RowBatch, batched
from shardfeed.formats.speech.sources import (
    MEL_COLUMNS,
    TEXT_COLUMNS,
    Reading,
    SpeechLayout,
    SpeechSource,
    is_searched,
)
from shardfeed.formats.speech.values import OtherColumns
from shardfeed.storage.files import File, for_each
from shardfeed.tables import LINE, Column, Table, find_name, open_table
from shardfeed.tables.text import Advance

NOT_WITH_AUDIO = "If it is audio, open it apart from the mels; sf.mix can join the two."

_NO_SOURCES = (".npy", *SIDE_SUFFIXES, *AUDIO_SUFFIXES)
_MOST_SUBFOLDERS = 256


class MelManifest(SpeechLayout):
    """A table that names each row's tar or file, or the index of the shard that has its name."""

    name = "mel manifest"
    columns = MEL_COLUMNS
    is_manifest = holds_mels = True

    def claim(self, folder: Folder, reading: Reading) -> Sequence[SpeechSource]:
        if not is_searched(folder):
            files = folder.take(name for name in folder.names if not TAR.search(name))
            indexed = {shard_stem(file.name) for file in files}
            folder.pass_over(name for name in folder.names if shard_stem(name) in indexed)
            return [self.source(file) for file in files]
        tables = [name for name in folder.names if MEL_TABLE.search(name)]
        others = (n for n in folder.names if not (n.endswith(_NO_SOURCES) or MEL_TABLE.search(n)))
        shards = {*map(shard_stem, others)} if tables else set()
        whole = [name for name in tables if shard_stem(name) not in shards]
        _check_prepared(folder, bool(whole))
        files = folder.take([n for n in whole if shard_stem(n) == "manifest"] or whole or tables)
        sources = [self.source(file) for file in files]
        if whole and sources:
            sources[0].covers = self._below(folder)
        indexed = {shard_stem(file.name) for file in files}
        folder.pass_over(name for name in folder.names if whole or shard_stem(name) in indexed)
        return sources

    def _below(self, folder: Folder) -> list[SpeechSource]:
        """The manifests of subfolders. Where those are very many, they are extracted shards."""
        names = [name for name in folder.names if "." not in name]
        paths = [f"{name}/manifest.parquet" for name in names if len(names) <= _MOST_SUBFOLDERS]
        sources = [self.source(file) for file in for_each(folder.file, paths) if file]
        for source in sources:
            source.names = [source.base.rpartition("/")[2]]
        return sources

    def rows(self, source: SpeechSource, reading: Reading, advance: Advance) -> Iterator[RowBatch]:
        file = source.files[0]
        if file.name.endswith(".npy") or has_tar_header(file):
            raise ConfigError(
                f"{file} is not a manifest. Give a tar under a name that ends in .tar, and "
                "spectrograms by their folder."
            )
        theirs = {name: reading.columns.get(name, name) for name in MEL_COLUMNS}
        table = open_table(file, theirs.values(), late_keys=reading.late_keys)
        found = {name: own for name in theirs if theirs[name] and (own := table.find(theirs[name]))}
        place = next((name for name in ("shard_path", "mel_path") if name in found), None)
        needed = ["transcript", *["segment_id"] * (place != "mel_path")]
        for name in (*needed, *(name for name, own in reading.columns.items() if own)):
            if name not in found:
                raise _no_column(table, name, theirs[name])
        keys = [name for name in ("segment_id", place) if name in found]
        wanted = {
            name: Column([theirs[name]], "text" if name == "transcript" else "key", required=False)
            for name in filter(None, (*TEXT_COLUMNS, place))
        }
        own_names = {name: theirs[name] for name in TEXT_COLUMNS}
        taken = {found.get(name) for name in TEXT_COLUMNS}
        others = [n for n in table.names if n not in taken and table.names.count(n) == 1]
        others = [n for n in others if reading.other_columns or find_name(HEEDED_COLUMNS, n)]
        kept = {f".{name}": Column([name], "value") for name in others}
        for batch in table.read(wanted | kept, advance):
            batch = _complete_rows(table, batch, [*wanted], keys, theirs)
            texts = {name: batch[name].fill_null("") for name in wanted}
            ids, names = texts["segment_id"], pa.repeat("", len(batch))
            if place is None:
                shards = pa.repeat(f"{shard_stem(file.name)}.tar", len(batch))
            else:
                shards = pc.replace_substring(texts[place], "\\", "/")
            if place == "mel_path":
                names = pc.replace_substring_regex(shards, "^.*/", "")
                shards = pc.replace_substring_regex(shards, "/?[^/]*$", "", max_replacements=1)
                if "segment_id" not in found:
                    ids = pc.replace_substring_regex(names, r"(\.mel)?\.npy$", "")
            yield RowBatch(
                ids=ids,
                transcripts=texts["transcript"],
                languages=texts["language"],
                paths=names.cast(pa.binary()),
                archives=shards,
                others=OtherColumns({name: batch[f".{name}"] for name in others}, table.typed),
                own_names=own_names,
            )


class MelShards(SpeechLayout):
    """A tar, or what was extracted from one, that no manifest lists."""

    name = "mel shard"
    columns = TEXT_COLUMNS
    holds_mels = True

    def claim(self, folder: Folder, reading: Reading) -> Sequence[SpeechSource]:
        names = [*folder.names]
        plain = {name[:-4] for name in names if name.endswith(".tar")}
        # `a.tar` counts before `a.tar.gz`, and either before the folder `a`.
        tars = [
            n for n in names if n.endswith(".tar") or (TAR.search(n) and shard_stem(n) not in plain)
        ]
        sources = [self.source(tar) for tar in folder.take(tars)]
        stems = {*map(shard_stem, tars)}
        folder.pass_over(
            n for n in names if n.endswith(_NO_SOURCES) or (stems and shard_stem(n) in stems)
        )
        if mels := sorted(name for name in names if name.endswith(MEL_SUFFIX)):
            sides = sorted(name for name in names if name.endswith((".txt", ".json")))
            place = self.name, folder.path, folder.store, (), mels, True
            sources.insert(0, SpeechSource(*place, reader=self, base=folder.path, sides=sides))
        return sources

    def rows(self, source: SpeechSource, reading: Reading, advance: Advance) -> Iterator[RowBatch]:
        own_names = {name: reading.columns.get(name, name) for name in TEXT_COLUMNS}
        for rows in batched(_described(source, [*own_names.values()])):
            rows.own_names = own_names
            yield rows


def _described(source: SpeechSource, theirs: Sequence[str]) -> Iterator[Row]:
    """The rows that a shard's .txt and .json files give. `theirs` are the names of our keys."""
    sides: dict[str, bytes | None] = dict.fromkeys(source.sides)  # a tar's, with their content
    keys = [name.removesuffix(MEL_SUFFIX) for name in source.names]
    if source.files:
        try:
            members = scan_tar(source.files[0], with_sides=True)
        except _native.BrokenTar as error:  # its rows are unknown, so it counts as one
            yield Row(transcript=source.files[0].name, id=source.files[0].name, fault=str(error))
            return
        keys = [os.fsdecode(key) for key in members.keys.to_pylist()]
        names = map(os.fsdecode, members.side_names.to_pylist())
        sides.update(zip(names, members.side_contents.to_pylist(), strict=True))

    def side(name: str, parse: Callable[[str], Any]) -> Any:
        if name not in sides:
            return None
        try:
            return parse((sides[name] or source.read(name)).decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise DataError(f"{source}: cannot read {name} ({error}). Write it again.") from error

    def record(key: str) -> Row:
        facts = side(f"{key}.json", _json_object) or {}
        text = side(f"{key}.txt", lambda text: text.rstrip("\r\n"))
        values = (facts.pop(name, None) for name in theirs)
        segment, language, transcript = ("" if one is None else str(one) for one in values)
        member = key if source.files else key + MEL_SUFFIX
        name = segment or key.rpartition("/")[2]
        return Row(member, text or transcript, name, language.strip(), others=facts)

    described = {n[:-4] for n in sides if n.endswith(".txt") and f"{n[:-4]}.json" in sides}
    if not (keys or described):
        raise DataError(f"{source} holds no *{MEL_SUFFIX} file. {NOT_WITH_AUDIO}")
    yield from each(record, keys)
    for key in sorted(described.difference(keys)):
        yield record(key)._replace(
            fault=f"{source} has {key}.txt and .json, but no {key}{MEL_SUFFIX}. Restore it, or "
            "list the utterances to use in a manifest."
        )


def has_tar_header(file: File) -> bool:
    return file.size > 512 and file.read(257, 5) == b"ustar"


def _check_prepared(folder: Folder, has_manifest: bool) -> None:
    """Refuse a folder that is unfinished, or whose tars are not those that `prepare` wrote."""
    if NAME not in folder.names or not (metadata := folder_metadata(folder.store, folder.path)):
        return
    written = [name for name in metadata.files if TAR.search(name)]
    if has_manifest:  # which names the shards that are missing
        written = [name for name in written if name in folder.names]
    folder.listed(NAME, written, lambda name: name.endswith(".tar"))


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


def _no_column(table: Table, ours: str, theirs: str) -> DataError:
    remedy = f'Name the right one with columns={{"{ours}": ...}}.'
    if table.find("audio_filepath", "file_name") or (table.find("path") and table.find("sentence")):
        remedy += f" {NOT_WITH_AUDIO}"
    return DataError(f"{table.file} has no column {theirs!r}, only {spelt(table.names)}. {remedy}")


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(facts := json.loads(text), dict):
        raise ValueError("it is not a JSON object")
    return facts
