"""Which column `prepare text` reads, which it keeps, and columns of ids."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet

import shardfeed as sf
from support.containers import write_litdata, write_mds
from support.prepare import documents, ids_of, json_lines, parquet_bytes, write_files

pytestmark = pytest.mark.usefixtures("in_process")

WORDS = "the light of the river"


def saved(suffix, rows):
    columns = {name: [row.get(name) for row in rows] for name in rows[0]}
    if suffix == "csv":
        out = io.StringIO()
        csv.writer(out).writerows([columns, *zip(*columns.values(), strict=True)])
        return {"a.csv": out.getvalue()}
    return {f"a.{suffix}": json_lines(rows) if suffix == "jsonl" else parquet_bytes(**columns)}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"id": "row-1", "messages": [{"role": "user", "content": WORDS}]}, "prepare chat"),
        ({"url": "a/b", "data": {"text": WORDS}}, "'url', 'data.text'"),
        ({"heading": "A very long heading of many words", "data": {"text": "a"}}, "data.text"),
        ({"title": "A river", "paragraphs": [WORDS, WORDS]}, "'title', 'paragraphs'"),
        ({"code": "en", "paragraphs": [WORDS]}, "'code', 'paragraphs'"),
        ({"doc_id": "row 1", "score": 1.5}, "leave the file out"),
        ({"origin": "a crawl", "token_ids": [*range(20)]}, "'origin', 'token_ids'"),
        ({"text": WORDS, "input_ids": [7], "labels": [-100]}, "loss mask"),
        ({"text": [WORDS], "label": "a"}, "does not hold strings"),
    ],
)
def test_a_label_is_not_taken_for_the_text(prepare, suffix, row, advice):
    with pytest.raises(sf.ConfigError, match=advice):
        prepare(saved(suffix, [row]))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_nested_column_is_named_by_its_path(prepare, tokenizer, suffix):
    files = saved(suffix, [{"url": "a/b", "data": {"n": 1, "text": WORDS}}])
    with pytest.raises(sf.ConfigError, match=r"Did you mean 'data\.text'"):
        prepare(files, column="data.txet")
    assert prepare(files, column="data.text")[0] == ids_of(tokenizer, [WORDS])


def test_the_summary_names_the_column(tmp_path, tokenizer):
    write_files(tmp_path, saved("jsonl", [{"prose": WORDS, "meta": {"lang": "en"}}]))
    summary = sf.prepare.text(tmp_path / "a.jsonl", tokenizer=tokenizer, out=tmp_path / "out")
    assert summary.column == "prose"


def test_ids_are_copied_beside_a_label_but_not_beside_a_text(prepare, tokenizer, tmp_path):
    both = saved("jsonl", [{"sentence": WORDS, "input_ids": [7, 8]}])
    with pytest.raises(sf.ConfigError, match=r"column=.*'sentence', 'input_ids'"):
        prepare(both)
    assert prepare(both, column="sentence")[0] == ids_of(tokenizer, [WORDS])
    labelled = saved("jsonl", [{"origin": "a crawl", "input_ids": [7, 8]}] * 2)
    assert prepare(labelled, out=tmp_path / "copied")[1]["tokens"] == 4


def test_a_class_label_is_no_mask(prepare):
    files = saved("jsonl", [{"input_ids": [7, 8], "labels": 1}])
    with pytest.raises(sf.DataError, match=r"no loss mask.*mask=False"):
        prepare(files)
    assert prepare(files, mask=False)[1]["tokens"] == 2


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("sentiment", ["good", "bad"]),
        ("rating", ["very good", "very bad", "very good"]),
        ("mood", ["正面", "负面"]),
        ("code", ["en", "de"]),
    ],
)
def test_a_column_of_labels_is_read_only_if_it_is_named(prepare, tokenizer, suffix, name, values):
    files = saved(suffix, [{name: value, "stars": 3} for value in values])
    with pytest.raises(sf.ConfigError, match="column="):
        prepare(files)
    assert prepare(files, column=name)[0] == ids_of(tokenizer, values)


@pytest.mark.parametrize(
    "side",
    [
        {"attributes/0.jsonl": '{"id": "row-1", "attributes": {"q": 1}}'},
        {"a_list.jsonl": '{"title": "The river"}'},
        {"stats.json": json.dumps({"note": "all is well"}, indent=1)},
        {"sources.csv": "url\na/b"},
    ],
)
def test_side_files_do_not_join_the_corpus(prepare, tmp_path, tokenizer, side):
    data = {"documents/0.jsonl": json_lines([{"title": "The river", "text": WORDS}])}
    with pytest.raises(sf.ConfigError, match=f"{next(iter(side))}.*[lL]eave"):
        prepare(data | side)
    assert prepare(data)[0] == ids_of(tokenizer, [WORDS])


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "one"}\n{"text": "two"}\n',
        json.dumps([{"text": "one"}, {"text": "two"}], indent=1),
        "id\ttext\n1\tone\n2\ttwo\n",
    ],
)
@pytest.mark.parametrize("lines", [False, True])
def test_a_table_in_a_txt_file_is_read_as_a_table(prepare, tokenizer, content, lines):
    assert prepare({"a.txt": content}, lines=lines)[0] == ids_of(tokenizer, ["one", "two"])


@pytest.mark.parametrize(
    ("content", "column"),
    [("The first.\nThe second.\n", "#1"), ('2,"The first."\n1,The second.\n', "#2")],
)
def test_a_csv_without_a_header_keeps_its_first_row(prepare, tokenizer, content, column):
    with pytest.raises(sf.ConfigError, match=r'no header.*column="#1"'):
        prepare({"a.csv": content})
    found, _ = prepare({"a.csv": content}, column=column)
    assert found == ids_of(tokenizer, ["The first.", "The second."])


@pytest.mark.parametrize(
    "content",
    [
        "Good morning\nHow are you\n",
        "cat\ndog\nstory\ngood\n",
        "cat\ntext\ngood\n",
        "text,Here is the first one\nimage,And here the second\n",
    ],
)
def test_a_row_that_may_be_data_is_not_taken_for_a_header(prepare, content):
    with pytest.raises(sf.ConfigError, match='column="#1"'):
        prepare({"a.csv": content})


@pytest.mark.parametrize("header", ["sentence", "Exported on Monday\nText", "Reviews\n\nbody"])
def test_a_lone_column_may_have_a_title(prepare, tokenizer, header):
    assert prepare({"a.csv": f"{header}\n{WORDS}\n"})[0] == ids_of(tokenizer, [WORDS])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("held_out", [1, 99])
def test_a_split_column_selects_rows(prepare, tmp_path, tokenizer, suffix, held_out):
    texts = [f"row {number}" for number in range(100)]
    rows = [{"text": text, "Split": "train"} for text in texts]
    rows[held_out]["Split"] = "validation"
    files, options = saved(suffix, rows), {"shard_tokens": 10**5}
    with pytest.raises(sf.ConfigError, match='split="train"'):
        prepare(files, **options)
    with pytest.raises(sf.ConfigError, match="split='test'"):
        prepare(files, split="test", out=tmp_path / "none", **options)
    others = texts[:held_out] + texts[held_out + 1 :]
    for split, wanted in {"train": others, "val": [texts[held_out]], "all": texts}.items():
        found, counts = prepare(files, split=split, out=tmp_path / split, **options)
        assert (found, counts["other_splits"]) == (ids_of(tokenizer, wanted), 100 - len(wanted))


def test_splits_in_columns_are_compared_across_files(prepare):
    files = {"a.jsonl": '{"text": "a"}', "b.jsonl": '{"text": "b", "split": "test"}'}
    with pytest.raises(sf.ConfigError, match="split="):
        prepare(files)
    with pytest.raises(sf.ConfigError, match="no split 'val'"):
        prepare({"a.jsonl": files["a.jsonl"]}, split="val")


def test_a_folder_that_datasets_saved_is_read_in_its_order(tmp_path, tokenizer):
    datasets = pytest.importorskip("datasets", "4")
    texts = [str(number) for number in range(30)]
    train = datasets.Dataset.from_dict({"text": texts})
    both = datasets.DatasetDict(train=train, test=train.select([0]))
    both.save_to_disk(tmp_path / "in", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "in").map(lambda row: {"n": 1})  # leaves a cache file
    summary = sf.prepare.text(tmp_path / "in", tokenizer=tokenizer, out=tmp_path / "out")
    assert summary.counts["other_split_files"] == 1
    corpus = sf.tokens(tmp_path / "out")
    assert [corpus.document(n).tolist() for n in range(30)] == ids_of(tokenizer, texts)
    assert corpus.num_documents == 30


def kept(folder):
    paths = sorted(folder.glob("*.columns.parquet"))
    return [row for path in paths for row in parquet.read_table(path).to_pylist()]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_kept_columns_have_a_row_for_each_document(prepare, tmp_path, suffix):
    scores = [1, 2.5, None, 4] * 30
    rows = [{"text": WORDS * (n % 7), "score": s, "zip": f"{n:03}"} for n, s in enumerate(scores)]
    lines = [f"{row['text']},{row['score'] or ''},{row['zip']}\n" for row in rows]
    files = (
        {"a.csv": "text,score,zip\n" + "".join(lines)} if suffix == "csv" else saved(suffix, rows)
    )
    _, counts = prepare(files, keep="score, zip")
    assert counts["shards"] > 1
    assert kept(tmp_path / "out") == [row for row in rows if row.pop("text")]
    metadata = json.loads((tmp_path / "out/shardfeed.json").read_bytes())
    assert (metadata["version"], metadata["columns"]) == (1, ["score", "zip"])


def test_a_csv_s_numbers_are_kept_as_numbers_beside_other_files(prepare, tmp_path):
    files = {"a.jsonl": '{"text": "a", "n": 1}', "b.csv": "text,n\nb,.5\nc,NA\nd, 3\n"}
    prepare(files, keep="n,text")
    assert [[*row.values()] for row in kept(tmp_path / "out")] == [
        [1, "a"],
        [0.5, "b"],
        [None, "c"],
        [3, "d"],
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("keep", "written", "expected"),
    [
        ("n", ["4,5", "3", "1.234,5", "1,250"], [4.5, 3, 1234.5, 1.25]),
        ("n", ["4.5", " -3", "1,234.5", "1,250", "n/a"], [4.5, -3, 1234.5, 1250, None]),
        ("n", [""] * 99 + ["4.5"], [None] * 99 + [4.5]),
        ("n", ["1\xa0234,5", "\u22120,75", "inf", "#DIV/0!"], [1234.5, -0.75, np.inf, None]),
        ("n", ["007", "12"], ["007", "12"]),
        ("n:text", ["1,250", "4.5"], ["1,250", "4.5"]),
        ("tags", ["1,2", "3"], ["1,2", "3"]),
    ],
)
def test_numbers_are_kept_as_numbers(prepare, tmp_path, suffix, keep, written, expected):
    name = keep.removesuffix(":text")
    prepare(saved(suffix, [{"text": "a", name: value} for value in written]), keep=keep)
    assert [row[name] for row in kept(tmp_path / "out")] == expected


def test_a_kept_length_needs_another_name(prepare, tmp_path):
    files = saved("jsonl", [{"text": WORDS, "length": 1}, {"text": "b", "length": 500}])
    with pytest.raises(sf.ConfigError, match=r'keep=\["own_length=length"\]'):
        prepare(files, keep="length")
    prepare(files, keep="own_length=length")
    assert len(sf.tokens(tmp_path / "out").where("own_length > 10").document(0)) == 2


def test_a_kept_key_may_first_appear_late(prepare, tmp_path):
    prepare({"a.jsonl": '{"text": "a"}\n' * 99 + '{"text": "b", "n": [1]}'}, keep="n")
    assert kept(tmp_path / "out")[-2:] == [{"n": None}, {"n": [1]}]


def test_stored_kept_columns_open():
    folder = Path(__file__).parents[1] / "golden/prepared/kept"
    assert kept(folder) == [{"score": 1.5}, {"score": 4.0}]
    assert documents(sf.tokens(folder)) == [[4, 5, 1], [300, 1]]
    assert sf.tokens(folder).where("score > 2").rows(2)[0]["input_ids"].tolist() == [300, 1]


def test_a_nested_column_is_kept_under_its_last_name(prepare, tmp_path):
    prepare(saved("jsonl", [{"text": "a", "meta": {"score": 3}}]), keep=["meta.score"])
    assert kept(tmp_path / "out") == [{"score": 3}]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.jsonl": '{"text": "a", "score": 1}'}, {"keep": "scroe"}, "Did you mean 'score'"),
        ({"a.csv": 'input_ids\n"[1, 2]"'}, {"column": "input_ids"}, "not read from a CSV"),
        ({"a.txt": "a"}, {"lines": "no"}, "lines must be True or False"),
        ({"a.txt": "a"}, {"column": "text"}, "plain text, and has no column 'text'"),
        ({"a.csv": "text;n\na;1,250"}, {"keep": "n"}, "line 2: .*thousands.*n:text"),
        ({"a.csv": "text,n\na,1\nb,2\nc,about 3"}, {"keep": "n"}, "line 4: .*'about 3'.*n:text"),
        ({"a.txt": "a"}, {"ray": True}, "ray must be"),
        ({"a.txt": "a"}, {"keep": "score"}, "plain text, and has no column 'score'"),
        ({"a.jsonl": '{"text": "a", "n": 1}'}, {"keep": "n", "format": "npy"}, "megatron format"),
        ({"a.jsonl": '{"text": "a", "n": 1}\n{"text": "a", "n": "b"}'}, {"keep": "n"}, "one type"),
        ({"a.jsonl": '{"text": "a"}'}, {"mask": "labels"}, "for a column of ids"),
        ({"a.jsonl": '{"input_ids": [1, 2], "labels": [2, -100]}'}, {}, "shifted already"),
        ({"a.jsonl": '{"input_ids": [1, 2], "loss_mask": [1, 0]}'}, {}, 'mask="loss_mask"'),
        ({"a.jsonl": '{"input_ids": [1], "labels": [1]}'}, {"format": "npy"}, "megatron format"),
        ({"a.jsonl": '{"input_ids": [1], "labels": [1, 1]}'}, {}, "not as long"),
        ({"a.jsonl": '{"input_ids": [1, 999]}'}, {}, "line 1: .*outside a vocabulary of 330"),
        ({"a.jsonl": '{"tokens": [1]}', "b.jsonl": '{"tokens": [1], "labels": [1]}'}, {}, "apart"),
    ],
)
def test_refusals_name_the_cause(prepare, files, options, message):
    with pytest.raises(sf.ShardfeedError, match=message):
        prepare(files, **options)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("beside", "options", "expected", "mask"),
    [
        ({"id": "row-1"}, {}, [[5, 6, 7]], None),
        ({}, {"eos": 7, "bos": 1}, [[1, 5, 6, 7]], None),
        ({"labels": [-100, 6, 7]}, {}, [[5, 6, 7]], [0, 1, 1]),
        ({"labels": [-100, 6, 7]}, {"eos": 0}, [[5, 6, 7, 0]], [0, 1, 1, 1]),
        ({"labels": [-100, 6, 7]}, {"mask": False}, [[5, 6, 7]], None),
        ({"assistant_masks": [1, 1, 0], "completion_mask": [0, 1, 1]}, {}, [[5, 6, 7]], [0, 1, 0]),
        ({"loss_mask": [0, 0, 1]}, {"mask": "loss_mask"}, [[5, 6, 7]], [0, 0, 1]),
        ({"attention_mask": [0, 1, 1], "labels": [5, -100, 7]}, {}, [[6, 7]], [0, 1]),
        ({"seq_lengths": [1, 2]}, {}, [[5], [6, 7]], None),
    ],
)
def test_a_column_of_ids_is_converted(prepare, tmp_path, suffix, beside, options, expected, mask):
    files = saved(suffix, [{"input_ids": [5, 6, 7], **beside}] * 2)
    assert prepare(files, tokenizer=None, **options)[0] == expected * 2
    stored = [np.fromfile(path, np.uint8).tolist() for path in tmp_path.glob("out/*.mask")]
    assert stored == ([mask * 2] if mask else [])


@pytest.mark.filterwarnings("ignore")
def test_compressed_mds_is_converted_with_its_mask(tmp_path):
    columns = dict.fromkeys(["tokens", "labels"], "ndarray:int32")
    rows = [{"tokens": np.int32([n, 7]), "labels": np.int32([-100, 7])} for n in range(1, 300)]
    write_mds(tmp_path / "in", rows, columns, compression="zstd")
    sf.prepare.text(tmp_path / "in", out=tmp_path / "out")
    assert documents(sf.tokens(tmp_path / "out")) == [[n, 7] for n in range(1, 300)]
    assert (tmp_path / "out/shard_00000.mask").read_bytes() == b"\0\1" * 299


@pytest.mark.filterwarnings("ignore")
def test_litdata_is_converted(tmp_path):
    write_litdata(tmp_path / "in", [np.uint16([n, 7]) for n in range(12)])
    sf.prepare.text(tmp_path / "in", out=tmp_path / "out")
    assert documents(sf.tokens(tmp_path / "out")) == [[n, 7] for n in range(12)]
