import json
import threading
import time
import traceback
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed as sf
from support.loader import assert_same_batch, counting


def numbered(count, **options):
    return sf.dataset([{"n": n} for n in range(count)], **options)


def noisy(sample, rng):
    return sample | {"noise": rng.integers(1 << 62)}


def drawn(loaders, steps, *keys):
    streams = [loader.stream() for loader in loaders]
    batches = [next(stream) for _ in range(steps) for stream in streams]
    return [
        row for batch in batches for row in zip(*(batch[k].tolist() for k in keys), strict=True)
    ]


def test_values_are_stacked_padded_or_listed():
    items = [
        {"n": 1, "x": 0.5, "ids": [4, 5], "labels": [7], "grid": np.ones((1, 2), "f4"), "s": "a"},
        {"n": 2, "x": 1, "ids": [], "labels": [8, 9], "grid": np.ones((2, 1), "f4"), "s": "b"},
    ]
    batch = sf.Loader(sf.dataset(items), 2, shuffle=False).batch(0)
    assert batch.pop("s") == ["a", "b"]
    assert {key: (value.tolist(), value.dtype) for key, value in batch.items()} == {
        "n": ([1, 2], "i8"),
        "x": ([0.5, 1], "f8"),
        "ids": ([[4, 5], [0, 0]], "i8"),
        "labels": ([[7, -100], [8, 9]], "i8"),
        "grid": ([[[1, 1], [0, 0]], [[1, 0], [1, 0]]], "f4"),
    }


@pytest.mark.parametrize("dtype", [np.int64, np.uint16])
def test_ids_are_padded_with_pad_id(dtype):
    keys = "input_ids", "chosen_input_ids", "chosen_labels", "attention_mask"
    items = [dict.fromkeys(keys, np.ones(length, dtype)) for length in (1, 2)]
    batch = sf.Loader(sf.dataset(items, pad_id=7), 2, shuffle=False).batch(0)
    assert [batch[key][0].tolist() for key in keys] == [[1, 7], [1, 7], [1, -100], [1, 0]]


def test_a_torch_dataset_gives_what_a_dataloader_gives():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.randn(12, 3), torch.arange(12))
    for collate in (None, torch.utils.data.default_collate):
        ours = sf.Loader(sf.dataset(data, collate=collate), 4, shuffle=False, device="cpu")
        for got, expected in zip(ours, torch.utils.data.DataLoader(data, 4), strict=True):
            torch.testing.assert_close(list(got), expected)


