"""Stored columns as fields, `document_numbers`, and `corpus.by`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from support.token_reference import documents_of, read
from support.tokens import EOS, joined, random_documents, write_bin

VIEWS = {
    "windows": lambda corpus: corpus.windows(6, drop_tails=True),
    "blocks": lambda corpus: corpus.blocks(6, drop_tails=True),
    "rows": lambda corpus: corpus.rows(6, too_long="truncate"),
    "pack": lambda corpus: corpus.pack(6, document_multiple=2),
    "where": lambda corpus: corpus.where("length != 3").pack(6),
}


def write_table(path, lengths, first=0):
    """The id of token t of document d is 100 (d + 1) + t, and all columns follow from the ids."""
    ids = [100 * (first + d + 1) + np.arange(length) for d, length in enumerate(lengths)]
    top = [[[token, token + 1, token + 2] for token in one.tolist()] for one in ids]
    table = pa.table(
        {
            "input_ids": pa.array(ids, pa.list_(pa.int32())),
            "weights": pa.array([one / 4 for one in ids], pa.list_(pa.float32())),
            "top": pa.array(top, pa.list_(pa.list_(pa.int16(), 3))),
            "score": first + 1.0 + np.arange(len(ids)),
            "name": [f"d{first + d + 1}" for d in range(len(ids))],
        }
    )
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=3)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return sf.tokens(path)


def unchanged(sample, rng):
    return sample


@settings(max_examples=50)
@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=12).map(lambda some: [*some, 7]),
    suffix=st.sampled_from([".parquet", ".arrow"]),
    views=st.lists(st.sampled_from([*VIEWS]), min_size=1, max_size=2),
    mapped=st.booleans(),
    data=st.data(),
)
def test_columns_stay_with_their_tokens(tmp_path_factory, lengths, suffix, views, mapped, data):
    corpus = write_table(tmp_path_factory.mktemp("c") / f"a{suffix}", lengths)
    corpus = corpus.exclude(data.draw(st.lists(st.integers(0, len(lengths) - 1), max_size=2)))
    sources = [VIEWS[view](corpus) for view in views]
    sources = [one.map(unchanged) for one in sources] if mapped else sources
    fields = ("input_ids", "cu_seqlens", "attention_mask", "source_ids", "weights", "top", "score")
    fields += ("name", "document_numbers")
    for batch in sf.Loader(sf.mix(sources), 4, fields=fields, drop_last=False):
        real = batch["attention_mask"]
        ids = batch["input_ids"] * real
        assert (batch["weights"].dtype, batch["top"].dtype) == (np.float32, np.int16)
        assert np.array_equal(batch["weights"], ids / 4)
        assert np.array_equal(batch["top"], (ids[..., None] + [0, 1, 2]) * real[..., None])

        starts = np.arange(len(ids)) * 6 if {*views} == {"rows"} else batch["cu_seqlens"][:-1]
        stored = (ids.ravel()[starts] // 100).tolist()
        assert batch["score"].tolist() == stored
        assert batch["name"] == [f"d{one}" if one else None for one in stored]
        for number, one, start in zip(batch["document_numbers"], stored, starts, strict=True):
            is_filtered = views[batch["source_ids"][start // 6]] == "where"
            assert number == (one - 1 - lengths[:one].count(3) * is_filtered if one else -1)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("options", [{"pad_multiple": 4, "pad_side": "left"}, {"fold_to": 2}])
def test_columns_follow_the_shape_of_a_batch(tmp_path, options, mapped):
    corpus = write_table(tmp_path / "a.arrow", [3, 5, 2, 7])
    view = corpus.windows(8) if "fold_to" in options else corpus.rows(16)
    fields = ("input_ids", "cu_seqlens", "top", "score")
    view = view.map(unchanged) if mapped else view
    batch = sf.Loader(view, 2, shuffle=False, fields=fields, **options).batch(0)
    assert np.array_equal(batch["top"][..., 0], batch["input_ids"])
    firsts = batch["input_ids"].ravel()[batch["cu_seqlens"][:-1]] // 100
    assert batch["score"].tolist() == firsts[firsts > 0].tolist()


def test_small_batches_with_a_column_stay_right_once_they_are_bundled(tmp_path):
    view = write_table(tmp_path / "a.arrow", [5] * 100).windows(4)
    with sf.Loader(view, 2, fields=("input_ids", "weights")) as loader:
        for _, batch in zip(range(600), loader.stream(), strict=False):
            assert np.array_equal(batch["weights"], batch["input_ids"] / 4)


def test_numbers_are_those_of_explain_and_go_on_through_an_extension(tmp_path):
    documents = random_documents(30, 12)
    old, new = (
        sf.tokens(write_bin(tmp_path / name, joined(some)), eos=EOS).pack(16)
        for name, some in (("old.bin", documents[:20]), ("new.bin", documents[20:]))
    )
    data = old.extended(new)
    loader = sf.Loader(data, len(data), fields=("packed", "document_numbers"))
    batch = loader.batch(0)
    sequences = np.split(batch["input_ids"].ravel(), batch["cu_seqlens"][1:-1])
    found = {n: ids for n, ids in zip(batch["document_numbers"], sequences, strict=True) if n >= 0}
    np.testing.assert_equal(found, dict(enumerate(documents)))
    assert [piece.document for piece in loader.explain(0)] == [*found]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_map_reads_columns_that_are_no_fields(tmp_path, workers):
    def weigh(sample, rng):
        try:
            each = np.asarray(sample["score"])[sample["document_ids"]] * sample.get("weights")
        except Exception:
            each = None
        return {
            **sample,
            "each": each,
            "first": sample["document_numbers"][0],
            "has": "top" in sample,
        }

    view = write_table(tmp_path / "a.parquet", [3, 5, 2, 7]).pack(8).map(weigh)
    plain = sf.tokens(write_bin(tmp_path / "b.bin", [1, 9] * 8), eos=9).pack(8)
    data, fields = sf.mix([plain, view]), ("input_ids", "source_ids")
    with sf.Loader(data, len(data), fields=fields, workers=workers) as loader:
        batch = next(iter(loader))
    own, ids = batch["source_ids"] == 1, batch["input_ids"]
    assert [*batch] == [*fields, "each", "first", "has"]
    assert np.array_equal(batch["each"], ids // 100 * ids / 4)
    assert np.array_equal(batch["first"][own], ids[own, 0] // 100 - 1)
    assert batch["has"][own].all()


def test_a_map_may_change_the_columns_that_are_fields(tmp_path):
    def change(sample, rng):
        return {
            **sample,
            "weights": sample["weights"] * sample["score"],
            "score": 0.25,
            "name": "x",
        }

    view = write_table(tmp_path / "a.parquet", [2, 1]).rows(2)
    batch = read(view.map(change), ("weights", "score", "name"))
    assert batch["weights"].tolist() == [[25, 25.25], [100, 0]]
    assert (batch["score"].tolist(), batch["name"]) == ([0.25, 0.25], ["x", "x"])
    with pytest.raises(sf.ConfigError, match="top as float64"):
        read(view.map(lambda sample, rng: {**sample, "top": sample["top"] / 2}), "top")


def test_a_field_that_a_source_lacks_is_refused(tmp_path):
    view = write_table(tmp_path / "a.parquet", [2, 1]).rows(2)
    plain = sf.tokens(write_bin(tmp_path / "b.bin", [1, 9] * 8), eos=9).rows(2)
    with pytest.raises(sf.ConfigError, match="weights"):
        sf.Loader(view, 1, fields="weight")
    with pytest.raises(sf.ConfigError, match="'plain' lacks"):
        sf.Loader(sf.mix({"table": view, "plain": plain}), 1, fields=("lm", "score"))


def test_by_gives_a_corpus_for_each_value(tmp_path):
    languages = ["en", "de", "EN", None, "en ", "de", "sw", "en"]
    table = {"input_ids": [[i, i] for i in range(8)], "lang": languages, "year": [10, 9] * 4}
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=3)
    corpus = sf.tokens(tmp_path)

    def firsts(parts):
        return [(name, [one[0] for one in documents_of(part)]) for name, part in parts.items()]

    parts = corpus.by("lang")
    assert firsts(parts) == [("de", [1, 5]), ("en", [0, 2, 4, 7]), ("sw", [6]), ("unknown", [3])]
    assert firsts(parts["en"].by("year")) == [("9", [7]), ("10", [0, 2, 4])]
    assert firsts(corpus.where("year == 10").by("lang")) == [("en", [0, 2, 4]), ("sw", [6])]
    assert firsts(parts["en"].where("year > 9").split(a=2, b=1)) == [("a", [0, 2]), ("b", [4])]
    data = sf.mix({name: part.exclude([0]).rows(2) for name, part in parts.items()})
    batch = sf.Loader(data, 8, fields=("input_ids", "scored")).batch(0)
    assert sorted(batch["input_ids"][batch["scored"], 0]) == [2, 4, 5, 7]
    with pytest.raises(sf.ConfigError, match="lang"):
        corpus.by("language")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2.5, 3], [1, 2.5, 3]),
        ([None, 1, 2.5], [np.nan, 1, 2.5]),
        ([2.5, None], [2.5, np.nan]),
        ([[1, 2], [0.5, 3]], [[1, 2], [0.5, 3]]),
    ],
)
def test_a_column_takes_the_widest_type_of_its_shards(tmp_path, values, expected):
    for number, value in enumerate(values):
        table = pa.table({"input_ids": [[5, 6, 7]], "margin": [value]})
        pq.write_table(table, tmp_path / f"{number}.parquet")
    view = sf.tokens(tmp_path).rows(4)
    with sf.Loader(view, len(values), fields=("lm", "margin"), shuffle=False) as loader:
        np.testing.assert_array_equal(loader.batch(0)["margin"], expected)
