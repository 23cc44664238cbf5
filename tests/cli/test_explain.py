"""`explain` is held against what loaders really handed over."""

import json
import pickle
from itertools import groupby, islice

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardfeed as sf
from support.commands import error_of, run, run_json, write_tokenizer
from support.loader import as_version_1
from support.speech import clips, write_corpus
from support.tokens import joined, random_documents, write_bin, write_megatron

pytestmark = pytest.mark.filterwarnings("ignore:.*drops", "ignore:.*too long")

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
    earlier = [*options, *saved(folder, steps[9][0]), "--after", -10]
    assert rows(*earlier) == train(config, 2, epochs)[1][1]


def test_a_dropped_tail_is_not_miscounted_silently(folder):
    config = folder / "tokens.yaml"
    state, expected = train(config, 6, epochs=True)[-1]
    assert rows(config, *saved(folder, state), "--step", 5) == expected
    old = config, *saved(folder, as_version_1(state))
    assert "--epochs" in error_of("explain", *old, "--step", 5)
    assert rows(*old, "--step", 5, "--epochs") == rows(*old, "--epochs") == expected
    assert "add --epochs" in run("explain", config, "--step", 5).err
    assert "--epochs" not in run("explain", config, "--step", 3).err


@pytest.mark.parametrize("view", ["windows", "pack", "rows"])
def test_the_pieces_are_the_batch_and_name_its_documents(folder, view):
    tokenizer = write_tokenizer(folder / "words.json", [f"w{i}" for i in range(99)])
    config, options = folder / "tokens.yaml", {"view": view, "splits": "1,3", "split": "val"}
    options |= {"too_long": "truncate"} if view == "rows" else {}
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
        assert "4,611,686,018,427,387,904" in error_of("explain", folder / "tokens.yaml", *far)
    assert "Say which step" in error_of("explain", folder / "tokens.yaml")
    assert "no rank 3" in error_of("explain", folder / "tokens.yaml", "--step", 0, "--rank", 3)


def test_a_range_is_its_steps_one_after_the_other(folder):
    config = folder / "tokens.yaml"
    steps = train(config, 7, epochs=False)
    result = run_json("explain", config, "--steps", "2:7", "--quick")
    assert [(p["step"], p["rank"], p["source"], p["sample"]) for p in result["pieces"]] == [
        (number, *row) for number in range(2, 7) for row in steps[number][1]
    ]
    assert result["rows"] == sum(result["sources"].values()) == 60
    assert rows(config, "--position", f"{25 * 16} tokens") == steps[2][1]
    for wrong in ("7:2", "2", "2-7", "a:b"):
        assert "--steps takes A:B" in error_of("explain", config, "--steps", wrong)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_trainer_counts_from_one_and_ends_each_epoch_with_a_step(folder, kind):
    config, updates = folder / f"{kind}.yaml", []
    for _, epoch in groupby(train(config, 16, epochs=True), lambda step: step[0]["epoch"]):
        own = [found for _, found in epoch]
        updates += [sum(own[first : first + 3], []) for first in range(0, len(own), 3)]  # noqa: RUF017
    options = config, "--accumulation", 3
    for number, expected in enumerate(updates[:-1]):
        assert rows(*options, "--trainer", "--step", number + 1) == expected
        assert rows(*options, "--epochs", "--step", number) == expected
    assert rows(*options, "--trainer", "--steps", "2:5") == [r for own in updates[1:4] for r in own]
    assert rows(*options, "--step", 1) == rows(config, "--steps", "3:6")
    assert "the first is 1" in error_of("explain", *options, "--trainer", "--step", 0)


def test_a_file_that_extends_its_own_source_has_new_document_numbers(folder):
    config = folder / "twice.yaml"
    config.write_text(
        "tokens: a.bin\nextended: a.bin\neos: 99\nview: rows\nseq_len: 64\nbatch_size: 80"
    )
    pieces = run_json("explain", config, "--step", 0)["pieces"]
    assert [piece["document"] for piece in pieces] == [piece["sample"] for piece in pieces]
    assert run_json("explain", config, "--document", 3)["samples"] == [3]


