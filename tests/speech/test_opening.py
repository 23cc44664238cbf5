"""Manifests, folders and moved files."""

import bz2
import gzip
import lzma
import shutil

import pytest

import shardfeed as sf
from shardfeed.formats.metadata import Checksum, Metadata
from support.speech import (
    assert_close,
    assert_holds,
    clips,
    manifest_rows,
    reference,
    write_corpus,
    write_folder,
    write_manifest,
    write_tar,
)
from support.web import Web


@pytest.fixture
def some():
    return clips(range(3, 15), languages=("en", "de", "fr"))


def index_rows(some, folder):
    rows = manifest_rows(some, "")
    for row in rows:
        del row["shard_path"]
        row |= {"n_mel_frames": 1, "mel_path": f"{folder}{row['segment_id']}.mel.npy"}
    return rows


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv", "tsv"])
def test_each_manifest_format_gives_the_same_utterances(tmp_path, some, suffix):
    for clip, text in zip(some, ["None", "NA", "007", 'a "b", c', "x\ny", " z "], strict=False):
        clip.transcript = text
    some[0].id, some[1].language = "007", "NA"
    manifest = write_corpus(tmp_path, some, 5, f"list.{suffix}")
    assert_holds(manifest, some)
    assert_holds(tmp_path, some)


def test_a_manifest_saved_by_a_spreadsheet_reads_as_the_clean_one(tmp_path, some):
    manifest = write_corpus(tmp_path, some, name="manifest.csv")
    clean = sf.utterances(manifest)._identity()
    header, *rows = manifest.read_text().replace(",", ";").replace(";0.", ";0,").splitlines()
    lines = ["My corpus;;;;", "", header.upper(), *rows[:3], ";;;;", *rows[3:], "", ""]
    manifest.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert_holds(manifest, some)
    assert sf.utterances(manifest)._identity() == clean


def test_the_manifest_rules(tmp_path, some):
    write_corpus(tmp_path, some, 5)
    chosen = [some[7], some[0], some[6], some[0]]
    some[0].transcript = "corrected"
    shards = [f"shard_{n:03d}.tar" for n in (1, 0, 1, 0)]
    rows = [
        manifest_rows([c], s)[0] | {"duration_s": "?"} for c, s in zip(chosen, shards, strict=True)
    ]
    assert_holds(write_manifest(tmp_path / "other.csv", rows), chosen)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("xz", lzma), ("bz2", bz2)])
def test_a_compressed_manifest_rules_its_folder(tmp_path, some, suffix, module):
    manifest = write_corpus(tmp_path, some, name="manifest.jsonl")
    first_rows = b"".join(manifest.read_bytes().splitlines(keepends=True)[:3])
    manifest.unlink()
    (tmp_path / f"manifest.jsonl.{suffix}").write_bytes(module.compress(first_rows))
    assert_holds(tmp_path, some[:3])


def test_several_manifests_keep_their_order(tmp_path, some):
    first, second = write_corpus(tmp_path / "b", some[:5]), write_corpus(tmp_path / "a", some[5:])
    assert_holds([first, second], some)
    assert_holds(tmp_path / "*" / "manifest.parquet", some[5:] + some[:5])
    assert_holds(tmp_path, some[5:] + some[:5])


def test_folders_in_braces_are_read_as_a_list_of_them_is(tmp_path, some):
    for name, part in (("en", some[:4]), ("de", some[4:8]), ("fr", some[8:])):
        (tmp_path / name).mkdir()
        manifest = write_corpus(tmp_path / name, part)
    assert_holds(tmp_path / "{en,de,fr}", some)
    assert_holds([tmp_path / "{en,de}", manifest], some)
    assert_holds(tmp_path / f"{{en,de,fr/{manifest.name}}}", some[8:] + some[:8])


def test_columns_maps_our_names_to_the_files(tmp_path, some):
    write_tar(tmp_path / "a.tar", some)
    names = {"segment_id": "key", "transcript": "sentence", "language": "locale"}
    rows = [{names.get(k, k): v for k, v in row.items()} for row in manifest_rows(some, "a.tar")]
    manifest = write_manifest(tmp_path / "m.tsv", rows)
    assert_holds(manifest, some, columns=names)
    with pytest.raises(sf.DataError, match=r"no column 'transcript'.*'sentence'.*columns="):
        sf.utterances(manifest)
    with pytest.raises(sf.DataError, match="no column 'lang'"):
        sf.utterances(manifest, columns=names | {"language": "lang"})
    with pytest.raises(sf.ConfigError, match="key of columns 'sentence'"):
        sf.utterances(manifest, columns={"sentence": "transcript"})


