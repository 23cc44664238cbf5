"""Each format's files: sound ones are read, and faulty ones are refused by name."""

import gzip
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.formats.tokens import base, dolma
from support.token_reference import documents_of, read
from support.tokens import (
    EOS,
    joined,
    random_documents,
    write_bin,
    write_datatrove,
    write_dolma,
    write_llmc,
    write_megatron,
)

DOCUMENTS = [one.tolist() for one in random_documents(12, 20)]
TOKENS = joined(DOCUMENTS)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
WRITERS = {
    "headerless": lambda folder, dtype: write_bin(folder / "a.bin", TOKENS, dtype),
    "llmc": lambda folder, dtype: write_llmc(folder / "a.bin", TOKENS, dtype),
    "npy": lambda folder, dtype: np.save(folder / "a.npy", TOKENS.astype(dtype)),
    "megatron": lambda folder, dtype: write_megatron(
        folder / "a", DOCUMENTS, dtype, sequence_length=5
    ),
    "datatrove": lambda folder, dtype: write_datatrove(folder / "a.ds", DOCUMENTS, dtype),
    "dolma": lambda folder, dtype: write_dolma(folder / "a.npy", DOCUMENTS, dtype),
}


def patch(path, offset, data):
    old = path.read_bytes()
    path.write_bytes(old[:offset] + data + old[offset + len(data) :])


def resize(path, change):
    data = path.read_bytes()
    path.write_bytes((data + bytes(max(change, 0)))[: len(data) + change])


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("format", WRITERS)
def test_format_and_dtype_are_told_from_the_content(tmp_path, format, dtype):
    WRITERS[format](tmp_path, dtype)
    corpus = sf.tokens(tmp_path, eos=EOS, dtype=dtype if format == "headerless" else None)
    (shard,) = corpus.shards
    assert (shard.format, shard.dtype, shard.num_tokens) == (format, dtype, len(TOKENS))
    assert documents_of(corpus) == DOCUMENTS


@pytest.mark.parametrize("change", [-4, -1, 1, 4])
@pytest.mark.parametrize("format", [*WRITERS][1:])
def test_a_file_of_another_size_than_is_recorded_is_refused(tmp_path, format, change):
    WRITERS[format](tmp_path, "uint16")
    (path,) = (path for path in tmp_path.iterdir() if path.suffix in (".bin", ".npy", ".ds"))
    resize(path, change)
    with pytest.raises(sf.DataError, match=rf"{path.name} is cut short or corrupt: it has \d"):
        sf.tokens(tmp_path)


def test_dtype_is_only_for_files_that_record_none(tmp_path):
    write_llmc(tmp_path / "a.bin", TOKENS)
    write_bin(tmp_path / "b.bin", TOKENS, "uint32")
    corpus = sf.tokens(tmp_path, dtype=np.uint32)
    assert [shard.dtype for shard in corpus.shards] == ["uint16", "uint32"]
    assert (corpus.dtype, corpus.num_tokens) == ("uint32", 2 * len(TOKENS))


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.ds"])
@pytest.mark.parametrize("count", [20, 100_000])
def test_32_bit_ids_with_no_dtype_are_refused_with_the_remedy(tmp_path, name, count):
    tokens = np.random.default_rng(0).integers(0, 200_000, count)
    path = write_bin(tmp_path / name, tokens, "uint32")
    with pytest.raises(sf.DataError, match=rf'{name} .* looks 32-bit.*dtype="uint32"'):
        sf.tokens(path)
    assert np.array_equal(sf.tokens(path, dtype="uint32").blocks(count)[0]["input_ids"], tokens)
    with pytest.raises(sf.DataError, match='dtype="uint32"'):
        sf.tokens(path, dtype="uint16")


