"""Files that are not bare ids, and bare ids of another width, are never served in silence."""

import array
import bz2
import gzip
import io
import lzma
import pickle
import sqlite3
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import shardfeed as sf
from support.containers import write_arrow
from support.tokens import write_bin

IDS = np.random.default_rng(0).integers(0, 50_000, 4000)
BARE = IDS.astype("uint16").tobytes()


def archived(kind):
    out = io.BytesIO()
    if kind == "tar":
        with tarfile.open(fileobj=out, mode="w") as archive:
            member = tarfile.TarInfo("a.bin")
            member.size = len(BARE)
            archive.addfile(member, io.BytesIO(BARE))
    else:
        with zipfile.ZipFile(out, "w") as archive:
            archive.writestr("a.bin", BARE)
    return out.getvalue()


def safetensors():
    return pytest.importorskip("safetensors.numpy").save({"input_ids": IDS})


def old_torch():
    out, torch = io.BytesIO(), pytest.importorskip("torch")
    torch.save(torch.tensor(IDS), out, _use_new_zipfile_serialization=False)
    return out.getvalue()


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table a (b)")
    return connection.serialize() if hasattr(connection, "serialize") else b"SQLite format 3\0"


def with_offsets(config):
    edges = 4 + 4 * 3 + len(config) + np.array([0, 2000, len(BARE)])
    return struct.pack("<4I", 2, *edges) + config + BARE


FOREIGN = {
    "gzip": lambda: gzip.compress(BARE),
    "bzip2": lambda: bz2.compress(BARE),
    "xz": lambda: lzma.compress(BARE),
    "LZMA": lambda: lzma.compress(BARE, lzma.FORMAT_ALONE),
    "zlib": lambda: zlib.compress(BARE),
    "zstd": lambda: pa.compress(BARE, "zstd", asbytes=True),
    "LZ4": lambda: pa.compress(BARE, "lz4", asbytes=True),
    "tar archive": lambda: archived("tar"),
    "zip archive": lambda: archived("zip"),
    "a pickle,": lambda: pickle.dumps(IDS),
    "a pickle": lambda: pickle.dumps(IDS.tolist(), 2),
    "is a pickle": lambda: pickle.dumps({"input_ids": IDS}, 3),
    "pickle from torch.save": old_torch,
    "safetensors": safetensors,
    "database": database,
    "HDF5": lambda: b"\x89HDF\r\n\x1a\n" + BARE,
    "GGUF": lambda: b"GGUF\3\0\0\0" + BARE,
    "lit-gpt": lambda: b"LITPKDS" + struct.pack("<QBQ", 1, 8, 4000) + BARE,
    "Megatron index": lambda: b"MMIDIDX\0\0\1" + BARE,
    "TFRecord": lambda: bytes.fromhex("0300000000000000b099490e") + b"foo" + bytes(5),
    "LitData chunk": lambda: with_offsets(b""),
    "MDS shard": lambda: with_offsets(b'{"column_encodings": []}'),
    "floats": lambda: np.random.default_rng(0).normal(size=999).astype("f4").tobytes(),
    "array of floats": lambda: IDS.astype("f4").tobytes(),
    "an array of floats": lambda: IDS.astype("f8").tobytes(),
    "of floats": lambda: np.random.default_rng(0).random(2000).astype("f4").tobytes(),
    "UTF-16": lambda: ("some words " * 99).encode("utf-16"),
    "text \\(": lambda: "Ein Text, den man für Token hielt.\n".encode("latin-1") * 300,
    'text .*"messages"': lambda: b'{"messages": [{"role": "user", "content": "Hello"}]}\n',
    "web page": lambda: b"<!DOCTYPE html>\n<html><title>Sign in</title></html>",
    "server's error": lambda: b'<?xml version="1.0"?>\n<Error><Code>NoSuchKey</Code></Error>',
    "error": lambda: b'{"error":"Invalid credentials"}',
    "Entry not found": lambda: b"Entry not found",
    "text": lambda: "Ein Text, den man für Token hielt.\n".encode() * 300,
    "is text": lambda: b'{"input_ids": [15496, 995, 13]}\n' * 200,
}


