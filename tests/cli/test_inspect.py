import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from tokenizers import decoders

import shardfeed as sf
from shardfeed import _native
from support.commands import error_of, run, run_json, write_tokenizer
from support.prepare import byte_level_tokenizer, json_lines
from support.speech import clips, write_corpus, write_folder, write_tar
from support.tokens import EOS, joined, random_documents, write_bin, write_megatron

COMMANDS = ["inspect", "verify", "explain", "index", "report", "bench"]


@pytest.mark.parametrize(
    ("path", "options", "form", "tokens", "documents"),
    [
        ("nanogpt_openwebtext", ["--eos", 50256], "headerless", 1_203_184, 1000),
        ("nanogpt_openwebtext/val.bin", [], "headerless", 1_203_184, None),
        ("megatron_openwebtext", [], "megatron", 1_361_845, 1000),
        ("megatron_c4/*.bin", [], "megatron", 36_685, 101),
        ("datatrove", [], "datatrove", 37_281, 100),
        ("dolma", [], "dolma", 6144, None),
    ],
)
def test_real_files(real_data, path, options, form, tokens, documents):
    facts = run_json("inspect", real_data / "tokens" / path, *options)
    assert (facts["format"], facts["dtype"], facts["shards"]) == (form, "uint16", 1)
    assert (facts["num_tokens"], facts["num_documents"]) == (tokens, documents)
    assert f"{tokens:,}" in run("inspect", real_data / "tokens" / path, *options).out
    assert run_json("verify", real_data / "tokens" / path)["tokens"] == tokens


def test_lengths_and_losses_are_those_of_the_documents(tmp_path):
    documents = random_documents(301, 200)
    lengths = np.array([len(document) for document in documents])
    prefix = write_megatron(tmp_path / "a", [*documents, []])
    [facts] = run_json("inspect", prefix, "--view", "rows", "--seq-len", 64)["sources"]
    found = facts["lengths"]
    assert (facts["num_documents"], facts["empty_documents"]) == (302, 1)
    assert (found["min"], found["median"], found["max"]) == tuple(
        np.percentile(lengths, [0, 50, 100])
    )
    assert found["mean"] == pytest.approx(lengths.mean())
    assert sum(one["count"] for one in found["histogram"]) == 301
    for one in found["histogram"]:
        assert one["count"] == np.sum((lengths >= one["from"]) & (lengths < one["below"]))
    assert facts["dropped_tokens"] == np.maximum(lengths - 64, 0).sum()
    assert facts["padding"] == pytest.approx(1 - np.minimum(lengths, 64).mean() / 64)


def test_a_folder_of_splits_shows_each_and_quick_builds_no_index(tmp_path, cache):
    write_bin(tmp_path / "train.bin", range(900))
    write_bin(tmp_path / "val.bin", range(100))
    facts = run_json("inspect", tmp_path, "--eos", 5, "--seq-len", 9, "--quick")
    assert [(s["name"], s["num_tokens"]) for s in facts["sources"]] == [
        ("train", 900),
        ("val", 100),
    ]
    assert facts["mix"] is None
    assert not any(cache.iterdir())
    assert run_json("inspect", tmp_path, "--split", "val")["num_tokens"] == 100


@pytest.mark.parametrize("count", [2, 6])
def test_a_mix_over_a_run(tmp_path, count):
    for number in range(count):
        write_bin(tmp_path / f"{number}.bin", range(401))
    rest = ", 0" * (count - 2)
    (tmp_path / "a.yml").write_text(
        f"sources: {' '.join(f'{number}.bin' for number in range(count))}\nseq_len: 4\n"
        f"batch_size: 5\nweights: [3, 1{rest}]\nschedule: {{400: [1, 1{rest}]}}"
    )
    arguments = "inspect", tmp_path / "a.yml", "--steps", 100, "--world-size", 2
    facts = run_json(*arguments)
    assert facts["mix"]["sources"][:2] == [
        {"name": "0", "share": 0.6, "drawn": 600, "passes": 6},
        {"name": "1", "share": 0.4, "drawn": 400, "passes": 4},
    ]
    assert facts["run"]["epoch_steps"] == 10 * count
    assert "0 60.0% 600 6.00 75.0% 50.0%" in " ".join(run(*arguments).out.split())