def test_a_tiny_vocabulary_is_not_taken_for_32_bits(tmp_path):
    assert sf.tokens(write_bin(tmp_path / "dna.bin", [0, 1, 2, 3] * 999)).num_tokens == 3996


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", b"", "is empty"),
        ("a.npy", b"", "is empty"),
        ("a.bin", b"abc", "no whole number of uint16"),
        ("a.bin", LFS, "Git LFS pointer"),
        ("a.npy", LFS, "Git LFS pointer"),
        ("a.bin", gzip.compress(b"ab"), "gzip"),
        ("a.bin", b"PK\x03\x04ab", "torch.save"),
        ("a.txt", b"some text!", "no known token format"),
        ("a.bin", struct.pack("<256i", 20240326, *[0] * 255), "weights"),
        ("a.bin", struct.pack("<256i", 20240520, 7, *[0] * 254), "version 7, not 1"),
        ("a.bin", struct.pack("<3i", 20240520, 1, 0), "ends inside"),
        ("a.npy", b"\x93NUMPY", "header cannot be read"),
        ("a.npy", b"\x93NUMPY\x01\x00\x04\x00{{{{", "header cannot be read"),
        ("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header cannot be read"),
    ],
    ids=range(14),
)
def test_what_holds_no_tokens_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sf.DataError, match=f"{name}.*{message}"):
        sf.tokens(tmp_path / name)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(4, np.float32), "float32 values"),
        (np.array([[1], [2, 3]], object), "object values"),
        (np.ones(4, bool), "bool values"),
        (np.ones(4, ">u2"), "big-endian"),
        (np.ones((2, 3), np.uint16, order="F"), "Fortran order"),
        (np.ones((2, 2, 2), np.uint16), "shape"),
        (np.uint16(3), "shape"),
        (np.ones((3, 0), np.uint16), "is empty"),
    ],
)
def test_arrays_that_are_not_token_ids_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(sf.DataError, match=rf"a\.npy.*{message}"):
        sf.tokens(tmp_path)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_npy_is_read(tmp_path, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, TOKENS, version)
    assert documents_of(sf.tokens(tmp_path, eos=EOS)) == DOCUMENTS


def test_the_relatives_of_megatrons_index_are_read(tmp_path):
    assert (
        documents_of(sf.tokens(write_megatron(tmp_path / "f", DOCUMENTS, fairseq=True)))
        == DOCUMENTS
    )
    multimodal = write_megatron(tmp_path / "m", DOCUMENTS)
    resize(tmp_path / "m.idx", len(DOCUMENTS))
    assert documents_of(sf.tokens(multimodal)) == DOCUMENTS
    never_ended = write_megatron(tmp_path / "n", DOCUMENTS)
    patch(tmp_path / "n.idx", 26, struct.pack("<Q", 1))
    resize(tmp_path / "n.idx", -8 * len(DOCUMENTS))
    assert documents_of(sf.tokens(never_ended)) == DOCUMENTS


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [
        (0, b"TNTIDX\0\0", "legacy"),
        (0, LFS, "Git LFS"),
        (0, b"other", "not a Megatron index"),
        (9, b"\2", "version 2"),
        (17, b"\6", "floats"),
        (17, b"\x63", "dtype code 99"),
        (18, struct.pack("<Q", 2**63), "its header describes"),
        (26, struct.pack("<Q", 2**40), "its header describes"),
        (34 + 4 * 3, struct.pack("<i", 999), "sequence 3 does not end"),
        (34 + 12 * 12, struct.pack("<q", 1), "document 0 starts out of order"),
        (34 + 12 * 12 + 8 * 5, struct.pack("<q", 2), "document 5 starts out of order"),
        (34 + 12 * 12 + 8 * 5, struct.pack("<q", 2**50), "does not exist"),
        (34 + 12 * 12 + 8 * 12, struct.pack("<q", 11), "hold 11 of its 12"),
    ],
    ids=range(13),
)
def test_a_faulty_megatron_index_is_refused(tmp_path, offset, data, message):
    prefix = write_megatron(tmp_path / "a", DOCUMENTS)
    patch(tmp_path / "a.idx", offset, data)
    with pytest.raises(sf.DataError, match=rf"a\.idx.*{message}"):
        sf.tokens(prefix).rows(8)