@pytest.mark.parametrize(("suffix", "place"), [("csv", "line 4"), ("parquet", "row 3")])
@pytest.mark.parametrize("column", ["segment_id", "shard_path"])
def test_an_incomplete_row_is_named(tmp_path, some, suffix, place, column):
    rows = manifest_rows(some, "a.tar")
    rows[2][column] = None
    with pytest.raises(sf.DataError, match=f"m.{suffix}, {place}: '{column}' is empty"):
        sf.utterances(write_manifest(tmp_path / f"m.{suffix}", rows))


@pytest.mark.parametrize("old", ["/mnt/old/mels/", "D:\\data\\mels\\", "mels/", "../x/mels/"])
def test_shards_are_found_under_root_or_beside_the_manifest(tmp_path, some, old):
    write_tar(tmp_path / "new" / "en" / "0.tar", some[:5])
    write_tar(tmp_path / "new" / "de" / "0.tar", some[5:])
    rows = manifest_rows(some[:5], f"{old}en/0.tar") + manifest_rows(some[5:], f"{old}de/0.tar")
    manifest = write_manifest(tmp_path / "lists" / "m.csv", rows)
    with pytest.raises(sf.DataError, match=r"m\.csv names .*0\.tar.*root="):
        sf.utterances(manifest)
    assert_holds(manifest, some, root=tmp_path / "new")
    assert_holds(shutil.copy(manifest, tmp_path / "new"), some)
    with pytest.raises(sf.DataError, match=r"at both .*en/0 and .*de/0"):
        sf.utterances(manifest, root=tmp_path / "new" / "en")


def test_a_relative_path_may_start_from_the_working_folder(tmp_path, some, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tar(tmp_path / "data" / "shards" / "a.tar", some)
    rows = manifest_rows(some, "data/shards/a.tar")
    assert_holds(write_manifest(tmp_path / "data" / "lists" / "m.csv", rows), some)


def test_root_wins_over_a_path_that_still_exists(tmp_path, some):
    old = write_tar(tmp_path / "old" / "a.tar", some)
    manifest = write_manifest(tmp_path / "m.csv", manifest_rows(some, old))
    newer = clips(range(3, 15), languages=("en", "de", "fr"), seed=1)
    write_tar(tmp_path / "new" / "a.tar", newer)
    assert_holds(manifest, some)
    assert_holds(manifest, newer, root=tmp_path / "new")


@pytest.mark.parametrize("inner", ["", "top/en"])
def test_a_tar_may_have_been_extracted_without_changing_the_data(tmp_path, some, inner):
    manifest = write_corpus(tmp_path, some, 5)
    identity = sf.utterances(manifest)._identity()
    (tmp_path / "shard_001.tar").unlink()
    write_folder(tmp_path / "shard_001" / inner, some[5:10])
    assert_holds(manifest, some)
    assert sf.utterances(manifest)._identity() == identity


@pytest.mark.parametrize("written", ["/mnt/old/{}/", "{}/", "", "/elsewhere/"])
def test_index_files_of_extracted_shards_are_manifests(tmp_path, some, written):
    for name, own in (("s2", some[:5]), ("s10", some[5:])):
        write_folder(tmp_path / name, own)
        for clip in own:
            clip.transcript += " (index)"
        write_manifest(tmp_path / f"{name}.parquet", index_rows(own, written.format(name)))
    assert_holds(tmp_path / "*.parquet", some)
    assert_holds(tmp_path, some)


def test_shards_with_and_without_an_index_are_each_read_once(tmp_path, some):
    write_folder(tmp_path / "a", some[:3])
    write_manifest(tmp_path / "a.parquet", index_rows(some[:3], "a/"))
    write_folder(tmp_path / "b", some[3:6])
    write_folder(tmp_path / "c", some[6:9])
    write_tar(tmp_path / "c.tar", some[6:9])
    write_folder(tmp_path / "d", some[9:])
    write_manifest(tmp_path / "d" / "d.parquet", index_rows(some[9:], "/old/d/"))
    (tmp_path / "README.md").write_text("Notes")
    assert_holds(tmp_path, some)


def test_a_missing_loose_file_is_named(tmp_path, some):
    write_folder(tmp_path / "a", some)
    manifest = write_manifest(tmp_path / "a.parquet", index_rows(some, "a/"))
    (tmp_path / "a" / "u000004.mel.npy").unlink()
    with pytest.raises(sf.DataError, match=r"a/u000004\.mel\.npy is missing"):
        sf.utterances(manifest)


def test_a_folder_of_splits_gives_the_one_that_is_named(tmp_path, some):
    write_tar(tmp_path / "a.tar", some)
    write_manifest(tmp_path / "train.csv", manifest_rows(some[:8], "a.tar"))
    write_manifest(tmp_path / "valid.csv", manifest_rows(some[8:], "a.tar"))
    assert_holds(tmp_path, some[:8])
    assert_holds(tmp_path, some[8:], split="val")
    with pytest.raises(sf.ConfigError, match="split="):
        sf.utterances(tmp_path / "*.csv")


def test_shards_given_with_their_manifest_are_not_read_twice(tmp_path, some):
    manifest = write_corpus(tmp_path, some)
    assert_holds(tmp_path / "*", some)
    with pytest.raises(sf.ConfigError, match=r"shard_000\.tar would be read twice"):
        sf.utterances([manifest, tmp_path / "shard_000.tar"])


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:1/a.tar?sig=SECRET", "http://a:SECRET@127.0.0.1:1/a.tar"]
)
def test_a_secret_in_a_manifest_reaches_neither_a_message_nor_the_cache(tmp_path, some, cache, url):
    with pytest.raises(sf.DataError, match="a login or a query") as raised:
        sf.utterances(write_manifest(tmp_path / "m.csv", manifest_rows(some, url)))
    assert "SECRET" not in str(raised.value)
    assert not any(b"SECRET" in path.read_bytes() for path in cache.rglob("*") if path.is_file())


