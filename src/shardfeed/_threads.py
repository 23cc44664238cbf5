"""Streams of work on threads, for building indexes. Arrow and NumPy release the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shardfeed._workers import run_parts

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # each holds some items, and more would wait for the stages that run in order
_PIECE = 1 << 17


def thread_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="shardfeed-index")


def pieces(length: int) -> Iterator[slice]:
    """Stretches of rows that are small enough for every thread to hold one."""
    return (slice(start, min(start + _PIECE, length)) for start in range(0, length, _PIECE))


def ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items. A thread makes the next one while the caller works on the last."""
    with thread_pool(1) as pool:
        due = pool.submit(next, items, None)
        while (item := due.result()) is not None:
            due = pool.submit(next, items, None)
            yield item


def in_threads(work: Callable[[T], R], items: Iterable[T], least: int = 1) -> Iterator[R]:
    """`map` on a thread for each core up to 8, or on `least`, with few results in memory."""
    return (result for _, result in run_parts(work, items, _MOST_THREADS, least))
