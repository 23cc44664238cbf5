import pyarrow as pa
import pytest

from shardfeed import ConfigError
from shardfeed.tables import RowSplit

VALUES = ["train", "Validation", None, " TEST", "extra", "train", "dev-clean"]


@pytest.mark.parametrize(
    "stored", [pa.array, lambda v: pa.chunked_array([pa.array(v).dictionary_encode()])]
)
@pytest.mark.parametrize(
    ("split", "by_name", "rows"),
    [
        ("train", False, [0, 2, 5]),
        ("train", True, [0, 2, 4, 5]),
        ("val", False, [1]),
        ("test", False, [3]),
        ("test", True, [2, 3, 4]),
        ("extra", False, [4]),
        ("dev", False, [6]),
        ("all", False, range(7)),
    ],
)
def test_a_split_selects_rows_and_counts_the_others(stored, split, by_name, rows):
    rule = RowSplit(split, by_name)
    assert rule.mask(stored(VALUES), "a").nonzero()[0].tolist() == [*rows]
    assert rule.left_out == len(VALUES) - len(rows)
    rule.check()


@pytest.mark.parametrize("values", [["train", "test"], ["val", None], ["dev", "test"]])
@pytest.mark.parametrize("split", [None, "de"])
def test_held_out_rows_beside_others_are_refused_across_tables(values, split):
    rule = RowSplit(split, by_name=True)
    assert rule.keeps(values[0], "a")
    with pytest.raises(ConfigError, match=r"^b: .*split="):
        rule.keeps(values[1], "b")


@pytest.mark.parametrize("values", [["test", "Test"], ["train", "extra", None], [0, 1], [[1], [2]]])
def test_rows_with_no_mixture_need_no_split(values):
    assert RowSplit(None).mask(pa.array(values), "a").all()


@pytest.mark.parametrize(("split", "values"), [("val", ["train", "test"]), ("train", [None])])
def test_a_split_that_no_row_names_is_refused(split, values):
    rule = RowSplit(split)
    rule.mask(pa.array(values), "a")
    with pytest.raises(ConfigError, match=f"split='{split}'"):
        rule.check()
