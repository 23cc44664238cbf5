"""`Corpus.where`: which documents are kept, and views and splits of them."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.datasets import filters
from support import token_reference as reference
from support.containers import write_arrow, write_parquet
from support.token_reference import assert_same, documents_of, read
from support.tokens import joined, random_documents, write_bin, write_megatron

DOCUMENTS = [one.tolist() for one in random_documents(120, 30, eos=99)]
SCORES = [None if number % 11 == 0 else number % 5 for number in range(120)]


@pytest.fixture
def corpus(tmp_path):
    """Three Parquet files, each of several row groups."""
    table = pa.table({"input_ids": DOCUMENTS, "score": SCORES, "number": range(120)})
    for part in range(3):
        pq.write_table(table.slice(40 * part, 40), tmp_path / f"{part}.parquet", row_group_size=16)
    return sf.tokens(tmp_path)


def good(first=0, end=120):
    return [DOCUMENTS[i] for i in range(first, end) if (SCORES[i] or 0) >= 3]


@settings(max_examples=40)
@given(
    shards=st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=9), min_size=1, max_size=3),
    left_out=st.sets(st.integers(0, 12), min_size=1, max_size=6),
)
def test_documents_kept_by_length_match_the_reference(
    tmp_path_factory, monkeypatch, shards, left_out
):
    monkeypatch.setattr("shardfeed.storage.arrays.CHUNK", 3)
    monkeypatch.setattr("shardfeed._threads._PIECE", 3)
    folder, every = tmp_path_factory.mktemp("c"), []
    for number, lengths in enumerate(filter(any, shards)):
        own = [[len(every) + i] * length for i, length in enumerate(lengths)]
        write_megatron(folder / str(number), own)
        every += own
    kept = [one for one in every if len(one) not in left_out]
    assume(any(kept))
    corpus = sf.tokens(folder).where(f"length not in {sorted(left_out)}")
    assert documents_of(corpus) == kept
    assert corpus.num_tokens == sum(map(len, kept))
    lost = sum(map(len, every)) - corpus.num_tokens
    assert corpus.left_out == {"documents": len(every) - len(kept), "tokens": lost}
    cut = corpus.rows(8, too_long="truncate")
    for view, rows in (corpus.pack(8), reference.pack), (cut, reference.rows):
        assert_same(read(view, "packed"), reference.batch(list(rows([kept], 8)), 8))


def test_columns_and_lengths_combine_and_a_null_drops_its_row(corpus):
    assert documents_of(corpus.where("score >= 3")) == good()
    expected = [one for one in good(50) if len(one) > 9]
    assert documents_of(corpus.where("score >= 3 and length > 9").where("number >= 50")) == expected
    assert corpus.where("score < 3").left_out["documents"] == len(good()) + SCORES.count(None)
    assert corpus.left_out == {"documents": 0, "tokens": 0}


def test_a_part_of_a_split_finds_its_rows_of_the_tables(corpus):
    first = 0
    for part in corpus.split(a=1, b=1, c=5, d=1).values():
        assert documents_of(part.where("score >= 3")) == good(first, first + part.num_documents)
        first += part.num_documents
    assert first == 120


@pytest.mark.parametrize("by", ["document", "shard"])
def test_the_shares_of_a_split_count_kept_tokens(corpus, by):
    kept = corpus.where("number >= 40 and score >= 3")
    parts = kept.split(train=1, none=0, val=1, by=by)
    assert [one for part in parts.values() for one in documents_of(part)] == good(40)
    if by == "shard":
        assert documents_of(parts["val"]) == good(80)
    else:
        assert abs(parts["val"].num_tokens - kept.num_tokens / 2) <= 15
    assert parts["none"].num_tokens == 0
    with pytest.raises(sf.ConfigError, match="'val' would be empty"):
        kept.split(train=10_000, val=1, by=by)


def test_the_result_is_cached_also_for_a_pickled_view(corpus, tmp_path, monkeypatch):
    view = corpus.where("score >= 3").pack(32)
    monkeypatch.delattr(filters.Condition, "evaluate")
    again = sf.tokens(tmp_path).where("score>=3")
    assert documents_of(pickle.loads(pickle.dumps(again))) == good()
    np.testing.assert_equal(read(pickle.loads(pickle.dumps(view))), read(again.pack(32)))


def test_a_state_knows_which_documents_are_kept_and_not_the_words(corpus):
    state = sf.Loader(corpus.where("score >= 3").rows(64), 2).state_dict()
    sf.Loader(corpus.where("score > 2").rows(64), 2).load_state_dict(state)
    for other in corpus, corpus.where("score >= 3 and number != 3 or number == 2"):
        with pytest.raises(sf.StateError):
            sf.Loader(other.rows(64), 2).load_state_dict(state)
    assert corpus.where("length > 0").pack(8)._identity() == corpus.pack(8)._identity()


def test_columns_that_prepare_kept_follow_their_side_file(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(128)}, []))
    pq.write_table(pa.table({"text": [*"abcd"], "score": [1, 5, 2, 4]}), tmp_path / "in.parquet")
    settings = {"tokenizer": letters, "eos": 0, "workers": 1}
    sf.prepare.text(tmp_path / "in.parquet", out=tmp_path / "out", keep=["score"], **settings)

    def kept():
        return documents_of(sf.tokens(tmp_path / "out").where("score > 3"))

    assert kept() == [[ord("b"), 0], [ord("d"), 0]]
    (side_file,) = (tmp_path / "out").glob("*.columns.parquet")
    pq.write_table(pa.table({"score": [9, 0, 0, 0]}), side_file)
    assert kept() == [[ord("a"), 0]]
    pq.write_table(pa.table({"score": [9, 0, 0, 0, 9]}), side_file)
    with pytest.raises(sf.DataError, match=r"has 5 rows, but .* has 4 documents"):
        kept()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda c: c.where("scor > 1"), "0.parquet.*Did you mean 'score'"),
        (lambda c: c.where(f"number in {[*range(200_000)]}"), "limit"),
        (lambda c: c.where("score > 9"), "no document in .*all 120 are left out"),
        (lambda c: c.where("score > 1").windows(8), r"Use pack\(\) or rows\(\)"),
        (lambda c: c.where("score > 1").blocks(8), r"Use pack\(\) or rows\(\)"),
    ],
)
def test_what_cannot_work_is_a_config_error(corpus, use, message):
    with pytest.raises(sf.ConfigError, match=message):
        use(corpus)


def test_bare_ids_have_only_a_length_and_only_with_a_separator(tmp_path):
    path = write_bin(tmp_path / "a.bin", joined(DOCUMENTS))
    with pytest.raises(sf.ConfigError, match=r"where\(\) needs to know where documents start"):
        sf.tokens(path).where("length > 9")
    with pytest.raises(sf.ConfigError, match="Choose from 'length'"):
        sf.tokens(path, eos=99).where("score > 9")
    kept = sf.tokens(path, eos=99).where("length > 9")
    assert documents_of(kept) == [one for one in DOCUMENTS if len(one) > 9]


@pytest.mark.parametrize("write", [write_arrow, write_parquet])
def test_the_fields_of_a_struct_are_columns(tmp_path, write):
    notes = [{"score": 1, "by": {"name": "a"}}, None, {"score": 5, "by": {"name": "b"}}]
    columns = {"input_ids": [[1], [2], [3, 4]], "notes": notes}
    corpus = sf.tokens(write(tmp_path / "a.table", columns))
    assert corpus.where("notes.score > 2").document(0).tolist() == [3, 4]
    assert corpus.where("notes.by.name != 'b' and notes.score < 9").num_tokens == 1


def test_a_stored_length_that_is_not_the_number_of_tokens_must_be_told_apart(tmp_path):
    def corpus(name, lengths):
        columns = {"input_ids": [[1], [2, 3]], "length": lengths}
        return sf.tokens(write_parquet(tmp_path / name, columns))

    assert documents_of(corpus("same.parquet", [1, 2]).where("length > 1")) == [[2, 3]]
    other = corpus("other.parquet", [9, 1])
    with pytest.raises(sf.ConfigError, match=r"stored\.length"):
        other.where("length > 1")
    assert documents_of(other.where("stored.length > 1")) == [[1]]
    assert documents_of(other.where("document.length > 1")) == [[2, 3]]