@pytest.mark.parametrize("by", [[], ["--set", "by=language"]])
def test_speech(tmp_path, by):
    some = clips([100, 200, 300, 400, 4000, 50], languages=("en", "de"))
    some[4].language, some[5].transcript = "sw", " "
    write_corpus(tmp_path, some, per_shard=2)
    facts = run_json("inspect", tmp_path, *by)
    assert (facts["utterances"], facts["dtype"], facts["shards"]) == (4, "float16", 3)
    assert facts["hours"] == pytest.approx(10 / 3600)
    assert facts["languages"]["de"] == {"utterances": 2, "hours": pytest.approx(6 / 3600)}
    assert facts["skipped"] == {"blank_transcript": 1, "too_long": 1}
    assert "1 blank transcript, 1 too long" in run("inspect", tmp_path, *by).out


@pytest.mark.parametrize(
    "path", ["tars", "tars/a.tar", "tars/*", "loose", "loose/x", "t*s/{a,b}.tar"]
)
def test_speech_is_told_from_tokens(tmp_path, path):
    for name in "ab":
        write_tar(tmp_path / f"tars/{name}.tar", clips([9]))
    write_folder(tmp_path / "loose/x", clips([9]))
    assert run_json("inspect", tmp_path / path)["kind"] == "utterances"


def test_control_codes_in_names_and_texts_reach_no_terminal(tmp_path):
    some = clips([9, 9], languages=("\x1b[2J[red]", "b\x07"))
    some[0].transcript = "\x1b]0;title\x07\r\u202e"
    manifest = write_corpus(tmp_path / "a\x1b[31m", some)
    for command in (["inspect"], ["explain", "--step", 0, "--batch-size", 2], ["index"]):
        shown = run(*command, manifest).out
        assert "\\x1b[" in shown
        assert not set(shown) & set("\x1b\x07\r\u202e")


