"""`explain` is held against what loaders really handed over."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import shardfeed as sf
from support.commands import error_of, run, run_json, write_tokenizer
from support.speech import clips, write_corpus
from support.tokens import joined, random_documents, write_bin, write_megatron

pytestmark = pytest.mark.filterwarnings("ignore:.*drops")

WORLD = 3
FIELDS = ("source_ids", "sample_ids")
CONFIGS = {
    "tokens": "sources: {a: a.bin, b: b}\neos: 99\nseq_len: 16\nbatch_size: 4\nsize: 53\n",
    "speech": "utterances: mel\nby: language\nframe_budget: 200\n",
}


@pytest.fixture
def folder(tmp_path):
    write_bin(tmp_path / "a.bin", joined(random_documents(40, 30, eos=99)))
    documents = random_documents(40, 30, seed=1, eos=99)
    write_megatron(tmp_path / "b", [[], *documents[:9], [], [], *documents[9:]])
    write_corpus(tmp_path / "mel", clips(np.arange(50) * 17 % 60 + 9, languages="ab"), 20)
    for name, text in CONFIGS.items():
        (tmp_path / f"{name}.yaml").write_text(
            f"{text}weights: {{a: 1, b: 2}}\nworld_size: {WORLD}"
        )
    return tmp_path


def train(config, steps, epochs, state=None, **settings):
    """For each step: the state before it, and its (rank, source, sample) rows."""
    loaders = [sf.load(config, rank=r, fields=FIELDS, prefetch=0, **settings) for r in range(WORLD)]

    def batches(loader):
        if state:
            loader.load_state_dict(state, remix=True)
        while True:
            before = loader.state_dict()
            for batch in loader if epochs else loader.stream():
                yield before, batch
                before = loader.state_dict()

    return [
        (
            step[0][0],
            [
                (rank, "ab"[source], sample)
                for rank, (_, batch) in enumerate(step)
                for source, sample in zip(*(batch[key].tolist() for key in FIELDS), strict=True)
            ],
        )
        for step in islice(zip(*map(batches, loaders), strict=True), steps)
    ]


def rows(*args):
    pieces = run_json("explain", *args, "--quick")["pieces"]
    return [(p["rank"], p["source"], p["sample"]) for p in pieces]


def saved(folder, state):
    (folder / "state.json").write_text(json.dumps(state))
    return "--state", folder / "state.json"


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize(
    ("epochs", "settings"),
    [(False, {}), (False, {"shuffle": "local"}), (True, {}), (True, {"drop_last": False})],
)
def test_every_step_from_the_start_and_from_a_state(folder, kind, epochs, settings):
    config = folder / f"{kind}.yaml"
    steps = train(config, 13, epochs, **settings)
    assert steps[-1][0]["epoch"] >= 2
    options = [config, *["--epochs"] * epochs, *(f"--set={k}={v}" for k, v in settings.items())]
    for number, (state, expected) in enumerate(steps):
        assert rows(*options, "--step", number) == expected
        assert rows(*options, "--position", state["position"]) == expected
        assert rows(*options, *saved(folder, state)) == expected
        for start in (1, 12):
            from_state = saved(folder, steps[start][0])
            assert rows(*options, *from_state, "--after", number - start) == expected
    assert rows(*options, *from_state, "--step", 7) == steps[7][1]
    assert "before the run's start" in error_of("explain", *options, *from_state, "--after", -13)


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("epochs", [False, True])
def test_after_a_remix(folder, kind, epochs):
    config = folder / f"{kind}.yaml"
    before = train(config, 3, epochs)[-1][0]
    steps = train(config, 10, epochs, before, weights={"a": 5, "b": 1})
    options = [config, *["--epochs"] * epochs, "--set", "weights=5,1"]
    assert "--remix" in error_of("explain", *options, *saved(folder, before))
    for number, (_, expected) in enumerate(steps):
        assert rows(*options, *saved(folder, before), "--remix", "--after", number) == expected
        assert rows(*options, *saved(folder, steps[9][0]), "--after", number - 9) == expected
    assert "old settings" in error_of(
        "explain", *options, *saved(folder, steps[9][0]), "--after", -10
    )


def test_a_dropped_tail_is_not_miscounted_silently(folder):
    config = folder / "tokens.yaml"
    state = train(config, 6, epochs=True)[-1][0]
    assert "--epochs" in error_of("explain", config, *saved(folder, state), "--step", 5)
    assert "add --epochs" in run("explain", config, "--step", 5).err
    assert "--epochs" not in run("explain", config, "--step", 3).err


@pytest.mark.parametrize("view", ["windows", "pack", "rows"])
def test_the_pieces_are_the_batch_and_name_its_documents(folder, view):
    tokenizer = write_tokenizer(folder / "words.json", [f"w{i}" for i in range(99)])
    config, options = folder / "tokens.yaml", {"view": view, "splits": "1,3", "split": "val"}
    batch = sf.load(config, rank=1, **options).batch(2)["input_ids"]
    arguments = [config, "--step", 2, "--rank", 1, "--tokenizer", tokenizer]
    arguments += [f"--set={key}={value}" for key, value in options.items()]
    corpora = {n: sf.tokens(folder / n, eos=99).split(train=1, val=3)["val"] for n in "ab"}

    rebuilt = [[] for _ in batch]
    for piece in run_json("explain", *arguments)["pieces"]:
        ids = np.fromfile(piece["path"], np.uint16)[piece["offset"] :][: piece["length"]].tolist()
        document = corpora[piece["source"]].document(piece["document"])
        assert document[piece["offset_in_document"] :][: len(ids)].tolist() == ids
        assert 99 not in ids[:-1]
        words = " ".join(f"w{i}" for i in ids if i != 99)
        assert piece["text"] == words + "<unknown id 99>" * (ids[-1] == 99)
        rebuilt[piece["row"]] += ids
    assert [row + [0] * (16 - len(row)) for row in rebuilt] == batch.tolist()
    assert piece["text"] in run("explain", *arguments, "--full").out


def test_documents_are_numbered_with_the_empty_ones(folder):
    options = "--view", "rows", "--seq-len", 40, "--batch-size", 40, "--set", "shuffle=no"
    pieces = run_json("explain", folder / "b", "--step", 0, *options)["pieces"]
    assert [piece["document"] for piece in pieces] == [*range(1, 10), *range(12, 43)]


def test_utterances_come_with_their_transcripts(folder):
    config = folder / "speech.yaml"
    batch = sf.load(config, rank=2, fields=("speech", "utterance_ids")).batch(1)
    pieces = run_json("explain", config, "--step", 1, "--rank", 2)["pieces"]
    for key, field in [("utterance_id", "utterance_ids"), ("text", "transcripts")]:
        assert [piece[key] for piece in pieces] == batch[field]
    assert [piece["length"] for piece in pieces] == batch["mel_lengths"].tolist()


def test_a_state_inside_a_checkpoint(folder):
    torch = pytest.importorskip("torch")
    config = folder / "tokens.yaml"
    (earlier, _), _, (state, expected) = train(config, 3, epochs=False)
    validation = sf.load(config, rank=0, shuffle=False).state_dict()
    torch.save({"model": torch.ones(3), "data": [{"train": state}, validation]}, folder / "a.pt")
    assert rows(config, "--state", folder / "a.pt") == expected

    (folder / "checkpoint-2").mkdir()
    (folder / "checkpoint-2/config.json").write_text('{"version": 3}')
    assert "holds no loader's state" in error_of(
        "explain", config, "--state", folder / "checkpoint-2"
    )
    (folder / "checkpoint-2/loader_state.json").write_text(json.dumps(state))
    assert rows(config, "--state", folder / "checkpoint-2") == expected

    assert "several positions (0, 24)" in error_of(
        "explain", config, *saved(folder, [earlier, state])
    )
    (folder / "a.pkl").write_bytes(pickle.dumps(state))
    assert "never opened" in error_of("explain", config, "--state", folder / "a.pkl")
    assert "--seed" in error_of("explain", config, *saved(folder, state), "--seed", 1)


def test_it_guesses_no_setting_of_the_run(folder):
    assert "--seq-len, --batch-size" in error_of("explain", folder / "a.bin", "--step", 0)
    for far in (
        ["--step", 10**18],
        ["--epochs", "--step", 10**18],
        ["--step=0", "--after", 10**18],
    ):
        assert "must be at most" in error_of("explain", folder / "tokens.yaml", *far)
    assert "Say which step" in error_of("explain", folder / "tokens.yaml")
    assert "no rank 3" in error_of("explain", folder / "tokens.yaml", "--step", 0, "--rank", 3)
