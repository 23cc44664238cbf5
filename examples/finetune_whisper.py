"""Fine-tune Whisper on clips packed into its 30 s, giving small languages more than their share.

    python examples/finetune_whisper.py commonvoice/de/train.tsv commonvoice/sw/train.tsv
    python examples/finetune_whisper.py ljspeech/ --language en

It needs transformers, and languages named by Whisper's codes. Mels that
`shardfeed prepare speech --features whisper` made work too.
"""

import argparse
import itertools

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import shardfeed as sf


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", nargs="+", help="manifests or folders")
    parser.add_argument("--language", help="of the utterances for which the corpus gives none")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--temperature", type=float, default=5.0)
    parser.add_argument("--timestamps", type=float, default=0.5, help="share of samples with them")
    parser.add_argument("--masks", action="store_true", help="apply SpecAugment, for long runs")
    parser.add_argument("--freeze-encoder", action="store_true", help="tune only the decoder")
    parser.add_argument("--validation", type=float, default=10, help="percent to hold out")
    parser.add_argument("--save", metavar="DIR", help="where to put the tuned model")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = WhisperForConditionalGeneration.from_pretrained(args.model).float().to(device)
    if args.freeze_encoder:
        model.freeze_encoder()
    # Whisper was trained on transcripts that start with a space.
    processor = WhisperProcessor.from_pretrained(args.model, add_prefix_space=True)

    speech = sf.utterances(
        args.corpus, processor=processor, prompt="whisper", language=args.language, too_long="skip"
    )
    parts = speech.split(train=100 - args.validation, val=args.validation)
    if args.masks:
        parts["train"] = parts["train"].augment(time_masks=2, band_masks=1, band_mask_width=10)
    packed = parts["train"].pack(30, timestamps=args.timestamps)
    languages = sf.mix(packed.by("language"), temperature=args.temperature)
    print(languages.describe())
    options = {"fields": ("hf", "num_targets", "utterance_ids", "languages"), "device": device}
    train = sf.Loader(languages, args.batch_size, **options)
    val = sf.Loader(parts["val"], args.batch_size, shuffle=False, **options)

    def loss_of(batch):
        return model(batch["input_features"], labels=batch["labels"]).loss

    @torch.no_grad()
    def validate():
        model.eval()
        total = count = 0
        for batch in val:
            if targets := batch["num_targets"]:
                total, count = total + loss_of(batch).item() * targets, count + targets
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
        heard = f"{sum(map(len, batch['utterance_ids']))} clips  {' '.join(batch['languages'])}"
        print(f"step {step:>4}  loss {loss.item():.3f}  {heard}", flush=True)
    validate()
    if args.save:
        model.save_pretrained(args.save)
        processor.save_pretrained(args.save)


if __name__ == "__main__":
    main()
