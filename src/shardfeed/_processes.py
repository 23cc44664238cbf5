"""Helper processes that apply one function to tasks: for user code, `prepare` and remote reads.

Unlike the processes of `multiprocessing`, they neither fork a process that has threads nor run the
caller's script again. One that dies is replaced, and they end when their parent is killed.
loky would do much of this, but its results pass through one pipe: a batch of 16 MiB costs the
training process 38 ms of CPU there and 2.7 ms here, and a small one 0.4 ms against 0.02.
"""

import contextlib
import functools
import io
import marshal
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from shardfeed import _native
from shardfeed._errors import ConfigError, ShardfeedError

ATTEMPTS = 3  # at one task, each in a new process

_HEADER = struct.Struct("<QQ")  # the length of a pickle, and the number of buffers after it
_LARGE = 1 << 16  # bytes: an array this long is sent as it lies, and not copied into the pickle
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "  # Ctrl-C is the parent's
    f"sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*map(int, sys.argv[1:3]))"
)
# Each process has one core. Libraries' own threads would only compete for it.
_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)


class WorkerLost(Exception):
    """A task's process died on every attempt. The arguments are the task and the cause."""


class WorkerTraceback(Exception):
    """The traceback, as text, of an exception that was raised in another process."""


class SendableError:
    """Holds an exception so that it can be pickled, with its traceback, whatever its type."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        text = "".join(traceback.format_exception(self.error))
        try:
            pickled = dumps(self.error)
        except Exception:
            pickled = b""
        return _received_error, (pickled, repr(self.error), text)


def _received_error(pickled: bytes, summary: str, text: str) -> SendableError:
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(summary)
    error.__cause__ = WorkerTraceback(f"\n{text}")
    return SendableError(error)


class ProcessPool:
    """Up to `count` processes, started as they are needed. Any number of threads may call it.

    A process runs one task at a time, unless `concurrent`. It receives the next task and sends the
    last result meanwhile, so two calling threads per process keep it busy.
    """

    def __init__(self, work: Callable[[Any], Any], count: int, concurrent: bool = False) -> None:
        self.parent = os.getpid()
        self._setup = dumps(work), concurrent
        self._count = count
        self._lock = threading.Lock()
        # Tasks are tried again one at a time, or a fatal one would take its neighbour down again.
        self._retrying = threading.RLock()
        self._children: list[_Helper] = []
        self._closed = False

    def call(self, task: Any) -> Any:
        """Return `work(task)`, or raise what it raised."""
        with contextlib.ExitStack() as held:
            for _ in range(ATTEMPTS):
                child = self._least_busy(task)
                try:
                    result, failed = child.call(task)
                except _Disconnected:
                    cause = child.end()
                    held.enter_context(self._retrying)
                    continue
                finally:
                    with self._lock:
                        child.tasks -= 1
                if failed:
                    raise failed.error
                return result
        raise WorkerLost(task, cause)

    def close(self) -> None:
        """Kill the processes. Calls that are under way raise `WorkerLost`."""
        self._closed = True
        if self.parent == os.getpid():  # a forked child must leave its parent's helpers alone
            for child in self._children:
                child.end()

    def _least_busy(self, task: Any) -> "_Helper":
        with self._lock:
            children = self._children = [child for child in self._children if not child.ended]
            if not self._closed and len(children) < self._count and all(c.tasks for c in children):
                children.append(_Helper(self._setup))
            if self._closed:  # perhaps only since that process was started
                self.close()
                raise WorkerLost(task, "the pool was closed")
            child = min(children, key=lambda child: child.tasks)
            child.tasks += 1
            return child


class _Disconnected(Exception):
    """The process at the other end of a connection is gone."""


class _Helper:
    """One helper process, and a connection to it for each call that is under way."""

    def __init__(self, setup: tuple[bytes, bool]) -> None:
        self.tasks = 0
        self.ended = False
        self._unsent = [setup]  # the pickled function and `concurrent`
        self._lock = threading.Lock()
        self._idle: list[socket.socket] = []
        self._control, theirs = _socket_pair()
        with theirs:
            numbers = theirs.fileno(), os.getpid()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, [*numbers, *sys.path])],
                stdin=subprocess.DEVNULL,
                pass_fds=numbers[:1],
                env={**os.environ, **_ONE_THREAD},
            )

    def call(self, task: Any) -> tuple[Any, SendableError | None]:
        connection = self._connection()
        try:
            _send(connection, task)
            answer = _receive(connection)
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return answer

    def end(self) -> str:
        """Kill the process if it still runs, and say how it ended."""
        self.ended = True
        self._process.kill()
        status = self._process.wait()
        for connection in [self._control, *self._idle]:
            connection.close()
        return str(signal.strsignal(-status)) if status < 0 else f"status {status}"

    def _connection(self) -> socket.socket:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if self._unsent:
                _send(self._control, self._unsent.pop())
            ours, theirs = _socket_pair()
            with theirs:
                try:
                    socket.send_fds(self._control, [b"+"], [theirs.fileno()])
                except OSError as error:
                    ours.close()
                    raise _Disconnected from error
            return ours


def serve(descriptor: int, parent: int) -> None:
    """A helper process's life: answer each connection on a thread, until the parent is gone."""
    os.dup2(2, 1)  # what libraries print must not get into the parent's output
    _native.exit_with_parent(parent)  # a fork of the parent may hold the control socket open
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    with contextlib.suppress(_Disconnected, OSError):
        pickled, concurrent = _receive(control)
        work = _loaded(pickled)
        turn = contextlib.nullcontext() if concurrent else threading.Lock()
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            connection = socket.socket(fileno=descriptors[0])
            connection.set_inheritable(False)
            connection.setblocking(True)
            threading.Thread(target=_answer, args=[connection, work, turn], daemon=True).start()
    os._exit(0)


