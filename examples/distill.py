"""Distil a chat model from a teacher's top-k predictions, which are computed once and stored.

    python examples/distill.py store chats.jsonl --teacher HuggingFaceTB/SmolLM2-1.7B-Instruct
    python examples/distill.py train --student HuggingFaceTB/SmolLM2-135M-Instruct

The two models must share a tokenizer. `store` writes the predictions as columns beside the ids, and
`train` reads them in packed rows. It needs transformers and accelerate. On several GPUs, start
`train` with torchrun. Run it again with the same --out to resume, on any number of them.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import shardfeed as sf
from shardfeed.integrations.transformers import LoaderTrainer

GPU = torch.cuda.is_available()


@torch.no_grad()
def store(args: argparse.Namespace) -> None:
    """Write a row for each chat. Entry i of a teacher's column predicts token i + 1."""
    device = "cuda" if GPU else "cpu"
    teacher = AutoModelForCausalLM.from_pretrained(args.teacher).to(device)
    chats = sf.chats(args.data, tokenizer=AutoTokenizer.from_pretrained(args.teacher))
    rows = chats.rows(args.seq_len, too_long=args.too_long)
    loader = sf.Loader(rows, token_budget=args.seq_len, fields="hf", shuffle=False, device=device)
    types = {
        "input_ids": pa.int32(),
        "labels": pa.int32(),
        "teacher_ids": pa.list_(pa.int32(), args.top_k),
        "teacher_logits": pa.list_(pa.float32(), args.top_k),
    }
    schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})
    with pq.ParquetWriter(args.file, schema) as writer:
        for batch in loader:
            real = batch["attention_mask"].bool()
            top = teacher(batch["input_ids"], batch["attention_mask"]).logits.topk(args.top_k)
            ends = np.append(0, real.sum(1).cumsum(0).cpu())
            columns = []
            for values in batch["input_ids"], batch["labels"], top.indices, top.values.float():
                flat = pa.array(values[real].flatten().cpu().numpy())
                if values.ndim == 3:
                    flat = pa.FixedSizeListArray.from_arrays(flat, args.top_k)
                columns.append(pa.ListArray.from_arrays(ends, flat))
            writer.write_table(pa.table(columns, names=list(types)).cast(schema))


class Distiller(LoaderTrainer):
    """Its loss is the KL divergence from the teacher's top k, at each token of the answers."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        inputs = dict(inputs)
        scored = inputs.pop("labels")[:, 1:] != -100
        ids, logits = (inputs.pop(key)[:, :-1][scored] for key in ("teacher_ids", "teacher_logits"))
        outputs = model(**inputs)
        student = outputs.logits[:, :-1][scored].float().log_softmax(1).gather(1, ids.long())
        total = torch.nn.functional.kl_div(student, logits.softmax(1), reduction="sum")
        # In training, the count is of an update's tokens on all ranks, and gradients are averaged.
        ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        loss = total * ranks / num_items_in_batch.clamp(min=1)
        return (loss, outputs) if return_outputs else loss


def train(args: argparse.Namespace) -> None:
    parts = sf.tokens(args.file).split(train=100 - args.validation, val=args.validation)
    fields = "hf", "teacher_ids", "teacher_logits"
    trainer = Distiller(
        AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32),
        TrainingArguments(
            args.out,
            num_train_epochs=args.epochs,
            learning_rate=args.learning_rate,
            bf16=GPU and torch.cuda.is_bf16_supported(),
            use_cpu=not GPU,
            logging_steps=10,
            save_steps=200,
            save_total_limit=2,
        ),
        train_dataset=sf.Loader(
            parts["train"].pack(args.seq_len), 1, global_batch_size=args.rows, fields=fields
        ),
        eval_dataset=sf.Loader(parts["val"].pack(args.seq_len), 1, fields=fields, shuffle=False),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=any(Path(args.out).glob("checkpoint-*")))
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"divergence from the teacher: {before:.4f} before, {after:.4f} after")


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--file", default="teacher.parquet", help="the stored predictions")
    shared.add_argument("--seq-len", type=int, default=2048, help="the length of a row")
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("store", parents=[shared], help="run the teacher")
    command.set_defaults(run=store)
    command.add_argument("data", help="files or a URL, with conversations")
    command.add_argument("--teacher", required=True)
    command.add_argument("--top-k", type=int, default=16)
    command.add_argument(
        "--too-long", choices=["skip"], help="leave out longer chats, however many"
    )

    command = commands.add_parser("train", parents=[shared], help="train the student")
    command.set_defaults(run=train)
    command.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    command.add_argument("--out", default="distill-run", help="where checkpoints and the model go")
    command.add_argument("--rows", type=int, default=8, help="packed rows in an optimizer step")
    command.add_argument("--epochs", type=float, default=1)
    command.add_argument("--learning-rate", type=float, default=2e-5)
    command.add_argument("--validation", type=float, default=5, help="percent to hold out")

    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
