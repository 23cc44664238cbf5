"""Runs one function over a stream of tasks, on this machine or on Ray, and keeps their order."""

import contextlib
import functools
import os
import pickle
import socket
import sys
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, ShardfeedError
from shardfeed._processes import ATTEMPTS, ProcessPool, WorkerLost


class Workers(ABC):
    @abstractmethod
    def _submit(self, task: Any) -> Callable[[], Any]:
        """Start a task, and return the function that waits for its result."""

    @abstractmethod
    def _window(self) -> int:
        """How many tasks may be under way."""

    @abstractmethod
    def close(self) -> None: ...

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Each task's result. An error from `tasks` comes after the results before it."""
        waiting: deque[Callable[[], Any]] = deque()
        tasks, failure = iter(tasks), None
        while True:
            try:
                task = next(tasks)
            except StopIteration:
                break
            except ShardfeedError as error:
                failure = error
                break
            waiting.append(self._submit(task))
            while len(waiting) >= self._window():
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()
        if failure:
            raise failure


def start_workers(work: Callable[[Any], Any], count: int | None, ray: str | None) -> Workers:
    pickled = pickle.dumps(work)
    if ray is not None:
        return _RayWorkers(pickled, count, ray)
    return _LocalWorkers(pickled, count or _usable_cores())


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # A container sees all of its host's cores, but has memory only for its share of them.
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, -(-quota // period))
    return cores


class _LocalWorkers(Workers):
    """Helper processes on this machine, each fed by a thread."""

    def __init__(self, work: bytes, count: int) -> None:
        self._count = count
        self._processes = ProcessPool(functools.partial(_answer, work), count)
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="shardfeed-prepare")

    def _submit(self, task: Any) -> Callable[[], Any]:
        return self._threads.submit(self._run, task).result

    def _window(self) -> int:
        return 3 * self._count + 1

    def _run(self, task: Any) -> Any:
        result, error = self._processes.call(task)
        if error:
            raise error
        return result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._processes.close()
        self._threads.shutdown()


_unpickled = functools.lru_cache(maxsize=1)(pickle.loads)


def _answer(work: bytes, task: Any) -> tuple[Any, Exception | None]:
    try:
        return _unpickled(work)(task), None
    except ShardfeedError as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


class _RayWorkers(Workers):
    """Ray tasks of one core each. Ray runs again those whose worker or node is lost."""

    def __init__(self, work: bytes, count: int | None, address: str) -> None:
        self._ray = ray = import_extra("ray", "ray")
        self._connected = not ray.is_initialized()
        if self._connected:
            try:
                host, _, port = address.rpartition("://")[2].rpartition(":")
                if port.isdigit():  # Ray itself would keep trying for many minutes
                    socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
                ray.init(address=address, logging_level="error")
            except (OSError, OverflowError, ValueError) as error:
                raise ConfigError(
                    f"Cannot reach a Ray cluster at {address!r}: {error}. Check the address, or "
                    "start one with: ray start --head"
                ) from error
        self._count = count
        self._cores = 0
        self._submitted = 0
        self._work = ray.put(work)
        self._function = ray.remote(num_cpus=1, max_retries=ATTEMPTS + 2)(_answer)

    def _submit(self, task: Any) -> Callable[[], Any]:
        if self._submitted % 64 == 0:  # clusters grow and shrink
            self._cores = int(self._ray.cluster_resources().get("CPU", 0))
        self._submitted += 1
        reference = self._function.remote(self._work, task)

        def wait() -> Any:
            try:
                result, error = self._ray.get(reference)
            except self._ray.exceptions.RayError as lost:
                raise WorkerLost(task, str(lost).strip().rpartition("\n")[2]) from lost
            if error:
                raise error
            return result

        return wait

    def _window(self) -> int:
        return self._count or 3 * self._cores + 2

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()
