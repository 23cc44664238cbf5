"""Positions and sizes as users write them: in samples, or as an amount such as "10B tokens"."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import TypeVar

from shardfeed._checks import integer, plain
from shardfeed._errors import ConfigError

_AMOUNT = re.compile(
    r"\s*([0-9][0-9_]{0,30}(?:\.[0-9]{1,30})?(?:e\+?[0-9]{1,2})?)\s*([kmbt]?)\s*tokens?\s*",
    re.IGNORECASE | re.ASCII,
)
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}

_Value = TypeVar("_Value")


def samples_in(what: str, value: object, seq_len: int | None, low: int = 0) -> int:
    """The samples that `value` stands for. Tokens count `seq_len` a sample, rounded up."""
    value = plain(value)
    if isinstance(value, float) and value.is_integer():  # as in 1e12
        value = int(value)
    if not isinstance(value, str):
        return integer(what, value, low)
    if not (match := _AMOUNT.fullmatch(value)):
        raise ConfigError(
            f'{what} must be a number of samples, or an amount such as "10B tokens" (with K, M, B '
            f"or T), not {value!r}."
        )
    if seq_len is None:
        raise ConfigError(
            f"{what} is {value!r}, but only token views of one seq_len can count in tokens. Give a "
            "number of samples."
        )
    tokens = Fraction(match[1].replace("_", "")) * _MULTIPLES[match[2].lower()]
    return integer(what, -(-tokens // seq_len), low)


def by_position(
    what: str, values: Mapping[object, _Value], seq_len: int | None
) -> list[tuple[int, _Value]]:
    """The entries of a schedule or a ramp, in order, each with its position in samples."""
    keys: dict[int, object] = {}
    for key in values:
        position = samples_in(f"A key of {what}", key, seq_len)
        if keys.setdefault(position, key) is not key:
            raise ConfigError(
                f"{what} has two entries for sample {position:,}: {keys[position]!r} and {key!r}. "
                "Leave one out."
            )
    return [(position, values[key]) for position, key in sorted(keys.items())]
