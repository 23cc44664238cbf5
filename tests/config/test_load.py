import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import shardfeed as sf
from shardfeed.config import keys
from shardfeed.config.settings import config_of, read_config
from shardfeed.config.values import ValueOrigin
from support.loader import assert_same_batch
from support.speech import byte_tokenizer
from support.web import Web

pytestmark = pytest.mark.filterwarnings("ignore:.*drops")

SIZES = "seq_len: 8\nbatch_size: 4\n"
BOOKS = "tokens: books/text_document\n" + SIZES
TWO = SIZES + "sources:\n  a: {tokens: books, weight: 1}\n  b: {tokens: code, weight: 3}\n"


def files(loader):
    return {Path(piece.path).name for step in range(20) for piece in loader.explain(step)}


def shares(loader):
    loader.seek(position=1000)
    return {key[6:]: share for key, share in loader.stats().items() if key.startswith("share/")}


def test_importing_shardfeed_leaves_the_command_and_yaml_alone():
    code = "import sys, shardfeed; print({'typer', 'click', 'rich', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_an_annotation_says_how_a_key_is_read():
    def function(
        data,
        *,
        pad: int | Literal[False] | None = None,
        token: int | str | None = None,
        mode: Literal["no", "yes"] = "no",
        rates: Sequence[float] = (),
        folder: str | os.PathLike[str] | None = None,
    ):
        """Args come last.

        Args:
            pad: The first line,
                and the second.
        """

    known = keys.keys_of(function)
    written = [("pad", "off"), ("pad", "1e3"), ("token", "7"), ("token", "no"), ("mode", "no")]
    written += [("rates", "1, .5"), ("folder", "007")]
    read = [known[key].read(text, ValueOrigin("/runs/a.yaml")) for key, text in written]
    assert read == [False, 1000, 7, "no", "no", (1, 0.5), "/runs/007"]
    assert known["pad"].help == "The first line, and the second."


def test_a_keyword_replaces_a_key_wherever_it_stands(load):
    text = SIZES + "sources:\n  web: {tokens: web, split: train, seq_len: 16}"
    assert load(text).batch(0)["input_ids"].shape == (4, 16)
    loader = load(text, split="val", seq_len=5, batch_size=2)
    assert loader.batch(0)["input_ids"].shape == (2, 5)
    assert files(loader) == {"web_val_0.bin"}


def test_none_takes_a_key_away_and_weights_replace_each_weight(load):
    assert shares(load(TWO)) == {"a": 0.25, "b": 0.75}
    assert shares(load(TWO, weights={"a": 9, "b": 1})) == {"a": 0.9, "b": 0.1}
    assert shares(load(TWO, weights=None))["a"] == pytest.approx(0.5, abs=0.01)


def test_a_keyword_may_be_an_object_and_its_paths_are_the_callers(load, data, monkeypatch):
    text = "utterances: elsewhere\ntokenizer: no/such\nbatch_size: 2\nshuffle: false"
    monkeypatch.chdir(data / "mel")
    batch = load(text, utterances=Path("manifest.parquet"), tokenizer=byte_tokenizer).batch(0)
    assert bytes(batch["labels"][0, :9].tolist()) == b"en clip 0"
    assert files(load(TWO, tokens="../web", split="val")) == {"web_val_0.bin"}
    assert shares(load(BOOKS, sources="1 ../books 4 ../code")) == {"books": 0.2, "code": 0.8}


@pytest.mark.parametrize(
    "blend",
    [
        "30 books/text_document 70 code/text_document",
        "[0.3, books/text_document.bin, .7, code/text_document.idx]",
        ">\n  3e1 'books/text_document'\n  7e1 ./code/text_document",
    ],
)
def test_megatrons_blend(load, blend):
    loader = load(f"{SIZES}sources: {blend}")
    assert shares(loader) == {"books/text_document": 0.3, "code/text_document": 0.7}


def test_a_blends_state_loads_after_the_data_has_moved(load, data, tmp_path):
    text = SIZES + "sources: 1 {0}/books/text_document 2 {0}/code/text_document"
    before = load(text.format(data))
    expected, state = before.batch(3), before.state_dict()
    moved = data.rename(tmp_path / "moved")
    (moved / "data.yaml").write_text(text.format(moved))
    after = sf.load(moved / "data.yaml")
    after.load_state_dict(state)
    assert_same_batch(after.batch(3), expected)


def test_a_blends_names_hold_no_secret():
    blend = "1 https://me:hush@a.invalid/x.bin?sig=hush 1 s3://key:hu/sh@b/x"
    assert [*config_of({"sources": blend}).sources] == ["a.invalid/x", "b/x"]


@pytest.mark.parametrize(
    "line", ["splits: 90,10,0", "split: 90, 10", "split: 90/10/0", "splits: [.9, .1]"]
)
def test_megatrons_split(load, data, line):
    parts = sf.tokens(data / "books").split(train=90, val=10)
    for asked, part in [({}, "train"), ({"split": "val"}, "val"), ({"split": "valid"}, "val")]:
        expected = sf.Loader(parts[part].windows(8), 4, shuffle=part == "train")
        assert load(BOOKS + line, **asked).state_dict() == expected.state_dict()


