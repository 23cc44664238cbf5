"""Random lives of a run, held against an oracle that only counts what it is handed.

Set SHARDFEED_MODEL_RUNS for more than the usual few.
"""

import copy
import os
import random
import warnings

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.loader.loader import cursor_of
from shardfeed.order import batching
from support.loader import common_state, ranks
from support.speech import clips, write_corpus

RUNS = int(os.environ.get("SHARDFEED_MODEL_RUNS", 8))
SEQ_LEN = 8
PARTS = {"web": (41, 9, 30), "code/py": (23, 24, 2), "code/js": (17, 1, 11), "math": (20, 13, 5)}


@pytest.fixture(autouse=True)
def small_sort_windows(monkeypatch):
    monkeypatch.setattr(batching, "_WINDOW_BATCHES", 5)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """For each kind and leaf, its parts. A token's id tells its leaf, sample and column."""
    made = {"tokens": {}, "speech": {}}
    for number, (leaf, sizes) in enumerate(PARTS.items()):
        for index, size in enumerate(sizes):
            folder, first = tmp_path_factory.mktemp("part"), sum(sizes[:index])
            ids = 1000 * number + SEQ_LEN * first + np.arange(SEQ_LEN * size + 1)
            np.save(folder / "ids.npy", ids.astype(np.uint16))
            lengths = [length_of(leaf, first + sample) for sample in range(size)]
            speech = sf.utterances(write_corpus(folder, clips(lengths, 1)))
            made["speech"].setdefault(leaf, []).append(speech)
            made["tokens"].setdefault(leaf, []).append(sf.tokens(folder / "ids.npy").windows(8))
    return made


def length_of(leaf, sample):
    return 1 + (sample * 7 + len(leaf)) % (12 if sample < 20 else 30)


class Oracle:
    """How often each sample has come. Within a pass, no two of a source differ by more than one."""

    def __init__(self):
        self.times = {leaf: [np.zeros(sizes[0], int)] for leaf, sizes in PARTS.items()}
        self.drawn = dict.fromkeys(PARTS, 0)

    def see(self, leaf, sample):
        self.drawn[leaf] += 1
        for times in self.times[leaf]:
            times[sample] += 1

    def extend(self, leaf, added, in_sort_window):
        """New samples join the present pass. At its edge or in a sort window, several may be it."""
        options = []
        for times in self.times[leaf]:
            passes = range(-1, 5) if in_sort_window else [0] if np.ptp(times) else [0, -1]
            options += [np.append(times, [times.min() + extra] * added) for extra in passes]
        self.times[leaf] = options

    def check(self):
        for leaf, options in self.times.items():
            self.times[leaf] = [times for times in options if np.ptp(times) <= 1]
            assert self.times[leaf], f"a sample of {leaf} was lost or repeated: {options}"


