import json

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.inspection.verify import audit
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
    monkeypatch.setattr("shardfeed.inspection.verify.tokens.CHUNK", 168)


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
        ("missing", third.name),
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
        ("corrupt", 5, "u000021.mel.npy, have 4 bands, and most have 8"),
        ("missing", 3, "is not there"),
    ]
    for problem, (kind, shard, text) in zip(found, expected, strict=True):
        assert problem[:2] == (kind, f"shard_00{shard}.tar")
        assert text in problem[2]
    assert not any(cache.iterdir())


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
