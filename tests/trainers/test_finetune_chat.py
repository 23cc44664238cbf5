"""examples/finetune_chat.py, with SmolLM2's tokenizer and template and a small model like it."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import shardfeed as sf

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_chat.py"


@pytest.fixture(scope="module")
def inputs(real_data, tmp_path_factory):
    """The arguments that name the data and the model."""
    name, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("chat")
    sf.prepare.chat(real_data / "chat/alpaca.json", tokenizer=name, out=folder / "sft", workers=1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49152, num_hidden_layers=1, **sizes))
    for part in model, AutoTokenizer.from_pretrained(name):
        part.save_pretrained(folder / "model")
    return [str(folder / "sft"), "--model", str(folder / "model")]


@pytest.mark.filterwarnings("ignore:pack")
@pytest.mark.parametrize("lora", [[], ["--lora", "2"]], ids=["full", "lora"])
def test_the_loss_falls_and_a_second_call_resumes(inputs, tmp_path, monkeypatch, capsys, lora):
    monkeypatch.chdir(tmp_path)

    def losses(steps):
        options = f"--seq-len 128 --batch-size 1 --accumulate 1 --steps {steps} --too-long skip"
        options += " --learning-rate 0.1 --validation 20"
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *inputs, *options.split(), *lora])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return [*map(float, re.findall(r"([\d.]+) (?:before|after)", capsys.readouterr().out))]

    before, after = losses(8)
    assert after < before
    assert Path("chat-run/tokenizer.json").exists()
    losses(9)
    assert sorted(path.name for path in Path("chat-run").glob("checkpoint-*")) == [
        "checkpoint-8",
        "checkpoint-9",
    ]
