"""Progress of long jobs: a bar on a terminal, and otherwise a line now and then."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta

_FIRST_LINE = 5.0  # seconds; each pause is twice the last
_LONGEST_PAUSE = 60.0

_under_way: dict[Callable[[], str], int] = {}  # what describes each job, and the job's thread


@contextmanager
def repeating(act: Callable[[float], object], pause: float, longest: float = 0) -> Iterator[None]:
    """While the block lasts, a thread calls `act(seconds)`. The pauses double up to `longest`."""
    ended, began = threading.Event(), time.monotonic()

    def repeat(pause: float) -> None:
        while not ended.wait(pause):
            with suppress(OSError, ValueError):  # the file that it writes is closed or full
                act(time.monotonic() - began)
            pause = max(pause, min(2 * pause, longest))

    thread = threading.Thread(target=repeat, args=[pause], name="shardfeed-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def heartbeat(
    describe: Callable[[], str], on_terminal: bool = True
) -> AbstractContextManager[None]:
    """While the block lasts, write what `describe` says to stderr now and then."""

    def speak(seconds: float) -> None:
        who = f"{socket.gethostname()}:{os.getpid()}"
        sys.stderr.write(f"shardfeed [{who}, {_clock(seconds)}]: {describe()}\n")
        sys.stderr.flush()

    if sys.stderr is None or (sys.stderr.isatty() and not on_terminal):
        return nullcontext()
    return repeating(speak, _FIRST_LINE, _LONGEST_PAUSE)


@contextmanager
def progress(
    title: str, total: int | None, unit: str = "bytes", earlier: int = 0
) -> Iterator[Callable[[int], None]]:
    """Show rate and time left on stderr. Yields `advance(amount)`. A stopped run did `earlier`."""
    done, began = earlier, time.monotonic()

    def describe() -> str:
        if not total or done == earlier:
            return f"{title}: {done:,} {f'of {total:,} ' if total else ''}{unit}"
        left = _clock((time.monotonic() - began) * max(0, total - done) / (done - earlier))
        return f"{title}: {done:,} of {total:,} {unit} ({done / total:.0%}), about {left} left"

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if advance_bar:
            advance_bar(amount)

    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    with _bar(title, total, unit, earlier) if on_terminal else heartbeat(describe) as advance_bar:
        _under_way[describe] = threading.get_ident()
        try:
            yield advance
        finally:
            del _under_way[describe]


def progress_of(thread: int) -> str:
    """How far a thread is with its latest job, if it has one."""
    jobs = [describe for describe, owner in _under_way.copy().items() if owner == thread]
    return jobs[-1]() if jobs else ""


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))


@contextmanager
def _bar(title: str, total: int | None, unit: str, done: int) -> Iterator[Callable[[int], None]]:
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
        task = bar.add_task(title, total=total, completed=done)
        yield lambda amount: bar.advance(task, amount)
