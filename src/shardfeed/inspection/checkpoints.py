"""Finds a loader's state in whatever a training script has saved it in."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardfeed._checks import import_extra
from shardfeed._errors import StateError
from shardfeed.storage.files import File
from shardfeed.storage.local import LocalStore
from shardfeed.storage.paths import StorageOptions, find

_REMEDY = "Save loader.state_dict() with json.dump, and give that file."
_DEPTH = 6


class SavedRun(NamedTuple):
    """What a checkpoint says about a run's data."""

    path: str
    states: list[Mapping[str, Any]]  # a validation loader's may be among them
    global_step: int | None  # the optimizer steps so far, if Trainer or Lightning saved it


def read_saved_run(path: str, options: StorageOptions | None) -> SavedRun:
    [found] = find(path, (".json",), options)
    contents = [_content(file) for file in found.files]
    states = [state for content in contents for state in _states_in(content, _DEPTH)]
    if not states:
        raise StateError(f"{found.path} holds no loader's state. {_REMEDY}")
    steps = (content.get("global_step") for content in contents if isinstance(content, Mapping))
    return SavedRun(found.path, states, next((one for one in steps if type(one) is int), None))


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
