"""The words in the names of files and folders that tell training data from held-out data."""

import functools
import os
import re
from collections.abc import Sequence

from shardfeed.discovery.splits import MissingSplit as MissingSplit

SPLITS = ("train", "val", "test", "dev", "eval")
VALIDATION = ("val", "valid", "validation")  # one word


def has_word(name: str, word: str) -> bool:
    """Whether `word` stands whole in `name`, in any letter case."""
    word = word.lower()
    if word not in name.lower() and word not in VALIDATION:
        return False
    choices = "|".join(VALIDATION) if word in VALIDATION else re.escape(word)
    before, after = ("[0-9]" if edge.isdigit() else "[a-z]" for edge in (word[0], word[-1]))
    return re.search(f"(?<!{before})({choices})(?!{after})", name.lower()) is not None


def splits_named(name: str) -> tuple[str, ...]:
    """Those of `SPLITS` that are words of one name."""
    return _splits_named(re.sub("[0-9]+", "0", name))  # shards differ only in their numbers


@functools.lru_cache(maxsize=1024)
def _splits_named(name: str) -> tuple[str, ...]:
    return tuple(word for word in SPLITS if has_word(name, word))


def relative_paths(paths: Sequence[str]) -> list[str]:
    """Each path without the folders that all of them share, whose names tell none apart."""
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071 - URLs too
    return [path[shared:] for path in paths]


def splits_of(paths: Sequence[str]) -> list[tuple[str, ...]]:
    """The splits that each of the paths is named for, by its own name or by a folder's.

    A folder that is called just `val`, or the like, decides. Otherwise the file's name does, and
    then the nearest folder that has such a word.
    """
    found = []
    for path in relative_paths(paths):
        *folders, name = path.split("/")
        names = [*filter(_is_split, reversed(folders)), name, *reversed(folders)]
        found.append(next(filter(None, map(splits_named, names)), ()))
    return found


def in_split(paths: Sequence[str], split: str) -> list[bool]:
    """Which of the paths belong to `split`, which may be any word.

    Files are chosen by their own names. If none has the word, they are chosen by their folders.
    """
    parts = [path.split("/") for path in relative_paths(paths)]
    wanted, splits = splits_named(split), splits_of(paths)
    by_name = [
        has_word(names[-1], split) and not (wanted and set(wanted).isdisjoint(own))
        for names, own in zip(parts, splits, strict=True)
    ]
    if any(by_name):
        return by_name
    by_folder = [
        any(has_word(folder, split) for folder in names[:-1])
        and not (wanted and set(wanted).isdisjoint(own))
        for names, own in zip(parts, splits, strict=True)
    ]
    if any(by_folder) or any(splits) or not paths:
        return by_folder
    shared = paths[0].split("/")[: -len(parts[0])]
    named = [folder for folder in shared if _is_split(folder) or folder == split]
    return [bool(named) and has_word(named[-1], split)] * len(paths)


def _is_split(folder: str) -> bool:
    return folder.lower().removeprefix("split=") in (*SPLITS, *VALIDATION)
