"""Checks token files one by one, where `sf.tokens` would stop at the first fault."""

from functools import partial

import numpy as np

from shardfeed._checks import optional_integer
from shardfeed.config.settings import located
from shardfeed.config.sources import SourceConfig
from shardfeed.datasets.tokens.opening import integer_dtype, of_split
from shardfeed.formats.tokens import SIDE_SUFFIXES, SUFFIXES, open_tokens
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.inspection.verify.audit import CHUNK, Audit, FileReading
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import expand_braces, find, resolver

_DESCRIBED = {".idx": ".bin", ".ds.index": ".ds"}  # the suffix of an index, and of its tokens


def token_checks(audit: Audit, source: SourceConfig) -> None:
    settings = source.settings
    split = None if "splits" in settings else settings.get("split")
    with located(source.place):
        dtype = integer_dtype(settings["dtype"]) if "dtype" in settings else None
        vocab_size = optional_integer("vocab_size", settings.get("vocab_size"))
        files, folders = _find(audit, source)
        for file in of_split(files, split) if split and files else files:
            audit.queue(file, file.path, file.size, partial(_check, audit, file, dtype, vocab_size))
            metadata = audit.metadata(file.store, file.folder)
            if metadata and (index := file.sibling(file.name.removesuffix(".bin") + ".idx")):
                audit.queue_checksum(index)
    for store, folder in () if split else folders:
        audit.queue_rest_of(store, folder)


def _find(audit: Audit, source: SourceConfig) -> tuple[list[File], list[tuple[Store, str]]]:
    """The token files, and the folders that were named whole."""
    options = source.settings.get("storage_options")
    resolve, files, folders = resolver(options), [], []
    for typed in source.paths:
        store, whole = resolve(typed)
        exists = store.stat(whole) or store.listdir(whole) is not None
        for path in [typed] if exists else expand_braces(typed):
            with audit.watching(resolve(path)[1], "missing"):
                [found] = find(path, (*SUFFIXES, *_DESCRIBED), options, prefix_of=".bin")
                own = [*filter(None, (_tokens_of(audit, file) for file in found.files))]
                if found.kind == "folder":
                    folders.append((found.store, found.path))
                if not found.files:
                    message = f"{found.path} holds no token files. Check the path."
                    audit.report("missing", found.path, message)
                files += own
    return [*dict.fromkeys(files)], folders


def _tokens_of(audit: Audit, file: File) -> File | None:
    """The file itself, or the one that it is an index of."""
    for suffix, described in _DESCRIBED.items():
        if file.name.endswith(suffix):
            name = file.name.removesuffix(suffix) + described
            if (data := file.sibling(name)) is None:
                path = f"{file.folder}/{name}"
                audit.report("missing", path, f"{path} is missing beside its index. Copy it again.")
            return data
    return None if file.name.endswith(SIDE_SUFFIXES) else file


def _check(audit: Audit, file: File, dtype: np.dtype | None, vocab_size: int | None) -> None:
    reading, metadata = FileReading(audit, file), audit.metadata(file.store, file.folder)
    if vocab_size is None and metadata and file.name in metadata.files:
        vocab_size = metadata.vocab_size
    with audit.watching(file):
        stored = open_tokens(file, dtype)
        if not stored.num_tokens:
            audit.report("corrupt", file, f"{file} holds no tokens. Copy it again, or remove it.")
        _check_ids(audit, stored, reading, vocab_size)
        for _ in stored.bounds.starts() if stored.bounds else ():
            audit.advance(0)
    reading.finish()


def _check_ids(
    audit: Audit, stored: TokenFile, reading: FileReading, vocab_size: int | None
) -> None:
    width, limit = stored.dtype.itemsize, vocab_size or 2**63
    outside, example = 0, ""
    for start in range(0, stored.num_tokens, CHUNK // width):
        size = min(CHUNK, (stored.num_tokens - start) * width)
        ids = np.frombuffer(reading.read(stored.data_offset + start * width, size), stored.dtype)
        audit.saw_id(largest := int(ids.max()))
        if largest >= limit or (stored.dtype.kind == "i" and ids.min() < 0):
            wrong = (ids < 0) | (ids > min(limit - 1, largest))
            at = int(wrong.argmax())
            outside += int(np.count_nonzero(wrong))
            example = example or f"{ids[at]}, at offset {start + at:,}"
    audit.count(tokens=stored.num_tokens, files_without_vocab_size=int(vocab_size is None))
    if outside:
        allowed = f"outside a vocabulary of {vocab_size:,}" if vocab_size else "below 0"
        audit.report(
            "id out of range",
            stored.file,
            f"{stored.file} has {outside:,} of its ids {allowed}; the first is {example}. "
            "Check vocab_size, dtype and the file.",
        )
