"""User code in worker processes: the same batches, no hang, and no process left behind."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pytest

import shardfeed as sf
from support.loader import assert_same_batch


def tagged(sample, rng):
    return sample | {"noise": rng.random(20_000), "pid": os.getpid()}


@pytest.fixture
def data():
    return sf.dataset([{"n": n} for n in range(60)]).map(tagged)


def pids(batches):
    return {pid for batch in batches for pid in batch["pid"].tolist()}


def assert_gone(processes):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(alive, processes))


def test_workers_give_the_same_batches_stay_across_seeks_and_end_with_close(data):
    with sf.Loader(data, 3, workers=2) as loader:
        batches = [*loader, *loader]
        loader.seek(7)
        batches += [next(loader.stream()), loader.batch(3)]
    workers = pids(batches)
    assert os.getpid() not in workers
    assert len(workers) <= 2
    assert_gone(workers)
    plain = sf.Loader(data, 3)
    for step, batch in zip([*range(40), 7, 3], batches, strict=True):
        assert batch["noise"].flags.writeable
        assert_same_batch(batch | {"pid": 0}, plain.batch(step) | {"pid": 0})


def test_workers_end_with_the_last_reference(data):
    gc.disable()
    try:
        assert_gone(pids(islice(sf.Loader(data, 3, workers=1).stream(), 2)))
    finally:
        gc.enable()


def test_a_killed_worker_is_replaced_and_nothing_is_lost(data):
    with sf.Loader(data, 3, workers=1, shuffle=False) as loader:
        loop = iter(loader)
        first = next(loop)
        os.kill(first["pid"][0], signal.SIGKILL)
        batches = [first, *loop]
    assert np.concatenate([batch["n"] for batch in batches]).tolist() == list(range(60))
    assert len(pids(batches)) == 2


def test_a_sample_that_kills_every_worker_is_an_error_at_its_own_step(data):
    fatal = data.map(lambda sample, rng: os._exit(3) if sample["n"] == 7 else sample)
    with sf.Loader(fatal, 3, workers=1, shuffle=False, skip_bad=True) as loader:
        with pytest.raises(sf.DataError, match=r"died 3 times \(status 3\)"):
            list(loader)
        assert loader.position == 6


def test_what_cannot_be_pickled_is_refused(data):
    lock = threading.Lock()
    with pytest.raises(sf.ConfigError, match="workers=0"):
        sf.Loader(data.map(lambda sample, rng: lock and sample), 1, workers=1).batch(0)
    unsendable = data.map(lambda sample, rng: {"lock": threading.Lock()})
    with sf.Loader(unsendable, 1, workers=1) as loader, pytest.raises(sf.ConfigError, match="lock"):
        loader.batch(0)


@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getpid(), 9)"])
def test_no_worker_outlives_a_script_even_if_stuck(ending):
    script = f"""
        import os, sys, time
        import shardfeed as sf

        def stuck(sample, rng):  # no guard around the script: it is not run again
            time.sleep(1000 * (sample > 0))
            return {{"pid": os.getpid()}}

        loader = sf.Loader(sf.dataset(range(9)).map(stuck), 1, shuffle=False, workers=1)
        stream = loader.stream()
        print(next(stream)["pid"][0], flush=True)
        {ending}
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.stderr == ""
    assert_gone([int(result.stdout)])
