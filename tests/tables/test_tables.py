import bz2
import csv
import gzip
import io
import json
import lzma
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from shardfeed import DataError
from shardfeed.storage.local import LOCAL
from shardfeed.tables import Column, open_table, text

COLUMNS = {
    "id": Column(["segment_id"], "key"),
    "text": Column(["transcript", "sentence"]),
    "seconds": Column(["duration_s"], "key", required=False),
}
CLEAN = "segment_id,transcript,duration_s\n007,None,1.5\nb,NA,2\nc,Grüße,\n"
ROWS = [("007", "None", 1.5), ("b", "NA", 2.0), ("c", "Grüße", None)]
JSONL = "".join(
    json.dumps(dict(zip(["segment_id", "transcript", "duration_s"], row, strict=True))) + "\n"
    for row in ROWS
)
ARRAY = "[" + ",\n".join(JSONL.splitlines()) + "]"
INDENTED = [json.dumps(json.loads(line), indent=1) for line in JSONL.splitlines()]


@pytest.fixture
def opened(tmp_path):
    def opened(content, *expected, name="table", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(LOCAL.stat(str(path)), expected, **options)

    return opened


@pytest.fixture
def read(opened):
    def read(content, columns=COLUMNS, with_lines=False, **options):
        expected = [name for column in columns.values() for name in column.names]
        table = opened(content, *expected, **options)
        rows = [tuple(row.values()) for batch in table.read(columns) for row in batch.to_pylist()]
        return rows if with_lines else [row[:-1] for row in rows]

    return read


def parquet(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


def arrow(table):
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, 2)
    return sink.getvalue()


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN[:9].encode()) + bz2.compress(CLEAN[9:].encode()),
    "zstd": zstandard.compress(CLEAN[:9].encode()) + zstandard.compress(CLEAN[9:].encode()),
    "zstd from pzstd": b"\x50\x2a\x4d\x18\x01\0\0\0?" + zstandard.compress(CLEAN.encode()),
    "json array": ARRAY,
    "json array from windows": f"[\r\n{','.join(INDENTED)}\r\n]\r\n".encode("utf-16"),
    "json objects in a row": "\n".join(INDENTED),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "header case": CLEAN.replace("segment_id,transcript", "Segment ID, TRANSCRIPT "),
    "blank rows": "\n" + CLEAN.replace("\nb", "\n\n,,\n  \nb") + "\n\n",
    "title": "Transcript, final export\n,,\n" + CLEAN,
    "joined files": CLEAN.replace("\nb", "\n\ufeffsegment_id,transcript,duration_s\nb"),
    "jsonl": JSONL,
    "jsonl from windows": JSONL.replace("\n", "\r\n \r\n").encode("utf-16"),
    "jsonl with numbers as text": JSONL.replace("1.5", '"1,5"'),
    "arrow": arrow(pa.Table.from_pylist([*map(json.loads, JSONL.splitlines())])),
    "parquet": parquet(
        Segment_Id=pa.array(["007", "b", "c"]).dictionary_encode(),
        sentence=pa.array(["None", "NA", "Grüße"], pa.large_string()),
        duration_s=pa.array([1.5, 2, None], pa.float32()),
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, way):
    rows = read(SAVED[way])
    assert [(*row, float(s.replace(",", ".")) if s else None) for *row, s in rows] == ROWS


