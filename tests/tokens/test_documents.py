"""The index of documents, and files that change or abound."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.datasets.tokens import scanning
from support.token_reference import documents_of, read
from support.tokens import EOS, joined, random_documents, write_bin, write_megatron


def python(script, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_edges_end_documents_and_tokens_before_the_first_bos_form_one(tmp_path):
    write_bin(tmp_path / "0.bin", [1, 9, 9, 2])
    write_bin(tmp_path / "1.bin", [9, 3, 9])
    assert documents_of(sf.tokens(tmp_path, eos=9)) == [[1, 9], [9], [2], [9], [3, 9]]
    assert documents_of(sf.tokens(tmp_path, bos=9)) == [[1], [9], [9, 2], [9, 3], [9]]
    assert documents_of(sf.tokens(tmp_path, eos=9, bos=2)) == [[1, 9], [9], [2], [9], [3, 9]]


def test_empty_documents_keep_their_numbers_among_shards_of_all_kinds(tmp_path):
    indexed = [[], [], [1, 2], [], [3], []]
    write_megatron(tmp_path / "0", indexed)
    write_bin(tmp_path / "1.bin", [4, 9, 5])
    np.save(tmp_path / "2.npy", np.array([[6, 9], [9, 7]]))
    write_megatron(tmp_path / "3", indexed)
    corpus = sf.tokens(tmp_path, eos=9)
    assert documents_of(corpus) == [*indexed, [4, 9], [5], [6, 9], [9, 7], *indexed]
    assert corpus.document(-2).tolist() == [3]
    assert len(corpus.rows(2)) == 8
    assert read(corpus.blocks(3), "cu_seqlens")["cu_seqlens"].tolist() == [
        0,
        2,
        3,
        5,
        6,
        8,
        9,
        11,
        12,
    ]
    with pytest.raises(IndexError):
        corpus.document(16)


@pytest.mark.parametrize("mark", ["eos", "bos"])
def test_a_scan_in_many_reads_and_jobs_misses_nothing(tmp_path, monkeypatch, mark):
    monkeypatch.setattr(scanning, "_READ", 16)
    monkeypatch.setattr(scanning, "_READS_PER_JOB", 3)
    expected = []
    for number, dtype in enumerate(["uint16", "int64", "uint32"]):
        some = [one.tolist() for one in random_documents(150, 40 // (1 + 9 * number), seed=number)]
        expected += some if mark == "eos" else [one[::-1] for one in some]
        np.save(tmp_path / f"{number}.npy", joined(expected[-150:], dtype))
    assert documents_of(sf.tokens(tmp_path, **{mark: EOS})) == expected


@pytest.mark.parametrize("added", ["0.bin", "25.bin", "90.bin"])
def test_after_a_shard_is_added_only_that_one_is_read(tmp_path, cache, monkeypatch, added):
    folder = tmp_path / "data"
    folder.mkdir()
    for number in (1, 3):
        write_bin(folder / f"{number}0.bin", joined(random_documents(20, seed=number)))
        write_megatron(folder / f"{number + 1}0", [[], *random_documents(9, seed=number), [], []])
    sf.tokens(folder, eos=EOS).pack(32)
    write_bin(folder / added, joined(random_documents(7)))

    find, asked = scanning.DocumentFinder.find, []
    monkeypatch.setattr(
        scanning.DocumentFinder, "find", lambda self, part: asked.extend(part) or find(self, part)
    )
    corpus = sf.tokens(folder, eos=EOS)
    found = documents_of(corpus), read(corpus.pack(32), "packed")
    assert [corpus.shards[one.shard].path for one in asked] == [str(folder / added)]
    assert [len(list(cache.glob(f"indexes/{kind}*/"))) for kind in ("doc", "pack")] == [1, 1]

    monkeypatch.setenv("SHARDFEED_CACHE", str(tmp_path / "empty cache"))
    corpus = sf.tokens(folder, eos=EOS)
    np.testing.assert_equal(found, (documents_of(corpus), read(corpus.pack(32), "packed")))


def test_an_index_is_not_copied_for_another_separator_or_another_part_of_a_file(tmp_path):
    write_bin(tmp_path / "0.bin", [1, 9, 2, 8, 3, 9, 4, 9])
    assert documents_of(sf.tokens(tmp_path, eos=9)) == [[1, 9], [2, 8, 3, 9], [4, 9]]
    assert documents_of(sf.tokens(tmp_path, eos=8)) == [[1, 9, 2, 8], [3, 9, 4, 9]]
    parts = sf.tokens(tmp_path, eos=9).split(a=1, b=3)
    assert list(map(documents_of, parts.values())) == [[[1, 9]], [[2, 8, 3, 9], [4, 9]]]


def test_a_separator_that_never_occurs_is_refused_wherever_documents_are_needed(tmp_path):
    path = write_bin(tmp_path / "a.bin", [1, 2, 3])
    with pytest.raises(sf.ConfigError, match="eos=9 never occurs"):
        sf.tokens(path, eos=9).pack(2)
    with pytest.raises(sf.ConfigError, match="bos=9 never occurs"):
        read(sf.tokens(path, bos=9).windows(2), "packed")


def test_a_part_of_a_corpus_may_lack_the_separator(tmp_path):
    parts = sf.tokens(write_bin(tmp_path / "a.bin", [1, 9, 2, 3]), eos=9).split(a=1, b=1)
    assert documents_of(parts["b"]) == [[2, 3]]


def test_data_rewritten_at_the_same_path_gets_a_new_index_and_identity(tmp_path):
    before = sf.tokens(write_bin(tmp_path / "a.bin", [1, 9, 2, 9]), eos=9).pack(4)
    after = sf.tokens(write_bin(tmp_path / "a.bin", [1, 2, 9, 9]), eos=9).pack(4)
    assert read(after, "packed")["cu_seqlens"].tolist() == [0, 3, 4]
    assert before._identity() != after._identity()


def test_a_rewritten_side_file_gets_a_new_index_and_identity(tmp_path):
    before = sf.tokens(write_megatron(tmp_path / "a", [[1], [2, 3]])).rows(2)
    write_megatron(tmp_path / "b", [[1, 2], [3]])
    os.replace(tmp_path / "b.idx", tmp_path / "a.idx")
    os.utime(tmp_path / "a.idx", ns=(1, 1))
    after = sf.tokens(tmp_path / "a").rows(2)
    assert after[0]["input_ids"].tolist() == [1, 2]
    assert before._identity() != after._identity()


@pytest.mark.parametrize("fault", ["cut short", "replaced", "overwritten"])
@pytest.mark.parametrize("already_open", [False, True])
def test_a_shard_that_changes_during_a_run_is_an_error(tmp_path, fault, already_open):
    path = write_bin(tmp_path / "a.bin", range(100))
    os.utime(path, ns=(1, 1))
    view = sf.tokens(path).windows(9)
    if already_open:
        view[0]
    if fault == "cut short":
        os.truncate(path, 50)
    elif fault == "replaced":
        os.replace(write_bin(tmp_path / "new", range(1, 101)), path)
    else:
        write_bin(path, range(1, 101))
    for index in (0, -1):
        with pytest.raises(sf.DataError, match=r"a\.bin was .* after it was opened"):
            view[index]


BUILD = """
import os, sys, shardfeed as sf
from shardfeed.storage.indexes import IndexWriter
finish = IndexWriter.finish
def finish_loudly(*arguments):
    print("built", flush=True)
    if sys.argv[2] == "die":
        os.kill(os.getpid(), 9)
    finish(*arguments)
