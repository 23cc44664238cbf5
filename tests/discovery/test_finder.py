"""Which files the paths stand for. Nothing here reads a file's content."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfeed as sf
from shardfeed.discovery import discover
from shardfeed.discovery.patterns import find
from shardfeed.discovery.splits import MissingSplit
from shardfeed.formats.metadata import NAME, Checksum, Metadata
from shardfeed.formats.text import TextFiles
from shardfeed.formats.tokens.layouts import TOKENS

TEXT = TextFiles()


@pytest.fixture
def fill(tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("case")
    monkeypatch.chdir(root)

    def write(names, content=b"x"):
        for name in names.split():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        return root

    return write


def found(paths, kind=TOKENS, split=None):
    files = discover(paths, kind, split).files
    return " ".join(file.path.partition("/d/")[2] for file in files)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("d/train.bin d/val.bin", "train.bin"),
        ("d/trainData.bin d/valData.bin d/held_out.bin", "trainData.bin"),
        ("d/xKDevQ9.bin d/aValz.bin", "aValz.bin xKDevQ9.bin"),
        (
            "d/web_val_0.bin d/web_train_2.bin d/web_train_10.bin",
            "web_train_2.bin web_train_10.bin",
        ),
        ("d/Training/0.bin d/validation/0.bin d/test/0.bin", "Training/0.bin"),
        ("d/train/train_0.bin d/val/train_0.bin", "train/train_0.bin"),
        ("d/test_run_train.bin d/test_run_val.bin", "test_run_train.bin"),
        ("d/train_dev/0.bin d/train_nodev/0.bin", "train_nodev/0.bin"),
        ("d/train.bin d/train_val.bin d/test.bin", "train.bin"),
        ("d/test_a.bin d/test_b.bin", "test_a.bin test_b.bin"),
        ("d/pretrain.bin d/values.bin d/train.bin", "pretrain.bin train.bin values.bin"),
    ],
)
def test_a_folder_that_is_wholly_named_by_split_gives_its_training_split(fill, names, expected):
    fill(names)
    assert found("d") == expected


@pytest.mark.parametrize(
    ("names", "paths", "train"),
    [
        ("d/train.bin d/val.bin", "d/*.bin", "train.bin"),
        ("d/train.bin d/val.bin", ["d/val.bin", "d/train.bin"], "train.bin"),
        ("d/train.bin d/val.bin", "d/{train,val}.bin", "train.bin"),
        ("d/train/0.bin d/dev/0.bin", ["d/train", "d/dev"], "train/0.bin"),
        ("d/train/0.bin d/dev/0.bin", "d/*", "train/0.bin"),
        ("d/shard_0.bin d/holdout.bin", "d", "shard_0.bin"),
        (
            "d/a/train_0.bin d/b/train/0.bin d/b/val/0.bin",
            "d/**/*.bin",
            "a/train_0.bin b/train/0.bin",
        ),
    ],
)
def test_any_other_mixture_is_refused_until_split_is_given(fill, names, paths, train):
    fill(names)
    with pytest.raises(sf.ConfigError, match='split="train"'):
        found(paths)
    assert found(paths, split="train") == train
    assert len(found(paths, split="all").split()) == len(names.split())


def test_what_split_leaves_out_though_it_is_of_no_split_is_counted(fill):
    fill("d/train.bin d/extra.bin d/val.bin")
    with pytest.warns(UserWarning, match=r"leaves out 1 .*extra\.bin"):
        assert found("d", split="train") == "train.bin"
    assert found("d", split="validation") == "val.bin"
    with pytest.raises(MissingSplit, match="'test'"):
        found("d", split="test")


def test_any_word_chooses_files_but_brings_no_held_out_ones_along(fill):
    fill("d/de/train.bin d/de/val.bin d/en/0.bin d/en/val.bin d/part1.bin d/part10.bin")
    assert found("d", split="de") == "de/train.bin"
    assert found("d", split="part1") == "part1.bin"
    with pytest.raises(sf.ConfigError, match="held-out"):
        found("d", split="en")


def test_a_folder_of_just_the_split_s_name_is_read_alone(fill):
    fill("d/train/0.bin d/train_small/0.bin d/val/0.bin")
    with pytest.warns(UserWarning, match="leaves out 1 .*train_small"):
        assert found("d", split="train") == "train/0.bin"
    assert found("d/*/*.bin", split="train") == "train/0.bin train_small/0.bin"


def test_the_script_of_a_hub_repository_is_no_data(fill):
    fill("d/load.py d/data/a.jsonl")
    assert found("d", TEXT) == "data/a.jsonl"
    assert found("d/*.py", TEXT) == "load.py"


def test_a_prefix_opens_beside_megatron_s_cache_of_it(fill):
    fill("d/a.bin d/a.idx d/a/cache/GPTDataset_indices/0-GPTDataset-train-sample_index.npy")
    assert found("d/a") == found("d") == "a.bin"


def test_a_link_to_a_folder_that_is_read_anyway_is_refused(fill):
    (fill("d/v2/0.bin") / "d/latest").symlink_to("v2")
    with pytest.raises(sf.ConfigError, match="named twice"):
        found("d")
    assert found("d/latest") == "latest/0.bin"


def test_a_folder_above_may_name_the_split(fill):
    fill("d/train/0.bin d/train/1.bin")
    assert found("d/train", split="train") == "train/0.bin train/1.bin"
    with pytest.raises(MissingSplit):
        found("d/train", split="val")
    fill("d/dev-clean/84/0.bin")
    assert found("d/dev-clean", split="dev") == "dev-clean/84/0.bin"


def test_tables_that_no_name_divides_are_left_to_their_split_column(fill):
    fill("d/0.jsonl d/1.jsonl")
    assert not discover("d", TEXT, "val").is_chosen
    fill("d/test.jsonl")
    assert discover("d", TEXT, "train").is_chosen


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("d/a_test.txt d/train_ride.txt", "a_test.txt train_ride.txt"),
        ("d/river.txt d/test.txt", "river.txt test.txt"),
        ("d/wiki.test.txt d/wiki.train.txt", "wiki.train.txt"),
        ("d/Stories-train.txt d/StoriesV2-valid.txt", "Stories-train.txt"),
        ("d/train/a_test.txt d/test/b.txt", "train/a_test.txt"),
    ],
)
def test_the_title_of_a_document_is_no_split(fill, names, expected):
    fill(names)
    assert found("d", TEXT) == expected


def test_a_dataset_dict_declares_its_splits(fill):
    root = fill("d/train/0.arrow d/train_extra/0.arrow d/unsupervised/0.arrow")
    splits = {"splits": ["train", "train_extra", "unsupervised", "test"]}
    (root / "d/dataset_dict.json").write_text(json.dumps(splits))
    assert found("d") == found("d", split="train") == "train/0.arrow"
    assert found("d", split="unsupervised") == "unsupervised/0.arrow"
    with pytest.raises(sf.DataError, match="lacks test"):
        found("d", split="test")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("gone", [0, 1, 2])
def test_a_gap_in_numbered_shards_is_refused_unless_the_rest_are_named(fill, first, gone):
    names = [f"d/train-{first + n:05}-of-00003.parquet" for n in range(3) if n != gone]
    fill(" ".join(names))
    for paths in ("d", "d/*.parquet"):
        with pytest.raises(sf.DataError, match=r"lacks train-0000.-of-00003"):
            found(paths)
    assert len(found(names).split()) == 2
    assert len(found(f"d/train-0000[{names[0][12]}{names[1][12]}]*").split()) == 2


def test_an_older_series_of_shards_is_refused(fill):
    fill("d/a-0-of-1.parquet d/a-0-of-2.parquet d/a-1-of-2.parquet")
    with pytest.raises(sf.DataError, match="several series"):
        found("d")


def test_a_prepared_folder_holds_just_what_was_written(fill):
    root = fill("d/0.bin d/0.idx d/1.bin d/1.idx")
    files = {path.name: Checksum(1, "") for path in (root / "d").iterdir()}
    (root / "d" / NAME).write_bytes(
        Metadata(kind="text", finished=True, job="", files=files).encode()
    )
    assert found("d") == "0.bin 1.bin"
    fill("d/2.bin")
    with pytest.raises(sf.DataError, match=r"2\.bin, which its shardfeed\.json does not list"):
        found("d")
    assert found("d/*.bin") == "0.bin 1.bin 2.bin"
    (root / "d/1.bin").unlink()
    with pytest.raises(sf.DataError, match=r"lacks 1\.bin"):
        found("d/*.bin")


@pytest.mark.parametrize(
    ("kind", "names", "cause"),
    [
        (TOKENS, "d/0.bin d/1.bin.gz", r"1\.bin\.gz is compressed"),
        (TOKENS, "d/0.bin d/1.bin.part", r"1\.bin\.part is unfinished"),
        (TOKENS, "d/0.bin d/1.idx", r"1\.idx is an index"),
        (TOKENS, "d/0.bin d/1.npz", r"1\.npz may hold data"),
        (TOKENS, "d/0.bin d/parts/0.bin", "may be copies"),
        (TOKENS, "d/a.arrow d/b.parquet", "may be copies"),
        (TEXT, "d/a.jsonl d/a.jsonl.gz", "may be copies"),
        (TEXT, "d/a.jsonl d/files.txt", r"files\.txt may hold data"),
        (TEXT, "d/a.txt d/b.md", r"b\.md may hold data"),
    ],
)
def test_data_that_would_be_passed_over_or_repeated_is_refused(fill, kind, names, cause):
    fill(names)
    with pytest.raises(sf.ShardfeedError, match=cause):
        found("d", kind)


@pytest.mark.parametrize(
    ("kind", "names", "expected"),
    [
        (TOKENS, "d/0.bin d/0.idx d/README.md d/meta.pkl d/input.txt", "0.bin"),
        (TOKENS, "d/0_unshuffled.ds d/0.ds d/0.ds.index", "0.ds"),
        (TOKENS, "d/a.arrow d/cache-3f.arrow", "a.arrow"),
        (TEXT, "d/a.jsonl d/md5sums.txt d/README.md d/load.py d/LICENSE", "a.jsonl"),
        (TEXT, "d/a.jsonl d/README_zh.md d/a_md5.txt d/_SUCCESS d/_committed_12", "a.jsonl"),
    ],
)
def test_what_is_known_to_be_no_data_is_left_out_however_it_is_named(fill, kind, names, expected):
    fill(names)
    assert found("d", kind) == found("d/*", kind) == found(names.split(), kind) == expected


def test_a_table_beside_token_files_counts_only_if_it_holds_ids(fill):
    root = fill("d/0.bin")
    pq.write_table(pa.table({"url": ["a"]}), root / "d/about.parquet")
    assert found("d") == found("d/*") == "0.bin"
    pq.write_table(pa.table({"input_ids": [[1]]}), root / "d/more.parquet")
    assert found("d/*") == "0.bin more.parquet"
    with pytest.raises(sf.ConfigError, match=r"more\.parquet"):
        found("d")


def test_a_fault_in_another_split_does_not_matter(fill):
    fill("d/train/0.bin d/val/0.bin")
    fill("d/val/1.bin.gz", gzip.compress(b""))
    assert found("d") == "train/0.bin"
    with pytest.raises(sf.DataError, match="compressed"):
        found("d", split="val")


@pytest.mark.parametrize("paths", [["d/0.bin", "d/0.bin"], ["d", "d/0.bin"], ["d/*", "d/0*"]])
def test_a_file_named_twice_is_refused(fill, paths):
    fill("d/0.bin d/1.bin")
    with pytest.raises(sf.ConfigError, match="named twice"):
        found(paths)


def test_subfolders_are_searched_in_natural_order_and_a_link_back_is_not_followed(fill):
    root = fill("d/10/a.txt d/2/a.txt d/3.txt d/out/shardfeed.json d/out/x.txt")
    (root / "d/2/loop").symlink_to(root / "d")
    assert found("d", TEXT) == "2/a.txt 3.txt 10/a.txt"


def test_a_broken_link_is_not_passed_over(fill):
    (fill("d/0.bin") / "d/1.bin").symlink_to("gone")
    for paths in ("d", "d/*.bin"):
        with pytest.raises(sf.DataError, match=r"1\.bin is a broken link"):
            found(paths)


def test_a_range_without_end_is_given_up(tmp_path):
    faults = []
    find(f"{tmp_path}/{{0..99999}}.bin", report=lambda path, fault: faults.append(fault))
    assert "Check the range" in str(faults[-1])
    with pytest.raises(sf.ConfigError, match="patterns"):
        find(f"{tmp_path}/c*_{{99999..0}}.*")
    for ranges in ("{0..4294967296}", "{0..9999999999}{0..9999999999}"):
        with pytest.raises(sf.ConfigError, match="names"):
            find(f"{tmp_path}/{ranges}.bin")
