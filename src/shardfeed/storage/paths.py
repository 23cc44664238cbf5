"""From what users type (files, folders, globs, brace ranges, URLs) to files."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple, cast
from urllib.parse import unquote

from shardfeed._errors import ConfigError, DataError
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.local import LOCAL
from shardfeed.storage.remote import urls
from shardfeed.storage.remote.store import RemoteStore

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
StorageOptions = Mapping[str, Any]

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_COLLAPSED_URL = re.compile(r"^(s3a?|gs|az|hf|https?):/(?!/)")  # as pathlib leaves one
_WILDCARD = re.compile(r"[*?[]")
_IMPOSSIBLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes
_MOST_BRACES = 12
_NUMBER = re.compile("([0-9]+)")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")


class Found(NamedTuple):
    """The files that one of the user's paths stands for."""

    path: str
    kind: Literal["file", "folder", "pattern"]
    files: list[File]
    store: Store  # resolving `path` again would lose the secrets of a URL
    barren: Sequence[str] = ()  # folders that its braces name, and that gave no file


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


def find(
    paths: Paths,
    suffixes: tuple[str, ...],
    options: StorageOptions | None = None,
    prefix_of: str | None = None,
) -> list[Found]:
    """Expand each path, in the order given, to its files in natural order.

    A folder gives its own files that end in one of `suffixes`, hidden ones aside. With no
    suffixes the caller walks folders itself, so each one in braces becomes a path of its own.
    A path that names nothing may be a file's name without the suffix `prefix_of`.
    """
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    listed = list(cast(Iterable[Path], paths)) if several else [cast(Path, paths)]
    for path in listed or [""]:
        if not isinstance(path, str | os.PathLike) or not path:
            # Only the type is shown, as a URL may hold a secret.
            what = "nothing" if isinstance(path, str) else f"a value of type {type(path).__name__}"
            raise ConfigError(f"Expected a path or a list of paths, but got {what}.")
    resolved = list(map(resolver(options), listed))
    globbed = isinstance(paths, Iterator) and all(isinstance(one, os.PathLike) for one in listed)
    if globbed or isinstance(paths, set | frozenset):  # their own order may differ between ranks
        resolved.sort(key=lambda one: natural(one[1]))
    found = for_each(lambda one: _find(*one, suffixes, prefix_of), resolved)
    return found if suffixes else [one for each in found for one in _folders_apart(each)]


def _folders_apart(found: Found) -> Iterator[Found]:
    if found.files or not found.barren:
        yield found._replace(barren=())
    yield from (Found(folder, "folder", [], found.store) for folder in found.barren)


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
    folder = ordered[0].rpartition("/")[0] + "/"
    shared = len(folder) if ordered[-1].startswith(folder) and ordered[0].startswith(folder) else 0
    return sorted(ordered, key=lambda path: natural(path[shared:]))


def _find(store: Store, path: str, suffixes: tuple[str, ...], prefix_of: str | None) -> Found:
    if file := store.stat(path):
        return Found(path, "file", [file], store)
    if (names := store.listdir(path)) is not None:
        wanted = [name for name in names if name.endswith(suffixes) and not name.startswith(".")]
        return Found(
            path, "folder", files_among(store, [f"{path}/{name}" for name in wanted]), store
        )
    if prefix_of and (file := store.stat(path + prefix_of)):
        return Found(path, "file", [file], store)
    if _BRACES.search(path):
        if path.count("{") > _MOST_BRACES:
            raise ConfigError(f"{path} has more than {_MOST_BRACES} braces. Use * or a list.")
        files: dict[str, File] = {}
        barren: list[str] = []
        paths = expand_braces(path)  # lazily: a range that is far too long fails at its first gap
        while some := list(islice(paths, 4096)):
            members = for_each(lambda one: _find(store, one, suffixes, prefix_of), some)
            files |= {file.path: file for member in members for file in member.files}
            barren += [member.path for member in members if not member.files]
        ordered = [files[one] for one in in_natural_order(files)]
        return Found(path, "pattern", ordered, store, barren)
    if not _WILDCARD.search(path):
        raise DataError(f"{path} does not exist. Check the path.{store.why_missing()}")
    files_found = files_among(store, list(_glob(store, re.sub(r"(/\*\*)+(?=/|$)", "/**", path))))
    if not files_found:
        raise DataError(f"No file matches {path}. Check the pattern.{store.why_missing()}")
    return Found(path, "pattern", files_found, store)


def files_among(store: Store, paths: Sequence[str]) -> list[File]:
    """Listed entries as sorted files. Folders are passed over; a broken link is not."""

    def look(path: str) -> File | None:
        file = store.stat(path)
        if file is None and store.listdir(path) is None:
            raise DataError(f"{path} is a broken link or not a regular file. Fix or remove it.")
        return file

    return [file for file in for_each(look, in_natural_order(set(paths))) if file]


def expand_braces(pattern: str) -> Iterator[str]:
    """Expand `{000..127}` and `{a,b}` as a shell does."""
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    first, last, choices = match.groups()
    options: Iterable[str]
    if choices is None:
        width = len(first) if first.startswith("0") else 0
        low, high = sorted((int(first), int(last)))
        options = (str(number).zfill(width) for number in range(low, high + 1))
    else:
        options = choices.split(",")
    for option in options:
        yield from expand_braces(pattern[: match.start()] + option + pattern[match.end() :])


def _glob(store: Store, pattern: str, literal: int = 0) -> Iterator[str]:
    """Match one path component at a time. The first `literal` characters hold no wildcard."""
    wildcard = _WILDCARD.search(pattern, literal)
    if wildcard is None:
        if store.stat(pattern):
            yield pattern
        return
    folder = pattern[: pattern.rindex("/", 0, wildcard.start())]
    part, slash, rest = pattern[len(folder) + 1 :].partition("/")
    if part == "**":
        yield from _glob(store, f"{folder}/{rest or '*'}", len(folder))
        part, slash, rest = "*", "/", f"**/{rest}"
    for name in store.listdir(folder) or ():
        hidden = name.startswith(".") and not part.startswith(".")
        if not hidden and (name == part or fnmatch.fnmatchcase(name, part)):
            path = f"{folder}/{name}"
            yield from _glob(store, f"{path}/{rest}", len(path)) if slash else [path]
