"""Fine-tune a chat model on packed conversations, scoring only the assistant's turns.

    shardfeed prepare chat chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --out sft/
    python examples/finetune_chat.py sft/ --lora 16

It needs transformers and accelerate, and peft for --lora. On several GPUs, start it with torchrun.
Run it again with the same --out to resume, on any number of them.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import shardfeed as sf
from shardfeed.integrations.transformers import LoaderTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", help="a folder that `shardfeed prepare chat` wrote")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="chat-run", help="where checkpoints and the model go")
    parser.add_argument("--seq-len", type=int, default=2048, help="the length of a row")
    parser.add_argument("--too-long", choices=["skip"], help="leave out longer chats, however many")
    parser.add_argument("--batch-size", type=int, default=2, help="packed rows for each GPU")
    parser.add_argument("--accumulate", type=int, default=4, help="batches in an optimizer step")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--steps", type=int, default=-1, help="optimizer steps, in place of epochs")
    parser.add_argument("--learning-rate", type=float, help="by default 2e-5, or 2e-4 with LoRA")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters")
    parser.add_argument("--validation", type=float, default=5, help="percent to hold out")
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.lora:
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(task_type="CAUSAL_LM", r=args.lora, target_modules="all-linear")
        model = get_peft_model(model, adapters)

    parts = sf.tokens(args.data).split(train=100 - args.validation, val=args.validation)
    train, val = (
        parts[name].pack(args.seq_len, too_long=args.too_long) for name in ("train", "val")
    )
    gpu = torch.cuda.is_available()
    trainer = LoaderTrainer(
        model,
        TrainingArguments(
            args.out,
            num_train_epochs=args.epochs,
            max_steps=args.steps,
            gradient_accumulation_steps=args.accumulate,
            learning_rate=args.learning_rate or (2e-4 if args.lora else 2e-5),
            bf16=gpu and torch.cuda.is_bf16_supported(),
            use_cpu=not gpu,
            logging_steps=10,
            save_steps=200,
            save_total_limit=2,
            prediction_loss_only=True,
        ),
        train_dataset=sf.Loader(train, args.batch_size, fields="hf"),
        eval_dataset=sf.Loader(val, args.batch_size, fields="hf", shuffle=False),
        processing_class=AutoTokenizer.from_pretrained(args.model),  # checked against the data's
    )

    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=any(Path(args.out).glob("checkpoint-*")))
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"validation loss on the answers: {before:.4f} before, {after:.4f} after")


if __name__ == "__main__":
    main()
