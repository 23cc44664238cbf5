"""The adapters inside torchtitan's and OLMo-core's own trainers, saved and resumed otherwise."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import shardfeed as sf
from support.launch import torchrun
from support.pretraining import LENGTH, write_config

HERE = Path(__file__).parent


def seen(folder):
    """Rank 0's record of a run, with each step's rows on all ranks, sorted."""
    ranks = [json.loads(file.read_text()) for file in sorted(folder.glob("seen*.json"))]
    rows = {
        step: sorted(row for one in ranks for row in one["rows"][step]) for step in ranks[0]["rows"]
    }
    return ranks[0] | {"rows": rows}


def check_resumed(whole, resumed):
    assert list(resumed["rows"]) == ["4", "5", "6"]
    for step in resumed["rows"]:
        assert resumed["rows"][step] == whole["rows"][step]
        assert resumed["loss"][step] == pytest.approx(whole["loss"][step], abs=1e-4)
    assert resumed["val"]["4"] == pytest.approx(whole["val"]["4"], abs=1e-4)


def check_attention(run):
    loss = run["loss"]["3"]
    assert abs(loss - run["alone"]) < abs(loss - run["crossed"]) / 20


def plain_rows(config, count):
    loader = sf.load(config, seq_len=LENGTH, batch_size=count, global_batch_size=None)
    return sorted(loader.batch(0)["input_ids"].tolist())


def test_olmo_core_resumes_on_two_ranks_under_a_batch_size_schedule(tmp_path):
    config = write_config(tmp_path)
    torchrun(HERE / "olmo_job.py", config, tmp_path / "whole", 6, 4, processes=1)
    shutil.copytree(tmp_path / "whole/checkpoints/step3", tmp_path / "resumed/checkpoints/step3")
    torchrun(HERE / "olmo_job.py", config, tmp_path / "resumed", 6, 1, processes=2)

    whole = seen(tmp_path / "whole")
    assert [len(rows) for rows in whole["rows"].values()] == [4, 4, 8, 8, 8, 8]
    first_epoch = [row for step in "1234" for row in whole["rows"][step]]
    assert sorted(first_epoch) == plain_rows(config, 24)
    check_attention(whole)
    check_resumed(whole, seen(tmp_path / "resumed"))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="torchtitan needs Python 3.11")
def test_torchtitan_resumes_with_other_micro_batches(tmp_path):
    config = write_config(tmp_path, max_documents=4, global_batch_size=8)
    torchrun(HERE / "titan_job.py", config, tmp_path, processes=1, env={"TORCHDYNAMO_DISABLE": "1"})

    whole = seen(tmp_path / "whole")
    assert sorted(row for rows in whole["rows"].values() for row in rows) == plain_rows(config, 48)
    check_attention(whole)
    check_resumed(whole, seen(tmp_path / "resumed"))
    assert whole["refused"].keys() == {"max_documents", "global_batch_size", "seq_len"}
    assert all(key in message for key, message in whole["refused"].items())
