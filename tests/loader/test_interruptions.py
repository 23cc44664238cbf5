"""Exit, fork, Ctrl-C and close in mid-epoch, each in a process of its own."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from support.loader import counting
from support.speech import clips, write_corpus

# The planning thread spends most of its time inside this tokenizer, and so holds its lock.
SETUP = """
    import os, signal, sys, threading, time
    import shardfeed as sf

    signal.signal(signal.SIGINT, signal.default_int_handler)
    lock = threading.Lock()
    running = threading.Event()
    running.set()

    def tokenizer(text, language):
        with lock:
            running.wait()
            time.sleep(0.0001)
            return list(text.encode())

    if sys.argv[1] == "tokens":
        loader = sf.Loader(sf.tokens(sys.argv[2]).windows(4), 3, fields=("lm", "sample_ids"))
    else:
        data = sf.utterances(sys.argv[2], tokenizer=tokenizer)
        loader = sf.Loader(data, frame_budget=100, fields=("speech", "sample_ids"))
    stream = loader.stream()
    next(stream)

    def check_next():
        expected = loader.batch(position=loader.position)["sample_ids"]
        assert next(stream)["sample_ids"].tolist() == expected.tolist()

    def until_planned_batches_run_out(then):
        '''Stalls the tokenizer and draws batches. Another thread calls `then` once that blocks.'''
        def watch():
            position = None
            while position != (position := loader.position) or not lock.locked():
                time.sleep(0.3)
            then()

        running.clear()
        threading.Thread(target=watch).start()
        expected = loader.position
        while not running.is_set():
            expected += len(next(stream)["sample_ids"])
            assert loader.position == expected
"""


@pytest.fixture(params=["tokens", "speech"])
def start(request, tmp_path):
    """Runs some code after `SETUP`."""
    if request.param == "tokens":
        counting(tmp_path, 300, 300)
    else:
        write_corpus(tmp_path, clips([10, 20, 30] * 40))
    processes = []

    def start(body):
        script = textwrap.dedent(SETUP) + textwrap.dedent(body)
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        arguments = [*command, request.param, tmp_path]
        processes.append(subprocess.Popen(arguments, start_new_session=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)


speech_only = pytest.mark.parametrize("start", ["speech"], indirect=True)


def assert_ends_quietly(process):
    assert (process.communicate(timeout=120), process.returncode) == (("", ""), 0)


@pytest.mark.parametrize("body", ["", "sys.exit()", "sys.cycle = [stream]; next(stream)"])
def test_the_interpreter_exits_cleanly(start, body):
    assert_ends_quietly(start(body))


def test_the_interpreter_exits_without_waiting_for_threads_to_time_out(start):
    assert_ends_quietly(start("sys.modules['shardfeed.loader.threads'].PATIENCE = 3600"))


def test_the_interpreter_exits_cleanly_while_daemon_threads_read(start):
    body = """
        class SlowToFree:  # so that the threads ask for the GIL while Python is finalising
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        def look(loader):
            while True:
                loader.batch(0)

        def draw(stream):
            for _ in stream:
                pass

        sys.modules["slow"] = SlowToFree()
        for _ in range(8):
            threading.Thread(target=look, args=[loader], daemon=True).start()
        threading.Thread(target=draw, args=[stream], daemon=True).start()
        time.sleep(0.2)
    """
    assert_ends_quietly(start(body))


def test_forked_children_and_their_parent_all_go_on(start):
    body = """
        for step in range(1, 12):
            if (child := os.fork()) == 0 and step % 2:
                sys.exit()
            check_next()
            if child == 0:
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
    """
    assert_ends_quietly(start(body))


@speech_only
def test_a_child_inherits_no_lock_that_the_tokenizer_held(start):
    body = """
        def fork():
            threading.Timer(0.3, running.set).start()
            if (child := os.fork()) == 0:
                os._exit(lock.locked())
            assert os.waitpid(child, 0)[1] == 0

        until_planned_batches_run_out(fork)
    """
    assert_ends_quietly(start(body))


@speech_only
def test_a_tokenizer_with_threads_of_its_own_survives_fork_and_exit(start):
    pytest.importorskip("tokenizers")
    body = """
        from tokenizers import Tokenizer, models

        os.environ.pop("TOKENIZERS_PARALLELISM", None)
        letters = Tokenizer(models.BPE({chr(code): code for code in range(256)}, []))
        data = sf.utterances(sys.argv[2], tokenizer=letters)
        loader = sf.Loader(data, frame_budget=100, fields=("labels", "sample_ids"))
        stream = loader.stream()
        for _ in range(4):
            check_next()
            if (child := os.fork()) == 0:
                check_next()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
    """
    process = start(body)
    _, errors = process.communicate(timeout=120)  # some releases warn of the fork
    assert process.returncode == 0, errors


def test_ctrl_c_interrupts_a_loop_which_can_then_go_on(start):
    body = """
        for _ in range(60):
            try:
                print("running", flush=True)
                for _ in stream:
                    pass
            except KeyboardInterrupt:
                check_next()
    """
    process = start(body)
    for _ in range(60):
        assert process.stdout.readline() == "running\n"
        time.sleep(0.005)
        os.kill(process.pid, signal.SIGINT)
    assert_ends_quietly(process)


def test_a_dying_batch_runs_no_python_which_would_swallow_a_ctrl_c(start):
    body = """
        batch, events = next(stream), []
        sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code.co_name)))
        del batch
        sys.setprofile(None)
        assert not [name for event, name in events if event == "call"], events
    """
    assert_ends_quietly(start(body))


@speech_only
def test_a_second_ctrl_c_gets_past_a_stalled_tokenizer_and_no_batch_is_lost(start):
    body = """
        def press_twice():
            for _ in range(2):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.5)

        try:
            until_planned_batches_run_out(press_twice)
        except KeyboardInterrupt:
            running.set()
        for _ in range(50):
            check_next()
    """
    assert_ends_quietly(start(body))


@speech_only
def test_a_waiting_loop_goes_on_when_another_thread_closes_the_loader(start):
    body = """
        def close():
            threading.Timer(0.2, running.set).start()
            loader.close()

        until_planned_batches_run_out(close)
        for _ in range(200):
            check_next()
    """
    assert_ends_quietly(start(body))


def test_a_loop_loses_nothing_when_a_signal_handler_closes_the_loader(start):
    body = """
        delays = [0.0001 * n for n in range(100)]

        def close(*_):
            loader.close()
            signal.setitimer(signal.ITIMER_REAL, delays.pop())  # the last, 0, sets no timer

        signal.signal(signal.SIGALRM, close)
        first = loader.position
        close()
        seen = []
        while delays:
            seen.append(next(stream)["sample_ids"].tolist())
        loader.seek(position=first)
        assert seen == [next(stream)["sample_ids"].tolist() for _ in seen]
    """
    assert_ends_quietly(start(body))