@pytest.mark.parametrize("what", FOREIGN)
def test_a_foreign_file_is_refused_as_what_it_is_under_any_name_and_dtype(tmp_path, what):
    content = FOREIGN[what]()
    for name, dtype in (("a.bin", None), ("a.npy", "uint16"), ("a.ds", None), ("a.x", "int32")):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(sf.DataError, match=what) as refusal:
            sf.tokens(tmp_path / name, dtype=dtype)
        assert name in str(refusal.value)
        assert 'dtype="uint16"' not in str(refusal.value)


@pytest.mark.parametrize("protocol", range(6))
def test_ids_that_were_pickled_are_refused_in_every_protocol(tmp_path, protocol):
    ids, rows = IDS.tolist(), IDS.reshape(-1, 8)
    arrays = [IDS, list(rows), {"input_ids": rows}, array.array("H", ids), BARE * 9]
    for value in [ids, ids[:9], tuple(ids), rows.tolist(), {"ids": ids}, (IDS, IDS), *arrays]:
        (tmp_path / "a.bin").write_bytes(pickle.dumps(value, protocol))
        with pytest.raises(sf.DataError, match="is a pickle"):
            sf.tokens(tmp_path, dtype="uint16")


@pytest.mark.parametrize("start", [b"]q", b"}q", b"(l", b"(K", b"c\0"])
def test_ids_that_start_and_end_as_a_pickle_does_are_ids(tmp_path, start):
    for first in range(0, 100, 2):
        (tmp_path / "a.bin").write_bytes(start + BARE[first:] + b"e.")
        assert sf.tokens(tmp_path).num_tokens == 4002 - first // 2


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet", "a.mds", "a.bin.part"])
def test_a_name_that_says_more_than_the_content_is_not_overridden_by_dtype(tmp_path, name):
    with pytest.raises(sf.DataError, match=r"cannot be read as|cut short|unfinished"):
        sf.tokens(write_bin(tmp_path / name, IDS), dtype="uint16")


def test_ids_that_start_as_an_arrow_stream_does_are_ids(tmp_path):
    assert sf.tokens(write_bin(tmp_path / "a.bin", [65535, 65535, 16, 0, *IDS])).num_tokens == 4004
    table = write_arrow(tmp_path / "a.npy", {"input_ids": [IDS]})
    assert sf.tokens(table, dtype="uint16").document(0).tolist() == IDS.tolist()


def test_text_may_be_read_with_a_token_a_byte(tmp_path):
    (tmp_path / "a.bin").write_text("<mediawiki>The words of an encyclopedia.</mediawiki>")
    with pytest.raises(sf.DataError, match='dtype="uint8"'):
        sf.tokens(tmp_path)
    sample = sf.tokens(tmp_path, dtype="uint8").blocks(4)[0]
    assert bytes(sample["input_ids"].tolist()) == b"<med"


@pytest.mark.parametrize("vocabulary", [65, 50_000])
@pytest.mark.parametrize("given", [None, "uint16", "uint32", "int32", "int64"])
@pytest.mark.parametrize("stored", ["uint16", "uint32", "int64"])
def test_another_width_is_told_and_its_advice_is_right(tmp_path, stored, given, vocabulary):
    path = write_bin(tmp_path / "a.bin", IDS % vocabulary, stored)
    if np.dtype(given or "uint16").itemsize != np.dtype(stored).itemsize:
        with pytest.raises(sf.DataError, match=f'ass dtype="{stored}"'):
            sf.tokens(path, dtype=given)
        given = stored
    assert np.array_equal(
        sf.tokens(path, dtype=given).blocks(4000)[0]["input_ids"], IDS % vocabulary
    )


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<I", 4000),
        struct.pack("<Q", 4000),
        struct.pack("<2I", 40, 100),
        struct.pack("<2Q", 40, 100),
        b"TOKS\1\0\0\0",
        b'\x24\0\0\0{"dtype": "unknown", "tokens": 4000}',
    ],
)
def test_a_header_of_unknown_form_is_refused(tmp_path, header, dtype):
    (tmp_path / "a.bin").write_bytes(header + IDS.astype(dtype).tobytes())
    with pytest.raises(sf.DataError, match=r"a\.bin seems to start with a header"):
        sf.tokens(tmp_path)


SKEWED = (50_000 ** np.random.default_rng(0).random(4000)).astype(int)


