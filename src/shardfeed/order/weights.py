"""From the weights that users give to the numbers that a blend takes, the same on every machine."""

import hashlib
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from shardfeed.order.powers import DIGITS, power_function

Exact = Mapping[str, Fraction | int]  # weights by name
Weights = tuple[tuple[str, float], ...]  # of the sources that are drawn at all

_LARGEST_SUM = 2**61


def tempered(weights: Exact, temperature: Fraction) -> Exact:
    """Raise weights to `1 / temperature`, in decimal: a machine's `pow` may round otherwise."""
    if temperature == 1:
        return weights
    largest, power = max(weights.values()), power_function(_quotient(1, temperature))
    return {name: Fraction(power(_quotient(weight, largest))) for name, weight in weights.items()}


def scaled_to_integers(ratios: Mapping[str, tuple[int, int]]) -> dict[str, int]:
    """Integers in the same proportion as some pairs of a numerator and a denominator."""
    scale = math.lcm(*{below for _, below in ratios.values()})
    return {name: above * (scale // below) for name, (above, below) in ratios.items()}


def whole_numbers(weights: Exact) -> Weights:
    """The smallest integers in the same proportion, by name; rounded only if they are huge."""
    numbers: Mapping[str, Any] = weights
    if {*map(type, weights.values())} != {int}:
        numbers = scaled_to_integers({name: w.as_integer_ratio() for name, w in weights.items()})
    total, common = sum(numbers.values()), math.gcd(*numbers.values())
    if total // common > _LARGEST_SUM:
        numbers = {name: number * _LARGEST_SUM // total for name, number in numbers.items()}
        common = math.gcd(*numbers.values())
    return tuple([(name, numbers[name] // common) for name in sorted(numbers) if numbers[name]])


def float_shares(weights: Exact) -> Weights:
    """Shares as Megatron computes them, in the order given, which breaks its ties."""
    floats = {name: float(weight) for name, weight in weights.items() if float(weight)}
    total = float(np.sum(list(floats.values())))
    return tuple((name, weight / total) for name, weight in floats.items())


def shares(weights: Weights) -> dict[str, float]:
    total = math.fsum(weight for _, weight in weights)
    return {name: weight / total for name, weight in weights}


def fingerprint(value: object) -> str:
    """A short hash of some JSON values. States hold these, so it never changes."""
    text = json.dumps(value, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _quotient(above: Fraction | int, below: Fraction | int) -> Decimal:
    return DIGITS.divide(above.numerator * below.denominator, above.denominator * below.numerator)
