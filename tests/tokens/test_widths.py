"""Batches of `rows` that are as wide as their longest row, and the costs of packed rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from support import token_reference as reference
from support.tokens import EOS, random_documents, write_megatron

KEYS = ("input_ids", "targets", "attention_mask", "position_ids", "sample_ids")


@pytest.fixture
def documents():
    return random_documents(200, 40)


@pytest.fixture
def corpus(tmp_path, documents):
    return sf.tokens(write_megatron(tmp_path / "a", documents))


def padded(values, width, padding, side):
    spare = [padding] * (width - len(values))
    return [*spare, *values] if side == "left" else [*values, *spare]


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=40).filter(any),
    budget=st.integers(32, 100),
    multiple=st.sampled_from([None, 1, 8, 7]),
    side=st.sampled_from(["left", "right"]),
    stored_pad=st.sampled_from([None, 3]),
    mapped=st.booleans(),
)
def test_a_budget_gives_each_row_once_in_batches_no_wider_than_needed(
    tmp_path_factory, lengths, budget, multiple, side, stored_pad, mapped
):
    documents = [[10 + i] * length for i, length in enumerate(lengths)]
    stored = [one + [3] * (i % 5) * bool(one and stored_pad) for i, one in enumerate(documents)]
    corpus = sf.tokens(write_megatron(tmp_path_factory.mktemp("c") / "a", stored))
    view = corpus.rows(24, pad_id=2, too_long="truncate", stored_pad=stored_pad or False)
    view = view.map(lambda sample, rng: sample) if mapped else view
    expected, seen = list(reference.rows([documents], 24)), []
    options = {"pad_multiple": multiple, "pad_side": side, "drop_last": False}
    for batch in sf.Loader(view, token_budget=budget, fields=KEYS, **options):
        rows = [expected[sample] for sample in batch["sample_ids"]]
        longest = max(len(row.inputs) for row in rows)
        width = longest + -longest % (multiple or 1)
        assert len(rows) * width <= budget
        for i, row in enumerate(rows):
            assert batch["input_ids"][i].tolist() == padded(row.inputs, width, 2, side)
            assert batch["targets"][i].tolist() == padded(row.targets, width, -100, side)
            real = batch["attention_mask"][i] == 1
            assert real.tolist() == padded([True] * len(row.inputs), width, False, side)
            assert batch["position_ids"][i, real].tolist() == [*range(len(row.inputs))]
        seen += batch["sample_ids"].tolist()
    assert sorted(seen) == [*range(len(expected))]


@pytest.mark.parametrize(("side", "more"), [("right", []), ("left", ["position_ids"])])
def test_hf_has_a_mask_once_widths_vary(corpus, side, more):
    batch = sf.Loader(corpus.rows(64), 4, pad_multiple=8, pad_side=side, fields="hf").batch(0)
    assert [*batch] == ["input_ids", "attention_mask", "labels", *more]
    mask = batch["attention_mask"]
    assert mask.shape[1] == -(-mask.sum(1).max() // 8) * 8
    follows = (mask == 1) & (mask.cumsum(1) > 1)
    assert np.array_equal(batch["labels"], np.where(follows, batch["input_ids"], -100))


def test_a_fixed_width_can_be_padded_on_the_left(corpus, documents):
    batch = sf.Loader(corpus.rows(64, pad_id=1), 1, shuffle=False, pad_side="left").batch(0)
    assert batch["input_ids"][0].tolist() == padded(documents[0], 64, 1, "left")


@pytest.mark.parametrize(
    "option", [{"pad_multiple": 8}, {"pad_side": "left"}, {"token_budget": 99}]
)
def test_only_rows_vary_in_width(corpus, option):
    with pytest.raises(sf.ConfigError, match="rows"):
        sf.Loader(sf.mix([corpus.rows(64), corpus.pack(64)]), 2, **option)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_map_sees_its_own_tokens_and_what_it_adds_is_padded(corpus, documents, side):
    def add(sample, rng):
        ids = sample["input_ids"]
        return {**sample, "labels": ids, "ones": np.ones((len(ids), 2)), "length": len(ids)}

    view, options = corpus.rows(64).map(add), {"pad_multiple": 16, "pad_side": side}
    batch = sf.Loader(view, 6, shuffle=False, fields="hf", **options).batch(0)
    mask = batch["attention_mask"]
    assert batch["length"].tolist() == [len(one) for one in documents[:6]]
    assert np.array_equal(batch["labels"], np.where(mask, batch["input_ids"], -100))
    assert np.array_equal(batch["ones"], np.stack([mask, mask], 2))


def test_a_budget_resumes_on_other_ranks_with_the_same_batches(corpus):
    def loader(**place):
        return sf.Loader(corpus.rows(64), token_budget=128, fields=KEYS, **place)

    with loader() as first:
        batches = first.stream()
        for _ in range(5):
            next(batches)
        state, rest = first.state_dict(), [next(batches) for _ in range(3)]
    for rank, expected in enumerate(rest):
        with loader(rank=rank, world_size=3) as resumed:
            resumed.load_state_dict(state)
            np.testing.assert_equal(next(resumed.stream()), expected)


def test_a_packed_row_costs_its_documents_squared_lengths(corpus):
    view = corpus.pack(32)
    batch = reference.read(view, ("cu_seqlens", "seq_lengths"))
    costs = np.bincount(batch["cu_seqlens"][:-1] // 32, batch["seq_lengths"] ** 2.0)
    assert np.array_equal(view._costs(np.arange(len(view))), costs)


@pytest.mark.parametrize("most", [1, 2, 5, 1000])
def test_max_documents_bounds_each_row_and_wastes_few(tmp_path, most):
    lengths = np.random.default_rng(0).lognormal(3, 1.2, 2000).astype(int).clip(1, 255)
    documents = [[*[10 + i] * length, EOS] for i, length in enumerate(lengths)]
    corpus = sf.tokens(write_megatron(tmp_path / "a", documents))
    view = corpus.pack(256, max_documents=most)
    batch = reference.read(view, ("input_ids", "attention_mask"))
    assert (batch["input_ids"] == EOS).sum(1).max() <= most
    real = batch["input_ids"][batch["attention_mask"] == 1]
    assert sorted(real) == sorted(np.concatenate(documents))
    assert len(view) <= 1.1 * max(len(documents) / most, corpus.num_tokens / 256) + 1
    with sf.Loader(corpus.pack(256), 1) as plain, pytest.raises(sf.StateError, match="max_docu"):
        sf.Loader(view, 1).load_state_dict(plain.state_dict())
