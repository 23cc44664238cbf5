import errno
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed import _native
from shardfeed.storage import indexes, segments
from shardfeed.storage.cache import cache_limit
from shardfeed.storage.reading import FileSet
from shardfeed.storage.remote import fetcher
from support.storage import check_staging, extents, files_at, noise, reading, shuffled_chunks

CONTENTS = [noise(size, seed) for seed, size in enumerate([5 << 20, (3 << 20) + 17, 100, 0])]
TOTAL = sum(map(len, CONTENTS))
CHUNKS = shuffled_chunks([len(content) for content in CONTENTS])


@pytest.fixture(scope="module")
def url(s3):
    return s3.put({f"{number}.bin": content for number, content in enumerate(CONTENTS)})


@pytest.fixture
def files(url, options):
    return FileSet(files_at(url, options))


@pytest.fixture
def short_horizon(monkeypatch):
    monkeypatch.setattr(fetcher, "_LEAST_HORIZON", 2 << 20)
    monkeypatch.setattr(fetcher, "_LEADS_A_HORIZON", 0)


def read_all(files, chunks=CHUNKS, after_each=lambda: None, contents=CONTENTS):
    with reading(files, chunks) as reader:
        for staged in reader:
            check_staging(*staged, contents)
            after_each()


def stored(cache):
    return sorted(cache.glob("data/*/*"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_scattered_pieces_become_a_few_long_requests(files, proxy):
    read_all(files)
    assert (proxy.bytes_read, len(proxy.reads)) == (TOTAL, 4)


def test_a_horizon_of_two_windows_fetches_each_block_once(files, proxy, short_horizon):
    read_all(files)
    assert proxy.bytes_read == TOTAL
    assert len(proxy.reads) <= 36


def test_the_horizon_grows_with_the_run(files, proxy, monkeypatch):
    monkeypatch.setattr(fetcher, "_LEAST_HORIZON", 2 << 20)
    monkeypatch.setattr(fetcher, "_LEAST_LEAD", 1 << 16)
    requests = []
    for leads in (0, 8):
        monkeypatch.setattr(fetcher, "_LEADS_A_HORIZON", leads)
        indexes.clear_cached_data()
        proxy.log.clear()
        read_all(files)
        assert proxy.bytes_read == TOTAL
        requests.append(len(proxy.reads))
    assert requests[1] < 0.75 * requests[0]


def test_only_what_the_order_names_is_fetched(files, proxy):
    read_all(files, [extents([(0, 1 << 20, 5000), (1, 7, 9)]), extents([(0, 4 << 20, 1)])])
    assert proxy.bytes_read == 5010


def test_requests_overlap_and_run_ahead(files, proxy):
    chunks = [extents([(0, number << 17, 10)]) for number in range(32)]
    together = threading.Barrier(32, timeout=30)

    def wait_for_the_others(seen):
        together.wait()

    proxy.fault = wait_for_the_others
    with reading(files, chunks) as reader:
        check_staging(*next(reader), CONTENTS)
    assert len(proxy.reads) == 32


def test_an_endless_order_is_followed(files, proxy):
    with reading(files, itertools.cycle(CHUNKS)) as reader:
        for staged in itertools.islice(reader, 3 * len(CHUNKS)):
            check_staging(*staged, CONTENTS)
    assert proxy.bytes_read == TOTAL


ranges = st.tuples(
    st.integers(0, 1), st.integers(0, 2 << 20), st.sampled_from([0, 1, 999, 1 << 17])
)


@settings(max_examples=25)
@given(st.lists(st.lists(ranges, max_size=5), max_size=6))
def test_any_ranges_come_back_right(files, monkeypatch, chunks):
    monkeypatch.setattr(fetcher, "_LONGEST_REQUEST", 100_000)
    monkeypatch.setattr(fetcher, "_REQUESTS_AHEAD", 4)
    read_all(files, map(extents, chunks))


short_ranges = st.lists(st.tuples(st.just(0), st.integers(0, 40), st.integers(1, 60)), max_size=5)


@given(short_ranges, short_ranges)
def test_any_overlapping_segments_in_the_cache_are_used_rightly(web, monkeypatch, cached, wanted):
    monkeypatch.setattr(segments, "_SMALLEST", 1)
    monkeypatch.setattr(fetcher, "_LONGEST_REQUEST", 25)
    content = web.files["/a.bin"] = noise(100)
    [file] = files_at(f"{web.url}/a.bin")
    indexes.clear_cached_data()
    for _, start, size in set(cached):  # as ranks leave them that looked at the same moment
        with monkeypatch.context() as patch:
            patch.setattr(segments, "_cover", lambda cell, start, stop: ([], start, stop))
            segments.Segments().obtain(file, start, start + size, partial(file.store.get, file))
    read_all(FileSet([file]), [extents(wanted)], contents=[content])


def test_a_range_across_cells_far_into_a_file(web):
    content = noise(segments.CELL + (1 << 20))
    web.files = {"/a.bin": content}
    files = FileSet(files_at(f"{web.url}/a.bin"))
    for _ in ("fetched", "cached"):
        read_all(files, [extents([(0, segments.CELL - 99_999, 222_222)])], contents=[content])
    assert len(web.log) == 3


def test_a_later_reader_fetches_only_what_the_cache_lacks(files, proxy):
    read_all(files, [extents([(0, 0, 1 << 20)])])
    read_all(files)
    read_all(files, CHUNKS[::-3])
    assert TOTAL <= proxy.bytes_read <= TOTAL + 100


def test_ranks_that_read_the_same_data_at_once_fetch_it_once(files, proxy):
    proxy.delay = 0.1
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_all, [files] * 4))
    assert proxy.bytes_read == TOTAL + 3 * 100


