"""Finds the inputs in a folder tree."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shardfeed._errors import DataError, warn
from shardfeed.formats.metadata import NAME
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.paths import natural

T = TypeVar("T")

_HELD_OUT = {"dev", "eval", "test", "val", "valid", "validation"}


def listing(store: Store, folder: str) -> list[str] | None:
    """A folder's visible names in natural order, or None if it is none."""
    names = store.listdir(folder)
    if names is None:
        return None
    return sorted((n for n in names if not n.startswith(".") and n != "__MACOSX"), key=natural)


def subfolders(
    store: Store, folder: str, names: Sequence[str], out: str
) -> Iterator[tuple[str, list[str]]]:
    """Those of `names` that are folders, with their listings. Prepared ones are no input."""
    for name in names:
        path = f"{folder}/{name}"
        inside = listing(store, path) if path != out else None
        if inside is not None and NAME not in inside:
            yield path, inside


def files_named(store: Store, folder: str, names: Sequence[str]) -> list[File]:
    """Those of `names` that are files."""

    def look(name: str) -> File | None:
        file = store.stat(f"{folder}/{name}")
        if file is None and store.listdir(f"{folder}/{name}") is None:
            raise DataError(f"{folder}/{name} is a broken link or a pipe. Mend or remove it.")
        return file

    return [file for file in for_each(look, names) if file]


def training_split(folder: str, found: list[T], path_of: Callable[[T], str]) -> list[T]:
    """What was found in a folder; but where it is all named by split, only that for training."""
    words = [set(re.split("[^a-z]+", path_of(one)[len(folder) :].lower())) for one in found]
    held_out = [one for one, own in zip(found, words, strict=True) if own & _HELD_OUT]
    train = [
        one for one, own in zip(found, words, strict=True) if "train" in own and not own & _HELD_OUT
    ]
    if not train or not held_out or len(train) + len(held_out) < len(found):
        return found
    shown = ", ".join(path_of(one)[len(folder) + 1 :] for one in held_out[:3])
    more = f" and {len(held_out) - 3:,} more" if len(held_out) > 3 else ""
    warn(
        f"{folder} holds several splits. Preparing the training split, without {shown}{more}. "
        "Name a split's files to prepare it."
    )
    return train
