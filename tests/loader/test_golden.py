"""Users' checkpoints hang on these values. If a test here fails, mend the code, not the file."""

import json
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from support.loader import as_version_1, ranks, streamed
from support.tokens import write_bin, write_sparse

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "token_runs_v1.json").read_text())


pytestmark = pytest.mark.filterwarnings("ignore:.*documents as too long")


def make_runs(folder):
    """For each name: data, the loader's settings, and the position at which it was stopped."""
    ids = np.arange(6000) ** 2 % 97
    small = sf.tokens(write_bin(folder / "small.bin", ids), eos=0)
    huge = sf.tokens(write_sparse(folder / "huge.bin", 2**36, {0: ids}), dtype="uint16")
    views = {
        "web": huge.windows(16),
        "code": small.pack(16),
        "math": small.rows(16, too_long="truncate"),
    }
    return {
        "small": (small.windows(16), {}, 360),
        "huge": (views["web"], {"seed": 2**63 + 5}, 10**11),
        "local": (views["web"], {"shuffle": "local"}, 10**9),
        "in order": (sf.mix(views, [3, 2, 1]), {"shuffle": False}, 10**6),
        "weights": (sf.mix(views, [0.5, 0.37, 0.13]), {"seed": 1}, 10**13),
        "temperature": (sf.mix(views, temperature=7.5), {"shuffle": "local"}, 10**12),
        "schedule": (sf.mix(views, [1, 1, 0], schedule={50: [1, 0, 2], 110: [0, 1, 1]}), {}, 100),
        "megatron": (sf.mix(views, [0.2, 0.3, 0.5], method="megatron"), {}, 10**5),
        "remixed": (sf.mix({"default": small.windows(16), "code": views["code"]}), {}, 400),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return make_runs(tmp_path_factory.mktemp("golden"))


def stopped(runs, name):
    data, settings, position = runs[name]
    state = stopped(runs, "small")[0].state_dict() if name == "remixed" else None
    loaders = ranks(data, 2, 4, state=state, remix=True, **settings)
    for loader in loaders:
        loader.seek(position=position)
    return loaders


@pytest.mark.parametrize("name", GOLDEN)
def test_the_order_and_the_state_are_as_released(runs, name):
    loaders = stopped(runs, name)
    assert as_version_1(loaders[0].state_dict()) == GOLDEN[name]["state"]
    assert streamed(loaders, 3) == list(map(tuple, GOLDEN[name]["next"]))


@pytest.mark.parametrize("name", GOLDEN)
def test_a_version_1_state_goes_on_in_the_same_order(runs, name):
    data, settings, _ = runs[name]
    loaders = ranks(data, 2, 4, state=GOLDEN[name]["state"], **settings)
    assert streamed(loaders, 3) == list(map(tuple, GOLDEN[name]["next"]))
