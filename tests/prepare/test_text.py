import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from support.prepare import (
    END,
    documents,
    ids_of,
    json_lines,
    parquet_bytes,
    sentences,
    word_tokenizer,
    write_files,
    write_texts,
)

pytestmark = pytest.mark.usefixtures("in_process")

TEXTS = sentences(40)
CLEAN = json_lines({"id": str(n), "text": text} for n, text in enumerate(TEXTS))


def arrow_bytes(new):
    stream, table = io.BytesIO(), pa.table({"text": TEXTS})
    with new(stream, table.schema) as writer:
        writer.write_table(table, 7)
    return stream.getvalue()


def long_window(content):
    """As `zstd --long=31` writes from a pipe."""
    settings = zstandard.ZstdCompressionParameters(window_log=10)
    packer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    packed = packer.compress(content) + packer.flush()
    return packed[:5] + bytes([(31 - 10) << 3]) + packed[6:]


def csv_bytes(**options):
    stream = io.StringIO()
    csv.writer(stream, **options).writerows([("id", "Text"), *enumerate(TEXTS)])
    return stream.getvalue().encode()


SAVED = {
    "plain.jsonl": CLEAN,
    "no_suffix": CLEAN,
    "packed.json.gz": gzip.compress(CLEAN),
    "joined.jsonl.gz": gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]),
    "packed.jsonl.zst": pa.compress(CLEAN, "zstd", asbytes=True),
    "long_window.jsonl.zst": long_window(CLEAN),
    "packed.jsonl.xz": lzma.compress(CLEAN),
    "padded.jsonl.xz": lzma.compress(CLEAN[:999]) + bytes(9000) + lzma.compress(CLEAN[999:]),
    "joined.jsonl.bz2": bz2.compress(CLEAN[:999]) + bz2.compress(CLEAN[999:]),
    "packed.jsonl.bz2": bz2.compress(CLEAN),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "strings.json.gz": gzip.compress(json.dumps(TEXTS).encode()),
    "stream.arrow": arrow_bytes(pa.ipc.new_stream),
    "file.arrow": arrow_bytes(pa.ipc.new_file),
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "utf16.jsonl": CLEAN.decode().encode("utf-16"),
    "blank_rows.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \n\n"),
    "no_last_newline.jsonl": CLEAN[:-1],
    "upper.jsonl": CLEAN.replace(b'"text"', b'"TEXT"'),
    "content.jsonl": CLEAN.replace(b'"text"', b'"content"'),
    "only_string.jsonl": json_lines({"n": 1, "prose": text} for text in TEXTS),
    "rows.parquet": parquet_bytes(text=TEXTS, url=TEXTS[::-1]),
    "dictionary.parquet": parquet_bytes(Text=pa.array(TEXTS).dictionary_encode()),
    "commas.csv": csv_bytes(),
    "semicolons.csv": b"Exported texts\r\n" + csv_bytes(delimiter=";"),
}


@pytest.mark.parametrize("codec", [lzma, bz2])
@pytest.mark.parametrize("place", [0, 30])
def test_damage_in_a_later_frame_does_not_pass_for_the_end(prepare, codec, place):
    frame = codec.compress(CLEAN)
    with pytest.raises(sf.DataError, match="corrupt"):
        prepare({"a.jsonl": frame + frame[:place] + b"\xff\xff" + frame[place + 2 :]})


@pytest.mark.parametrize("codec", [lzma, bz2])
def test_a_frame_may_hold_more_than_one_step_gives(prepare, codec):
    packed = codec.compress(b" " * 3_000_000 + b"\n" + CLEAN)
    assert prepare({"a.jsonl": packed * 2})[1]["documents"] == 80


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_documents(prepare, tokenizer, name):
    found, counts = prepare({name: SAVED[name]}, shard_tokens=500)
    assert found == ids_of(tokenizer, TEXTS)
    assert (counts["documents"], counts["tokens"]) == (40, sum(map(len, found)))
    assert counts["shards"] > 1


