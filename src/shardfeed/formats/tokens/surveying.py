"""Makes the catalog of some token files, and keeps it in the cache where that saves time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed._progress import progress
from shardfeed.formats.metadata import NAME
from shardfeed.formats.tokens import TABLE_SUFFIXES, litdata, recognise, shards_of, sides_of
from shardfeed.formats.tokens.base import RowBounds, TokenFile
from shardfeed.formats.tokens.catalog import ARRAYS, SHARD, Catalog, Encoding
from shardfeed.formats.tokens.look import Look, ReadOptions
from shardfeed.formats.tokens.runs import Runs, concatenated
from shardfeed.storage.files import File, for_each
from shardfeed.storage.indexes import IndexWriter, cached_index

_WORTH_CACHING = 256  # files that need one look each. A container always is.
_FILES_AT_ONCE = 1024
_CONTAINERS_AT_ONCE = 8  # a survey may hold a whole file in memory

Append = Callable[[str, np.ndarray], None]


def survey(files: Sequence[File], options: ReadOptions) -> Catalog:
    """The catalog of these token files. A second call costs one stat for each side file."""
    if len(files) < _WORTH_CACHING and not any(map(_may_be_container, files)):
        return _in_memory(files, options)
    return _cached(files, _side_files(files), options)


def _may_be_container(file: File) -> bool:
    return file.path.endswith(TABLE_SUFFIXES) or litdata.may_be_chunk(file.name)


def _cached(files: Sequence[File], sides: Sequence[File], options: ReadOptions) -> Catalog:
    known = [*files, *sides]

    def build(writer: IndexWriter) -> None:
        surveyor = _Surveyor(known, lambda name, values: writer.append(name, values, ARRAYS[name]))
        surveyor.run(files, options, {file.path: file for file in sides})
        writer.facts.update(surveyor.facts)

    try:
        index = cached_index("catalog-1", known, options.as_json(), build)
    except ConfigError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        return _in_memory(files, options)  # the cache cannot be written, and windows need none
    arrays = {name: index[name] for name in ARRAYS}
    return Catalog(known, options, arrays, index.facts, partial(_cached, files, sides, options))


def _in_memory(files: Sequence[File], options: ReadOptions) -> Catalog:
    parts: dict[str, list[np.ndarray]] = {name: [] for name in ARRAYS}
    surveyor = _Surveyor(list(files), lambda name, values: parts[name].append(values))
    stored: list[TokenFile] = []
    surveyor.run(files, options, None, stored.extend)
    arrays = {name: np.concatenate(parts[name]) for name in ARRAYS}
    catalog = Catalog(surveyor.files, options, arrays, surveyor.facts)
    catalog.opened.update(enumerate(stored))
    return catalog


def _side_files(files: Sequence[File]) -> list[File]:
    """All that may change how these files are read."""
    folders: dict[str, dict[str, File]] = defaultdict(dict)
    for file in files:
        folder, _, name = file.path.rpartition("/")
        folders[folder][name] = file

    def candidates(folder: str) -> list[tuple[File, str]]:
        shards = folders[folder]
        first = next(iter(shards.values()))
        listed = first.store.listdir(folder)
        if listed is None:  # a web server lists nothing, so each name is tried
            listed = [NAME, litdata.INDEX, *(side for name in shards for side in sides_of(name))]
        names = [
            name
            for name in set(listed).difference(shards)
            if name in (NAME, litdata.INDEX) or any(one in shards for one in shards_of(name))
        ]
        return [(first, name) for name in sorted(names)]

    tried = [one for some in for_each(candidates, list(folders)) for one in some]
    return [file for file in for_each(lambda one: one[0].sibling(one[1]), tried) if file]


class _Surveyor:
    """Looks at files a batch at a time, and hands on the parts of their catalog's arrays."""

    def __init__(self, files: list[File], append: Append) -> None:
        self.files = files  # side files join them, unless they are there already
        self._append = append
        self._places = {file.path: place for place, file in enumerate(files)}
        self._encodings: dict[Encoding, int] = {}
        self._doubts: dict[str, list[int]] = defaultdict(list)
        self._empty: list[int] = []
        self._position = 0

    @property
    def facts(self) -> dict[str, Any]:
        """As JSON. The doubts and the empty files are given by places in `files`."""
        encodings = [list(one) for one in self._encodings]
        return {"encodings": encodings, "doubts": dict(self._doubts), "empty": self._empty}

    def run(
        self,
        files: Sequence[File],
        options: ReadOptions,
        nearby: Mapping[str, File] | None,
        keep: Callable[[list[TokenFile]], None] = lambda stored: None,
    ) -> None:
        step = _CONTAINERS_AT_ONCE if any(map(_may_be_container, files)) else _FILES_AT_ONCE
        with progress("Opening token files", len(files), "files") as advance:
            for first in range(0, len(files), step):
                some = files[first : first + step]
                # Two passes, because the checks run slower with system calls between them.
                looks = for_each(lambda file: Look.at(file, options, nearby), some)
                found = for_each(recognise, looks)
                stored = [one for one in found if one.num_tokens]
                if len(stored) < len(found):
                    self._empty += [self._place(one.file) for one in found if not one.num_tokens]
                self._add(stored)
                keep(stored)
                advance(len(some))
        self._append("position", np.array([self._position]))

    def _add(self, stored: Sequence[TokenFile]) -> None:
        runs = Runs.joined([one.runs for one in stored])
        groups = [one.groups.reshape(-1) for one in stored if one.groups is not None]
        self._append("shards", np.array(list(map(self._record, stored)), SHARD).view(np.uint8))
        self._append("groups", concatenated(groups))
        self._append("position", runs.position[:-1] + self._position)
        self._append("offset", runs.offset)
        self._append("mask_offset", runs.mask_offset)
        self._position += int(runs.position[-1])
        for one in stored:
            for doubt in one.doubts:
                self._doubts[doubt].append(self._place(one.file))

    def _record(self, one: TokenFile) -> tuple[object, ...]:
        bounds, mask = one.bounds, one.mask
        encoding = Encoding(one.format, one.dtype.str, one.column, mask.name if mask else None)
        return (
            one.num_tokens,
            bounds.length if isinstance(bounds, RowBounds) else 0,
            len(one.runs.offset),
            0 if one.groups is None else len(one.groups),
            self._place(one.file),
            self._place(bounds.side_file) if bounds else -1,
            self._place(mask.side_file) if mask else -1,
            self._place(one.columns.file) if one.columns else -1,
            one.fingerprint,
            self._encodings.setdefault(encoding, len(self._encodings)),
            one.dtype.itemsize,
            one.dtype.kind == "i",
            mask.width if mask else 0,
            bool(mask and mask.labels),
            bounds is not None,
            one.source is not one.file,
        )

    def _place(self, file: File | None) -> int:
        if file is None:
            return -1
        if file.path not in self._places:
            self._places[file.path] = len(self.files)
            self.files.append(file)
        return self._places[file.path]
