"""From the weights that users give to the numbers that a blend takes, the same on every machine."""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from decimal import ROUND_HALF_EVEN, Context, Decimal, localcontext
from fractions import Fraction
from typing import Any

import numpy as np

Exact = Mapping[str, Fraction | int]  # weights by name
Weights = tuple[tuple[str, float], ...]  # of the sources that are drawn at all

_LARGEST_SUM = 2**61

DIGITS = Context(30, ROUND_HALF_EVEN, -99, 99, traps=[])

_COARSE = Context(3, ROUND_HALF_EVEN, -999, 999, traps=[])
_FINE = Context(45, ROUND_HALF_EVEN, -9999, 9999, traps=[])
# A base is within 0.5% of its first three digits. So for an exponent below the number of terms,
# the rest of the series is under 0.005 ** 17, a tenth of the margin.
_TERMS = 17
_BELOW, _ABOVE = _FINE.subtract(1, Decimal("1e-38")), _FINE.add(1, Decimal("1e-38"))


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


@functools.lru_cache(4)
def power_function(exponent: Decimal) -> Callable[[Decimal], Decimal]:
    """`DIGITS.power(base, exponent)` for bases from 0 to 1, in 15 µs where that takes 80.

    A long schedule over many sources needs half a million powers. This keeps those of bases cut to
    three digits, and goes on from them by the binomial series. Where that leaves the 30th digit in
    doubt, `decimal` decides.
    """

    def slowly(base: Decimal) -> Decimal:
        return DIGITS.power(base, exponent)

    if exponent >= _TERMS or exponent == int(exponent):  # `decimal` multiplies whole powers out
        return slowly
    with localcontext(_FINE):
        coefficients = [Decimal(1)]
        for k in range(1, _TERMS):
            coefficients.insert(0, coefficients[0] * (exponent - k + 1) / k)
    coarse_power = functools.lru_cache(1 << 14)(lambda near: _FINE.power(near, exponent))

    def power(base: Decimal) -> Decimal:
        if not base:
            return slowly(base)
        near, series = _COARSE.plus(base), Decimal(0)
        with localcontext(_FINE):
            excess = base / near - 1
            for coefficient in coefficients:
                series = series * excess + coefficient
            series *= coarse_power(near)
        low, high = DIGITS.multiply(series, _BELOW), DIGITS.multiply(series, _ABOVE)
        return low if low == high else slowly(base)

    return power
