"""Fine-tune wav2vec 2.0 with a CTC loss, on waveforms that are decoded as it trains.

    python examples/finetune_ctc.py an4/train_manifest.json --noise musan/noise/

It needs transformers. The default model spells English in capitals, without punctuation.
"""

import argparse
import itertools
import re

import torch
from transformers import AutoModelForCTC, AutoProcessor

import shardfeed as sf

FIELDS = ("hf", "audio_lengths", "token_lengths", "scored")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", nargs="+", help="manifests or folders")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--noise", help="a folder or manifest of noise to add")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seconds", type=int, default=40, help="of audio in a batch")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--validation", type=float, default=10, help="percent to hold out")
    parser.add_argument("--save", metavar="DIR", help="where to put the tuned model")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoProcessor.from_pretrained(args.model)
    extractor, tokenizer = processor.feature_extractor, processor.tokenizer
    # Some checkpoints lack the vector that the model's own masking needs.
    model = AutoModelForCTC.from_pretrained(args.model, apply_spec_augment=False).float().to(device)
    model.freeze_feature_encoder()

    def labels(text, language):
        return tokenizer.encode(" ".join(re.findall(r"[\w']+", text.upper())))

    budget = 100 * args.seconds
    speech = sf.utterances(
        args.corpus,
        sample_rate=extractor.sampling_rate,
        normalize="per_bin" if extractor.do_normalize else "none",
        tokenizer=labels,
        max_frames=budget,
        too_long="skip",
        max_tokens=budget // 2,  # CTC can spell one label per 20 ms
    )
    parts = speech.split(train=100 - args.validation, val=args.validation)
    augmented = parts["train"].augment(speeds=(0.9, 1, 1.1), noise=args.noise, noise_share=0.5)
    options = {"frame_budget": budget, "fields": FIELDS, "device": device}
    train = sf.Loader(augmented, **options)
    val = sf.Loader(parts["val"], shuffle=False, **options)

    def loss_of(batch):
        """The summed loss, and how many labels it covers."""
        mask = batch["attention_mask"] if extractor.return_attention_mask else None
        logits = model(batch["input_values"], attention_mask=mask).logits
        losses = torch.nn.functional.ctc_loss(
            logits.log_softmax(-1).transpose(0, 1),
            batch["labels"].clamp(min=0),
            model._get_feat_extract_output_lengths(batch["audio_lengths"]),
            batch["token_lengths"],
            blank=tokenizer.pad_token_id,
            reduction="none",
            zero_infinity=True,
        )
        # A row that is not scored has no labels, which CTC would learn as "say nothing".
        return losses[batch["scored"]].sum(), batch["token_lengths"].sum().item()

    @torch.no_grad()
    def validate():
        model.eval()
        totals, counts = zip(*map(loss_of, val), strict=True)
        model.train()
        print(f"validation loss {sum(totals) / sum(counts):.3f}")

    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    validate()
    for step, batch in enumerate(itertools.islice(train.stream(), args.steps), 1):
        total, count = loss_of(batch)
        loss = total / max(count, 1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:>4}  loss {loss.item():.3f}  {len(batch['scored'])} rows", flush=True)
    validate()
    if args.save:
        model.save_pretrained(args.save)
        processor.save_pretrained(args.save)


if __name__ == "__main__":
    main()
