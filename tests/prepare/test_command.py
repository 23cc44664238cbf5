import contextlib
import inspect
import json
import os
import pty
import re
import subprocess
import sys

import pytest

import shardfeed as sf
from support import commands
from support.prepare import (
    audio_bytes,
    command,
    documents,
    ids_of,
    json_lines,
    run,
    sentences,
    tone,
    utterances,
    write_files,
    write_texts,
)


def test_text_options_reach_the_shards(tmp_path, tokenizer, tokenizer_file):
    write_files(tmp_path, {"a.jsonl": json_lines([{"q": "a", "a": "b"}, {"q": "c"}])})
    arguments = ["text", tmp_path / "a.jsonl", "--tokenizer", tokenizer_file, "--column", "a"]
    arguments += [
        "--eos",
        7,
        "--bos",
        "<|endoftext|>",
        "--format",
        "npy",
        "--out",
        tmp_path / "out",
    ]
    stopped = run(*arguments)
    assert (stopped.returncode, stopped.stdout) == (1, "")
    assert stopped.stderr.startswith(f"error: {tmp_path}/a.jsonl, line 2: 'a' is missing")
    done = run(*arguments, "--skip-bad", check=True)
    assert "bad records skipped  1" in done.stdout
    assert "skipped.log" in done.stderr
    assert documents(sf.tokens(tmp_path / "out")) == [[0, *ids_of(tokenizer, ["b"], 7)[0]]]


def test_speech_options_reach_the_shards(tmp_path):
    write_files(tmp_path, {"m.csv": "clip,text\na.wav,x", "moved/a.wav": audio_bytes(tone())})
    options = ["--column", "audio=clip", "--root", "moved", "--language", "tw", "--bands", 128]
    done = run(
        "speech", "m.csv", "--features", "nemo", *options, "--out", "o", "--json", cwd=tmp_path
    )
    assert json.loads(done.stdout)["counts"]["samples"] == 4800
    [row] = utterances(tmp_path / "o")
    assert (row["language"], row["mel"].shape) == ("tw", (128, 30))


def test_a_terminal_gets_a_progress_bar(tmp_path, tokenizer_file):
    inputs = write_texts(tmp_path / "a.jsonl", sentences(99))
    arguments = command("text", inputs, "--tokenizer", tokenizer_file, "--out", tmp_path / "out")
    ours, theirs = pty.openpty()
    shown, terminal = b"", {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with (
        subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=terminal),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while more := screen.read(4096):
                shown += more
    assert all(word in shown for word in (b"Preparing text", b"100%", b"0:00:00", b"Prepared"))


def test_a_script_needs_no_main_guard_and_imports_prepare_on_first_use(tmp_path, tokenizer_file):
    script = f"""
import sys, shardfeed as sf
assert not {{"pyarrow", "shardfeed.prepare"}} & set(sys.modules)
print(sf.prepare.text("a.txt", tokenizer={str(tokenizer_file)!r}, out="out").counts["documents"])
"""
    write_files(tmp_path, {"script.py": script, "a.txt": "a"})
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path) == b"1\n"


def test_inputs_may_be_in_a_bucket(s3, tmp_path, tokenizer):
    url = s3.put(
        {
            "text/a/1.jsonl": json_lines([{"text": "a"}]),
            "speech/metadata.csv": b"a|one|one\n",
            "speech/wavs/a.wav": audio_bytes(tone()),
        }
    )
    options = {"storage_options": s3.options()}
    sf.prepare.text(f"{url}/text", tokenizer=tokenizer, out=tmp_path / "text", **options)
    sf.prepare.speech(f"{url}/speech", features="nemo", out=tmp_path / "mel", **options)
    assert documents(sf.tokens(tmp_path / "text")) == ids_of(tokenizer, ["a"])
    assert [row["mel"].shape for row in utterances(tmp_path / "mel")] == [(80, 30)]


@pytest.mark.parametrize("name", ["text", "chat", "speech"])
def test_every_argument_is_an_option_with_its_help(name):
    shown = " ".join(commands.run("prepare", name, "--help").out.split())
    for argument in [*inspect.signature(getattr(sf.prepare, name)).parameters][1:]:
        flag = "--" + argument.replace("_", "-")
        assert re.search(rf"{flag} (/ )?\S+ [^-]", shown), argument
