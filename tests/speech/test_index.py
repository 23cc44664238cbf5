"""The index: built once, in pieces, shared, and never out of date."""

import pickle
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import shardfeed as sf
from shardfeed import _threads
from shardfeed.formats.speech import mel_shards, places
from shardfeed.storage import arrays as large_arrays
from shardfeed.storage.indexes import Index
from shardfeed.tables import columnar
from support.speech import (
    assert_holds,
    clips,
    manifest_rows,
    write_corpus,
    write_folder,
    write_manifest,
    write_tar,
)


def described(speech):
    parts = [speech, *speech.by("language").values(), *speech.split(a=1, b=1).values()]
    return [(part._identity(), [item["utterance_id"] for item in part]) for part in parts]


def test_the_size_of_the_pieces_changes_nothing(tmp_path, monkeypatch):
    some = clips(range(1, 61), languages=("en", "de", "en", "fr"))
    write_corpus(tmp_path, some, 20)
    rows = [manifest_rows([some[n]], f"shard_{n // 20:03d}.tar")[0] for n in np.arange(60) * 7 % 60]
    whole = described(sf.utterances(write_manifest(tmp_path / "m.csv", rows)))
    monkeypatch.setattr(large_arrays, "CHUNK", 7)
    monkeypatch.setattr(_threads, "_PIECE", 5)
    monkeypatch.setattr(columnar, "BATCH_ROWS", 11)
    assert described(sf.utterances(write_manifest(tmp_path / "m.parquet", rows))) == whole


def test_many_rows_take_no_python_object_each(tmp_path, monkeypatch):
    monkeypatch.setattr(large_arrays, "CHUNK", 10_000)
    monkeypatch.setattr(_threads, "_PIECE", 5000)
    monkeypatch.setattr(_threads, "_MOST_THREADS", 1)  # or the peak depends on how threads overlap
    monkeypatch.setattr(places, "_READERS", 1)
    some = clips([5] * 100, languages=("en", "de"))
    rows = [
        row for n in range(4) for row in manifest_rows(some, write_tar(tmp_path / f"{n}.tar", some))
    ]
    small = sf.utterances(write_manifest(tmp_path / "small.parquet", rows))
    small.by("language"), small.split(train=9, val=1)  # for their imports
    manifest = write_manifest(tmp_path / "m.parquet", rows * 500)
    tracemalloc.start()
    try:
        speech = sf.utterances(manifest)
        parts = speech.by("language"), speech.split(train=9, val=1)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(speech) == sum(map(len, parts[0].values())) == 200_000
    assert kept < len(speech)
    assert peak < 50 * len(speech)
    assert len(pickle.dumps(parts)) < 10_000


def test_ranks_that_start_together_build_once(tmp_path):
    manifest = write_corpus(tmp_path, clips(range(1, 61), languages=("en", "de")))
    script = (
        "import sys, shardfeed as sf\n"
        "from shardfeed.storage.indexes import IndexWriter as W\n"
        "init = W.__init__\n"
        "W.__init__ = lambda *a: (print('built'), init(*a))[1]\n"
        "print(len(sf.utterances(sys.argv[1]).by('language')['de']), 'pyarrow' in sys.modules)"
    )
    command = [sys.executable, "-c", script, manifest]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    words = [word for rank in ranks for word in rank.communicate()[0].split()]
    assert (words.count("30"), words.count("built")) == (8, 5)  # each kind, and parts twice
    assert subprocess.check_output(command, text=True) == "30 False\n"


def test_the_index_holds_no_path_of_this_machine(tmp_path, cache):
    sf.utterances(write_corpus(tmp_path, clips([5, 6])))
    for folder in (cache / "indexes").glob("speech-[rp]*/*/"):
        for array in Index(folder).arrays.values():
            assert str(tmp_path).encode() not in array.tobytes()
    speech = sf.utterances(tmp_path)
    assert str(tmp_path) not in repr([speech._corpus.table.index.facts, speech._identity()])


CHANGES = {
    "spectrograms": lambda: clips([5, 6, 7], seed=1),
    "lengths": lambda: clips([5, 7, 6]),
    "manifest": lambda: clips([5, 6, 7], languages=("de",)),
}


@pytest.mark.parametrize("what", CHANGES)
@pytest.mark.parametrize("write", [write_corpus, write_folder])
def test_rewritten_data_is_indexed_again_and_refuses_an_old_state(tmp_path, what, write):
    path = write(tmp_path / "a", clips([5, 6, 7]))
    state = sf.Loader(sf.utterances(path), 1).state_dict()
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    sf.Loader(sf.utterances(moved), 1).load_state_dict(state)
    write(tmp_path / "a", CHANGES[what]())
    assert_holds(path, CHANGES[what]())
    with pytest.raises(sf.StateError, match=what):
        sf.Loader(sf.utterances(path), 1).load_state_dict(state)


def test_a_rewritten_loose_file_is_noticed_when_opened_or_else_when_read(tmp_path, monkeypatch):
    some = clips([5, 6, 7])
    write_folder(tmp_path / "a", some)
    manifest = write_manifest(tmp_path / "m.csv", manifest_rows(some, "a.tar"))
    sf.utterances(manifest)
    write_folder(tmp_path / "a", some := clips([5, 9, 7]))
    assert_holds(manifest, some)

    monkeypatch.setattr(places, "PROBES", 1)
    write_folder(tmp_path / "b", some)
    manifest = write_manifest(tmp_path / "n.csv", manifest_rows(some, "b.tar"))
    sf.utterances(manifest)
    write_folder(tmp_path / "b", (some := clips([5, 11, 7]))[1:])
    with pytest.raises(sf.DataError, match=r"u000001\.mel\.npy was changed.*open the data again"):
        sf.utterances(manifest)[1]
    assert_holds(manifest, some)


def test_a_tar_cut_short_in_a_run_is_an_error_that_leaves_the_position(tmp_path):
    loader = sf.Loader(sf.utterances(write_corpus(tmp_path, clips([50] * 9))), 3, prefetch=0)
    batches = iter(loader)
    next(batches)
    with open(tmp_path / "shard_000.tar", "r+b") as tar:
        tar.truncate(600)
    with pytest.raises(sf.DataError, match=r"shard_000\.tar was cut short"):
        next(batches)
    assert loader.position == 3


def test_an_interrupted_build_leaves_nothing_that_is_trusted(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    manifest = write_corpus(tmp_path, some := clips([5, 6, 7]), 1)
    with monkeypatch.context() as patch:
        patch.setattr(mel_shards, "find_members", interrupt)
        with pytest.raises(KeyboardInterrupt):
            sf.utterances(manifest)
    assert_holds(manifest, some)


def test_many_tars_and_loose_files_need_few_descriptors(tmp_path):
    write_corpus(tmp_path / "a", clips([5] * 300), 1)
    write_folder(tmp_path / "b", clips([5] * 300))
    script = (
        "import resource, sys, shardfeed as sf\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
        "for path in sys.argv[1:]:\n"
        "    print(sum(len(b['mel']) for b in sf.Loader(sf.utterances(path), 100)))"
    )
    command = [sys.executable, "-c", script, tmp_path / "a", tmp_path / "b"]
    assert subprocess.check_output(command, text=True).split() == ["300", "300"]
