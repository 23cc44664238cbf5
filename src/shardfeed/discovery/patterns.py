"""From what users type (files, folders, globs, brace ranges, URLs) to files and folders."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal, NamedTuple, cast

from shardfeed._errors import ConfigError, DataError
from shardfeed.discovery.prepared import why_absent
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.paths import Path, Paths, StorageOptions, in_natural_order, natural, resolver

_WILDCARD = re.compile(r"[*?[]")
_MOST_BRACES = 12
_MOST_NAMES = 1 << 22  # that braces make: bracex may hold them all in memory
_MOST_PATTERNS = 1 << 16  # that braces make of one with a wildcard: each lists a folder
_TOGETHER = 4096  # names of a range


class Found(NamedTuple):
    """What one of the user's paths names."""

    path: str
    kind: Literal["file", "folder", "pattern", "braces"]
    files: list[File]  # in natural order
    folders: list[str]  # that a pattern or braces name
    store: Store  # resolving `path` again would lose the secrets of a URL


# Is given a path and what is wrong with it. If it returns, the search goes on without that path.
Report = Callable[[str, DataError], None]


def raising(path: str, fault: DataError) -> None:
    raise fault


def find(
    paths: Paths,
    options: StorageOptions | None = None,
    prefix_of: str | None = None,
    report: Report = raising,
) -> list[Found]:
    """Expand each path, in order. One that names nothing may lack the suffix `prefix_of`."""
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    listed = list(cast(Iterable[Path], paths)) if several else [cast(Path, paths)]
    for path in listed or [""]:
        if not isinstance(path, str | os.PathLike) or not path:
            # Only the type is shown, as a URL may hold a secret.
            what = "nothing" if isinstance(path, str) else f"a value of type {type(path).__name__}"
            raise ConfigError(
                f"Expected a path or a list of paths, but got {what}. Data in memory is a "
                'Dataset, a table or a list of dicts, such as [{"input_ids": [5, 6]}].'
            )
    resolved = list(map(resolver(options), listed))
    globbed = isinstance(paths, Iterator) and all(isinstance(one, os.PathLike) for one in listed)
    if globbed or isinstance(paths, set | frozenset):  # their own order may differ between ranks
        resolved.sort(key=lambda one: natural(one[1]))
    return _find_each(resolved, prefix_of, report)


def _find_each(
    paths: list[tuple[Store, str]], prefix_of: str | None, report: Report
) -> list[Found]:
    def look(one: tuple[Store, str]) -> Found | None:
        try:
            return _find(*one, prefix_of, report)
        except DataError as fault:
            report(one[1], fault)
            return None

    return [found for found in for_each(look, paths) if found]


def _find(store: Store, path: str, prefix_of: str | None, report: Report) -> Found:
    if file := store.stat(path):
        return Found(path, "file", [file], [], store)
    prefixed = store.stat(path + prefix_of) if prefix_of else None
    # Megatron keeps the indexes of the prefix `a` in the folder `a/cache`.
    if store.is_folder(path) and not (prefixed and store.listdir(path) == ["cache"]):
        return Found(path, "folder", [], [], store)
    if prefixed:
        return Found(path, "file", [prefixed], [], store)
    braced = re.sub("_OP_(.*?)_CL_", r"{\1}", path)  # as NeMo spells braces
    if "{" in braced and next(_without_braces(braced)) != braced:
        return _in_braces(store, braced, prefix_of, report)
    if not _WILDCARD.search(path):
        raise why_absent(store, path, f"{path} does not exist. Check the path.{_hint(store, path)}")
    matches = in_natural_order(set(_glob(store, re.sub(r"(/\*\*)+(?=/|$)", "/**", path))))
    files = for_each(store.stat, matches)
    folders = [match for match, file in zip(matches, files, strict=True) if file is None]
    for folder in folders:
        if not store.is_folder(folder):
            raise DataError(f"{folder} is a broken link or not a regular file. Fix or remove it.")
    if re.search(r"\*\*(/\*)?$", path):  # it matches the files in those folders too
        folders = []
    if not any(files) and not folders:
        raise why_absent(
            store, path, f"No file matches {path}. Check the pattern.{store.why_missing()}"
        )
    return Found(path, "pattern", [file for file in files if file], folders, store)


def _hint(store: Store, path: str) -> str:
    """For a path that names nothing."""
    name = re.fullmatch(r"(/.*|)/([\w-]+/[\w-]+(?:\.\d[\w-]*)*)", path)
    if name and store.is_folder(f"{name[1]}/") and not store.is_folder(os.path.dirname(path)):
        return f" For a dataset on the Hugging Face Hub, write hf://datasets/{name[2]}."
    return store.why_missing()


def _without_braces(pattern: str) -> Iterator[str]:
    import bracex

    if pattern.count("{") > _MOST_BRACES:
        raise ConfigError(f"{pattern} has more than {_MOST_BRACES} braces. Use * or a list.")
    try:
        yield from bracex.iexpand(pattern, keep_escapes=True, limit=_MOST_NAMES)
    except bracex.ExpansionLimitException:
        raise ConfigError(f"{pattern} makes over {_MOST_NAMES:,} names. Check the range.") from None


def _in_braces(store: Store, pattern: str, prefix_of: str | None, report: Report) -> Found:
    files: dict[str, File] = {}
    folders: list[str] = []
    paths = _without_braces(pattern)  # lazily: a range that is far too long fails at its first gap
    if _WILDCARD.search(pattern) and any(islice(_without_braces(pattern), _MOST_PATTERNS, None)):
        raise ConfigError(f"{pattern} makes over {_MOST_PATTERNS:,} patterns. Use * for the range.")
    while some := list(islice(paths, _TOGETHER)):
        members = _find_each([(store, path) for path in some], prefix_of, report)
        if not members and len(some) == _TOGETHER:  # `report` has let the gaps pass
            raise DataError(f"{pattern} lacks {_TOGETHER:,} files in a row. Check the range.")
        for member in members:
            files.update((file.path, file) for file in member.files)
            folders += [member.path] if member.kind == "folder" else member.folders
    return Found(pattern, "braces", [files[one] for one in in_natural_order(files)], folders, store)


def _glob(store: Store, pattern: str, literal: int = 0) -> Iterator[str]:
    """Match one path component at a time. The first `literal` characters hold no wildcard."""
    wildcard = _WILDCARD.search(pattern, literal)
    if wildcard is None:
        if store.stat(pattern) or store.is_folder(pattern):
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