def test_the_order_and_the_seeds_are_those_of_any_other_source(tmp_path):
    tokens = sf.Loader(counting(tmp_path, 50), 5, seed=3, fields="sample_ids")
    own = sf.Loader(numbered(50), 5, seed=3, fields="sample_ids")
    assert drawn([own], 30, "n", "sample_ids") == drawn([tokens], 30, "sample_ids", "sample_ids")


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 9), st.sampled_from([True, False]))
def test_maps_give_the_same_at_any_world_size_and_after_a_resume(before, after, steps, shuffle):
    data = sf.mix({"a": numbered(17).map(noisy), "b": numbered(5).map(noisy).map(noisy)}, [2, 1])

    def ranks(count):
        options = {"shuffle": shuffle, "fields": "seeds", "prefetch": 0, "world_size": count}
        return [sf.Loader(data, 12 // count, rank=rank, **options) for rank in range(count)]

    first, second, keys = ranks(before), ranks(after), ("n", "noise", "seeds")
    got = drawn(first, steps, *keys)
    for loader in second:
        loader.load_state_dict(json.loads(json.dumps(first[0].state_dict())))
    assert got + drawn(second, 3, *keys) == drawn(ranks(1), steps + 3, *keys)


def test_each_pass_and_each_map_has_random_numbers_of_its_own():
    data = numbered(8).map(noisy).map(lambda s, rng: s | {"second": rng.integers(1 << 62)})
    rows = drawn([sf.Loader(data, 8, fields="seeds")], 3, "noise", "second", "seeds")
    assert len({value for row in rows for value in row}) == 3 * 3 * 8
    assert drawn([sf.Loader(data, 8, seed=1)], 1, "noise") != [row[:1] for row in rows[:8]]


def test_without_a_shuffle_every_pass_equals_indexing():
    data = numbered(6).map(noisy)
    rows = drawn([sf.Loader(data, 3, shuffle=False)], 4, "noise")
    assert rows == [(data[i]["noise"],) for i in range(6)] * 2


def test_a_map_cannot_change_the_users_data():
    def double(sample, rng):
        sample["x"] *= 2
        sample["deep"]["list"].append(1)
        return sample

    items = [{"x": np.ones(2), "deep": {"list": [0]}}]
    list(sf.Loader(sf.dataset(items).map(double), 1))
    assert (items[0]["x"].tolist(), items[0]["deep"]) == ([1, 1], {"list": [0]})


def test_user_code_on_threads_is_never_run_twice_at_once():
    busy = threading.Lock()

    def alone(sample, rng):
        assert busy.acquire(blocking=False)
        assert threading.current_thread() is not threading.main_thread()
        time.sleep(0.001)
        busy.release()
        return sample

    assert len(list(sf.Loader(numbered(40).map(alone), 2, threads=4))) == 20


def test_lengths_give_batches_within_a_budget():
    lengths = np.random.default_rng(0).integers(1, 50, 500)
    data = sf.dataset([{"x": np.ones(n), "n": i} for i, n in enumerate(lengths)], lengths=lengths)
    loader = sf.Loader(data, frame_budget=200, drop_last=False)
    batches = list(loader)
    assert max(batch["x"].size for batch in batches) <= 200
    assert sorted(n for batch in batches for n in batch["n"]) == list(range(500))
    assert loader.stats()["frames"] == lengths.sum()
    assert_same_batch(loader.batch(3), batches[3])


def test_filler_rows_are_unscored():
    data = sf.dataset([{"x": n, "labels": [n, n]} for n in range(3)])
    *_, last = sf.Loader(data, 2, shuffle=False, fields=("labels", "scored"))
    assert {key: value.tolist() for key, value in last.items()} == {
        "labels": [[2, 2], [-100, -100]],
        "scored": [True, False],
    }


def test_unsigned_labels_are_widened_to_take_minus_100():
    torch = pytest.importorskip("torch")
    for make in (np.uint16, lambda ids: torch.tensor(ids, dtype=torch.uint8)):
        items = [{"labels": make(ids)} for ids in ([1], [2, 3], [4, 5])]
        padded, filled = sf.Loader(sf.dataset(items), 2, shuffle=False)
        assert padded["labels"].tolist() == [[1, -100], [2, 3]]
        assert filled["labels"].tolist() == [[4, 5], [-100, -100]]


@pytest.mark.parametrize("hashes", [[2**63 + 1, 1], [2**63 + 1, -1], [2**64, 1]])
def test_large_integers_stay_exact(hashes):
    batch = sf.Loader(sf.dataset([{"hash": one} for one in hashes]), 2, shuffle=False).batch(0)
    assert [*map(int, batch["hash"])] == hashes


@pytest.mark.parametrize("kind", [None, "numpy", "torch"])
def test_a_table_read_by_column_gives_the_batches_of_its_rows(kind):
    import datasets

    rows = [
        {"ids": [n, n], "labels": [n] * (n % 3), "text": str(n), "meta": {"n": n}, "x": n or None}
        for n in range(10)
    ]
    table = datasets.Dataset.from_list(rows).with_format(kind)

    class ByRow:
        __len__, __getitems__, __getitem__ = table.__len__, table.__getitems__, table.__getitem__

    own, by_row = ([*sf.Loader(sf.dataset(one), 4, drop_last=False)] for one in (table, ByRow()))
    assert repr(own) == repr(by_row)


def test_a_stand_in_is_found_beyond_a_long_stretch_of_bad_samples():
    data = numbered(1000).map(lambda sample, rng: {"x": 1 / (sample["n"] >= 300)})
    with pytest.warns(UserWarning, match="Skipping sample 0"):
        assert sf.Loader(data, 1, shuffle=False, skip_bad=True).batch(0)["x"].tolist() == [0]


def test_a_state_knows_the_length_and_the_version():
    state = sf.Loader(numbered(9, version="v1"), 2).state_dict()
    sf.Loader(numbered(9, version="v1").map(noisy), 3).load_state_dict(state)
    for other in (numbered(9, version="v2"), numbered(10, version="v1")):
        with pytest.raises(sf.StateError, match="was"):
            sf.Loader(other, 2).load_state_dict(state)


class Flawed:
    """Fails on some samples, also when many are asked for at once."""

    def __init__(self, count, bad, error=ZeroDivisionError):
        self.count, self.bad, self.error = count, bad, error

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            raise self.error("no luck")
        return {"x": np.full(3, index + 1.0), "labels": index, "name": str(index)}

    def __getitems__(self, indexes):
        return [self[index] for index in indexes]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_comes_at_its_step_with_its_traceback_and_the_advice_works(workers):
    data, seen = sf.dataset(Flawed(40, {21})), []
    with sf.Loader(data, 2, shuffle=False, workers=workers) as loader:
        with pytest.raises(sf.DataError, match=r"sample 21 .*no luck.*skip_bad=True") as caught:
            seen.extend(loader)
        assert (len(seen), loader.position) == (10, 20)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert 'raise self.error("no luck")' in "".join(traceback.format_exception(caught.value))

    resumed = sf.Loader(data, 2, shuffle=False, skip_bad=True, fields="scored")
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="sample 21"):
        first, *rest = resumed
    assert first["x"].tolist() == [[21] * 3, [0] * 3]
    assert (first["labels"].tolist(), first["scored"].tolist()) == ([20, -100], [True, False])
    assert (len(rest), resumed.stats()["bad_samples"]) == (9, 1)


@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_batch_of_only_bad_rows_has_the_usual_keys():
    batch = sf.Loader(sf.dataset(Flawed(4, {0, 1})), 2, shuffle=False, skip_bad=True).batch(0)
    assert (batch["x"].tolist(), batch["name"]) == ([[0] * 3] * 2, ["", ""])


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize(("every", "stops_at"), [(2, 200), (100, None), (99, 9900)])
def test_skipping_stops_past_100_samples_and_1_percent(every, stops_at):
    data = sf.dataset(Flawed(12_000, range(every - 1, 12_000, every)))
    loader = sf.Loader(data, 100, shuffle=False, skip_bad=True)
    if stops_at is None:
        assert (len(list(loader)), loader.stats()["bad_samples"]) == (120, 120)
        return
    with pytest.raises(sf.DataError, match="skip_bad stops"):
        list(loader)
    assert loader.position == stops_at


@pytest.mark.parametrize("error", [OSError, FileNotFoundError, MemoryError])
def test_a_failure_of_the_machine_is_never_skipped(error):
    loader = sf.Loader(
        numbered(9).map(lambda s, _: Flawed(9, {4}, error)[s["n"]]), 1, skip_bad=True
    )
    with pytest.raises(error) as caught:
        list(loader)
    assert "sample 4 " in caught.value.__notes__[0]


def test_a_failure_of_our_own_storage_under_a_wrapper_is_never_skipped(tmp_path):
    loader = sf.Loader(sf.dataset(counting(tmp_path, 9)), 1, skip_bad=True)
    (tmp_path / "shard_0.npy").unlink()
    with pytest.raises(sf.DataError, match="shard_0"):
        list(islice(loader, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sf.dataset("data/"), "sf.tokens"),
        (lambda: sf.dataset(iter([1])), "__len__"),
        (lambda: sf.dataset({"train": [1], "test": [2]}), r"items\['train'\]"),
        (lambda: numbered(2, lengths=[1]), "each of the 2"),
        (lambda: numbered(2, lengths=[1, 2.5]), r"lengths\[1\] is 2.5"),
        (lambda: numbered(2, pad_id=1, collate=list), "pad_id"),
        (lambda: sf.Loader(sf.mix([numbered(2), numbered(2, pad_id=1)]), 1), "pad_id"),
        (lambda: numbered(2, version=2), "text"),
        (lambda: numbered(2).map(lambda sample: sample), r"\(sample, rng\)"),
        (lambda: numbered(2).map(lambda sample, rng: None)[0], "must return the sample"),
        (lambda: sf.Loader(numbered(2), frame_budget=9), "frame_budget"),
        (lambda: sf.Loader(numbered(2), 1, pad_to=9), "collate="),
        (lambda: sf.Loader(numbered(2), 1, fields="m").batch(0), "Unknown field 'm'"),
        (lambda: sf.Loader(sf.dataset([1]), 1, fields="seeds").batch(0), "dicts"),
        (lambda: sf.Loader(sf.mix([numbered(2), numbered(2, collate=list)]), 1), "collate="),
        (lambda: sf.Loader(sf.mix([numbered(2), numbered(1, lengths=[1])]), 1), "lengths="),
        (lambda: sf.Loader(numbered(2), 1, skip_bad="no"), "True or False"),
    ],
)
def test_a_wrong_argument_is_refused(make, message):
    with pytest.raises(sf.ConfigError, match=message):
        make()
