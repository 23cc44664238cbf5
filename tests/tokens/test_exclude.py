"""`corpus.exclude`: documents become unscored padding, and nothing else moves."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from support.token_reference import read
from support.tokens import EOS, joined, random_documents, write_bin, write_megatron

KEYS = ("input_ids", "targets", "labels", "attention_mask", "scored", "num_targets")
VIEWS = {
    "windows": lambda corpus: corpus.windows(6, drop_tails=True),
    "blocks": lambda corpus: corpus.blocks(6, drop_tails=True),
    "rows": lambda corpus: corpus.rows(6, too_long="truncate"),
    "pack": lambda corpus: corpus.pack(6, document_multiple=2),
}


def numbered(folder, shards):
    """A corpus in which document i is a run of the id 100 + i."""
    first = 0
    for number, lengths in enumerate(shards):
        documents = [[100 + first + i] * length for i, length in enumerate(lengths)]
        write_megatron(folder / str(number), documents)
        first += len(lengths)
    return sf.tokens(folder)


def hidden(plain, numbers):
    """What a batch of `numbered` documents becomes."""
    ids = [100 + number for number in numbers]
    gone = np.isin(plain["input_ids"], ids)
    targets = np.where(gone | np.isin(plain["targets"], ids), -100, plain["targets"])
    mask = plain["attention_mask"] * ~gone
    return {
        "input_ids": plain["input_ids"] * ~gone,
        "targets": targets,
        "labels": np.hstack([np.full((len(mask), 1), -100), targets[:, :-1]]),
        "attention_mask": mask,
        "scored": mask.any(1),
        "num_targets": (targets != -100).sum(),
    }


@settings(max_examples=60)
@given(
    shards=st.lists(
        st.lists(st.integers(0, 9), max_size=30).map(lambda some: [*some, 7]),
        min_size=1,
        max_size=3,
    ),
    view=st.sampled_from([*VIEWS]),
    mapped=st.booleans(),
    data=st.data(),
)
def test_every_view_hides_just_those_documents(tmp_path_factory, shards, view, mapped, data):
    corpus = numbered(tmp_path_factory.mktemp("c"), shards)
    first, second = (data.draw(st.lists(st.integers(0, corpus.num_documents - 1))) for _ in "12")
    plain, cleaned = VIEWS[view](corpus), VIEWS[view](corpus.exclude(first).exclude({*second}))
    assert cleaned._identity() == plain._identity()
    cleaned = pickle.loads(pickle.dumps(cleaned))
    cleaned = cleaned.map(lambda sample, rng: sample) if mapped else cleaned
    np.testing.assert_equal(read(cleaned, KEYS), hidden(read(plain, KEYS), first + second))


def test_crowded_and_scattered_documents_are_all_found(tmp_path):
    corpus = numbered(tmp_path, [[1] * 3000 + [5000] * 50 + [100] * 50 + [2] * 500])
    numbers = [*range(0, 3000, 2), 3020, *range(3050, 3100, 2), *range(3101, 3600, 3)]
    for view in (
        lambda one: one.windows(50),
        lambda one: one.windows(999),
        lambda one: one.blocks(999),
        lambda one: one.pack(5000),
    ):
        expected = hidden(read(view(corpus), KEYS), numbers)
        np.testing.assert_equal(read(view(corpus.exclude(np.array(numbers))), KEYS), expected)


def test_numbers_are_those_of_the_corpus_and_survive_where_and_split(tmp_path):
    corpus = numbered(tmp_path, [[2, 3] * 10, [2, 3] * 10])
    late = corpus.exclude([1, 39]).split(a=1, b=1)["b"].where("length == 3").exclude([0, 2])
    batch = read(late.rows(3), "input_ids")
    assert batch["input_ids"][:, 0].tolist() == [0, 123, 0, *range(127, 139, 2), 0]
    assert late.num_documents == 10


def test_a_condition_excludes_the_documents_that_meet_it(tmp_path):
    table = pa.table({"input_ids": [[1, 2], [3, 4], [5, 6, 7]], "score": [0.5, None, 3.0]})
    pq.write_table(table, tmp_path / "a.parquet")
    corpus = sf.tokens(tmp_path)
    for condition, scored in (
        ("score < 1", [0, 1, 1]),
        ("length > 2", [1, 1, 0]),
        ("score > 9", [1] * 3),
    ):
        assert read(corpus.exclude(condition).rows(3), "scored")["scored"].tolist() == scored


@pytest.mark.parametrize("mapped", [False, True])
def test_it_can_be_added_at_a_resume_and_is_counted(tmp_path, mapped):
    corpus = numbered(tmp_path, [np.random.default_rng(0).integers(1, 9, 2000)])
    numbers = [*range(0, 2000, 3)]
    with sf.Loader(corpus.pack(16), 1, fields=KEYS) as plain:
        batches = plain.stream()
        next(batches)
        state, rest = plain.state_dict(), [next(batches) for _ in range(400)]
    view = corpus.exclude(numbers).pack(16)
    with sf.Loader(view.map(lambda one, rng: one) if mapped else view, 1, fields=KEYS) as loader:
        loader.load_state_dict(state)
        for before, after in zip(rest, loader.stream(), strict=False):
            np.testing.assert_equal(after, hidden(before, numbers))
        gone = sum(np.isin(one["input_ids"] - 100, numbers).sum() for one in rest)
        assert loader.stats()["excluded"] == gone


@pytest.mark.parametrize("view", ["windows", "pack"])
def test_a_damaged_document_that_is_excluded_is_no_bad_sample(tmp_path, view):
    documents = random_documents(20, 10)
    documents[7] = [60000, EOS]
    corpus = sf.tokens(write_bin(tmp_path / "a.bin", joined(documents)), eos=EOS, vocab_size=50257)
    with pytest.raises(sf.DataError):
        read(getattr(corpus, view)(16))
    assert read(getattr(corpus.exclude([7]), view)(16))["input_ids"].max() == EOS


@pytest.mark.parametrize("wrong", [[3], [-1], [2**70], [1.0], [True], None, ["1"], [[1], [1, 2]]])
def test_what_is_no_number_of_a_document_is_refused(tmp_path, wrong):
    with pytest.raises(sf.ConfigError, match=r"exclude\(\)"):
        numbered(tmp_path, [[1, 2, 3]]).exclude(wrong)
