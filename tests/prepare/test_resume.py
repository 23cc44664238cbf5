"""The output is the same whatever happens to the run, and no one else's files come to harm."""

import errno
import fcntl
import itertools
import os
import resource
import signal
import subprocess
import time

import psutil
import pytest

import shardfeed as sf
from shardfeed._processes import WorkerLost
from shardfeed._workers import start_workers
from support.prepare import (
    command,
    contents,
    documents,
    ids_of,
    loose_corpus,
    run,
    sentences,
    write_files,
    write_texts,
)


@pytest.fixture(params=["text", "speech"])
def small(request, tmp_path, tokenizer, in_process):
    """Prepares a few shards, with a bad record among the good, into the folder named."""
    if request.param == "text":
        write_texts(tmp_path / "in/a.jsonl", [*sentences(9), None, "x"])
        write_texts(tmp_path / "in/b.jsonl", [*sentences(9, seed=1), None])
        options = {"tokenizer": tokenizer, "shard_tokens": 200}
    else:
        write_files(loose_corpus(tmp_path / "in", 6), {"clip2.wav": "?", "last.wav": "?"})
        options = {"features": "nemo", "shard_utterances": 2}

    def prepare(out, **changes):
        function = getattr(sf.prepare, request.param)
        return function(tmp_path / "in", out=tmp_path / out, skip_bad=True, **options | changes)

    prepare.open = sf.tokens if request.param == "text" else sf.utterances
    prepare.other = {"eos": 5} if request.param == "text" else {"bands": 128}
    return prepare


pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


def test_a_failure_at_any_step_leaves_a_folder_that_a_rerun_finishes(small, tmp_path, monkeypatch):
    whole = small("whole")
    assert whole.counts["shards"] > 2
    expected, reused = contents(whole.folder), set()
    for failing in itertools.count():
        calls = itertools.count()

        def flaky(real, calls=calls, failing=failing):
            def call(*arguments):
                if next(calls) == failing:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real(*arguments)

            return call

        out = tmp_path / str(failing)
        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "replace"):
                patch.setattr(os, name, flaky(getattr(os, name)))
            try:
                small(out)
                break
            except sf.ShardfeedError as error:
                assert "No space left" in str(error)  # noqa: PT017
        out.mkdir(exist_ok=True)  # the cache may have failed first
        visible = {name: data for name, data in contents(out).items() if name[0] != "."}
        if visible != expected:
            with pytest.raises(sf.DataError, match="unfinished" if visible else None):
                small.open(out)
        visible.pop("shardfeed.json", None)
        assert visible.items() <= expected.items()
        reused.add(small(out).reused)
        assert contents(out) == expected
    assert reused == set(range(whole.counts["shards"] + 1))


def test_a_finished_folder_is_left_alone(small):
    first = small("out")
    times = {path: path.stat().st_mtime_ns for path in first.folder.iterdir()}
    again = small("out")
    assert (again.counts, again.reused) == (first.counts, first.counts["shards"])
    with pytest.raises(sf.ConfigError, match="other inputs or settings"):
        small("out", **small.other)
    for path in (first.folder.parent / "in").iterdir():
        os.utime(path, (1, 1))
    with pytest.raises(sf.ConfigError, match="other inputs or settings"):
        small("out")
    assert {path: path.stat().st_mtime_ns for path in first.folder.iterdir()} == times


def test_a_finished_folder_that_lost_a_shard_is_not_called_done(small):
    next(small("out").folder.glob("shard_00001.*")).unlink()
    with pytest.raises(sf.DataError, match=r"shard_00001.* is missing"):
        small("out")


def test_other_data_is_never_overwritten(small, tmp_path):
    write_files(tmp_path / "out", {"shard_00000.bin": "mine"})
    with pytest.raises(sf.ConfigError, match=r"other data \(shard_00000.bin\)"):
        small("out")
    assert contents(tmp_path / "out") == {"shard_00000.bin": b"mine"}


def test_a_folder_inside_the_input_is_not_input(small):
    assert small("in/out").counts == small("in/out").counts == small("out").counts


