import pytest
import torch

from shardfeed.loader import devices
from support.commands import error_of, run, run_json
from support.speech import clips, write_corpus

QUICK = ("--steps", 20, "--step-seconds", 0.001)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_made_up_tokens_and_real_files_arrive_intact(device, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        assert "finds 0 GPUs" in error_of("check-gpu")
        return
    assert "20, of which 0 differ" in run("check-gpu", "--device", device, *QUICK).out
    mels = write_corpus(tmp_path, clips([5, 9, 30]))
    result = run_json("check-gpu", mels, "--batch-size", 2, "--device", device, *QUICK)
    assert result["wrong"] == []
    assert 0 < result["wait_seconds"] < result["step_seconds"]


def test_a_batch_that_arrives_damaged_is_named(monkeypatch):
    received = []

    def receive(self, batch):
        received.append(None)
        return batch | {"targets": batch["targets"] + (len(received) == 19)}

    monkeypatch.setattr(devices._Tensors, "receive", receive)
    result = run_json("check-gpu", "--device", "cpu", *QUICK, code=1)
    assert result["wrong"] == [{"step": 18, "field": "targets"}]
