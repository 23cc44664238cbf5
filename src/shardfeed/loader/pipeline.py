"""Keeps batches ready, from one place in a run onwards.

A planner thread works out many steps at a time. The training thread turns each into a job: a native
one for workers that never take the GIL, or a Python one where user code or a decoder must run.
Small token batches are bundled, several to a job.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from functools import partial
from itertools import repeat
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, cast

from shardfeed import _native
from shardfeed._buffers import BufferPool
from shardfeed._errors import ShardfeedError
from shardfeed.datasets.batches import (
    BadRow,
    Batcher,
    BundlingPlan,
    Call,
    Plan,
    PythonJob,
    Rows,
    Started,
)
from shardfeed.loader.devices import Delivery
from shardfeed.loader.run import Mark
from shardfeed.loader.steps import Chunk, Step, Steps
from shardfeed.loader.threads import PATIENCE, Threads
from shardfeed.storage.reading import ExtentReader

_MOST_BUNDLED = 32  # steps
_STEPS_BEFORE_BUNDLING = 256  # a short loop would read most bundles in vain

# A batch as it was sent to its device, with its job's `used`, `capacity` and `excluded`; its step;
# and the step's rows if any are bad. Named tuples would cost a tenth of a small batch.
Ready = tuple[tuple[Any, ...], Step, tuple[Rows, list[BadRow]] | None]

_CHUNKS_AHEAD = 2

Planned = tuple[Plan, Chunk] | BaseException


class Restart(Exception):
    """The pipeline cannot give the batch that is due, but a new one may."""


class Concurrency(NamedTuple):
    """How far a loader reads ahead, and with how many threads and processes."""

    prefetch: int
    threads: int
    workers: int

    def python_threads(self, batcher: Batcher) -> int:
        """How many threads run Python jobs. With 0, the training thread does."""
        if self.prefetch == 0 or self.threads == self.workers == 0:
            return 0
        # The training thread helps with native jobs but not with Python ones, so those get one
        # thread more. Each worker process needs two threads to keep it busy.
        threads = 1 if batcher.only_user_code else self.threads + 1
        return min(max(threads, 2 * self.workers), self.prefetch + 1)


class _Single(NamedTuple):
    """The job of one step of a chunk."""

    job: "_native.Job | PythonJob"
    started: Started
    chunk: Chunk
    step: int


class _Bundle(NamedTuple):
    """The job of several steps of a chunk."""

    job: _native.GatherBundle
    plan: Plan
    chunk: Chunk
    steps: range


class Pipeline:
    """The batches from `mark` on. After an error it is of no more use."""

    def __init__(
        self,
        planner: "Planner",
        mark: Mark,
        delivery: Delivery,
        concurrency: Concurrency,
        call: Call,
        threads: Threads,
    ) -> None:
        prefetch = concurrency.prefetch
        self.planner = planner
        self.mark = mark  # where the next batch begins
        self.threads = threads  # for Python jobs
        self._call = call
        self.delivery = delivery
        self._first_mark = mark
        self._prefetch = prefetch
        self._closed = False
        self._torch = sys.modules.get("torch")
        self._pool = BufferPool(delivery.allocate, prefetch + 2)
        self._native_workers = _native.Workers(min(concurrency.threads, prefetch))
        self._plan: Plan
        self._chunk: Chunk
        self._unstarted = range(0)  # steps of the chunk
        self._steps_started = 0
        self._bundle_steps = 1
        self._error: BaseException | None = None
        self._queue: deque[_Single | _Bundle] = deque()
        self._ready: deque[Ready] = deque()

    def take(self) -> Ready:
        """The next step's entry. Its batch must still go through `delivery.receive`."""
        if len(self._ready) <= self.delivery.copies_ahead:
            try:
                if self._torch and self._torch.is_inference_mode_enabled():
                    with self._torch.inference_mode(False):  # later batches may be trained on
                        self._refill()
                else:
                    self._refill()
            except Exception:
                if not self._closed:
                    raise
        if self._closed:
            if threading.current_thread().daemon and not threading.main_thread().is_alive():
                raise SystemExit  # Python is exiting, so this thread must start nothing new
            raise Restart  # another thread or a signal handler closed it meanwhile
        ready = self._ready.popleft()
        self.mark = ready[1].after
        return ready

    def cancel(self) -> None:
        """Make a thread that is taking a batch disregard its result or error, and start afresh."""
        self._closed = True

    def close(self) -> None:
        self.cancel()
        self._native_workers.close()
        self._queue.clear()
        if not self.threads.forked:
            self.planner.stop()
            deadline = time.monotonic() + PATIENCE
            self.planner.threads.wait(deadline)
            self.threads.wait(deadline)
            self.delivery.close()
        self._pool.release()

    def _refill(self) -> None:
        """Start jobs, wait for the one that is due, and send the next batch ahead if it is done."""
        queue, ready = self._queue, self._ready
        while len(queue) + len(ready) <= self._prefetch and self._start(not queue and not ready):
            pass
        while not ready:
            self._finish(queue.popleft())
        if self.delivery.copies_ahead and queue and queue[0].job.succeeded:
            self._finish(queue.popleft())

    def _finish(self, queued: _Single | _Bundle) -> None:
        """Wait for a job, and make its batches ready."""
        if isinstance(queued, _Bundle):
            return self._finish_bundle(queued)
        job, started, chunk, step = queued
        job.wait()
        bad = None
        if job.bad_rows or started.known_bad_rows:
            bad = chunk.rows.step(step), started.bad_rows()
        made = self.delivery.send(started.finish()), job.used, job.capacity, job.excluded
        self._ready.append((made, chunk.steps[step], bad))

    def _finish_bundle(self, bundle: _Bundle) -> None:
        job, plan, chunk, steps = bundle
        with contextlib.suppress(ShardfeedError):
            job.wait()
        if job.succeeded and not job.bad_rows:
            made = self.delivery.send_bundle(job)
            self._ready += zip(made, chunk.steps[steps.start : steps.stop], repeat(None))
        else:  # each step is made again alone, so that a fault is reported at its own
            self._queue.extendleft(reversed([self._submit(plan, chunk, step) for step in steps]))

    def _start(self, wait: bool) -> bool:
        """Start one more job if it is planned, or if there is nothing else to do but wait."""
        if not self._unstarted and not self._next_chunk(wait):
            return False
        steps = self._unstarted[: self._bundle_steps]
        self._unstarted = self._unstarted[len(steps) :]
        if len(steps) == 1:
            self._queue.append(self._submit(self._plan, self._chunk, steps.start))
        else:
            job = cast(BundlingPlan, self._plan).start_bundle(steps, self._pool)
            self._native_workers.submit(job)
            self._queue.append(_Bundle(job, self._plan, self._chunk, steps))
        return True

    def _submit(self, plan: Plan, chunk: Chunk, step: int) -> _Single:
        started = plan.start(step, self._pool)
        if isinstance(started.job, PythonJob):
            self.threads.submit(partial(self._run, started.job))
        else:
            self._native_workers.submit(started.job)
        return _Single(started.job, started, chunk, step)

    def _run(self, job: PythonJob) -> None:
        if self._closed:
            job.fail(ShardfeedError("The loader was closed."))
        else:
            job.run(self._call)
        del job  # its error would hold this frame, and a cycle would keep the user's data alive

    def _next_chunk(self, wait: bool) -> bool:
        planned = self._error or self.planner.get(wait)
        if isinstance(planned, BaseException):
            self._error = planned
            if wait:  # only once the batches before it have been handed over
                raise self._when_due(planned)
            return False
        if planned is None:
            return False
        self._plan, self._chunk = planned
        self._unstarted = range(len(self._chunk.steps))
        bundles = self._prefetch and self._steps_started >= _STEPS_BEFORE_BUNDLING
        if bundles and isinstance(self._plan, BundlingPlan):
            self._bundle_steps = max(1, min(self._plan.steps_per_bundle, _MOST_BUNDLED))
        self._steps_started += len(self._unstarted)
        return True

    def _when_due(self, error: BaseException) -> BaseException:
        """An error from planning ahead may belong to a later step of its chunk, or be out of date.

        A new pipeline plans its first step alone, so only an error in that step is raised as it is.
        """
        if isinstance(error, Exception) and self.mark is not self._first_mark:
            return Restart()
        return error


