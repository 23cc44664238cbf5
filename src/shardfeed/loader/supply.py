"""Makes a loader's batches and counts them. It owns the loader's threads and processes."""

import copy
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from shardfeed._checks import LARGEST, flag, integer, optional_integer
from shardfeed._errors import BadSampleError, warn
from shardfeed.datasets.base import Dataset
from shardfeed.datasets.batches import BadRow, Batch, Batcher, Call, Rows, no_user_code
from shardfeed.datasets.collation import unscored
from shardfeed.datasets.user_code import stand_ins
from shardfeed.loader.devices import checked_device, delivery_to
from shardfeed.loader.pipeline import Concurrency, Pipeline, Planner, Restart
from shardfeed.loader.run import Mark
from shardfeed.loader.steps import Steps
from shardfeed.loader.threads import Threads, UserCodeRunner

# A run stops once bad samples exceed both of these, as something larger than a sample is wrong.
_MOST_SAMPLES = 100
_MOST_SHARE = 0.01


class Supply:
    """Gives the batch at any mark, and reads ahead on the guess that the next step follows.

    It keeps no position of its own: asked for another mark, it starts a new pipeline there. A copy
    or a pickle has the same settings, counters of its own, and none of the threads.
    """

    def __init__(
        self,
        sources: Mapping[str, Dataset],
        device: Any,
        prefetch: int | None,
        threads: int | None,
        workers: int,
        skip_bad: bool,
    ) -> None:
        self.device = checked_device(device)
        self.concurrency = _checked_concurrency(prefetch, threads, workers)
        self.counters = Counters()
        self.skipped_rows: list[int] = []  # of the last batch that had bad ones
        self.horizon = 0  # the position at which the order is expected to change, if still ahead
        self._skip_bad = flag("skip_bad", skip_bad)
        self._sizes = [(name, len(source)) for name, source in sources.items()]
        self._running = _Running()
        weakref.finalize(self, self._running.close)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "counters": copy.copy(self.counters), "_running": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _running=_Running())
        weakref.finalize(self, self._running.close)

    def take(self, steps: Steps, batcher: Batcher, mark: Mark, endless: bool) -> tuple[Batch, Mark]:
        """The batch of the step that begins at `mark`, and the mark after that step."""
        asked, counters = perf_counter(), self.counters
        while True:
            pipeline = self._running.pipeline
            try:
                if (
                    pipeline is None
                    or pipeline.mark != mark
                    or pipeline.planner.steps is not steps
                    or pipeline.planner.endless != endless
                    or pipeline.threads.forked
                    or mark.position >= pipeline.planner.end
                ):
                    pipeline = self._start(steps, batcher, mark, endless)
                (sent, used, capacity, excluded), step, bad = pipeline.take()
                batch = pipeline.delivery.receive(sent)
                if bad:
                    rows, bad_rows = bad
                    skipped = self._admit(rows, bad_rows, read=counters.samples + step.rows)
                    batch = self._completed(batch, batcher, rows, len(bad_rows))
                    counters.bad_samples += skipped
                break
            except Restart:
                self.stop()
            except BaseException:
                self.stop()
                raise
        counters.batches += 1
        counters.samples += step.rows
        counters.dropped += step.dropped
        counters.used += used
        counters.capacity += capacity
        counters.excluded += excluded
        counters.waited += perf_counter() - asked
        return batch, step.after

    def read(self, batcher: Batcher, rows: Rows) -> Batch:
        """The batch of one step's rows, made now and left out of the counters."""
        started = batcher.run(rows, self._call(batcher))
        if bad_rows := started.bad_rows():
            self._admit(rows, bad_rows)
        return self._completed(self._delivered(started.finish()), batcher, rows, len(bad_rows))

    def stop(self) -> None:
        """Stop reading ahead. Python threads and worker processes stay for the next pipeline."""
        self._running.stop()

    def close(self) -> None:
        """End all threads and processes, and free the buffers."""
        self._running.close()

    def _start(self, steps: Steps, batcher: Batcher, mark: Mark, endless: bool) -> Pipeline:
        self.stop()
        self.counters.since = self.counters.since or perf_counter()
        delivery, call = delivery_to(self.device), self._call(batcher)
        own, end = self.concurrency, self.horizon if mark.position < self.horizon else LARGEST
        if not endless and batcher.files.costly:  # a loop's next epoch may never come
            end = min(end, steps.run.epochs.around(mark.position).stop)
        if mark.position < self.horizon <= steps.end_of(mark, endless):
            own = own._replace(prefetch=0)  # threads would only delay a single step
        planning = self._running.take_threads("shardfeed-plan", min(own.prefetch, 1))
        working = self._running.take_threads("shardfeed-python", own.python_threads(batcher))
        planner = Planner(steps, batcher, mark, endless, end, planning)
        pipeline = Pipeline(planner, mark, delivery, own, call, working)
        self._running.pipeline = pipeline
        return pipeline

    def _delivered(self, batch: Batch) -> Batch:
        delivery = delivery_to(self.device)
        delivered = delivery.receive(delivery.send(batch))
        delivery.close()
        return delivered

    def _admit(self, rows: Rows, bad_rows: Sequence[BadRow], read: int = 0) -> int:
        """Apply `skip_bad`: warn of each bad sample of a step and return their number, or raise.

        `read` counts this rank's samples up to the step's end. Without it, as for a batch that is
        only looked at, there is no limit. A filler row only repeats a sample, which is reported in
        the row where it is real.
        """
        real = [bad for bad in bad_rows if rows.sample_ids[bad.row] >= 0]
        total = self.counters.bad_samples + len(real)
        for bad in real:
            name, _ = self._sizes[rows.source_ids[bad.row]]
            sample = f"sample {rows.sample_ids[bad.row]} of the source {name!r}"
            repair = f"After repairing the data, resume with load_state_dict(changed=[{name!r}])."
            if not self._skip_bad:
                raise BadSampleError(
                    f"{bad.message} To go on with {sample} as an unscored row, pass skip_bad=True "
                    f"to the Loader. {repair}"
                ) from bad.cause
            if read and total > max(_MOST_SAMPLES, _MOST_SHARE * read):
                raise BadSampleError(
                    f"{total:,} of the {read:,} samples that this rank has read are bad, and "
                    f"skip_bad stops past {_MOST_SAMPLES} and {_MOST_SHARE:.0%}. The latest is "
                    f"{sample}: {bad.message} {repair}"
                ) from bad.cause
            warn(f"Skipping {sample}, whose row is not scored. {bad.message}")
        self.skipped_rows = [bad.row for bad in bad_rows]
        return len(real)

    def _completed(self, batch: Batch, batcher: Batcher, rows: Rows, bad_rows: int) -> Batch:
        """If every row is bad, no map has added its keys: they get blanks like a good row's."""
        if bad_rows < len(rows.sample) or batcher.user_code is None or batcher.only_user_code:
            return batch
        for row in stand_ins(rows, self._sizes[rows.source[0]][1]):
            started = batcher.run(row, self._call(batcher))
            if not started.bad_rows():
                blanks = {
                    key: np.zeros((bad_rows, *value.shape[1:]), value.dtype)
                    if isinstance(value, np.ndarray)
                    else [None] * bad_rows
                    for key, value in started.finish().items()
                    if key not in batch
                }
                return batch | self._delivered(unscored(blanks))
        return batch

    def _call(self, batcher: Batcher) -> Call:
        if batcher.user_code is None:
            return no_user_code
        runner = self._running.runner
        if runner is None or runner.process != os.getpid():
            runner = UserCodeRunner(batcher.user_code, self.concurrency.workers)
            self._running.runner = runner
        return runner