def test_a_writer_that_has_just_finished_is_not_taken_for_dead(monkeypatch):
    made, go_on = [], threading.Event()

    def make():
        made.append(True)
        go_on.wait(30)
        return b"unit"

    def is_locked(path, is_locked=segments.is_locked):  # the writer ends once its file is listed
        go_on.set()
        first.result()
        return is_locked(path)

    monkeypatch.setattr(segments, "is_locked", is_locked)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(segments.Segments().obtain_whole, "key", 4, make)
        wait_until(lambda: made)
        assert segments.Segments().obtain_whole("key", 4, make) == first.result()
    assert len(made) == 1


@pytest.mark.parametrize("limit", [0, 800_000, 4_000_000])
def test_the_cache_keeps_its_limit(files, proxy, cache, monkeypatch, short_horizon, limit):
    monkeypatch.setenv("SHARDFEED_CACHE_LIMIT", str(limit))
    sizes = []

    def measure():
        with segments.Segments()._ledger():  # or it might count one segment and its successor
            sizes.append(indexes.cached_data_size())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda chunks: read_all(files, chunks, measure), [CHUNKS[:32], CHUNKS[32:]]))
    assert limit / 2 <= max(sizes) <= limit
    assert sum(path.stat().st_size for path in stored(cache)) <= limit
    assert proxy.bytes_read < 1.2 * TOTAL  # both fetch the window that they share


def test_a_cache_cleared_during_a_run_is_no_harm(files, cache):
    read_all(files, CHUNKS[:20], indexes.clear_cached_data)
    read_all(files, CHUNKS[:20], lambda: shutil.rmtree(cache / "data", ignore_errors=True))


@pytest.mark.parametrize("damage", [lambda data: data[:999], lambda data: bytes(9) + data[9:]])
def test_a_damaged_cache_file_is_fetched_again(files, proxy, cache, damage):
    read_all(files)
    for path in stored(cache):
        path.write_bytes(damage(path.read_bytes()))
    (cache / "data" / "ledger").write_text("garbage")
    segments._trusted.clear()  # as in a new process
    read_all(files)
    read_all(files)
    assert proxy.bytes_read == 2 * TOTAL + 100


def test_the_cache_survives_a_kill_in_the_middle_of_fetching(files, proxy, cache, tmp_path):
    (tmp_path / "job").write_bytes(pickle.dumps((files, CHUNKS)))
    script = """if True:
        import pickle, sys
        from shardfeed.storage.reading import ExtentReader
        files, chunks = pickle.load(open(sys.argv[1], "rb"))
        list(ExtentReader(files, enumerate(chunks)))
    """
    proxy.fault = lambda seen: "stall" if "/1.bin" in seen.path else None
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "job"]) as rank:
        try:
            wait_until(lambda: sorted(p.name[-4:] == "part" for p in stored(cache)) == [0, 0, 1])
        finally:
            rank.kill()
    proxy.fault, proxy.log = lambda seen: None, []
    read_all(files)
    assert proxy.bytes_read == len(CONTENTS[1]) + 100
    assert not list(cache.glob("data/*/*part"))