BAD = {
    "line 4: 2 values": CLEAN.replace("Grüße,", "x"),
    "line 5: 4 values": CLEAN.replace("NA", '"N\nA"').replace("Grüße", "x,y"),
    "line 3: a quote": CLEAN.replace("NA", '"NA'),
    "line 4: byte 0xfc is not UTF-8": CLEAN.encode("cp1252"),
    "no column 'transcript' or 'sentence'.*'words'": CLEAN.replace("transcript", "words"),
    "2 columns 'transcript'": CLEAN.replace("duration_s", "transcript"),
    "line 3: not valid JSON": JSONL[:-5],
    "line 1: not valid JSON": "// exported today\n" + JSONL,
    "line 1: not a JSON object": json.dumps([json.loads(INDENTED[0]), 2]),
    "line 3: not valid JSON .the array has no": ARRAY[:-1],
    "line 3: not valid JSON .more follows": ARRAY + ARRAY,
    "cut short or": zstandard.compress(CLEAN.encode())[:-3],
    "cut short or corrupt .the last xz frame does not end": lzma.compress(CLEAN.encode())[:-9],
    "line 2: 'transcript' holds": JSONL.replace('"NA"', "[1]"),
    "not UTF-8, nor UTF-16 with a byte-order mark": CLEAN.encode("utf-16-le"),
    "Save it as UTF-8": CLEAN.encode("utf-32"),
    "is empty": "",
    "spreadsheet": b"PK\x03\x04" + bytes(40),
    "cut short": gzip.compress(CLEAN.encode())[:-12],
    "not a whole Parquet file": SAVED["parquet"][:-9],
    "holds list": parquet(segment_id=["a"], transcript=[[1]]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_fault_is_named_with_its_place(read, message):
    with pytest.raises(DataError, match=f"table.*{message}"):
        read(BAD[message])


@pytest.mark.parametrize("texts", [['"Well', 'so" he said'], ['"Well', 'so"'], ['"Yes"', "no"]])
def test_quotes_in_a_plain_tsv_are_text(read, texts):
    content = "segment_id\tsentence\n" + "".join(f"a\t{text}\n" for text in texts)
    assert [row[1] for row in read(content)] == texts
    assert [row[1] for row in read(content, quoted=False)] == texts


def test_a_file_without_a_header_takes_the_given_names(read):
    options = {"names": ["segment_id", "transcript", "duration_s"], "separator": "|"}
    assert read('a|"b, c\nd|e\n', with_lines=True, quoted=False, **options) == [
        ("a", '"b, c', None, 1),
        ("d", "e", None, 2),
    ]


def test_a_key_with_half_a_character_is_no_column(opened):
    assert opened('{"a": 1, "\\ud800": 2}').names == ["a"]


def test_a_list_of_checksums_is_no_document(opened):
    line = "d41d8cd98f00b204e9800998ecf8427e  a.txt\n"
    with pytest.raises(DataError, match=r"hashes\.txt is a list of checksums"):
        opened(line * 2, name="hashes.txt", plain=True)
    assert opened(line + "That is its hash.\n", name="a.txt", plain=True).format == "text"


def test_a_header_alone_has_no_rows(read):
    assert read("segment_id\tsentence\n") == []


def test_json_keys_may_come_late_and_ids_be_numbers(read):
    content = '{"segment_id": 1, "transcript": "a"}\n' * 99
    rows = read(content + '{"segment_id": 2, "transcript": 1.50, "duration_s": 3}')
    assert (rows[0], rows[-1]) == (("1", "a", None), ("2", "1.50", "3"))


@given(
    texts=st.lists(st.text('ab",;\t\n é', max_size=8), min_size=1, max_size=20),
    separator=st.sampled_from(",;\t"),
    block=st.sampled_from([7, 64, 1 << 20]),
)
def test_what_a_csv_writer_wrote_comes_back_with_its_lines(
    read, monkeypatch, texts, separator, block
):
    # Whether a TSV uses quotes is judged from one block, which must hold whole values.
    monkeypatch.setattr(text, "BLOCK", 1 << 20 if separator == "\t" else block)
    out, expected = io.StringIO(), []
    writer = csv.writer(out, delimiter=separator)
    writer.writerow(["segment_id", "transcript"])
    for number, value in enumerate(texts):
        expected.append((str(number), value, None, out.getvalue().count("\n") + 1))
        writer.writerow([number, value])
    assert read(out.getvalue(), with_lines=True) == expected


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        (1, 2.5, (1.0, 2.5)),
        (True, None, (True, None)),
        (None, 1.5, (None, 1.5)),
        (1, "x", ("1", "x")),
        (1.5, True, ("1.5", "true")),
        (["a"], [], (["a"], [])),
        ([1], [2.5], ([1], [2.5])),
        ([1.5, {"a": "é"}], 2**70, ('[1.5, {"a": "é"}]', str(2**70))),
    ],
)
def test_a_json_value_keeps_its_type(read, first, last, expected):
    content = "".join(json.dumps({"v": value}) + "\n" for value in [first] * 99 + [last])
    rows = read(content, {"v": Column(["v"], "value")})
    assert (*rows[0], *rows[-1]) == expected


@given(
    records=st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.integers()), max_size=9),
    indent=st.sampled_from([None, 1]),
    block=st.integers(4, 99),
)
def test_an_array_reads_the_same_in_blocks_of_any_size(opened, monkeypatch, records, indent, block):
    monkeypatch.setattr(text, "BLOCK", block)
    table = opened(json.dumps(records, indent=indent, ensure_ascii=False), name="a.json")
    assert [record for _, record in table.records()] == records


def test_an_array_may_hold_what_python_writes(opened):
    [(_, record)] = opened(json.dumps([{"a": math.nan, "b": 2**70, "c": 3}])).records()
    assert repr(record) == repr({"a": math.nan, "b": 2**70, "c": 3})


