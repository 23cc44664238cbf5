from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from support.loader import (
    IDS,
    SEQ_LEN,
    assert_same_batch,
    counting,
    looped,
    pairs,
    ranks,
    streamed,
)

SIZE = 103
EVERYTHING = [(0, sample) for sample in range(SIZE)]


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    return counting(tmp_path_factory.mktemp("uneven"), 1, 100, 2)


@given(
    st.integers(1, 8), st.integers(1, 12), st.sampled_from([True, False, "local"]), st.booleans()
)
def test_ranks_take_equal_steps_and_share_the_epoch(view, world_size, size, shuffle, drop_last):
    loaders = ranks(view, world_size, size, shuffle=shuffle, drop_last=drop_last)
    stride = world_size * size
    for epoch in (1, 2):
        seen = looped(loaders)
        assert len(set(seen)) == len(seen) == (SIZE // stride * stride if drop_last else SIZE)
        assert all(loader.position == epoch * SIZE for loader in loaders)
    stats = loaders[-1].stats()
    assert stats["batches"] == 2 * len(loaders[0])
    assert stats["dropped_samples"] == 2 * (SIZE - len(seen))
    assert sum(loader.stats()["samples"] for loader in loaders) == 2 * len(seen)


def test_one_shard_feeds_eight_ranks(tmp_path):
    loaders = ranks(counting(tmp_path, 64), 8, 2)
    assert [len(pairs(*loader)) for loader in loaders] == [8] * 8


def test_two_epochs_and_two_seeds_give_four_orders_that_spread_each_shard(tmp_path):
    view = counting(tmp_path, *[200] * 10)
    loaders = [ranks(view, 1, 50, seed=seed) for seed in (0, 1)]
    orders = [[sample for _, sample in looped(one)] for one in loaders for _ in range(2)]
    assert len(set(map(tuple, orders))) == 4
    for quarter in np.reshape(orders, (16, -1)):
        assert np.bincount(quarter // 200).min() > 25


def test_evaluation_counts_each_sample_once_and_fills_up_with_unscored_rows(tmp_path):
    view = counting(tmp_path, 10)
    fields = (*IDS, "labels", "attention_mask", "num_targets")
    steps = [list(loader) for loader in ranks(view, 4, 4, shuffle=False, fields=fields)]
    assert [len(batches) for batches in steps] == [1] * 4
    assert sum(batch["num_targets"] for [batch] in steps) == 10 * SEQ_LEN
    rows = {key: np.concatenate([batch[key] for [batch] in steps]) for key in fields[1:-1]}
    assert rows["sample_ids"].tolist() == [*range(10), *[-1] * 6]
    assert (rows["labels"][10:] == -100).all()
    assert not rows["attention_mask"][10:].any()
    assert (steps[3][0]["targets"] == -100).all()
    np.testing.assert_array_equal(steps[3][0]["input_ids"][0], view[2]["input_ids"])


def test_a_stream_drops_nothing_between_epochs(view):
    seen = streamed(ranks(view, 3, 4), 26)
    assert all(sorted(seen[start : start + SIZE]) == EVERYTHING for start in (0, SIZE, 2 * SIZE))


def test_a_local_shuffle_keeps_each_rank_to_its_own_blocks(tmp_path, monkeypatch):
    view = counting(tmp_path, 64 * 4 * 10 * 2)
    monkeypatch.setattr(type(view), "_block", 10)
    whole = np.reshape(streamed(ranks(view, 1, 24, shuffle="local"), 50), (50, -1, 2))
    dealt = np.reshape(streamed(ranks(view, 4, 6, shuffle="local"), 50), (50, -1, 2))
    np.testing.assert_array_equal(np.sort(whole, axis=1), np.sort(dealt, axis=1))
    for loader in ranks(view, 4, 6, shuffle="local", drop_last=False):
        mine = np.sort([sample for _, sample in pairs(*loader)])
        assert np.count_nonzero(np.diff(mine) > 1) < 1.1 * len(mine) / 10


def test_a_loop_never_rewinds_when_shuffled(view):
    [loader] = ranks(view, 1, 10, drop_last=False)
    first = pairs(next(iter(loader)))
    assert sorted(first + pairs(*loader)) == EVERYTHING


def test_an_abandoned_validation_loop_starts_again_unless_it_was_moved(view):
    [loader] = ranks(view, 1, 10, shuffle=False)
    next(iter(loader))
    state = loader.state_dict()
    assert pairs(*loader) == pairs(*loader) == EVERYTHING
    next(iter(loader))
    loader.load_state_dict(state)
    assert pairs(*loader) == EVERYTHING[10:]
    next(iter(loader))
    loader.seek(3)
    assert pairs(*loader) == EVERYTHING[30:]


def test_set_epoch_jumps_unless_the_loader_is_in_that_epoch(view):
    [unbroken], [loader] = ranks(view, 1, 10), ranks(view, 1, 10)
    epochs = [pairs(*unbroken) for _ in range(3)]
    loader.set_epoch(2)
    next(iter(loader))
    loader.set_epoch(2)
    assert pairs(*loader) == epochs[2][10:]
    loader.set_epoch(2)
    assert pairs(*loader) == epochs[2]
    loader.set_epoch(0)
    assert (pairs(*loader), loader.epoch) == (epochs[0], 1)


@pytest.mark.parametrize("first_epoch", [0, 1])
@pytest.mark.parametrize("drop_last", [True, False])
def test_a_state_from_an_epochs_last_batch_replays_nothing(view, first_epoch, drop_last):
    [unbroken] = ranks(view, 1, 10, drop_last=drop_last)
    state = [unbroken.state_dict() for _ in unbroken][-1]
    [loader], seen = ranks(view, 1, 10, drop_last=drop_last, state=state), []
    for epoch in range(first_epoch, 2):
        loader.set_epoch(epoch)
        seen += pairs(*loader)
    assert seen == pairs(*unbroken)


def test_a_loop_that_starts_in_the_tail_is_empty_and_counts_it(view):
    [loader] = ranks(view, 1, 10)
    loader.seek(position=99)
    assert (list(loader), loader.position, loader.stats()["dropped_samples"]) == ([], SIZE, 4)


def test_an_epoch_smaller_than_a_step_is_refused_but_streams(view):
    [loader] = ranks(view, 1, SIZE + 1)
    with pytest.raises(sf.ConfigError, match="drop_last=False"):
        iter(loader)
    assert len(streamed([loader], 2)) == 2 * SIZE + 2


@pytest.mark.parametrize("shuffle", [True, False, "local"])
def test_batch_seek_and_explain_agree_with_the_stream(view, shuffle):
    loader, other = (ranks(view, 3, 5, fields=IDS, shuffle=shuffle)[1] for _ in range(2))
    for step, batch in zip(range(16), loader.stream(), strict=False):
        assert_same_batch(other.batch(step), batch)
        assert_same_batch(other.batch(position=15 * step), batch)
        for piece in other.explain(step):
            stored = np.load(piece.path)[piece.offset :][: piece.length]
            np.testing.assert_array_equal(batch["input_ids"][piece.row], stored)
            assert (piece.source, piece.sample) == ("default", batch["sample_ids"][piece.row])
    assert other.position == 0
    other.seek(15)
    assert_same_batch(next(other.stream()), batch)


def test_a_position_stays_right_after_a_dropped_tail(view):
    [loader] = ranks(view, 1, 10, fields=IDS)
    list(loader)
    position = loader.position
    assert_same_batch(next(iter(loader)), loader.batch(position=position))


def test_a_move_to_a_loops_end_starts_no_other_epoch(view):
    [loader] = ranks(view, 1, 10)
    for _ in islice(loader, 50):
        loader.load_state_dict(loader.state_dict())
    assert loader.position == SIZE
    for _ in islice(loader, 50):
        loader.set_epoch(2)
    assert (loader.position, loader.stats()["batches"]) == (2 * SIZE, 11)


@pytest.mark.parametrize("prefetch", [0, 3])
def test_validation_loops_inside_one_another_keep_their_own_places(view, prefetch):
    [loader], outer = ranks(view, 1, 40, shuffle=False, prefetch=prefetch), []
    both = list(islice(zip(loader, loader, strict=False), 9))
    assert [pairs(*batches) for batches in zip(*both, strict=True)] == [EVERYTHING] * 2
    for batch in islice(loader, 9):
        outer += pairs(batch)
        assert pairs(*loader) == EVERYTHING
    assert outer == EVERYTHING


def test_a_loop_stays_in_its_epoch_when_others_take_its_batches(view):
    [loader] = ranks(view, 1, 10)
    loop = iter(loader)
    next(loop)
    streamed([loader], 9)
    assert (list(loop), loader.position, loader.stats()["dropped_samples"]) == ([], SIZE, 3)


def test_scalars_of_numpy_are_settings_like_any_other(view):
    loader = sf.Loader(view, np.array(10), shuffle=np.True_, drop_last=np.False_, fields=IDS)
    assert len(loader) == 11
    assert loader.state_dict()["shuffle"] is True
    assert_same_batch(loader.batch(np.array(3)), sf.Loader(view, 10, fields=IDS).batch(3))


def test_a_running_loop_follows_a_seek(view):
    [loader] = ranks(view, 1, 10, fields=IDS, prefetch=3)
    loop = iter(loader)
    next(loop)
    loader.seek(position=SIZE + 80)
    assert_same_batch(next(loop), loader.batch(position=SIZE + 80))
    assert len(list(loop)) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": None}, "Pass batch_size"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2.0}, "must be an integer"),
        ({"frame_budget": 100}, "is for speech"),
        ({"pad_to": 8}, "speech"),
        ({"shuffle": "locl"}, "'local'"),
        ({"shuffle": 1}, "'local'"),
        ({"drop_last": "no"}, "True, False or None"),
        ({"seed": None}, "seed must be an integer"),
        ({"fields": "paked"}, "Did you mean 'packed'"),
        ({"rank": 2, "world_size": 2}, "count from 0"),
        ({"world_size": 2}, "which one this is"),
        ({"prefetch": -1}, "at least 0"),
    ],
)
def test_bad_settings_are_refused_at_construction(view, settings, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.Loader(view, **{"batch_size": 2, **settings})


@pytest.mark.parametrize("place", [{}, {"step": 1, "position": 2}, {"step": -1}])
def test_a_place_is_one_step_or_one_position(view, place):
    with pytest.raises(sf.ConfigError, match="step"):
        sf.Loader(view, 2).batch(**place)