def _loaded(pickled: bytes) -> Callable[[Any], Any]:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        problem = ConfigError(
            f"A worker process cannot load the code and data that it was sent: {error!r}. Define "
            "them in a module that can be imported, or use no workers."
        )
        problem.__cause__ = error

    def refuse(task: Any) -> Any:
        raise problem

    return refuse


def _answer(connection: socket.socket, work: Callable[[Any], Any], turn: Any) -> None:
    with connection, contextlib.suppress(_Disconnected):
        while True:
            try:
                task = _receive(connection)
                with turn:
                    result = work(task)
                _send(connection, (result, None))
            except _Disconnected:
                raise
            except BaseException as error:
                _send(connection, (None, SendableError(error)))


def dumps(value: Any, buffer_callback: Any = None) -> bytes:
    """Pickle a value, with the code of any function or class that a new process cannot import."""
    stream = io.BytesIO()
    _code_pickler()(stream, 5, buffer_callback=buffer_callback).dump(value)
    return stream.getvalue()


@functools.cache
def _code_pickler() -> type[pickle.Pickler]:
    import cloudpickle

    class CodePickler(cloudpickle.Pickler):
        """Extends cloudpickle's treatment of `__main__` to modules that were loaded by path."""

        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, CodeType):  # cloudpickle drops the file's name from tracebacks
                return marshal.loads, (marshal.dumps(item),)
            if isinstance(item, FunctionType | type) and not _can_import(item.__module__):
                cloudpickle.register_pickle_by_value(sys.modules[item.__module__])
            return super().reducer_override(item)

    return CodePickler


@functools.cache
def _can_import(name: str) -> bool:
    """False for a module of Python source that no finder can find. cloudpickle sees to __main__."""
    source = str(getattr(sys.modules.get(name), "__file__", ""))
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    found = (finder.find_spec(str(name).partition(".")[0], None) for finder in finders)
    return name == "__main__" or not source.endswith(".py") or any(found)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    return pair


def _send(connection: socket.socket, value: Any) -> None:
    buffers: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _LARGE:
            buffers.append(buffer.raw())
        return buffer.raw().nbytes < _LARGE

    try:
        try:
            pickled = pickle.dumps(value, 5, buffer_callback=is_small)  # many times quicker
        except (AttributeError, pickle.PicklingError):
            buffers.clear()
            pickled = dumps(value, is_small)
    except ShardfeedError:
        raise
    except Exception as error:
        raise ConfigError(
            f"A value cannot be sent to or from a worker process: {error!r}. Use values that can "
            "be pickled, or no workers."
        ) from error
    head = _HEADER.pack(len(pickled), len(buffers)) + struct.pack(
        f"<{len(buffers)}Q", *map(len, buffers)
    )
    try:
        for part in (memoryview(head + pickled), *buffers):
            connection.sendall(part, getattr(socket, "MSG_NOSIGNAL", 0))
    except OSError as error:
        raise _Disconnected from error


def _receive(connection: socket.socket) -> Any:
    def read(size: int) -> memoryview:
        left = whole = np.empty(size, np.uint8).data
        while len(left):
            try:
                count = connection.recv_into(left, 0, socket.MSG_WAITALL)
            except OSError as error:
                raise _Disconnected from error
            if not count:
                raise _Disconnected
            left = left[count:]
        return whole

    length, count = _HEADER.unpack(read(_HEADER.size))
    body = read(8 * count + length)
    buffers = [read(size) for size in struct.unpack_from(f"<{count}Q", body)]
    return pickle.loads(body[8 * count :], buffers=buffers)
