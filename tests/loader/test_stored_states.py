"""States as releases wrote them. If a test here fails, fix the code, not the files.

Each file was written by the release of its version, from the runs of `run_of`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from support.loader import pairs, ranks, sized, streamed
from support.speech import clips, write_corpus
from support.tokens import write_bin

FOLDER = Path(__file__).parents[1] / "golden" / "states"
MID_PHASE = ["a gradual schedule", "a remix in mid-phase", "a hashed schedule", "a megatron remix"]


pytestmark = pytest.mark.filterwarnings("ignore:.*documents as too long")


def open_sources(folder):
    def corpus(name, size):
        return sf.tokens(write_bin(folder / f"{name}.bin", np.arange(size) ** 2 % 97), eos=0)

    some = clips([1 + number * 7 % 30 for number in range(150)], 1, ("en", "en", "de"))
    speech = sf.utterances(write_corpus(folder / "mel", some))
    views = {
        "web": corpus("web", 6001).windows(16),
        "py": corpus("py", 1601).rows(16, too_long="truncate"),
    }
    views |= {"js": corpus("js", 801).windows(16), "new": corpus("new", 1201).windows(16)}
    return views | speech.by("language")


def some_of(sources, *names):
    return {name: sources[name] for name in names}


def run_of(sources, name):
    """The data and settings of each leg of a run."""
    if name in MID_PHASE:
        return [(data, {"batch_size": 5}) for data in mid_phase_mixes(name)]
    if name == "a remix in a sort window":
        speech = some_of(sources, "de", "en")
        return [
            (sf.mix(speech, [1, 1]), {"frame_budget": 60}),
            (sf.mix(speech, [1, 3]), {"frame_budget": 90}),
        ]
    if name == "a removed source and a schedule":
        later = sf.mix(some_of(sources, "web", "js"), [2, 1], schedule={150: [1, 4]})
        return [
            (sf.mix(some_of(sources, "web", "py")), {"batch_size": 5}),
            (later, {"batch_size": 4}),
        ]
    if name == "extended speech":
        both = sources["en"].extended(sources["de"])
        return [(sources["en"], {"frame_budget": 60}), (both, {"frame_budget": 90})]
    grown = sources | {"js": sources["js"].extended(sources["new"])}
    if name == "extended tokens":
        settings = {"batch_size": 4, "shuffle": "local"}
        return [(sf.mix(some_of(own, "web", "js")), settings) for own in (sources, grown)]

    def recipe(own, size):
        members = {"web": own["web"], "code": sf.mix(some_of(own, "py", "js"), [1, 2])}
        settings = {"unit": "tokens", "max_passes": 1.5, "schedule": {"3K tokens": [1, 3]}}
        return sf.mix(members, [3, 2], size=size, **settings)

    ramp = {"batch_size": {0: 2, "500 tokens": 5}}
    return [(recipe(sources, 500), ramp), (recipe(grown, 700), ramp)]


def mid_phase_mixes(name):
    count, every = (70, 2) if name == "a hashed schedule" else (3, 11)
    sources = [sized(30 + number) for number in range(count)]
    schedule = {
        start: [1 + (start + 5 * number) ** 2 % 23 for number in range(count)]
        for start in range(0, 400, every)
    }
    if name == "a megatron remix":
        return [sf.mix(sources, own, method="megatron") for own in ([7, 3, 3], [1, 5, 3])]
    before = [sf.mix(sources, [7, 3, 3])] if name == "a remix in mid-phase" else []
    return [*before, sf.mix(sources, schedule=schedule)]


def stopped(legs):
    """The loaders of two ranks, after seven steps of each leg."""
    state = None
    for data, settings in legs:
        loaders = ranks(data, 2, state=state, remix=True, **settings)
        streamed(loaders, 7)
        state = loaders[0].state_dict()
    return loaders


def pinned(version):
    return json.loads((FOLDER / f"version_{version}.json").read_text())


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return open_sources(tmp_path_factory.mktemp("stored"))


def assert_goes_on(seen, stored, data):
    """The order is as released until other weights begin, and each source's own order for good."""
    state, expected = stored["state"], list(map(tuple, stored["next"]))
    starts = [one.start for one in data._timeline.phases] if hasattr(data, "sources") else []
    same = min((at - state["position"] for at in starts if at > state["position"]), default=None)
    if state["version"] == 3:
        same = None
    elif hasattr(data, "sources") and data._plan.caps:  # whose phases are worked out again
        same = 0
    assert seen[:same] == expected[:same]
    for source in {source for source, _ in expected}:
        got, wanted = ([pair for pair in one if pair[0] == source] for one in (seen, expected))
        assert got[: len(wanted)] == wanted[: len(got)]