class _Running:
    """The threads and processes of a `Supply`, held apart so that its finalizer can end them."""

    def __init__(self) -> None:
        self.pipeline: Pipeline | None = None
        self.runner: UserCodeRunner | None = None
        self._idle: dict[str, Threads] = {}  # between two pipelines

    def take_threads(self, name: str, count: int) -> Threads:
        kept = self._idle.pop(name, None)
        if kept and kept.count == count and not (kept.closed or kept.forked):
            return kept
        return Threads(name, count)

    def stop(self) -> None:
        pipeline, self.pipeline = self.pipeline, None
        if pipeline:  # only now, as a Ctrl-C may cut it short
            pipeline.close()
            self._idle = {one.name: one for one in (pipeline.planner.threads, pipeline.threads)}

    def close(self) -> None:
        runner, self.runner = self.runner, None
        if self.pipeline:
            self.pipeline.cancel()
        if runner:  # first, so that no thread is left waiting for a process
            runner.close()
        self.stop()
        for threads in [*self._idle.values()]:
            threads.close()


def default_threads() -> int:
    """Enough to hide a disk's latency, and few enough for a node's ranks to share its cores.

    One core is left to the training thread, which reads batches too when it would have to wait.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(4, (cores or 1) - 1))


def _checked_concurrency(prefetch: int | None, threads: int | None, workers: int) -> Concurrency:
    workers = integer("workers", workers, 0, 512)
    threads = optional_integer("threads", threads, 0, 1024)
    threads = default_threads() if threads is None else threads
    prefetch = optional_integer("prefetch", prefetch, 0, 65536)
    prefetch = max(4, threads, 2 * workers) if prefetch is None else prefetch
    return Concurrency(prefetch, threads, workers)


@dataclass(slots=True)
class Counters:
    """Totals for this rank, since its loader was made."""

    batches: int = 0
    samples: int = 0
    used: int = 0  # tokens or frames
    capacity: int = 0  # those and the padding
    excluded: int = 0  # tokens or utterances
    dropped: int = 0
    bad_samples: int = 0
    waited: float = 0.0
    since: float = 0.0  # when the first batch was asked for

    def summary(self, unit: str) -> dict[str, float]:
        seconds = perf_counter() - self.since if self.batches else float("inf")
        return {
            "batches": self.batches,
            "samples": self.samples,
            unit: self.used,
            "batches_per_second": self.batches / seconds,
            f"{unit}_per_second": self.used / seconds,
            "padding": 1 - self.used / self.capacity if self.capacity else 0.0,
            "wait_seconds": self.waited,
            "wait_share": self.waited / seconds,
            "dropped_samples": self.dropped,
            "bad_samples": self.bad_samples,
            "excluded": self.excluded,
        }
