"""Threads that run Python jobs, and the way from such a job to the user's code."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from shardfeed._errors import ConfigError, DataError, ShardfeedError
from shardfeed._processes import ATTEMPTS, ProcessPool, WorkerLost
from shardfeed.datasets.batches import Call, PythonJob
from shardfeed.loader import forks
from shardfeed.loader.threads import Threads


class PythonWorkers:
    """Runs jobs on up to `count` of `threads`, taken as jobs arrive, or with 0 at once."""

    def __init__(self, threads: Threads, count: int, call: Call) -> None:
        self._threads = threads
        self._count = count
        self._call = call
        self._jobs: SimpleQueue[PythonJob | None] = SimpleQueue()
        self._working = 0
        self._stopped = False

    def submit(self, job: PythonJob) -> None:
        if not self._count:
            return job.run(self._call)
        if self._working < self._count:
            self._threads.start("shardfeed-python", self._work)
            self._working += 1
        self._jobs.put(job)
        if self._stopped:  # the threads may have left before the job came
            self._jobs.put(None)
            raise ShardfeedError("The loader was closed.")

    def stop(self) -> None:
        """Let the threads' work return. Jobs that they have not begun fail."""
        self._stopped = True
        self._jobs.put(None)

    def _work(self) -> None:
        working = forks.new_lock()
        while (job := self._jobs.get()) is not None:
            if self._stopped:
                job.fail(ShardfeedError("The loader was closed."))
                continue
            with working:
                job.run(self._call)
            del job  # its batch belongs to the caller now
        self._jobs.put(None)  # for the next thread


class UserCodeRunner:
    """Calls a batcher's user code: in `workers` processes, or else on the calling thread.

    Within a process it makes one call at a time, so user code need not be thread-safe.
    """

    def __init__(self, user_code: Callable[[Any], Any], workers: int) -> None:
        self.process = os.getpid()
        self._user_code = user_code
        self._turn = threading.RLock()
        try:
            self._pool = ProcessPool(user_code, workers) if workers else None
        except Exception as error:
            raise ConfigError(
                f"workers={workers} sends the dataset's maps and items to other processes, and "
                f"they cannot be pickled: {error!r}. Open files and locks on first use, or pass "
                "workers=0."
            ) from error

    def __call__(self, task: Any) -> Any:
        if self._pool is None:
            with self._turn:
                return self._user_code(task)
        try:
            return self._pool.call(task)
        except WorkerLost as lost:
            raise DataError(
                f"The worker process that was making this batch died {ATTEMPTS} times "
                f"({lost.args[1]}). If it ran out of memory, use fewer workers or smaller batches. "
                "To debug a crash, pass workers=0."
            ) from None

    def close(self) -> None:
        if self._pool:
            self._pool.close()
