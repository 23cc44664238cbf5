import os
import subprocess
import sys

import numpy as np
import pytest

import shardfeed as sf
from shardfeed import _native
from support.commands import error_of, run, run_json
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
    assert "eos: expected a whole number" in error_of(command, ".", "--eos", "x", *own)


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
        *sf.Loader(sf.tokens(path, eos=1).windows(4), 1, fields="packed", rank=0).batch(0)
    ]
    assert 0 < result["open_seconds"] < result["first_batch_seconds"]
    assert result["peak_memory_bytes"] > result["added_memory_bytes"] >= 0


def test_bench_on_speech_and_on_little_data(tmp_path):
    shown = run("bench", write_corpus(tmp_path, clips([50, 70, 90])), "--seconds", 0.05).out
    assert all(text in shown for text in ["frames/s", _native.available_isas()[0], "warm cache"])
    assert run_json("bench", write_bin(tmp_path / "a.bin", range(99)), "--seconds", 0.01)["batches"]
