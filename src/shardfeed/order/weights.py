"""From the weights that users give to the numbers that a blend takes, the same on every machine."""

import decimal
import hashlib
import json
import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

Weights = tuple[tuple[str, float], ...]  # of the sources that are drawn at all

_LARGEST_SUM = 2**61


def tempered(weights: Mapping[str, Fraction], temperature: Fraction) -> dict[str, Fraction]:
    """Raise weights to `1 / temperature`, in decimal: a machine's `pow` may round otherwise."""
    if temperature == 1:
        return dict(weights)
    largest, power = max(weights.values()), 1 / temperature
    with decimal.localcontext(decimal.Context(30, decimal.ROUND_HALF_EVEN, -99, 99, traps=[])):
        exponent = _decimal(power)
        return {name: Fraction(_decimal(w / largest) ** exponent) for name, w in weights.items()}


def whole_numbers(weights: Mapping[str, Fraction | int]) -> Weights:
    """The smallest integers in the same proportion, by name; rounded only if they are huge."""
    scale = math.lcm(*(weight.denominator for weight in weights.values()))
    numbers = {name: w.numerator * (scale // w.denominator) for name, w in weights.items()}
    total, common = sum(numbers.values()), math.gcd(*numbers.values())
    if total // common > _LARGEST_SUM:
        numbers = {name: number * _LARGEST_SUM // total for name, number in numbers.items()}
        common = math.gcd(*numbers.values())
    return tuple((name, number // common) for name, number in sorted(numbers.items()) if number)


def float_shares(weights: Mapping[str, Fraction | int]) -> Weights:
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


def _decimal(number: Fraction) -> decimal.Decimal:
    return decimal.Decimal(number.numerator) / number.denominator
