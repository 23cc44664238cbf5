from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.datasets.tokens import splitting
from support import token_reference as reference
from support.token_reference import documents_of, read
from support.tokens import (
    EOS,
    joined,
    random_documents,
    write_bin,
    write_counting,
    write_datatrove,
    write_dolma,
    write_megatron,
)

WRITERS = {
    "eos": lambda path, documents: write_bin(f"{path}.bin", joined(documents)),
    "bos": lambda path, documents: write_bin(f"{path}.bin", joined(documents)),
    "megatron": write_megatron,
    "datatrove": lambda path, documents: write_datatrove(f"{path}.ds", documents),
    "dolma": lambda path, documents: write_dolma(f"{path}.npy", documents),
}


@pytest.mark.parametrize("kind", WRITERS)
@given(
    counts=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    shares=st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any),
)
def test_parts_are_contiguous_and_cut_at_the_nearest_boundary(
    tmp_path_factory, monkeypatch, kind, counts, shares
):
    monkeypatch.setattr(splitting, "_REACH", 3)
    folder, documents = tmp_path_factory.mktemp("split"), []
    for number, count in enumerate(counts):
        some = [
            one.tolist()[:: -1 if kind == "bos" else 1]
            for one in random_documents(count, 30, seed=count)
        ]
        if kind not in ("eos", "bos"):
            some.insert(count // 2, [])
        WRITERS[kind](folder / str(number), some)
        documents += some
    corpus = sf.tokens(folder, **{"bos" if kind == "bos" else "eos": EOS})

    edges = np.cumsum([0, *map(len, documents)]).tolist()
    goals = [round(Fraction(edges[-1] * int(upto), sum(shares))) for upto in np.cumsum(shares)]
    sizes = np.diff([0, *(min(edges, key=lambda edge: abs(edge - goal)) for goal in goals)])
    named = {f"part{i}": share for i, share in enumerate(shares)}
    if any(share and not size for share, size in zip(shares, sizes, strict=True)):
        with pytest.raises(sf.ConfigError, match="would be empty"):
            corpus.split(**named)
        return
    parts = corpus.split(**named).values()
    assert [part.num_tokens for part in parts] == sizes.tolist()
    assert [one for part in parts for one in documents_of(part)] == documents


@pytest.mark.parametrize("kind", ["eos", "megatron"])
def test_one_shard_splits_98_to_2_for_every_view_with_no_index(tmp_path, cache, kind):
    documents = [one.tolist() for one in random_documents(500)]
    WRITERS[kind](tmp_path / "a", documents)
    train, val = sf.tokens(tmp_path, eos=EOS).split(train=98, val=2).values()
    assert not list(cache.iterdir())
    assert val.num_tokens / (train.num_tokens + val.num_tokens) == pytest.approx(0.02, abs=0.002)
    held_out = [documents[train.num_documents :]]
    for name in ("windows", "rows", "pack"):
        options = {"too_long": "truncate"} if name == "rows" else {}
        batch = read(getattr(val, name)(32, **options), "packed")
        expected = reference.batch(list(getattr(reference, name)(held_out, 32)), 32)
        np.testing.assert_equal(batch, {key: expected[key] for key in batch})


def test_a_share_too_small_for_a_document_is_an_error_that_names_it(tmp_path):
    corpus = sf.tokens(write_megatron(tmp_path / "a", [[1] * 100] * 10))
    with pytest.raises(sf.ConfigError, match=r"split 'val' would be empty.*1 of the 1,000 tokens"):
        corpus.split(train=99.9, val=0.1)


def test_a_share_of_0_gives_an_empty_part(tmp_path):
    test = sf.tokens(write_counting(tmp_path, [100])).split(train=98, val=2, test=0)["test"]
    assert (test.num_tokens, test.num_documents, test.shards) == (0, 0, ())
    with pytest.raises(sf.ConfigError, match="is empty"):
        test.windows(1)


def test_without_boundaries_no_token_is_in_two_parts_even_as_a_target(tmp_path):
    parts = sf.tokens(write_counting(tmp_path, [60, 40])).split(a=0.7, b=0.3)
    assert read(parts["a"].windows(1))["targets"].max() == 69
    assert read(parts["b"].windows(1))["input_ids"].min() == 70
    assert parts["b"].split(c=1, d=1)["d"].windows(1)[0]["input_ids"].tolist() == [85]


def test_blocks_keep_their_files_grid_and_count_the_record_that_is_cut(tmp_path):
    first, second = sf.tokens(write_counting(tmp_path, [40])).split(a=45, b=55).values()
    assert read(first.blocks(8, align=4))["input_ids"][:, 0].tolist() == [0, 8]
    assert read(second.blocks(8, align=4))["input_ids"][:, 0].tolist() == [24, 32]
    assert first.blocks(8).dropped_tokens + second.blocks(8).dropped_tokens == 8


def test_2d_shards_split_between_rows(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40).reshape(10, 4))
    val = sf.tokens(tmp_path).split(train=78, val=22)["val"]
    assert read(val.rows(4))["input_ids"][:, 0].tolist() == [32, 36]
    assert read(val.windows(6), "packed")["cu_seqlens"].tolist() == [0, 4, 6]


