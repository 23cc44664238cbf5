import gzip
import json
import re

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardfeed as sf
from shardfeed.datasets import audit
from support.commands import run, run_json, write_tokenizer
from support.speech import (
    clips,
    manifest_rows,
    members,
    write_corpus,
    write_folder,
    write_manifest,
    write_members,
    write_tar,
)
from support.tokens import random_documents, write_bin, write_llmc, write_megatron


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(audit, "CHUNK", 200)
    monkeypatch.setattr("shardfeed.datasets.tokens.verifying.CHUNK", 168)


def problems(*args):
    result = run_json("verify", *args, code=1)
    assert not result["ok"]
    return [(p["kind"], p["path"].rpartition("/")[2], p["message"]) for p in result["problems"]]


def kinds(*args):
    return [problem[:2] for problem in problems(*args)]


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def test_sound_files_of_every_split(tmp_path):
    write_bin(tmp_path / "train.bin", range(900))
    write_llmc(tmp_path / "val.bin", range(100))
    result = run_json("verify", tmp_path)
    assert (result["ok"], result["files"], result["bytes"]) == (True, 2, 3024)
    assert (result["tokens"], result["largest_id"]) == (1000, 899)
    assert run_json("verify", tmp_path, "--split", "val")["tokens"] == 100
    assert run("verify", tmp_path).out.endswith("No problems found.\n")


def test_each_bad_token_file_is_reported(tmp_path):
    write_bin(tmp_path / "0.bin", range(50))
    cut(write_llmc(tmp_path / "1.bin", range(50)), -2)
    cut(write_bin(tmp_path / "2.bin", range(50)), -1)
    write_bin(tmp_path / "3.bin", [])
    for name in "456":
        write_megatron(tmp_path / name, random_documents(20, eos=99))
    cut(tmp_path / "4.bin", -2)
    overwrite(tmp_path / "5.idx", 34 + 4 * 7, b"\xff")  # a length that opening does not look at
    (tmp_path / "6.bin").unlink()
    write_bin(tmp_path / "7.bin", [5] * 700 + [100, 5, 2000])
    np.save(tmp_path / "8.npy", np.array([5, -1], np.int32))

    found = problems(tmp_path, "--vocab-size", 100)
    assert [problem[:2] for problem in found] == [
        *(("corrupt", f"{name}.bin") for name in "12345"),
        ("missing", "6.bin"),
        ("id out of range", "7.bin"),
        ("id out of range", "8.npy"),
    ]
    assert (
        "2 of its ids outside a vocabulary of 100; the first is 100, at offset 700" in found[6][2]
    )
    assert "8 problems in 8 files." in run("verify", tmp_path, "--vocab-size", 100, code=1).out
    assert "below 0" in problems(tmp_path / "8.npy")[0][2]


def test_gaps_in_a_range_leave_the_rest_checked(tmp_path):
    write_bin(tmp_path / "1.bin", range(50))
    cut(write_bin(tmp_path / "3.bin", range(50)), -1)
    expected = [("missing", "0.bin"), ("missing", "2.bin"), ("corrupt", "3.bin")]
    assert kinds(tmp_path / "{0..3}.bin") == expected


def test_a_config_is_checked_in_all_its_splits_and_each_file_once(tmp_path):
    write_bin(tmp_path / "a.bin", range(50))
    write_bin(tmp_path / "b.bin", range(50))
    write_bin(tmp_path / "c.bin", range(51))
    (tmp_path / "a.yaml").write_text(
        "sources: {x: {tokens: a.bin, splits: [9, 1]}, y: {tokens: {train: b.bin, val: c.bin}}}"
    )
    assert run_json("verify", tmp_path / "a.yaml")["files"] == 3
    assert kinds(tmp_path / "a.yaml", "--vocab-size", 50) == [("id out of range", "c.bin")]


def test_checksums_find_what_still_looks_sound(tmp_path):
    (tmp_path / "in.jsonl").write_text((json.dumps({"text": "a b " * 50}) + "\n") * 9)
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json", ["?", "a", "b"])
    out = tmp_path / "out"
    sf.prepare.text(
        tmp_path / "in.jsonl", tokenizer=tokenizer, eos=0, out=out, shard_tokens=300, workers=1
    )
    first, second, third = sorted(out.glob("*.bin"))
    assert run_json("verify", out)["checksums"] == 6

    overwrite(first, 400, b"\2\0\2\0")
    overwrite(second, 400, b"\7\0")  # past the recorded vocabulary
    third.unlink()
    third.with_suffix(".idx").unlink()
    assert kinds(out) == [
        ("checksum", first.name),
        ("id out of range", second.name),
        ("checksum", second.name),
        ("missing", third.with_suffix(".idx").name),
    ]


