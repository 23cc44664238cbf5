"""shardfeed beside other loaders. `make bench` runs it; docs/performance/peers.md has the method.

A contender is a module of `peers.tokens` or `peers.speech` with:

    SETTINGS                          the keyword arguments that are worth trying
    convert(job)                      writes what it needs to `job.folder`, if it needs anything
    start(job, state, **settings)     a `Loop` from the beginning, or from a state
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

Batch = dict[str, Any]
Settings = dict[str, Any]


class Contender(NamedTuple):
    name: str
    module: str
    package: str | None  # whose version is recorded
    options: tuple[tuple[str, Any], ...] = ()  # added to each of the module's settings
    files_of: str | None = None  # the module whose converted files it reads, if not its own


class Job(NamedTuple):
    corpus: Path
    folder: Path
    rows: int = 0  # of a batch of tokens
    seq_len: int = 0


class Loop(NamedTuple):
    batches: Iterator[Batch]  # endless and shuffled
    state: Callable[[int], Any]  # the state now, given the number of batches taken


def grid(**choices: Iterable) -> list[Settings]:
    """Every combination of the choices."""
    return [dict(zip(choices, c, strict=True)) for c in itertools.product(*choices.values())]


def endless(epoch: Iterable) -> Iterator:
    while True:
        yield from epoch


def processes(workers: int) -> Settings:
    """The arguments that keep a DataLoader's workers busy, across epochs too."""
    if not workers:
        return {}
    return {"num_workers": workers, "persistent_workers": True, "prefetch_factor": 4}
