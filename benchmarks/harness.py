"""What the benchmarks share: fair timing, memory, a cold cache, and a verdict on each target."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median


def rates(
    contenders: Mapping[str, Callable[[], float]],
    seconds: float = 0.4,
    rounds: int = 5,
    cached: Sequence[str | os.PathLike[str]] = (),
) -> dict[str, float]:
    """Each contender's median work a second. A call does some work and returns its amount.

    The contenders take turns, so that a busy moment of the machine hits them alike. A first round
    warms them up, and is not counted. The files in `cached` are in the page cache for each turn.
    """
    os.sync()  # or writing out the data would take a core
    measured: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            warm(cached)
            done, start = 0.0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                done += work()
            measured[name].append(done / elapsed)
    return {name: median(values[1:]) for name, values in measured.items()}


def memory_mib(field: str = "RssAnon", pid: int | str = "self") -> float:
    """A line of the process's status: RssAnon is its private memory, VmHWM its peak."""
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field + ":")) / 1024


def warm(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Read files into the page cache. Some kernels drop idle pages even with memory to spare."""
    buffer = bytearray(1 << 18)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Drop files from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def figure(
    what: str,
    value: float,
    unit: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print a measurement and, if it has a target, whether it meets it."""
    verdict = ""
    if at_least is not None:
        verdict = f"{'meets' if value >= at_least else 'MISSES'} the target of {at_least:g} or more"
    if at_most is not None:
        verdict = f"{'meets' if value <= at_most else 'MISSES'} the target of {at_most:g} or less"
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    print(f"{what:<64} {number:>10} {unit:<12} {verdict}".rstrip(), flush=True)
