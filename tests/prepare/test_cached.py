"""Data in memory, and `prepare` into the cache."""

import json
import os
import shutil
import subprocess
import sys
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import shardfeed as sf
from shardfeed.prepare import _pipeline, _records
from shardfeed.storage import entries
from support.chats import CHATML, turn
from support.prepare import contents, documents, ids_of, json_lines, sentences, write_texts

datasets = pytest.importorskip("datasets", "4")
pytestmark = pytest.mark.usefixtures("in_process")

TEXTS = sentences(40)
ROWS = [{"text": text, "number": n, "input_ids": [n + 1] * 3} for n, text in enumerate(TEXTS)]


def saved(dataset, folder):
    dataset.save_to_disk(folder, num_shards=3)
    return datasets.load_from_disk(folder)


def without_work(monkeypatch):
    monkeypatch.setattr(_pipeline, "start_workers", None)


CHANGES = {
    "whole": lambda rows: rows,
    "shuffled": lambda rows: rows.shuffle(seed=1),
    "selected": lambda rows: rows.select(range(5, 30)),
    "filtered": lambda rows: rows.filter(lambda row: row["number"] % 3).with_format("numpy"),
    "joined": lambda rows: datasets.concatenate_datasets([rows.select(range(9, 40)), rows]),
    "replaced": lambda rows: rows.remove_columns("input_ids").add_column("input_ids", [[7]] * 40),
}


@pytest.mark.parametrize("mapped", [False, True])
def test_a_dataset_gives_the_rows_that_it_shows(tmp_path, tokenizer, monkeypatch, mapped):
    monkeypatch.setattr(_records, "SLICE_BYTES", 300)
    whole = datasets.Dataset.from_list(ROWS)
    whole = saved(whole, tmp_path / "saved") if mapped else whole
    for change in CHANGES.values():
        rows = change(whole)
        shown = rows.with_format(None)[:]
        assert documents(sf.text(rows, tokenizer=tokenizer)) == ids_of(tokenizer, shown["text"])
        assert documents(sf.tokens(rows)) == shown["input_ids"]


@pytest.mark.parametrize(
    "form", [list, pa.Table.from_pylist, lambda rows: pa.Table.from_pylist(rows).to_pydict()]
)
@pytest.mark.parametrize("workers", [1, 999])  # so that a worker reads a slice, and the driver does
def test_other_forms_give_what_a_file_gives(tmp_path, tokenizer, monkeypatch, form, workers):
    monkeypatch.setattr(_records, "SLICE_BYTES", 300)
    (tmp_path / "a.jsonl").write_bytes(json_lines(ROWS))
    options = {"tokenizer": tokenizer, "keep": "number", "workers": workers}
    sf.prepare.text(tmp_path / "a.jsonl", out=tmp_path / "out", **options)
    loader = sf.Loader(sf.tokens(tmp_path / "out").where("number > 3").pack(200), 2)
    batches = loader.stream()
    next(batches)
    resumed = sf.Loader(sf.text(form(ROWS), **options).where("number > 3").pack(200), 2)
    resumed.load_state_dict(loader.state_dict())
    assert np.array_equal(next(resumed.stream())["input_ids"], next(batches)["input_ids"])
    assert documents(sf.tokens(form(ROWS))) == [row["input_ids"] for row in ROWS]


def test_arrays_of_two_dimensions_are_columns():
    ids, top = np.arange(1, 7).reshape(2, 3), np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    rows = [{"input_ids": one, "top": other} for one, other in zip(ids, top, strict=True)]
    for data in (rows, UserDict(input_ids=ids, top=top)):  # as a tokenizer's output is
        view = sf.tokens(data).rows(3)
        batch = sf.Loader(view, 2, fields=["input_ids", "top"], shuffle=False).batch(0)
        assert (batch["top"].dtype, batch["top"].tolist()) == (np.float32, top.tolist())
        assert batch["input_ids"].tolist() == ids.tolist()


