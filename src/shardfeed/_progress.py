"""Progress of long jobs: a bar on a terminal, and otherwise a line now and then."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

_FIRST_LINE = 5.0  # seconds; each pause is twice the last
_LONGEST_PAUSE = 60.0


@contextmanager
def heartbeat(describe: Callable[[], str], on_terminal: bool = True) -> Iterator[None]:
    """While the block lasts, write what `describe` says to stderr now and then."""
    ended, began = threading.Event(), time.monotonic()

    def speak() -> None:
        pause = _FIRST_LINE
        while not ended.wait(pause):
            who, taken = f"{socket.gethostname()}:{os.getpid()}", _clock(time.monotonic() - began)
            with suppress(OSError, ValueError):  # stderr is closed
                sys.stderr.write(f"shardfeed [{who}, {taken}]: {describe()}\n")
                sys.stderr.flush()
            pause = min(2 * pause, _LONGEST_PAUSE)

    if sys.stderr is None or (sys.stderr.isatty() and not on_terminal):
        yield
        return
    thread = threading.Thread(target=speak, name="shardfeed-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def progress(title: str, total: int | None, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
    """Show rate and time left on stderr. Yields `advance(amount)`."""
    show = _bar if sys.stderr is not None and sys.stderr.isatty() else _lines
    with show(title, total, unit) as advance:
        yield advance


@contextmanager
def _lines(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    done, began = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    def describe() -> str:
        if not total or not done:
            return f"{title}: {done:,} {f'of {total:,} ' if total else ''}{unit}"
        left = _clock((time.monotonic() - began) * max(0, total - done) / done)
        return f"{title}: {done:,} of {total:,} {unit} ({done / total:.0%}), about {left} left"

    with heartbeat(describe):
        yield advance


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))


@contextmanager
def _bar(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    from rich import progress as bars
    from rich.console import Console

    class Rate(bars.ProgressColumn):
        """The speed, in the job's own unit."""

        def render(self, task: bars.Task) -> str:
            return f"{task.speed or 0:,.0f} {unit}/s"

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TransferSpeedColumn() if unit == "bytes" else Rate(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)
