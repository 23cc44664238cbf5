"""Long builds of the index of documents and of a packing plan: parts, kills, room and refusals."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed import _workers
from shardfeed.datasets.tokens import document_index, document_views, scanning
from shardfeed.order import packing
from shardfeed.storage import index_cache, index_files, indexes
from shardfeed.storage.index_files import Index, IndexWriter
from support.token_reference import documents_of
from support.tokens import EOS, joined, random_documents, write_bin, write_megatron


class Stopped(Exception):
    pass


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Shards with and without a record of their documents, for many packing groups."""
    monkeypatch.setattr(packing, "group_tokens", lambda seq_len: 150)
    monkeypatch.setattr(index_files, "_CHECKPOINT_EVERY", 0)
    monkeypatch.setattr(index_cache, "_PULSE", 0.01)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    folder = tmp_path / "data"
    folder.mkdir()
    for number in (0, 2):
        write_bin(folder / f"{number}.bin", joined(random_documents(40, seed=number)))
        write_megatron(folder / f"{number + 1}", [[], *random_documents(9 + number), [], []])
    return folder


def in_parts(patch, tokens=100, documents=7, pieces=5, threads=3):
    patch.setattr(document_index, "_USUAL_PART", tokens)
    patch.setattr(document_index, "_LARGEST_RECORD", tokens)
    patch.setattr(document_views, "_DOCUMENTS_AT_ONCE", documents)
    patch.setattr(packing, "_PIECES_AT_ONCE", pieces)
    patch.setattr(_workers, "usable_cores", lambda: threads)


def built(folder, seq_len=32, **options):
    """What the indexes hold, which are then deleted."""
    sf.tokens(folder, eos=EOS).pack(seq_len, **options)
    found = {one.kind: Index(Path(one.path)) for one in indexes.list_cached()}
    indexes.clear_cached(lambda _: True)
    return {
        kind: ({name: array.tolist() for name, array in index.arrays.items()}, index.facts)
        for kind, index in found.items()
    }


def stop_at(patch, count):
    """Each checkpoint is saved, and a build stops when it has gone `count` past its first."""
    checkpoint, seen = IndexWriter.checkpoint, []

    def stopping(writer, state):
        seen.append(writer)
        if seen.count(writer) > count:  # so its arrays are ahead of its last checkpoint
            raise Stopped
        checkpoint(writer, state)
        writer._saver.join()

    patch.setattr(IndexWriter, "checkpoint", stopping)


def stop_packing(folder, **options):
    sf.tokens(folder, eos=EOS).document(0)
    with pytest.MonkeyPatch.context() as patch:
        stop_at(patch, 3)
        with pytest.raises(Stopped):
            sf.tokens(folder, eos=EOS).pack(32, **options)


@settings(max_examples=25)
@given(
    sizes=st.tuples(st.integers(30, 3000), st.integers(1, 120), st.integers(1, 99)),
    threads=st.integers(1, 4),
    options=st.sampled_from(
        [
            {},
            {"too_long": "skip"},
            {"too_long": "truncate", "max_documents": 2},
            {"stored_pad": EOS},
        ]
    ),
)
def test_any_parts_give_what_one_part_gives(data, sizes, threads, options):
    expected = built(data, **options)
    with pytest.MonkeyPatch.context() as patch:
        in_parts(patch, *sizes, threads)
        assert built(data, **options) == expected


@pytest.mark.parametrize("options", [{}, {"too_long": "truncate", "stored_pad": EOS}])
def test_a_build_that_is_stopped_after_every_part_gets_to_the_end(data, monkeypatch, options):
    expected = built(data, **options)
    in_parts(monkeypatch, tokens=300)
    stop_at(monkeypatch, 1)
    for stops in range(60):  # noqa: B007
        try:
            found = built(data, **options)
            break
        except Stopped:
            continue
    assert 10 < stops < 59
    assert found == expected
    assert not [*indexes.indexes_folder().rglob("*.unfinished")]


@pytest.mark.parametrize("file", ["array-0", "checkpoint"])
@pytest.mark.parametrize("fault", ["flipped", "cut short", "gone"])
def test_damaged_parts_are_built_again(data, cache, monkeypatch, file, fault):
    expected = built(data)
    in_parts(monkeypatch)
    stop_packing(data)
    [path] = cache.rglob(file)
    content = path.read_bytes()
    path.write_bytes(bytes([content[0] ^ 1]) + content[1:] if fault == "flipped" else content[:9])
    if fault == "gone":
        path.unlink()
    assert built(data) == expected


