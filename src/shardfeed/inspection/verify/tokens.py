"""Checks token files one by one, where `sf.tokens` would stop at the first fault."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from shardfeed._checks import optional_integer
from shardfeed._errors import DataError, warn
from shardfeed.config.settings import located
from shardfeed.config.sources import SourceConfig
from shardfeed.datasets.tokens.finding import find_paths, shards_in, splits_held, token_files
from shardfeed.datasets.tokens.opening import read_options
from shardfeed.formats.splits import MissingSplit
from shardfeed.formats.tokens import is_side_file, open_tokens, sides_of
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.listing import is_listing, load_listing
from shardfeed.formats.tokens.look import ReadOptions
from shardfeed.formats.tokens.widths import width_doubt
from shardfeed.inspection.verify.audit import CHUNK, Audit, FileReading
from shardfeed.storage.files import File
from shardfeed.storage.paths import Found, StorageOptions, expand_braces, find, resolver

_DESCRIBED = {".idx": ".bin", ".ds.index": ".ds"}  # the suffix of an index, and of its tokens
_BARE = ("headerless", "dolma")  # formats whose files do not record their dtype
_ABOUT_WIDTH = re.compile("dtype=|endian")  # tells these doubts from those about masks
_ENOUGH_IDS = 1024  # in a chunk, to judge their width


def token_checks(audit: Audit, source: SourceConfig) -> None:
    settings, storage = source.settings, source.settings.get("storage_options")
    split = None if "splits" in settings else settings.get("split")
    with located(source.place):
        options = read_options(*(settings.get(key) for key in ("dtype", "column", "mask")))
        vocab_size = optional_integer("vocab_size", settings.get("vocab_size"))
        found = []
        for one in _find(audit, source.paths, storage):
            if one.kind == "file" and is_listing(one.files[0]):
                _queue_listed(audit, one.files[0], storage, vocab_size)
            else:
                found.append(one)
        for file in _files(audit, found, split, bool(source.held_out)):
            _queue(audit, file, options, vocab_size)
    for one in () if split else found:
        if one.kind == "folder":
            audit.queue_rest_of(one.store, one.path)


def _find(audit: Audit, paths: list[str], storage: StorageOptions | None) -> Iterator[Found]:
    """What each path names. A gap in a brace range is one problem, and hides no other file."""
    resolve = resolver(storage)
    for typed in paths:
        store, whole = resolve(typed)
        exists = store.stat(whole) or store.listdir(whole) is not None
        for path in [typed] if exists else expand_braces(typed):
            with audit.watching(resolve(path)[1], "missing"):
                for index in find(path, tuple(_DESCRIBED), storage, prefix_of=".bin")[0].files:
                    _check_has_tokens(audit, index)
                yield from find_paths(path, storage)


def _check_has_tokens(audit: Audit, index: File) -> None:
    for suffix, described in _DESCRIBED.items():
        name = index.name.removesuffix(suffix) + described
        if index.name.endswith(suffix) and index.sibling(name) is None:
            path = f"{index.folder}/{name}"
            audit.report("missing", path, f"{path} is missing beside its index. Copy it again.")


def _files(audit: Audit, found: list[Found], split: str | None, may_lack: bool) -> list[File]:
    """The shards of a split, or of all. If some are gone, the others are still given."""
    files, sound = [], []
    for one in found:
        try:
            own = shards_in(one)
            if split is None and not own:
                names: list[str | None] = [*splits_held(one)] or [None]
                own = [file for name in names for file in token_files([one], name)]
            sound.append(one)
        except DataError as error:
            audit.report("missing", one.path, str(error))
            own = [file for file in one.files if not is_side_file(file.name)]
            files += own
        files += own if split is None else []
    try:
        with audit.watching(sound[0].path if sound else "", "missing"):
            files += token_files(sound, split) if split and sound else []
    except MissingSplit:
        if not may_lack:
            raise
    return files


def _queue_listed(
    audit: Audit, listing: File, storage: StorageOptions | None, vocab_size: int | None
) -> None:
    def check(file: File, is_shard: bool) -> None:
        with audit.watching(file, "not as listed"):
            actual = file.store.actual(file)
            if is_shard:
                _check(audit, actual, catalog.options, vocab_size or settings.get("vocab_size"))

    with audit.watching(listing):
        catalog, settings = load_listing(listing, storage)
        shards = set(catalog.shards["file"].tolist())
        for place, file in enumerate(catalog.files):
            size = file.size * (place in shards)
            audit.queue(file, file.path, size, partial(check, file, place in shards))


def _queue(audit: Audit, file: File, options: ReadOptions, vocab_size: int | None) -> None:
    check = partial(_check, audit, file, options, vocab_size)
    audit.queue(file, file.path, file.size, check)
    if audit.metadata(file.store, file.folder):
        for side in filter(None, map(file.sibling, sides_of(file.name))):
            audit.queue_checksum(side)


def _check(audit: Audit, file: File, options: ReadOptions, vocab_size: int | None) -> None:
    reading, metadata = FileReading(audit, file), audit.metadata(file.store, file.folder)
    if vocab_size is None and metadata and file.name in metadata.files:
        vocab_size = metadata.vocab_size
    with audit.watching(file):
        stored = open_tokens(file, options)
        if not stored.num_tokens:
            audit.report("corrupt", file, f"{file} holds no tokens. Copy it again, or remove it.")
        _check_ids(audit, stored, reading, vocab_size)
        _check_mask(audit, stored)
        for _ in stored.bounds.starts() if stored.bounds else ():
            audit.advance(0)
    reading.finish()


def _chunks(audit: Audit, stored: TokenFile, reading: FileReading) -> Iterator[np.ndarray]:
    """Ids that lie end to end are read in the same pass as the file's checksum."""
    width = stored.dtype.itemsize
    is_plain = stored.source is stored.file and len(stored.runs.offset) == 1
    for start in range(0, stored.num_tokens, CHUNK // width):
        stop = min(start + CHUNK // width, stored.num_tokens)
        if is_plain:
            offset = int(stored.runs.offset[0]) + start * width
            yield np.frombuffer(reading.read(offset, (stop - start) * width), stored.dtype)
        else:
            audit.advance(0)
            yield stored.read(start, stop)


def _check_ids(
    audit: Audit, stored: TokenFile, reading: FileReading, vocab_size: int | None
) -> None:
    file, limit, doubts = stored.file, vocab_size or 2**63, list(stored.doubts)
    start, outside, example, largest = 0, 0, "", 0
    for ids in _chunks(audit, stored, reading):
        largest = max(largest, int(ids.max()))
        if ids.max() >= limit or (stored.dtype.kind == "i" and ids.min() < 0):
            wrong = (ids < 0) | (ids > min(limit - 1, largest))
            at = int(wrong.argmax())
            outside += int(np.count_nonzero(wrong))
            example = example or f"{ids[at]}, at offset {start + at:,}"
        if stored.format in _BARE and len(ids) >= _ENOUGH_IDS:
            # Opening sees three samples of a file, which may have been joined from several.
            doubts += filter(None, [width_doubt(ids[:_ENOUGH_IDS].tobytes(), stored.dtype)])
        start += len(ids)
        audit.saw_id(largest)
    audit.count(tokens=stored.num_tokens, files_without_vocab_size=int(vocab_size is None))
    for doubt in dict.fromkeys(doubts):
        if _ABOUT_WIDTH.search(doubt):
            audit.report("wrong width", file, f"{file}: {doubt}")
        else:
            warn(f"{file}: {doubt}")
    if outside:
        allowed = f"outside a vocabulary of {vocab_size:,}" if vocab_size else "below 0"
        audit.report(
            "id out of range",
            file,
            f"{file} has {outside:,} of its ids {allowed}; the first is {example}. "
            "Check vocab_size, dtype and the file.",
        )


def _check_mask(audit: Audit, stored: TokenFile) -> None:
    if stored.mask is None:
        return
    scored, step = 0, CHUNK // 8
    with audit.watching(stored.file, "mask"):
        for start in range(0, stored.num_tokens, step):
            mask = stored.read_mask(start, min(start + step, stored.num_tokens))
            scored += 0 if mask is None else int(mask.sum())
            audit.advance(0)
        audit.count(masked_tokens=stored.num_tokens, scored_tokens=scored)
        if stored.num_tokens and not scored:
            message = f"{stored.file}: its mask {stored.mask.name!r} scores no token."
            audit.report("mask", stored.file, f"{message} Write it again, or give mask=False.")