@given(st.lists(st.text("aé \r", max_size=9), max_size=20), st.integers(1, 30))
def test_slices_divide_a_file_s_lines_between_them(opened, lines, size):
    content = "\n".join(lines)
    table = opened(content, plain=True)
    found = [
        (number + table.rows_before(one.span), row["text"])
        for one in table.slices(size)
        for number, row in table.rows(None, one.span)
    ]
    assert found == [(n, line) for n, line in enumerate(content.splitlines(), 1) if line.strip()]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("at", [0, 70, 499])
def test_a_json_key_counts_wherever_it_first_appears(opened, monkeypatch, indent, at):
    monkeypatch.setattr(text, "BLOCK", 999)
    records = [{"id": n, "meta": {"tags": ["a"]}} for n in range(500)]
    records[at]["Start Time"] = 1.5
    table = opened("\n".join(json.dumps(record, indent=indent) for record in records))
    assert table.names == ["id", "meta", "Start Time"]
    batches = table.read({"start": Column(["start_time"], "value")})
    starts = [start for batch in batches for start in batch["start"].to_pylist()]
    assert starts == [record.get("Start Time") for record in records]


@pytest.mark.parametrize("header", ["", "text\n"])
def test_a_line_that_is_too_long_is_one_bad_row(opened, monkeypatch, header):
    monkeypatch.setattr(text, "BLOCK", 50)
    monkeypatch.setattr(text, "LONGEST_RECORD", 99)
    form = "{}\n" if header else '{{"text": "{}"}}\n'
    table = opened(header + "".join(map(form.format, ["a", "b" * 999, "c"])), "text")
    faults, line = [], 3 if header else 2
    batches = table.read({"text": Column(["text"])}, skip=faults.append)
    assert [row for batch in batches for row in batch["text"].to_pylist()] == ["a", "c"]
    assert [row["text"] for _, row in table.records(skip=faults.append)] == ["a", "c"]
    assert [f"line {line}: longer than" in fault for fault in faults] == [True, True]
    assert sum(len([*table.rows(None, one.span)]) for one in table.slices(40)) == 3
    with pytest.raises(DataError, match=f"line {line}: longer than"):
        list(table.records())


@pytest.mark.parametrize("saved", ["parquet", "arrow"])
def test_class_labels_give_their_names(tmp_path, saved):
    datasets = pytest.importorskip("datasets", "4")
    label = datasets.ClassLabel(names=["en", "de"])
    features = datasets.Features(one=label, many=[label], meta={"inner": label})
    rows = {"one": [1, -1], "many": [[0, 1], None], "meta": [{"inner": 0}, {"inner": 1}]}
    dataset = datasets.Dataset.from_dict(rows, features)
    dataset.to_parquet(tmp_path / "a.parquet") if saved == "parquet" else dataset.save_to_disk(
        tmp_path
    )
    table = open_table(LOCAL.stat(str(next(tmp_path.glob(f"*.{saved}")))))
    expected = [
        {"one": "de", "many": ["en", "de"], "meta": {"inner": "en"}},
        {"one": None, "many": None, "meta": {"inner": "de"}},
    ]
    assert table.sample() == expected
    assert [row for group in table.groups(table.names) for row in group.to_pylist()] == expected
    assert next(table.read({"x": Column(["one"])}))["x"].to_pylist() == ["de", None]


def test_nested_values_of_parquet_arrive_as_they_were_written(opened):
    turns = [[{"arguments": {"x": 3}}], [{"arguments": {"x": 2.5, "y": "a"}}, {"content": "b"}]]
    rows = opened(parquet(turns=turns, meta=[{"score": 4.0}] * 2)).sample()
    assert json.dumps([row["turns"] for row in rows]) == json.dumps(turns)
    assert repr(rows[0]["meta"]) == "{'score': 4.0}"


@pytest.mark.parametrize(
    ("content", "format"),
    [
        (JSONL, "json"),
        ("An export\n" + JSONL, "json"),
        (ARRAY, "json"),
        (CLEAN, "csv"),
        (CLEAN.replace(",", "\t"), "csv"),
        ('{"a": 1}\nThat is JSON.\n', "text"),
        ('["Hello," she said.]', "text"),
        ("First the audio, transcript, and so on\n", "text"),
        ("transcript\nof a call\n", "text"),
        (b"\0\0\1", "text"),
    ],
)
def test_a_txt_file_is_a_table_only_if_that_is_plain_to_see(opened, content, format):
    assert opened(content, "transcript", name="a.txt", plain=True).format == format