def test_parts_of_other_data_or_settings_are_not_used(data, monkeypatch, tmp_path):
    def afresh(*arguments):
        with monkeypatch.context() as patch:
            patch.setenv("SHARDFEED_CACHE", str(tmp_path / "other"))
            return built(data, *arguments)

    in_parts(monkeypatch)
    stop_packing(data)
    assert built(data, 31) == afresh(31)
    before = (data / "0.bin").stat()
    write_bin(data / "0.bin", joined(random_documents(40, seed=0)[::-1]))
    os.utime(data / "0.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert built(data) == afresh()


def test_the_parts_of_a_builder_that_still_reports_are_left_to_it(data, cache, monkeypatch):
    in_parts(monkeypatch)
    stop_packing(data)
    [theirs] = cache.rglob("*.unfinished")
    reports = iter(range(99))
    monkeypatch.setattr(index_cache.IndexSlot, "_report", lambda _: next(reports))
    built(data)
    assert (theirs / index_files.CHECKPOINT).exists()


def test_parts_stay_for_a_week_or_until_the_cache_is_cleared(data, cache, monkeypatch):
    in_parts(monkeypatch)
    for is_old in (True, False):
        stop_packing(data)
        [left] = cache.rglob("*.unfinished")
        dead = left.rename(left.with_name(f"key@{socket.gethostname()}@999999999@0.unfinished"))
        saved = dead / index_files.CHECKPOINT
        index_cache.sweep()
        assert saved.exists()
        os.utime(saved, (0, 0)) if is_old else indexes.clear_cached()
        index_cache.sweep()
        assert not dead.exists()


RANK = """
import os, sys, shardfeed as sf
from shardfeed.datasets.tokens import document_views
from shardfeed.order import packing
from shardfeed.storage import index_files

packing.group_tokens = lambda seq_len: 150
document_views._DOCUMENTS_AT_ONCE, index_files._CHECKPOINT_EVERY = 20, 0

def finish(writer, *arguments):
    writer._saver.join()
    print("building", flush=True)
    sys.stdin.read()

corpus = sf.tokens(sys.argv[1], eos=int(sys.argv[2]))
corpus.document(0)
index_files.IndexWriter.finish = finish
corpus.pack(32)
"""


def test_a_waiting_rank_goes_on_from_a_builder_that_is_killed(data, monkeypatch):
    expected, add, packed = built(data), packing.Packer.add, []

    def counting(packer, positions, lengths, last):
        packed.extend(positions)
        return add(packer, positions, lengths, last)

    def waiting(describe, **options):
        if not options:
            assert f":{builder.pid}, which is building" in describe()
            builder.kill()
        return threading.Lock()  # any context

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RANK, data, str(EOS)], **pipes) as builder:
        assert builder.stdout.readline() == "building\n"
        monkeypatch.setattr(packing.Packer, "add", counting)
        monkeypatch.setattr(index_cache, "heartbeat", waiting)
        assert built(data) == expected
    assert 0 not in packed


@pytest.mark.parametrize("kind", ["documents-2", "pack-3"])
def test_a_disk_without_room_is_refused_first(tmp_path, cache, monkeypatch, kind):
    ids = np.random.default_rng(0).integers(0, 20, 400_000)
    corpus = sf.tokens(write_bin(tmp_path / "a.bin", ids), eos=9)
    monkeypatch.setattr(document_index, "_WORTH_A_SAMPLE", 0)
    monkeypatch.setattr(document_index, "_PROBE", 1000)
    if kind == "pack-3":
        corpus.document(0)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: type("Disk", (), {"free": 1234}))
        with pytest.raises(sf.ConfigError) as refusal:
            corpus.pack(64)
    assert refusal.match(f"{cache}.* and the disk has 1,234 free. Set SHARDFEED_CACHE")
    needed = int(str(refusal.value).split("needs about ")[1].split()[0].replace(",", ""))
    corpus.pack(64)
    [size] = [one.size for one in indexes.list_cached() if one.kind == kind]
    assert 0.9 * size < needed < 1.1 * size


def sparse(path, tokens, separators):
    """uint16 ids that are 0, but for those at `separators`, which are 9."""
    ids = np.lib.format.open_memmap(path, "w+", np.uint16, tokens)
    ids.reshape(-1)[:3] = 1, 2, 3
    ids.reshape(-1)[separators] = 9
    return path


@pytest.mark.filterwarnings("ignore:.*zeros")
def test_a_sample_of_a_huge_corpus_refuses_a_wrong_separator(tmp_path, monkeypatch):
    corpus = sf.tokens(sparse(tmp_path / "a.npy", (1 << 36,), [1 << 20]), eos=8)
    monkeypatch.setattr(scanning.DocumentFinder, "find", pytest.fail)
    for use in (lambda: corpus.pack(8), lambda: sf.Loader(corpus.windows(8), 1, fields="packed")):
        with pytest.raises(sf.ConfigError, match="eos=8 never occurs in 64 samples"):
            next(iter(use()))


@pytest.mark.parametrize("mark", ["eos", "bos"])
def test_a_sample_accepts_files_that_are_one_document_each(tmp_path, monkeypatch, mark):
    monkeypatch.setattr(document_index, "_WORTH_A_SAMPLE", 0)
    monkeypatch.setattr(document_index, "_PROBE", 2)
    documents = [[1] * 5000, [2] * 4999 + [9] if mark == "eos" else [9] + [2] * 4999]
    for number, ids in enumerate(documents):
        np.save(tmp_path / f"{number}.npy", np.array(ids))
    assert documents_of(sf.tokens(tmp_path, **{mark: 9})) == documents


@pytest.mark.filterwarnings("ignore:.*zeros")
def test_a_plan_goes_on_past_four_billion_documents(tmp_path, monkeypatch):
    """The build is told that all but its last documents are done."""
    count, begin = (1 << 32) + 6, IndexWriter.__init__
    corpus = sf.tokens(sparse(tmp_path / "a.npy", (count, 2), [-1]))
    assert (corpus.num_documents, corpus.document(count - 1).tolist()) == (count, [0, 9])

    def resumed(writer, *arguments):
        begin(writer, *arguments)
        writer.resumed = {"surveyed": count - 8, "pieces": count - 8}
        writer.facts = {"tokens": 2 * (count - 8), "dropped_tokens": 0, "dropped_documents": 0}

    monkeypatch.setattr(IndexWriter, "__init__", resumed)
    monkeypatch.setattr(IndexWriter, "require_room", lambda *sizes: None)
    plan = corpus.pack(8, stored_pad=False)._plan
    assert plan["first_piece"].tolist() == [count - 4, count]
    assert plan["position"].tolist() == [*range(2 * count - 16, 2 * count, 2)]
    assert plan.facts["tokens"] == 2 * count