def test_a_prepared_tar_with_a_changed_value(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "CHUNK", 1 << 16)
    sf.prepare.speech(real_data / "speech/ljspeech", features="nemo", out=tmp_path, workers=1)
    result = run_json("verify", tmp_path / "manifest.parquet")
    assert (result["utterances"], result["checksums"]) == (8, 2)
    [tar] = tmp_path.glob("*.tar")
    overwrite(tar, 10_000, b"\0\0")
    assert kinds(tmp_path) == [("checksum", tar.name)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_each_fault_of_mel_tars_is_reported(tmp_path, dtype, cache):
    some = clips([20] * 24, dtype=dtype)
    some[0].mel[0, 0] = -np.finfo(dtype).max
    some[1].mel[7, 19], some[3].mel[0, :2] = np.nan, -np.inf
    some[21].mel = some[21].mel[:4]
    manifest = write_corpus(tmp_path, some, per_shard=4)
    write_tar(tmp_path / "shard_001.tar", some[4:6])
    cut(tmp_path / "shard_002.tar", 3000)
    (tmp_path / "shard_003.tar").unlink()
    files = [file for clip in some[16:20] for file in members(clip)]
    write_members(tmp_path / "shard_004.tar", [(files[0][0], files[0][1][:-8]), *files[1:]])

    found = problems(manifest)
    expected = [
        ("not finite", 0, "u000001.mel.npy holds NaN or infinity in 1 of 160"),
        ("not finite", 0, "u000003.mel.npy holds NaN or infinity in 2 of 160"),
        ("missing member", 1, "u000006"),
        ("missing member", 1, "u000007"),
        ("corrupt", 2, "cut short"),
        ("corrupt", 4, "u000016.mel.npy is cut short"),
        ("corrupt", 5, "'u000021' has 4 bands"),
        ("missing", 3, "is not there"),
    ]
    for problem, (kind, shard, text) in zip(found, expected, strict=True):
        assert problem[:2] == (kind, f"shard_00{shard}.tar")
        assert text in problem[2]
    assert not any(path.name.startswith("speech-rows") for path in cache.rglob("*"))


def test_a_member_that_no_row_names_is_no_fault(tmp_path):
    some = clips([20] * 3)
    some[1].mel[0, 0] = np.nan
    write_tar(tmp_path / "a.tar", some)
    manifest = write_manifest(tmp_path / "m.csv", manifest_rows(some[::-2], "a.tar"))
    assert run_json("verify", manifest)["utterances"] == 2
    assert kinds(tmp_path / "a.tar") == [("not finite", "a.tar")]


@pytest.mark.parametrize("listed_by", [None, "shard_path", "mel_path"])
def test_extracted_folders(tmp_path, listed_by):
    some = clips([20] * 5)
    some[3].mel[0, 0] = np.inf
    path = folder = write_folder(tmp_path / "a", some)
    if listed_by:
        rows = manifest_rows(some, "a.tar")
        for row in rows * (listed_by == "mel_path"):
            row["mel_path"] = f"{row.pop('shard_path')[0]}/{row['segment_id']}.mel.npy"
        path = write_manifest(tmp_path / "m.jsonl", rows)
    (folder / "u000001.mel.npy").unlink()
    cut(folder / "u000002.mel.npy", 200)
    missing, *others = problems(path)
    assert "u000001.mel.npy" in missing[2]
    expected = [("corrupt", "u000002.mel.npy"), ("not finite", "u000003.mel.npy")]
    assert [problem[:2] for problem in others] == expected


def test_a_broken_manifest_and_a_flood_of_faults(tmp_path):
    some = clips([5] * 30)
    manifest = write_corpus(tmp_path, some)
    write_tar(tmp_path / "shard_000.tar", some[:1])
    shown = run("verify", manifest, code=1).out
    assert shown.count("has no u0") == 10
    assert "19 more in" in shown
    cut(manifest, -9)
    assert kinds(manifest) == [("corrupt", "manifest.parquet")]


@pytest.mark.parametrize(
    ("written", "read"), [("int64", "uint32"), ("uint16", "uint32"), ("uint32", "uint16")]
)
def test_ids_of_the_wrong_width_and_the_advice(tmp_path, written, read):
    path = write_bin(tmp_path / "a.bin", np.arange(3000) * 7919 % 50_000, written)
    [(kind, _, message)] = problems(path, "--dtype", read)
    assert kind == "wrong width"
    advised = re.search(r'dtype="(\w+)"', message)[1]
    assert run_json("verify", path, "--dtype", advised)["tokens"] == 3000


def test_a_wider_part_that_opening_does_not_look_at(tmp_path, monkeypatch):
    monkeypatch.setattr("shardfeed.datasets.tokens.verifying.CHUNK", 4096)
    ids = np.arange(4096) * 7919 % 50_000
    parts = [ids.astype(dtype).tobytes() for dtype in ("u2", "u4", "u2", "u2", "u2", "u2")]
    (tmp_path / "a.bin").write_bytes(b"".join(parts))
    assert kinds(tmp_path / "a.bin") == [("wrong width", "a.bin")]


def test_files_that_hold_no_ids(tmp_path):
    (tmp_path / "0.bin").write_bytes(gzip.compress(bytes(range(256)) * 9, mtime=0) + b"\0" * 3)
    (tmp_path / "1.bin").write_text("<!DOCTYPE html><html><body>Access denied</body></html>")
    assert kinds(tmp_path, "--dtype", "uint8") == [("corrupt", "0.bin"), ("corrupt", "1.bin")]


def test_every_row_of_a_table_and_of_its_mask_is_read(tmp_path):
    ids = [[*range(n, n + 50)] for n in range(400)]
    labels = [[-100] * 40 + row[40:] for row in ids]
    for name in ("train/0", "train/1", "train/2", "val/0"):
        own = {"train/1": [*labels[:-1], [*ids[-1][1:], -100]], "val/0": [[-100] * 50] * 400}
        (tmp_path / name).parent.mkdir(exist_ok=True)
        table = pa.table({"input_ids": ids, "labels": own.get(name, labels)})
        parquet.write_table(table, tmp_path / f"{name}.parquet", row_group_size=100)
    shifted, unscored = problems(tmp_path)
    assert shifted[1] == "1.parquet"
    assert "shifted" in shifted[2]
    assert unscored[:2] == ("mask", "0.parquet")
    assert run_json("verify", tmp_path, "--mask", "false")["tokens"] == 80_000
    assert "score 20.0% of their 20,000 tokens" in run("verify", tmp_path / "train/0.parquet").out
    assert kinds(tmp_path / "train/0.parquet", "--vocab-size", 448) == [
        ("id out of range", "0.parquet")
    ]


def test_a_listing_is_held_against_its_shards(tmp_path):
    for name in "0123":
        write_bin(tmp_path / f"{name}.bin", range(50))
    listing = tmp_path / "all.listing"
    run("index", tmp_path, "--listing", listing, "--vocab-size", 50)
    assert run_json("verify", listing)["tokens"] == 200
    (tmp_path / "1.bin").unlink()
    write_bin(tmp_path / "2.bin", range(51))
    assert kinds(listing) == [("not as listed", "1.bin"), ("not as listed", "2.bin")]


def test_sources_of_two_tokenizers(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "a b"}')
    for name in ("ab", "ba"):
        tokenizer = write_tokenizer(tmp_path / f"{name}.json", ["?", *name])
        sf.prepare.text(
            tmp_path / "in.jsonl", tokenizer=tokenizer, eos=0, out=tmp_path / name, workers=1
        )
    (tmp_path / "a.yaml").write_text("sources: {one: ab, other: ba}")
    assert re.search("'one' .* 'other'", run("verify", tmp_path / "a.yaml").err)


def test_a_split_that_some_sources_lack_or_all(tmp_path):
    for name in ("a_train", "a_val", "b", "c"):
        write_bin(tmp_path / f"{name}.bin", range(50))
    config = tmp_path / "a.yaml"
    config.write_text("sources: {a: 'a_*.bin', b: b.bin, c: {tokens: {train: c.bin}}}")
    ran = run("verify", config, "--split", "val")
    assert "1 file" in ran.out
    assert "no split 'val': 'b', 'c'" in ran.err
    assert "'dev'" in run("verify", config, "--split", "dev", code=1).err
