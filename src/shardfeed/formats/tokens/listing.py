"""Listings: one file that holds a corpus's catalog, so that opening it touches no shard.

Users store listings, so every later release reads every version. A listing is an uncompressed zip
file with these members, whose integers are little-endian:

- `listing.json`: the `version`; the `folders`, with each one's change time and other shards; and
  the corpus's arguments, encodings and identity.
- `folder`, `size`: an int32 and an int64 for each file, side files included.
- `name`, `version`: for each file, joined by NUL, its name; its fingerprint, a space, and its time
  or ETag.
- The arrays of the catalog, as `catalog.array_dtypes` names them.
"""

import json
import os
import posixpath
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardfeed._errors import ConfigError, DataError, some
from shardfeed.discovery.splits import ALL, TRAIN, splits_named
from shardfeed.formats.tokens import FORMATS, LISTING_SUFFIX, SIDES, is_shard
from shardfeed.formats.tokens.base import IDS, Note, corrupt
from shardfeed.formats.tokens.catalog import Catalog, array_dtypes, field
from shardfeed.formats.tokens.containers import MALFORMED
from shardfeed.formats.tokens.look import Look, ReadOptions
from shardfeed.storage.deferred import DeferredStore
from shardfeed.storage.file_list import FileList, objects
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.indexes import IndexWriter, cached_index
from shardfeed.storage.paths import StorageOptions, resolver
from shardfeed.storage.zips import DAMAGE, ArrayZip, write_zip

VERSION = 1

_DESCRIPTION = "listing.json"
_LARGEST_IN_MEMORY = 1 << 26  # bytes; the arrays of a larger listing are mapped from the cache
_ANY_SIZE = 1 << 30  # so many looks that any folder is worth listing
_SETTLED = 2 * 10**9  # nanoseconds, after which a change to a folder gives it another time
_PREFIX = 17  # bytes of a file's version before its time or ETag: the fingerprint and a space


class TokenListing(NamedTuple):
    """The content of a listing."""

    catalog: Catalog
    settings: Mapping[str, Any]  # what the corpus was opened with, beyond the catalog's options
    added: Sequence[str] = ()  # the shards and masks that have appeared in its folders since

    def check_folders(self, file: File) -> None:
        if self.added:
            raise DataError(
                f"{some(self.added)} was added after {file} was written. Move it away, or write "
                "the listing again with `shardfeed index PATH --listing FILE`."
            )


def is_listing(file: File) -> bool:
    """By its name, or else by its first member's."""
    if file.name.endswith(LISTING_SUFFIX):
        return True
    if any(file.name.endswith(one.suffixes) for one in FORMATS) or file.size < 42:
        return False
    head = file.read(0, 42)
    return head.startswith(b"PK\3\4") and head[30:] == _DESCRIPTION.encode()


def save_listing(listing: TokenListing, content: str, store: Store, path: str) -> None:
    """Write a listing, which appears whole or not at all. It takes a look at every file.

    `content` is the digest of all shards in the corpus's identity, which is slow to compute.
    """
    catalog, home = listing.catalog, path.rpartition("/")[0]
    files = for_each(lambda file: file.store.actual(file), catalog.files)
    by_folder: dict[str, list[File]] = defaultdict(list)
    for file in files:
        by_folder[file.folder].append(file)
    folders = {folder: place for place, folder in enumerate(by_folder)}

    def unlisted(own: list[File]) -> list[str] | None:
        names = [file.name for file in own]
        return _unlisted(own[0].store, own[0].folder, names, catalog.options.split)

    options = catalog.options.as_json()
    description = {
        "version": VERSION,
        "folders": [_relative(folder, home) for folder in folders],
        "options": options[:3],
        "selection": options[3:],
        "changed": list(map(_changed, folders)),
        "unlisted": for_each(unlisted, list(by_folder.values())),
        "facts": {**catalog.facts, "doubts": {}, "content": content, "state": catalog.state_facts},
        "settings": listing.settings,
    }
    members: dict[str, Any] = {
        _DESCRIPTION: json.dumps(description).encode(),
        "folder": np.array([folders[file.folder] for file in files], "<i4"),
        "name": _joined([file.name for file in files]),
        "size": np.array([file.size for file in files], "<i8"),
        "version": _joined(for_each(lambda one: f"{_fingerprint(one)} {one.version}", files)),
        **{name: catalog.arrays[name] for name in array_dtypes(catalog.options.column_count)},
    }
    write_zip(store, path, members)


