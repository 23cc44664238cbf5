"""One measurement of one contender, each in a process of its own."""

import atexit
import contextlib
import importlib
import logging
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import psutil
from harness import rates, warm

from peers import Contender, Job, Settings

PARTS = 256  # into which the corpus is cut, to see how many of them a batch draws on


class Host:
    """A process that has imported one library, and forks a clean child for each measurement."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, _prepare, (contender,))
        self._process.submit(int)  # starts it

    def run(self, trial: Callable, *arguments: object) -> Any:
        try:
            return self._process.submit(_in_child, trial, self.contender, *arguments).result()
        except Exception as error:
            raise RuntimeError(f"{self.contender.name} failed in {trial.__name__}") from error

    def close(self) -> None:
        self._process.shutdown()


class Survey(NamedTuple):
    spread: float  # parts of the corpus in a batch, as a share of what a perfect shuffle gives
    state: Any  # late in the epoch
    following: Any  # the identity of the batch after that state


def candidates(contender: Contender) -> list[Settings]:
    return [{**settings, **dict(contender.options)} for settings in _library(contender).SETTINGS]


def convert(contender: Contender, job: Job) -> tuple[float, float] | None:
    """Seconds, and MiB written; None if the contender needs nothing."""
    if not hasattr(_library(contender), "convert"):
        return None
    _warm(job)
    start = time.perf_counter()
    _library(contender).convert(job)
    seconds = time.perf_counter() - start
    os.sync()  # or the disk would be busy during the next measurement
    return seconds, sum(f.stat().st_size for f in job.folder.rglob("*") if f.is_file()) / 2**20


def speed(
    contender: Contender, job: Job, settings: Settings, seconds: float, slices: int
) -> tuple[float, float]:
    """The median rate of some slices of time, after a warm-up, and MiB of memory gained."""
    _warm(job)
    before, amount = _private_mib(), _judge(contender).amount
    batches = _library(contender).start(job, None, **settings).batches
    next(batches)
    work = {"rate": lambda: amount(next(batches))}
    rates(work, seconds / 4, 1)
    return rates(work, seconds / slices, slices)["rate"], _private_mib() - before


def first_batch(
    contender: Contender, job: Job, settings: Settings, state: Any
) -> tuple[float, Any]:
    """Seconds from the path, and from a state if there is one, to a batch; and that batch."""
    _warm(job)
    start = time.perf_counter()
    batch = next(_library(contender).start(job, state, **settings).batches)
    return time.perf_counter() - start, _judge(contender).identity(batch)


def survey(contender: Contender, job: Job, settings: Settings) -> Survey:
    """Run through most of an epoch, and check the first batches against the corpus."""
    _warm(job)
    kind = _judge(contender)
    judge, late, checked = kind.Judge(job, settings), kind.late_step(job), kind.checked_steps(job)
    loop = _library(contender).start(job, None, **settings)
    places = [judge.places(next(loop.batches)) for _ in range(checked)]
    if len(set().union(*places)) != sum(map(len, places)):
        raise ValueError("a sample came twice in one epoch")
    for _ in range(late - checked):
        next(loop.batches)
    parts = sum(len(np.unique((PARTS * np.array(own)).astype(int))) for own in places)
    perfect = sum(PARTS * (1 - (1 - 1 / PARTS) ** len(own)) for own in places)
    return Survey(parts / perfect, loop.state(late), kind.identity(next(loop.batches)))


def check(contender: Contender, job: Job, settings: Settings) -> None:
    """Check a few batches against the corpus."""
    judge = _judge(contender).Judge(job, settings)
    batches = _library(contender).start(job, None, **settings).batches
    for _ in range(16):
        judge.places(next(batches))


def _warm(job: Job) -> None:
    warm(path for top in (job.corpus, job.folder) for path in top.rglob("*") if path.is_file())


def _library(contender: Contender) -> ModuleType:
    return importlib.import_module(f"peers.{contender.module}")


def _judge(contender: Contender) -> ModuleType:
    return importlib.import_module(f"peers.{contender.module.partition('.')[0]}.judge")


def _prepare(contender: Contender) -> None:
    multiprocessing.set_start_method("fork", force=True)  # as DataLoader's workers usually start
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    _library(contender), _judge(contender)


def _in_child(*call: Any) -> Any:
    with ProcessPoolExecutor(1) as child:
        return child.submit(_tidily, *call).result()


def _tidily(trial: Callable, *arguments: object) -> Any:
    """A forked child skips exit handlers, in which some libraries free their shared memory."""
    atexit._clear()
    try:
        return trial(*arguments)
    finally:
        threading._shutdown()  # first, as at a real exit: their threads use that memory
        atexit._run_exitfuncs()


def _private_mib() -> float:
    """Memory that no file backs, over the host and all its descendants, each page counted once."""
    host, total = psutil.Process(os.getppid()), 0
    for process in [host, *host.children(recursive=True)]:
        with contextlib.suppress(OSError):  # it has ended
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
                if line.startswith(("Pss_Anon:", "Pss_Shmem:")):
                    total += int(line.split()[1])
    return total / 1024
