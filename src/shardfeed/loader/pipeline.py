"""Keeps batches ready, from one place in a run onwards.

A planner thread works out many steps at a time. The training thread turns each into a job: a native
one for workers that never take the GIL, or a Python one where user code or a decoder must run.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardfeed import _native
from shardfeed._buffers import BufferPool
from shardfeed.datasets.batches import Batcher, Call, Plan, PythonJob, Started
from shardfeed.loader.devices import Delivery
from shardfeed.loader.planner import Planner
from shardfeed.loader.python_workers import PythonWorkers
from shardfeed.loader.run import Mark
from shardfeed.loader.steps import Chunk, Steps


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


class Pipeline:
    """The batches from `mark` on. After an error it is of no more use."""

    def __init__(
        self,
        steps: Steps,
        batcher: Batcher,
        mark: Mark,
        endless: bool,
        delivery: Delivery,
        concurrency: Concurrency,
        call: Call,
    ) -> None:
        prefetch, threads, _ = concurrency
        self.steps = steps
        self.mark = mark  # where the next batch begins
        self.endless = endless
        self.process = os.getpid()  # a forked child has none of the threads
        self._first_mark = mark
        self._delivery = delivery
        self._prefetch = prefetch
        self._closed = False
        self._pool = BufferPool(delivery.allocate, prefetch + 2)
        self._native_workers = _native.Workers(min(threads, prefetch))
        self._python_workers = PythonWorkers(concurrency.python_threads(batcher), call)
        self._planner = Planner(steps, batcher, mark, endless, ahead=prefetch > 0)
        self.end = self._planner.end  # the position at which it has no more to give
        self._plan: Plan
        self._chunk: Chunk
        self._unstarted: Iterator[int] = iter(())
        self._error: BaseException | None = None
        self._started: deque[tuple[Started, Chunk, int]] = deque()
        self._sent: Any = None  # the first started batch, if it is on its way to the device

    def take(self) -> tuple[Any, Started, Chunk, int]:
        """The next batch, its job, and its chunk with its step's number there."""
        try:
            taken = self._take()
        except Exception:
            if not self._closed:
                raise
        if not self._closed:
            return taken
        if threading.current_thread().daemon and not threading.main_thread().is_alive():
            raise SystemExit  # Python is exiting, so this thread must start nothing new
        raise Restart  # another thread or a signal handler closed it meanwhile

    def cancel(self) -> None:
        """Make a thread that is taking a batch disregard its result or error, and start afresh."""
        self._closed = True

    def close(self) -> None:
        self.cancel()
        self._native_workers.close()
        self._started.clear()
        if self.process == os.getpid():
            self._python_workers.stop()
            self._planner.close()
            self._python_workers.join()
            self._delivery.close()
        self._pool.release()

    def _take(self) -> tuple[Any, Started, Chunk, int]:
        queue, delivery = self._started, self._delivery
        while len(queue) <= self._prefetch and self._start(wait=not queue):
            pass
        started, chunk, number = queue.popleft()
        started.job.wait()
        sent, self._sent = self._sent or delivery.send(started.finish()), None
        if delivery.copies_ahead and queue and queue[0][0].job.succeeded:
            self._sent = delivery.send(queue[0][0].finish())
        self.mark = chunk.steps[number].after
        return delivery.receive(sent), started, chunk, number

    def _start(self, wait: bool) -> bool:
        """Start one more batch if it is planned, or if there is nothing else to do but wait."""
        while (number := next(self._unstarted, None)) is None:
            planned = self._error or self._planner.get(wait)
            if isinstance(planned, BaseException):
                self._error = planned
                if wait:  # only once the batches before it have been handed over
                    raise self._when_due(planned)
                return False
            if planned is None:
                return False
            self._plan, self._chunk = planned
            self._unstarted = iter(range(len(self._chunk.steps)))
        started = self._plan.start(number, self._pool.take)
        if type(started.job) is PythonJob:
            self._python_workers.submit(started.job)
        else:
            self._native_workers.submit(started.job)  # type: ignore[arg-type]
        self._started.append((started, self._chunk, number))
        return True

    def _when_due(self, error: BaseException) -> BaseException:
        """An error from planning ahead may belong to a later step of its chunk, or be out of date.

        A new pipeline plans its first step alone, so only an error in that step is raised as it is.
        """
        if isinstance(error, Exception) and self.mark is not self._first_mark:
            return Restart()
        return error
