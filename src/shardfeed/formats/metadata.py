"""`shardfeed.json`: what `prepare` records beside the shards that it writes.

Users store this file, so every later release reads version 1. Readers pass over keys that they do
not know; the version rises only when an old reader would misread the shards.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfeed._checks import LARGEST
from shardfeed._errors import DataError
from shardfeed.storage.files import File, Store, for_each

NAME = "shardfeed.json"
VERSION = 1


class Checksum(NamedTuple):
    size: int
    sha256: str  # in hexadecimal, as `sha256sum` prints it


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """One prepared folder. What does not apply to its kind is None."""

    kind: str  # "text" or "speech"
    finished: bool
    job: str  # a hash of the inputs and settings, by which a rerun knows its own work

    tokenizer: str | None = None
    eos: int | None = None
    bos: int | None = None
    vocab_size: int | None = None

    features: str | None = None  # the log-mel recipe
    bands: int | None = None
    normalize: str | None = None  # what suits the recipe; mels are stored without it

    counts: Mapping[str, int] = field(default_factory=dict)
    files: Mapping[str, Checksum] = field(default_factory=dict)  # by name in the folder

    def encode(self) -> bytes:
        values = {key.name: getattr(self, key.name) for key in dataclasses.fields(self)}
        values["files"] = {name: entry._asdict() for name, entry in self.files.items()}
        present = {key: value for key, value in values.items() if value is not None}
        return json.dumps({"version": VERSION, **present}, indent=1).encode() + b"\n"


def read_metadata(file: File) -> Metadata | None:
    """What was recorded of `file`, or None if `prepare` did not write it."""
    return read_all_metadata([file])[0]


def read_all_metadata(files: Iterable[File]) -> list[Metadata | None]:
    """`read_metadata` of each file, at one look a folder."""
    files = list(files)
    stores = {file.folder: file.store for file in files}
    found = for_each(lambda folder: folder_metadata(stores[folder], folder), list(stores))
    by_folder = dict(zip(stores, found, strict=True))
    return [
        metadata if (metadata := by_folder[file.folder]) and file.name in metadata.files else None
        for file in files
    ]


def folder_metadata(store: Store, folder: str) -> Metadata | None:
    """A folder's metadata, if it has any. A `DataError` if `prepare` has not finished there."""
    file = store.stat(f"{folder}/{NAME}")
    if file is None:
        return None
    metadata = parse_metadata(file)
    if not metadata.finished:
        raise DataError(
            f"{folder} is unfinished: `shardfeed prepare {metadata.kind}` is still writing it, or "
            "was stopped. Run the same command again to finish the rest."
        )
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
        return Metadata(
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
    "tokenizer": str,
    "eos": int,
    "bos": int,
    "vocab_size": int,
    "features": str,
    "bands": int,
    "normalize": str,
}


def _typed(values: object, key: str, kind: type) -> Any:
    value = values.get(key) if isinstance(values, dict) else None
    if type(value) is not kind:
        raise ValueError(f"{key!r} is missing or not of type {kind.__name__}")
    least = 1 if key in ("vocab_size", "bands") else 0
    if type(value) is int and not least <= value <= LARGEST:
        raise ValueError(f"{key!r} is out of range")
    return value
