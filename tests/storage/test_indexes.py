import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.storage import indexes
from shardfeed.storage.indexes import cached_index
from support.storage import files_at

BUILDER = """
import os, sys, time
from shardfeed.storage.indexes import cached_index
from shardfeed.storage.paths import find

def build(writer):
    writer.append("a", [1])
    print("built", flush=True)
    os.kill(os.getpid(), 9) if sys.argv[2] == "die" else time.sleep(0.5)
    writer.append("a", [2])

print(cached_index("test-1", find(sys.argv[1], (".bin",))[0].files, None, build)["a"])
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


@pytest.mark.parametrize(
    ("name", "content"), [("bytes", "ab"), ("index.json", "{"), ("index.json", "[]")]
)
def test_a_damaged_index_is_built_again(data, index_of, name, content):
    (index_of(data).folder / name).write_text(content)
    assert index_of(data)["bytes"].tobytes() == b"abcde"


def test_the_start_after_a_kill_works(data):
    with builder(data, "die") as killed:
        assert killed.wait() == -signal.SIGKILL
    assert builder(data, "live").communicate()[0] == "built\n[1 2]\n"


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
