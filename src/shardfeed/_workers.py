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
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, ShardfeedError
from shardfeed._processes import ATTEMPTS, ProcessPool, WorkerLost

T = TypeVar("T")
R = TypeVar("R")

_clusters: list["WorkerGroup"] = []  # the last is the one that `run_parts` uses


class Pending(NamedTuple):
    """A task that has been started."""

    task: Any
    answer: Future  # of `_answer`

    def result(self) -> Any:
        try:
            result, error = self.answer.result()
        except (ShardfeedError, WorkerLost):
            raise
        except Exception as lost:  # one of Ray's
            raise WorkerLost(self.task, str(lost).strip().rpartition("\n")[2]) from lost
        if error:
            raise error
        return result


class WorkerGroup(ABC):
    """The workers of a run. A task is the argument for their function, or a function itself."""

    count: int

    @abstractmethod
    def set_work(self, work: Callable[[Any], Any]) -> None:
        """Send the function for the tasks that follow."""

    @abstractmethod
    def submit(self, task: Any) -> Pending: ...

    @abstractmethod
    def close(self) -> None: ...

    def _most_pending(self) -> int:
        return 3 * self.count + 1

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Each task's result. An error from `tasks` comes after the results before it."""
        waiting: deque[Pending] = deque()
        tasks, failure = iter(tasks), None
        while True:
            try:
                task = next(tasks)
            except StopIteration:
                break
            except ShardfeedError as error:
                failure = error
                break
            waiting.append(self.submit(task))
            while len(waiting) >= self._most_pending():
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
        if failure:
            raise failure


def start_workers(count: int | None, ray: str | None) -> WorkerGroup:
    return _LocalWorkers(count or usable_cores()) if ray is None else _RayWorkers(count, ray)


@contextlib.contextmanager
def using_cluster(address: str) -> Iterator[None]:
    """Within the block, `run_parts` works on this Ray cluster."""
    with contextlib.closing(_RayWorkers(None, address)) as cluster:
        _clusters.append(cluster)
        try:
            yield
        except WorkerLost as lost:
            raise ShardfeedError(
                f"Every worker that took up a part of the index was lost ({lost.args[1]}). Check "
                "that every node has this release of shardfeed, and run the same command again."
            ) from lost
        finally:
            _clusters.pop()


def run_parts(
    work: Callable[[T], R],
    parts: Iterable[T],
    most_threads: int | None = None,
    least_threads: int = 1,
) -> Iterator[tuple[T, R]]:
    """Each part with its result, in order. Parts begin in order too, and only a few run ahead.

    They run on a thread for each core, or else on the cluster in use. With `most_threads`, they
    always stay in this process. `least_threads` is for work that waits on storage.
    """
    parts = iter(parts)
    first = [*islice(parts, 2)]
    if len(first) < 2:  # a mix may have thousands of small sources
        yield from ((part, work(part)) for part in first)
        return
    with contextlib.ExitStack() as stack:
        if _clusters and not most_threads:
            workers = _clusters[-1]
        else:
            count = max(least_threads, min(usable_cores(), most_threads or sys.maxsize))
            workers = stack.enter_context(contextlib.closing(_ThreadWorkers(count)))
        workers.set_work(work)
        begun: deque[T] = deque()

        def tasks() -> Iterator[T]:
            for part in chain(first, parts):
                begun.append(part)
                yield part

        for result in workers.map(tasks()):
            yield begun.popleft(), result


def usable_cores() -> int:
    """How many this process may run on."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # A container sees all of its host's cores, but has memory only for its share of them.
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, -(-quota // period))
    return cores


class _ThreadWorkers(WorkerGroup):
    """Threads of this process, for work that releases the GIL."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="shardfeed-index")

    def set_work(self, work: Callable[[Any], Any]) -> None:
        self._work = work

    def submit(self, task: Any) -> Pending:
        return Pending(task, self._threads.submit(self._answer, task))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _answer(self, task: Any) -> tuple[Any, Exception | None]:
        try:
            return self._work(task), None
        except Exception as error:
            return None, error


class _LocalWorkers(WorkerGroup):
    """Helper processes on this machine, each fed by a thread."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._running = contextlib.ExitStack()

    def set_work(self, work: Callable[[Any], Any]) -> None:
        self.close()
        self._threads = ThreadPoolExecutor(self.count, thread_name_prefix="shardfeed-prepare")
        self._processes = ProcessPool(functools.partial(_answer, pickle.dumps(work)), self.count)
        self._running.callback(self._threads.shutdown, cancel_futures=True)
        self._running.callback(self._processes.close)  # first, which ends the calls under way

    def submit(self, task: Any) -> Pending:
        return Pending(task, self._threads.submit(self._processes.call, task))

    def close(self) -> None:
        self._running.close()


_unpickled = functools.lru_cache(maxsize=1)(pickle.loads)


def _answer(work: bytes, task: Any) -> tuple[Any, Exception | None]:
    try:
        return task() if callable(task) else _unpickled(work)(task), None
    except (ShardfeedError, OSError) as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


class _RayWorkers(WorkerGroup):
    """Ray tasks of one core each. Ray runs again those whose worker or node is lost."""

    def __init__(self, count: int | None, address: str) -> None:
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
        self._limit = count
        self.count = count or self._cores()
        self._submitted = 0
        self._function = ray.remote(num_cpus=1, max_retries=ATTEMPTS + 2)(_answer)

    def set_work(self, work: Callable[[Any], Any]) -> None:
        self._work = self._ray.put(pickle.dumps(work))

    def submit(self, task: Any) -> Pending:
        self._submitted += 1
        if self._submitted % 64 == 0:  # clusters grow and shrink
            self.count = self._limit or self._cores()
        return Pending(task, self._function.remote(self._work, task).future())

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()

    def _most_pending(self) -> int:
        return self._limit or super()._most_pending()

    def _cores(self) -> int:
        return max(int(self._ray.cluster_resources().get("CPU", 0)), 1)
