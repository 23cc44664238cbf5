"""Preference pairs: in two rows, packed, and with a shared prompt."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from support.token_reference import read
from support.tokens import write_megatron

SIZES = [(3, 2, 4), (1, 1, 1), (0, 2, 3), (5, 4, 1), (2, 6, 2)]
any_sizes = st.lists(
    st.tuples(st.integers(0, 6), st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=12
)


def write_pairs(folder, sizes, **options):
    """Ids count up from 10, so that each is its pair's alone. Returns the corpus and the pairs."""
    ids = iter(range(10, 60000))
    pairs = [[[next(ids) for _ in range(length)] for length in pair] for pair in sizes]
    columns = (pa.array(one, pa.list_(pa.int32())) for one in zip(*pairs, strict=True))
    table = dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), columns, strict=True))
    table["margin"] = np.arange(len(pairs)) + 0.5
    pq.write_table(pa.table(table), folder / "pairs.parquet", row_group_size=3)
    return sf.tokens(folder / "pairs.parquet", **options), pairs


def alone(prompt, answer):
    """The ids of a sequence, and the targets that score only its answer."""
    ids = prompt + answer
    return ids, [token if token in answer else -100 for token in ids[1:]] + [-100]


def unchanged(sample, rng):
    return sample


@settings(max_examples=15)
@given(
    sizes=any_sizes,
    options=st.sampled_from(
        [{"batch_size": 3}, {"token_budget": 50}, {"token_budget": 50, "pad_side": "left"}]
    ),
    mapped=st.booleans(),
)
def test_rows_hold_the_chosen_and_then_the_rejected(tmp_path_factory, sizes, options, mapped):
    corpus, pairs = write_pairs(tmp_path_factory.mktemp("p"), sizes)
    view, seen = corpus.rows(12).map(unchanged) if mapped else corpus.rows(12), []
    fields = ("dpo", "targets", "pair_ids", "branch_ids", "document_numbers", "margin")
    for batch in sf.Loader(view, fields=fields, drop_last=False, **options):
        numbers, (rows, width) = batch["document_numbers"], batch["input_ids"].shape
        assert rows == 2 * len(numbers)
        assert rows * width <= options.get("token_budget", 72)
        for row in range(rows):
            half, place = divmod(row, len(numbers))
            real = batch["attention_mask"][row] == 1
            if numbers[place] < 0:
                assert not batch["completion_mask"][row].any()
                continue
            prompt, answer = pairs[numbers[place]][0], pairs[numbers[place]][1 + half]
            ids, targets = alone(prompt, answer)
            assert batch["input_ids"][row, real].tolist() == ids
            assert batch["targets"][row, real].tolist() == targets
            scored = batch["input_ids"][row, batch["completion_mask"][row] == 1]
            assert scored.tolist() == answer[not prompt :]
            assert np.array_equal(batch["pair_ids"][row], np.where(real, place, -1))
            assert np.array_equal(batch["branch_ids"][row], real * (1 + half))
            assert batch["margin"][place] == numbers[place] + 0.5
        seen += numbers[numbers >= 0].tolist()
    assert sorted(seen) == [*range(len(pairs))]


@settings(max_examples=25)
@given(sizes=any_sizes, share=st.booleans(), multiple=st.sampled_from([1, 2]), mapped=st.booleans())
def test_each_packed_answer_sees_what_it_would_alone(
    tmp_path_factory, sizes, share, multiple, mapped
):
    corpus, pairs = write_pairs(tmp_path_factory.mktemp("p"), sizes)
    view = corpus.exclude([0]).pack(26, share_prompt=share, document_multiple=multiple)
    view = pickle.loads(pickle.dumps(view.map(unchanged) if mapped else view))
    batch = read(view, ("dpo", "targets", "document_numbers"))
    numbers = batch["document_numbers"]
    numbers = numbers if share else numbers[numbers >= 0][::2]
    assert sorted(numbers) == [*range(1, len(pairs))]
    assert np.array_equal(batch["pair_ids"] >= 0, batch["attention_mask"])
    assert (batch["targets"][batch["branch_ids"] == 0] == -100).all()
    for pair, number in enumerate(numbers):
        own, (prompt, *answers) = batch["pair_ids"] == pair, pairs[number]
        assert own.any(1).sum() == 1
        assert own.sum() == sum(sizes[number]) + (min(len(prompt), 1) if share else len(prompt))
        for branch, answer in enumerate(answers, 1):
            seen = own & np.isin(batch["branch_ids"], (0, branch))
            ids, targets = alone(prompt, answer)
            assert batch["input_ids"][seen].tolist() == ids
            assert batch["targets"][seen].tolist() == targets
            assert batch["completion_mask"][seen].sum() == len(answer) - (not prompt)
            assert batch["position_ids"][seen].tolist() == [*range(len(ids))]


def test_a_packed_pair_is_two_sequences(tmp_path):
    corpus, _ = write_pairs(tmp_path, SIZES[:2])
    batch = read(corpus.pack(20), ("packed", "margin"))
    assert batch["cu_seqlens"].tolist() == [0, 5, 12, 14, 16, 20]
    assert batch["margin"].tolist() == [0.5, 0.5, 1.5, 1.5, 0]
    assert corpus.pack(20)._costs(np.array([0])).tolist() == [25 + 49 + 4 + 4]
    assert len(corpus.pack(20, max_documents=3)) == 2