def test_a_dataset_s_own_files_are_not_copied(tmp_path, cache):
    rows = saved(datasets.Dataset.from_list(ROWS), tmp_path / "saved")
    state = sf.Loader(sf.tokens(rows).rows(4), 2).state_dict()
    assert [path.is_symlink() for path in cache.glob("memory/*/*")] == [True] * 3
    sf.Loader(sf.tokens(tmp_path / "saved").rows(4), 2).load_state_dict(state)


@pytest.mark.parametrize("opener", ["text", "tokens"])
def test_splits_in_memory(tokenizer, opener):
    def count(data, **options):
        options |= {"tokenizer": tokenizer} if opener == "text" else {}
        return getattr(sf, opener)(data, **options).num_documents

    rows = datasets.Dataset.from_list(ROWS)
    parts = datasets.DatasetDict(train=rows, validation=rows.select([1, 2]))
    assert [count(parts, split=split) for split in (None, "val", "all")] == [40, 2, 42]
    odd = datasets.DatasetDict(train_sft=rows, train_gen=rows.select([3]))
    assert count(odd, split="train_gen") == 1
    marked = [row | {"split": "test" if row["number"] < 5 else "train"} for row in ROWS]
    assert count(marked, split="test") == 5
    for data, split in [(odd, None), (parts, "test"), (rows, "val"), (marked, None)]:
        with pytest.raises(sf.ConfigError, match="split="):
            count(data, split=split)