def test_a_disk_that_fills_during_a_write_is_survived_and_told(files, cache, monkeypatch):
    def write(descriptor, data, write=os.write):
        if threading.current_thread().name == "shardfeed-fetch" and os.fstat(descriptor).st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:1000])

    monkeypatch.setattr(os, "write", write)
    monkeypatch.setattr(os, "writev", lambda descriptor, parts: write(descriptor, b"".join(parts)))
    with pytest.warns(UserWarning, match="No space left") as told:
        read_all(files)
    assert (len(told), stored(cache)) == (1, [])


def test_short_writes_are_completed(files, proxy, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda to, parts: os.write(to, b"".join(parts)[:300_000]))
    read_all(files)
    segments._trusted.clear()  # so that the files are checked against their names
    read_all(files)
    assert proxy.bytes_read == TOTAL + 100


def test_the_last_of_a_disk_is_left_alone(files, proxy, cache, monkeypatch):
    monkeypatch.setattr(segments, "_SPARE", 2**62)
    with pytest.warns(UserWarning, match=f"Cannot cache data in {cache}.*the disk is full"):
        read_all(files)
    assert (stored(cache), proxy.bytes_read) == ([], TOTAL)


def test_an_unwritable_cache_is_survived_and_told(files, cache):
    (cache / "data").touch()
    with pytest.warns(UserWarning, match="Cannot cache data"):
        read_all(files)


def test_a_fault_is_raised_in_its_turn_and_may_pass(files, proxy):
    chunks = [extents([(0, 0, 9)]), *[extents([(1, 0, 1 << 17)])] * 2]
    proxy.fault = lambda seen: 503 if "/1.bin" in seen.path else None
    with reading(files, chunks) as reader:
        check_staging(*next(reader), CONTENTS)
        with pytest.raises(sf.DataError, match=r"1\.bin.*503"):
            next(reader)
        proxy.fault = lambda seen: None
        check_staging(*next(reader), CONTENTS)


def test_a_fault_in_finding_a_later_chunk_waits_for_its_turn(files):
    def chunks():
        yield from CHUNKS[:3]
        raise sf.DataError("not found")

    read = []
    with pytest.raises(sf.DataError, match="not found"):
        read_all(files, chunks(), lambda: read.append(True))
    assert len(read) == 3


def test_staged_bytes_stay_valid_while_their_ranges_live(files):
    with reading(files, [extents([(0, at, 4096)]) for at in (0, 4096, 8192)]) as reader:
        kept = [ranges for _, ranges in reader]
    for at, ranges in zip((0, 4096, 8192), kept, strict=True):
        job = _native.ScanJob(ranges, 1, False, 7)
        job.wait()
        assert job.places().tolist() == [i for i in range(4096) if CONTENTS[0][at + i] == 7]


def test_closing_ends_a_wait(files, proxy):
    proxy.fail_reads("stall")
    with reading(files, CHUNKS) as reader, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, reader)
        wait_until(lambda: proxy.reads)
        reader.close()
        with pytest.raises(sf.ShardfeedError, match="closed"):
            waiting.result(10)


def test_local_files_among_remote_ones_are_left_to_the_kernels(files, proxy, tmp_path):
    (tmp_path / "a.bin").write_bytes(b"local")
    both, chunk = FileSet([*files_at(tmp_path), files.files[0]]), [(0, 0, 5), (1, 3, 4), (1, 9, 0)]
    read_all(both, [extents(chunk)], contents=[b"local", CONTENTS[0]])
    assert proxy.bytes_read == 4


def test_scattered_reads_of_remote_files_warn_of_their_cost(files, tmp_path, recwarn):
    (tmp_path / "a.bin").write_bytes(b"local")
    FileSet(files_at(tmp_path)).expect_scattered_reads(4096)
    files.expect_scattered_reads(1 << 20)
    assert not recwarn
    with pytest.warns(UserWarning, match='2,048 requests an epoch.*shuffle="local"'):
        files.expect_scattered_reads(4096)


def test_the_limit_is_read_as_people_write_it(monkeypatch):
    sizes = {"0": 0, "12": 12, "1.5 GB": 15 * 10**8, "2gib": 2 << 30, "3M": 3 * 10**6, "": 16 << 30}
    for text, size in sizes.items():
        monkeypatch.setenv("SHARDFEED_CACHE_LIMIT", text)
        assert cache_limit() == size
    monkeypatch.setenv("SHARDFEED_CACHE_LIMIT", "-1")
    with pytest.raises(sf.ConfigError, match="such as 500MB"):
        cache_limit()
