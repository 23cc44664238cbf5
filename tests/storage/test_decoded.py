"""Decoded files against the bytes that they were compressed from."""

import functools
import pickle
import shutil
import warnings
import zlib

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.storage import decoded as decoded_module
from shardfeed.storage.cache import cache_folder
from shardfeed.storage.decoded import decoded
from shardfeed.storage.files import Extents
from shardfeed.storage.indexes import cached_data_size
from shardfeed.storage.local import LOCAL
from shardfeed.storage.reading import FileSet
from support.storage import check_staging, reading

SIZES = [70_000, 0, 5, 130_000, 90_001]
CALLS = []


@pytest.fixture(autouse=True)
def no_calls_yet():
    CALLS.clear()


def inflate(file, bounds, unit):
    CALLS.append(unit)
    return zlib.decompress(file.read(bounds[unit], bounds[unit + 1] - bounds[unit]))


def compressed(path, sizes=SIZES, claimed=None):
    units = [np.random.default_rng(size).bytes(size) for size in sizes]
    parts = [zlib.compress(unit, 1) for unit in units]
    path.write_bytes(b"".join(parts))
    source, bounds = LOCAL.stat(str(path)), np.cumsum([0, *map(len, parts)]).tolist()
    decode = functools.partial(inflate, source, bounds)
    return decoded([source], "zlib", claimed or sizes, decode), b"".join(units)


def chunks_of(contents, count, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        file = rng.integers(len(contents), size=20)
        ends = np.array([len(contents[i]) for i in file])
        offset = rng.integers(ends)
        yield Extents(file, offset, np.minimum(rng.integers(90_000, size=20), ends - offset))


def test_a_read_decodes_only_its_units_and_each_once(tmp_path):
    file, content = compressed(tmp_path / "a.z")
    assert file.read(69_990, 12) == content[69_990:70_002]
    assert CALLS == [0, 2]
    assert pickle.loads(pickle.dumps(file)).read() == content
    assert CALLS == [0, 2, 3, 4]
    assert file.sibling("a.z") == LOCAL.stat(str(tmp_path / "a.z"))


@pytest.mark.parametrize("limit", ["1GB", "200kB", "0"])
def test_decoded_and_plain_files_are_staged_together(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("SHARDFEED_CACHE_LIMIT", limit)
    (tmp_path / "plain").write_bytes(plain := bytes(range(256)) * 50)
    (a, first), (b, second) = compressed(tmp_path / "a.z"), compressed(tmp_path / "b.z", [99, 7])
    contents = [first, plain, second]
    files = FileSet([a, LOCAL.stat(str(tmp_path / "plain")), b])
    with reading(files, chunks_of(contents, 12)) as reader:
        for staged in reader:
            check_staging(*staged, contents)
    assert cached_data_size() <= {"1GB": 10**9, "200kB": 200_000, "0": 0}[limit]
    assert len(CALLS) == 6 or limit == "200kB"


def test_a_deleted_cache_is_filled_again(tmp_path):
    file, content = compressed(tmp_path / "a.z")
    with reading(FileSet([file]), chunks_of([content], 3)) as reader:
        for staged in reader:
            check_staging(*staged, [content])
            shutil.rmtree(cache_folder(), ignore_errors=True)


def test_a_damaged_unit_in_the_cache_is_decoded_again(tmp_path, monkeypatch):
    file, content = compressed(tmp_path / "a.z", [1000])
    file.read()
    (cached,) = cache_folder().glob("data/*/0-*")
    cached.write_bytes(bytes(1000))
    monkeypatch.setattr("shardfeed.storage.segments._trusted", set())  # as in a new process
    assert file.read() == content


def test_memory_is_bounded_without_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDFEED_CACHE_LIMIT", "0")
    monkeypatch.setattr(decoded_module, "HELD_IN_MEMORY", 2500)
    file, content = compressed(tmp_path / "a.z", [1000] * 4)
    assert file.read() == content
    assert file.read(2000) + file.read(0, 1) == content[2000:] + content[:1]
    assert CALLS == [0, 1, 2, 3, 0]


def test_a_unit_of_another_size_or_a_failing_decoder_is_a_data_error(tmp_path):
    file, _ = compressed(tmp_path / "a.z", [10, 20], claimed=[10, 21])
    with pytest.raises(sf.DataError, match=r"a\.z: part 1 decodes to 20 bytes"):
        file.read()
    source = LOCAL.stat(str(tmp_path / "a.z"))
    broken = decoded([source], "zlib", [5], functools.partial(inflate, source, [1, 9]))
    with pytest.raises(sf.DataError, match=r"a\.z: part 0 cannot be decoded"):
        FileSet([broken]).stage(Extents(*np.array([[0], [0], [5]])))


def test_a_shuffle_that_would_thrash_the_cache_warns(tmp_path, monkeypatch):
    files = FileSet([compressed(tmp_path / "a.z")[0]])
    monkeypatch.setenv("SHARDFEED_CACHE_LIMIT", "100kB")
    with pytest.warns(UserWarning, match='a.z.*shuffle="local", raise SHARDFEED_CACHE_LIMIT'):
        files.expect_scattered_reads(4096)
    monkeypatch.setenv("SHARDFEED_CACHE_LIMIT", "1MB")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        files.expect_scattered_reads(4096)
