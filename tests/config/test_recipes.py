"""Groups, held-out splits that some sources lack, and the user's own code."""

import sys

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.config.settings import read_config
from support.commands import error_of, run, run_json
from support.loader import assert_same_batch
from support.speech import clips, write_corpus
from support.tokens import write_counting
from support.web import Web

pytestmark = pytest.mark.filterwarnings("ignore:.*drops")

SIZES = "seq_len: 8\nbatch_size: 4\n"
GROUPS = f"""{SIZES}
sources:
  web: {{tokens: web/web_train_1.bin, weight: 1}}
  text:
    weight: 3
    vocab_size: 100
    sources:
      books: {{tokens: books, weight: 2}}
      code: {{tokens: code, weight: 1, vocab_size: 200}}
"""
EDITS = """
def reverse(sample, rng):
    return {"input_ids": sample["input_ids"][::-1]}

class Also:
    @staticmethod
    def draw(sample, rng):
        return sample | {"draw": rng.integers(1000)}

NOT_A_FUNCTION = 1
"""


def shares(loader):
    loader.seek(position=1200)
    return {key[6:]: share for key, share in loader.stats().items() if key.startswith("share/")}


@pytest.fixture
def edits(data, monkeypatch):
    """A module beside the config, which is on nobody's path."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    (data / "my_edits.py").write_text(EDITS)
    yield
    sys.modules.pop("my_edits", None)


def test_a_group_passes_its_keys_down_and_the_nearest_wins(data):
    (data / "a.yaml").write_text(GROUPS + "vocab_size: 300\nunit: tokens")
    config = read_config(data / "a.yaml", {})
    sizes = {name: source.settings["vocab_size"] for name, source in config.sources.items()}
    assert sizes == {"web": 300, "text/books": 100, "text/code": 200}
    assert config.mix.members["text"].arguments["unit"] == "tokens"


def test_weights_as_a_keyword_leave_a_group_as_it_is_and_none_clears_it(load):
    expected = {"web": 0.25, "text": 0.75, "text/books": 0.5, "text/code": 0.25}
    assert shares(load(GROUPS)) == expected
    changed = shares(load(GROUPS, weights={"web": 7, "text": 3}))
    assert changed == pytest.approx({"web": 0.7, "text": 0.3, "text/books": 0.2, "text/code": 0.1})
    plain = shares(load(GROUPS, weights=None))
    assert plain["text/books"] == pytest.approx(plain["text/code"], abs=0.01)


@pytest.mark.parametrize(
    "lacking",
    ["code", "{tokens: {train: code}}", "{tokens: code, splits: {train: 1, val: 0, test: 1}}"],
)
def test_a_source_without_validation_is_named_and_left_out(load, lacking):
    text = f"{SIZES}sources:\n  a: web\n  b: {lacking}\n  c: {{tokens: books, splits: [9, 1]}}\n"
    with pytest.warns(UserWarning, match="no split 'val': 'b'"):
        assert shares(load(text + "weights: {a: 1, b: 5, c: 3}", split="val")).keys() == {"a", "c"}


TRAINING = {
    "tokens": """
sources:
  web: {tokens: web, weight: 9}
  text: {weight: 1, temperature: 3, splits: [9, 1], sources: {books: books, code: code}}
seq_len: 8
batch_size: {0: 2, 100 tokens: 7}
unit: tokens
size: 99
schedule: {50: {web: 0, text: 1}}
max_passes: 2
shuffle: local
drop_last: true
""",
    "speech": """
