"""Makes the catalog of some token files, and keeps it in the cache where that saves time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed.formats.metadata import MASK_SUFFIX, NAME
from shardfeed.formats.tokens import (
    SIDES,
    TABLE_SUFFIXES,
    is_shard,
    is_side_file,
    litdata,
    recognise,
)
from shardfeed.formats.tokens.base import IDS, MASK, NOT_LEARNT, Note, RowBounds, TokenFile
from shardfeed.formats.tokens.catalog import Catalog, Encoding, array_dtypes, field, record_dtype
from shardfeed.formats.tokens.look import Look, Nearby, ReadOptions
from shardfeed.formats.tokens.roles import MASK_WORDS, SHORTEST_PADDING, common_padding
from shardfeed.formats.tokens.runs import Runs, concatenated
from shardfeed.storage.file_list import FileList
from shardfeed.storage.files import File, for_each
from shardfeed.storage.indexes import IndexWriter, cached_index
from shardfeed.tables import RowSplit

_WORTH_CACHING = 256  # files that need one look each. A container always is.
_FILES_AT_ONCE = 1024
_CONTAINERS_AT_ONCE = 8  # a survey may hold a whole file in memory
_ROWS_SEEN = 32  # of a shard, in search of padding

_WORD = re.compile("[a-z]+|[0-9]+")
_MASK_WORDS = {word + ending for word in MASK_WORDS for ending in ("", "s", "mask")}
# The other words in which the names of a shard and of its mask may differ.
_ROLE_WORDS = {"input", "inputs", "id", "ids", "token", "tokens", "text", "data", "bin", "npy"}
_ROLE_WORDS |= {"ds", "attention", "assistant", "completion", "response", "target"}

Append = Callable[[str, np.ndarray], None]


def survey(files: Sequence[File], options: ReadOptions) -> Catalog:
    """The catalog of these token files. A second call costs one stat for each side file."""
    shards, nearby = shards_among(files)
    if len(shards) < _WORTH_CACHING and not any(map(_may_be_container, shards)):
        return _in_memory(shards, nearby, options)
    return _cached(shards, nearby, options)


def survey_again(catalog: Catalog, options: ReadOptions) -> Catalog:
    """The catalog of the same shards, read in another way. A listing's files are checked first."""
    files = catalog.files_of(slice(None), "file")
    return survey(for_each(lambda file: file.store.actual(file), files), options)


def shards_among(files: Sequence[File]) -> tuple[Sequence[File], Nearby]:
    """The files that are not another's mask, and all beside them that may change how they read."""
    folders: dict[str, dict[str, File]] = defaultdict(dict)
    for file in files:
        folder, _, name = file.path.rpartition("/")
        folders[folder][name] = file

    def candidates(folder: str) -> list[tuple[File, str, str | None]]:
        given = folders[folder]
        first = next(iter(given.values()))
        listed = first.store.glance(folder, 3 * len(given))
        return [(first, *pair) for pair in _side_names(given, listed)]

    tried = [one for some in for_each(candidates, list(folders)) for one in some]
    found = for_each(lambda one: one[0].sibling(one[1]), tried)
    sides, lookalikes, requested = {}, defaultdict(list), set()
    for (first, name, shard), side in zip(tried, found, strict=True):
        if side:
            sides[side.path] = side
            if shard:
                lookalikes[f"{first.folder}/{shard}"].append(side)
            if name in folders[first.folder]:
                requested.add(side.path)
    shards = [file for file in files if file.path not in requested] if requested else files
    return shards, Nearby(sides, dict(lookalikes), frozenset(requested))


