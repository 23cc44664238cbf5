"""Whole-batch kernels. Private."""

from collections.abc import Sequence
from typing import Annotated

import numpy
from numpy.typing import NDArray


def available_isas() -> list[str]:
    """This machine's instruction sets, best first."""

def use_isa(name: str) -> None:
    """Make every kernel use this instruction set."""

def map_file(path: str) -> Annotated[NDArray[numpy.uint8], dict(shape=(None,), writable=False)]:
    """A file's bytes, mapped read-only."""

class FileTable:
    """Files, as they were when the data was opened."""

    def __init__(self, paths: Sequence[str], sizes: Sequence[int], mtimes_ns: Sequence[int]) -> None: ...

class Ranges:
    """
    Byte ranges of a table's files. Where staged_at[i] is not negative, range i is taken from that place in staged instead.
    """

    def __init__(self, table: FileTable, file: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], offset: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], size: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], staged: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)] | None = None, staged_at: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)] | None = None) -> None: ...

class Job:
    """The reading of one batch."""

    def wait(self) -> None:
        """Finish the job, here if no worker has begun it, and raise its error."""

    @property
    def done(self) -> bool: ...

    @property
    def used(self) -> int:
        """The batch's tokens or frames, padding aside."""

    @property
    def capacity(self) -> int:
        """The batch's tokens or frames, padding included."""

class Workers:
    """Threads that run jobs and never take the GIL."""

    def __init__(self, threads: int) -> None: ...

    def submit(self, job: Job) -> None: ...

    def close(self) -> None: ...
