"""Checks of users' arguments and installations, each failing with a `ConfigError`."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from shardfeed._errors import ConfigError

LARGEST = 2**62  # of any count or position, so that the sum of two fits in an int64


def plain(value: object) -> object:
    """The Python value of a NumPy scalar, or of an array or tensor with no dimensions."""
    item = getattr(value, "item", None)
    return item() if item and getattr(value, "ndim", None) == 0 else value


def integer(name: str, value: object, low: int = 1, high: int = LARGEST) -> int:
    """Return `value` as a plain int, if it is a whole number from `low` to `high`."""
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ConfigError(f"{name} must be an integer, not {value!r}.")
    number = int(value)
    if not low <= number <= high:
        bound = f"at least {low}" if number < low else f"at most {high}"
        raise ConfigError(f"{name} must be {bound}, not {number}.")
    return number


def optional_integer(name: str, value: object, low: int = 1, high: int = LARGEST) -> int | None:
    return None if value is None else integer(name, value, low, high)


def flag(name: str, value: object) -> bool:
    """Return `value` if it is True or False. Text such as "no" would count as true."""
    if not isinstance(value := plain(value), bool):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return value


def share(name: str, value: object) -> Fraction:
    """Return a weight or share as the exact number that was typed: 0.1 is one tenth."""
    if not isinstance(value, numbers.Real):  # NumPy's float32 prints as typed; its item does not
        value = plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(value) or value < 0:
        raise ConfigError(f"{name} must be finite and not negative, not {value}.")
    return Fraction(str(value))


def one_of(what: str, value: object, choices: Iterable[str]) -> str:
    """Return `value` if it is among `choices`; else list them, and suggest the nearest."""
    known = list(choices)
    if isinstance(value, str) and value in known:
        return value
    near = difflib.get_close_matches(str(value), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    listed = ", ".join(map(repr, known[:24])) + (", ..." if len(known) > 24 else "")
    raise ConfigError(f"Unknown {what} {value!r}.{hint} Choose from {listed}.")


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This needs the package {module} ({error}). Run: pip install 'shardfeed[{extra}]'"
        ) from error