def load_listing(file: File, storage_options: StorageOptions | None) -> TokenListing:
    """Read a listing. Each of its files is checked against it when it is first used."""
    with _opened(file) as archive:
        description = json.loads(archive.read(_DESCRIPTION))
        if description["version"] > VERSION:
            raise DataError(
                f"{file} has version {description['version']}, but this release reads up to "
                f"{VERSION}. Run: pip install --upgrade shardfeed"
            )
        dtype, *others = description["options"] + description.get("selection", [])
        options = ReadOptions(None if dtype is None else np.dtype(dtype), *others)
        files, added = _files(file, archive, description, options.split, storage_options)
        # A link to a listing may lie alone, or among links to its files as in the Hub's cache.
        # And `..` leads elsewhere from a link to its folder than from that folder.
        climbs = any(folder.startswith("..") for folder in description["folders"])
        linked = os.path.realpath(file.path) != file.path if climbs else os.path.islink(file.path)
        if linked and not _origin(file.path) and not files[0].store.stat(files[0].path):
            target = replace(file, path=os.path.realpath(file.path))
            files, added = _files(target, archive, description, options.split, storage_options)
        if file.size > _LARGEST_IN_MEMORY:  # to check its runs would read them all, at each start
            _check(catalog := _mapped_catalog(file, files, options, description["facts"]))
        else:
            dtypes = array_dtypes(options.column_count)
            arrays = {name: np.frombuffer(archive.whole(name), dtypes[name]) for name in dtypes}
            _check(catalog := Catalog(files, options, arrays, description["facts"]))
            _check_runs(catalog)
        return TokenListing(catalog, dict(description["settings"]), added)


def _unlisted(store: Store, folder: str, own: Sequence[str], split: str | None) -> list[str] | None:
    """A folder's shards and masks besides `own`, but for other splits'. None if that is unknown."""
    names = store.glance(folder, _ANY_SIZE)
    if names is None or not len(own):
        return None
    splits = {*splits_named(split or ""), *splits_named(own[0])} or {TRAIN}
    return sorted(
        name
        for name in set(names).difference(own)
        if is_shard(name) or any(side.mask and side.shard_of(name) for side in SIDES)
        if name[0] != "." and (split == ALL or splits.issuperset(splits_named(name)))
    )


def _changed(folder: str) -> int | None:
    """When a local folder last gained or lost a name, unless that was only just now."""
    with suppress(OSError):
        changed = os.stat(f"{folder}/").st_ctime_ns
        return changed if changed < time.time_ns() - _SETTLED else None
    return None


@contextmanager
def _opened(file: File) -> Iterator[ArrayZip]:
    try:
        with ArrayZip(file) as archive:
            yield archive
    except (*MALFORMED, *DAMAGE, OSError) as error:
        raise corrupt(file, f"it cannot be read as a listing ({str(error)[:200]})") from error


def _mapped_catalog(
    file: File, files: Sequence[File], options: ReadOptions, facts: Mapping[str, Any]
) -> Catalog:
    dtypes = array_dtypes(options.column_count)

    def unpack(writer: IndexWriter) -> None:
        with _opened(file) as archive:
            archive.unpack(dtypes, writer)

    index = cached_index("listing-1", [file], None, unpack)
    reopen = partial(_mapped_catalog, file, files, options, facts)
    return Catalog(files, options, index.arrays, facts, reopen)


def _check(catalog: Catalog) -> None:
    """A listing may come from anyone, and all that reads a catalog relies on these."""
    shards, runs = catalog.shards, catalog.runs
    dtypes = [np.dtype(one.dtype) for one in catalog.encodings]
    widths = np.array([one.itemsize if one.kind in "iu" and one.isnative else 0 for one in dtypes])
    masked = np.array([one.mask is not None for one in catalog.encodings])
    sides = np.concatenate([shards[f"{kind}_file"] for kind in ("index", "mask", "columns")])
    facts = catalog.facts
    padded = [place for place, _ in facts.get("padded", ())]
    mentioned = chain(facts["empty"], padded, *facts["doubts"].values(), *map(catalog.noted, Note))
    sound = (
        {one.format for one in catalog.encodings} <= {one.name for one in FORMATS}
        and min(shards[name].min() for name in ("num_tokens", "runs", "width")) > 0
        and min(shards[name].min() for name in ("row_length", "groups", "file")) >= 0
        and shards["fingerprint"].tobytes().isascii()
        and sides.max() < len(catalog.files)
        and all(type(place) is int and 0 <= place < len(catalog.files) for place in mentioned)
        and not (shards["num_tokens"] % np.maximum(shards["row_length"], 1)).any()
        and not (shards["mask_file"] >= 0)[shards["mask_width"] == 0].any()
        and (widths[shards["encoding"]] == shards["width"]).all()
        and np.isin(shards["mask_width"], (0, 1, 2, 4, 8)).all()
        and (masked[shards["encoding"]] == (shards["mask_width"] > 0)).all()
        and {runs.size, *map(len, runs.offsets)} == {catalog.first_run[-1]}
        and all(len(one.kept) == len(catalog.options.keep) for one in catalog.encodings)
        and isinstance(facts.get("state", {}), dict)
        and np.array_equal(runs.position[catalog.first_run], catalog.edges)
        and 2 * shards["groups"].sum() == len(catalog.arrays["groups"])
    )
    if not sound:
        raise ValueError("its arrays contradict each other")


