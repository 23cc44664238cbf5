"""A few preference pairs and chats, and TRL's trainers on them: TRL's own, and ours."""

from pathlib import Path

import datasets
import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch
import transformers
import trl

import shardfeed as sf
from shardfeed.integrations import trl as ours
from support.trainers import EOS, VOCAB, llama

PAD = 1  # not what the views pad with
_rng = np.random.default_rng(0)


def _ids(most):
    return _rng.integers(2, EOS, _rng.integers(1, most)).tolist()


PAIRS = [
    {
        "prompt_ids": _ids(10),
        "chosen_ids": [*_ids(8), EOS],
        "rejected_ids": [*_ids(8), EOS],
        "margin": n / 4,
    }
    for n in range(11)
]
# The view's method and options, and the loader's. Batches differ in their tokens and pairs.
LAYOUTS = {
    "rows": ("rows", {}, {"batch_size": 4}),
    "budget": ("rows", {}, {"token_budget": 100}),
    "left": ("rows", {}, {"token_budget": 100, "pad_side": "left", "pad_multiple": 4}),
    "packed": ("pack", {}, {"batch_size": 2}),
    "shared": ("pack", {"share_prompt": True}, {"batch_size": 2}),
}
ON_TWO_RANKS = [  # the trainer, the layout, and whether with LoRA
    ("SFT", "budget", False),
    ("SFT", "packed", True),
    ("DPO", "rows", False),
    ("DPO", "budget", True),
    ("DPO", "shared", False),
    ("Reward", "budget", False),
    ("Reward", "shared", True),
]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{n}>": n for n in range(VOCAB)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": f"<{EOS}>", "pad_token": f"<{PAD}>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def rows_for_trl(kind, pairs=PAIRS):
    rows = []
    for pair in pairs:
        prompt, chosen, rejected, margin = pair.values()
        if kind == "SFT":
            row = {"input_ids": prompt + chosen, "labels": [-100] * len(prompt) + chosen}
        elif kind == "Reward":
            row = {"chosen_ids": prompt + chosen, "rejected_ids": prompt + rejected}
            row["margin"] = margin
        else:
            texts = ("".join(f" <{n}>" for n in ids) for ids in (prompt, chosen, rejected))
            row = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
        rows.append(row)
    return datasets.Dataset.from_list(rows)


def write_data(folder):
    pq.write_table(pa.Table.from_pylist(PAIRS), folder / "pairs.parquet")
    pq.write_table(pa.Table.from_pylist(list(rows_for_trl("SFT"))), folder / "chats.parquet")


def corpus(folder, kind):
    return sf.tokens(Path(folder, "chats.parquet" if kind == "SFT" else "pairs.parquet"))


def loader(data, kind, layout, **options):
    """`data` is a corpus, or the folder that `write_data` was given."""
    data = corpus(data, kind) if isinstance(data, Path) else data
    method, view_options, sizes = LAYOUTS[layout]
    view = getattr(data, method)(24 if kind == "SFT" else 48, **view_options)
    fields = {"SFT": "hf", "DPO": "dpo", "Reward": ("dpo", "margin")}[kind]
    return sf.Loader(view, **{"fields": fields, "drop_last": False, **sizes, **options})


def model_for(kind, attention="sdpa"):
    model = llama(attention)
    if kind == "Reward":
        model.config.num_labels = 1
        return transformers.LlamaForSequenceClassification(model.config)
    return model


def trainer(kind, folder, data, *, lora=False, model=None, **arguments):
    """Ours for a loader, else TRL's. By default it takes one step of descent on all the data."""
    defaults = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "max_steps": 1,
        "gradient_accumulation_steps": 99,
        "per_device_train_batch_size": 99,
        "per_device_eval_batch_size": 99,
        "pad_to_multiple_of": None,
    }
    options = {"processing_class": tokenizer(), "train_dataset": data, "eval_dataset": data}
    model = model or model_for(kind)
    if lora:
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        options["peft_config"] = peft.LoraConfig(task_type=task, r=2, init_lora_weights=False)
    elif kind == "DPO" and not arguments.get("precompute_ref_log_probs"):
        torch.manual_seed(1)
        options["ref_model"] = type(model)(model.config)
    config = getattr(trl, f"{kind}Config")(str(folder), **defaults | arguments)
    library = ours if isinstance(data, sf.Loader) else trl
    return getattr(library, f"{kind}Trainer")(model, args=config, **options)


def outcome(trainer):
    """An evaluation's figures, and then those of one update and its change to the weights."""

    def weights():
        return torch.cat([p.detach().flatten() for p in trainer.model.parameters()])

    names = ["loss", "rewards/margins", "rewards/accuracies", "logps/chosen", "accuracy", "margin"]
    before, evaluated = weights(), trainer.evaluate()
    trainer.train()
    logged = trainer.state.log_history[0]
    figures = {name: logged[name] for name in names if name in logged}
    figures |= {f"eval_{name}": evaluated[f"eval_{name}"] for name in figures}
    return {"figures": figures, "gradient": (before - weights()).tolist()}


def assert_same_outcome(got, expected):
    torch.testing.assert_close(got["figures"], expected["figures"], rtol=1e-4, atol=1e-5)
    gradients = torch.tensor(got["gradient"]), torch.tensor(expected["gradient"])
    assert gradients[1].abs().max() > 0.01
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
