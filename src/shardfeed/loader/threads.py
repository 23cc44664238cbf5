"""A loader's Python threads, the way from them to the user's code, and what a fork does to them.

They are not an executor's. Python joins those at exit, so user code or a read that is stuck would
hang a crashed job, and a future takes 10 µs of CPU a batch where a queue and a lock take 3.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from shardfeed._errors import ConfigError, DataError, ShardfeedError
from shardfeed._processes import ATTEMPTS, ProcessPool, WorkerLost
from shardfeed.datasets.batches import Call, PythonJob

PATIENCE = 10  # seconds: user code that hangs must not hang a fork or an exit too

_all_threads: "weakref.WeakSet[Threads]" = weakref.WeakSet()
_locks: set[weakref.ref] = set()
_held: dict[int, list["threading.RLock"]] = {}  # by forking thread


class Threads:
    """Daemon threads that serve one pipeline at a time, and end when this is closed or dropped.

    glibc gives a new thread any free heap, and a heap keeps the memory that its last thread needed.
    If each epoch or seek started new threads, the planner's memory would be held once a heap.
    """

    def __init__(self) -> None:
        self.forked = False  # whether this is a forked child's copy, which has no threads
        _all_threads.add(self)
        self._threads: list[_Thread] = []
        # At exit a pipeline is closed first, and would wait in vain for threads that had gone.
        weakref.finalize(self, _dismiss, self._threads).atexit = False

    def start(self, name: str, work: Callable[[], None]) -> None:
        """Run `work` on an idle thread of that name, or else on a new one."""
        thread = next((one for one in self._threads if one.name == name and one.idle), None)
        if thread is None:
            self._threads.append(thread := _Thread(name))
            thread.start()
        thread.idle = False
        thread.work.put(work)

    def wait(self) -> None:
        """Wait for all work to return. A thread that is stuck is given up, and ends by itself."""
        deadline = time.monotonic() + PATIENCE
        for thread in [*self._threads]:
            thread.idle = thread.idle or thread.comes_to_rest(deadline)
            if not thread.idle:
                thread.work.put(None)
                self._threads.remove(thread)

    def close(self) -> None:
        _dismiss(self._threads)
        for thread in self._threads:
            if thread.idle and thread is not threading.current_thread():
                thread.join(PATIENCE)


class _Thread(threading.Thread):
    """Calls what is put in `work`, in order, up to a None."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.idle = False

    def run(self) -> None:
        while (work := self.work.get()) is not None:
            work()
            del work  # or it would keep its pipeline alive

    def comes_to_rest(self, deadline: float) -> bool:
        if not self.is_alive() or self is threading.current_thread():
            return False
        reached: SimpleQueue[bool] = SimpleQueue()
        self.work.put(lambda: reached.put(True))
        try:
            return reached.get(timeout=max(0, deadline - time.monotonic()))
        except Empty:
            return False


def _dismiss(threads: list[_Thread]) -> None:
    for thread in threads:
        thread.work.put(None)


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
        working = fork_lock()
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


def fork_lock() -> "threading.RLock":
    """A lock that holds a fork back, for a thread that runs user code or a library.

    The child would wait forever on any lock that such a thread held: a tokenizer's, or an import's.
    """
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _hold() -> None:
    held = _held[threading.get_ident()] = []
    for reference in _locks.copy():
        if (lock := reference()) and lock.acquire(timeout=PATIENCE):
            held.append(lock)


def _release() -> None:
    for lock in _held.pop(threading.get_ident(), ()):
        lock.release()


def _forget() -> None:
    for threads in _all_threads:
        threads.forked = True
    _locks.clear()
    _held.clear()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_forget)
