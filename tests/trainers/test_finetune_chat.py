"""examples/finetune_chat.py, with SmolLM2's tokenizer and template and a small model like it."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardfeed as sf

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_chat.py"


@pytest.mark.filterwarnings("ignore:pack")
@pytest.mark.parametrize("lora", [[], ["--lora", "2"]], ids=["full", "lora"])
def test_the_loss_falls_and_a_second_call_resumes(real_data, tmp_path, monkeypatch, capsys, lora):
    monkeypatch.chdir(tmp_path)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sf.prepare.chat(real_data / "chat/alpaca.json", tokenizer=name, out="sft", workers=1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=49152, num_hidden_layers=1, **sizes)).save_pretrained(
        "model"
    )

    def losses(steps):
        options = f"--model model --seq-len 128 --batch-size 1 --accumulate 1 --steps {steps}"
        options += " --too-long skip"
        arguments = ["sft", *options.split(), "--learning-rate", "0.1", "--validation", "20", *lora]
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return [*map(float, re.findall(r"([\d.]+) (?:before|after)", capsys.readouterr().out))]

    before, after = losses(8)
    assert after < before
    losses(9)
    assert sorted(path.name for path in Path("chat-run").glob("checkpoint-*")) == [
        "checkpoint-8",
        "checkpoint-9",
    ]
