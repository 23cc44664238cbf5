"""Tune a chat model on preference pairs with DPO, computing each prompt once for both answers.

    python examples/dpo.py preferences.jsonl --lora 16

It needs TRL, and peft for --lora. On several GPUs, start it with torchrun. Run it again with the
same --out to resume, on any number of them: an update holds the same pairs.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer
from trl import DPOConfig

import shardfeed as sf
from shardfeed.integrations.trl import DPOTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", help="files or a URL, with the columns chosen and rejected")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="dpo-run", help="where checkpoints and the model go")
    parser.add_argument("--seq-len", type=int, default=4096, help="the length of a row")
    parser.add_argument("--too-long", choices=["skip"], help="leave out longer pairs, however many")
    parser.add_argument("--rows", type=int, default=8, help="packed rows in an optimizer step")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--steps", type=int, default=-1, help="optimizer steps, in place of epochs")
    parser.add_argument("--learning-rate", type=float, help="by default 1e-6, or 1e-5 with LoRA")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters")
    parser.add_argument("--validation", type=float, default=5, help="percent to hold out")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    pairs = sf.pairs(args.data, tokenizer=tokenizer)
    parts = pairs.split(train=100 - args.validation, val=args.validation)
    train, val = (
        parts[name].pack(args.seq_len, share_prompt=True, too_long=args.too_long)
        for name in ("train", "val")
    )

    adapters = None
    if args.lora:
        from peft import LoraConfig

        adapters = LoraConfig(task_type="CAUSAL_LM", r=args.lora, target_modules="all-linear")
    gpu = torch.cuda.is_available()
    trainer = DPOTrainer(
        args.model,
        args=DPOConfig(
            args.out,
            num_train_epochs=args.epochs,
            max_steps=args.steps,
            learning_rate=args.learning_rate or (1e-5 if args.lora else 1e-6),
            bf16=gpu and torch.cuda.is_bf16_supported(),
            use_cpu=not gpu,
            save_steps=200,
            save_total_limit=2,
        ),
        train_dataset=sf.Loader(train, 1, global_batch_size=args.rows, fields="dpo"),
        eval_dataset=sf.Loader(val, 1, fields="dpo", shuffle=False),
        processing_class=tokenizer,
        peft_config=adapters,
    )

    trainer.train(resume_from_checkpoint=any(Path(args.out).glob("checkpoint-*")))
    metrics = trainer.evaluate()
    trainer.save_model()
    if trainer.is_world_process_zero():
        loss, accuracy = metrics["eval_loss"], metrics["eval_rewards/accuracies"]
        print(f"validation loss {loss:.4f}; the chosen answer wins in {accuracy:.0%} of the pairs")


if __name__ == "__main__":
    main()
