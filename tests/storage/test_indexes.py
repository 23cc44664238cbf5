import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from shardfeed import _progress
from shardfeed.storage import index_cache, index_files, indexes
from shardfeed.storage.cache import cache_folder
from shardfeed.storage.indexes import cached_index
from support.storage import files_at

BUILDER = """
import fcntl, os, sys, time
from shardfeed.storage.indexes import cached_index
from shardfeed.discovery.patterns import find

def refuse(*arguments):
    raise OSError(37, "No locks available")

fcntl.flock = {"local": lambda *_: None, "none": refuse}.get(sys.argv[2], fcntl.flock)

def build(writer):
    writer.append("a", [1])
    print("built", flush=True)
    os.kill(os.getpid(), 9) if sys.argv[2] == "die" else time.sleep(0.5)
    writer.append("a", [2])

print(cached_index("test-1", find(sys.argv[1] + "/*.bin")[0].files, None, build)["a"])
"""


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "a.bin").write_bytes(b"abc")
    (folder / "b.bin").write_bytes(b"de")
    return folder


@pytest.fixture
def builds():
    return []


@pytest.fixture
def index_of(builds):
    """The bytes of some files, as an index."""

    def make(path, options=None, settings=None):
        def build(writer):
            builds.append(path)
            for file in files:
                writer.append("bytes", list(file.read()), np.uint8)
            writer.append("empty", [])
            writer.facts["count"] = len(files)

        files = files_at(path, options)
        return cached_index("test-1", files, settings, build)

    return make


@pytest.fixture
def mapped(monkeypatch):
    """Even a small index is mapped."""
    monkeypatch.setattr(index_files, "_LARGEST_READ", 0)


def builder(data, mode):
    command = [sys.executable, "-c", BUILDER, data, mode]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_an_index_is_built_once_and_leaves_the_data_alone(data, index_of, builds):
    data.chmod(0o555)
    index_of(data)
    index = pickle.loads(pickle.dumps(index_of(data)))
    data.chmod(0o755)
    assert (index["bytes"].tobytes(), len(index["empty"])) == (b"abcde", 0)
    assert (index.facts, len(builds)) == ({"count": 2}, 1)
    assert sorted(os.listdir(data)) == ["a.bin", "b.bin"]


def test_new_data_or_settings_give_a_new_index(data, index_of, builds):
    index_of(data)
    index_of(data, settings=1)
    (data / "b.bin").write_bytes(b"DE")
    os.utime(data / "b.bin", ns=(1, 1))
    assert (index_of(data)["bytes"].tobytes(), len(builds)) == (b"abcDE", 3)


@pytest.mark.parametrize("kept", [0, 3, -1])
def test_a_damaged_index_is_built_again(data, index_of, kept):
    path = index_of(data).folder / "arrays"
    path.write_bytes(path.read_bytes()[:kept])
    assert index_of(data)["bytes"].tobytes() == b"abcde"


def test_the_start_after_a_kill_works_and_clears_up(data, cache):
    with builder(data, "die") as killed:
        assert killed.wait() == -signal.SIGKILL
    assert builder(data, "live").communicate()[0] == "built\n[1 2]\n"
    assert not list(cache.rglob("*.unfinished"))


def test_eight_ranks_build_it_once(data):
    outputs = [rank.communicate()[0] for rank in [builder(data, "live") for _ in range(8)]]
    assert sorted(outputs) == ["[1 2]\n"] * 7 + ["built\n[1 2]\n"]


def test_an_unwritable_cache_is_named(data, index_of, monkeypatch):
    monkeypatch.setenv("SHARDFEED_CACHE", str(data / "a.bin"))
    with pytest.raises(sf.ConfigError, match="Set SHARDFEED_CACHE to a writable folder"):
        index_of(data)


def test_the_cache_is_listed_and_cleared(data, index_of, builds):
    index = index_of(data)
    [info] = indexes.list_cached()
    assert (info.kind, info.path, info.covers) == ("test-1", str(index.folder), f"{data}/a.bin")
    assert (indexes.clear_cached(), indexes.list_cached()) == ([info], [])
    assert index["bytes"].tobytes() == b"abcde"
    index_of(data)
    assert len(builds) == 2


