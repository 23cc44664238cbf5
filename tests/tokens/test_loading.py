"""What a loader asks of token views: bad samples, folding, seeds, amounts and look-ups."""

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.datasets.batches import BatchOptions, Rows
from shardfeed.order import packing
from support import token_reference as reference
from support.token_reference import IGNORED, assert_same, read
from support.tokens import joined, random_documents, write_bin, write_megatron

KEYS = list(reference.batch([reference.Row([1], [1], [0])], 1))
DOCUMENTS = [one.tolist() for one in random_documents(30, 20, eos=99)]


@pytest.fixture
def corpus(tmp_path):
    return sf.tokens(write_bin(tmp_path / "a.bin", joined(DOCUMENTS)), eos=99)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_row_with_an_id_out_of_range_is_blank_and_the_others_are_whole(tmp_path, mapped):
    documents = [[1, 2, 3], [4], [5, 6], [7, 50], [8, 9, 1, 2]]
    view = sf.tokens(write_megatron(tmp_path / "a", documents), vocab_size=10).pack(4, pad_id=9)
    view = view.map(lambda sample, rng: sample) if mapped else view
    settings = {"fields": (*KEYS, "sample_ids"), "shuffle": False}
    with pytest.raises(
        sf.DataError, match=r"a\.bin: the token at offset 7 has the id 50.*skip_bad"
    ):
        next(iter(sf.Loader(view, 3, **settings)))

    loader = sf.Loader(view, 3, skip_bad=True, **settings)
    with pytest.warns(UserWarning, match="offset 7 has the id 50"):
        (batch,) = loader
    assert batch.pop("sample_ids").tolist() == [0, 1, 2]
    rows = list(reference.pack([documents], 4))
    rows[1] = reference.Row([0, None, None, None], [IGNORED] * 4, [0])
    assert_same(batch, reference.batch(rows, 4) | {"scored": np.array([True, False, True])})
    assert (loader.stats()["bad_samples"], loader.stats()["tokens"]) == (1, 8)


@pytest.mark.parametrize("width", [1, 4, 12])
def test_folded_windows_match_the_reference(isa, corpus, width):
    view, samples, real, folds = corpus.windows(12), [5, 0, 9], [True, False, True], 12 // width
    batch = read(view, (*KEYS, "sample_ids", "seeds"), samples, real=real, fold_to=width)
    assert np.array_equal(batch.pop("sample_ids"), np.repeat([5, -1, 9], folds))
    assert np.array_equal(batch.pop("seeds"), read(view, "seeds", samples)["seeds"].repeat(folds))
    rows = list(reference.windows([DOCUMENTS], 12))
    rows = reference.folded([rows[sample] for sample in samples], width)
    assert_same(batch, reference.batch(rows, width, np.repeat(real, folds)))


def test_the_pieces_of_a_folded_batch_are_its_rows(corpus):
    view = corpus.windows(12)
    pieces = view._batcher({"a": view}, BatchOptions(fold_to=6)).explain(Rows.single(2))
    found = [(piece.row, piece.sample, piece.offset, piece.length) for piece in pieces]
    assert found == [(0, 2, 24, 6), (1, 2, 30, 6)]


def test_only_windows_fold_and_only_to_a_divisor(corpus):
    with pytest.raises(sf.ConfigError, match=r"cuts only windows.*'s1' is pack\(12\)"):
        read([corpus.windows(12), corpus.pack(12)], fold_to=4)
    with pytest.raises(sf.ConfigError, match="fold_to=5 must divide"):
        read(corpus.windows(12), fold_to=5)


def test_seeds_differ_between_rows_and_passes_and_not_between_world_sizes(corpus):
    view = corpus.pack(12)

    def seeds(size, **place):
        loader = sf.Loader(view, size, fields="seeds", **place)
        return np.stack([loader.batch(step)["seeds"] for step in range(len(view))])

    alone = seeds(4)
    assert (alone.dtype, len(np.unique(alone))) == (np.int64, 4 * len(view))
    assert np.array_equal(alone, np.hstack([seeds(2, rank=rank, world_size=2) for rank in (0, 1)]))


VIEWS = {
    "windows": lambda corpus: corpus.windows(8),
    "blocks": lambda corpus: corpus.blocks(8),
    "rows": lambda corpus: corpus.rows(8, too_long="truncate"),
    "short rows": lambda corpus: corpus.rows(8, too_long="skip"),
    "pack": lambda corpus: corpus.pack(8, document_multiple=4),
    "truncate": lambda corpus: corpus.pack(8, too_long="truncate"),
    "skip": lambda corpus: corpus.pack(8, too_long="skip"),
}


def unpadded(too_long):
    return lambda corpus: corpus.rows(8, too_long=too_long, stored_pad=99)


@pytest.mark.parametrize("make", [*VIEWS.values(), unpadded("truncate"), unpadded("skip")])
def test_the_amount_of_tokens_leaves_out_padding(corpus, make):
    view = make(corpus)
    assert view._amount("tokens") == read(view, "attention_mask")["attention_mask"].sum()
    assert view._amount("hours") is None


@pytest.mark.parametrize("name", VIEWS)
def test_a_document_is_found_in_the_samples_that_hold_it(tmp_path, monkeypatch, name):
    monkeypatch.setattr(packing, "group_tokens", lambda seq_len: 40)
    monkeypatch.setattr(
        "shardfeed.datasets.tokens.document_views.group_tokens", packing.group_tokens
    )
    lengths = np.random.default_rng(0).geometric(0.15, 400) - 1
    documents = [[1000 + number] * length for number, length in enumerate(lengths)]
    write_megatron(tmp_path / "0", documents[:250])
    write_megatron(tmp_path / "1", documents[250:])
    corpus = sf.tokens(tmp_path).split(head=1, rest=9)["rest"]
    if name in ("rows", "short rows", "truncate"):
        corpus = corpus.where("length != 3")
    view = VIEWS[name](corpus)
    held = read(view)["input_ids"]
    for number in range(corpus.num_documents):
        expected = np.flatnonzero(np.isin(held, corpus.document(number)).any(axis=1))
        assert np.array_equal(view._samples_of(number), expected)


def test_sources_of_different_tokenizers_are_refused(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    (tmp_path / "a.txt").write_text("some words " * 9)
    views = {}
    for name, step in {"web": 1, "books": 1, "code": -1}.items():
        vocabulary = dict(zip(map(chr, range(128)), range(128)[::step], strict=True))
        letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        sf.prepare.text(
            tmp_path / "a.txt", tokenizer=letters, eos=1, out=tmp_path / name, workers=1
        )
        views[name] = sf.tokens(tmp_path / name).pack(8)
    with pytest.raises(sf.ConfigError, match=r"'web'.*'code'"):
        sf.Loader(sf.mix(views), 2)
    sf.Loader(sf.mix([views["web"], views["books"]]), 2)
