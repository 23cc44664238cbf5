"""The recipe in docs/guides/migrating.md, in a loop that draws batches as nanoGPT's does."""

import re
from pathlib import Path

import numpy as np
import pytest

from support.tokens import write_bin

PAGE = (Path(__file__).parents[2] / "docs/guides/migrating.md").read_text()
SETTINGS, RECIPE = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[:2]
EVAL_INTERVAL, MICRO_STEPS = 3, 4


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("openwebtext").mkdir()
    for split in ("train", "val"):  # a row's first id tells which it is
        write_bin(Path(f"openwebtext/{split}.bin"), np.arange(1000, 1000 + 8 * 90 + 1))


def train(monkeypatch, world_size, iterations):
    """The rows of each iteration over all ranks, and those of each evaluation."""
    trained, evaluated = {number: [] for number in iterations}, []
    for rank in range(world_size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        names = {}
        exec(SETTINGS, names)
        names |= {"block_size": 8, "batch_size": 2, "eval_iters": 3, "iter_num": iterations[0]}
        names["gradient_accumulation_steps"] = MICRO_STEPS // world_size
        exec(RECIPE, names)

        x, _ = names["get_batch"]("train")
        for number in iterations:
            if number % EVAL_INTERVAL == 0 and rank == 0:
                batches = [names["eval_batch"](s, k) for s in ("train", "val") for k in range(3)]
                evaluated.append([x[:, 0].tolist() for x, _ in batches])
            for _ in range(names["gradient_accumulation_steps"]):
                trained[number] += x[:, 0].tolist()
                x, _ = names["get_batch"]("train")
    return [sorted(rows) for rows in trained.values()], evaluated


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 4), (4, 1)])
def test_a_resumed_run_trains_on_what_an_unbroken_one_does(monkeypatch, before, after):
    unbroken, evaluated = train(monkeypatch, 1, range(11))
    assert len({row for rows in unbroken for row in rows}) == 11 * MICRO_STEPS * 2
    first, second = train(monkeypatch, before, range(6)), train(monkeypatch, after, range(6, 11))
    assert first[0] + second[0] == unbroken
    assert first[1] + second[1] == [evaluated[0]] * 4
