import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.datasets.filters import Condition

COLUMNS = {
    "n": pa.array([1, 2, None, 127, -3], pa.int8()),
    "x": pa.array([0.1, 2.5, 3.0, float("nan"), None], pa.float32()),
    "language": pa.array(["en", "de", None, "en-GB", "sw"]).dictionary_encode(),
    "meta.ok": pa.chunked_array([[True, False], [None, True, True]]),
    "length": np.array([10, 0, 5, 7, 4], np.uint32),
    "day": pa.array([0, 365, 400, None, 1], pa.date32()),
    "empty": pa.nulls(5),
}


def kept(text):
    return np.flatnonzero(Condition(text).evaluate(COLUMNS, 5)).tolist()


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("n >= 2", [1, 3]),
        ("not n >= 2", [0, 4]),
        ("n != 2", [0, 3, 4]),
        ("1 <= n < 100", [0, 1]),
        ("n + n > 200", [3]),
        ("n / 2 == 0.5", [0]),
        ("n % 2 == 1", [0, 3, 4]),
        ("n / length > 0", [0, 3]),
        ("length - 6 < 0", [1, 2, 4]),
        ("x == 0.1", [0]),
        ("x != 2.5", [0, 2]),
        ("x in (0.1, 3)", [0, 2]),
        ("n in (1.5, 2, -3)", [1, 4]),
        ("language in ('en', 'de')", [0, 1]),
        ("language not in ['en']", [1, 3, 4]),
        ("language in []", []),
        ("'en' in language", [0, 3]),
        ("meta.ok", [0, 3, 4]),
        ("n > 100 or x == 3", [2, 3]),
        ("day >= '1971-01-01'", [1, 2]),
        ("n is None", [2]),
        ("empty > 1", []),
        ("not empty == 'a' or n == 1", [0]),
        ("  n > 0\n and length > 5", [0, 3]),
    ],
)
def test_rows_are_kept_as_in_python_and_nulls_drop_them(text, rows):
    assert kept(text) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n = 1", "cannot be parsed"),
        ("n > 1 AND x > 1", "cannot be parsed"),
        ("open('file') == n", "not supported"),
        ("(n > 1) & (x > 1)", "not supported"),
        ("'language' == 'en'", "no column"),
        ("language in ('en')", "needs a list"),
        ("language in (en, de)", "in quotes"),
        ("n == None", "is None"),
        ("language > 3", "language is string"),
        ("language in (1, 2)", "language is string"),
        ("language / 2 > 1", "language is string"),
        ("n in ('1',)", "n is int64"),
        ("n + 1", "not true or false"),
        ("n < 10 ** 40", "does not suit"),
        (lambda row: True, "takes text"),
    ],
)
def test_a_wrong_condition_is_refused(text, message):
    with pytest.raises(sf.ConfigError, match=message):
        kept(text)


def test_a_long_chain_of_alternatives():
    assert kept(" or ".join(f"n == {n}" for n in range(2, 1500))) == [1, 3]


def test_an_unknown_column_lists_the_others():
    with pytest.raises(sf.ConfigError, match=r"a\.parquet.*Did you mean 'language'"):
        Condition("langauge == 'en'").check_columns(COLUMNS, "a.parquet")


def test_spelling_does_not_change_the_text():
    condition = pickle.loads(pickle.dumps(Condition('(a>=1)  and b=="x"')))
    assert (condition.text, condition.columns) == ("a >= 1 and b == 'x'", ("a", "b"))


def combined(parts, operators):
    return st.tuples(parts, st.sampled_from(operators), parts).map(lambda p: f"({' '.join(p)})")


NUMBERS = st.recursive(
    st.sampled_from(["a", "b", "2", "-3", "0.5"]),
    lambda inner: (
        combined(inner, "+-*") | inner.map("({} // 3)".format) | inner.map("({} / 4)".format)
    ),
    max_leaves=4,
)
CONDITIONS = st.recursive(
    combined(NUMBERS, ["<", "<=", "==", "!="]) | NUMBERS.map("({} in (1, 2, -3))".format),
    lambda inner: combined(inner, ["and", "or"]) | inner.map("(not {})".format),
    max_leaves=3,
)


@given(CONDITIONS, st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=1))
def test_any_condition_agrees_with_python(text, rows):
    text += " and a == a"
    columns = dict(zip("ab", np.array(rows, np.int8).T, strict=True))
    expected = [eval(text, {"a": a, "b": b}) for a, b in rows]
    assert Condition(text).evaluate(columns, len(rows)).tolist() == expected
