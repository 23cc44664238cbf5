"""examples/dpo.py and examples/distill.py, with tiny models and a tokenizer of numbers."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from support.fine_tuning import tokenizer
from support.trainers import llama

EXAMPLES = Path(__file__).parents[2] / "examples"
TEMPLATE = (
    "{% for turn in messages %}{{ '<2> ' if turn.role == 'user' else '<3> ' }}{{ turn.content }}"
    " {{ eos_token }} {% endfor %}{{ '<3> ' if add_generation_prompt }}"
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line beside the model `model`, and gives the decimals that it prints last."""
    monkeypatch.chdir(tmp_path)
    words = tokenizer()
    words.chat_template = TEMPLATE
    for part in words, llama():
        part.save_pretrained("model")

    def run(line):
        script, *arguments = line.split()
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        last = capsys.readouterr().out.strip().rpartition("\n")[2]
        return [*map(float, re.findall(r"\d+\.\d+", last))]

    return run


def turn(role, *numbers):
    return [{"role": role, "content": " ".join(f"<{number}>" for number in numbers)}]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("lora", ["", "--lora 2"], ids=["full", "lora"])
def test_dpo_learns_the_preference_and_resumes(run, lora):
    answers = {"chosen": turn("assistant", 5, 6), "rejected": turn("assistant", 7, 8, 9)}
    write("pairs.jsonl", ({"prompt": turn("user", n, n + 1), **answers} for n in range(10, 50)))
    options = f"--model model --seq-len 48 --rows 2 --learning-rate 0.02 --validation 20 {lora}"
    [loss] = run(f"dpo.py pairs.jsonl {options} --steps 4")
    assert loss < 0.9 * math.log(2)  # which it is while the model equals its reference
    run(f"dpo.py pairs.jsonl {options} --steps 5")
    state = json.loads(Path("dpo-run/checkpoint-5/loader_state.json").read_text())
    assert state["position"] >= 10


def test_the_student_comes_closer_to_the_stored_teacher(run):
    chats = (
        turn("user", *range(n, n + n % 4 + 1)) + turn("assistant", 5, 6) for n in range(10, 50)
    )
    write("chats.jsonl", ({"messages": chat} for chat in chats))
    run("distill.py store chats.jsonl --teacher model --seq-len 32 --top-k 64")
    rows = pq.read_table("teacher.parquet").to_pylist()
    assert len(rows) == 40
    for row in rows[::13]:
        top = llama()(torch.tensor([row["input_ids"]])).logits[0].topk(64)
        torch.testing.assert_close(
            torch.tensor(row["teacher_logits"]), top.values, atol=1e-4, rtol=0
        )

    options = "--seq-len 32 --rows 2 --validation 20 --learning-rate 0.02"
    assert run(f"distill.py train --student model {options} --out same")[0] == 0
    teacher = llama()
    type(teacher)(teacher.config).save_pretrained("student")
    before, after = run(f"distill.py train --student student {options} --epochs 2")
    assert after < 0.9 * before
