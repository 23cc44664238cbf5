"""A loader's Python threads, the way from them to the user's code, and what a fork does to them.

They are not an executor's. Python joins those at exit, so user code or a read that is stuck would
hang a crashed job, and a future takes 10 µs of CPU a batch where a queue and a lock take 3.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from shardfeed._errors import ConfigError, DataError, ShardfeedError
from shardfeed._processes import ATTEMPTS, ProcessPool, WorkerLost

PATIENCE = 10  # seconds: user code that hangs must not hang a fork or an exit too

_all_threads: "weakref.WeakSet[Threads]" = weakref.WeakSet()
_locks: set[weakref.ref] = set()  # one for each thread, which it holds while it works
_held: dict[int, list["threading.RLock"]] = {}  # by forking thread


class Threads:
    """Up to `count` daemon threads that share a queue of work, and end when closed or dropped.

    They serve one pipeline after another. glibc gives a new thread any free heap, and a heap keeps
    the memory that its last thread needed. If each epoch or seek started new threads, the planner's
    memory would be held once a heap.
    """

    def __init__(self, name: str, count: int) -> None:
        self.count = count
        self.forked = False  # whether this is a forked child's copy, which has no threads
        self.closed = False
        self.name = name
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: dict[threading.Thread, threading.RLock] = {}
        _all_threads.add(self)
        weakref.finalize(self, self._work.put, None).atexit = False

    def submit(self, work: Callable[[], None]) -> None:
        """Have `work` called, which must not raise. With no threads, call it now."""
        if not self.count:
            return work()
        if len(self._threads) < self.count:
            busy = threading.RLock()
            _locks.add(weakref.ref(busy, _locks.discard))
            thread = threading.Thread(None, _serve, self.name, (self._work, busy), daemon=True)
            thread.start()
            self._threads[thread] = busy
        self._work.put(work)
        if self.closed:  # the threads may have left before the work came
            raise ShardfeedError("The loader was closed.")

    def wait(self, deadline: float) -> None:
        """Wait for the work that has begun. If some is stuck, leave the threads to end later."""
        for busy in [*self._threads.values()]:
            if not busy.acquire(timeout=max(0, deadline - time.monotonic())):
                self._threads = {}
                return self.close()
            busy.release()

    def close(self) -> None:
        self.closed = True
        self._work.put(None)
        if not self.forked and threading.current_thread() not in self._threads:
            for thread in [*self._threads]:
                thread.join(PATIENCE)


def _serve(queue: "SimpleQueue[Callable[[], None] | None]", busy: "threading.RLock") -> None:
    while (work := queue.get()) is not None:
        with busy:
            work()
        del work  # or it would keep its batch and its pipeline alive
    queue.put(None)  # for the next thread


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


def _hold() -> None:
    """Hold a fork back while a thread works.

    The child would wait forever on any lock that the thread held: a tokenizer's, or an import's.
    """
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
