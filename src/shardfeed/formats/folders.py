"""Finds the inputs in a folder tree."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shardfeed._errors import some, warn
from shardfeed.formats.metadata import NAME
from shardfeed.formats.splits import splits_named
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import files_among, natural

T = TypeVar("T")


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
    return files_among(store, [f"{folder}/{name}" for name in names])


def training_split(folder: str, found: list[T], path_of: Callable[[T], str]) -> list[T]:
    """What was found in a folder; but where it is all named by split, only that for training."""
    named = [(one, splits_named(path_of(one)[len(folder) :])) for one in found]
    train = [one for one, words in named if words == ("train",)]
    held_out = [one for one, words in named if words not in ((), ("train",))]
    if not train or not held_out:
        return found
    shown = some([path_of(one)[len(folder) + 1 :] for one in held_out])
    if len(train) + len(held_out) < len(found):
        warn(
            f"{folder} is read whole, with {shown}, as not all of it is named by split. To "
            "hold a split out, name the files to read."
        )
        return found
    warn(
        f"{folder} holds several splits. Reading the training split, without {shown}. "
        "Name a split's files to read it."
    )
    return train
