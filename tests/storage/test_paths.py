import os
import pickle
import re
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.discovery.patterns import find
from shardfeed.storage.files import for_each
from shardfeed.storage.paths import in_natural_order, resolve
from support.storage import files_at

NAMES = [
    "s1.bin",
    "s2.bin",
    "s10.bin",
    "s1.idx",
    ".hidden.bin",
    "odd[1].bin",
    "a {b,c} é%20.txt",
    "deep/t008.bin",
    "deep/t009.bin",
    "deep/t010.bin",
    "deep/er/u.bin",
    "folder.bin/v.txt",
]


@pytest.fixture(params=["disk", "s3"])
def tree(request, tmp_path):
    """The root of the same files in either place, and the options for it."""
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return s3.put({name: name.encode() for name in NAMES}), s3.options()
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name, encoding="utf-8")
    return str(tmp_path), None


def test_paths_expand_alike_on_disk_and_in_a_bucket(tree):
    root, options = tree
    expected = {
        "deep/*": ["deep/t008.bin", "deep/t009.bin", "deep/t010.bin"],
        "s_OP_1..2_CL_.bin": ["s1.bin", "s2.bin"],
        "s1": ["s1.bin"],
        "s*.bin": ["s1.bin", "s2.bin", "s10.bin"],
        "s?.bin": ["s1.bin", "s2.bin"],
        "s[2-9].bin": ["s2.bin"],
        ".h*": [".hidden.bin"],
        "odd[1].bin": ["odd[1].bin"],
        "a {b,c} é%20.txt": ["a {b,c} é%20.txt"],
        "s{10,2}.bin": ["s2.bin", "s10.bin"],
        "s{1..2}": ["s1.bin", "s2.bin"],
        "deep/t{009..010}.bin": ["deep/t009.bin", "deep/t010.bin"],
        "*/t*8.bin": ["deep/t008.bin"],
        "**/u.bin": ["deep/er/u.bin"],
        "deep/er/../../s2.bin": ["s2.bin"],
        "deep//er/./u.bin": ["deep/er/u.bin"],
    }
    for pattern, names in expected.items():
        [found] = find(f"{root}/{pattern}", options, prefix_of=".bin")
        assert [file.path for file in found.files] == [f"{root}/{name}" for name in names], pattern
        assert [file.read().decode() for file in found.files] == names


def test_a_list_keeps_its_order_and_takes_path_objects(tree):
    root, options = tree
    files = files_at([f"{root}/s10.bin", Path(f"{root}/s1.bin")], options)
    assert [file.name for file in files] == ["s10.bin", "s1.bin"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("s3.bin", "s3.bin does not exist"),
        ("s{1..3}.bin", "s3.bin does not exist"),
        ("*.npy", r"No file matches .*\*\.npy"),
        ("s1.bin/x", "x does not exist"),
    ],
)
def test_what_is_missing_is_named(tree, pattern, message):
    with pytest.raises(sf.DataError, match=message):
        files_at(f"{tree[0]}/{pattern}", tree[1])


def test_a_file_knows_its_siblings_and_survives_pickling(tree):
    [file] = pickle.loads(pickle.dumps(files_at(f"{tree[0]}/s1.bin", tree[1])))
    assert file.sibling("s1.idx").read() == b"s1.idx"
    assert file.sibling("s2.idx") is None
    assert file.sibling("deep") is None


def test_ranges_and_streams(tree):
    [file] = files_at(f"{tree[0]}/deep/t008.bin", tree[1])
    assert file.read_ranges([(5, 4), (0, 6), (13, 0), (1, 1)]) == [b"t008", b"deep/t", b"", b"e"]
    stream = file.open(buffer_size=4)
    stream.seek(-3, os.SEEK_END)
    assert (stream.read(), stream.read(), stream.tell()) == (b"bin", b"", 13)
    with pytest.raises(sf.DataError, match="bytes 10 to 14 are needed, but the file has 13"):
        file.read(10, 4)


@pytest.mark.parametrize("paths", [[], "", None, 7, b"x.bin", ["x.bin", None]])
def test_what_is_no_path_is_refused(paths):
    with pytest.raises(sf.ConfigError, match="Expected a path"):
        files_at(paths)


def test_local_paths_are_made_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in ["a b.bin", "~/a b.bin", (tmp_path / "a b.bin").as_uri()]:
        assert resolve(path)[1] == str(tmp_path / "a b.bin")


def test_a_changed_file_is_never_read(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"old")
    [file] = files_at(tmp_path)
    (tmp_path / "a.bin").write_bytes(b"new")
    os.utime(file.path, ns=(1, 1))
    with pytest.raises(sf.DataError, match="changed after it was opened"):
        file.read()


def test_slow_looks_keep_their_order():
    assert for_each(lambda n: time.sleep(0.03) or n, range(40)) == list(range(40))


@given(
    st.lists(st.text("01a9./", max_size=5)) | st.lists(st.text("019", max_size=3)),
    st.sampled_from(["", "/data7/", "/shard_1"]),
)
def test_the_quick_sort_of_paths_is_the_natural_order(names, start):
    def key(path):
        runs = re.findall(r"(\D*)(\d*)", path)[:-1] or [("", "")]
        return [
            part for text, digits in runs for part in ([text, int(digits)] if digits else [text])
        ], path

    paths = [start + name + "." for name in names]
    assert in_natural_order(paths) == sorted(paths, key=key)