def test_a_pair_that_is_too_long_is_counted_and_never_halved(tmp_path):
    corpus, pairs = write_pairs(tmp_path, SIZES)
    with pytest.raises(sf.ConfigError, match="skips 2 of 5"):
        corpus.rows(7)
    skipped, cut = corpus.rows(7, too_long="skip"), corpus.rows(4, too_long="truncate")
    assert (len(skipped), skipped.dropped_tokens) == (3, 15 + 12)
    assert cut[0]["input_ids"].tolist() == [[10, 11, 12, 13], [10, 11, 12, 15]]
    assert cut[3]["input_ids"].tolist() == [pairs[3][0][:4]] * 2
    assert len(corpus.pack(11, too_long="skip", share_prompt=True)) == 4
    with pytest.raises(sf.ConfigError, match="keeps a pair whole"):
        corpus.pack(8, too_long="split")


@pytest.mark.parametrize("mapped", [False, True])
def test_a_bad_answer_takes_its_pair_with_it(tmp_path, mapped):
    corpus, _ = write_pairs(tmp_path, [(1, 1, 1), (2, 2, 2)], vocab_size=18)
    view = corpus.rows(4).map(unchanged) if mapped else corpus.rows(4)
    with pytest.raises(sf.DataError, match="offset 8 has the id 18"):
        view[1]
    options = {"shuffle": False, "skip_bad": True, "fields": ("dpo", "scored", "num_targets")}
    with sf.Loader(view, 2, **options) as loader, pytest.warns(UserWarning, match="offset 8"):
        batch = next(iter(loader))
    assert batch["scored"].tolist() == [True, False, True, False]
    assert (batch["completion_mask"].sum(1).tolist(), batch["num_targets"]) == ([1, 0, 1, 0], 2)


def test_explain_names_the_stretches_of_each_row(tmp_path):
    corpus, _ = write_pairs(tmp_path, SIZES[:2])
    pieces = sf.Loader(corpus.rows(8), 2, shuffle=False).explain(0)
    assert [(one.row, one.document, one.offset, one.length) for one in pieces] == [
        (0, 0, 0, 5),
        (1, 1, 9, 2),
        (2, 0, 0, 3),
        (2, 0, 5, 4),
        (3, 1, 9, 1),
        (3, 1, 11, 1),
    ]


def test_a_map_sees_both_rows_of_a_pair(tmp_path):
    def weigh(sample, rng):
        return {
            **sample,
            "weights": sample["branch_ids"] * sample["margin"],
            "shape": sample["input_ids"].shape[1],
        }

    view = write_pairs(tmp_path, SIZES[:2])[0].rows(8).map(weigh)
    batch = sf.Loader(view, 2, pad_multiple=4, shuffle=False, fields="dpo").batch(0)
    assert batch["shape"].tolist() == [7, 2]
    assert np.array_equal(batch["weights"], batch["attention_mask"] * [[0.5], [1.5], [1], [3]])


@pytest.mark.parametrize("packed", [False, True])
def test_pairs_resume_on_other_ranks(tmp_path, packed):
    corpus, _ = write_pairs(tmp_path, SIZES * 8)
    view = corpus.pack(16, share_prompt=True) if packed else corpus.rows(16)
    options = {"batch_size": 2} if packed else {"token_budget": 40}
    with sf.Loader(view, fields="dpo", **options) as first:
        batches = first.stream()
        next(batches)
        state, rest = first.state_dict(), [next(batches) for _ in range(2)]
    for rank, expected in enumerate(rest):
        with sf.Loader(view, fields="dpo", rank=rank, world_size=2, **options) as resumed:
            resumed.load_state_dict(state)
            np.testing.assert_equal(next(resumed.stream()), expected)


def test_what_would_misread_pairs_is_refused(tmp_path):
    corpus, _ = write_pairs(tmp_path, SIZES)
    plain = sf.tokens(write_megatron(tmp_path / "a", [[1, 2]]))
    shared = corpus.pack(32, share_prompt=True)
    refusals = {
        "would cut apart": lambda: corpus.windows(4),
        "share_prompt is for": lambda: plain.pack(4, share_prompt=True),
        "is for pairs": lambda: sf.Loader(plain.rows(4), 1, fields="dpo"),
        "cu_seqlens cannot": lambda: sf.Loader(shared, 1, fields="packed"),
        "cu_seq_lens_q cannot": lambda: sf.Loader(shared, 1, fields="hf"),
        "holds pairs": lambda: sf.Loader(sf.mix([plain.rows(32), corpus.rows(32)]), 1),
        "are packed": lambda: sf.Loader(sf.mix([corpus.pack(32), corpus.rows(32)]), 1),
        "share_prompt.*False.*True": lambda: sf.Loader(sf.mix([corpus.pack(32), shared]), 1),
    }
    for message, attempt in refusals.items():
        with pytest.raises(sf.ConfigError, match=message):
            attempt()
    with sf.Loader(corpus.pack(32), 1) as loader, pytest.raises(sf.StateError, match="share_pr"):
        sf.Loader(shared, 1).load_state_dict(loader.state_dict())
