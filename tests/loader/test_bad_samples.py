"""What `skip_bad` does for every kind of source alike."""

import numpy as np
import pytest

import shardfeed as sf
from support.loader import assert_same_batch, counting
from support.speech import clips, write_corpus

pytestmark = pytest.mark.filterwarnings("ignore:Skipping")


@pytest.fixture(params=["tokens", "speech"])
def flawed(request, tmp_path):
    """Five samples, of which the first and the last make the map raise."""
    if request.param == "tokens":
        data, key = counting(tmp_path, 5), "input_ids"
    else:
        data, key = sf.utterances(write_corpus(tmp_path, clips([7] * 5))), "transcript"
    bad = [data[0][key], data[4][key]]

    def tag(sample, rng):
        if any(np.array_equal(sample[key], one) for one in bad):
            raise ValueError("no tag")
        return sample | {"tag": [1, 2], "note": "a"}

    return data.map(tag)


def test_a_batch_of_only_bad_rows_has_the_keys_that_maps_add(flawed):
    loader = sf.Loader(flawed, 1, shuffle=False, skip_bad=True, fields="scored")
    batches = list(loader)
    assert [batch["tag"].tolist() for batch in batches] == [[[0, 0]], *[[[1, 2]]] * 3, [[0, 0]]]
    assert [batch["note"] for batch in batches] == [[None], *[["a"]] * 3, [None]]
    assert_same_batch(loader.batch(4), batches[4])
    assert loader.stats()["bad_samples"] == 2


def test_a_filler_that_repeats_a_bad_sample_is_not_counted_again(flawed):
    options = {"shuffle": False, "skip_bad": True, "fields": "scored", "world_size": 2}
    loaders = [sf.Loader(flawed, 2, rank=rank, **options) for rank in range(2)]
    scored = [[batch["scored"].tolist() for batch in loader] for loader in loaders]
    assert scored == [[[False, True], [False, False]], [[True, True], [False, False]]]
    assert [loader.stats()["bad_samples"] for loader in loaders] == [2, 0]
    assert loaders[0].state_dict() == loaders[1].state_dict()