@pytest.mark.parametrize(
    "content",
    [b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n", "a\rb\r".encode("utf-16"), gzip.compress(b"a\nb\n")],
)
@pytest.mark.parametrize("lines", [False, True])
def test_a_text_file_is_a_document_or_one_a_line(prepare, tokenizer, content, lines):
    found, _ = prepare({"a.txt": content}, lines=lines)
    assert found == ids_of(tokenizer, ["a", "b"] if lines else ["a\nb\n"])


def test_a_long_text_file_stays_one_document_in_one_shard(prepare, tokenizer):
    book = "\n".join(sentences(9000))
    found, counts = prepare({"1.txt": book.replace("\n", "\r\n"), "2.txt": "x"}, bos=5)
    assert found == [[5, *ids] for ids in ids_of(tokenizer, [book, "x"])]
    assert counts["shards"] == 2


def test_a_folder_is_read_in_natural_order_to_any_depth(prepare, tokenizer):
    files = {
        "10.txt": "c",
        "2/x.txt": "b",
        "1.txt": "a",
        ".h.txt": "?",
        "README.md": "?",
        "a.png": "?",
    }
    assert prepare(files)[0] == ids_of(tokenizer, "abc")


def test_a_folder_in_braces_is_read_too(tmp_path, tokenizer):
    write_files(tmp_path, {"1.txt": "a", "web/x.txt": "b", "books/y/z.txt": "c"})
    sf.prepare.text(tmp_path / "{1.txt,web,books}", tokenizer=tokenizer, out=tmp_path / "out")
    assert documents(sf.tokens(tmp_path / "out")) == ids_of(tokenizer, "abc")


def test_held_out_files_of_a_folder_do_not_slip_into_training(prepare, tmp_path, tokenizer):
    files = {"c4-train.0.txt": "a", "c4-validation.0.txt": "b"}
    assert prepare(files)[0] == ids_of(tokenizer, "a")
    assert prepare(files, split="val", out=tmp_path / "val")[0] == ids_of(tokenizer, "b")


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
@pytest.mark.parametrize("texts", [["one, two", "three"], ["one\ntwo", "three"], ['"a" b', "c"]])
def test_a_table_of_one_column_loses_its_quotes(prepare, tokenizer, name, separator, texts):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows([text] for text in ["text", *texts])
    assert prepare({name: out.getvalue()})[0] == ids_of(tokenizer, texts)


@pytest.mark.parametrize("texts", [["one, two", "three; four"], ['"Yes", he said', '"No"']])
def test_a_table_of_one_column_needs_no_quotes(prepare, tokenizer, texts):
    assert prepare({"a.csv": "\n".join(["text", *texts])})[0] == ids_of(tokenizer, texts)


def test_a_row_is_not_taken_for_the_header_by_one_of_its_values(prepare, tokenizer):
    files = {"a.csv": "id,kind,article\n1,news,a\n2,code,b\n3,news,c\n"}
    with pytest.raises(sf.ConfigError, match="the columns are 'id', 'kind', 'article'"):
        prepare(files)
    assert prepare(files, column="article")[0] == ids_of(tokenizer, "abc")


@pytest.mark.parametrize("format", ["megatron", "llmc", "npy"])
@pytest.mark.parametrize(("largest", "width"), [(65_000, 2), (65_536, 4), (70_000, 4)])
def test_ids_are_never_wrapped(prepare, tmp_path, format, largest, width):
    words = word_tokenizer({"?": 1, END: 2, "big": largest})
    assert prepare({"a.txt": "big x"}, tokenizer=words, format=format)[0] == [[largest, 1, 2]]
    assert sf.tokens(tmp_path / "out").dtype.itemsize == width


def test_an_end_id_beyond_the_vocabulary_widens_the_shards(prepare):
    assert prepare({"a.txt": "a"}, eos=70_000)[0][0][-1] == 70_000


@pytest.mark.parametrize("format", ["llmc", "npy"])
def test_numpy_reads_the_formats_without_an_index(prepare, tmp_path, tokenizer, format):
    expected = ids_of(tokenizer, TEXTS)
    assert prepare({"a.jsonl": CLEAN}, format=format, shard_tokens=10**6)[0] == expected
    flat = [token for ids in expected for token in ids]
    if format == "npy":
        assert np.load(tmp_path / "out/shard_00000.npy").tolist() == flat
    else:
        path = tmp_path / "out/shard_00000.bin"
        assert np.fromfile(path, "<i4", 256).tolist() == [20240520, 1, len(flat)] + [0] * 253
        assert np.fromfile(path, "<u2", offset=1024).tolist() == flat


def test_an_end_token_in_the_text_is_counted(prepare, tmp_path):
    found, counts = prepare({"a.txt": f"a{END}b"})
    assert (len(found), counts["inner_ends"]) == (1, 1)


def test_the_metadata_has_every_file_s_checksum(prepare, tmp_path):
    prepare({"a.jsonl": CLEAN})
    stored = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    metadata = json.loads(stored.pop("shardfeed.json"))
    assert (metadata["eos"], metadata["vocab_size"]) == (0, 330)
    assert metadata["files"] == {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in stored.items()
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b"Exported on Monday", "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"id": "1"}', "'text' is missing"),
        (b'{"text": null}', "'text' is null"),
        (b'{"text": ["a"]}', "not a string"),
        (b'{"text": "caf\xe9"}', "0xe9 is not UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a character"),
    ],
)
@pytest.mark.parametrize("at", [0, 33, 40])
def test_a_bad_record_stops_the_run_or_is_listed(prepare, tmp_path, tokenizer, line, cause, at):
    lines = CLEAN.splitlines()
    files = {"a.jsonl": b"\n".join([*lines[:at], line, *lines[at:]])}
    with pytest.raises(sf.DataError, match=f"a.jsonl, line {at + 1}: .*{cause}.*--skip-bad"):
        prepare(files)
    with pytest.warns(UserWarning, match="Skipped 1 bad"):
        found, counts = prepare(files, skip_bad=True)
    assert (found, counts["skipped"]) == (ids_of(tokenizer, TEXTS), 1)
    [listed] = (tmp_path / "out/skipped.log").read_text().splitlines()
    assert f"a.jsonl, line {at + 1}: " in listed