class Planner:
    """Plans chunks in order: ahead on the one of `threads`, or if there is none, when asked.

    An error takes its chunk's place.
    """

    def __init__(
        self, steps: Steps, batcher: Batcher, mark: Mark, endless: bool, end: int, threads: Threads
    ) -> None:
        self.steps, self.endless, self.threads = steps, endless, threads
        self.end = end  # the position at which it has no more to give
        chunks = steps.chunks(mark, endless, self.end, batcher.steps_per_plan)
        located = ((chunk, batcher.locate(chunk.rows)) for chunk in chunks)
        clustered = steps.run.shuffle.kind == "local"
        self._reader = ExtentReader(
            batcher.files, ((pair, pair[1].extents) for pair in located), clustered, endless
        )
        self._planned: SimpleQueue[Planned] = SimpleQueue()
        self._ended = False
        for _ in range(_CHUNKS_AHEAD * threads.count):
            threads.submit(self._plan)

    def get(self, wait: bool) -> Planned | None:
        """The next chunk's plan, or None if it is not ready and `wait` is false."""
        if wait and not self.threads.count:
            self._plan()
        try:
            planned = self._planned.get(wait)
        except Empty:
            return None
        if self.threads.count:
            self.threads.submit(self._plan)
        return planned

    def stop(self) -> None:
        """Let the thread's work return, also from a read that it is waiting for."""
        self._ended = True
        self._planned.put(ShardfeedError("The loader was closed."))
        self._reader.close()

    def _plan(self) -> None:
        try:
            if not self._ended and (following := next(self._reader, None)):
                (chunk, located), ranges = following
                self._planned.put((located.plan(ranges), chunk))
            else:
                self._planned.put(ShardfeedError("The pipeline has passed its end."))
        except BaseException as error:
            # Its traceback refers to this planner. Kept here when nobody will take it, as when
            # closing interrupts a read, it would hold both until the next garbage collection.
            if not self._ended:
                self._planned.put(error)
            self._ended = True
