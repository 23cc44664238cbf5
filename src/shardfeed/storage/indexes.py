"""The cache of indexes: named arrays on disk, built once and mapped by every rank of a node."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.storage.files import File

_DESCRIPTION = "index.json"


def cache_folder() -> Path:
    from platformdirs import user_cache_dir

    return Path(os.environ.get("SHARDFEED_CACHE") or user_cache_dir("shardfeed")).expanduser()


class IndexWriter:
    """Takes an index piece by piece, so that building needs little memory."""

    def __init__(self, folder: Path) -> None:
        self.scratch = folder / "scratch"  # for the builder's own files; removed afterwards
        self.facts: dict[str, Any] = {}  # small JSON values to keep with the arrays
        self._folder = folder
        self._arrays: dict[str, tuple[str, int]] = {}
        self.scratch.mkdir(parents=True)

    def append(self, name: str, values: Any, dtype: DTypeLike = np.int64) -> None:
        """Add to the one-dimensional array `name`."""
        array = np.ascontiguousarray(values, dtype).reshape(-1)
        with open(self._folder / name, "ab") as out:
            out.write(array.data)
        _, length = self._arrays.get(name, ("", 0))
        self._arrays[name] = (array.dtype.str, length + len(array))

    def _finish(self, kind: str, files: Sequence[File]) -> None:
        shutil.rmtree(self.scratch)
        description = {
            "kind": kind,
            "first_file": files[0].path,
            "files": len(files),
            "arrays": self._arrays,
            "facts": self.facts,
        }
        (self._folder / _DESCRIPTION).write_text(json.dumps(description))
        for path in self._folder.iterdir():  # a crash must not leave a finished name on holes
            with open(path, "rb") as written:
                os.fsync(written.fileno())


class Index:
    """Read-only arrays by name, and `facts`. It holds no descriptor, and pickles as its path."""

    def __init__(self, folder: Path) -> None:
        description = json.loads((folder / _DESCRIPTION).read_text())
        self.folder = folder
        self.facts: dict[str, Any] = description["facts"]
        self._arrays = {
            name: _native.map_file(str(folder / name)).view(dtype).reshape(length)
            for name, (dtype, length) in description["arrays"].items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Index, (self.folder,)


def cached_index(
    kind: str, files: Sequence[File], settings: object, build: Callable[[IndexWriter], None]
) -> Index:
    """The index that `build` makes of these versions of `files`, from the cache if it is there.

    `kind` names the layout, as in "documents-1": raise its number when the layout changes.
    `settings` is a JSON value that holds all else on which the result depends.
    """
    from filelock import FileLock

    key = digest([settings, [(file.path, file.size, file.version) for file in files]])
    folder = cache_folder() / "indexes" / f"{kind}-{key}"
    if index := _open(folder):
        return index
    unfinished = folder.with_suffix(".unfinished")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if index := _open(folder):
                return index
            _remove([folder, unfinished])
            try:
                writer = IndexWriter(unfinished)
                build(writer)
                writer._finish(kind, files)
                unfinished.rename(folder)
            finally:
                _remove([unfinished])
            return Index(folder)
    except OSError as error:
        raise ConfigError(
            f"Cannot write the index of {files[0]} to {folder.parent}: {error.strerror or error}. "
            "Set SHARDFEED_CACHE to a writable folder with room."
        ) from error


def digest(value: object) -> str:
    """A short hash of a JSON value."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _open(folder: Path) -> Index | None:
    try:
        return Index(folder)
    except (OSError, ValueError, KeyError, TypeError):  # absent or damaged: build it again
        return None


def _remove(folders: Iterable[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