IndexWriter.finish = finish_loudly
print(len(sf.tokens(sys.argv[1], eos=9).pack(4)))
"""


def test_after_a_killed_build_eight_ranks_build_each_index_once_from_read_only_data(tmp_path):
    write_bin(tmp_path / "a.bin", [1, 9] * 1000)
    tmp_path.chmod(0o555)
    killed = python(BUILD, tmp_path, "die")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    ranks = [python(BUILD, tmp_path, "live") for _ in range(8)]
    lines = sorted(line for rank in ranks for line in rank.communicate()[0].split())
    tmp_path.chmod(0o755)
    assert lines == ["500"] * 8 + ["built"] * 2  # the documents and the packing
    assert os.listdir(tmp_path) == ["a.bin"]


MANY_SHARDS = """
import resource, sys, numpy as np, psutil, shardfeed as sf
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
corpus = sf.tokens(sys.argv[1], eos=9)
loader, sizes, total = sf.Loader(corpus.windows(128), 20, fields="packed"), [], 0
for epoch in range(3):
    total += sum(int(batch["input_ids"][:, 0].sum()) for batch in loader)
    sizes.append(psutil.Process().memory_info().rss)
print(corpus.num_documents, total, sizes[2] - sizes[0])
"""


def test_3000_shards_need_few_descriptors_and_flat_memory(tmp_path):
    for number in range(3000):
        write_bin(tmp_path / f"{number}.bin", [10 + number] * 1280 + [9])
    count, total, growth = map(int, python(MANY_SHARDS, tmp_path).communicate()[0].split())
    assert (count, total) == (3000, 3 * 10 * sum(range(10, 3010)))
    assert growth < 8 << 20