def test_a_terminal_without_unicode(tmp_path):
    write_corpus(tmp_path, clips([9, 400], languages=("中文", "en")))
    command = [sys.executable, "-m", "shardfeed", "inspect", tmp_path]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert b"\\u4e2d" in shown


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_errors(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = run(command, "--help").out
    assert all(text in shown for text in ["--json", "--split", f"  shardfeed {command} "])
    own = ["--step", 0, "--seq-len", 4, "--batch-size", 1] * (command == "explain")
    assert "There is no file" in error_of(command, "none.yaml", *own)
    assert "none does not exist" in "".join(run(command, "none", *own, code=1)[1:])
    assert "Did you mean 'shuffle'" in error_of(command, ".", "--set", "shufle=no", *own)
    assert "seed: expected a whole number" in error_of(command, ".", "--seed", "x", *own)


def test_advice_names_the_option(tmp_path):
    path = write_bin(tmp_path / "a.bin", range(10, 999), "uint32")
    assert error_of("inspect", path).endswith("On the command line: --dtype\n")
    assert run_json("inspect", path, "--dtype", "uint32")["num_tokens"] == 989


def test_bench_on_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")  # a launcher's, and none of the command's business
    path = write_bin(tmp_path / "a.bin", joined(random_documents(2000)))
    result = run_json("bench", path, "--seconds", 0.05, "--eos", EOS, "--fields", "packed")
    assert result["tokens_per_second"] == pytest.approx(result["batches_per_second"] * 32 * 2048)
    assert result["batches_per_second"] == pytest.approx(result["batches"] / result["seconds"])
    assert result["fields"] == [
        *sf.Loader(sf.tokens(path, eos=EOS).windows(4), 1, fields="packed", rank=0).batch(0)
    ]
    assert 0 < result["open_seconds"] < result["first_batch_seconds"]
    assert result["peak_memory_bytes"] > result["added_memory_bytes"] >= 0


def test_bench_on_speech_and_on_little_data(tmp_path):
    shown = run("bench", write_corpus(tmp_path, clips([50, 70, 90])), "--seconds", 0.05).out
    assert all(text in shown for text in ["frames/s", _native.available_isas()[0], "warm cache"])
    assert run_json("bench", write_bin(tmp_path / "a.bin", range(99)), "--seconds", 0.01)["batches"]


def test_a_recipe_by_group_in_tokens_and_steps(tmp_path):
    for name, samples in {"a": 1000, "b": 500, "c": 10}.items():
        write_bin(tmp_path / f"{name}.bin", np.arange(samples * 10 + 1) % 999)
    config = tmp_path / "a.yaml"
    config.write_text(
        "sources: {a: a.bin, g: {sources: {b: b.bin, c: c.bin}, weights: [1, 1]}}\nseq_len: 10\n"
        "weights: [3, 1]\nsize: 10K tokens\nschedule: {6K tokens: [1, 1]}\nworld_size: 2"
    )
    options = config, "--batch-size", "0: 5, 2K tokens: 10"
    facts = run_json("inspect", *options)
    recipe = {one["name"]: (one["tokens"], round(one["steps"])) for one in facts["mix"]["recipe"]}
    assert recipe == {"a": (6500, 39), "g": (3500, 21), "g/b": (1750, 10), "g/c": (1750, 10)}
    assert (facts["run"]["tokens"], facts["run"]["epoch_steps"]) == (10_000, 60)
    for command in (["inspect"], ["report", "-o", tmp_path / "a.html"]):
        ran = run(*command, *options)
        shown = ran.out if len(command) == 1 else command[-1].read_text()
        assert "batch size is 5 from step 0, 10 from step 20" in shown
        assert "Other weights hold from step 40 (6.00 k tokens)" in shown
        assert "repeats g/c 17.5 times" in ran.err
    assert "repeats g/c" in shown
    assert "repeats" not in run("inspect", *options, "--set", "max_passes=4").err


def test_a_recipe_of_speech_is_in_hours(tmp_path):
    write_corpus(tmp_path, clips([100, 300] * 20, languages=("en", "de")))
    options = "--set", "by=language", "--set", "unit=hours", "--set", "weights=1,1"
    hours = [one["hours"] for one in run_json("inspect", tmp_path, *options)["mix"]["recipe"]]
    assert hours == pytest.approx([30 / 3600] * 2)


def test_a_table_shows_its_columns_and_what_is_left_out(tmp_path):
    ids = [[7] * n for n in (3, 4, 20, 5)]
    table = {
        "tokens": ids,
        "completion_mask": [[1] * len(row) for row in ids],
        "score": [1, 3, 3, 3],
    }
    parquet.write_table(pa.table(table), tmp_path / "a.parquet")
    options = tmp_path, "--where", "score > 2", "--view", "pack", "--seq-len", 10
    [facts] = run_json("inspect", *options)["sources"]
    assert (facts["format"], facts["column"], facts["mask"]) == (
        "parquet",
        "tokens",
        "completion_mask",
    )
    assert (facts["left_out"], facts["num_tokens"]) == ({"documents": 1, "tokens": 3}, 29)
    assert (facts["dropped_tokens"], facts["dropped_documents"]) == (20, 1)
    assert facts["padding"] == pytest.approx(0.1)
    assert "completion_mask" in run("inspect", *options).out


def test_what_a_path_holds_is_evident_or_refused(tmp_path):
    def kind(*args):
        return run_json("inspect", *args)["kind"]

    manifest = write_corpus(tmp_path / "mel", clips([9, 9]))
    table = parquet.read_table(manifest).append_column("tokens", pa.array([[1], [2]]))
    parquet.write_table(table, manifest)
    assert kind(manifest) == kind(tmp_path / "mel") == "utterances"

    for split in ("train", "test"):
        (tmp_path / "ids" / split).mkdir(parents=True)
        ids = pa.table({"input_ids": [[1, 2, 3]]})
        with pa.ipc.new_stream(tmp_path / "ids" / split / "data.arrow", ids.schema) as stream:
            stream.write_table(ids)
    sources = run_json("inspect", tmp_path / "ids")["sources"]
    assert [(one["name"], one["format"]) for one in sources] == [
        ("train", "arrow"),
        ("test", "arrow"),
    ]
    assert kind(tmp_path / "ids/train/*.arrow") == "tokens"
    assert "ids/train" in error_of("inspect", manifest, tmp_path / "ids/train")

    np.save(tmp_path / "mel/counts.npy", np.arange(9))
    assert "--kind utterances" in error_of("inspect", tmp_path / "mel")
    assert kind(tmp_path / "mel", "--kind", "utterances") == "utterances"
    assert kind(tmp_path / "mel", "--frame-budget", 99) == "utterances"

    parquet.write_table(
        pa.table({"input_ids": [[1]], "audio": ["a.wav"]}), tmp_path / "both.parquet"
    )
    assert "--kind tokens" in error_of("inspect", tmp_path / "both.parquet")
    assert kind(tmp_path / "both.parquet", "--kind", "tokens") == "tokens"

    parquet.write_table(pa.table({"text": ["words"], "id": ["a"]}), tmp_path / "text.parquet")
    assert "shardfeed prepare text" in error_of("inspect", tmp_path / "text.parquet")

    (tmp_path / "run.json").write_text('{"tokens": "ids/train"}')
    assert kind(tmp_path / "run.json", "--kind", "config") == "tokens"


def test_a_foreign_mask_shows_its_share_and_an_example(tmp_path):
    rows = [{"input_ids": [1, 2, 3, 4], "labels": [-100, -100, -100, 4]}] * 3
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    [facts] = run_json("inspect", tmp_path)["sources"]
    assert (facts["scored_share"], facts["example"]) == (0.25, "1 2 3[[ 4]]")
    words = write_tokenizer(tmp_path / "words.json", ["?", "a", "b", "c", "d"])
    shown = run("inspect", tmp_path / "a.parquet", "--tokenizer", words).out
    assert all(text in shown for text in ["25.0%", "a b c[[d]]"])


def test_prepared_chats_show_how_they_were_made_and_are_explained_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = byte_level_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save("tokenizer.json")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    (tmp_path / "plain.jinja").write_text(template)
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    rows = [{"messages": turns, "label": n > 0} for n in range(9)]
    (tmp_path / "a.jsonl").write_bytes(json_lines(rows))
    options = "--tokenizer", "tokenizer.json", "--template", "plain.jinja", "--workers", 1
    counts = run_json("prepare", "chat", "a.jsonl", *options, "--out", "sft")["counts"]

    monkeypatch.chdir("sft")
    [facts] = run_json("inspect", ".")["sources"]
    assert facts["scored_share"] == counts["scored"] / counts["tokens"]
    assert facts["left_out_by_prepare"] == {"rows_labelled_false": 1}
    shown = run("inspect", ".").out
    assert all(text in shown for text in ["plain.jinja", "assistant", "1 rows labelled false"])
    assert "Because.<|endoftext|>]]" in shown

    pieces = run_json("explain", ".", "--step", 0, "--seq-len", 64, "--batch-size", 1)["pieces"]
    assert {one["text"] for one in pieces} == {
        "user: Why?<|endoftext|>assistant: Because.<|endoftext|>"
    }
    write_tokenizer(tmp_path / "tokenizer.json", ["?", "other"])
    ran = run("explain", ".", "--step", 0, "--seq-len", 64, "--batch-size", 1)
    assert "--tokenizer" in ran.err
    assert "unknown id" not in ran.out


def test_a_config_is_refused_as_by_a_loader_and_an_option_settles_it(tmp_path):
    write_megatron(tmp_path / "a", [[5] * 30] * 4)
    (tmp_path / "a.yaml").write_text("tokens: a\nview: rows\nseq_len: 10")
    assert error_of("inspect", tmp_path / "a.yaml").endswith("--too-long\n")
    for arguments in (
        ["a.yaml", "--too-long", "truncate"],
        ["a", "--view", "rows", "--seq-len", 10],
    ):
        [facts] = run_json("inspect", tmp_path / arguments[0], *arguments[1:])["sources"]
        assert facts["dropped_tokens"] == 80


def test_a_shard_that_the_parts_of_by_share_counts_once(tmp_path):
    rows = [{"input_ids": [1, 2, 3], "lang": "abc"[n % 3], "n": n} for n in range(30)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    whole = run_json("inspect", tmp_path, "--where", "n < 24")
    parts = run_json("inspect", tmp_path, "--where", "n < 24", "--by", "lang")
    assert (parts["shards"], parts["bytes"], parts["num_tokens"]) == (1, whole["bytes"], 72)
    assert [one["left_out"]["documents"] for one in parts["sources"]] == [6] * 3


def test_a_ramp_of_updates_is_counted_in_updates(tmp_path):
    write_bin(tmp_path / "a.bin", np.arange(45 * 8 + 1))
    options = "--dtype", "uint16", "--seq-len", 8, "--batch-size", 2, "--steps", 5
    shown = run("inspect", tmp_path, *options, "--global-batch-size", "0: 4, 9: 8").out
    assert "45 samples: 7 steps." in shown
    assert "5 steps take 28 samples" in shown
    assert "4 from step 0, 8 from step 3" in shown
