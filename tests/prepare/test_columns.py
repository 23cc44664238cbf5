"""Which column `prepare text` reads, which it keeps, and columns of ids."""

import json
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet

import shardfeed as sf
from support.containers import write_litdata, write_mds
from support.prepare import documents, ids_of, json_lines, parquet_bytes, write_files

pytestmark = [
    pytest.mark.usefixtures("in_process"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

WORDS = "the light of the river"


def saved(suffix, rows):
    columns = {name: [row.get(name) for row in rows] for name in rows[0]}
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


def test_text_beside_its_ids_is_tokenized_and_a_label_is_not(prepare, tokenizer, tmp_path):
    with pytest.warns(UserWarning, match="tokenizing 'sentence', though 'input_ids'"):
        found, _ = prepare(saved("jsonl", [{"sentence": WORDS, "input_ids": [7, 8]}]))
    assert found == ids_of(tokenizer, [WORDS])
    labelled = saved("jsonl", [{"origin": "a crawl", "input_ids": [7, 8]}] * 2)
    assert prepare(labelled, out=tmp_path / "copied")[1]["tokens"] == 4


def test_a_class_label_is_no_mask(prepare):
    files = saved("jsonl", [{"input_ids": [7, 8], "labels": 1}])
    with pytest.raises(sf.DataError, match=r"no loss mask.*mask=False"):
        prepare(files)
    assert prepare(files, mask=False)[1]["tokens"] == 2


def test_a_lone_column_of_single_words_is_pointed_out(prepare):
    with pytest.warns(UserWarning, match="tokenizing 'smiles'.*'CCO'"):
        assert prepare(saved("jsonl", [{"smiles": "CCO"}]))[1]["documents"] == 1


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


def test_plain_files_beside_tables_are_pointed_out(prepare):
    with pytest.warns(UserWarning, match=r"urls\.txt are plain text"):
        prepare({"a.jsonl": '{"text": "a"}', "urls.txt": "a/b"})


def test_json_lines_in_a_txt_file_are_read_once_their_column_is_named(prepare, tmp_path, tokenizer):
    files = {"a.txt": '{"text": "one"}\n{"text": "two"}\n'}
    with pytest.warns(UserWarning, match="begins with a JSON object.*--column"):
        prepare(files, out=tmp_path / "whole")
    assert prepare(files, column="text")[0] == ids_of(tokenizer, ["one", "two"])
    with pytest.warns(UserWarning, match="no column 'text'"):
        prepare({"b.txt": "id,text\n1,a\n"}, column="text", out=tmp_path / "table")


@pytest.mark.parametrize(
    ("content", "column"),
    [("The first.\nThe second.\n", "#1"), ('2,"The first."\n1,The second.\n', "#2")],
)
def test_a_csv_without_a_header_keeps_its_first_row(prepare, tokenizer, content, column):
    with pytest.raises(sf.ConfigError, match=r"no header.*--column '#1'"):
        prepare({"a.csv": content})
    found, _ = prepare({"a.csv": content}, column=column)
    assert found == ids_of(tokenizer, ["The first.", "The second."])


@pytest.mark.parametrize("content", ["review\ngood\n", "cat\ndog\nstory\ngood\n"])
def test_a_doubtful_header_is_pointed_out(prepare, content):
    with pytest.warns(UserWarning, match="taken as (a|the) header"):
        prepare({"a.csv": content})


@pytest.mark.parametrize("names", [["w.train.raw", "w.test.raw"], ["train/0.raw", "val/0.raw"]])
def test_a_pattern_that_takes_held_out_files_says_so(tmp_path, tokenizer, names):
    folder = write_files(tmp_path / "in", dict.fromkeys(names, "a"))
    for number, inputs in enumerate([folder / "**/*.raw", [folder / name for name in names]]):
        with pytest.warns(UserWarning, match=f"several splits.*{names[1]}"):
            sf.prepare.text(inputs, tokenizer=tokenizer, out=tmp_path / str(number))
    sf.prepare.text(folder / names[0], tokenizer=tokenizer, out=tmp_path / "train")


def test_a_folder_that_datasets_saved_is_read_in_its_order(tmp_path, tokenizer):
    datasets = pytest.importorskip("datasets")
    texts = [str(number) for number in range(30)]
    train = datasets.Dataset.from_dict({"text": texts})
    both = datasets.DatasetDict(train=train, test=train.select([0]))
    both.save_to_disk(tmp_path / "in", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "in").map(lambda row: {"n": 1})  # leaves a cache file
    with pytest.warns(UserWarning, match="Reading the training split"):
        sf.prepare.text(tmp_path / "in", tokenizer=tokenizer, out=tmp_path / "out")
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


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("length", "7", "'length' is a document's number of tokens"), ("n", "1,5", "kept as text")],
)
def test_a_kept_column_that_a_filter_cannot_use_is_pointed_out(prepare, name, value, message):
    with pytest.warns(UserWarning, match=message):
        prepare({"a.csv": f"text;{name}\na;1\nb;{value}\n"}, keep=name)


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
        ({"a.txt": "a"}, {"ray": True}, "ray must be"),
        ({"a.txt": "a"}, {"keep": "score"}, "plain text, and has no column 'score'"),
        ({"a.jsonl": '{"text": "a", "n": 1}'}, {"keep": "n", "format": "npy"}, "megatron format"),
        ({"a.jsonl": '{"text": "a", "n": 1}\n{"text": "a", "n": "b"}'}, {"keep": "n"}, "one type"),
        ({"a.jsonl": '{"text": "a"}'}, {"mask": "labels"}, "for a column of ids"),
        ({"a.jsonl": '{"input_ids": [1, 2], "labels": [2, -100]}'}, {}, "shifted already"),
        ({"a.jsonl": '{"input_ids": [1, 2], "loss_mask": [1, 0]}'}, {}, "name it with --mask"),
        ({"a.jsonl": '{"input_ids": [1], "seq_start_id": [0]}'}, {}, "Megatron-Bridge"),
        ({"a.jsonl": '{"input_ids": [1], "labels": [1]}'}, {"format": "npy"}, "megatron format"),
        ({"a.jsonl": '{"input_ids": [1], "labels": [1, 1]}'}, {}, "2 entries for 1 ids"),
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
