"""Feeds training jobs from sharded data. Every batch is a function of data, seed and position."""

import importlib as _importlib
import typing as _typing

from shardfeed._errors import ConfigError, DataError, ShardfeedError, StateError
from shardfeed.config import load
from shardfeed.datasets.foreign import dataset
from shardfeed.datasets.mix import mix
from shardfeed.datasets.speech.dataset import utterances
from shardfeed.datasets.tokens.opening import tokens
from shardfeed.loader.loader import Loader

if _typing.TYPE_CHECKING:
    from shardfeed import prepare
    from shardfeed.prepare._cached import chats, pairs, text

__all__ = [
    "ConfigError",
    "DataError",
    "Loader",
    "ShardfeedError",
    "StateError",
    "chats",
    "dataset",
    "load",
    "mix",
    "pairs",
    "prepare",
    "text",
    "tokens",
    "utterances",
]


def __getattr__(name: str) -> object:
    if name == "prepare":  # on first use, as a training job has no need of it
        return _importlib.import_module("shardfeed.prepare")
    if name in __all__:
        return getattr(_importlib.import_module("shardfeed.prepare._cached"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
