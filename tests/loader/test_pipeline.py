import gc
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfeed as sf
from shardfeed._buffers import BufferPool, aligned_bytes
from shardfeed.datasets.batches import BatchOptions, Rows
from shardfeed.datasets.tokens.batcher import TokenBatcher
from support.loader import IDS, assert_same_batch, counting, pairs
from support.speech import byte_tokenizer, clips, write_corpus


@pytest.fixture
def view(tmp_path):
    return counting(tmp_path, 300, 300)


@pytest.mark.parametrize(("prefetch", "threads"), [(0, 2), (1, 1), (3, 0), (5, 2), (64, 8)])
def test_threads_change_no_batch_and_kept_batches_stay_valid(view, prefetch, threads):
    loader = sf.Loader(view, 3, fields=IDS, prefetch=prefetch, threads=threads)
    kept = [
        batch for step, batch in zip(range(700), loader.stream(), strict=False) if step % 7 == 0
    ]
    loader.close()
    for number, batch in enumerate(kept):
        assert_same_batch(batch, loader.batch(7 * number))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_slice_alone_keeps_its_buffer_and_dead_buffers_are_reused(view, device):
    loader = sf.Loader(view, 3, device=device)
    stream = loader.stream()
    column = next(stream)["targets"][1:, 2]
    buffers = {np.asarray(next(stream)["input_ids"]).ctypes.data for _ in range(200)}
    assert len(buffers) < 10
    np.testing.assert_array_equal(column, loader.batch(0)["targets"][1:, 2])


def test_threads_end_with_close_with_a_block_and_with_the_last_reference(view):
    next(iter(sf.Loader(view, 3)))  # a sanitizer starts a thread of its own with the first
    gc.disable()
    try:
        idle = thread_ids()
        with sf.Loader(view, 3, threads=2) as loader:
            stream = loader.stream()
            next(stream)
            assert_new_threads(idle, 3)
        assert_new_threads(idle, 0)
        assert_same_batch(next(stream), loader.batch(1))
        del loader, stream
        assert_new_threads(idle, 0)
    finally:
        gc.enable()


def test_epochs_and_seeks_keep_the_python_threads_until_close(tmp_path):
    pq.write_table(pa.table({"input_ids": [[1, 2, 3]] * 40}), tmp_path / "a.parquet", 10)
    others = set(threading.enumerate())

    def kept():
        names = ("shardfeed-plan", "shardfeed-python")
        return {thread for thread in set(threading.enumerate()) - others if thread.name in names}

    with sf.Loader(sf.tokens(tmp_path).rows(4).map(lambda sample, rng: sample), 2) as loader:
        assert len(list(loader)) == 20
        first = kept()
        assert len(first) > 1
        for position in (40, 6, 80):
            loader.seek(position=position)
            assert len(list(loader)) == 20 - position % 40 // 2
            assert kept() == first
    assert not kept()


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def assert_new_threads(before, count):
    """Waits for ended threads to leave the process's table, which lags a join."""
    deadline = time.monotonic() + 20
    while len(thread_ids() - before) != count and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(thread_ids() - before) == count


@pytest.mark.parametrize("prefetch", [0, 4])
def test_a_failed_read_leaves_the_position_and_can_be_tried_again(view, tmp_path, prefetch):
    loader = sf.Loader(view, 100, shuffle=False, fields=IDS, prefetch=prefetch)
    shard, aside = tmp_path / "shard_1.npy", tmp_path / "aside"
    shard.rename(aside)
    loop, seen = iter(loader), []
    for _ in range(2):
        with pytest.raises(sf.DataError, match=r"shard_1\.npy"):
            seen.extend(loop)
        assert loader.position == 300
    aside.rename(shard)
    assert pairs(*seen, *loop) == [(0, sample) for sample in range(600)]


@pytest.mark.parametrize("bad", [0, 1, 3, 5, 20, 84, 300])
@pytest.mark.parametrize("prefetch", [0, 4])
def test_an_error_in_planning_comes_at_its_own_step(view, monkeypatch, bad, prefetch):
    loader = sf.Loader(view, 1, shuffle=False, fields=IDS, prefetch=prefetch)
    locate, seen = TokenBatcher.locate, []
    monkeypatch.setattr(
        TokenBatcher,
        "locate",
        lambda self, rows: 1 / 0 if bad in rows.sample else locate(self, rows),
    )
    with pytest.raises(ZeroDivisionError):
        seen.extend(loader)
    assert (len(seen), loader.position) == (bad, bad)