def test_an_index_published_in_a_bucket_serves_other_nodes(s3, data, index_of, builds):
    url = s3.upload(data)
    with indexes.publishing() as done:
        index_of(url, s3.options())
    [listed] = indexes.list_published(url, s3.options())
    assert [(info.kind, info.path) for info in done] == [("test-1", listed.path)]
    for path in (url, f"{url}/{{a,b}}.bin"):
        indexes.clear_cached()
        assert index_of(path, s3.options())["bytes"].tobytes() == b"abcde"
    assert len(builds) == 1

    s3.put({"b.bin": b"DE"}, url)
    assert index_of(url, s3.options())["bytes"].tobytes() == b"abcDE"
    assert indexes.clear_published(url, s3.options()) == [listed]
    assert indexes.list_published(url, s3.options()) == []


def test_a_published_index_serves_at_another_mount_point(data, index_of, builds):
    index_of(data)
    with indexes.publishing():
        index_of(data)
    moved = shutil.copytree(data, data.with_name("moved"))
    assert (index_of(moved)["bytes"].tobytes(), builds) == (b"abcde", [data])


def flip_a_byte(path):
    path.write_bytes(path.read_bytes().replace(b"abcde", b"abcdX"))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-30])


def add_a_member_with_a_folder(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("../stray", "")


def describe_an_array_elsewhere(path):
    description = {"facts": {}, "arrays": {"./index.json": ["|u1", -1]}}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("index.json", json.dumps(description))


@pytest.mark.parametrize(
    "damage", [flip_a_byte, cut_short, add_a_member_with_a_folder, describe_an_array_elsewhere]
)
def test_a_damaged_published_index_is_passed_over_aloud(data, index_of, cache, damage):
    with indexes.publishing() as done:
        index_of(data)
    damage(Path(done[0].path))
    indexes.clear_cached()
    with pytest.warns(UserWarning, match=r"\.index is damaged"):
        assert index_of(data)["bytes"].tobytes() == b"abcde"
    assert not list(cache.rglob("stray"))


def test_a_published_index_of_the_first_release_is_still_found(data, index_of, builds):
    golden = Path(__file__).parents[1] / "golden" / "published"
    shutil.copytree(golden, data / ".shardfeed")
    for path in data.glob("*.bin"):
        os.utime(path, ns=(10**18, 10**18))
    assert (index_of(data)["bytes"].tobytes(), builds) == (b"abcde", [])


def flip(path, bit):
    """As a faulty disk would: in place, and leaving the modification time."""
    before = path.stat()
    with open(path, "r+b") as file:
        [byte] = os.pread(file.fileno(), 1, bit // 8)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit % 8]), bit // 8)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def is_right(index):
    return (index["bytes"].tobytes(), index.facts) == (b"abcde", {"count": 2})


def test_no_flipped_bit_in_a_cached_index_is_served(data, index_of):
    rng, folder = np.random.default_rng(0), index_of(data).folder
    for path in sorted(path for path in folder.iterdir() if path.stat().st_size):
        for _ in range(15):
            flip(path, rng.integers(8 * path.stat().st_size))
            assert is_right(index_of(data))


def test_no_flipped_bit_in_a_published_index_is_served(data, index_of):
    with indexes.publishing() as done:
        index_of(data)
    path = Path(done[0].path)
    for bit in range(0, 8 * path.stat().st_size, 29):
        flip(path, bit)
        indexes.clear_cached()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert is_right(index_of(data))
        flip(path, bit)


def test_a_large_index_is_read_whole_only_after_a_change_or_a_week(data, index_of, monkeypatch):
    monkeypatch.setattr(index_files, "_ALWAYS_CHECKED", 0)
    folder = index_of(data).folder
    checked = folder / "checked"
    for age, is_read in ((3600, False), (8 * 24 * 3600, True)):
        os.utime(checked, (time.time() - age,) * 2)
        assert is_right(index_of(data))
        assert (checked.stat().st_mtime > time.time() - 600) == is_read
    flip(folder / "arrays", 3)
    assert is_right(index_of(data))


@pytest.mark.parametrize("locks", ["local", "none"])
def test_four_builders_with_no_working_lock_all_get_the_index(data, cache, locks):
    outputs = [rank.communicate()[0] for rank in [builder(data, locks) for _ in range(4)]]
    assert all(output.endswith("[1 2]\n") for output in outputs)
    assert (len(indexes.list_cached()), list(cache.rglob("*.unfinished"))) == (1, [])


@pytest.mark.parametrize("lost", ["everything", "one array"])
def test_a_cache_deleted_during_a_build_makes_it_start_again(data, cache, builds, lost):
    def build(writer):
        writer.append("a", [1])
        if not builds:
            shutil.rmtree(cache) if lost == "everything" else next(cache.rglob("array-0")).unlink()
        builds.append(1)
        writer.append("a", [2])

    assert cached_index("test-1", files_at(data), None, build)["a"].tolist() == [1, 2]


def test_a_pickled_index_whose_folder_is_gone_says_so(data, index_of, mapped):
    saved = pickle.dumps(index_of(data))
    indexes.clear_cached()
    with pytest.raises(sf.DataError, match="Open the data again"):
        pickle.loads(saved)
    index_of(data)
    assert is_right(pickle.loads(saved))


def test_a_builder_and_a_waiter_both_write_to_the_log(data, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_FIRST_LINE", 0.01)
    monkeypatch.setattr(index_cache, "_PULSE", 0.01)
    files, log = files_at(data), ""
    waiter = threading.Thread(target=cached_index, args=["test-1", files, None, None])
    expected = [
        f"]: building the index test-1 of {data}/a.bin and 1 more",
        "]: Counting: 1 of 4 rows (25%), about 0:00:",
        f":{os.getpid()}, which is building the index test-1",
        "and 1 more. Counting: 1 of 4 rows",
    ]

    def build(writer):
        nonlocal log
        waiter.start()
        deadline = time.monotonic() + 30
        with _progress.progress("Counting", 4, "rows") as advance:
            advance(1)
            while not all(line in log for line in expected) and time.monotonic() < deadline:
                time.sleep(0.01)
                log += capsys.readouterr().err

    cached_index("test-1", files, None, build)
    waiter.join()
    assert [line for line in expected if line not in log] == []


def test_a_builder_can_copy_from_an_earlier_index_which_is_then_evicted(data, index_of):
    index_of(data)
    other_settings = index_of(data / "a.bin", settings=1).folder
    os.utime(other_settings, (time.time() - 60,) * 2)
    (data / "c.bin").write_bytes(b"f")
    seen = []

    def build(writer):
        seen.extend(index["bytes"].tobytes() for index in writer.earlier())

    newest = cached_index("test-1", files_at(data), None, build).folder
    assert seen == [b"abcde", b"abc"]
    assert {info.path for info in indexes.list_cached()} == {str(newest), str(other_settings)}


def test_a_build_looks_at_no_index_of_other_files(data, index_of, monkeypatch):
    other, listed, listdir = index_of(data / "a.bin").folder, [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(Path(path)) or listdir(path))
    assert index_of(data / "b.bin").folder.parent in listed
    assert not set(listed) & {other, other.parent, other.parents[1]}


def test_an_index_takes_one_mapping_and_a_small_one_none(data):
    def index(count):
        def build(writer):
            for name, dtype in (("a", "u1"), ("b", "i8"), ("c", "f2")):
                writer.append(name, np.ones(count), dtype)

        return cached_index("test-1", files_at(data), count, build)

    for count, mappings in ((11, 0), (100_001, 1)):
        opened = index(count)
        assert all(
            one.flags.aligned and one.tolist() == [1] * count for one in opened.arrays.values()
        )
        if (maps := Path("/proc/self/maps")).exists():
            assert maps.read_text().count(opened.folder.name) == mappings


def test_an_idle_index_is_evicted_but_not_one_that_is_mapped(data, index_of, mapped):
    idle, held = index_of(data, settings=1).folder, index_of(data, settings=2)
    for folder in (idle, held.folder):
        os.utime(folder, (0, 0))
    index_cache.sweep()
    assert (idle.exists(), held.folder.exists()) == (False, True)


@pytest.mark.parametrize("home", [None, "/dev/null/home"])
def test_with_no_home_the_cache_is_a_temporary_folder(data, index_of, monkeypatch, tmp_path, home):
    for name in ("SHARDFEED_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    if home:
        monkeypatch.setenv("HOME", home)
    monkeypatch.setattr("pwd.getpwuid", lambda user: {}[user])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert index_of(data).folder.is_relative_to(tmp_path / f"shardfeed-{os.getuid()}")
    monkeypatch.setenv("SHARDFEED_CACHE", "~nobody-at-all/cache")
    with pytest.raises(sf.ConfigError, match="Give a whole path"):
        cache_folder()
