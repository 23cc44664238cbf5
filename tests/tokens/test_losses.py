"""What views skip or cut: refused above 10% until accepted, and reported above 1%."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from support import token_reference as reference
from support.token_reference import IGNORED, read
from support.tokens import write_counting, write_megatron


def chats(path, lengths):
    """Conversations whose last token is the answer."""
    rows = [[10 + number] * length for number, length in enumerate(lengths)]
    labels = [[IGNORED] * (len(row) - 1) + row[-1:] for row in rows]
    pq.write_table(pa.table({"input_ids": rows, "labels": labels}), path / "chats.parquet")
    return sf.tokens(path / "chats.parquet")


@pytest.mark.parametrize("view", ["rows", "pack"])
def test_skipping_over_a_tenth_of_chats_must_be_accepted(tmp_path, view):
    make = getattr(chats(tmp_path, [8] * 10 + [9]), view)
    with pytest.raises(sf.ConfigError, match='too_long="skip"'):
        make(8)
    with pytest.warns(UserWarning, match="1 of 11"):
        kept = make(8, too_long="skip")
    assert (len(kept), kept.dropped_tokens) == (10, 9)


def test_truncating_over_a_tenth_must_be_accepted(tmp_path):
    corpus = sf.tokens(write_megatron(tmp_path / "a", [[1] * 10, [2] * 3]))
    with pytest.raises(sf.ConfigError, match='too_long="truncate"'):
        corpus.rows(8)
    with pytest.warns(UserWarning, match="2 tokens"):
        assert len(corpus.rows(8, too_long="truncate")) == 2


def test_a_smaller_loss_is_reported_and_a_tiny_one_only_counted(tmp_path):
    with pytest.warns(UserWarning, match="9 tokens"):
        view = chats(tmp_path, [8] * 5 + [9] + [8] * 6).rows(8)
    assert read(view)["targets"].max(axis=1).tolist() == [*range(10, 15), *range(16, 22)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert chats(tmp_path, [8] * 200 + [9]).rows(8).dropped_tokens == 9


@pytest.mark.parametrize("view", ["rows", "pack"])
def test_a_view_that_would_skip_everything_is_refused(tmp_path, view):
    with pytest.raises(sf.ConfigError, match="seq_len"):
        getattr(chats(tmp_path, [9, 9]), view)(8, too_long="skip")


@pytest.mark.parametrize("view", ["windows", "blocks"])
def test_the_tails_of_several_shards_must_be_accepted_but_not_that_of_one(tmp_path, view):
    corpus = sf.tokens(write_counting(tmp_path, [15, 7, 7]))
    with pytest.raises(sf.ConfigError, match="drop_tails=True"):
        getattr(corpus, view)(8)
    with pytest.warns(UserWarning, match="tail"):
        assert len(getattr(corpus, view)(8, drop_tails=True)) == 1
    with pytest.warns(UserWarning, match="tail"):
        assert len(getattr(sf.tokens(corpus.shards[0].path), view)(8)) == 1


@given(
    shards=st.lists(st.lists(st.integers(0, 8), min_size=1, max_size=5), min_size=1, max_size=3),
    too_long=st.sampled_from(["skip", "truncate"]),
)
def test_stored_padding_is_no_loss(tmp_path_factory, shards, too_long):
    folder, shards = tmp_path_factory.mktemp("padded"), [[1], *shards]
    for number, lengths in enumerate(shards):
        rows = np.where(np.arange(8) < np.array(lengths)[:, None], 300, 7)
        np.save(folder / f"{number}.npy", rows.astype(np.uint16))
    view = sf.tokens(folder).rows(4, too_long=too_long, stored_pad=7)
    lengths = [length for shard in shards for length in shard]
    served = [min(length, 4) for length in lengths if length <= 4 or too_long == "truncate"]
    assert read(view, "attention_mask")["attention_mask"].sum(axis=1).tolist() == served
    assert view.dropped_tokens == sum(lengths) - sum(served)


@pytest.mark.parametrize("view", ["rows", "pack", "windows", "blocks"])
def test_rows_that_seem_padded_need_stored_pad(tmp_path, view):
    documents = [[*range(300, 302 + number % 9)] for number in range(40)]
    np.save(tmp_path / "a.npy", np.array([one + [7] * (16 - len(one)) for one in documents], "u2"))
    make = getattr(sf.tokens(tmp_path), view)
    with pytest.raises(sf.ConfigError, match="stored_pad=7"):
        make(16)
    assert 7 in read(make(16, stored_pad=False))["targets"]
    if view in ("windows", "blocks"):
        with pytest.raises(sf.ConfigError, match="rows or pack"):
            make(16, stored_pad=7)
        return
    expected = reference.batch(list(getattr(reference, view)([documents], 16)), 16)
    reference.assert_same(read(make(16, stored_pad=7), "packed"), expected)


@pytest.mark.parametrize("view", ["rows", "pack"])
def test_rows_padded_with_their_end_token_keep_one(tmp_path, view):
    np.save(tmp_path / "a.npy", np.array([[300, 7, 7, 7, 7], [301, 302, 7, 7, 7]], "u2"))
    targets = read(getattr(sf.tokens(tmp_path, eos=7), view)(3, stored_pad=7))["targets"]
    assert targets.tolist() == [[7, IGNORED, IGNORED], [302, 7, IGNORED]]


def test_a_state_over_truncated_chats_goes_on_only_with_them(tmp_path):
    corpus = chats(tmp_path, [9] + [8] * 20)
    state = sf.Loader(corpus.rows(8, too_long="truncate"), 2).state_dict()
    with pytest.raises(sf.StateError, match="too_long"):
        sf.Loader(corpus.rows(8), 2).load_state_dict(state)
    state = sf.Loader(corpus.rows(9, too_long="truncate"), 2).state_dict()
    sf.Loader(corpus.rows(9), 2).load_state_dict(state)  # nothing is too long