def test_chats_in_memory_keep_their_values_as_written(tmp_path, tokenizer):
    def row(arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        return {"messages": [turn("user", "the river"), turn("assistant", "a", tool_calls=[call])]}

    rows = [row({"a": 3, "b": 2.0}), row({"b": "text", "a": 2.5})]
    before, options = json.dumps(rows), {"tokenizer": tokenizer, "template": CHATML}
    (tmp_path / "a.jsonl").write_bytes(json_lines(rows))
    sf.prepare.chat(tmp_path / "a.jsonl", out=tmp_path / "out", **options)
    assert documents(sf.chats(rows, **options)) == documents(sf.tokens(tmp_path / "out"))
    assert json.dumps(rows) == before


def test_what_cannot_be_read_rightly_is_refused(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = datasets.Dataset.from_list(ROWS)
    sf.prepare.text(rows, tokenizer=tokenizer, out="out")
    for data, options, advice in [
        (rows.with_transform(lambda batch: batch), {}, r"\.map\(\)"),
        (rows.to_iterable_dataset(), {}, "streaming"),
        (rows.filter(lambda row: False), {}, "no rows"),
        (["the river", "a stone"], {}, "as a column"),
        ([ROWS[0], "text"], {}, "Row 2"),
        ("teknium/OpenHermes-2.5", {}, "hf://datasets/teknium/OpenHermes-2.5"),
        ("out", {}, "sf.tokens"),
        (rows, {"out": "other"}, "sf.prepare.text"),
        (rows, {"ray": "auto"}, "sf.prepare"),
    ]:
        with pytest.raises(sf.ShardfeedError, match=advice):
            sf.text(data, tokenizer=tokenizer, **options)


def test_a_stopped_run_goes_on_and_names_the_row(tmp_path, cache, tokenizer, monkeypatch):
    monkeypatch.setattr(_records, "SLICE_BYTES", 300)
    rows = pa.table({"text": [*TEXTS, None, "a"]})
    options = {"tokenizer": tokenizer, "shard_tokens": 200}
    with pytest.raises(sf.DataError, match="row 41"):
        sf.text(rows, **options)
    [first] = cache.glob("prepared/*/shard_00000.bin")
    written = first.stat().st_mtime_ns
    with pytest.warns(UserWarning, match="Skipped 1"):
        sf.text(rows, skip_bad=True, **options)
    with pytest.warns(UserWarning, match="Skipped 1"):
        sf.prepare.text(rows, skip_bad=True, out=tmp_path / "out", **options)
    assert first.stat().st_mtime_ns == written
    assert contents(first.parent) == contents(tmp_path / "out")


def test_only_the_same_input_and_settings_are_reused(tmp_path, cache, tokenizer, monkeypatch):
    path = write_texts(tmp_path / "in/a.jsonl", ["the"])
    sf.text(path, tokenizer=tokenizer)
    times = path.stat()
    os.utime(write_texts(path, ["two"]), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert documents(sf.text(path, tokenizer=tokenizer, eos=5)) == ids_of(tokenizer, ["two"], 5)
    assert documents(sf.text(path, tokenizer=tokenizer)) == ids_of(tokenizer, ["two"])
    for shard in cache.glob("prepared/*/*.bin"):
        shard.unlink()
    sf.text(path, tokenizer=tokenizer)
    sf.text(datasets.Dataset.from_list(ROWS).shuffle(seed=1), tokenizer=tokenizer)
    without_work(monkeypatch)
    assert documents(sf.text(path.parent, tokenizer=tokenizer)) == ids_of(tokenizer, ["two"])
    sf.text(datasets.Dataset.from_list(ROWS).shuffle(seed=1), tokenizer=tokenizer)


def test_a_full_disk_is_an_error_before_the_work(tokenizer, monkeypatch):
    sf.text(ROWS[:9], tokenizer=tokenizer)
    without_work(monkeypatch)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=99))
    assert sf.text(ROWS[:9], tokenizer=tokenizer).num_documents == 9
    for call in (lambda: sf.text(ROWS, tokenizer=tokenizer), lambda: sf.tokens(ROWS)):
        with pytest.raises(sf.ConfigError, match=r"free.*SHARDFEED_CACHE"):
            call()


def test_idle_shards_are_deleted_unless_a_job_holds_them(cache, tokenizer):
    sf.text(ROWS[:1], tokenizer=tokenizer)
    [idle] = cache.glob("prepared/*.used")
    entries._in_use.pop(idle.with_suffix("")).close()  # as when its job ends
    held = sf.text(ROWS[:2], tokenizer=tokenizer)
    for mark in cache.glob("prepared/*.used"):
        os.utime(mark, (1, 1))
    sf.text(ROWS[:3], tokenizer=tokenizer)
    assert not idle.with_suffix("").exists()
    assert documents(held) == ids_of(tokenizer, TEXTS[:2])


def test_ranks_that_start_together_prepare_once(cache, tokenizer_file):
    script = f"""
import sys, shardfeed as sf
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print("worker"))
rows = [{{"text": f"the river {{n}}"}} for n in range(999)]
print(sf.text(rows, tokenizer={str(tokenizer_file)!r}, workers=1).num_documents)
"""
    command = [sys.executable, "-c", script]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(rank.communicate()[0] for rank in ranks) == ["999\n", "999\n", "worker\n999\n"]


def test_a_config_names_raw_data(tmp_path, tokenizer_file):
    write_texts(tmp_path / "web/train.jsonl", TEXTS)
    write_texts(tmp_path / "web/val.jsonl", TEXTS[:3])
    rows = [{"prompt": text, "completion": "stone"} for text in TEXTS]
    (tmp_path / "chats.jsonl").write_bytes(json_lines(rows))
    (tmp_path / "chat.jinja").write_text(CHATML)
    (tmp_path / "data.yaml").write_text(f"""
sources:
  web: {{text: web/, eos: <|endoftext|>, bos: false}}
  talk: {{chats: chats.jsonl, template: chat.jinja, splits: "90,10", skip_bad: true}}
tokenizer: {tokenizer_file}
view: pack
seq_len: 256
batch_size: 2
""")
    web = sf.text(tmp_path / "web", tokenizer=tokenizer_file)
    talk = sf.chats(tmp_path / "chats.jsonl", tokenizer=tokenizer_file, template=CHATML)
    mix = sf.mix({"web": web.pack(256), "talk": talk.split(train=90, val=10)["train"].pack(256)})
    loaded, written = sf.load(tmp_path / "data.yaml"), sf.Loader(mix, 2)
    for one, other in zip(loaded, written, strict=True):
        assert np.array_equal(one["targets"], other["targets"])
    assert len(sf.load(tmp_path / "data.yaml", split="val")) < len(loaded)
