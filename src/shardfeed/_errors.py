"""The errors and the warning that shardfeed raises, and lists for their messages."""

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


class ShardfeedError(Exception):
    """The base of shardfeed's errors. Each message names the place, the cause and the remedy."""

    __module__ = "shardfeed"


class ConfigError(ShardfeedError):
    """An argument or setting is wrong, or does not suit the data."""

    __module__ = "shardfeed"


class DataError(ShardfeedError):
    """A file is missing, malformed, or changed while it was in use."""

    __module__ = "shardfeed"


class BadSampleError(DataError):
    """One sample cannot be made, although its storage works. `skip_bad` passes over these."""


class StateError(ShardfeedError):
    """A saved state or a position does not belong to this loader."""

    __module__ = "shardfeed"


class ShardfeedWarning(UserWarning):
    """About speed, the cache or a count. What would change what a model learns is an error."""


def warn(message: str) -> None:
    """Issue a warning that points at the first caller outside shardfeed."""
    level = 2
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ShardfeedWarning, stacklevel=level)


def raised_by_shardfeed(error: BaseException) -> bool:
    """Whether a caught exception began in this package, and not in the user's code."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code.co_filename.startswith(_PACKAGE)


def some(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def spelt(names: Sequence[str]) -> str:
    """Names from a file, such as its columns, which may be of any number and length."""
    return ", ".join(repr(name[:40]) for name in names[:24])
