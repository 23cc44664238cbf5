"""Who reads and writes, where the output goes, and which engine encodes: none shows in the ids."""

import gzip
import itertools
import json

import pytest

import shardfeed as sf
from shardfeed.discovery.patterns import find
from shardfeed.formats import engines
from shardfeed.prepare import _records, _token_conversion
from shardfeed.prepare._pipeline import Unreachable
from shardfeed.storage.remote.store import RemoteStore
from support.prepare import (
    contents,
    documents,
    ids_of,
    json_lines,
    loose_corpus,
    parquet_bytes,
    sentences,
    write_files,
)

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore:Skipped")]

TEXTS = sentences(60)
WITH_NULL = [*TEXTS[:50], None, *TEXTS[50:]]


@pytest.fixture
def run(tmp_path, tokenizer, monkeypatch):
    """Prepares files that are each read in several slices, and one that cannot be."""
    monkeypatch.setattr(_records, "SLICE_BYTES", 1500)
    lines = json_lines({"text": text} for text in WITH_NULL)
    files = {"a.jsonl": lines, "b.parquet": parquet_bytes(text=WITH_NULL)}
    write_files(tmp_path / "in", files | {"c.jsonl.gz": gzip.compress(lines)})

    def run(out, **options):
        options = {"tokenizer": tokenizer, "shard_tokens": 1500, "skip_bad": True} | options
        return sf.prepare.text(tmp_path / "in", out=out, **options)

    return run


def test_it_does_not_show_who_read_a_slice(run, tmp_path, tokenizer, monkeypatch):
    expected = contents(run(tmp_path / "workers", workers=1).folder)
    assert documents(sf.tokens(tmp_path / "workers")) == ids_of(tokenizer, TEXTS * 3)
    places = [line.split(":")[0] for line in expected["skipped.log"].decode().splitlines()]
    assert [place.rpartition("/")[2] for place in places] == [
        "a.jsonl, line 51",
        "b.parquet, row 51",
        "c.jsonl.gz, line 51",
    ]
    assert contents(run(tmp_path / "driver", workers=999).folder) == expected

    def blind(file):
        if file.name == "b.parquet":
            raise Unreachable(file.path)

    monkeypatch.setattr(_token_conversion, "_require_file", blind)
    assert contents(run(tmp_path / "no shared disk", workers=1).folder) == expected


def test_a_rerun_goes_on_inside_a_slice(run, tmp_path):
    with pytest.raises(sf.DataError, match=r"a\.jsonl, line 51"):
        run(tmp_path / "out", skip_bad=False, shard_tokens=300)
    summary = run(tmp_path / "out", shard_tokens=300)
    assert summary.reused > 2
    assert contents(summary.folder) == contents(run(tmp_path / "whole", shard_tokens=300).folder)


@pytest.mark.parametrize("kind", ["text", "speech"])
def test_a_bucket_gets_the_same_bytes_after_any_interruption(run, s3, tmp_path, monkeypatch, kind):
    clips = write_files(loose_corpus(tmp_path / "clips", 5), {"clip1.wav": "?"})

    def speech(out, **options):
        options |= {"features": "nemo", "shard_utterances": 2, "skip_bad": True}
        return sf.prepare.speech(clips, out=out, **options)

    prepare, options = run if kind == "text" else speech, s3.options()
    for name, value in options.items():  # so that even options that got lost lead to this server
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    expected, reused = contents(prepare(tmp_path / "disk").folder), set()
    bucket, write = s3.put({"other": b"data"}), RemoteStore.write
    for failing in (0, 2, 7, 9):
        calls, out = itertools.count(), f"{bucket}/{failing}"

        def flaky(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise KeyboardInterrupt
            write(*arguments)

        monkeypatch.setattr(RemoteStore, "write", flaky)
        with pytest.raises(KeyboardInterrupt):
            prepare(out, storage_options=options)
        summary = prepare(out, storage_options=options)
        [found] = find(f"{out}/*", options)
        assert {file.name: file.read() for file in found.files} == expected
        assert found.store.listdir(f"{out}/.unfinished") is None
        reused.add(summary.reused)
    assert (summary.folder, len(reused) > 1) == (out, True)
    with pytest.raises(sf.ConfigError, match="already holds other data"):
        prepare(bucket, storage_options=options)


def engine_of(summary):
    recorded = json.loads((summary.folder / "shardfeed.json").read_bytes())["engine"]
    assert summary.engine == recorded
    return recorded.split()[0]


def test_the_engine_is_recorded_and_can_be_turned_off(run, tmp_path):
    pytest.importorskip("gigatoken")
    fast, slow = run(tmp_path / "fast"), run(tmp_path / "slow", engine="tokenizers")
    assert (engine_of(fast), engine_of(slow)) == ("gigatoken", "tokenizers")
    assert documents(sf.tokens(fast.folder)) == documents(sf.tokens(slow.folder))


def test_a_late_difference_has_all_the_work_redone(run, tmp_path, tokenizer, monkeypatch):
    pytest.importorskip("gigatoken")
    encode, compare = engines.FastEngine._encode, engines.FastEngine._compare

    def late(*arguments):
        if (tmp_path / "out/shard_00001.bin").exists():
            compare(*arguments)

    monkeypatch.setattr(engines.FastEngine, "_encode", lambda *a: [i[::-1] for i in encode(*a)])
    monkeypatch.setattr(engines.FastEngine, "_compare", late)
    monkeypatch.setattr(_token_conversion, "PART_BYTES", 100)
    with pytest.warns(UserWarning, match="differ on.*Starting again"):
        summary = run(tmp_path / "out", shard_tokens=300)
    assert (engine_of(summary), summary.reused) == ("tokenizers", 0)
    assert documents(sf.tokens(summary.folder)) == ids_of(tokenizer, TEXTS * 3)


def test_an_engine_that_workers_cannot_load_is_done_without(run, tmp_path, tokenizer, monkeypatch):
    monkeypatch.delattr(pytest.importorskip("gigatoken").Tokenizer, "from_json")
    monkeypatch.setattr(engines, "_load", engines._load.__wrapped__)  # `in_process` caches it
    with pytest.warns(UserWarning, match="cannot load.*Starting again"):
        summary = run(tmp_path / "out")
    assert engine_of(summary) == "tokenizers"
    assert documents(sf.tokens(summary.folder)) == ids_of(tokenizer, TEXTS * 3)


def test_tokenizers_are_told_apart_by_their_vocabulary(run, tmp_path, tokenizer, tokenizer_file):
    other = json.loads(tokenizer.to_str())
    vocabulary = other["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    given = [tokenizer, tokenizer_file, tokenizer.from_str(json.dumps(other))]
    folders = [run(tmp_path / str(n), tokenizer=one).folder for n, one in enumerate(given)]
    found = [json.loads((one / "shardfeed.json").read_bytes())["vocabulary"] for one in folders]
    assert found[0] == found[1] != found[2]