def test_a_path_for_each_split(load):
    text = "utterances: {train: mel/shard_000.tar, validation: mel/shard_001.tar}\nbatch_size: 2"
    assert files(load(text)) == {"shard_000.tar"}
    assert files(load(text, split="val")) == {"shard_001.tar"}


def test_the_paths_of_a_split_are_of_it_unless_one_holds_several(load):
    listed = SIZES + "tokens: {train: [web/web_train_1.bin, web/web_val_0.bin], val: web}"
    assert files(load(listed)) == {"web_train_1.bin", "web_val_0.bin"}
    assert files(load(listed, split="val")) == {"web_val_0.bin"}
    assert files(load(SIZES + "tokens: {train: web/*.bin}")) == {
        "web_train_1.bin",
        "web_train_2.bin",
    }


def test_shares_divide_no_held_out_file_unless_told_to(load):
    text = SIZES + "tokens: web/*.bin\nsplits: 9,1"
    with pytest.raises(sf.ConfigError, match="split_from="):
        load(text)
    assert "web_val_0.bin" not in files(load(text, split_from="train"))
    assert "web_val_0.bin" in files(load(text, split_from="all"))


def test_masked_data_is_packed_by_default(load, data):
    rows = [{"input_ids": [7] * n, "labels": [-100] + [7] * (n - 1)} for n in (3, 5, 4, 4)]
    parquet.write_table(pa.Table.from_pylist(rows), data / "chats.parquet")
    text = SIZES + "sources: {chats: chats.parquet, books: books}\npad_id: 1"
    chats, books = sf.tokens(data / "chats.parquet"), sf.tokens(data / "books")
    expected = sf.mix({"chats": chats.pack(8, pad_id=1), "books": books.windows(8)})
    assert load(text).state_dict() == sf.Loader(expected, 4).state_dict()


def test_no_value_is_mistaken_for_another_type(load, data):
    (data / "books").rename(data / "007")
    (data / "code").rename(data / "2024-01-01")
    text = "sources: {no: 007, 1.10: 2024-01-01}\nweights: {no: 1, 1.10: 3}\n"
    loader = load(text + "seq_len: 010\nbatch_size: '4'\nsize: 2e3\nshuffle: Off")
    assert shares(loader) == {"no": 0.25, "1.10": 0.75}
    assert (loader.batch(0)["input_ids"].shape, len(loader)) == ((4, 10), 500)
    assert loader.state_dict()["shuffle"] is False


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(load, encoding):
    saved = f"# é\n---\n{TWO}\n\n".replace("\n", " \r\n").encode(encoding)
    assert load(saved).state_dict() == load(TWO).state_dict()


def test_the_apis_own_words_in_any_letter_case(load):
    words = "view: {}\ntoo_long: {}\nshuffle: {}\nunit: {}".format
    typed = load(BOOKS + words("Pack", "SPLIT", "Local", "Tokens"))
    assert (
        typed.state_dict() == load(BOOKS + words("pack", "split", "local", "tokens")).state_dict()
    )


def test_variables_in_paths(load, data, monkeypatch):
    monkeypatch.setenv("WHERE", str(data / "web"))
    assert files(load(SIZES + "tokens: ${WHERE}/web_val_0.bin")) == {"web_val_0.bin"}


def test_storage_options_keep_a_key_of_digits(tmp_path):
    options = "{access_key_id: 0123, skip_signature: true, retry_config: {max_retries: 2}}"
    (tmp_path / "a.yaml").write_text(f"tokens: x\nstorage_options: {options}")
    assert read_config(tmp_path / "a.yaml", {}).sources["default"].settings["storage_options"] == {
        "access_key_id": "0123",
        "skip_signature": True,
        "retry_config": {"max_retries": 2},
    }


