"""Which files `sf.tokens` opens, and with which settings."""

import os

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.formats.metadata import NAME, Checksum, Metadata
from shardfeed.formats.splits import MissingSplit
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


def test_paths_with_no_tokens_are_refused(tmp_path):
    fill(tmp_path / "below", "a.bin", "b.idx")
    with pytest.raises(sf.DataError, match=r"holds no token files.*\*\*/\*\.bin"):
        sf.tokens(tmp_path)
    with pytest.raises(sf.DataError, match=r"its \.bin is missing"):
        sf.tokens(tmp_path / "below/b.idx")


def test_an_empty_shard_among_good_ones_only_warns(tmp_path):
    (fill(tmp_path, "a.bin", "c.bin") / "b.bin").touch()
    with pytest.warns(UserWarning, match=r"empty: .*b\.bin"):
        assert names(sf.tokens(tmp_path)) == ["a.bin", "c.bin"]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train", ["Train1.bin", "web_train_000001.bin"]),
        ("val", ["a.valid.bin", "val.bin", "validation-0.bin"]),
        ("validation", ["a.valid.bin", "val.bin", "validation-0.bin"]),
        ("part1", ["part1.bin"]),
    ],
)
def test_split_keeps_files_with_that_whole_word(tmp_path, split, expected):
    folder = fill(
        tmp_path / "train", "pretrain.bin", "eval.bin", "values.bin", "part1.bin", "part10.bin"
    )
    fill(folder, "Train1.bin", "web_train_000001.bin", "a.valid.bin", "val.bin", "validation-0.bin")
    assert names(sf.tokens(folder, split=split)) == expected
    with pytest.raises(sf.ConfigError, match="has the word 'test'"):
        sf.tokens(folder, split="test")


def test_several_splits_are_an_error_in_a_folder_and_a_warning_in_a_pattern(tmp_path):
    fill(tmp_path, "web_val_000000.bin", "web_train_000001.bin", "web_train_000002.bin")
    with pytest.raises(sf.ConfigError, match=r'several splits.*web_val_000000.*split="train"'):
        sf.tokens(tmp_path)
    with pytest.warns(UserWarning, match="several splits"):
        assert len(sf.tokens(tmp_path / "*.bin").shards) == 3
    assert len(sf.tokens(sorted(tmp_path.iterdir())).shards) == 3


@pytest.mark.parametrize("held_out", ["test.bin", "dev.bin", "eval_0.bin"])
def test_every_usual_name_of_held_out_data_is_a_split(tmp_path, held_out):
    with pytest.raises(sf.ConfigError, match="several splits"):
        sf.tokens(fill(tmp_path, "train.bin", held_out))


def test_splits_may_be_folders(tmp_path):
    fill(tmp_path / "train", "a.bin", "b.bin"), fill(tmp_path / "validation", "c.bin")
    with pytest.raises(sf.ConfigError, match=r'splits \(train, validation\).*split="train"'):
        sf.tokens(tmp_path)
    with pytest.warns(UserWarning, match=r"several splits.*validation/c\.bin"):
        sf.tokens(tmp_path / "**/*.bin")
    for paths in (tmp_path, tmp_path / "**/*.bin", [tmp_path / "train", tmp_path / "validation"]):
        assert names(sf.tokens(paths, split="train")) == ["a.bin", "b.bin"]
        assert names(sf.tokens(paths, split="val")) == ["c.bin"]
        with pytest.raises(MissingSplit, match="'test'"):
            sf.tokens(paths, split="test")
    other = fill(tmp_path / "other", "d_train.bin", "d_val.bin")
    assert names(sf.tokens([other, tmp_path], split="val")) == ["d_val.bin", "c.bin"]


def test_a_folder_that_a_split_passes_over_is_reported(tmp_path, strict_warnings):
    web, math = fill(tmp_path / "web", "train.bin", "val.bin"), fill(tmp_path / "math", "0.bin")
    code = fill(tmp_path / "code")
    fill(code / "train", "1.bin"), fill(code / "val", "2.bin")
    assert names(sf.tokens([web, code], split="train")) == ["train.bin", "1.bin"]
    assert names(sf.tokens([web, code, math], split="val")) == ["val.bin", "2.bin"]
    assert names(sf.tokens([code, code / "val"], split="train")) == ["1.bin"]
    with pytest.warns(UserWarning, match=r"leaves out \S*math/0\.bin, without"):
        sf.tokens([code, math], split="train")
    with pytest.warns(UserWarning, match=r"leaves out \S*code/val/2\.bin, without"):
        assert names(sf.tokens(tmp_path / "**/*.bin", split="val")) == ["val.bin"]


def test_a_folder_that_a_pattern_passes_over_is_reported(tmp_path):
    fill(tmp_path / "web", "a.bin"), fill(tmp_path / "code", "b.parquet")
    fill(fill(tmp_path / "math") / "below", "c.bin")
    with pytest.warns(UserWarning, match=r"Leaving out \S*code/b\.parquet: "):
        assert names(sf.tokens(tmp_path / "{web,code}")) == ["a.bin"]
    with pytest.warns(UserWarning, match=r"Leaving out \S*math, "):
        assert names(sf.tokens(tmp_path / "{web,math}")) == ["a.bin"]


def test_folders_of_two_tokenizers_in_one_corpus_are_refused(tmp_path):
    folders = [
        prepared(tmp_path / name, "0.bin", tokenizer=name, vocabulary=vocabulary)
        for name, vocabulary in (("one", "00"), ("alias", "00"), ("two", "11"))
    ]
    assert sf.tokens(folders[:2])._stream.tokenizer.name == "one"
    with pytest.raises(sf.ConfigError, match=r"prepared with one .* with two"):
        sf.tokens(folders)


def test_a_held_out_file_among_unlabelled_ones_warns(tmp_path):
    with pytest.warns(UserWarning, match="several splits"):
        sf.tokens(fill(tmp_path, "shard_0.bin", "val.bin"))


def test_a_word_that_all_names_share_makes_no_second_split(tmp_path):
    assert len(sf.tokens(fill(tmp_path, "test_a.bin", "test_b.bin")).shards) == 2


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
    with pytest.warns(UserWarning, match=r"lacks 1\.bin"):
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
