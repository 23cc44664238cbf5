"""Which files `sf.tokens` opens, and with which settings."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfeed as sf
from shardfeed.formats.metadata import NAME, Checksum, Metadata
from shardfeed.storage.local import LocalStore
from support.tokens import write_bin, write_megatron, write_sparse


def fill(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        write_bin(folder / name, [5, 6, 9, 7, 9])
    return folder


def names(corpus):
    return [os.path.basename(shard.path) for shard in corpus.shards]


def prepared(folder, *files, finished=True, **settings):
    listed = dict.fromkeys(files, Checksum(10, ""))
    metadata = Metadata(kind="text", finished=finished, job="", files=listed, **settings)
    (fill(folder, *files) / NAME).write_bytes(metadata.encode())
    return folder


def test_matches_sort_naturally_and_a_list_keeps_its_order(tmp_path):
    fill(tmp_path, "s10.bin", "s2.bin", "s9.npy", ".hidden.bin", "notes.txt", "meta.pkl")
    assert names(sf.tokens(tmp_path)) == ["s2.bin", "s9.npy", "s10.bin"]
    assert names(sf.tokens(f"{tmp_path}/s{{10,2}}.bin")) == ["s2.bin", "s10.bin"]
    assert names(sf.tokens([tmp_path / "s10.bin", tmp_path / "s2.bin"])) == ["s10.bin", "s2.bin"]


@pytest.mark.parametrize("spelling", ["web.v1", "web.v1.bin", "web.v1.idx", "web*", "*"])
def test_a_megatron_pair_is_one_shard_however_it_is_named(tmp_path, spelling):
    write_megatron(tmp_path / "web.v1", [[1, 2], [3]])
    corpus = sf.tokens(tmp_path / spelling)
    assert (names(corpus), corpus.num_documents) == (["web.v1.bin"], 2)


def test_another_programs_index_or_state_beside_token_files_is_not_read(tmp_path):
    for name in ("index.json", "state.json"):
        (fill(tmp_path, "a.bin") / name).write_text("{}\n{}\n")
    assert names(sf.tokens(tmp_path)) == ["a.bin"]


def test_a_set_of_paths_is_sorted(tmp_path):
    shards = [f"s{number}.bin" for number in range(12)]
    assert names(sf.tokens(set(fill(tmp_path, *shards).iterdir()))) == shards
    assert names(sf.tokens(tmp_path.glob("*.bin"))) == shards


def test_a_list_of_shards_and_their_side_files_holds_each_shard_once(tmp_path):
    write_megatron(tmp_path / "a", [[1, 2], [3]])
    (fill(tmp_path, "b.ds") / "b.ds.loss").write_bytes(b"\1" * 5)
    assert names(sf.tokens(sorted(tmp_path.iterdir()), dtype="uint16")) == ["a.bin", "b.ds"]


@pytest.mark.parametrize("spelling", ["", "*"])
def test_the_indexes_that_megatron_caches_are_no_tokens(tmp_path, spelling):
    write_megatron(tmp_path / "web", [[1, 2], [3]])
    np.save(tmp_path / "web_train_indexmap_9ns_2sl_1234s_doc_idx.npy", np.arange(9))
    np.save(tmp_path / "0f3a-GPTDataset-train-shuffle_index.npy", np.arange(9))
    np.save(tmp_path / "0f3a-BlendedDataset-train-dataset_sample_index.npy", np.arange(9))
    assert names(sf.tokens(tmp_path / spelling)) == ["web.bin"]


@pytest.mark.parametrize("name", ["b.bin", "b.npy", "b.ds", "b.arrow", "b.parquet"])
def test_a_file_of_no_bytes_among_good_ones_is_refused(tmp_path, name):
    (fill(tmp_path, "a.bin", "c.bin") / name).touch()
    with pytest.raises(sf.DataError, match=name):
        sf.tokens([tmp_path / one for one in ("a.bin", name, "c.bin")])


def test_shards_that_say_they_are_empty_are_counted(tmp_path):
    write_megatron(fill(tmp_path, "a.bin") / "b", [])
    np.save(tmp_path / "c.npy", np.zeros(0, np.uint16))
    for name, content in {"d.ds": "", "d.ds.index": "", "d.ds.metadata": "gpt2|2\n0\n0"}.items():
        (tmp_path / name).write_text(content)
    with pytest.warns(UserWarning, match="3 of the files"):
        assert names(sf.tokens(tmp_path)) == ["a.bin"]
    (tmp_path / "d.ds.metadata").unlink()
    with pytest.raises(sf.DataError, match=r"d\.ds is empty"):
        sf.tokens(tmp_path)


def test_folders_of_two_tokenizers_in_one_corpus_are_refused(tmp_path):
    folders = [
        prepared(tmp_path / name, "0.bin", tokenizer=name, vocabulary=vocabulary)
        for name, vocabulary in (("one", "00"), ("alias", "00"), ("two", "11"))
    ]
    assert sf.tokens(folders[:2])._stream.tokenizer.name == "one"
    with pytest.raises(sf.ConfigError, match=r"prepared with one .* with two"):
        sf.tokens(folders)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "float32"}, "integer type"),
        ({"dtype": ">u2"}, "little-endian"),
        ({"dtype": "u-16"}, "integer type"),
        ({"column": 0}, "column must be a name"),
        ({"mask": 1}, "mask must be True, False"),
        ({"mask": "labels"}, "is no table"),
        ({"split": 0.9}, "must be a word"),
        ({"eos": -1}, "eos must be at least 0"),
        ({"eos": "</s>"}, "eos must be an integer"),
        ({"eos": 128001}, "uint16 tokens, so eos=128001 cannot occur"),
        ({"bos": 10, "vocab_size": 10}, "not below vocab_size"),
        ({"vocab_size": 0}, "at least 1"),
    ],
)
def test_wrong_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.tokens(fill(tmp_path, "a.bin"), **settings)


def test_a_prepared_folder_gives_the_defaults(tmp_path):
    folder = prepared(tmp_path / "a", "a.bin", eos=9, vocab_size=10)
    assert sf.tokens(folder).document(0).tolist() == [5, 6, 9]
    assert sf.tokens(folder, bos=9).document(0).tolist() == [5, 6]
    with pytest.raises(sf.DataError, match="vocab_size is 9"):
        sf.tokens(prepared(tmp_path / "b", "a.bin", vocab_size=9)).windows(4)[0]


def test_prepared_folders_that_disagree_are_unfinished_or_lack_a_shard_are_reported(tmp_path):
    first, second = (
        prepared(tmp_path / "a", "0.bin", "1.bin", eos=9),
        prepared(tmp_path / "b", "0.bin", eos=7),
    )
    with pytest.raises(sf.ConfigError, match=r"eos is 9 in .*a but 7 in .*b"):
        sf.tokens([first, second])
    with pytest.raises(sf.DataError, match="unfinished"):
        sf.tokens(prepared(tmp_path / "c", finished=False))
    (first / "1.bin").unlink()
    with pytest.raises(sf.DataError, match=r"lacks 1\.bin"):
        sf.tokens(first)


def test_opening_takes_one_small_look_at_a_shard_and_windows_none(tmp_path, monkeypatch, cache):
    for number in range(3):
        write_sparse(tmp_path / f"{number}.bin", 1 << 30, {0: [7]})
    looks, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda *args: looks.append(args[2]) or read(*args))
    corpus = sf.tokens(tmp_path, eos=1)
    corpus.windows(2048)[9], corpus.blocks(2048)[9]
    assert [sum(size for _, size in look) for look in looks] == [4096] * 3
    assert not list(cache.iterdir())


@pytest.mark.parametrize("kind", ["list", "table", "dataset", "dataset dict"])
def test_data_in_memory_opens_as_its_file_does(tmp_path, kind):
    rows = [{"input_ids": [5, 6, n], "labels": [-100, 6, n], "n": n} for n in range(7, 16)]
    data, split = (rows if kind == "list" else pa.Table.from_pylist(rows)), None
    if kind.startswith("dataset"):
        datasets = pytest.importorskip("datasets", "4")
        data = datasets.Dataset(data).shuffle(seed=0).select(range(6))
        rows = data.to_list()
        if kind == "dataset dict":
            data, split = datasets.DatasetDict(train=data.select([0]), test=data), "test"
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    found, expected = (
        sf.Loader(corpus.where("n > 8").rows(3), 2).batch(0)
        for corpus in (sf.tokens(data, split=split), sf.tokens(tmp_path))
    )
    np.testing.assert_equal(found, expected)
