"""Measures a loader: its padding and shuffle for `report`, and its speed for `bench`."""

import resource
import sys
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed.datasets.batches import Rows
from shardfeed.datasets.inspector import Entry, Facts
from shardfeed.inspection.contents import Contents
from shardfeed.inspection.summary import summarize
from shardfeed.inspection.target import Target
from shardfeed.inspection.verify import label_findings
from shardfeed.loader.loader import cursor_of, supply_of

_MEASURED_STEPS = 120
_MEASURED_TOKENS = 1 << 25
_MEASURED_SECONDS = 4 * 3600
_DOTS = 2500


class Scatter(NamedTuple):
    """Some samples of a run: when each is drawn, and where it is stored."""

    position: np.ndarray
    source: np.ndarray
    place: np.ndarray  # how far through its source each sample lies, from 0 to 1


class Survey:
    """A summary of the data, and measurements of the run's padding, shuffle and labels."""

    def __init__(self, target: Target, steps: int | None, tokenizer: str | None) -> None:
        self.target = target
        self.facts, self.lengths = summarize(target, steps, tokenizer)
        self.contents = Contents(target, target.loader(**Contents.settings(target)), tokenizer)
        # With no other field, a batch of speech has its size from the lengths, and is not decoded.
        self._cursor = cursor_of(target.loader(fields="sample_ids", fold_to=None))
        self._route = self._cursor.route(True)
        self.samples: int = self.facts["run"]["samples"]

        drawn = self._cursor.run.timeline.counts(self.samples)
        self.by_share = sorted(self.contents.names, key=lambda name: -drawn.get(name, 0))
        self.padding, files = self._measure_batches()
        used, capacity = np.sum(self.padding, axis=0).tolist()
        self.facts["measured"] = {
            "steps": len(self.padding),
            "padding": 1 - used / capacity,
            "files_in_a_batch": float(np.mean(files)),
            "correlation_with_file_order": self._correlation(),
            "balance": self._balance(),
        }
        self.facts["labels"] = label_findings(target)

    def entries(self, step: int) -> list[Entry]:
        """What rank 0's batch holds, without any padding that was stored with it."""
        entries = self.contents.entries(self._rows(step))
        for entry in entries:
            pad = self.target.sources[entry["source"]].source.settings.get("stored_pad", False)
            if pad is not False:
                real = np.flatnonzero(self.contents.stored(entry).ids != pad)
                entry["length"] = int(real[-1]) + 1 if len(real) else 0
        return entries

    def usage(self, step: int) -> tuple[int, int]:
        """The length of rank 0's batch without its padding, and with it."""
        return self._usage_of(self._rows(step))

    def _rows(self, step: int) -> Rows:
        """Under a `global_batch_size`, those of an update's first batch."""
        return self._route.step(self._route.first_of(step)).rows(0)

    def _usage_of(self, rows: Rows) -> tuple[int, int]:
        job = self._cursor.feed.batcher.run(rows).job
        return job.used, job.capacity

    def scatter(self, end: int) -> Scatter:
        """Some positions before `end`, unevenly spaced: a stride could alias the mix's pattern."""
        count, run = min(end, _DOTS), self._cursor.run
        shifts = np.arange(count) * (5**0.5 - 1) / 2 % 1
        position = ((np.arange(count) + shifts) * (end / count)).astype(np.int64)
        source, drawn = run.timeline.draw(position)
        place = (run.shuffle.samples(source, drawn) + 0.5) / run.shuffle.sizes[source]
        return Scatter(position, source, place)

    def _correlation(self) -> float | None:
        """Between when a sample comes and where it is stored, over a pass of the main source."""
        shuffle, main = self._cursor.run.shuffle, self.contents.names.index(self.by_share[0])
        size = int(shuffle.sizes[main])
        if size < 200:  # chance would swamp it
            return None
        drawn = np.linspace(0, size - 1, min(size, 100_000)).astype(np.int64)
        return float(np.corrcoef(drawn, shuffle.samples(np.full_like(drawn, main), drawn))[0, 1])

    def _balance(self) -> Facts | None:
        """How much of the time the ranks' attention is busy, if they have packed rows to share."""
        step, costs = self._route.step(0), list[np.ndarray]()
        while step.world_size > 1 and len(costs) < _MEASURED_STEPS and step.position < self.samples:
            if (own := step.costs()) is None:
                break
            costs.append(own.astype(float))
            step = step.moved(step.accumulation)
        if not costs:
            return None
        work = np.array([own.sum(0).mean() for own in costs])
        by_update = np.array([own.sum(0).max() for own in costs])
        return {
            "busy": work.sum() / by_update.sum(),
            "busy_in_step": work.sum() / sum(own.max(1).sum() for own in costs),
            "each_update": (work / by_update).tolist(),
        }

    def _measure_batches(self) -> tuple[list[tuple[int, int]], list[int]]:
        """For rank 0's first steps: what each uses of its capacity, and how many files it reads."""
        run, batcher = self.facts["run"], self._cursor.feed.batcher
        count = min(_MEASURED_STEPS, run["steps"] or run["epoch_steps"] or 1)
        per_second = self.target.kind.units.per_second
        left = per_second * _MEASURED_SECONDS or _MEASURED_TOKENS
        padding, files = list[tuple[int, int]](), []
        step = self._route.step(0)
        while len(padding) < count and left > 0:
            rows, step = step.rows(0), step.moved(1)
            padding.append(self._usage_of(rows))
            files.append(len({piece.path for piece in batcher.explain(rows)}))
            left -= padding[-1][1]
        return padding, files


def measure_speed(target: Target, seconds: float) -> Facts:
    device = target.overrides.get("device")  # not a config's, which may name a GPU elsewhere
    target.overrides.setdefault("max_passes", None)  # it would stop the loader at the mix's size
    memory_before, began = _peak_memory(), perf_counter()
    target.assume_sizes()
    with target.loader(device=device) as loader:
        opened = perf_counter()
        batches = loader.stream()
        first = next(batches)
        start, before = perf_counter(), loader.stats()
        while perf_counter() - start < seconds:
            next(batches)
        elapsed, after = perf_counter() - start, loader.stats()

    unit = target.kind.units.length
    concurrency = supply_of(loader).concurrency
    count, units = after["batches"] - before["batches"], after[unit] - before[unit]
    return {
        "unit": unit,
        f"{unit}_per_second": units / elapsed,
        "batches_per_second": count / elapsed,
        "batches": count,
        "seconds": elapsed,
        "epochs": loader.position / len(target.data),
        "padding": after["padding"],
        "open_seconds": opened - began,
        "first_batch_seconds": start - began,
        "peak_memory_bytes": _peak_memory(),
        "added_memory_bytes": _peak_memory() - memory_before,
        "instruction_set": _native.available_isas()[0],
        "threads": concurrency.threads if concurrency.prefetch else 0,
        "fields": list(first),
        "batch_size": loader.batch_size,
        "frame_budget": target.config.loader.get("frame_budget"),
        "token_budget": target.config.loader.get("token_budget"),
        "seq_len": target.seq_len,
        "shuffle": cursor_of(loader).run.shuffle.kind,
        "device": device,
    }


def _peak_memory() -> int:
    with suppress(OSError), open("/proc/self/status") as status:  # getrusage counts the parent too
        for line in status:
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
