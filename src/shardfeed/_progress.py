"""One progress bar for all long jobs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(title: str, total: int | None, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
    """Show rate and time left on stderr, if it is a terminal. Yields `advance(amount)`."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return

    from rich import progress as bars
    from rich.console import Console

    class Rate(bars.ProgressColumn):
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
