"""Makes requests for a forked process, such as a DataLoader's worker.

obstore's threads do not survive a fork and cannot be started again, so a request in the child
would wait for ever. The child starts a fresh interpreter instead, which lives as long as it does.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from shardfeed._errors import ConfigError, DataError

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"


class _Relay:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen | None = None
        self._idle: list[Connection] = []

    def call(self, method: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        try:
            line = self._line()
            line.send((method, arguments))
            result = line.recv()
        except (OSError, EOFError) as error:
            raise DataError(
                "The helper that reads remote files for this forked process has ended. "
                'Start workers with multiprocessing_context="spawn", which needs none.'
            ) from error
        self._idle.append(line)
        if isinstance(result, ConfigError):
            raise result
        return result

    def _line(self) -> Connection:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if self._process is None:
                self._control, theirs = socket.socketpair()
                with theirs:
                    command = [sys.executable, "-c", _START, *sys.path]
                    self._process = subprocess.Popen(command, stdin=theirs.fileno())
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            return Connection(ours.detach())


_relay: _Relay | None = None


def needed() -> bool:
    return _relay is not None


def call(method: Callable[..., Any], *arguments: object) -> Any:
    """Call a method of a picklable object in the helper."""
    return _relay.call(method, arguments) if _relay else method(*arguments)


def _after_fork() -> None:
    global _relay
    _relay = _Relay() if "obstore" in sys.modules else None


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_answer, args=[Connection(descriptors[0])], daemon=True).start()
    os._exit(0)


def _answer(line: Connection) -> None:
    owners = set()  # kept, so that their connections are used again
    while True:
        try:
            method, arguments = line.recv()
            owners.add(method.__self__)
            line.send(method(*arguments))
        except (OSError, EOFError):
            return
        except Exception as error:
            line.send(
                ConfigError(
                    f"A forked process cannot use these storage_options ({type(error).__name__}). "
                    "Define the credential provider in a module that can be imported."
                )
            )


os.register_at_fork(after_in_child=_after_fork)