@pytest.mark.filterwarnings("ignore")
def test_a_config_at_a_url(load, data):
    text = SIZES + "tokens: ../web_val_0.bin"
    with Web() as web:
        web.files["/web_val_0.bin"] = (data / "web/web_val_0.bin").read_bytes()
        web.files["/runs/a.yaml"] = text.encode()
        web.files["/runs/b.yaml"] = b"tokens: ${HOME}"
        with sf.load(f"{web.url}/runs/a.yaml?sig=hush") as loader:
            assert_same_batch(
                loader.batch(5), load(text, tokens=data / "web/web_val_0.bin").batch(5)
            )
        assert all(target.endswith("?sig=hush") for target, _ in web.log)
        with pytest.raises(sf.ConfigError, match="only in a local config") as caught:
            sf.load(f"{web.url}/runs/b.yaml?sig=hush")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOOKS + "suffle: true", "line 4: Unknown key 'suffle'. Did you mean 'shuffle'?"),
        (BOOKS + "Vocab-Size: 9", "Did you mean 'vocab_size'?"),
        (
            TWO.replace("weight: 3", "wieght: 3"),
            "line 5: Unknown key 'wieght'. Did you mean 'weight'",
        ),
        (TWO.replace("weight: 3", "seed: 3"), "'seed' belongs at the top"),
        (BOOKS + "loader: {seed: 1}", "stand at the top"),
        (SIZES + "path: web", "`tokens: PATH`"),
        (BOOKS + "seq_len: 9", "line 4: 'seq_len' is given twice"),
        (BOOKS + "seed: 1,000", "line 4, seed: expected a whole number"),
        (BOOKS + "size: 120.000", "expected a whole number"),
        (BOOKS + "seed: 1.5", "seed must be an integer"),
        (BOOKS + "temperature: 0,5", "expected a number"),
        (BOOKS + "shuffle: maybe", "shuffle must be True, False or 'local'"),
        (BOOKS + "view: packed", "Did you mean 'pack'?"),
        (BOOKS + "pad_id: 1", "pad_id is for the view rows or pack"),
        (BOOKS + "max_frames: 9", "max_frames is for utterances only"),
        (BOOKS + "splits: 9,1\nmethod: megatron", 'split_by="megatron"'),
        (BOOKS + "split_from: all", "split_from needs shares"),
        (BOOKS + "split_by: shard", "split_by needs shares"),
        (BOOKS + "splits: 98,2,0\nsplit: test", "'test' has a share of 0"),
        (BOOKS + "splits: 98,2\nsplit: dev", "Unknown split 'dev'"),
        (BOOKS + "splits: 1,1,1,1", "expected shares"),
        (BOOKS + "split: val", "'val'"),
        (BOOKS + "utterances: mel", "exactly one of tokens, utterances"),
        (BOOKS + "schedule: {1e1: [1], 10: [1]}", "the same number"),
        (TWO + "weights: [1, 1]", "not both"),
        (TWO.replace(", weight: 3", ""), "'b' has no weight"),
        (TWO.replace("weight: 3", "weight: 3, dtype: float"), "source 'b': dtype must be"),
        ("utterances: mel\nbatch_size: 1\nsplit: val", "'val'"),
        (SIZES + "sources: 30 books 70", "a weight before every path"),
        (SIZES + "sources: 1 books 2 ./books/", "books is listed twice"),
        (SIZES + "sources: [{tokens: books}]", "expected sources by name"),
        (SIZES + "tokens: ${NOT_SET_HERE}/x", "NOT_SET_HERE is not set"),
        (SIZES + "tokens: {a,b}", 'Put "quotes"'),
        (SIZES + "tokens: *.bin", "line 3: this is not YAML"),
        (SIZES + "tokens: !!python/name:os.getcwd ''", "takes no tags"),
        ("sources:\n\ta: books", "Indent with spaces"),
        ("tokens: books\nbatch_size: 1", "Give seq_len"),
        ("tokens: books\nseq_len: 4", "Pass batch_size"),
        ("tokens:\xa0books\nseq_len: 4", "Line 1 holds a no-break space"),
        ("a: &a [*a]", "is not a YAML config"),
        ("", "is no config"),
        (b"\n# caf\xe9", "line 2: this is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(sf.ConfigError, match=rf"data\.yaml.*{re.escape(message)}"):
        load(text)


def test_a_mistaken_keyword_or_path(load, data):
    with pytest.raises(sf.ConfigError, match="Did you mean 'batch_size'"):
        load(BOOKS, batchsize=2)
    with pytest.raises(sf.ConfigError, match="There is no file"):
        sf.load(data)


def test_a_syntax_error_does_not_quote_a_secret(load):
    with pytest.raises(sf.ConfigError) as caught:
        load("storage_options: {secret_access_key: hush")
    assert "hush" not in str(caught.value)
    assert caught.value.__suppress_context__


ODD = ["", "0", "-1", "2", "1e99", "x", "no", "[]", "{}", "[[1]]", "[~]", "{a: ~}", "{a: {b: [1]}}"]
ODD += ["{train: 1}", "{1: 2}", "1,2", "[1, 2]", "books", "''", "{a: books}", '"\\0"']


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "base", ["tokens: books\nseq_len: 8", "utterances: mel", "sources: 1 code"]
)
def test_any_value_of_any_key_loads_or_is_refused(load, base):
    known = dict(line.split(": ") for line in [*base.split("\n"), "batch_size: 2"])
    for key in sorted(keys.AT_TOP.keys() - {"device", "tokenizer"}):
        for value in ODD:
            text = "\n".join(f"{name}: {one}" for name, one in (known | {key: value}).items())
            try:
                assert isinstance(load(text), sf.Loader)
            except sf.ShardfeedError:
                continue


@given(st.text(" \n\t:-{}[],&*!<>?|#'\"a1", max_size=30))
def test_any_text_reads_or_is_refused(tmp_path, text):
    (tmp_path / "a.yaml").write_text(f"sources: {text}")
    try:
        assert read_config(tmp_path / "a.yaml", {}).sources
    except sf.ConfigError:
        return
