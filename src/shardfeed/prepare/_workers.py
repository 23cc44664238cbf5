"""Runs one function over a stream of tasks, on this machine or on Ray, and keeps their order."""

import contextlib
import functools
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, ShardfeedError

_ATTEMPTS = 3
# Each worker has one core. Libraries' own threads would only fight over it.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}


class WorkerLost(Exception):
    """A task's worker died on every attempt. The arguments are the task and the cause."""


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
    """Child processes, started as they are needed, each fed by a thread.

    Unlike those of `multiprocessing`, they neither fork a process that has threads nor run the
    caller's script again; one that dies is replaced; and they end when their parent is killed.
    """

    def __init__(self, work: bytes, count: int) -> None:
        self._work = work
        self._count = count
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="shardfeed-prepare")
        self._children: list[subprocess.Popen] = []
        self._idle: queue.SimpleQueue[subprocess.Popen] = queue.SimpleQueue()
        self._closed = False

    def _submit(self, task: Any) -> Callable[[], Any]:
        return self._threads.submit(self._run, task).result

    def _window(self) -> int:
        return 3 * self._count + 1

    def _run(self, task: Any) -> Any:
        for _ in range(_ATTEMPTS):
            messages = [task]
            try:
                child = self._idle.get_nowait()
            except queue.Empty:
                child, messages = self._start(), [self._work, task]
            assert child.stdin is not None
            assert child.stdout is not None
            try:
                for message in messages:
                    pickle.dump(message, child.stdin)
                child.stdin.flush()
                result, error = pickle.load(child.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                status = child.wait()
                if self._closed:
                    break
                continue
            self._idle.put(child)
            if error:
                raise error
            return result
        raise WorkerLost(task, signal.strsignal(-status) if status < 0 else f"status {status}")

    def _start(self) -> subprocess.Popen:
        program = (
            "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "  # Ctrl-C
            f"sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        )
        child = subprocess.Popen(
            [sys.executable, "-c", program, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ONE_THREAD},
        )
        self._children.append(child)
        return child

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in self._children:
            child.kill()
        self._threads.shutdown()
        for child in self._children:
            child.kill()  # a thread may have started one since
            with contextlib.suppress(OSError), child:
                pass


def serve() -> None:
    """A local worker's life: unpickle the function, then answer tasks until the pipe closes."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not get among the answers
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        work = pickle.load(sys.stdin.buffer)
        while True:
            pickle.dump(_answer(work, pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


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
        self._function = ray.remote(num_cpus=1, max_retries=_ATTEMPTS + 2)(_answer)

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