def test_two_runs_cannot_write_one_folder(small, tmp_path):
    (tmp_path / "out/.unfinished").mkdir(parents=True)
    with open(tmp_path / "out/.unfinished/lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(sf.ConfigError, match="Another"):
            small("out")


def test_a_file_system_without_locks_can_be_written(small, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    small("out")
    assert b'"finished": true' in (tmp_path / "out/shardfeed.json").read_bytes()


@pytest.fixture
def stopped(tmp_path, tokenizer, in_process):
    """A run that a bad record in its second file has stopped."""

    def prepare(inputs="in", **changes):
        options = {"tokenizer": tokenizer, "out": tmp_path / "out", "shard_tokens": 200}
        return sf.prepare.text(tmp_path / inputs, **options | changes)

    write_texts(tmp_path / "in/a.jsonl", sentences(20))
    write_texts(tmp_path / "in/b.jsonl", [*sentences(20), None])
    with pytest.raises(sf.DataError, match="line 21"):
        prepare()
    return prepare


def test_mending_an_input_keeps_the_shards_before_it(stopped, tmp_path, tokenizer):
    write_texts(tmp_path / "in/b.jsonl", ["mended"])
    summary = stopped()
    assert summary.reused > 0
    assert documents(sf.tokens(summary.folder)) == ids_of(tokenizer, [*sentences(20), "mended"])
    assert contents(summary.folder) == contents(stopped(out=tmp_path / "fresh").folder)


def test_removing_a_bad_file_from_a_folder_keeps_the_shards_before_it(stopped, tmp_path):
    (tmp_path / "in/b.jsonl").unlink()
    summary = stopped()
    assert (summary.reused > 0, summary.counts["documents"]) == (True, 20)


def test_an_unfinished_run_is_not_mixed_with_another(stopped, tmp_path):
    before = contents(tmp_path / "out")
    with pytest.raises(sf.ConfigError, match="unfinished run with other"):
        stopped(eos=5, skip_bad=True)
    for name in ("a.jsonl", "b.jsonl"):
        write_texts(tmp_path / "other/in" / name, ["x"])
    with pytest.raises(sf.ConfigError, match="unfinished run with other"):
        stopped("other/in")
    assert contents(tmp_path / "out") == before


def test_a_file_put_in_the_way_of_a_rerun_is_kept(stopped, tmp_path):
    name = f"shard_{len(list(tmp_path.glob('out/*.bin'))):05d}.bin"
    write_files(tmp_path / "out", {name: "mine"})
    with pytest.raises(sf.ConfigError, match="not from this run"):
        stopped(skip_bad=True)
    assert (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize("kind", ["text", "speech"])
def test_real_processes_give_the_same_bytes_whatever_befalls_them(tmp_path, tokenizer_file, kind):
    if kind == "text":
        inputs = write_texts(tmp_path / "in.jsonl", sentences(9000, 100))
        arguments = [kind, inputs, "--tokenizer", tokenizer_file, "--shard-tokens", 30_000]
    else:
        inputs = loose_corpus(tmp_path / "in", 300, seconds=2)
        arguments = [kind, inputs, "--features", "whisper", "--shard-utterances", 8]
    for workers in (1, 2):
        run(*arguments, "--workers", workers, "--out", tmp_path / str(workers), check=True)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")

    out = tmp_path / "killed"
    arguments += ["--workers", 2, "--out", out]

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (55_000, 55_000))

    full = run(*arguments, preexec_fn=no_room)
    assert (full.returncode, "Traceback" in full.stderr) == (1, False)
    assert "File too large" in full.stderr
    assert "the same command" in full.stderr

    with subprocess.Popen(command(*arguments), stdout=subprocess.DEVNULL) as process:
        while not any(out.glob("shard_00002.*")):
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        children = psutil.Process(process.pid).children()
        process.kill()
    assert len(children) == 2
    with pytest.raises(sf.DataError, match="unfinished"):
        sf.tokens(out) if kind == "text" else sf.utterances(out / "manifest.parquet")
    assert "from an earlier run" in run(*arguments, check=True).stdout
    assert contents(out) == contents(tmp_path / "1")
    assert not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]


def test_a_worker_that_dies_is_replaced(tmp_path):
    folder = repr(str(tmp_path))
    once = f"import os\nif os.path.exists({folder}): os.rmdir({folder}); os._exit(9)"
    workers = start_workers(2, None)
    workers.set_work(exec)
    try:
        assert list(workers.map(["print('noise')", once, "pass"])) == [None] * 3
        assert not tmp_path.exists()
        with pytest.raises(WorkerLost, match="Killed"):
            list(workers.map(["import os; os.kill(os.getpid(), 9)"]))
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            list(workers.map(["1 / 0"]))
    finally:
        workers.close()
