"""From raw chats to the first batch beside TRL, and the cost of a turn in long conversations.

    python benchmarks/chats.py start MESSAGES.json [--chats N] [--quick]   (TRL takes minutes)
    python benchmarks/chats.py turns [--quick]

MESSAGES.json lists rows with `messages`, such as LLaMA-Factory's kto_en_demo.json.
"""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import figure, rates

import shardfeed as sf

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def varied_chats(path, count):
    """Copies of the chats. Typos give each copy new words, as a word cache would meet them."""
    chats, draw = [row["messages"] for row in json.loads(path.read_bytes())], random.Random(0)

    def mistyped(text):
        for at in range(draw.randrange(400), len(text), 400):
            if text[at].islower():
                text = text[:at] + chr(draw.randrange(97, 123)) + text[at + 1 :]
        return text

    for number in range(count):
        chat = chats[number % len(chats)]
        yield [{"role": turn["role"], "content": mistyped(turn["content"])} for turn in chat]


def first_batch(who, folder):
    """In a process of its own. The clock starts with the dataset and the tokenizer in memory."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    dataset = datasets.load_from_disk(folder / "dataset", keep_in_memory=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    if who == "trl":
        from trl import SFTConfig, SFTTrainer

        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=1, **sizes)
        model = transformers.LlamaForCausalLM(config)
        settings = SFTConfig(folder / "run", use_cpu=True, bf16=False, report_to="none")

    start, before = time.perf_counter(), sum(os.times()[:4])
    if who == "trl":
        trainer = SFTTrainer(model, settings, train_dataset=dataset, processing_class=tokenizer)
        next(iter(trainer.get_train_dataloader()))
    else:
        chats = sf.chats(dataset, tokenizer=tokenizer)
        next(iter(sf.Loader(chats.pack(8192), batch_size=1, fields="packed")))
    print(time.perf_counter() - start, sum(os.times()[:4]) - before)


def start(args):
    import datasets

    count = 2000 if args.quick else args.chats
    with tempfile.TemporaryDirectory() as folder:
        chats = list(varied_chats(args.input, count))
        datasets.Dataset.from_dict({"messages": chats}).save_to_disk(f"{folder}/dataset")
        size = sum(len(turn["content"]) for chat in chats for turn in chat)
        figure(f"{count:,} chats", size / 1e6, "M characters")
        del chats
        environment = os.environ | {"SHARDFEED_CACHE": f"{folder}/cache"}

        def seconds(who, name):
            command = [sys.executable, __file__, who, folder]
            printed = subprocess.check_output(command, env=environment, text=True)
            wall, cpu = map(float, printed.split()[-2:])
            figure(name, wall, "s", at_most=1 if "again" in name else None)
            figure("  on all cores", cpu, "CPU s")
            return wall

        ours = seconds("shardfeed", "shardfeed")
        seconds("shardfeed", "shardfeed, started again")
        figure("beside TRL", seconds("trl", "TRL") / ours, "times", at_least=10)


def conversation(turns, tools):
    """A question, and then either rounds of calls and their results, or answers and questions."""
    text = "The river rises in the hills, and reaches the sea after 340 kilometres. " * 2
    call = {"type": "function", "function": {"name": "search", "arguments": {"query": text[:30]}}}
    caller = {"role": "assistant", "content": "", "tool_calls": [call]}
    question, answer, result = ({"role": r, "content": text} for r in ("user", "assistant", "tool"))
    middle = [caller, result] if tools else [answer, question]
    return {"messages": [question, *middle * (turns // 2 - 1), answer]}


def rendered(template, messages):
    template.render(messages, {"tools": None})
    return len(messages)


def turns(args):
    """In this process, without reading and writing, whose cost would hide that of a turn."""
    from shardfeed.formats.tokenizers import open_tokenizer
    from shardfeed.prepare._chat_styles import TemplateStyle
    from shardfeed.prepare._conversations import conversation_of
    from shardfeed.prepare._templates import ChatTemplate
    from shardfeed.prepare._worker_tokenizer import WorkerTokenizer

    loaded = open_tokenizer(TOKENIZER)
    tokenizer = WorkerTokenizer.of(loaded, fast=True, offsets=True)
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    cases = [("smollm2", False), ("qwen3", False), ("qwen2_5", True), ("qwen3", True)]
    for name, tools in [*cases, ("llama3_1", True), ("gptoss", True)]:
        style = TemplateStyle.of(loaded, folder / f"{name}.jinja")
        style = style._replace(special_tokens=style.special_tokens | {"bos_token": "<s>"})

        def work(count, row, style=style):
            style.encode(conversation_of(row, None), "assistant", tokenizer)
            return count

        rows = {count: conversation(count, tools) for count in (10, 500)}
        contenders = {count: lambda one=(count, row): work(*one) for count, row in rows.items()}
        if name == "gptoss":  # whose template scans all later turns for each call
            template = ChatTemplate(style.templates["default"], style.special_tokens)
            for count, row in rows.items():
                contenders["render", count] = partial(rendered, template, row["messages"])
        found = rates(contenders, seconds=0.1 if args.quick else 0.4)
        what = f"{name}{' with calls' * tools}"
        figure(f"{what}: a turn of 10", 1e6 / found[10], "µs")
        figure(f"{what}: a turn of 500, beside that", found[10] / found[500], "times", at_most=1.3)
        for count in rows if name == "gptoss" else ():
            figure(f"  one rendering, a turn of {count}", 1e6 / found["render", count], "µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "part", choices=["start", "turns", "shardfeed", "trl"], metavar="start|turns"
    )
    parser.add_argument("input", nargs="?", type=Path)
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    if args.part in ("shardfeed", "trl"):
        first_batch(args.part, args.input)
    else:
        {"start": start, "turns": turns}[args.part](args)