def test_a_web_server_gives_what_the_disk_does(tmp_path, some):
    pytest.importorskip("obstore")
    with Web() as web:
        write_tar(tmp_path / "a.tar", some[:4])
        write_tar(tmp_path / "b.tar", some[4:])
        rows = manifest_rows(some[:4], "/old/a.tar") + manifest_rows(some[4:], f"{web.url}/d/b.tar")
        manifest = write_manifest(tmp_path / "m.parquet", rows)
        write_manifest(tmp_path / "loose.csv", index_rows(some, "loose/"))
        write_folder(tmp_path / "loose", some)
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        web.files = {f"/d/{path.relative_to(tmp_path)}": path.read_bytes() for path in files}
        identity = sf.utterances(manifest, root=tmp_path)._identity()
        for name in ("m.parquet", "{a,b}.tar", "loose.csv"):
            assert_holds(f"{web.url}/d/{name}", some)
            assert sf.utterances(f"{web.url}/d/{name}")._identity() == identity


def test_a_manifest_without_rows_is_an_error(tmp_path):
    (tmp_path / "m.csv").write_text("segment_id,transcript,shard_path\n")
    with pytest.raises(sf.DataError, match=r"m\.csv lists no utterances"):
        sf.utterances(tmp_path / "m.csv")


def test_prepare_sets_the_default_normalisation_and_must_have_finished(tmp_path, some):
    def record(folder, normalize, finished=True):
        manifest = write_corpus(tmp_path / folder, some)
        files = dict.fromkeys(["manifest.parquet", "shard_000.tar"], Checksum(0, ""))
        facts = Metadata(kind="speech", finished=finished, job="", normalize=normalize, files=files)
        (tmp_path / folder / "shardfeed.json").write_bytes(facts.encode())
        return manifest

    whisper = record("a", "whisper")
    subset = write_manifest(tmp_path / "a" / "subset.csv", manifest_rows(some[:2], "shard_000.tar"))
    for path in (whisper, whisper.parent, subset):
        assert_close(sf.utterances(path)[1]["mel"], reference(some[1].mel, "whisper"))
    assert_holds(whisper, some)
    with pytest.raises(sf.ConfigError, match=r"'whisper'.*'nemo'.*normalize="):
        sf.utterances([whisper, record("b", "nemo")])
    with pytest.raises(sf.DataError, match="unfinished"):
        sf.utterances(record("c", "nemo", finished=False))
    for opener, name in (sf.utterances, "later.parquet"), (sf.tokens, "*.bin"):
        with pytest.raises(sf.DataError, match="unfinished"):
            opener(tmp_path / "c" / name)


@pytest.mark.parametrize(
    "option",
    [
        {"normalize": "perbin"},
        {"too_long": "cut"},
        {"mel_dtype": "bfloat16"},
        {"max_frames": 0},
        {"max_tokens": 1.5},
        {"columns": ["sentence"]},
        {"root": 3},
        {"tokenizer": "openai/whisper-tiny"},
        {"tokenizer": lambda text: [1]},
        {"tokenizer": 5},
    ],
)
def test_a_bad_argument_is_named_before_any_file_is_read(option):
    with pytest.raises(sf.ConfigError, match=next(iter(option))):
        sf.utterances("nowhere", **option)