def test_a_trainers_checkpoint_shows_a_forgotten_accumulation(folder):
    config = folder / "tokens.yaml"
    steps = train(config, 5, epochs=True)
    (folder / "checkpoint-2").mkdir()
    (folder / "checkpoint-2/loader_state.json").write_text(json.dumps(steps[4][0]))
    (folder / "checkpoint-2/trainer_state.json").write_text('{"global_step": 2}')
    options = config, "--state", folder / "checkpoint-2", "--trainer", "--step", 2
    assert "--accumulation 1 does not explain" in error_of("explain", *options)
    assert rows(*options, "--accumulation", 2) == steps[2][1] + steps[3][1]


def test_with_a_state_steps_are_the_runs_own_and_need_no_sizes(folder):
    config = folder / "bare.yaml"
    config.write_text("sources: {a: a.bin, b: b}\neos: 99\nseq_len: 16")
    seen, state = [], None
    for world_size, batch_size, skipped in [(2, 3, 0), (3, 1, 2), (1, 5, 1)]:
        sizes = {"world_size": world_size, "batch_size": batch_size, "fields": FIELDS}
        loaders = [sf.load(config, rank=rank, prefetch=0, **sizes) for rank in range(world_size)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
            loader.skip(skipped)
        for batches in islice(zip(*(loader.stream() for loader in loaders), strict=True), 3):
            pairs = [zip(*(b[key].tolist() for key in FIELDS), strict=True) for b in batches]
            seen.append([(r, "ab"[s], n) for r, own in enumerate(pairs) for s, n in own])
        state = loaders[0].state_dict()
    options = config, *saved(folder, state)
    for number, expected in enumerate(seen):
        assert rows(*options, "--step", number) == expected
        assert rows(*options, "--after", number - 9) == expected
    assert rows(*options, "--steps", "0:9") == [row for step in seen for row in step]

    piece = run_json("explain", *options, "--step", 7)["pieces"][-1]
    which = "--source", piece["source"], "--document", piece["document"]
    assert 7 in run_json("explain", *options, *which)["steps"]


@pytest.mark.parametrize(
    ("view", "shuffle"), [("windows", "true"), ("pack", "local"), ("rows", "false")]
)
def test_the_steps_of_a_document_are_those_that_list_it(folder, view, shuffle):
    write_megatron(folder / "more", random_documents(9, 30, seed=2, eos=99))
    config = folder / "more.yaml"
    config.write_text(
        f"sources: {{a: a.bin, g: {{sources: {{b: {{tokens: b, extended: more}}}}}}}}\neos: 99\n"
        f"view: {view}\nseq_len: 16\nbatch_size: {{0: 2, 30: 4}}\nworld_size: 2\nshuffle: {shuffle}"
        + "\ntoo_long: truncate"
        * (view == "rows")
    )
    pieces = run_json("explain", config, "--steps", "0:40")["pieces"]
    for source, document in [("a", 0), ("a", 17), ("g/b", 10), ("g/b", 20), ("g/b", 47)]:
        expected = [
            (p["step"], p["rank"], p["row"])
            for p in pieces
            if (p["source"], p["document"]) == (source, document)
        ]
        options = config, "--source", source, "--document", document, "--steps", "0:40"
        found = run_json("explain", *options)["found"]
        assert [(one["step"], one["rank"], one["row"]) for one in found] == expected
        assert bool(expected) == (document != 10)  # that one is empty
    assert "Document 47 of g/b is in" in run("explain", *options).out
    assert "documents 0 to 39" in error_of("explain", config, "--source", "a", "--document", 40)
    assert "as in --source a" in error_of("explain", config, "--document", 4)


@pytest.mark.parametrize("more", [(), ("--epochs",), ("--accumulation", 3), ("--rank", 1)])
def test_a_document_is_found_in_later_steps_across_a_ramp(folder, more):
    config = folder / "ramp.yaml"
    config.write_text("tokens: a.bin\neos: 99\nseq_len: 16\nbatch_size: {0: 2, 301: 5, 900: 3}")
    options = "explain", config, "--world-size", 2, *more
    pieces = run_json(*options, "--steps", "50:160")["pieces"]
    expected = [(p["step"], p["rank"], p["row"]) for p in pieces if p["document"] == 17]
    found = run_json(*options, "--steps", "50:160", "--document", 17)["found"]
    assert [(one["step"], one["rank"], one["row"]) for one in found] == expected != []


def test_the_steps_of_an_utterance(folder):
    config = folder / "speech.yaml"
    pieces = run_json("explain", config, "--steps", "0:9")["pieces"]
    options = config, "--source", "b", "--steps", "0:9", "--document"
    expected = [(p["step"], p["rank"], p["row"]) for p in pieces if p["utterance_id"] == "u000007"]
    found = run_json("explain", *options, "u000007")["found"]
    assert [(one["step"], one["rank"], one["row"]) for one in found] == expected != []
    assert "no utterance with the id" in error_of("explain", *options, "u000008")


def test_a_thousand_rows_fit_a_screen(folder):
    tokenizer = write_tokenizer(folder / "words.json", [f"w{i}" for i in range(100)])
    options = "explain", folder / "tokens.yaml", "--step", 0, "--batch-size", 250, "--world-size", 4
    for more in ([], ["--tokenizer", tokenizer], ["--sort", "rarity"]):
        shown = run(*options, *more).out
        assert len(shown.splitlines()) <= 24
        assert "start of 1,000 rows" in shown
    assert len(run(*options, "--limit", 0, "--quick").out.splitlines()) == 1006
    assert len(run_json(*options, "--quick")["pieces"]) == 1000


def test_planted_spaces_and_noise_come_first_among_200_steps(real_data, tmp_path):
    ids = np.fromfile(real_data / "tokens/nanogpt_openwebtext/val.bin", np.uint16)
    ids[300_500:306_500] = 220  # GPT-2's space
    ids[900_400:900_600] = np.random.default_rng(0).integers(0, 50_256, 200)
    write_bin(tmp_path / "web.bin", ids)
    options = "explain", tmp_path / "web.bin", "--eos", 50256, "--seq-len", 1024, "--steps", "0:200"
    options += "--batch-size", 3, "--world-size", 2, "--sort"

    spaces = run_json(*options, "repetition")["suspects"][:5]
    assert all(300_500 <= one["offset"] <= 306_500 - one["length"] for one in spaces)
    assert {word for one in spaces for word in one["text"].split()} == {"220"}

    noise = run_json(*options, "rarity")["suspects"][0]
    assert noise["offset"] == pytest.approx(900_400, abs=10)
    assert noise["length"] == pytest.approx(200, abs=20)
    assert noise["text"].split() == [*map(str, ids[noise["offset"] :][: noise["length"]])]
    assert noise["document"] == np.count_nonzero(ids[:900_500] == 50256)
    view = sf.tokens(tmp_path / "web.bin").windows(1024)
    batch = sf.Loader(view, 3, rank=noise["rank"], world_size=2).batch(noise["step"])
    assert batch["input_ids"][noise["row"], noise["column"]] == ids[noise["offset"]]


def test_scored_tokens_are_marked(tmp_path):
    table = {"input_ids": [[1, 2, 3, 4, 5, 6]] * 2, "assistant_masks": [[0, 0, 1, 1, 0, 1]] * 2}
    parquet.write_table(pa.table(table), tmp_path / "chats.parquet")
    tokenizer = write_tokenizer(tmp_path / "words.json", list("?abcdef"))
    options = tmp_path / "chats.parquet", "--view", "pack", "--seq-len", 12, "--batch-size", 1
    assert (
        "| a b[[c d]]e[[f]]" in run("explain", *options, "--step", 0, "--tokenizer", tokenizer).out
    )
    assert "| 1 2[[ 3 4]] 5[[ 6]]" in run("explain", *options, "--step", 0, "--full").out
    pieces = run_json("explain", *options, "--step", 0)["pieces"]
    assert [piece["scored_tokens"] for piece in pieces] == [3, 3]
    assert "[[" not in run("explain", *options, "--step", 0, "--full", "--mask", "false").out
    run("report", *options, "--tokenizer", tokenizer, "-o", tmp_path / "report.html")
    assert "<span>a b</span><mark>c d</mark>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("epochs", [False, True])
def test_under_a_global_batch_size_steps_are_updates(folder, epochs):
    config = folder / "updates.yaml"
    config.write_text(
        CONFIGS["tokens"].replace("batch_size: 4", "batch_size: 2\nview: pack\nworld_size: 3")
        + "global_batch_size: {0: 6, 20: 12}\nweights: {a: 1, b: 2}"
    )
    batches = train(config, 16, epochs)
    state = folder / "state.json"
    state.write_text(json.dumps(batches[10][0]))
    # The state does not move inside an update.
    updates = [
        [row for _, rows in own for row in rows] for _, own in groupby(batches, lambda one: one[0])
    ]
    assert [len(rows) for rows in updates] == [6] * 4 + [12] * 6

    def rows_of(*options):
        pieces = run_json("explain", config, *["--epochs"] * epochs, *options)["pieces"]
        rows = {(one["position"], one["rank"], one["row"]): one for one in pieces}
        return [(one["rank"], one["source"], one["sample"]) for one in rows.values()]

    for number, update in enumerate(updates):
        assert rows_of("--state", state, "--step", number) == update
    assert rows_of("--state", state, "--after", -1) == updates[6]
    assert rows_of("--step", 5) == updates[5]
    alone = rows_of("--step", 5, "--world-size", 1)
    assert sorted(row[1:] for row in alone) == sorted(row[1:] for row in updates[5])
    assert "--accumulation" in error_of("explain", config, "--step", 1, "--accumulation", 2)
    assert run_json("inspect", config, "--steps", 6)["run"]["samples"] == 48


def test_a_config_may_leave_the_batch_size_to_its_trainer(folder):
    config = folder / "updates.yaml"
    config.write_text(CONFIGS["tokens"].replace("batch_size: 4", "global_batch_size: 6"))
    batch = sf.load(config, batch_size=6, fields=FIELDS).batch(3)
    trained = zip(*(batch[key].tolist() for key in FIELDS), strict=True)
    pieces = run_json("explain", config, "--step", 3)["pieces"]
    assert {("ab".index(one["source"]), one["sample"]) for one in pieces} == {*trained}
    assert run_json("inspect", config, "--steps", 4)["run"]["samples"] == 24


def test_recent_steps_are_found_once_the_history_has_lost_its_start(folder):
    config, state = folder / "tokens.yaml", folder / "state.json"
    loader = sf.load(config, rank=0, prefetch=0)
    next(loader.stream())
    for _ in range(2001):
        loader.skip(1)
    state.write_text(json.dumps(loader.state_dict()))
    for options in [], ["--step", 1]:
        result = run_json("explain", config, "--state", state, *options)
        assert (result["step"], result["position"]) == (1, loader.position)


@pytest.mark.parametrize("epochs", [False, True])
def test_updates_keep_their_numbers_once_the_history_has_lost_its_start(
    folder, monkeypatch, epochs
):
    monkeypatch.setattr("shardfeed.loader.cursor.MOST_LEGS", 5)
    config, state = folder / "updates.yaml", folder / "state.json"
    config.write_text(CONFIGS["tokens"] + "global_batch_size: {0: 8, 90: 12}\ndrop_last: false")
    loader, starts = sf.load(config, prefetch=0), []
    for update in range(30):
        loop = iter(loader) if epochs else loader.stream()
        starts.append(loader.position)
        next(loop)
        while loader.state_dict()["position"] != loader.position and update != 26:
            next(loop)
        if update % 3 == 2:
            loader.skip(1)
            state.write_text(json.dumps(loader.state_dict()))
            loader = sf.load(config, prefetch=0, batch_size=[2, 4][update % 2])
            loader.load_state_dict(json.loads(state.read_text()))

    options = "explain", config, "--state", state, *["--epochs"] * epochs
    for update in range(24, 30):
        assert run_json(*options, "--step", update)["position"] == starts[update]
        assert run_json(*options, "--position", starts[update])["step"] == update
    assert run_json(*options, "--step", 26)["batches"] == 1  # the skip has cut it short
    assert run_json(*options)["step"] == 30
    assert "earlier state" in error_of(*options, "--step", 3)
