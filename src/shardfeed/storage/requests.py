"""A queue of requests, with many in flight."""

import resource
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from shardfeed._errors import ShardfeedError

T = TypeVar("T")

_IN_FLIGHT = 64


class Request(Generic[T]):
    """Work for a `Requests` queue."""

    __slots__ = ("done", "error", "result", "work")

    def __init__(self, work: Callable[[], T]) -> None:
        self.work = work
        self.done = False  # whether it has succeeded
        self.result: T
        self.error: BaseException | None = None


class Requests:
    """Threads come when there is work and go when there is none, so an idle queue needs no closing.

    A `ThreadPoolExecutor` cannot put an urgent request first, and at exit Python waits for all that
    it has queued: up to 512 MiB of reading ahead, or three minutes of retries in an outage.
    """

    def __init__(self, in_flight: int = _IN_FLIGHT) -> None:
        self.closed = threading.Event()
        self._queue: deque[Request] = deque()
        self._changed = threading.Condition()
        self._awaited: Request | None = None
        self._threads = 0
        # A request holds a socket and a file, and they may take a quarter of the descriptors.
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = in_flight if descriptors < 0 else max(1, min(in_flight, descriptors // 8))

    def submit(self, requests: Iterable[Request], urgent: bool = False) -> None:
        with self._changed:
            self._check_open()
            if urgent:
                self._queue.extendleft(reversed(list(requests)))
            else:
                self._queue.extend(requests)
            more = min(len(self._queue), self._most - self._threads)
            self._threads += more
        for _ in range(more):
            threading.Thread(target=self._work, name="shardfeed-fetch", daemon=True).start()

    def wait(self, request: Request[T]) -> T:
        with self._changed:
            self._awaited = request
            while not request.done:
                self._check_open()
                if request.error:
                    raise request.error
                self._changed.wait()
            return request.result

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._queue.clear()
            self._changed.notify_all()

    def _check_open(self) -> None:
        if self.closed.is_set():
            raise ShardfeedError("The reader is closed.")

    def _work(self) -> None:
        request = None
        while True:
            with self._changed:
                if request is self._awaited:
                    self._changed.notify_all()
                if not self._queue:
                    self._threads -= 1
                    return
                request = self._queue.popleft()
            try:
                request.result = request.work()
                request.done = True
            except BaseException as error:
                request.error = error