def _check_runs(catalog: Catalog) -> None:
    shards, runs, counts = catalog.shards, catalog.runs, np.diff(catalog.runs.position)
    sizes = catalog.files.sizes
    widths = [shards[field(n, "width")].astype(np.int64) for n in range(len(runs.offsets))]
    own = np.where(shards["decoded"], shards["num_tokens"] * sum(widths), sizes[shards["file"]])
    for column, (offset, width) in enumerate(zip(runs.offsets, widths, strict=True)):
        file = shards[field(column, "file")]
        size = own if column == IDS else np.where(file < 0, own, sizes[file])
        room = np.repeat(size, shards["runs"]) - offset
        if (
            (offset < 0) | (counts <= 0) | (counts * np.repeat(width, shards["runs"]) > room)
        ).any():
            raise ValueError("a run of tokens lies outside its file")


def _files(
    listing: File,
    archive: ArrayZip,
    description: Mapping[str, Any],
    split: str | None,
    options: StorageOptions | None,
) -> tuple[FileList, list[str]]:
    """The listed files, and the paths of any that were added to their folders."""
    resolve, check = resolver(options), partial(_check_file, listing.path)
    deferred: dict[int, DeferredStore] = {}
    prefixes, stores = [], []
    for folder in description["folders"]:
        store, whole = listing.store, _absolute(folder, listing.folder)
        if _origin(folder):
            if _origin(listing.path):
                raise DataError(f"{listing} names files in another store. Copy it to this machine.")
            store, whole = resolve(folder)
        prefixes.append(whole + "/")
        stores.append(deferred.setdefault(id(store), DeferredStore(store, check)))
    read = archive.whole
    folder_of, sizes = np.frombuffer(read("folder"), "<i4"), np.frombuffer(read("size"), "<i8")
    paths = _texts(read("name"))

    def added_to(number: int) -> list[str]:
        before = description["unlisted"][number] if "unlisted" in description else None
        then, folder = description.get("changed", {number: None})[number], prefixes[number][:-1]
        if before is None or (then and then == _changed(folder)):
            return []
        now = _unlisted(stores[number].beneath, folder, paths[folder_of == number].tolist(), split)
        return [prefixes[number] + name for name in sorted({*(now or ())} - {*before})]

    added = list(chain(*for_each(added_to, range(len(prefixes)))))
    np.add(objects(prefixes)[folder_of], paths, out=paths)  # in place, which frees each name
    fingerprints, stamps = _versions(read("version"))
    if not len(folder_of) == len(paths) == len(sizes) == len(fingerprints) == len(stamps):
        raise ValueError("its lists of files differ in length")
    changes = np.zeros(len(paths), np.int64)
    return FileList(paths, sizes, stamps, objects(stores)[folder_of], fingerprints, changes), added


def _versions(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The `prefixes` and the `stamps` of a `FileList`."""
    characters = np.frombuffer(data, np.uint8)
    starts = np.append(0, np.flatnonzero(characters == 0) + 1)
    prefixes = sliding_window_view(characters, _PREFIX)[starts]
    if prefixes.max() > 127:
        raise ValueError("a fingerprint is not ASCII")
    rest = np.ones(len(data), bool)
    sliding_window_view(rest, _PREFIX, writeable=True)[starts] = False
    return prefixes.view(f"S{_PREFIX}")[:, 0], _texts(characters[rest].tobytes())


def _check_file(listing: str, described: File, found: File | None) -> None:
    """A file that has its listed time or ETag is the same. A copy is known by its content."""
    if found is None:
        raise DataError(
            f"{described}, which {listing} lists, does not exist. A listing names files relative "
            "to itself, so move the two together, or write the listing again."
        )
    fingerprint, _, version = described.version.partition(" ")
    if found.size != described.size or (
        found.version != version and _fingerprint(found) != fingerprint
    ):
        raise DataError(
            f"{found} has changed since {listing} was written. Restore it, or write the listing "
            "again with `shardfeed index PATH --listing FILE`."
        )


def _fingerprint(file: File) -> str:
    return Look.at(file, ReadOptions()).fingerprint()


def _origin(path: str) -> str:
    """The scheme and host of a URL; nothing for a path on this machine."""
    return "/".join(path.split("/", 3)[:3]) if "://" in path else ""


def _relative(folder: str, home: str) -> str:
    origin = _origin(home)
    if _origin(folder) == origin:
        return posixpath.relpath(
            folder.removeprefix(origin) or "/", home.removeprefix(origin) or "/"
        )
    if origin:
        raise ConfigError(
            f"A listing in {origin} cannot name {folder}. Write it beside the data, or on this "
            "machine."
        )
    return folder


def _absolute(folder: str, home: str) -> str:
    origin = _origin(home)
    return origin + posixpath.normpath(f"{home.removeprefix(origin)}/{folder}").rstrip("/")


def _joined(texts: Sequence[str]) -> bytes:
    return "\0".join(texts).encode(errors="surrogateescape")


def _texts(joined: bytes) -> np.ndarray:
    return objects(joined.decode(errors="surrogateescape").split("\0"))