def _side_names(
    shards: Mapping[str, File], listed: Sequence[str] | None
) -> Iterator[tuple[str, str | None]]:
    """The names to look for in a folder. One that may be an unknown mask comes with its shard's.

    If the folder cannot be listed, each name that a format knows is tried.
    """
    joined = "\0".join(shards if listed is None else listed)
    names = {NAME, *([litdata.INDEX] if any(map(litdata.may_be_chunk, shards)) else [])}
    for side in SIDES:
        if listed is None or side.occurs_in(joined):
            names.update(filter(None, map(side.beside, shards)))
    yield from (
        (name, None) for name in sorted(names if listed is None else names.intersection(listed))
    )

    strays = sorted(filter(_may_be_mask, set(listed or ()).difference(shards, names)))
    lowered = "\0".join(shards).lower()
    if any(word in lowered for word in MASK_WORDS):
        strays += [name for name in shards if name not in names and _has_mask_word(name)]
    named = {name for name in strays if _has_mask_word(name)}
    owners: dict[object, list[str]] = defaultdict(list)  # by stem, and by key
    for name in shards if strays else ():
        if name not in named and not name.endswith(TABLE_SUFFIXES):
            stem = name.rpartition(".")[0] or name
            owners[stem].append(name)
            if named:
                owners[_key(stem)].append(name)
    for name in strays:
        stem, _, suffix = name.rpartition(".")
        key = _key(name if _has_mask_word(suffix) else stem) if name in named else stem
        yield from ((name, shard) for shard in owners.get(key, ()))


def _may_be_mask(name: str) -> bool:
    """Of a file that was not asked for, and is no known side file of one that was."""
    if is_shard(name):
        return _has_mask_word(name)
    return name.endswith(MASK_SUFFIX) or not (is_side_file(name) or name.endswith(".md"))


def _has_mask_word(name: str) -> bool:
    return not _MASK_WORDS.isdisjoint(_WORD.findall(name.lower()))


def _key(name: str) -> tuple[str, ...]:
    """The words that a shard's name shares with its mask's, as `train_mask` does with `train`."""
    words = _WORD.findall(name.lower())
    return tuple(word for word in words if word not in _MASK_WORDS and word not in _ROLE_WORDS)


def _may_be_container(file: File) -> bool:
    return file.path.endswith(TABLE_SUFFIXES) or litdata.may_be_chunk(file.name)


def _cached(files: Sequence[File], nearby: Nearby, options: ReadOptions) -> Catalog:
    known, dtypes = [*files, *nearby.files.values()], array_dtypes(options.column_count)
    columns = FileList.of(known)

    def build(writer: IndexWriter) -> None:
        surveyor = _Surveyor(known, options, lambda key, new: writer.append(key, new, dtypes[key]))
        with progress("Opening token files", len(files), "files") as advance:
            for found in surveyor.run(files, nearby):
                advance(len(found))
        writer.facts.update(surveyor.facts)

    try:
        index = cached_index("catalog-2", columns, options.as_json(), build)
    except ConfigError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        return _in_memory(files, nearby, options)  # the cache cannot be written; windows need none
    return Catalog(
        columns, options, index.arrays, index.facts, partial(_cached, files, nearby, options)
    )


def _in_memory(files: Sequence[File], nearby: Nearby, options: ReadOptions) -> Catalog:
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    surveyor = _Surveyor(list(files), options, lambda name, values: parts[name].append(values))
    stored = [one for found in surveyor.run(files, nearby) for one in found if one.num_tokens]
    arrays = {name: np.concatenate(some) for name, some in parts.items()}
    catalog = Catalog(surveyor.files, options, arrays, surveyor.facts)
    catalog.opened.update(enumerate(stored))
    return catalog


