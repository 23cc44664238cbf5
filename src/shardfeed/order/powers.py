"""Decimal powers to 30 digits: the very digits that `decimal` gives, several times faster."""

import functools
from collections.abc import Callable
from decimal import ROUND_HALF_EVEN, Context, Decimal, localcontext

DIGITS = Context(30, ROUND_HALF_EVEN, -99, 99, traps=[])

_COARSE = Context(3, ROUND_HALF_EVEN, -999, 999, traps=[])
_FINE = Context(45, ROUND_HALF_EVEN, -9999, 9999, traps=[])
# A base is within 0.5% of its first three digits. So for an exponent below the number of terms,
# the rest of the series is under 0.005 ** 17, a tenth of the margin.
_TERMS = 17
_BELOW, _ABOVE = _FINE.subtract(1, Decimal("1e-38")), _FINE.add(1, Decimal("1e-38"))


@functools.lru_cache(4)
def power_function(exponent: Decimal) -> Callable[[Decimal], Decimal]:
    """`DIGITS.power(base, exponent)`, for bases from 0 to 1.

    It keeps the powers of bases cut to three digits, and goes on from those by the binomial series.
    Where that leaves the 30th digit in doubt, `decimal` decides.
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
