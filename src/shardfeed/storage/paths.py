"""From a path or a URL to the store that keeps it, and the natural order of paths."""

import os
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from shardfeed._errors import ConfigError
from shardfeed._strings import common_prefix
from shardfeed.storage.files import Store
from shardfeed.storage.local import LOCAL
from shardfeed.storage.remote import urls
from shardfeed.storage.remote.store import RemoteStore

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
StorageOptions = Mapping[str, Any]

_COLLAPSED_URL = re.compile(r"^(s3a?|gs|az|hf|https?):/(?!/)")  # as pathlib leaves one
_IMPOSSIBLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes
_NUMBER = re.compile("([0-9]+)")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")


def resolve(path: Path, options: StorageOptions | None = None) -> tuple[Store, str]:
    """The store that keeps `path`, and the path made whole and free of secrets."""
    return resolver(options)(path)


def resolver(options: StorageOptions | None = None) -> Callable[[Path], tuple[Store, str]]:
    """`resolve` for many paths. Those of one bucket share a store, and so its listings."""
    stores: dict[urls.Origin, RemoteStore] = {}

    def resolve_one(path: Path) -> tuple[Store, str]:
        text = _COLLAPSED_URL.sub(r"\1://", os.fspath(path))
        if text.startswith("file://"):
            text = unquote(text.removeprefix("file://").removeprefix("localhost"))
        if odd := _IMPOSSIBLE.search(text):
            raise ConfigError(f"A path holds the character {odd[0]!r}, as no name can. Remove it.")
        if not urls.is_url(text):
            return LOCAL, os.path.abspath(os.path.expanduser(text))
        origin, whole = urls.parse(text)
        if origin not in stores:
            stores[origin] = RemoteStore.at(origin, options)
        if "//" in text.partition("://")[2].rpartition("@")[2]:
            stores[origin].learn_spelling(whole)
        return stores[origin], whole

    return resolve_one


def natural(text: str) -> tuple[list[int | str], str]:
    """A sort key that puts `2` before `10`."""
    parts: list[Any] = _NUMBER.split(text)
    parts[1::2] = map(int, parts[1::2])
    return parts, text


def digits_as_zeros(paths: Sequence[str]) -> list[bytes]:
    """A key for each path, which those of a corpus's shards mostly share."""
    return "\0".join(paths).encode(errors="surrogatepass").translate(_DIGITS_AS_ZEROS).split(b"\0")


def in_natural_order(paths: Iterable[str]) -> list[str]:
    """`sorted(paths, key=natural)`, but quick for the many like names of a corpus."""
    ordered = sorted(paths)
    if len(set(digits_as_zeros(ordered))) <= 1:
        return ordered
    # What all share at either end decides nothing, and mostly just a number is left.
    start = len(common_prefix(ordered).rstrip(string.digits))
    end = re.sub(r"(?s).*[0-9]", "", ordered[0])
    numbers = [path[start:].removesuffix(end) for path in ordered if path.endswith(end)]
    if len(numbers) == len(ordered) and all(map(_NUMBER.fullmatch, numbers)):
        return sorted(ordered, key=dict(zip(ordered, map(int, numbers), strict=True)).__getitem__)
    return sorted(ordered, key=lambda path: natural(path[start:]))
