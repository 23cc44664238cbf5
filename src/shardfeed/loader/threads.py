"""A loader's Python threads, which it keeps from one pipeline to the next.

glibc gives a new thread any free heap, and a heap keeps the memory that its last thread needed. If
each epoch or seek started new threads, the planner's memory would in time be held once a heap.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue

from shardfeed.loader import forks


class Threads:
    """Daemon threads, unlike an executor's, so that stuck user code cannot hang an exit.

    They serve one pipeline at a time, and end when this is closed or dropped.
    """

    def __init__(self) -> None:
        self.process = os.getpid()  # a forked child has none of the threads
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
        deadline = time.monotonic() + forks.PATIENCE
        for thread in [*self._threads]:
            thread.idle = thread.idle or thread.comes_to_rest(deadline)
            if not thread.idle:
                thread.work.put(None)
                self._threads.remove(thread)

    def close(self) -> None:
        _dismiss(self._threads)
        for thread in self._threads:
            if thread.idle and thread is not threading.current_thread():
                thread.join(forks.PATIENCE)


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
