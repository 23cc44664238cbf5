"""What users store must hold in every release: the order, states, and who is in which split.

A failure here is a breaking change. Never write the golden file again to make it pass.
"""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from support.loader import as_version_1
from support.speech import clips, write_corpus

pytestmark = pytest.mark.filterwarnings("ignore:.*are left out")

GOLDEN = Path(__file__).parents[1] / "golden" / "speech.json"
FIELDS = ("source_ids", "sample_ids")
SAVED_AT = 1000  # steps

SETTINGS = {
    "budget": {"frame_budget": 400},
    "windows": {"frame_budget": 400, "batch_size": 2, "seed": 7},
    "multiple": {"frame_budget": 600, "pad_multiple": 32, "rank": 2, "world_size": 3},
    "exact width": {"frame_budget": 900, "pad_to": 200},
    "local": {"frame_budget": 400, "shuffle": "local", "rank": 1, "world_size": 2},
    "unshuffled": {"frame_budget": 400, "shuffle": False},
    "rows": {"batch_size": 5},
}


def corpus(folder):
    lengths = 1 + np.arange(4000) ** 2 * 31 % 191
    some = clips(lengths, 32, ["en"] * 7 + ["de", "de", "tw"])
    some[5].transcript = ""
    return sf.utterances(write_corpus(folder, some, 1500), max_frames=190)


def loader(speech, name, mixed):
    data = sf.mix(speech.by("language"), temperature=5) if mixed else speech
    return sf.Loader(data, fields=FIELDS, **SETTINGS[name])


def taken(loader, steps):
    batches = itertools.islice(loader.stream(), steps)
    return [[batch[field].tolist() for field in FIELDS] for batch in batches]


def run(loader):
    batches = taken(loader, SAVED_AT)
    state = json.loads(json.dumps(as_version_1(loader.state_dict())))
    after = taken(loader, 2)
    checksum = hashlib.sha256(json.dumps(batches + taken(loader, 2000)).encode()).hexdigest()[:16]
    return {"first": batches[:2], "checksum": checksum, "state": state, "after": after}


def described(speech):
    parts = {"all": speech, **speech.by("language"), **speech.split(train=98, val=1, test=1)}
    return {name: part._identity() | {"block": part._block} for name, part in parts.items()}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("golden"))


@pytest.fixture(scope="module")
def golden():
    return json.loads(GOLDEN.read_text())


def test_identities_and_splits_are_pinned(speech, golden):
    assert described(speech) == golden["datasets"]
    val = speech.split(train=98, val=1, test=1)["val"]
    assert [item["utterance_id"] for item in val] == golden["val"]


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("name", SETTINGS)
def test_the_order_and_the_state_are_pinned(speech, golden, name, mixed):
    pinned = golden[f"{name}, mixed" if mixed else name]
    assert run(loader(speech, name, mixed)) == pinned
    resumed = loader(speech, name, mixed)
    resumed.load_state_dict(pinned["state"])
    assert taken(resumed, 2) == pinned["after"]
