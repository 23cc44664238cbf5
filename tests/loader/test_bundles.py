"""Once a run is under way, small token batches are made several to a job."""

import gc
from itertools import islice

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.datasets.tokens.batcher import _NativePlan
from shardfeed.loader.steps import Step
from support.loader import IDS, assert_same_batch, counting, pairs
from support.tokens import EOS, joined, random_documents, write_bin


@pytest.fixture(autouse=True)
def bundles_are_made(monkeypatch):
    start_bundle, made = _NativePlan.start_bundle, []

    def watched(plan, steps, allocate):
        made.append(steps)
        return start_bundle(plan, steps, allocate)

    monkeypatch.setattr(_NativePlan, "start_bundle", watched)
    yield
    assert made


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("batch_size", [3, {0: 2, 900: 5}], ids=["fixed", "ramp"])
def test_bundles_change_no_batch_state_or_count(tmp_path, device, batch_size):
    write_bin(tmp_path / "a.bin", joined(random_documents(200)))
    data = sf.tokens(tmp_path, eos=EOS).pack(16)
    settings = {"fields": ("packed", "hf", "sample_ids", "num_targets"), "drop_last": False}
    bundled = sf.Loader(data, batch_size, device=device, **settings)
    plain = sf.Loader(data, batch_size, prefetch=0, **settings)
    kept = []
    while len(kept) < 700:
        for batch, expected in zip(bundled, plain, strict=True):
            kept.append((batch, expected))
            assert bundled.position == plain.position
    for batch, expected in kept:
        assert isinstance(batch["input_ids"], np.ndarray) == (device is None)
        assert_same_batch(batch, expected)
    assert bundled.state_dict() == plain.state_dict()
    for key in ("batches", "samples", "tokens", "padding"):
        assert bundled.stats()[key] == plain.stats()[key]


def test_a_failed_read_comes_at_its_own_step_and_can_be_tried_again(tmp_path):
    loader = sf.Loader(counting(tmp_path, 410, 90), 1, shuffle=False, fields=IDS)
    shard, aside = tmp_path / "shard_1.npy", tmp_path / "aside"
    shard.rename(aside)
    loop, seen = iter(loader), []
    with pytest.raises(sf.DataError, match=r"shard_1\.npy"):
        seen.extend(loop)
    assert loader.position == 410
    aside.rename(shard)
    assert pairs(*seen, *loop) == [(0, sample) for sample in range(500)]


def test_a_bad_sample_is_raised_or_counted_at_its_own_step(tmp_path):
    ids = np.ones((1000, 4), np.uint16)
    ids[821, 2] = 99
    np.save(tmp_path / "a.npy", ids)
    data = sf.tokens(tmp_path, vocab_size=50).rows(4)
    loader, seen = sf.Loader(data, 2, shuffle=False), []
    with pytest.raises(sf.DataError, match="sample 821"):
        seen.extend(loader)
    assert (len(seen), loader.position) == (410, 820)

    loader = sf.Loader(data, 2, shuffle=False, skip_bad=True, fields="scored")
    loop = iter(loader)
    assert all(batch["scored"].all() for batch in islice(loop, 410))
    assert loader.stats()["bad_samples"] == 0
    with pytest.warns(UserWarning, match="sample 821"):
        assert next(loop)["scored"].tolist() == [True, False]
    assert [batch["scored"].all() for batch in loop] == [True] * 89
    assert loader.stats()["bad_samples"] == 1


def test_steps_that_are_planned_ahead_leave_the_garbage_collector_nothing_to_track(tmp_path):
    stream = sf.Loader(counting(tmp_path, 300), 1).stream()
    next(islice(stream, 6000, None))
    assert sum(type(one) is Step for one in gc.get_objects()) < 500
