"""Which utterances share a batch, and in which order batches come."""

import collections
import csv
import json

import numpy as np
import pytest

import shardfeed as sf
from support.launch import torchrun
from support.speech import clips, log_normal_lengths, with_lengths, write_corpus

LIGHT = ("mel_lengths", "source_ids", "sample_ids")


def epoch(data, **options):
    with sf.Loader(data, fields=LIGHT, **options) as loader:
        return [{name: values.copy() for name, values in batch.items()} for batch in loader]


def padding(batches):
    lengths = [batch["mel_lengths"] for batch in batches]
    return 1 - sum(map(np.sum, lengths)) / sum(len(own) * own.max() for own in lengths)


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    """20,000 utterances in three languages, which the shards mix."""
    languages = ["en"] * 17 + ["de"] * 2 + ["tw"]
    folder = tmp_path_factory.mktemp("unequal")
    return sf.utterances(with_lengths(folder, log_normal_lengths(20_000), languages))


def test_temperature_gives_its_shares_throughout(unequal):
    mix = sf.mix(unequal.by("language"), temperature=5)
    sources = np.concatenate([b["source_ids"] for b in epoch(mix, frame_budget=20_000)])
    expected = [0.294, 0.451, 0.256]  # de, en, tw
    assert np.bincount(sources) / 20_000 == pytest.approx(expected, abs=0.001)
    for quarter in np.array_split(sources, 4):
        assert np.bincount(quarter) / len(quarter) == pytest.approx(expected, abs=0.02)


def test_long_utterances_are_not_left_to_an_epochs_end(tmp_path):
    speech = sf.utterances(with_lengths(tmp_path, np.sort(log_normal_lengths(50_000))))
    batches = epoch(speech, frame_budget=10_000)
    quarters = np.array_split(np.concatenate([b["mel_lengths"] for b in batches]), 4)
    assert quarters[0].mean() == pytest.approx(quarters[-1].mean(), rel=0.06)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"pad_multiple": 128}])
def test_rows_times_the_longest_stays_in_the_budget(tmp_path, options):
    speech = sf.utterances(write_corpus(tmp_path, clips([100] * 9 + [800])))
    shapes = [batch["mel"].shape for batch in sf.Loader(speech, frame_budget=2000, **options)]
    assert sum(rows for rows, _, _ in shapes) == 10
    assert max(rows * width for rows, _, width in shapes) <= 2000
    assert max(len(b["mel"]) for b in sf.Loader(speech, 3, frame_budget=2000, **options)) == 3


def test_an_utterance_longer_than_the_budget_is_refused_at_once(tmp_path):
    speech = sf.utterances(write_corpus(tmp_path, clips([100, 800])))
    with pytest.raises(sf.ConfigError, match=r"800 frames.*frame_budget=799.*max_frames"):
        sf.Loader(speech, frame_budget=799)


def test_log_normal_lengths_pad_little(tmp_path):
    speech = sf.utterances(with_lengths(tmp_path, log_normal_lengths(200_000)))
    assert padding(epoch(speech, frame_budget=120_000)) < 0.015


def test_librispeechs_lengths_pad_little(tmp_path, real_data):
    with open(real_data / "durations" / "train-clean-100.csv") as file:
        lengths = [int(row["length"]) // 160 for row in csv.DictReader(file)]
    speech = sf.utterances(with_lengths(tmp_path, np.random.default_rng(0).permutation(lengths)))
    assert len(speech) == 28_539
    assert padding(epoch(speech, frame_budget=120_000)) < 0.015


def test_copies_of_an_oversampled_utterance_go_to_different_batches(unequal):
    mix = sf.mix(unequal.by("language"), {"en": 0.65, "de": 0.1, "tw": 0.25})
    batches = epoch(mix, frame_budget=120_000)
    rows = [[*zip(b["source_ids"], b["sample_ids"], strict=True)] for b in batches]
    assert max(collections.Counter(row for own in rows for row in own).values()) == 5
    assert sum(len(own) - len(set(own)) for own in rows) < 0.01 * 20_000


@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_evaluation_scores_each_utterance_once_in_equally_many_steps(unequal, world_size):
    val = unequal.by("language")["tw"]
    options = {"frame_budget": 20_000, "shuffle": False, "world_size": world_size}
    ranks = [epoch(val, rank=rank, **options) for rank in range(world_size)]
    assert len({len(batches) for batches in ranks}) == 1
    samples = np.concatenate([batch["sample_ids"] for batches in ranks for batch in batches])
    assert sorted(samples[samples >= 0]) == list(range(len(val)))


JOB = """
import itertools, json, pathlib, sys
import torch, torch.distributed as dist
import shardfeed as sf
from support.speech import byte_tokenizer

folder, run = pathlib.Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
speech = sf.utterances(folder / "manifest.parquet", tokenizer=byte_tokenizer)
fields = ("speech", "utterance_ids", "sample_ids")
loader = sf.Loader(speech, frame_budget=600, fields=fields, drop_last=False, device="cpu")

def train(batches):
    seen = []
    for batch in batches:
        dist.all_reduce(batch["token_lengths"].sum())  # hangs if a rank has more steps
        seen.append([i for i, n in zip(batch["utterance_ids"], batch["sample_ids"]) if n >= 0])
    return seen

if run == "first":
    log = [train(loader), train(itertools.islice(loader, 7))]
    (folder / f"state-{dist.get_rank()}.json").write_text(json.dumps(loader.state_dict()))
else:
    loader.load_state_dict(json.loads((folder / "state-0.json").read_text()))
    log = [train(loader), train(loader)]
(folder / f"{run}-{dist.get_rank()}.json").write_text(json.dumps(log))
dist.destroy_process_group()
"""


def test_a_two_process_job_ends_epochs_together_and_resumes_on_three(tmp_path):
    pytest.importorskip("torch")
    some = clips(log_normal_lengths(400) // 12, languages=("en", "de"))
    manifest = write_corpus(tmp_path, some, [1, 390, 2, 7])
    (tmp_path / "job.py").write_text(JOB)

    def run(name, processes):
        """Two loops, each as the job's batches in order."""
        torchrun(tmp_path / "job.py", tmp_path, name, processes=processes)
        logs = [json.loads((tmp_path / f"{name}-{r}.json").read_text()) for r in range(processes)]
        return [
            [batch for step in zip(*ranks, strict=True) for batch in step if batch]
            for ranks in zip(*logs, strict=True)
        ]

    (first, begun), (rest, third) = run("first", 2), run("second", 3)
    assert (tmp_path / "state-0.json").read_text() == (tmp_path / "state-1.json").read_text()
    assert len(begun) == 14
    unbroken = sf.Loader(sf.utterances(manifest), frame_budget=600, fields="utterance_ids")
    for batches in (first, begun + rest, third):
        assert sorted(name for batch in batches for name in batch) == [clip.id for clip in some]
        assert batches == [batch["utterance_ids"] for batch in unbroken]