def _stored_padding(stored: TokenFile, look: Look) -> int | None:
    """The id with which a shard's documents seem padded, if the model would learn it."""
    bounds, tokens = stored.bounds, stored.num_tokens
    if bounds is None or not tokens or Note.UNPADDED in stored.notes:
        return None
    if bounds.side_file:  # the index is read only if the last document may be padded
        width = stored.dtype.itemsize
        if not look.data.endswith(look.data[-width:] * SHORTEST_PADDING):
            return None
    if isinstance(bounds, RowBounds):
        if stored.groups is not None:  # one group is seen, as it may have to be decoded
            tokens = int(stored.groups[stored.groups[:, 1] > 0][0, 1])
        starts = _spread(tokens // bounds.length) * bounds.length
        ends = starts + bounds.length
    else:
        first, *later = islice(bounds.starts(), 2)
        edges = np.unique(np.append(first, later[0][0] if later else tokens))
        rows = _spread(len(edges) - 1)[: len(edges) - 1]
        starts, ends = edges[rows], edges[rows + 1]
    long = ends - starts > SHORTEST_PADDING
    if not long.any():
        return None
    tails = stored.entries(IDS, ends[long] - SHORTEST_PADDING, SHORTEST_PADDING)
    tails = tails.reshape(-1, SHORTEST_PADDING)
    suspect = stored.entries(IDS, starts[long], 1) != tails[:, -1]  # else it may be all one id
    if stored.mask:
        unlearnt = NOT_LEARNT if stored.mask.labels else 0
        suspect &= stored.entries(MASK, ends[long] - 1, 1) != unlearnt
    return common_padding(tails[suspect], len(ends))


def _spread(rows: int) -> np.ndarray:
    return np.unique(np.arange(_ROWS_SEEN) * rows // _ROWS_SEEN)


class _Surveyor:
    """Looks at files a batch at a time, and hands on the parts of their catalog's arrays."""

    def __init__(self, files: list[File], options: ReadOptions, append: Append) -> None:
        self.files = files  # side files join them, unless they are there already
        self._options, self._append = options, append
        self._places = {file.path: place for place, file in enumerate(files)}
        self._encodings: dict[Encoding, int] = {}
        self._position = 0
        # As JSON. Files are given by their places in `files`, and padded ones with their padding.
        self.facts: dict[str, Any] = {"encodings": [], "notes": {}, "empty": [], "padded": []}

    def run(self, files: Sequence[File], nearby: Nearby) -> Iterator[list[TokenFile]]:
        step = _CONTAINERS_AT_ONCE if any(map(_may_be_container, files)) else _FILES_AT_ONCE
        probed = sorted({0, len(files) // 2, len(files) - 1})
        split = RowSplit(self._options.split, self._options.by_name)
        for first in range(0, len(files), step):
            some = files[first : first + step]
            # Two passes, because the checks run slower with system calls between them.
            looks = for_each(lambda file: Look.at(file, self._options, nearby), some)
            found = for_each(recognise, looks)
            for one in found:
                for value, rows in one.splits.items():
                    split.keeps(value, one.file, rows)
            stored = [one for one in found if one.num_tokens]
            if len(stored) < len(found):
                self.facts["empty"] += [self._place(one.file) for one in found if one.is_empty]
            for at in (n - first for n in probed if 0 <= n - first < len(some)):
                if (padding := _stored_padding(found[at], looks[at])) is not None:
                    self.facts["padded"].append((self._place(some[at]), padding))
            self._add(stored)
            yield found
        split.check()
        self._append("position", np.array([self._position]))
        self.facts["encodings"] = [one.as_json() for one in self._encodings]

    def _add(self, stored: Sequence[TokenFile]) -> None:
        columns = self._options.column_count
        runs = Runs.joined([one.runs for one in stored], columns)
        groups = [one.groups.reshape(-1) for one in stored if one.groups is not None]
        records = np.array(list(map(self._record, stored)), record_dtype(columns))
        self._append("shards", records.view(np.uint8))
        self._append("groups", concatenated(groups))
        self._append("position", runs.position[:-1] + self._position)
        for column, places in enumerate(runs.offsets):
            self._append(field(column, "offset"), places)
        self._position += int(runs.position[-1])
        for one in stored:
            for note in one.notes:
                self.facts["notes"].setdefault(note.value, []).append(self._place(one.file))

    def _record(self, one: TokenFile) -> tuple[object, ...]:
        """In the order of `record_dtype`."""
        bounds, mask, dtype = one.bounds, one.mask, one.dtype
        # First, as a column that is decoded from this file has the same path.
        columns_file = self._place(one.columns.file) if one.columns else -1
        mask_file, mask_width, *kept = [
            value
            for column in one.token_columns[MASK:]
            for value in (
                (self._place(column.side_file), column.dtype.itemsize) if column else (-1, 0)
            )
        ]
        return (
            one.num_tokens,
            bounds.length if isinstance(bounds, RowBounds) else 0,
            one.runs.size,
            0 if one.groups is None else len(one.groups),
            self._place(one.file),
            self._place(bounds.side_file) if bounds else -1,
            mask_file,
            columns_file,
            one.fingerprint,
            self._encodings.setdefault(Encoding.of(one), len(self._encodings)),
            dtype.itemsize,
            dtype.kind == "i",
            mask_width,
            bool(mask and mask.labels),
            bounds is not None,
            one.source is not one.file,
            *kept,
        )

    def _place(self, file: File | None) -> int:
        if file is None:
            return -1
        if file.path not in self._places:
            self._places[file.path] = len(self.files)
            self.files.append(file)
        return self._places[file.path]