@pytest.mark.parametrize("format", ["megatron", "datatrove", "dolma"])
def test_an_index_longer_than_a_chunk_is_read_and_searched(tmp_path, monkeypatch, format):
    WRITERS[format](tmp_path, "uint16")
    shares = {name: len(one) for name, one in zip("abcdefghijkl", DOCUMENTS, strict=True)}
    for module in (base, dolma):
        monkeypatch.setattr(module, "CHUNK", 5)
    corpus = sf.tokens(tmp_path)
    assert documents_of(corpus) == DOCUMENTS
    assert [documents_of(part)[0] for part in corpus.split(**shares).values()] == DOCUMENTS


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("missing", ["a.ds.index", "a.ds.metadata"])
def test_either_of_datatroves_side_files_tells_the_width(tmp_path, dtype, missing):
    WRITERS["datatrove"](tmp_path, dtype)
    (tmp_path / missing).unlink()
    assert documents_of(sf.tokens(tmp_path, eos=EOS)) == DOCUMENTS


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_a_large_dolma_side_file_is_checked_only_when_documents_are_needed(
    tmp_path, monkeypatch, dtype
):
    monkeypatch.setattr(dolma, "_SMALL_SIDE_FILE", 0)
    path = write_dolma(tmp_path / "a.npy", DOCUMENTS, dtype)
    assert documents_of(sf.tokens(path)) == DOCUMENTS
    resize(path, 4)
    corpus = sf.tokens(path)
    with pytest.raises(sf.DataError, match=r"a\.csv\.gz describes"):
        corpus.pack(8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(b"start,end\n0,4\n"), "line 1 does not start with two integers"),
        (gzip.compress(b"0,2\n\n3,4\n"), "line 3 names tokens 3 to 4"),
        (gzip.compress(b"0,99999999999999999999\n"), "past the end"),
        (gzip.compress(b"0,4\n")[:-9], "gzip cannot unpack"),
    ],
    ids=range(4),
)
def test_a_faulty_dolma_side_file_is_refused(tmp_path, content, message):
    write_bin(tmp_path / "a.npy", [5, 6, 7, 8])
    (tmp_path / "a.csv.gz").write_bytes(content)
    with pytest.raises(sf.DataError, match=rf"a\.csv\.gz.*{message}"):
        sf.tokens(tmp_path)


@settings(max_examples=300)
@given(format=st.sampled_from([*WRITERS]), data=st.data())
def test_damage_anywhere_gives_our_error_or_a_sound_batch(tmp_path_factory, format, data):
    folder = tmp_path_factory.mktemp("damaged")
    WRITERS[format](folder, "uint16")
    path = data.draw(st.sampled_from(sorted(folder.iterdir())))
    offset = data.draw(st.integers(0, path.stat().st_size - 1))
    patch(path, offset, data.draw(st.binary(min_size=1, max_size=8)))
    resize(path, data.draw(st.sampled_from([0, 0, 0, -8, -1, 8])))
    try:
        corpus = sf.tokens(folder, eos=EOS)
        corpus.split(a=1, b=1)
        assert read(corpus.pack(16), "attention_mask")["attention_mask"].sum() == corpus.num_tokens
    except sf.ShardfeedError as error:
        assert str(folder) in str(error)  # noqa: PT017
    shutil.rmtree(folder)


@pytest.mark.parametrize("format", ["npy", "megatron"])
def test_rows_that_mostly_end_in_a_run_of_one_id_need_stored_pad(tmp_path, format):
    rows = np.array([one + [0] * (24 - len(one)) for one in DOCUMENTS], np.uint16)
    np.save(tmp_path / "a", rows) if format == "npy" else write_megatron(tmp_path / "a", rows)
    corpus = sf.tokens(tmp_path)
    for view in (corpus.rows, corpus.pack, corpus.windows, corpus.blocks):
        with pytest.raises(sf.ConfigError, match="stored_pad=0"):
            view(24)
    assert 0 not in read(corpus.rows(24, stored_pad=0))["targets"]
    assert 0 in read(corpus.rows(24, stored_pad=False))["targets"]