@pytest.mark.parametrize(
    ("values", "sign"),
    [
        (SKEWED.astype("f2"), "16-bit floats"),
        (np.random.default_rng(0).normal(size=4000).astype("f2"), "16-bit floats"),
        (np.random.default_rng(0).random(4000).astype("f2"), "16-bit floats"),
        (np.random.default_rng(0).normal(-6, 2, 4000).astype("f2"), "16-bit floats"),
        (SKEWED.astype(">u2"), "big-endian"),
        ((IDS % 65).astype(">u2"), "big-endian"),
        ((np.arange(4000) % 100 > 30).astype("f4"), "loss mask"),
        (0 * IDS.astype("u2"), "only zeros"),
        (np.arange(4000) % 100 > 30, "loss mask"),
    ],
)
def test_other_values_of_one_or_two_bytes_need_their_dtype(tmp_path, values, sign):
    values.tofile(tmp_path / "a.bin")
    with pytest.raises(sf.DataError, match=f'{sign}.*dtype="uint16"'):
        sf.tokens(tmp_path)
    assert sf.tokens(tmp_path, dtype="uint16").num_tokens == values.nbytes // 2


@pytest.mark.parametrize("dtype", ["uint32", "int64"])
@pytest.mark.parametrize("ids", [5_000_000 + np.arange(4000), IDS * 331, [1, 12, 345, *IDS]])
def test_large_ids_and_ids_that_start_like_offsets_open_in_silence(tmp_path, ids, dtype):
    assert sf.tokens(write_bin(tmp_path / "a.bin", ids, dtype), dtype=dtype).num_tokens == len(ids)


@pytest.mark.parametrize(
    ("data", "likely"),
    [
        (np.append(IDS, [-100] * 9).astype("<i4").tobytes(), "int32"),
        (np.append(-1, IDS).astype("<i8").tobytes(), "int64"),
        (IDS.astype("<u4").tobytes()[:-2], "uint32"),
        ((IDS % 65).astype("u1").tobytes(), "uint8"),
        ((IDS % 4).astype("u1").tobytes(), "uint8"),
    ],
    ids=["padded at the end", "padded at the start", "cut short", "bytes", "DNA"],
)
@pytest.mark.parametrize("dtype", [None, "uint16"])
def test_no_dtype_settles_ids_of_another_width(tmp_path, data, likely, dtype):
    (tmp_path / "a.bin").write_bytes(data)
    with pytest.raises(sf.DataError, match=f'dtype="{likely}"'):
        sf.tokens(tmp_path, dtype=dtype)


def test_big_endian_ids_are_told(tmp_path):
    with pytest.raises(sf.DataError, match="big-endian"):
        sf.tokens(write_bin(tmp_path / "a.bin", IDS, ">u4"), dtype="uint32")


@given(st.integers(0, 2**32), st.integers(1, 3000), st.sampled_from([2, 4, 256, 32_000, 65_536]))
def test_true_ids_are_never_refused(tmp_path, seed, count, vocabulary):
    rng = np.random.default_rng(seed)
    for ids in (rng.zipf(1.2, count) % vocabulary, (seed + np.arange(count)) % vocabulary):
        for dtype in ("uint16", "uint32", "int64"):
            path = write_bin(tmp_path / f"{dtype}.bin", ids, dtype)
            assert sf.tokens(path, dtype=dtype).num_tokens == count


@given(st.integers(0, 64_000), st.sampled_from([4, 1024, 8192]), st.booleans())
def test_the_codes_of_a_codec_open_with_no_dtype_wherever_their_range_lies(
    tmp_path, first, size, skewed
):
    codes = (SKEWED if skewed else IDS) % size
    assume(first + size <= 1 << 16)
    assert sf.tokens(write_bin(tmp_path / "a.bin", first + codes)).num_tokens == len(codes)


@pytest.mark.parametrize("level", ["characters", "bytes", "words"])
def test_stretches_of_tokenized_text_open_with_no_dtype(tmp_path, level):
    text = "".join(path.read_text() for path in sorted(Path(sf.__file__).parent.glob("*.py")))
    units = {"characters": list(text), "bytes": list(text.encode()), "words": text.split()}[level]
    ids = np.array(units) if level == "bytes" else np.unique(units, return_inverse=True)[1]
    rng = np.random.default_rng(0)
    for count in np.geomspace(1, len(ids), 150).astype(int):
        start = rng.integers(len(ids) - count + 1)
        path = write_bin(tmp_path / "a.bin", ids[start : start + count])
        assert sf.tokens(path).num_tokens == count
