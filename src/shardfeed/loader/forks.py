"""Holds a fork back until no thread is planning or making a batch in Python.

The child would wait forever on any lock that such a thread held: a tokenizer's, or an import's.
"""

import os
import threading
import weakref

PATIENCE = 10  # seconds: user code that hangs must not hang a fork or an exit too

process = os.getpid()  # kept up to date, as asking for it is a system call

_locks: set[weakref.ref] = set()
_held: dict[int, list["threading.RLock"]] = {}  # by forking thread


def new_lock() -> "threading.RLock":
    """For a thread to hold while it runs user code or a library."""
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
    global process
    process = os.getpid()
    _locks.clear()
    _held.clear()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_forget)
