"""`shardfeed.json`: what `prepare` records beside the shards that it writes.

Users store this file, so every later release reads every version. Readers pass over keys that they
do not know. A file has the lowest version whose readers do not misread its shards:

1. Token or mel shards.
2. Token shards with loss masks, which a reader of version 1 would ignore.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfeed._checks import LARGEST
from shardfeed._errors import DataError
from shardfeed.discovery.prepared import NAME as NAME
from shardfeed.discovery.prepared import unfinished
from shardfeed.formats.fingerprints import RecordedTokenizer
from shardfeed.storage.files import File, Store, for_each

MANIFEST = "manifest.parquet"  # of prepared speech; it is written last
VERSION = 2

MASK_SUFFIX = ".mask"  # after a shard's stem: one byte a token, 1 if that token is learnt
COLUMNS_SUFFIX = ".columns.parquet"  # after a shard's stem: one row a document, in order


class Checksum(NamedTuple):
    """A prepared file's size and hash."""

    size: int
    sha256: str  # in hexadecimal, as `sha256sum` prints it


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """One prepared folder. What does not apply to its kind is None."""

    kind: str  # "text", "chat", "pairs" or "speech"
    finished: bool
    job: str  # a hash of the inputs and settings, by which a rerun knows its own work

    tokenizer: str | None = None  # its name
    tokenizer_source: str | None = None  # the hub name or whole path that it was loaded from
    eos: int | None = None
    bos: int | None = None
    vocab_size: int | None = None
    vocabulary: str | None = None  # this and the next are the hashes of a `RecordedTokenizer`
    fingerprint: str | None = None
    engine: str | None = None  # the library that tokenized, and its version
    masked: bool = False  # whether each shard has a `MASK_SUFFIX` file
    columns: tuple[str, ...] = ()  # the columns of each shard's `COLUMNS_SUFFIX` file

    template: str | None = None  # of chats: its name or its file's, with a hash of its text
    train_on: str | None = None
    example: str | None = None  # a conversation, with its scored stretches [[like this]]

    features: str | None = None  # the log-mel recipe
    bands: int | None = None
    normalize: str | None = None  # what suits the recipe; mels are stored without it

    counts: Mapping[str, int] = field(default_factory=dict)
    files: Mapping[str, Checksum] = field(default_factory=dict)  # by name in the folder

    @property
    def recorded_tokenizer(self) -> RecordedTokenizer | None:
        record = RecordedTokenizer(
            self.tokenizer, self.vocabulary, self.vocab_size, self.fingerprint
        )
        return record if self.tokenizer or self.vocabulary else None

    def encode(self) -> bytes:
        values = {key.name: getattr(self, key.name) for key in dataclasses.fields(self)}
        values["files"] = {name: entry._asdict() for name, entry in self.files.items()}
        values |= {"masked": self.masked or None, "columns": self.columns or None}
        present = {key: value for key, value in values.items() if value is not None}
        version = 2 if self.masked else 1
        return json.dumps({"version": version, **present}, indent=1).encode() + b"\n"


def read_metadata(file: File) -> Metadata | None:
    """What was recorded of `file`, or None if `prepare` did not write it."""
    return read_all_metadata([file])[0]


def read_all_metadata(files: Iterable[File]) -> list[Metadata | None]:
    """`read_metadata` of each file, at one look a folder."""
    files = list(files)
    folders = [file.folder for file in files]
    examples = dict(zip(folders, files, strict=True))
    found = for_each(lambda folder: folder_metadata(examples[folder].store, folder), list(examples))
    by_folder = dict(zip(examples, found, strict=True))
    return [
        metadata if metadata and file.name in metadata.files else None
        for file, metadata in zip(files, map(by_folder.get, folders), strict=True)
    ]


def folder_metadata(store: Store, folder: str) -> Metadata | None:
    """A folder's metadata, if it has any. A `DataError` if `prepare` has not finished there."""
    file = store.stat(f"{folder}/{NAME}")
    if file is None:
        return None
    metadata = parse_metadata(file)
    if not metadata.finished:
        raise unfinished(folder, metadata.kind)
    return metadata


def parse_metadata(file: File) -> Metadata:
    """The content of a metadata file, finished or not."""
    try:
        values = json.loads(file.read())
        version = _typed(values, "version", int)
        if version > VERSION:
            raise DataError(
                f"{file} has version {version}, but this release reads up to {VERSION}. "
                "Run: pip install --upgrade shardfeed"
            )
        counts, files = _typed(values, "counts", dict), _typed(values, "files", dict)
        optional = {
            key: _typed(values, key, kind)
            for key, kind in _OPTIONAL.items()
            if values.get(key) is not None
        }
        columns = _typed(values, "columns", list) if "columns" in values else []
        if not all(isinstance(name, str) for name in columns):
            raise ValueError("'columns' is not a list of names")
        return Metadata(
            columns=tuple(columns),
            kind=_typed(values, "kind", str),
            finished=_typed(values, "finished", bool),
            job=_typed(values, "job", str),
            counts={name: _typed(counts, name, int) for name in counts},
            files={
                name: Checksum(_typed(entry, "size", int), _typed(entry, "sha256", str))
                for name, entry in files.items()
            },
            **optional,
        )
    except (RecursionError, ValueError) as error:
        raise DataError(
            f"{file} is damaged, or not from `shardfeed prepare`: {error}. Restore it, or remove "
            "it and give its settings as arguments."
        ) from error


_OPTIONAL = {
    key.name: kind
    for key in dataclasses.fields(Metadata)
    for kind in (str, int)
    if key.type == kind | None
} | {"masked": bool}


def _typed(values: object, key: str, kind: type) -> Any:
    value = values.get(key) if isinstance(values, dict) else None
    if type(value) is not kind:
        raise ValueError(f"{key!r} is missing or not of type {kind.__name__}")
    least = 1 if key in ("vocab_size", "bands") else 0
    if type(value) is int and not least <= value <= LARGEST:
        raise ValueError(f"{key!r} is out of range")
    return value
