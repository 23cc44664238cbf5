"""Measures a loader's speed, start-up and memory."""

import resource
import sys
from contextlib import suppress
from time import perf_counter
from typing import Any

from shardfeed import _native
from shardfeed.inspection.target import Target
from shardfeed.loader.loader import cursor_of, supply_of


def measure_speed(target: Target, seconds: float) -> dict[str, Any]:
    device = target.overrides.get("device")  # not a config's, which may name a GPU elsewhere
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
