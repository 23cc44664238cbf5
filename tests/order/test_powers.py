"""The quick decimal power, against `decimal`'s own. Its digits are part of the stored order."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.order.weights import DIGITS, power_function

EXPONENTS = [DIGITS.divide(1, Decimal(t)) for t in ("0.06", "0.3", "0.5", "1.43", "2", "5", "1e9")]


@pytest.mark.parametrize("exponent", EXPONENTS, ids=str)
@given(st.lists(st.integers(0, 10**6) | st.integers(0, 10**140), min_size=2, max_size=9))
def test_every_digit_is_the_same(exponent, weights):
    for weight in weights:
        base = DIGITS.divide(weight, max(*weights, 1))
        assert power_function(exponent)(base) == DIGITS.power(base, exponent)


def test_also_where_a_power_lies_half_way_between_two_roundings():
    exponent = Decimal("1.5")
    for root in range(10**10 + 5, 10**10 + 2005, 10):  # its cube has 31 digits, the last a 5
        base = Decimal(f"{root**2}e-22")
        assert power_function(exponent)(base) == DIGITS.power(base, exponent)
