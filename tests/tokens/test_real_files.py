"""Files that other people's tools wrote."""

import numpy as np
import pytest

import shardfeed as sf
from support.token_reference import documents_of, read

OPENWEBTEXT = [("nanogpt_openwebtext", 50256), ("megatron_openwebtext", None)]


@pytest.fixture
def folder(real_data):
    return real_data / "tokens"


def summary(corpus):
    return corpus.shards[0].format, corpus.dtype.name, corpus.num_tokens, corpus.num_documents


def test_nanogpt(folder):
    corpus = sf.tokens(folder / "nanogpt_openwebtext", split="validation", eos=50256)
    assert summary(corpus) == ("headerless", "uint16", 1_203_184, 1000)
    assert {one[-1] for one in documents_of(corpus)} == {50256}
    stored = np.fromfile(corpus.shards[0].path, np.uint16)
    batch = read(corpus.windows(2048))
    assert np.array_equal(batch["input_ids"].ravel(), stored[: 587 * 2048])
    assert np.array_equal(batch["targets"].ravel(), stored[1 : 587 * 2048 + 1])


def test_megatron_openwebtext(folder):
    corpus = sf.tokens(folder / "megatron_openwebtext/meg-gpt2-openwebtext_text_document")
    assert summary(corpus) == ("megatron", "uint16", 1_361_845, 1000)
    documents = documents_of(corpus)
    assert max(map(len, documents)) == 21_809
    assert {one[-1] for one in documents} == {4999}


def test_megatron_documents_of_several_sequences_or_none(folder):
    corpus = sf.tokens(folder / "megatron_c4")
    assert summary(corpus) == ("megatron", "uint16", 36_685, 101)
    assert [i for i, one in enumerate(documents_of(corpus)) if not one] == [10]
    assert len(corpus.rows(1 << 14)) == 100


def test_megatron_documents_equal_those_of_its_own_reader(folder):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    theirs = indexed.IndexedDataset(str(folder / "megatron_c4/c4_sentences"))
    bounds = theirs.document_indices.tolist()
    expected = [
        [token for sequence in range(bounds[i], bounds[i + 1]) for token in theirs[sequence]]
        for i in range(len(bounds) - 1)
    ]
    assert len(theirs) == 696
    assert documents_of(sf.tokens(folder / "megatron_c4")) == expected


def test_llmc_in_both_widths(folder):
    narrow = sf.tokens(folder / "llmc/c4_gpt2.bin", bos=50256)
    wide = sf.tokens(folder / "llmc/c4_llama3_header.bin", bos=50256)
    assert summary(narrow) == ("llmc", "uint16", 37_281, 100)
    assert summary(wide) == ("llmc", "uint32", 37_281, 100)
    assert documents_of(narrow) == documents_of(wide)
    assert {one[0] for one in documents_of(wide)} == {50256}


def test_datatrove(folder):
    corpus = sf.tokens(folder / "datatrove")
    assert summary(corpus) == ("datatrove", "uint16", 37_281, 100)
    assert np.cumsum([len(one) for one in documents_of(corpus)])[:2].tolist() == [393, 1034]


def test_dolma(folder):
    corpus = sf.tokens(folder / "dolma")
    assert (corpus.shards[0].format, corpus.dtype, corpus.num_tokens) == ("dolma", "uint16", 6144)
    assert corpus.blocks(2048)[0]["input_ids"][0] == 1


@pytest.mark.parametrize(("name", "eos"), OPENWEBTEXT)
def test_packing_keeps_each_token_once_cuts_only_what_is_too_long_and_pads_little(
    folder, name, eos
):
    corpus = sf.tokens(folder / name, eos=eos)
    batch = read(corpus.pack(2048), ("packed", "attention_mask"))
    inputs, targets, mask = (
        np.split(batch[key].ravel(), batch["cu_seqlens"][1:-1])
        for key in ("input_ids", "targets", "attention_mask")
    )
    pieces = [
        (a.tolist(), b.tolist())
        for a, b, real in zip(inputs, targets, mask, strict=True)
        if real[0]
    ]
    expected = [
        (one[first : first + 2048], [*one, -100][first + 1 : first + 2049])
        for one in documents_of(corpus)
        for first in range(0, len(one), 2048)
    ]
    assert sorted(pieces) == sorted(expected)
    assert batch["attention_mask"].sum() == corpus.num_tokens
    assert batch["attention_mask"].mean() > 0.995
