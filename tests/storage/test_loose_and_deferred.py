"""Files that are not looked at when the data is opened."""

import pickle
import threading

import pytest

import shardfeed as sf
from shardfeed.storage.deferred import DeferredStore
from shardfeed.storage.files import TO_THE_END, File, LooseFile
from shardfeed.storage.local import LOCAL
from shardfeed.storage.paths import resolve
from shardfeed.storage.reading import FileSet
from support.storage import extents, files_at, reading

CHECKED = []


def all_of(ranges):
    return [ranges.read(i) for i in range(len(ranges))]


def test_loose_files_are_read_beside_the_files_of_a_set(tmp_path, web):
    web.files = {"/tar.bin": b"remote tar", "/clip": b"remote clip"}
    (tmp_path / "tar.bin").write_bytes(b"local tar")
    (tmp_path / "clip").write_bytes(b"local clip")
    loose = [LooseFile(*resolve(path)) for path in (tmp_path / "clip", f"{web.url}/clip")]
    files = FileSet(files_at([tmp_path, f"{web.url}/tar.bin"]), [one.store for one in loose])
    wanted = extents([(3, 0, TO_THE_END), (0, 6, 3), (2, 6, TO_THE_END), (1, 0, 6), (2, 1, 2)])
    ranges = pickle.loads(pickle.dumps(files)).stage(wanted._replace(loose=loose))
    assert all_of(ranges) == [b"remote clip", b"tar", b"clip", b"remote", b"oc"]


@pytest.mark.parametrize(("name", "size"), [("gone", TO_THE_END), ("gone", 2), ("short", 9)])
def test_a_bad_local_loose_file_fails_only_when_it_is_read(tmp_path, name, size):
    (tmp_path / "short").write_bytes(b"abc")
    loose = [LooseFile(LOCAL, str(tmp_path / one)) for one in ("short", name)]
    wanted = extents([(0, 0, 3), (1, 0, size)])._replace(loose=loose)
    ranges = FileSet([], [LOCAL]).stage(wanted)
    assert ranges.read(0) == b"abc"
    with pytest.raises(sf.DataError, match=name):
        ranges.read(1)


def test_remote_tars_and_loose_files_are_both_fetched_ahead(s3, proxy, options):
    url = s3.put({"tar.bin": bytes(1 << 20), **{f"{i}.wav": b"%d" % i for i in range(4)}})
    store, _ = resolve(url, options)
    chunks = [
        extents([(0, i << 17, 10), (1, 0, TO_THE_END)])._replace(
            loose=[LooseFile(store, f"{url}/{i}.wav")]
        )
        for i in range(4)
    ]
    together = {True: threading.Barrier(4, timeout=30), False: threading.Barrier(4, timeout=30)}

    def wait_for_the_others(seen):
        if seen.start is not None:
            together["tar.bin" in seen.path].wait()

    files = FileSet(files_at(f"{url}/tar.bin", options), [store])
    proxy.fault = wait_for_the_others
    with reading(files, chunks) as reader:
        assert [all_of(ranges) for _, ranges in reader] == [
            [bytes(10), b"%d" % i] for i in range(4)
        ]
    assert len(proxy.reads) == 8


def check_start(described, found):
    CHECKED.append(described.name)
    if found is None or found.read(0, 1).decode() != described.version:
        raise sf.DataError(f"{described} is not as listed.")


@pytest.mark.parametrize("remote", [False, True])
def test_a_deferred_file_is_checked_once_on_its_first_use(tmp_path, web, remote):
    CHECKED.clear()
    for name, content in {"a": b"abc", "b": b"xyz"}.items():
        (tmp_path / name).write_bytes(content)
        web.files[f"/{name}"] = content
    beneath, folder = resolve(web.url if remote else tmp_path)
    store = DeferredStore(beneath, check_start)
    files = FileSet([File(f"{folder}/{name}", 3, name, store) for name in "abc"])
    assert not CHECKED
    for _ in range(2):
        assert all_of(files.stage(extents([(0, 1, 2)]))) == [b"bc"]
    assert (files.files[0].read(), CHECKED) == (b"abc", ["a"])
    for place in (1, 2):
        with pytest.raises(sf.DataError, match="not as listed"):
            files.stage(extents([(place, 0, 1)]))