def test_a_bad_text_file_is_skipped_whole(prepare, tmp_path, tokenizer):
    with pytest.warns(UserWarning, match="Skipped 1"):
        found, _ = prepare({"a.txt": "a", "b.txt": b"word\n" * 99_999 + b"\xff"}, skip_bad=True)
    assert found == ids_of(tokenizer, "a")
    assert "b.txt, line 100000" in (tmp_path / "out/skipped.log").read_text()


@pytest.mark.parametrize("rows", ["1,a\n2,b,c\n", "1,b,c\n2,a\n"])
def test_a_malformed_csv_row_is_a_bad_record(prepare, tokenizer, rows):
    with pytest.raises(sf.DataError, match=r"a.csv, line \d: 3 values"):
        prepare({"a.csv": "id,text\n" + rows})
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert prepare({"a.csv": "id,text\n" + rows}, skip_bad=True)[0] == ids_of(tokenizer, "a")


def test_empty_documents_are_counted(prepare):
    found, counts = prepare({"a.jsonl": '{"text":""}\n{"text":"a"}', "c.jsonl": ""})
    assert (len(found), counts["empty"]) == (1, 1)


def test_a_line_that_is_too_long_is_one_bad_record(prepare, monkeypatch, tokenizer):
    monkeypatch.setattr("shardfeed.tables.text.LONGEST_RECORD", 99)
    with pytest.warns(UserWarning, match="Skipped 1"):
        found, _ = prepare({"a.txt": "a\n" + "b" * 99_999 + "\nc"}, lines=True, skip_bad=True)
    assert found == ids_of(tokenizer, "ac")


def test_json_lines_are_read_without_pyarrow(tmp_path):
    write_files(tmp_path, {"a.jsonl.gz": gzip.compress(CLEAN)})
    script = (
        "import sys; from shardfeed.prepare._records import RecordReader, TextInput;"
        "[one] = TextInput.open(sys.argv[1], None, None, '', ['text']).slices;"
        "assert list(RecordReader(['text'], 99).read(one)) and 'pyarrow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", '{"q": "a", "a": "b"}', {}, "which column.*'q', 'a'"),
        ("a.jsonl", CLEAN, {"column": "txet"}, "a.jsonl.*Did you mean 'text'"),
        ("a.jsonl", "x\ny", {"skip_bad": True}, "All 2 records are bad.*line 1"),
        ("a.json", json.dumps([{"text": "a"}])[:-1], {"skip_bad": True}, "may be cut short"),
        ("a.arrow", SAVED["stream.arrow"][:-8], {}, "not a whole Arrow file"),
        ("a.json.gz", gzip.compress(CLEAN)[:-99], {"skip_bad": True}, "cut short"),
        ("a.json.zst", SAVED["packed.jsonl.zst"][:-99], {}, "cut short"),
        ("a.jsonl.lz4", "?", {}, "Unpack it"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1", {}, "Git LFS"),
        ("a.parquet", SAVED["rows.parquet"][:-9], {}, "not a whole Parquet"),
        ("a.parquet", parquet_bytes(text=["a", None]), {}, "a.parquet, row 2: 'text' is null"),
        ("a.parquet", parquet_bytes(text=[1]), {}, "does not hold strings"),
        ("a.txt", "a", {"format": "llm.c"}, "Did you mean 'llmc'"),
        ("a.txt", "a", {"format": "npy", "bos": 0}, "bos and eos are both 0"),
        ("a.txt", "a", {"workers": 0}, "at least 1"),
        ("a.txt", "a", {"out": ""}, "out must be a folder"),
        ("a.txt", "a", {"tokenizer": None}, "needs a tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_refusals_name_the_cause(prepare, name, content, options, message):
    with pytest.raises(sf.ShardfeedError, match=message):
        prepare({name: content}, **options)


@given(st.lists(st.text(), max_size=12), st.integers(1, 200))
def test_any_texts_come_back_in_order(tmp_path_factory, tokenizer, texts, shard_tokens):
    folder, texts = tmp_path_factory.mktemp("any"), [*texts, "last"]
    inputs = write_texts(folder / "a.jsonl", texts)
    sf.prepare.text(inputs, tokenizer=tokenizer, out=folder / "out", shard_tokens=shard_tokens)
    assert documents(sf.tokens(folder / "out")) == ids_of(tokenizer, filter(None, texts))