@pytest.mark.parametrize(
    ("file", "name"), [(file, name) for file in (1, 2, "2_phases", 3) for name in pinned(file)]
)
def test_a_stored_state_goes_on_with_nothing_lost_or_repeated(sources, file, name):
    legs, stored = run_of(sources, name), pinned(file)[name]
    (data, settings), state, seen = legs[-1], stored["state"], []
    for _ in range(2):
        loaders = ranks(data, 2, state=state, **settings)
        seen += streamed(loaders, 12)
        state = loaders[0].state_dict()
    assert_goes_on(seen, stored, data)
    assert seen == streamed(ranks(data, 2, state=stored["state"], **settings), 24)
    assert loaders[0].batches_done == (None if file == 1 else 7 * len(legs) + 24)


@pytest.mark.parametrize("name", MID_PHASE)
def test_a_version_2_state_keeps_its_past_and_its_later_phases_keep_their_shares(sources, name):
    (data, _), stored = run_of(sources, name)[-1], pinned("2_phases")[name]
    [loader] = ranks(data, 1, 1, state=stored["state"])
    start, past = loader.position, list(map(tuple, stored["past"]))
    drawn = np.eye(len(data.sources))[[source for source, _ in streamed([loader], 250)]]
    weights = [data._plan.weighting.settings[0].weights] * 250
    for setting in data._plan.weighting.settings:
        weights[max(0, setting.start - start) :] = [setting.weights] * 250
    due = np.array([[*one.values()] for one in weights[:250]], float)
    assert abs(np.cumsum(drawn - due / due.sum(axis=1, keepdims=True), axis=0)).max() < 3

    [loader] = ranks(data, 1, 1, state=loader.state_dict())
    assert pairs(*(loader.batch(position=at) for at in range(start - len(past), start))) == past


@pytest.mark.parametrize("name", pinned(3))
def test_version_3_is_written_as_released(sources, name):
    assert stopped(run_of(sources, name))[0].state_dict() == pinned(3)[name]["state"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("version", "file", "name"),
    [(1, 1, "a remix in a sort window"), (2, "2_phases", MID_PHASE[1]), (3, 3, MID_PHASE[1])],
)
def test_a_distributed_checkpoint_of_any_version_loads(sources, tmp_path, version, file, name):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    legs, folder = run_of(sources, name), FOLDER / f"distributed_{version}"
    if version == 3:
        dcp.save({"loader": stopped(legs)[0]}, checkpoint_id=(folder := tmp_path))
    loaders = ranks(legs[-1][0], 2, **legs[-1][1])
    for loader in loaders:
        dcp.load({"loader": loader}, checkpoint_id=folder)
    assert loaders[0].batches_done == (None if version == 1 else 14)
    assert_goes_on(streamed(loaders, 24), pinned(file)[name], legs[-1][0])


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", pinned(2))
def test_any_one_wrong_value_in_a_state_is_refused_or_gives_batches(sources, name):
    data, settings = run_of(sources, name)[-1]
    text, refused = json.dumps(pinned(3)[name]["state"]), 0
    [loader] = ranks(data, 1, **settings)
    for *parents, key in list(places_in(json.loads(text)))[1:]:
        for wrong in (None, 0, 3, 2**62, "x", []):
            inner = state = json.loads(text)
            for parent in parents:
                inner = inner[parent]
            inner[key] = wrong
            try:
                loader.load_state_dict(state)
                loader.batch(position=loader.position)
                loader.state_dict()
                loader.position_of(3)
                loader.find(0, 1, until=300)
            except sf.ShardfeedError:
                refused += 1
    assert refused > 200
