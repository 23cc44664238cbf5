"""Turns raw text, chats, pairs and audio into shards that `sf.tokens` and `sf.utterances` open.

The output depends on the inputs and settings alone, not on the workers or on interruptions.
"""

import importlib as _importlib
import typing as _typing

from shardfeed.prepare._pipeline import Summary

if _typing.TYPE_CHECKING:
    from shardfeed.prepare._chat import chat
    from shardfeed.prepare._pairs import pairs
    from shardfeed.prepare._speech import speech
    from shardfeed.prepare._text import text

__all__ = ["Summary", "chat", "pairs", "speech", "text"]


def __getattr__(name: str) -> object:
    if name in __all__:  # on first use, so that a worker imports only what its own job needs
        return getattr(_importlib.import_module(f"{__name__}._{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
