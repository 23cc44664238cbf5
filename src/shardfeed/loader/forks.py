"""Holds a fork back until no thread is planning batches.

The child would wait for good on any lock that such a thread held: a tokenizer's, or an import's.
"""

import os
import threading
import weakref

_PATIENCE = 10  # seconds: a tokenizer that hangs must not hang the parent too

_locks: set[weakref.ref] = set()
_held: dict[int, list["threading.RLock"]] = {}  # by forking thread


def new_lock() -> "threading.RLock":
    """For a thread to hold while it plans."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _hold() -> None:
    held = _held[threading.get_ident()] = []
    for reference in _locks.copy():
        if (lock := reference()) and lock.acquire(timeout=_PATIENCE):
            held.append(lock)


def _release() -> None:
    for lock in _held.pop(threading.get_ident(), ()):
        lock.release()


def _forget() -> None:
    _locks.clear()
    _held.clear()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_forget)
