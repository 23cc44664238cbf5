import os
import re
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from shardfeed import _native
from support.storage import extents, noise


def int64(*values):
    return np.array(values, np.int64)


@pytest.fixture
def table():
    return _native.FileTable(["/data/a", "/data/b"], [10, 2**40], [0, 0])


@pytest.mark.parametrize(
    ("sizes", "message"), [([1], "differ in length"), ([1, -1], "size is negative")]
)
def test_a_table_checks_its_columns(sizes, message):
    with pytest.raises(ValueError, match=message):
        _native.FileTable(["a", "b"], sizes, [0, 0])


@pytest.mark.parametrize(
    "bad", [(2, 0, 1), (-1, 0, 1), (0, -1, 1), (0, 0, -1), (0, 10, 1), (1, 2**63 - 1, 2**63 - 1)]
)
def test_a_range_must_lie_in_a_file(table, bad):
    _native.Ranges(table, *extents([(0, 0, 10), (0, 10, 0), (1, 2**40 - 1, 1)])[:3])
    with pytest.raises(ValueError, match="a range"):
        _native.Ranges(table, *extents([(0, 0, 10), bad])[:3])


@pytest.mark.parametrize(
    ("staged_at", "message"),
    [
        (int64(3), "outside the staged bytes"),
        (int64(2**63 - 1), "outside the staged bytes"),
        (int64(0, 0), "differ in length"),
        (None, "go together"),
    ],
)
def test_a_staged_range_must_lie_in_the_staged_bytes(table, staged_at, message):
    ranges, staged = extents([(0, 0, 4)])[:3], np.zeros(6, np.uint8)
    _native.Ranges(table, *ranges, staged, int64(2))
    with pytest.raises(ValueError, match=message):
        _native.Ranges(table, *ranges, staged, staged_at)


def test_a_mapped_file_is_read_only_and_outlives_its_name(tmp_path):
    for content in (b"", b"abc"):
        (tmp_path / "a").write_bytes(content)
        mapped = _native.map_file(str(tmp_path / "a"))
        (tmp_path / "a").unlink()
        assert (mapped.tobytes(), mapped.flags.writeable) == (content, False)
    with pytest.raises(FileNotFoundError):
        _native.map_file(str(tmp_path / "a"))


def test_pieces_are_copied_and_unreadable_files_reported(tmp_path):
    (tmp_path / "a").write_bytes(b"abcdef")
    sources = [str(tmp_path / "a"), b"XYZ", str(tmp_path / "gone"), str(tmp_path / "a")]
    out = np.zeros(9, np.uint8)
    pieces = int64(0, 1, 0, 2, 3), int64(4, 1, 0, 0, 6), int64(2, 2, 1, 2, 2)
    lost = _native.copy_pieces(sources, *pieces, out, int64(0, 2, 4, 5, 7))
    assert (out[:5].tobytes(), lost.tolist()) == (b"efYZa", [2, 3])


@pytest.mark.parametrize(
    "piece", [(1, 0, 1, 0), (0, 3, 1, 0), (0, -1, 1, 0), (0, 0, -1, 0), (0, 0, 3, 2), (0, 0, 1, -1)]
)
def test_a_piece_must_lie_in_its_source_and_its_target(piece):
    source, offset, size, target = map(int64, piece)
    with pytest.raises(ValueError, match="a piece"):
        _native.copy_pieces([b"abc"], source, offset, size, np.zeros(4, np.uint8), target)


def bytes_from_disk():
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="it needs Linux's I/O counters")
def test_a_local_shuffle_reads_a_cold_disk_in_long_stretches(tmp_path):
    path, amounts = tmp_path / "a.bin", {}
    path.write_bytes(noise(16 << 20))
    data = sf.tokens(path).windows(2048)
    for shuffle in (True, "local") * 3:  # the count is the process's, so the least is taken
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = bytes_from_disk()
        with sf.Loader(data, 16, shuffle=shuffle, prefetch=0) as loader:
            next(iter(loader))
        amounts[shuffle] = min(bytes_from_disk() - before, amounts.get(shuffle, 1 << 62))
    if not amounts[True]:
        pytest.skip("the temporary folder is not on a disk")
    assert amounts[True] < 1 << 20 < amounts["local"]


@pytest.mark.parametrize("count", [3, 100])  # read, and mapped
@pytest.mark.parametrize("keeps", [False, True])
def test_pieces_are_copied_from_a_file_and_one_too_short_is_lost(tmp_path, count, keeps):
    content = np.random.default_rng(0).integers(0, 256, 10 * count, np.uint8)
    content.tofile(path := tmp_path / "a")
    out, source, places = np.zeros_like(content), np.zeros(count, int), 10 * np.arange(count)
    pieces = source, places[::-1].copy(), source + 10, out, places
    pieces += (_native.KeptMappings(),) * keeps
    for replaced in (False, False, True):
        if replaced:
            path.unlink()
            (content := ~content).tofile(path)
        out[:] = 0
        assert len(_native.copy_pieces([str(path)], *pieces)) == 0
        assert np.array_equal(out, content.reshape(-1, 10)[::-1].ravel())
    content[:-1].tofile(path)
    assert _native.copy_pieces([str(path)], *pieces).tolist() == [0]
