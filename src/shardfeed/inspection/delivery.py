"""Checks that batches reach a busy device intact, and measures how long it waits for them."""

from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from shardfeed._checks import import_extra
from shardfeed.datasets.inspector import Facts
from shardfeed.inspection.target import Target
from shardfeed.loader.devices import checked_device

_ROUND = 16  # steps that the host may run ahead of the device, before their batches are compared
_SIDE = {"cuda": 2048, "cpu": 128}  # of the matrices whose products stand in for a model


class _DeviceClock:
    """Marks moments in a device's own time, without making the host wait for it."""

    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device = torch, device

    def mark(self) -> Any:
        if self._device.type != "cuda":
            return perf_counter()
        event = self._torch.cuda.Event(enable_timing=True)
        event.record(self._torch.cuda.current_stream(self._device))
        return event

    def seconds(self, start: Any, end: Any) -> float:
        if self._device.type != "cuda":
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000


def check_delivery(target: Target, device_name: str, steps: int, step_seconds: float) -> Facts:
    torch, device = import_extra("torch", "torch"), checked_device(device_name)
    clock, side = _DeviceClock(torch, device), _SIDE.get(device.type, _SIDE["cpu"])
    matrix = torch.ones(side, side, device=device)

    def work(products: int) -> Any:
        for _ in range(products):
            matrix @ matrix
        return clock.mark()

    products = max(1, round(step_seconds * 8 / clock.seconds(work(2), work(8))))
    target.overrides.setdefault("max_passes", None)
    target.assume_sizes()
    wrong, waited, total = list[Facts](), 0.0, 0.0
    with target.loader(device=device) as loader, target.loader(prefetch=0) as plain:
        batches = loader.stream()
        next(batches)  # start-up is `bench`'s to measure
        for first in range(1, steps + 1, _ROUND):
            taken, end = {}, work(products)
            for step in range(first, min(first + _ROUND, steps + 1)):
                began, batch, ready = clock.mark(), next(batches), clock.mark()
                end = work(products)
                # Read last, and then let go, as a step does: memory that is reused too soon shows.
                copies = {key: one.clone() for key, one in _tensors(batch, torch.Tensor)}
                taken[step] = began, ready, end, copies
                del batch
            for step, (began, ready, end, copies) in taken.items():
                waited += clock.seconds(began, ready)
                total += clock.seconds(began, end)
                wrong += [
                    {"step": step, "field": key}
                    for key, expected in _tensors(plain.batch(step), np.ndarray)
                    if key in copies and not np.array_equal(copies[key].cpu(), expected)
                ]
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "steps": steps,
        "wrong": wrong,
        "step_seconds": total / steps,
        "wait_seconds": waited / steps,
    }


def _tensors(value: Any, kind: type, name: str = "") -> Iterator[tuple[str, Any]]:
    """A batch's arrays of one kind, by name, also from its lists and dicts."""
    if isinstance(value, kind):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, one in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(one, kind, f"{name}[{key}]" if name else str(key))
