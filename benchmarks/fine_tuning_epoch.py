"""The time for an epoch of SFT and of DPO through our trainers, beside TRL's own batches.

python benchmarks/fine_tuning_epoch.py CHATS.json PAIRS.json [--quick]

Both sides train the same small Llama on every token of the same rows, on one thread and in float32.
Otherwise TRL has its defaults: shuffled batches of 8, padded to a multiple of 128.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import torch
import transformers
import trl
from harness import figure

import shardfeed as sf
from shardfeed.integrations import trl as ours

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 2048  # in proportion to the model, which would otherwise be all output layer
LONGEST = 8192


def epoch_seconds(kind: str, data, tokenizer, folder: Path) -> float:
    def model():
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 1}
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=LONGEST, **sizes
        )
        return transformers.LlamaForCausalLM(config)

    config = getattr(trl, f"{kind}Config")(
        str(folder),
        num_train_epochs=1,
        max_length=None,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = getattr(ours if isinstance(data, sf.Loader) else trl, f"{kind}Trainer")(
        model(),
        args=config,
        train_dataset=data,
        processing_class=tokenizer,
        **({"ref_model": model()} if kind == "DPO" else {}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    start = time.process_time()  # of all threads, the loader's too
    trainer.train()
    return time.process_time() - start


def from_sharegpt(row: dict) -> dict:
    """LLaMA-Factory's form of a pair, which TRL does not read, in TRL's."""
    roles = {"human": "user", "gpt": "assistant", "system": "system"}
    parts = {
        "prompt": row["conversations"],
        "chosen": [row["chosen"]],
        "rejected": [row["rejected"]],
    }
    return {
        name: [{"role": roles[turn["from"]], "content": turn["value"]} for turn in turns]
        for name, turns in parts.items()
    }


def main(folder: Path, args: argparse.Namespace) -> None:
    os.environ["SHARDFEED_CACHE"] = str(folder / "cache")
    torch.set_num_threads(1)
    datasets.disable_progress_bars()

    def read(path: str, count: int, columns: set[str]):
        rows = datasets.Dataset.from_json(path, cache_dir=str(folder)).shuffle(seed=0)
        rows = rows.select_columns([name for name in rows.column_names if name in columns])
        if args.quick:
            rows, count = rows.filter(lambda row: len(str(row)) < 1500), 8
        return rows.select(range(min(len(rows), count)))

    chats = read(args.chats, args.chat_rows, {"messages", "conversations"})
    pairs = read(args.pairs, args.pair_rows, {"prompt", "conversations", "chosen", "rejected"})
    if "conversations" in pairs.column_names:
        pairs = pairs.map(from_sharegpt, remove_columns=pairs.column_names)
    texts = [Path(path).read_text() for path in (args.chats, args.pairs)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer = tokenizer.train_new_from_iterator(texts, VOCABULARY, show_progress=False)

    chat_rows = sf.chats(chats, tokenizer=tokenizer).rows(LONGEST)
    pair_corpus = sf.pairs(pairs, tokenizer=tokenizer)
    whole = {"drop_last": False}
    contenders = {
        ("SFT", "a token budget"): sf.Loader(chat_rows, token_budget=LONGEST, fields="hf", **whole),
        ("DPO", "a token budget"): sf.Loader(
            pair_corpus.rows(LONGEST), token_budget=2 * LONGEST, fields="dpo", **whole
        ),
        ("DPO", "shared prompts"): sf.Loader(
            pair_corpus.pack(LONGEST, share_prompt=True), 1, fields="dpo", **whole
        ),
    }
    theirs = {}
    for kind, rows in ("SFT", chats), ("DPO", pairs):
        theirs[kind] = epoch_seconds(kind, rows, tokenizer, folder)
        figure(f"{kind} on {len(rows)} rows: TRL", theirs[kind], "CPU s")
    for (kind, name), loader in contenders.items():
        seconds = epoch_seconds(kind, loader, tokenizer, folder)
        figure(f"{kind} with {name}", seconds, "CPU s")
        figure("  faster than TRL", theirs[kind] / seconds, "times", at_least=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("chats")
    parser.add_argument("pairs")
    parser.add_argument("--chat-rows", type=int, default=64)
    parser.add_argument("--pair-rows", type=int, default=32)
    parser.add_argument("--quick", action="store_true", help="8 short rows of each")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args())
