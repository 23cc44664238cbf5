"""States as releases wrote them. If a test here fails, fix the code, not the files.

The files of version 1 were written by the first release, from `old_run`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from support.loader import ranks, streamed
from support.speech import clips, write_corpus
from support.tokens import write_bin

FOLDER = Path(__file__).parents[1] / "golden" / "states"


def open_sources(folder):
    def corpus(name, size):
        return sf.tokens(write_bin(folder / f"{name}.bin", np.arange(size) ** 2 % 97), eos=0)

    some = clips([1 + number * 7 % 30 for number in range(150)], 1, ("en", "en", "de"))
    speech = sf.utterances(write_corpus(folder / "mel", some))
    views = {"web": corpus("web", 6001).windows(16), "py": corpus("py", 1601).rows(16)}
    views |= {"js": corpus("js", 801).windows(16), "new": corpus("new", 1201).windows(16)}
    return views | speech.by("language")


def some_of(sources, *names):
    return {name: sources[name] for name in names}


def old_run(sources, name):
    """The data and settings of each leg of a run that the first release can make."""
    if name == "a remix in a sort window":
        speech = some_of(sources, "de", "en")
        return [
            (sf.mix(speech, [1, 1]), {"frame_budget": 60}),
            (sf.mix(speech, [1, 3]), {"frame_budget": 90}),
        ]
    return [
        (sf.mix(some_of(sources, "web", "py")), {"batch_size": 5}),
        (sf.mix(some_of(sources, "web", "js"), [2, 1], schedule={150: [1, 4]}), {"batch_size": 4}),
    ]


def new_run(sources, name):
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


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version in (1, 2) for name in pinned(version)]
)
def test_a_stored_state_goes_on_in_the_same_order(sources, version, name):
    data, settings = (old_run, new_run)[version - 1](sources, name)[-1]
    state, seen = pinned(version)[name]["state"], []
    for _ in range(2):
        loaders = ranks(data, 2, state=state, **settings)
        seen += streamed(loaders, 12)
        state = loaders[0].state_dict()
    assert seen == list(map(tuple, pinned(version)[name]["next"]))
    assert loaders[0].batches_done == (None if version == 1 else 38)


@pytest.mark.parametrize("name", pinned(2))
def test_version_2_is_written_as_released(sources, name):
    assert stopped(new_run(sources, name))[0].state_dict() == pinned(2)[name]["state"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_either_version_loads(sources, tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    name = "a remix in a sort window"
    legs = old_run(sources, name)
    dcp.save({"loader": stopped(legs)[0]}, checkpoint_id=tmp_path)
    for folder, batches_done in [(FOLDER / "distributed_1", None), (tmp_path, 14)]:
        loaders = ranks(legs[-1][0], 2, **legs[-1][1])
        for loader in loaders:
            dcp.load({"loader": loader}, checkpoint_id=folder)
        assert loaders[0].batches_done == batches_done
        assert streamed(loaders, 24) == list(map(tuple, pinned(1)[name]["next"]))


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", pinned(2))
def test_any_one_wrong_value_in_a_state_is_refused_or_gives_batches(sources, name):
    data, settings = new_run(sources, name)[-1]
    text, refused = json.dumps(pinned(2)[name]["state"]), 0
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
