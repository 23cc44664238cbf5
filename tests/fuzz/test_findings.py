"""Inputs that once crashed, stalled or swelled a parser, run through the fuzzers' own targets."""

import gzip
import json

import pytest
from targets import CLIPS, CUT, TARGETS

import shardfeed as sf
from support import speech
from support.loader import counting

PREPARED = {"version": 1, "kind": "text", "finished": True, "job": "0", "counts": {}, "eos": 9}
PREPARED["files"] = {"a.npy": {"size": 160, "sha256": "0"}}


def side_file(rows):
    return bytes(8) + CUT + gzip.compress(rows, 1)


def prepared(**values):
    return json.dumps(PREPARED | values).encode()


def aliases(name, value):
    """A mapping of 200 keys, each with this value."""
    pairs = ", ".join(f"k{number}: {value}" for number in range(200))
    return f" {name}: &{name} {{{pairs}}}\n".encode()


FINDINGS = {
    "endless blank lines": ("dolma", side_file(b"\n" * 10**6 + b"0,4\n"), "unpacks to"),
    "endless empty documents": ("dolma", side_file(b"0,0\n" * 10**6 + b"0,4\n"), "unpacks to"),
    "an endless row": ("dolma", side_file(b"0,4" + (b"," * 10**5 + b'"\n"') * 20), "unpacks to"),
    "a vast Arrow header": ("tables", b"\3\xff\xff\xff\x7f", "not a whole Arrow"),
    "deep JSON": ("metadata", b"[" * 10**5, "is damaged"),
    "a huge vocabulary": ("metadata", prepared(vocab_size=2**70), "'vocab_size' is out of range"),
    "no vocabulary": ("metadata", prepared(vocab_size=0), "'vocab_size' is out of range"),
    "a negative id": ("metadata", prepared(eos=-1), "'eos' is out of range"),
    "a vast range": ("config", b'tokens: "web/shard_{0..99999999999}.npy"', "Check the range"),
    "many braces": ("config", b'tokens: "web' + b"{,}" * 40 + b'"', "more than 12 braces"),
    "many double stars": ("config", b'tokens: "' + b"**/" * 300 + b'x"', "No file matches"),
    "a NUL in a path": ("config", rb'tokens: "a\0b"', "character"),
    "a NUL in a user's name": ("config", rb'tokens: "~\0/a"', "character"),
    "a surrogate in a path": ("config", rb'tokens: "a\ud800"', "character"),
    "an escape past Unicode": ("config", rb'tokens: "\UFFFFFFFF"', "not a YAML config"),
    "a vast YAML version": ("config", b"%YAML 1." + b"1" * 5000 + b"\n---\n", "YAML"),
    "aliases of aliases": (
        "config",
        b"tokens: web\nstorage_options:\n"
        + (aliases("a", "1") + aliases("b", "*a") + aliases("c", "*b")),
        "too many values",
    ),
}


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_reads_its_seeds(name, tmp_path):
    """Or fuzzing would never get past the first refusal."""
    target = TARGETS[name](tmp_path)
    seeds = list(target.seeds())
    assert len(seeds) >= 2
    for seed in seeds:
        with target.confined():
            target.feed(seed)


@pytest.mark.parametrize(("name", "data", "message"), FINDINGS.values(), ids=FINDINGS)
def test_a_finding_is_refused_with_its_cause(name, data, message, tmp_path):
    target = TARGETS[name](tmp_path)
    with target.confined(), pytest.raises(sf.ShardfeedError, match=message):
        target.feed(data)


def test_a_split_may_be_called_self(tmp_path):
    target = TARGETS["config"](tmp_path)
    for data in ("tokens: web\nseq_len: 1", "utterances: mel"):
        (path := target.data / "config.yaml").write_text(data + "\nsplits: {self: 1, train: 1}")
        assert len(sf.load(path, batch_size=1, split="self")) > 0


def test_a_member_under_endless_folders_is_not_searched_for_ever(tmp_path):
    speech.write_members(tmp_path / "a.tar", speech.members(CLIPS[0], "a/" * 200_000))
    rows = speech.manifest_rows(CLIPS[:1], "a.tar")
    with pytest.raises(sf.DataError, match="which the manifest lists"):
        sf.utterances(speech.write_manifest(tmp_path / "manifest.parquet", rows))


def test_a_manifest_may_name_a_path_that_no_file_can_have(tmp_path):
    rows = speech.manifest_rows(CLIPS[:1], "a\0.tar")
    with pytest.raises(sf.DataError, match="root="):
        sf.utterances(speech.write_manifest(tmp_path / "manifest.parquet", rows))


def test_a_state_whose_phases_disagree_on_the_counts_is_damaged(tmp_path):
    view = counting(tmp_path, 50)
    loader = sf.Loader(sf.mix([view, view], [3, 1], schedule={10: [1, 1]}), 4)
    loader.seek(5)
    state = loader.state_dict()
    state["phases"][0][3][0] += 1
    with pytest.raises(sf.StateError, match="damaged"):
        loader.load_state_dict(state)
