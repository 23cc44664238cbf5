"""Finds a loader's state in whatever a training script has saved it in."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardfeed._checks import import_extra
from shardfeed._errors import StateError
from shardfeed.loader.loader import Loader
from shardfeed.storage.files import File
from shardfeed.storage.local import LocalStore
from shardfeed.storage.paths import StorageOptions, find

_REMEDY = "Save loader.state_dict() with json.dump, and give that file."
_DEPTH = 6


def restore(loader: Loader, path: str, options: StorageOptions | None, remix: bool) -> None:
    """Load the state at `path` that is this loader's. A validation loader's may be there too."""
    [found] = find(path, (".json",), options)
    states = [state for file in found.files for state in _states_in(_content(file), _DEPTH)]
    if not states:
        raise StateError(f"{found.path} holds no loader's state. {_REMEDY}")
    errors, places = [], set()
    for state in states:
        try:
            loader.load_state_dict(state, remix=remix)
            places.add(loader.position)
        except StateError as error:
            errors.append(error)
    if not places:
        raise StateError(f"{found.path}: {str(errors[0]).replace('remix=True', '--remix')}")
    if len(places) > 1:
        listed = ", ".join(f"{place:,}" for place in sorted(places)[:5])
        raise StateError(f"{found.path} holds states at several positions ({listed}). Give one.")


def _content(file: File) -> Any:
    if file.read(0, min(file.size, 4)) == b"PK\x03\x04":
        return _checkpoint(file)
    try:
        if file.read(0, min(file.size, 1)) == b"\x80":
            raise ValueError("it is a pickle, and those are never opened")
        return json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise StateError(
            f"{file} is neither JSON nor a PyTorch checkpoint ({error}). {_REMEDY}"
        ) from None


def _checkpoint(file: File) -> Any:
    """Mapped where it can be, so that the weights are not read. No code in it is run."""
    torch, local = import_extra("torch", "torch"), isinstance(file.store, LocalStore)
    try:
        source = file.path if local else file.open()
        return torch.load(source, map_location="cpu", weights_only=True, mmap=local)
    except Exception as error:  # the library raises no narrower class
        raise StateError(
            f"PyTorch cannot open {file} safely ({type(error).__name__}): it is damaged, or holds "
            f"objects other than tensors and plain values. {_REMEDY}"
        ) from error


def _states_in(value: object, depth: int) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping) and {"version", "order", "position"} <= value.keys():
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _states_in(inner, depth - 1)