utterances: mel
splits: 1,1
by: language
weights: {en: 1, no: 0, de: 99}
augment: {time_masks: 4, time_mask_share: 0.5}
frame_budget: 200
""",
}


@pytest.mark.parametrize("kind", TRAINING)
@pytest.mark.parametrize("in_file", [False, True])
def test_a_held_out_split_is_read_whole_in_order_and_as_it_is(load, data, kind, in_file):
    if kind == "tokens":
        parts = {
            f"text/{n}": sf.tokens(data / n).split(train=9, val=1)["val"] for n in ("books", "code")
        }
        parts = {"web": sf.tokens(data / "web", split="val"), **parts}
        sources, field = {name: part.windows(8) for name, part in parts.items()}, "input_ids"
    else:
        sources = sf.utterances(data / "mel").split(train=1, val=1)["val"].by("language")
        field = "mel"
    text, keywords = TRAINING[kind] + "split: val" * in_file, {} if in_file else {"split": "val"}
    seen = [[] for _ in sources]
    for batch in load(text, fields=(field, "source_ids", "sample_ids"), **keywords):
        for source, sample, row in zip(
            batch["source_ids"], batch["sample_ids"], batch[field], strict=True
        ):
            if sample >= 0:
                seen[source].append(sample)
                expected = [*sources.values()][source][sample][field]
                np.testing.assert_array_equal(row[..., : expected.shape[-1]], expected)
    if kind == "speech":  # a frame budget sorts by length
        seen = [*map(sorted, seen)]
    assert seen == [[*range(len(source))] for source in sources.values()]


def test_a_held_out_split_can_be_read_as_training_data_is(load, data):
    """So it was in 0.1, and a state from then goes on."""
    text = f"{SIZES}tokens: web\nsize: 999\nsplit: val"
    view = sf.tokens(data / "web", split="val").windows(8)
    before = sf.Loader(sf.mix({"default": view}, size=999), 4)
    before.skip(3)
    with pytest.raises(sf.StateError, match="shuffle=True"):
        load(text).load_state_dict(before.state_dict())
    after = load(text, evaluate=False)
    after.load_state_dict(before.state_dict())
    assert_same_batch(next(after.stream()), next(before.stream()))
    assert load(text, split="train", evaluate=True).state_dict()["shuffle"] is False


def test_a_whole_group_may_lack_validation_but_not_all_sources_nor_training(load):
    text = GROUPS.replace("web/web_train_1.bin", "web") + "size: 99\nmax_passes: {text/code: 9}"
    with pytest.warns(UserWarning, match="no split 'val': 'text/books', 'text/code'"):
        assert shares(load(text, split="val")) == {"web": 1}
    for split in ("test", "train"):
        with pytest.raises(sf.ConfigError, match=f"'{split}'"):
            load(text, split=split)
    with pytest.raises(sf.ConfigError, match=r"source 'a'.*'val'"):
        load(SIZES + "sources: {a: {tokens: code, split: val}, b: books}")


def test_the_caps_of_training_do_not_stop_validation(load):
    text = f"{SIZES}tokens: books\nsplits: 9,1\nsize: 1e6\nmax_passes: 2"
    assert len(load(text, split="val").batch(0)["input_ids"]) == 4
    with pytest.raises(sf.ConfigError, match="max_passes cannot be kept"):
        load(text, split="val", size=10**6, max_passes=2)


def test_an_addition_that_cannot_be_split_joins_the_largest_part(load, data):
    write_counting(data / "old", [81] * 4)
    write_counting(data / "new", [81])
    text = "seq_len: 8\nbatch_size: 1\ntokens: old\nextended: new\nsplits: 3,1\nsplit_by: shard"
    assert [len(load(text, split=split)) for split in ("train", "val")] == [40, 10]


def test_a_weighted_language_may_have_no_validation(load, data):
    some = clips([9] * 40, languages=("en", "de"))
    manifest = write_corpus(data / "few", some)
    held_out = {one["utterance_id"] for one in sf.utterances(manifest).split(train=3, val=1)["val"]}
    next(clip for clip in some if clip.id not in held_out).language = "sw"
    write_corpus(data / "rare", some)
    text = "utterances: rare\nby: language\nsplits: 3,1\nweights: {en: 1, de: 3, sw: 9}"
    assert shares(load(text, split="val", batch_size=2)).keys() == {"en", "de"}


@pytest.mark.usefixtures("edits")
@pytest.mark.parametrize("workers", [0, 1])
def test_maps_are_imported_from_beside_the_config(load, data, workers):
    text = f"{SIZES}tokens: books\nmap: [my_edits:reverse, my_edits:Also.draw]\nworkers: {workers}"
    with load(text) as loader:
        edits = sys.modules["my_edits"]
        view = sf.tokens(data / "books").windows(8)
        expected = sf.Loader(view.map(edits.reverse).map(edits.Also.draw), 4).batch(0)
        assert_same_batch(next(iter(loader)), expected)
    assert "draw" not in load(text, map=edits.reverse, workers=0).batch(0)


@pytest.mark.usefixtures("edits")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my_edits.reverse", "expected package.module:function"),
        ("my_edits.py:reverse", "cannot be imported"),
        ("no_such_module:f", "cannot be imported"),
        ("my_edits:reversed", "has no function 'reversed'"),
        ("my_edits:NOT_A_FUNCTION", "has no function"),
        ("os:getcwd", r"a function of \(sample, rng\)"),
    ],
)
def test_a_map_that_is_not_there(load, name, message):
    with pytest.raises(sf.ConfigError, match=rf"data\.yaml.*{message}"):
        load(f"{SIZES}tokens: books\nmap: {name}")


@pytest.mark.usefixtures("edits")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "text", ["tokens: a.bin\nmap: M", "sources: {a: {sources: {b: {tokens: a.bin, map: [M]}}}}"]
)
def test_a_config_at_a_url_runs_no_code(data, monkeypatch, text):
    monkeypatch.chdir(data)
    with Web() as web:
        web.files["/a.bin"] = (data / "web/web_val_0.bin").read_bytes()
        web.files["/a.yaml"] = (SIZES + text.replace("M", "my_edits:reverse")).encode()
        with pytest.raises(sf.ConfigError, match="a config at a URL may not name code"):
            sf.load(f"{web.url}/a.yaml")
        assert "may not name code" in error_of("inspect", f"{web.url}/a.yaml", "--apply-map")
        with sf.load(f"{web.url}/a.yaml", map=lambda sample, rng: sample | {"own": 1}) as loader:
            assert "own" in loader.batch(0)
    assert "my_edits" not in sys.modules


@pytest.mark.usefixtures("edits")
def test_a_command_imports_a_map_only_when_told_to(data, monkeypatch):
    monkeypatch.chdir(data)
    (data / "a.yaml").write_text(f"{SIZES}tokens: books\nmap: my_edits:reverse")
    explain, bench = ["explain", "--step", 2], ["bench", "--seconds", 0.01]
    for command in (["inspect"], ["verify"], ["index"], ["report"], explain, bench):
        assert run(*command, "a.yaml").err.count("my_edits:reverse was not applied") == 1
    assert "my_edits" not in sys.modules

    pieces = run_json(*explain, "a.yaml", "--apply-map")["pieces"]
    rows = [[*map(int, p["mapped"][0]["text"].split())] for p in pieces if "mapped" in p]
    assert rows == sf.load("a.yaml").batch(2)["input_ids"].tolist()
    for command in (["inspect"], ["report"], explain, bench):
        assert "not applied" not in run(*command, "a.yaml", "--apply-map").err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GROUPS.replace("weight: 3", "size: 3"), "'size' belongs at the top"),
        (GROUPS.replace("weight: 3", "tokens: web"), "'tokens' belongs in a source"),
        (GROUPS.replace("vocab_size: 100", "align: 1"), "group 'text': align is for the view"),
        (GROUPS.replace(", weight: 2", ""), "group 'text': The source 'books' has no weight"),
        (GROUPS.replace("  web:", "  text/code:"), "Rename one"),
        (GROUPS + "extended: web", "Move it into that source"),
        (GROUPS + "size: 10B", "10B"),
        (SIZES + "tokens: {train: books}\nextended: code", "a path for each split"),
        (SIZES + "tokens: {train: books}\nextended: [{trian: code}]", "Did you mean 'train'"),
        ("utterances: mel\ntime_masks: 2", "belongs in `augment"),
        ("utterances: mel\naugment: {time_mask: 2}", "Did you mean 'time_masks'"),
        ("utterances: mel\nnormalize: [1, 2, 3]", r"or \[mean, std\]"),
        ("utterances: mel\nsplits: {by: a, train: 1}\nsplit_by: b", "Keep one"),
    ],
)
def test_a_mistake_in_a_recipe(load, text, message):
    with pytest.raises(sf.ConfigError, match=rf"data\.yaml.*{message}"):
        load(text)


def test_null_exempts_a_source_from_its_groups_max_passes(load):
    text = f"{GROUPS}size: 1e6\nmax_passes: {{web: 1, text: 1"
    with pytest.raises(sf.ConfigError, match="max_passes cannot be kept"):
        load(text + "}")
    assert shares(load(text + ", text/code: null}"))["text/code"] > 0.99
