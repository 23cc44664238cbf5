"""`global_batch_size`, and the balance of an update's rows."""

import copy
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardfeed as sf
from shardfeed.loader.loader import cursor_of
from shardfeed.loader.state import last_settings
from support.loader import common_state, pairs, ranks, sized, streamed
from support.tokens import write_megatron

SEQ_LEN = 32
LAYOUTS = [(w, b) for w in (1, 2, 3, 4, 6) for b in (1, 2, 3, 4) if 12 % (w * b) == 0]


def packed(path, count, seed, seq_len=SEQ_LEN):
    """About half of the rows hold one long document, and the others many short ones."""
    rng = np.random.default_rng(seed)
    lengths = np.where(rng.random(count) < 0.15, seq_len, seq_len // 8) * rng.uniform(0.5, 1, count)
    write_megatron(path, [rng.integers(1, 50, int(length)) for length in lengths])
    return sf.tokens(path).pack(seq_len)


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    return {name: packed(folder / name, count, count) for name, count in [("a", 330), ("b", 170)]}


@pytest.fixture(scope="module")
def blend(views):
    return sf.mix(views, [2, 1], size=101)


def attention_cost(batch):
    """From the batch itself: a document's squared length is the sum of its 2 · position + 1."""
    return int((2 * batch["position_ids"] + 1)[batch["input_ids"] > 0].sum())


def flat(lists):
    return [item for own in lists for item in own]


def next_update(loaders, endless=True, most=None):
    """The batches of the next update, as [steps][ranks]."""
    for loader in loaders:
        cursor_of(loader).continue_next_loop()
    loops = [loader.stream() if endless else iter(loader) for loader in loaders]
    [steps] = {loader.accumulation for loader in loaders}
    return [[next(loop) for loop in loops] for _ in range(steps)[:most]]


def expected_updates(ramp, epoch, endless, drop_last):
    """The positions of each update, by plain counting."""
    position = 0
    while True:
        total = ramp[max(start for start in ramp if start <= position)]
        end = position + total if endless else (position // epoch + 1) * epoch
        if position + total <= end or not drop_last:
            yield range(position, min(position + total, end))
        position = min(position + total, end)


@settings(max_examples=40)
@given(
    ramp=st.dictionaries(st.integers(1, 250), st.sampled_from([12, 24, 48]), max_size=2),
    shuffle=st.sampled_from([True, False, "local"]),
    endless=st.booleans(),
    drop_last=st.booleans(),
    legs=st.lists(
        st.tuples(
            st.sampled_from(LAYOUTS),
            st.booleans(),  # balance
            st.integers(1, 4),  # updates taken
            st.integers(0, 7),  # then skipped
            st.integers(0, 3),  # steps of an update that the next resume takes back
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_an_update_holds_the_same_samples_in_any_layout(
    blend, ramp, shuffle, endless, drop_last, legs
):
    ramp = {0: 24, **ramp}
    order = pairs(ranks(blend, 1, 2000, shuffle=shuffle)[0].batch(0))
    expected, state, taken = expected_updates(ramp, 101, endless, drop_last), None, []
    fixed = {"global_batch_size": ramp, "shuffle": shuffle, "drop_last": drop_last}
    for (world_size, batch_size), balance, updates, skipped, begun in legs:
        loaders = ranks(blend, world_size, batch_size, state=state, balance=balance, **fixed)
        for _ in range(updates):
            positions, update = next(expected), next_update(loaders, endless)
            assert len(update) == -(-len(positions) // (world_size * batch_size))
            assert Counter(pairs(*flat(update))) == Counter(order[p] for p in positions)
            taken += [[pairs(batch) for batch in step] for step in update]
        for loader in loaders:
            loader.skip(skipped)
        for _ in range(skipped):
            next(expected)
        state = common_state(loaders)
        if begun < loaders[0].accumulation:
            next_update(loaders, endless, most=begun)
            assert common_state(loaders) == state

    [loader] = ranks(blend, 1, 1, state=state, **fixed)
    route = cursor_of(loader).own_route()
    assert loader.batches_done == len(taken)
    for number, step in enumerate(taken):
        for rank, own in enumerate(step):
            rows = route.step(number).rows(rank)
            assert [*zip(rows.source[rows.real], rows.sample[rows.real], strict=True)] == own


@pytest.mark.parametrize("shuffle", [True, "local"])
@pytest.mark.parametrize("drop_last", [True, False])
def test_reading_ahead_gives_the_batches_that_single_steps_do(blend, shuffle, drop_last):
    sizes = {"global_batch_size": {0: 8, 300: 24}, "shuffle": shuffle, "drop_last": drop_last}
    _, ahead = ranks(blend, 2, {0: 1, 150: 2}, prefetch=3, **sizes)
    single = copy.copy(ahead)
    with ahead:
        for _ in range(8):
            steps = len(ahead)
            batches = list(ahead)
            assert len(batches) == steps
            for batch in batches:
                assert pairs(batch) == pairs(next(iter(single)))
                single.close()
            assert single.state_dict() == ahead.state_dict()
        start = ahead.batches_done
        for number, batch in zip(range(start, start + 400), ahead.stream(), strict=False):
            if number % 37 == 0:
                assert pairs(batch) == pairs(ahead.batch(position=ahead.position_of(number)))


def test_without_balance_or_packing_the_steps_are_the_plain_ones(blend):
    for data, balance in (blend, False), (sized(500), True):
        plain = streamed(ranks(data, 3, 2), 20)
        assert streamed(ranks(data, 3, 2, global_batch_size=24, balance=balance), 20) == plain
    balanced = streamed(ranks(blend, 3, 2, global_batch_size=24), 20)
    assert balanced != streamed(ranks(blend, 3, 2), 20)


def busy_shares(updates):
    """If ranks meet after each update, and each step. `updates` is [updates, steps, ranks]."""
    work = updates.sum() / updates.shape[2]
    return work / updates.sum(axis=1).max(axis=1).sum(), work / updates.max(axis=2).sum()


@pytest.mark.parametrize("batch_size", [1, 2])
def test_balance_keeps_the_ranks_busy(tmp_path, batch_size):
    data, shares = packed(tmp_path / "long", 3000, 0, 256), {}
    for balance in (True, False):
        sizes = {"global_batch_size": 64 * batch_size, "balance": balance}
        loaders = ranks(data, 8, batch_size, fields=("input_ids", "position_ids"), **sizes)
        told = [cursor_of(loaders[0]).route(True).step(8 * n).costs() for n in range(3)]
        costs = np.array(
            [[[*map(attention_cost, step)] for step in next_update(loaders)] for _ in range(3)]
        )
        np.testing.assert_array_equal(told, costs)
        shares[balance] = busy_shares(costs)
    assert shares[True][0] > 0.95 > 0.85 > shares[False][0]
    assert shares[True][1] > 0.85 > 0.75 > shares[False][1]


def test_under_a_local_shuffle_a_rank_only_reorders_its_own_rows(blend):
    plain, balanced = (
        next_update(ranks(blend, 3, 2, global_batch_size=48, shuffle="local", balance=balance))
        for balance in (False, True)
    )
    for before, after in zip(zip(*plain, strict=True), zip(*balanced, strict=True), strict=True):
        assert pairs(*before) != pairs(*after)
        assert sorted(pairs(*before)) == sorted(pairs(*after))


def test_extensions_and_other_views_are_balanced_too(views, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(1, 2000, dtype=np.uint16))
    windows = sf.tokens(tmp_path / "ids.npy", eos=1).windows(SEQ_LEN)
    data = sf.mix({"packed": views["a"].extended(views["b"]), "windows": windows})
    loaders = ranks(data, 4, 1, global_batch_size=32, fields=("lm", "position_ids", "source_ids"))
    told, update = cursor_of(loaders[0]).next_step().costs(), next_update(loaders)
    for step, costs in zip(update, told, strict=True):
        own = [SEQ_LEN**2 if one["source_ids"][0] else attention_cost(one) for one in step]
        assert costs.tolist() == own
    assert (told[:-1].min(axis=1) >= told[1:].max(axis=1)).all()


def test_explain_seek_and_find_follow_the_balance(views):
    loaders = ranks(views["a"], 2, 2, global_batch_size=16)
    updates = [next_update(loaders) for _ in range(3)]
    steps, loader = flat(updates), loaders[1]
    end_to_end = [sample for _, sample in pairs(*flat(steps))]
    for number, (_, batch) in enumerate(steps):
        for place in {"step": number}, {"position": loader.position_of(number)}:
            samples = {piece.row: piece.sample for piece in loader.explain(**place)}
            assert [*samples.values()] == batch["sample_ids"].tolist()
    for place, sample in enumerate(end_to_end[:42]):
        assert loader.find("default", sample, until=42) == [place]
    assert loader.find("default", end_to_end[42], until=42) == []

    for place in {"step": 6}, {"position": 24}:
        loader.seek(**place)
        assert (loader.position, loader.state_dict()["position"]) == (24, 16)
        assert pairs(next(loader.stream())) == pairs(steps[6][1])
    next(loader.stream())
    [_, resumed] = ranks(views["a"], 2, 2, global_batch_size=16, state=loader.state_dict())
    assert pairs(resumed.batch(position=resumed.position_of(13))) == pairs(steps[6][1])
    assert cursor_of(resumed).next_step().moved(-3).rows(1).sample.tolist() == end_to_end[22:24]


def test_seeking_to_a_new_position_begins_an_update_there(views):
    loaders = ranks(views["a"], 2, 2, global_batch_size=16)
    for loader in loaders:
        loader.seek(position=20)
    expected = pairs(ranks(views["a"], 1, 16)[0].batch(position=20))
    assert sorted(pairs(*flat(next_update(loaders)))) == sorted(expected)


def test_a_skip_inside_an_update_counts_it_as_the_first():
    loader = sf.Loader(sized(100), 2, global_batch_size=8)
    next(loader.stream())
    assert (loader.position, loader.accumulation, loader.global_batch_size) == (2, 4, 8)
    loader.skip(2)
    assert (loader.position, loader.batches_done) == (16, 1)


def test_a_loop_finishes_an_update_that_a_stream_began_across_the_epochs_end():
    [loader] = ranks(sized(10), 1, 2, global_batch_size=8)
    seen = streamed([loader], 5) + pairs(*loader)
    assert seen == streamed(ranks(sized(10), 1, 2), 8)


def test_no_update_begins_that_would_pass_max_passes():
    data = sf.mix([sized(10), sized(10)], size=20, max_passes=1)
    stream = sf.Loader(data, 1, global_batch_size=8).stream()
    assert len([next(stream) for _ in range(16)]) == 16
    with pytest.raises(sf.ConfigError, match="max_passes"):
        next(stream)


def test_a_state_tells_the_commands_its_sizes(blend):
    sizes = {"global_batch_size": {0: 8, 50: 16}, "balance": True, "world_size": 2}
    loader = sf.Loader(blend, 2, rank=0, **sizes)
    next_update([loader])
    told = last_settings(json.loads(json.dumps(loader.state_dict())))
    assert told.items() >= (sizes | {"batch_size": 2}).items()


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"global_batch_size": 100}, "global_batch_size=96 or 128"),
        ({"global_batch_size": 48}, "=32 or 64, or else batch_size=3 or 6"),
        ({"global_batch_size": 16}, "global_batch_size=32, or else batch_size=2"),
        ({"global_batch_size": {0: 32, 640: 50}}, "50 from position 640"),
        ({"global_batch_size": {5: 32}}, "global_batch_size.*key 0"),
        ({"global_batch_size": 32, "batch_size": None}, "Pass batch_size"),
        ({"global_batch_size": 32, "frame_budget": 9}, "global_batch_size.*frame_budget"),
        ({"global_batch_size": 32, "balance": "no"}, "balance must be"),
    ],
)
def test_sizes_that_cannot_work_are_refused_at_once(sizes, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.Loader(sized(9, lengths=[1] * 9), **{"batch_size": 4, **sizes}, rank=0, world_size=8)


def test_ranks_that_a_launcher_gives_are_checked_at_the_first_use(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(sf.ConfigError, match="global_batch_size=6 or 12"):
        len(sf.Loader(sized(99), 2, global_batch_size=8))
    with pytest.raises(sf.ConfigError, match="less than global_batch_size=12"):
        iter(sf.Loader(sized(9), 2, global_batch_size=12))


def test_a_models_gradient_is_the_same_with_and_without_balance(blend):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    embedding, head = torch.nn.Embedding(50, 8).double(), torch.nn.Linear(8, 50).double()
    parameters = [*embedding.parameters(), *head.parameters()]

    def loss(batch):
        hidden, columns = embedding(batch["input_ids"]), torch.arange(SEQ_LEN)
        starts = (columns - batch["position_ids"])[:, :, None]
        mask = (starts <= columns) & (columns <= columns[:, None])
        attended = torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, mask)
        logits = head(attended).transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, batch["targets"], reduction="sum")

    def gradient(world_size, batch_size, balance):
        given = {"fields": ("lm", "position_ids", "num_targets"), "device": "cpu"}
        loaders = ranks(
            blend, world_size, batch_size, global_batch_size=24, balance=balance, **given
        )
        batches = flat(next_update(loaders))
        mean = sum(map(loss, batches)) / sum(batch["num_targets"] for batch in batches)
        return torch.autograd.grad(mean, parameters)

    for layout in (4, 1, True), (2, 3, True), (1, 24, False):
        torch.testing.assert_close(gradient(*layout), gradient(4, 1, False), rtol=1e-10, atol=1e-12)


def test_find_follows_the_lanes_of_a_short_last_update(views):
    data = sf.mix({"a": views["a"]}, size=27)
    loaders = ranks(data, 2, 4, global_batch_size=16, shuffle="local", drop_last=False)
    batches = flat(flat([next_update(loaders, endless=False) for _ in range(2)]))
    samples = [sample for _, sample in pairs(*batches) if sample >= 0]
    assert [loaders[0].find("a", sample, until=27) for sample in samples] == [
        [n] for n in range(27)
    ]
