"""Hands a batch's arrays over as NumPy arrays, or as tensors on a device."""

import functools
import os
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardfeed import _native
from shardfeed._buffers import aligned_bytes
from shardfeed._checks import import_extra
from shardfeed._display import byte_size
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Batch

_PLAIN = frozenset([int, bool])


class Delivery:
    """NumPy arrays. A batch is `sent` as early as it can be, and `received` when it is due."""

    copies_ahead = False

    def allocate(self, size: int) -> np.ndarray:
        try:
            return aligned_bytes(size)
        except MemoryError:
            raise ConfigError(
                f"There is no memory for another batch of {byte_size(size)}. Make batches smaller "
                "or narrower, lower prefetch, or keep fewer of them alive."
            ) from None

    def send(self, batch: Batch) -> Any:
        return batch

    def send_bundle(self, bundle: _native.GatherBundle) -> list[tuple[Any, ...]]:
        """Send each batch of a finished bundle. Each comes with its job's counts."""
        return [(self.send(batch), *counts) for batch, *counts in bundle.batches()]

    def receive(self, sent: Any) -> Batch:
        return sent

    def close(self) -> None:
        pass


class _Tensors(Delivery):
    """Tensors: over the same memory on the CPU, or else copied to the device at once."""

    def __init__(self, torch: Any, device: Any) -> None:
        self._torch = torch
        self._move = None if device.type == "cpu" else lambda tensor: tensor.to(device)

    def send(self, batch: Batch) -> Any:
        if self._move is None and type(batch) is dict:  # the usual batch, in a third less time
            tensors, share = {}, self._torch.from_numpy
            try:
                for key, value in batch.items():
                    tensors[key] = value if type(value) in _PLAIN else share(value)
            except (TypeError, ValueError):  # it holds more than numeric arrays
                pass
            else:
                return tensors
        return _converted(batch, self._torch, self._move)

    def send_bundle(self, bundle: _native.GatherBundle) -> list[tuple[Any, ...]]:
        if self._move is None:
            return bundle.batches(self._torch.from_numpy)
        return super().send_bundle(bundle)


class _Cuda(Delivery):
    """Tensors copied from pinned buffers on a side stream, while the GPU works on the last step."""

    copies_ahead = True

    def __init__(self, torch: Any, device: Any) -> None:
        self._torch = torch
        self._device = device
        self._stream = _side_stream(torch, device, os.getpid())
        self._copying: deque[tuple[Any, Batch]] = deque()  # keeps buffers out of the pool

    def allocate(self, size: int) -> np.ndarray:
        with self._torch.cuda.device(self._device):  # or pinning would make a context on GPU 0
            pinned = self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)
        return np.asarray(pinned.numpy())

    def send(self, batch: Batch) -> Any:
        while self._copying and self._copying[0][0].query():
            self._copying.popleft()
        tensors = []

        def copy(tensor: Any) -> Any:
            tensors.append(tensor.to(self._device, non_blocking=True))
            return tensors[-1]

        # Leaving a stream restores that of the current device, which would make a context on GPU 0.
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
            on_device = _converted(batch, self._torch, copy)
            copied = self._stream.record_event()
        self._copying.append((copied, batch))
        return on_device, tensors, copied

    def receive(self, sent: Any) -> Batch:
        on_device, tensors, copied = sent
        stream = self._torch.cuda.current_stream(self._device)
        stream.wait_event(copied)
        for tensor in tensors:  # or the side stream could reuse its memory under a running kernel
            tensor.record_stream(stream)
        return on_device

    def close(self) -> None:
        while self._copying:
            self._copying.popleft()[0].synchronize()


@functools.cache
def _side_stream(torch: Any, device: Any, process: int) -> Any:
    """One for each device. PyTorch deals streams from a pool of 32, which others use too."""
    with torch.cuda.device(device):
        return torch.cuda.Stream(device)


def checked_device(device: object) -> Any:
    """None, or a `torch.device` that this process has."""
    if device is None:
        return None
    torch = import_extra("torch", "torch")
    try:
        checked = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(
            f"device={device!r} is not a device ({error}). Use None, 'cpu' or 'cuda'."
        ) from error
    if checked.type == "cuda" and (checked.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"device={device!r} was asked for, but PyTorch finds {torch.cuda.device_count()} GPUs. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use device='cpu'."
        )
    if checked.type not in ("cpu", "cuda"):
        try:
            torch.empty(0, device=checked)
        except Exception as error:  # each backend has its own type
            cause = str(error).partition("\n")[0][:200]
            raise ConfigError(
                f"device={device!r} was asked for, but PyTorch cannot use it here ({cause}). "
                "Use None, 'cpu' or a device that this machine has."
            ) from error
    return checked


def delivery_to(device: Any) -> Delivery:
    if device is None:
        return Delivery()
    torch = import_extra("torch", "torch")
    if device.type != "cuda":
        return _Tensors(torch, device)
    index = torch.cuda.current_device() if device.index is None else device.index
    return _Cuda(torch, torch.device("cuda", index))


def _converted(value: Any, torch: Any, move: Callable[[Any], Any] | None) -> Any:
    """A batch with its numeric arrays as tensors, and `move` applied to every tensor."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biufc":
            return value
        try:
            tensor = torch.from_numpy(value)
        except ValueError:  # the user's own array, reversed or in the other byte order
            tensor = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), "C"))
        return move(tensor) if move else tensor
    if isinstance(value, Mapping):
        return {key: _converted(item, torch, move) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if not value or (isinstance(value[0], str) and isinstance(value, list)):
            return value
        items = [_converted(item, torch, move) for item in value]
        return getattr(value, "_make", type(value))(items)
    return move(value) if move and isinstance(value, torch.Tensor) else value
