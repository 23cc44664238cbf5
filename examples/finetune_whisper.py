"""Fine-tune Whisper on several languages, giving the small ones more than their share.

    shardfeed prepare speech fleurs/ --features whisper --language-pattern 'fleurs-(..)-' --out mel/
    python examples/finetune_whisper.py mel/manifest.parquet

It needs transformers, and languages named by Whisper's codes. For whisper-large-v3, prepare with
--bands 128.
"""

import argparse
import itertools

import torch
from transformers import WhisperForConditionalGeneration, WhisperTokenizer

import shardfeed as sf

FRAMES = 3000  # Whisper hears exactly 30 s


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--temperature", type=float, default=5.0)
    parser.add_argument("--validation", type=float, default=10, help="percent to hold out")
    parser.add_argument("--save", metavar="DIR", help="where to put the tuned model")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = WhisperForConditionalGeneration.from_pretrained(args.model).to(device)
    tokenizer = WhisperTokenizer.from_pretrained(args.model)

    def labels(text, language):
        # The model puts <|startoftranscript|> in front when it shifts the labels.
        prompt = f"<|{language}|><|transcribe|><|notimestamps|>"
        if f"<|{language}|>" not in tokenizer.get_added_vocab():
            raise ValueError(f"Whisper has no language {language!r}. Prepare with --language.")
        return tokenizer.encode(f"{prompt} {text}<|endoftext|>", add_special_tokens=False)

    speech = sf.utterances(args.manifest, tokenizer=labels, max_frames=FRAMES, mel_dtype="float32")
    parts = speech.split(train=100 - args.validation, val=args.validation)
    languages = sf.mix(parts["train"].by("language"), temperature=args.temperature)
    print(languages.describe())
    train = sf.Loader(languages, args.batch_size, pad_to=FRAMES, device=device)
    val = sf.Loader(parts["val"], args.batch_size, pad_to=FRAMES, shuffle=False, device=device)

    def loss_of(batch):
        return model(input_features=batch["mel"], labels=batch["labels"]).loss

    @torch.no_grad()
    def validate():
        model.eval()
        total = count = 0
        for batch in val:
            if scored := (batch["labels"] != -100).sum().item():
                total, count = total + loss_of(batch).item() * scored, count + scored
        model.train()
        print(f"validation loss {total / count:.3f}")

    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    validate()
    for step, batch in enumerate(itertools.islice(train.stream(), args.steps), 1):
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:>4}  loss {loss.item():.3f}  {' '.join(batch['languages'])}", flush=True)
    validate()
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