def test_by_shard_cuts_between_files(tmp_path):
    corpus = sf.tokens(write_counting(tmp_path, [50, 30, 20]))
    parts = corpus.split(train=70, val=30, by="shard")
    assert (parts["train"].shards, parts["val"].shards) == (corpus.shards[:2], corpus.shards[2:])
    with pytest.raises(sf.ConfigError, match=r"'val' would be empty.*between shards"):
        corpus.split(train=98, val=2, by="shard")


@pytest.mark.parametrize("kind", ["eos", "megatron"])
@given(count=st.integers(20, 60), shares=st.tuples(*[st.integers(1, 9)] * 2, st.integers(0, 2)))
def test_by_megatron_cuts_as_its_split_does(tmp_path_factory, kind, count, shares):
    folder, documents = tmp_path_factory.mktemp("m"), [[1] * n + [EOS] for n in range(count)]
    WRITERS[kind](folder / "a", documents)
    parts = sf.tokens(folder, eos=EOS).split(by="megatron", **dict(zip("abc", shares, strict=True)))
    ends = accumulate(share / float(sum(shares)) for share in shares)
    cuts = [0, *(round(end * float(count)) for end in ends)]
    assert [*map(documents_of, parts.values())] == [documents[a:b] for a, b in pairwise(cuts)]


def test_by_megatron_counts_sequences_and_takes_one_file(tmp_path):
    documents = [[1] * 14, [2] * 2, [3] * 2, [4] * 2]  # seven sequences, and then three
    corpus = sf.tokens(write_megatron(tmp_path / "a", documents, sequence_length=2))
    assert documents_of(corpus.split(train=8, val=2, by="megatron")["val"]) == documents[2:]
    assert documents_of(corpus.split(train=5, val=5, by="megatron")["val"]) == documents[1:]
    with pytest.raises(sf.ConfigError, match="'val' would be empty"):
        corpus.where("length > 2").split(train=8, val=2, by="megatron")
    write_megatron(tmp_path / "b", documents[1:])
    with pytest.raises(sf.ConfigError, match="each prefix"):
        sf.tokens(tmp_path).split(train=1, val=1, by="megatron")


@pytest.mark.parametrize(
    "shares",
    [{}, {"a": 0}, {"a": 1, "b": -1}, {"a": float("nan")}, {"a": "98"}, {"a": 1, "by": "file"}],
)
def test_wrong_shares_are_refused(tmp_path, shares):
    with pytest.raises(sf.ConfigError):
        sf.tokens(write_counting(tmp_path, [100])).split(**shares)
