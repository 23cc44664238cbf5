import contextlib
import ctypes
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.loader import devices, supply
from support.loader import assert_same_batch
from support.tokens import EOS, joined, random_documents, write_bin

torch = pytest.importorskip("torch")


@pytest.fixture
def view(tmp_path):
    corpus = sf.tokens(write_bin(tmp_path / "a.bin", joined(random_documents(200))), eos=EOS)
    return corpus.blocks(32, segments=(8, 20), end_token=1)


def on_host(batch):
    def array(value):
        if isinstance(value, list):
            return np.hstack([array(part) for part in value])
        return value.cpu().numpy() if isinstance(value, torch.Tensor) else value

    return {key: array(value) for key, value in batch.items()}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_equal_the_arrays(view, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    loader = sf.Loader(view, 4, fields="packed", device=device)
    batches = [*loader, loader.batch(0)]
    plain = sf.Loader(view, 4, fields="packed")
    for got, expected in zip(batches, [*plain, plain.batch(0)], strict=True):
        assert got["input_ids"].device.type == got["segment_targets"][1].device.type == device
        assert got["targets"].is_contiguous()
        assert (got["cu_seqlens"].dtype, type(got["max_seqlen"])) == (torch.int32, int)
        assert_same_batch(on_host(got), on_host(expected))


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "not a device"), ("cuda:99", "finds"), ("ipu", "cannot use")]
)
def test_a_missing_device_is_refused_at_construction(view, device, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.Loader(view, 4, device=device)


class SlowGpu:
    """The parts of torch that the CUDA path uses. A copy happens only when something waits for it,
    so a buffer that is reused too soon, or a wait that is missing, gives wrong values.
    """

    uint8 = None
    Tensor = torch.Tensor

    def __init__(self):
        self.pending, self.copied = [], 0
        stream = SimpleNamespace(
            record_event=self.record_event, wait_event=lambda e: e.synchronize()
        )
        self.current, self.contexts, self.streams = "cuda:0", set(), 0
        self.cuda = SimpleNamespace(
            Stream=lambda device: setattr(self, "streams", self.streams + 1) or stream,
            current_stream=lambda device: stream,
            stream=self.on_stream,
            device=self.on_device,
        )

    @contextlib.contextmanager
    def on_device(self, device):
        before, self.current = self.current, device
        yield
        self.current = before

    @contextlib.contextmanager
    def on_stream(self, stream):
        yield
        self.contexts.add(self.current)

    def empty(self, size, dtype, device, pin_memory):
        return SimpleNamespace(numpy=lambda: np.empty(size, np.uint8))

    def from_numpy(self, array):
        def to(device, non_blocking):
            tensor = SimpleNamespace(values=None)
            tensor.record_stream = lambda stream: setattr(tensor, "recorded", True)
            self.pending.append((tensor, array.ctypes.data, array.shape))
            return tensor

        return SimpleNamespace(to=to)

    def record_event(self):
        end = len(self.pending)

        def synchronize():
            for tensor, address, shape in self.pending[self.copied : end]:
                pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
                tensor.values = np.ctypeslib.as_array(pointer, shape).copy()
            self.copied = max(self.copied, end)

        return SimpleNamespace(synchronize=synchronize, query=lambda: self.copied >= end)


def test_copies_run_ahead_and_keep_their_buffers_until_they_end(view, monkeypatch):
    gpu = SlowGpu()
    monkeypatch.setattr(supply, "delivery_to", lambda device: devices._Cuda(gpu, "cuda:3"))
    loader = sf.Loader(view, 2, fields="input_ids")
    seen, ahead = [], 0
    for batch in islice(loader.stream(), 500):  # far enough for bundles
        assert batch["input_ids"].recorded
        seen.append(batch["input_ids"].values)
        ahead += len(gpu.pending) > len(seen)
        for queued in loader._supply._running.pipeline._queue:  # as if the step took long enough
            queued.job.wait()
    loader.batch(0)
    loader.close()
    assert (gpu.contexts, gpu.streams) == ({"cuda:3"}, 1)
    monkeypatch.undo()
    expected = islice(sf.Loader(view, 2, fields="input_ids", prefetch=0).stream(), 500)
    np.testing.assert_array_equal(seen, [batch["input_ids"] for batch in expected])
    assert ahead > 0


@pytest.mark.parametrize("settings", [{}, {"threads": 0}])
def test_a_batch_is_an_ordinary_tensor_though_earlier_ones_were_drawn_for_inference(view, settings):
    with sf.Loader(view, 2, device="cpu", **settings) as loader:
        batches = loader.stream()
        for _ in range(200):  # far enough for several batches to be made at once
            with torch.inference_mode():
                list(islice(batches, 4))
            assert not next(batches)["input_ids"].is_inference()
