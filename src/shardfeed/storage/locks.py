"""Locks on files. They die with their process."""

import contextlib
import fcntl
import os
from typing import BinaryIO


def lock(path: str, how: int) -> BinaryIO:
    """Open a file, which is created if need be, and `flock` it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    stream = os.fdopen(descriptor, "r+b", buffering=0)
    try:
        fcntl.flock(stream, how)
    except BaseException:
        stream.close()
        raise
    return stream


def unlock(stream: BinaryIO) -> None:
    with contextlib.suppress(OSError), stream:
        fcntl.flock(stream, fcntl.LOCK_UN)  # closing is not enough where a fork holds a copy


def is_locked(path: str) -> bool:
    """Whether anyone holds a lock on the file, shared or exclusive."""
    try:
        with open(path, "r+b") as stream:  # NFS gives exclusive locks only to writers
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False