def test_a_pickled_loader_goes_on_from_its_position(view):
    loader = sf.Loader(view, 3, fields=IDS)
    stream = loader.stream()
    next(stream)
    assert_same_batch(next(pickle.loads(pickle.dumps(loader)).stream()), next(stream))


def test_stats_are_flat_numbers_about_what_was_handed_over(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((8, 6), np.uint16))
    rows = sf.tokens(tmp_path).rows(8)
    loader = sf.Loader(sf.mix({"a": rows, "b": rows}, [3, 1]), 4)
    assert not any(loader.stats().values())
    list(loader)
    stats = loader.stats()
    assert all(type(value) in (int, float) for value in stats.values())
    expected = {"batches": 4, "samples": 16, "tokens": 96, "padding": 0.25, "share/a": 0.75}
    assert expected.items() <= stats.items()
    assert 0 < stats["wait_share"] <= 1
    assert stats["tokens_per_second"] == pytest.approx(24 * stats["batches_per_second"])


def test_batches_that_were_hoarded_are_freed_but_for_a_few(view, monkeypatch):
    monkeypatch.setattr("shardfeed._buffers._SPARE_BYTES", 0)
    buffers = []

    def allocate(delivery, size):
        buffers.append(weakref.ref(memory := np.empty(size, np.uint8)))
        return memory

    monkeypatch.setattr("shardfeed.loader.devices.Delivery.allocate", allocate)
    loader = sf.Loader(view, 3, prefetch=2)
    hoard = list(loader)
    assert sum(buffer() is not None for buffer in buffers) >= len(hoard)
    del hoard
    assert sum(buffer() is not None for buffer in buffers) <= 4 + 2  # kept, and being read ahead


def test_a_dropped_loader_of_decoded_files_is_freed_without_the_collector(tmp_path):
    pq.write_table(pa.table({"input_ids": [[1, 2, 3]] * 400}), tmp_path / "a.parquet", 10)
    loader = sf.Loader(sf.tokens(tmp_path).rows(4), 2)
    gc.disable()
    try:
        assert len([*loader, *loader]) == 400
        planner = loader._supply._running.pipeline.planner
        alive = [weakref.ref(one) for one in (planner, loader._feed.batcher.files)]
        del loader, planner
        deadline = time.monotonic() + 20  # a decoding thread may still be at work
        while any(one() for one in alive) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert [one() for one in alive] == [None, None]
    finally:
        gc.enable()


def test_a_dropped_speech_loader_frees_its_data_without_the_collector(tmp_path):
    data = sf.utterances(write_corpus(tmp_path, clips([10, 20] * 9)), tokenizer=byte_tokenizer)
    gc.disable()
    try:
        loader = sf.Loader(data, frame_budget=40)
        assert len(list(loader)) == len(loader)
        alive = weakref.ref(data)
        del loader, data
        assert alive() is None
    finally:
        gc.enable()


class StallingItems:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(3600 if index > 1 else 0)
        return {"ids": [index]}


def test_jobs_that_a_dropped_loader_cuts_short_do_not_keep_its_data_alive():
    items = StallingItems()
    gc.disable()
    try:
        loader = sf.Loader(sf.dataset(items), 2, shuffle=False, workers=2, prefetch=1)
        assert next(iter(loader))["ids"].tolist() == [[0], [1]]
        alive = weakref.ref(items)
        del loader, items
        assert alive() is None
    finally:
        gc.enable()


def test_a_job_writes_the_free_buffer_that_its_own_thread_wrote_last(view):
    batcher = view._batcher({"a": view}, BatchOptions())
    located = batcher.locate(Rows.single(0))
    plan, pool = located.plan(batcher.files.stage(located.extents)), BufferPool(aligned_bytes, 4)

    def address(started):
        started.job.wait()
        return started.finish()["input_ids"].ctypes.data

    with ThreadPoolExecutor(1) as other:
        seen = set()
        for order in (0, 1), (1, 0), (0, 1), (0, 1), (1, 0):
            jobs = [plan.start(0, pool) for _ in order]
            seen.add((address(jobs[order[0]]), other.submit(address, jobs[order[1]]).result()))
            other.submit(int).result()  # so that it has dropped its job
            del jobs
    [(ours, theirs)] = seen
    assert ours != theirs