class Life:
    """A run, and the things that happen to it."""

    def __init__(self, parts, kind, seed):
        self.rng = rng = random.Random(seed)
        self.kind, self.parts, self.oracle = kind, parts[kind], Oracle()
        self.budgeted = kind == "speech" and rng.random() < 0.8
        self.lengths = dict.fromkeys(PARTS, 1)
        self.weights = rng.choice([None, {"web": 3, "code": 2, "math": 1}])
        self.unit = rng.choice(["samples", "tokens" if kind == "tokens" else "hours"])
        self.with_math, self.limits = True, {}
        self.settings = {"seed": seed, "shuffle": rng.choice([True, True, False, "local"])}
        self.settings |= {"drop_last": False, "batch_size": None}
        self.settings["fields"] = ("source_ids", "sample_ids")
        self.settings["fields"] += ("input_ids",) if kind == "tokens" else ("mel_lengths",)
        self.steps, self.batches, self.loaders = [], [], []  # the first has skipped steps too
        self.endless = True
        self.resize()

    def data(self):
        leaves = {}
        for leaf, (whole, *others) in self.parts.items():
            for part in others[: self.lengths[leaf] - 1]:
                whole = whole.extended(part)
            leaves[leaf] = whole
        code = sf.mix({"py": leaves["code/py"], "js": leaves["code/js"]})
        sources = {"web": leaves["web"], "code": code}
        sources |= {"math": leaves["math"]} if self.with_math else {}
        weights = self.weights and {name: self.weights[name] for name in sources}
        return sf.mix(sources, weights, unit=self.unit, **self.limits)

    def resume(self, remix=False):
        state = common_state(self.loaders) if self.loaders else None
        data = self.data()
        self.loaders = ranks(data, self.world_size, state=state, remix=remix, **self.settings)
        self.names = list(data.leaves)

    def resize(self):
        self.world_size = self.rng.randint(1, 4)
        if self.budgeted:
            self.settings["frame_budget"] = self.rng.choice([60, 60, 45, 100])
        else:
            self.settings["batch_size"] = self.rng.randint(1, 6)
        self.resume()

    def ramp(self):
        if not self.budgeted:
            keys = [0, *(self.position + self.rng.randint(1, 60) for _ in range(2))]
            self.settings["batch_size"] = {key: self.rng.randint(1, 7) for key in keys}
            self.resume()

    def fold(self):
        if self.kind == "tokens":
            self.settings["fold_to"] = self.rng.choice([None, 2, 4, 8])
            self.resume()

    def remix(self):
        self.weights = {name: self.rng.randint(1, 5) for name in ("web", "code", "math")}
        self.limits = {}
        if not self.in_sort_window:
            self.with_math = self.rng.random() < 0.7
        self.resume(remix=True)

    def cap(self):
        """Cap all but one source, and run to the end to see that the caps hold."""
        if self.in_sort_window:
            return
        size, passes = self.position + self.rng.randint(30, 200), self.rng.choice([1, 2, 3.5])
        self.limits = {"size": size, "max_passes": {"code": passes, "web": passes + 1}}
        before = dict(self.oracle.drawn)
        try:
            self.resume()
        except sf.ConfigError:
            assert not self.with_math
            self.limits = {}
            return
        if self.budgeted:
            return
        [loader] = ranks(self.data(), 1, state=common_state(self.loaders), **self.rest_settings())
        sources = loader.batch(position=self.position)["source_ids"].tolist()
        for leaf, most in {"code/py": passes, "code/js": passes, "web": passes + 1}.items():
            room = max(0, int(most * sum(PARTS[leaf][: self.lengths[leaf]])) - before[leaf])
            assert sources.count(self.names.index(leaf)) <= room

    def rest_settings(self):
        return self.settings | {"batch_size": self.limits["size"] - self.position, "fold_to": None}

    def extend(self):
        leaf = self.rng.choice(self.names)
        if self.lengths[leaf] < len(PARTS[leaf]):
            self.oracle.extend(leaf, PARTS[leaf][self.lengths[leaf]], self.in_sort_window)
            self.lengths[leaf] += 1
            self.resume()

    def lift_caps_for(self, steps):
        """A capped run stops at its size, which a step or its sort window must not pass."""
        reach = 120 if self.budgeted else 7 * self.world_size
        if self.limits and self.position + steps * reach > self.limits["size"]:
            self.limits = {"size": self.limits["size"]}
            self.resume()

    def train(self):
        self.endless = self.rng.random() < 0.6
        for _ in range(self.rng.randint(1, 12)):
            self.lift_caps_for(1)
            self.batches.append(self.step(self.loaders))

    def skip(self):
        self.lift_caps_for(count := self.rng.randint(1, 9))
        discarding = list(map(copy.copy, self.loaders))
        for _ in range(count):
            self.step(discarding)
        for loader in self.loaders:
            loader.skip(count)
        assert self.position == discarding[0].position
        assert self.loaders[0].batches_done == len(self.batches)

    @property
    def position(self):
        return self.loaders[0].position

    @property
    def in_sort_window(self):
        return self.loaders[0].state_dict()["window"] is not None

    def step(self, loaders):
        start = loaders[0].position
        for loader in loaders:
            cursor_of(loader).continue_next_loop()
        batches = [next(loader.stream() if self.endless else iter(loader)) for loader in loaders]
        by_rank = list(map(self.samples_in, batches))
        samples = [one for own in by_rank for one in own]
        state = common_state(loaders)
        assert state["position"] == start + len(samples)
        for leaf, sample in samples:
            self.oracle.see(leaf, sample)
        if state["window"] is None:
            self.oracle.check()
        self.steps.append((start, samples))
        return start, by_rank

    def samples_in(self, batch):
        """The real rows' leaves and samples, once their contents have been checked."""
        folds = SEQ_LEN // (self.settings.get("fold_to") or SEQ_LEN)
        ids = zip(batch["source_ids"][::folds], batch["sample_ids"][::folds].tolist(), strict=True)
        found = [(self.names[source], sample) for source, sample in ids if sample >= 0]
        real = batch["sample_ids"] >= 0
        if self.kind == "tokens":
            firsts = [1000 * list(PARTS).index(leaf) + SEQ_LEN * sample for leaf, sample in found]
            expected = [first + column for first in firsts for column in range(SEQ_LEN)]
            assert batch["input_ids"][real].ravel().tolist() == expected
        else:
            assert batch["mel_lengths"][real].tolist() == [length_of(*one) for one in found]
        return found

    def check_history(self):
        loader = self.loaders[-1]
        assert loader.batches_done == len(self.batches)
        route, retired = cursor_of(loader).own_route(), not self.with_math
        for number, (start, by_rank) in enumerate(self.batches):
            try:
                assert loader.position_of(number) == start
                assert route.numbers_at(start) == [number]
                for rank, expected in enumerate(by_rank):
                    rows = route.step(number).rows(rank)
                    pairs = zip(rows.source[rows.real], rows.sample[rows.real], strict=True)
                    assert [(self.names[source], sample) for source, sample in pairs] == expected
            except sf.StateError:
                assert retired  # only the steps of a removed source are out of reach

    def check_find(self):
        by_lane = self.settings["shuffle"] == "local" and not self.budgeted
        starts = [start for start, _ in self.steps]
        for leaf in self.names:
            size = sum(PARTS[leaf][: self.lengths[leaf]])
            for sample in self.rng.sample(range(size), 4):
                replayed = [
                    start + (0 if by_lane else row)
                    for start, samples in self.steps
                    for row, one in enumerate(samples)
                    if one == (leaf, sample)
                ]
                with warnings.catch_warnings(record=True) as left_out:
                    warnings.simplefilter("always")
                    found = self.loaders[0].find(leaf, sample, until=self.position)
                if by_lane:  # which deals a step's samples to the ranks in another order
                    found = [starts[np.searchsorted(starts, at, "right") - 1] for at in found]
                if left_out:
                    assert self.budgeted
                    assert set(found) <= set(replayed)
                else:
                    assert found == replayed


@pytest.mark.filterwarnings("ignore:The mix will never draw")
@pytest.mark.parametrize("kind", ["tokens", "speech"])
@pytest.mark.parametrize("seed", range(RUNS))
def test_no_life_loses_or_repeats_a_sample(parts, kind, seed):
    life = Life(parts, kind, seed)
    events = "resume", "resize", "ramp", "fold", "skip", "remix", "cap", "extend", "extend"
    life.train()
    for _ in range(10):
        getattr(life, life.rng.choice(events))()
        if life.rng.random() < 0.7:
            life.train()
    life.resume()
    life.check_history()
    life.check_find()
    life.world_size = 1  # so that a step ends with the sort window
    life.resume()
    while life.in_sort_window:
        life.step(life.loaders)
