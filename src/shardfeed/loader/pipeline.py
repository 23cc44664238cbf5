"""Keeps batches ready.

A Python thread plans many steps at a time. The training thread turns each into a job for native
workers, which never take the GIL. So only the rare planning competes with training for it.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Any

from shardfeed import _native
from shardfeed._checks import LARGEST
from shardfeed.datasets.base import Batch, Batcher, Plan
from shardfeed.loader import forks
from shardfeed.loader.buffers import BufferPool
from shardfeed.loader.devices import Delivery
from shardfeed.loader.run import Mark
from shardfeed.loader.steps import Step, Steps

_CHUNKS_AHEAD = 2
_PATIENCE = 10  # seconds: a tokenizer that hangs must not hang the exit too

_Planned = tuple[Plan, list[Step]] | BaseException


class Closed(Exception):
    """Another thread or a signal handler closed the pipeline while a batch was being taken."""


class _Planner:
    """Plans chunks in order: ahead on a thread, or when asked. An error takes its chunk's place."""

    def __init__(
        self, steps: Steps, batcher: Batcher, mark: Mark, endless: bool, ahead: bool
    ) -> None:
        # A loop's next epoch may never come, so it is read ahead only where that costs nothing.
        self.end = LARGEST
        if not endless and batcher.files.costly:
            self.end = steps.run.epochs.around(mark.position).stop
        self._chunks = steps.chunks(mark, endless, self.end)
        self._batcher = batcher
        upcoming = (batcher.extents(chunk.rows) for chunk in steps.chunks(mark, endless, self.end))
        clustered = steps.run.shuffle.kind == "local"
        self._reader = batcher.files.reader(upcoming, clustered, endless)
        self._planned: SimpleQueue[_Planned] = SimpleQueue()
        self._requests: SimpleQueue[None] = SimpleQueue()
        self._closed = False
        self._thread = None
        if ahead:
            for _ in range(_CHUNKS_AHEAD):
                self._requests.put(None)
            self._thread = threading.Thread(target=self._work, name="shardfeed-plan", daemon=True)
            self._thread.start()

    def get(self, wait: bool) -> _Planned | None:
        if self._thread is None:
            return self._plan() if wait else None
        try:
            planned = self._planned.get(wait)
        except Empty:
            return None
        self._requests.put(None)
        return planned

    def close(self) -> None:
        self._closed = True
        self._requests.put(None)
        self._planned.put(Closed())
        self._reader.close()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE)

    def _plan(self) -> _Planned:
        try:
            chunk = next(self._chunks)
            return self._batcher.plan(chunk.rows, self._reader.stage), chunk.steps
        except BaseException as error:
            return error

    def _work(self) -> None:
        planning = forks.new_lock()
        while self._requests.get() is None and not self._closed:
            with planning:
                self._planned.put(planned := self._plan())
            if isinstance(planned, BaseException):
                return


class Pipeline:
    """The batches from `mark` on. After an error it is of no more use."""

    def __init__(
        self,
        steps: Steps,
        batcher: Batcher,
        mark: Mark,
        endless: bool,
        delivery: Delivery,
        prefetch: int,
        threads: int,
    ) -> None:
        self.endless = endless
        self.process = os.getpid()  # a forked child has none of the threads
        self._delivery = delivery
        self._prefetch = prefetch
        self._closed = False
        self._pool = BufferPool(delivery.allocate, prefetch + 2)
        self._workers = _native.Workers(min(threads, prefetch))
        self._planner = _Planner(steps, batcher, mark, endless, ahead=prefetch > 0)
        self.end = self._planner.end  # the position at which it is spent
        self._plan: Plan
        self._unstarted: Iterator[tuple[int, Step]] = iter(())
        self._error: BaseException | None = None
        self._started: deque[tuple[_native.Job, Any, Step]] = deque()
        self._sent: Any = None  # the first started batch, if it is on its way to the device

    def take(self) -> tuple[Batch, Step, _native.Job]:
        try:
            taken = self._take()
        except Exception:
            if not self._closed:
                raise
        if not self._closed:
            return taken
        if threading.current_thread().daemon and not threading.main_thread().is_alive():
            raise SystemExit  # Python is exiting, so this thread must start nothing new
        raise Closed

    def close(self) -> None:
        self._closed = True
        self._workers.close()
        self._started.clear()
        if self.process == os.getpid():
            self._planner.close()
            self._delivery.close()
        self._pool.release()

    def _take(self) -> tuple[Batch, Step, _native.Job]:
        while len(self._started) <= self._prefetch and self._start(wait=not self._started):
            pass
        job, finish, step = self._started.popleft()
        job.wait()
        sent, self._sent = self._sent or self._delivery.send(finish()), None
        if self._delivery.copies_ahead and self._started and self._started[0][0].succeeded:
            self._sent = self._delivery.send(self._started[0][1]())
        return self._delivery.receive(sent), step, job

    def _start(self, wait: bool) -> bool:
        """Start one more batch if it is planned, or if there is nothing else to do but wait."""
        while (unstarted := next(self._unstarted, None)) is None:
            planned = self._error or self._planner.get(wait)
            if isinstance(planned, BaseException):
                self._error = planned
                if wait:  # only once the batches before it have been handed over
                    raise planned
                return False
            if planned is None:
                return False
            self._plan, steps = planned
            self._unstarted = enumerate(steps)
        job, finish = self._plan.start(unstarted[0], self._pool.take)
        self._workers.submit(job)
        self._started.append((job, finish, unstarted[1]))
        return True
