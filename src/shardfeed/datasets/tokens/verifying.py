"""Checks token files one by one, where `sf.tokens` would stop at the first fault."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from shardfeed._checks import optional_integer
from shardfeed.datasets.audit import CHUNK, Audit, FileReading
from shardfeed.datasets.tokens.opening import read_options
from shardfeed.discovery import discover
from shardfeed.discovery.splits import ALL
from shardfeed.formats.tokens import open_tokens, sides_of
from shardfeed.formats.tokens.base import IDS, TokenFile
from shardfeed.formats.tokens.headerless import WrongWidth, wrong_width
from shardfeed.formats.tokens.layouts import LISTING, TOKENS
from shardfeed.formats.tokens.listing import load_listing
from shardfeed.formats.tokens.look import Nearby, ReadOptions
from shardfeed.formats.tokens.surveying import shards_among
from shardfeed.storage.files import File
from shardfeed.storage.paths import StorageOptions

_BARE = ("headerless", "dolma")  # formats whose files do not record their dtype
_ENOUGH_IDS = 1024  # in a chunk, to judge their width


def check_files(audit: Audit, paths: list[str], arguments: Mapping[str, Any]) -> None:
    """Queue a check of each file. `arguments` are those of `sf.tokens`; no split means all."""
    storage, split = arguments.get("storage_options"), arguments.get("split") or ALL
    options = read_options(*(arguments.get(key) for key in ("dtype", "column", "mask")))
    vocab_size = optional_integer("vocab_size", arguments.get("vocab_size"))
    sources = discover(
        paths, TOKENS, split, storage, lambda path, fault: audit.report("missing", path, str(fault))
    ).sources
    for source in sources:
        if source.layout == LISTING:
            _queue_listed(audit, source.files[0], storage, vocab_size)
    shards, nearby = shards_among([one.files[0] for one in sources if one.layout != LISTING])
    for file in shards:
        check = partial(_check, audit, file, options, nearby, vocab_size)
        audit.queue(file, file.path, file.size, check)
        if audit.metadata(file.store, file.folder):
            for side in filter(None, map(file.sibling, sides_of(file.name))):
                audit.queue_checksum(side)


def _queue_listed(
    audit: Audit, file: File, storage: StorageOptions | None, vocab_size: int | None
) -> None:
    def check(listed: File, is_shard: bool) -> None:
        with audit.watching(listed, "not as listed"):
            actual = listed.store.actual(listed)
            if is_shard:
                _check(audit, actual, catalog.options, None, limit)

    with audit.watching(file):
        listing = load_listing(file, storage)
        catalog, limit = listing.catalog, vocab_size or listing.settings.get("vocab_size")
        shards = set(catalog.shards["file"].tolist())
        for place, listed in enumerate(catalog.files):
            size = listed.size * (place in shards)
            audit.queue(listed, listed.path, size, partial(check, listed, place in shards))
        with audit.watching(file, "not as listed"):
            listing.check_folders(file)


def _check(
    audit: Audit, file: File, options: ReadOptions, nearby: Nearby | None, vocab_size: int | None
) -> None:
    reading, metadata = FileReading(audit, file), audit.metadata(file.store, file.folder)
    if vocab_size is None and metadata and file.name in metadata.files:
        vocab_size = metadata.vocab_size
    with audit.watching(file):
        try:
            stored = open_tokens(file, options, nearby)
        except WrongWidth as error:
            return audit.report("wrong width", file, str(error))
        _check_ids(audit, stored, reading, vocab_size)
        _check_mask(audit, stored)
        for _ in stored.bounds.starts() if stored.bounds else ():
            audit.advance(0)
    reading.finish()


def _chunks(audit: Audit, stored: TokenFile, reading: FileReading) -> Iterator[np.ndarray]:
    """Ids that lie end to end are read in the same pass as the file's checksum."""
    width = stored.dtype.itemsize
    is_plain = stored.source is stored.file and stored.runs.size == 1
    for start in range(0, stored.num_tokens, CHUNK // width):
        stop = min(start + CHUNK // width, stored.num_tokens)
        if is_plain:
            offset = int(stored.runs.offsets[IDS][0]) + start * width
            yield np.frombuffer(reading.read(offset, (stop - start) * width), stored.dtype)
        else:
            audit.advance(0)
            yield stored.read(start, stop)


def _check_ids(
    audit: Audit, stored: TokenFile, reading: FileReading, vocab_size: int | None
) -> None:
    file, limit = stored.file, vocab_size or 2**63
    start, outside, example, largest = 0, 0, "", 0
    for ids in _chunks(audit, stored, reading):
        largest = max(largest, int(ids.max()))
        if ids.max() >= limit or (stored.dtype.kind == "i" and ids.min() < 0):
            wrong = (ids < 0) | (ids > min(limit - 1, largest))
            at = int(wrong.argmax())
            outside += int(np.count_nonzero(wrong))
            example = example or f"{ids[at]}, at offset {start + at:,}"
        # Opening sees three samples of a file, which may have been joined from several.
        judged = stored.format in _BARE and len(ids) >= _ENOUGH_IDS
        if judged and (fault := wrong_width(ids[:_ENOUGH_IDS].tobytes(), stored.dtype)):
            audit.report("wrong width", file, f"{file} {fault}")
        start += len(ids)
        audit.saw_id(largest)
    audit.count(tokens=stored.num_tokens, files_without_vocab_size=int(vocab_size is None))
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
