"""Fine-tune Cohere Transcribe from tars of mels, giving small languages more than their share.

    shardfeed prepare speech commonvoice/de/ commonvoice/el/ --features cohere --out mels/
    python examples/finetune_cohere.py mels/ --model CohereLabs/cohere-transcribe-03-2026

Without --model it trains a small model of that architecture from random weights. It needs the extra
`transformers`. Start it with torchrun for several GPUs; a second start goes on from its checkpoint.
"""

import argparse
from pathlib import Path

import tokenizers
import torch
import transformers
from transformers.models.cohere_asr.processing_cohere_asr import LANGUAGES

import shardfeed as sf
from shardfeed.integrations.transformers import LoaderTrainer

PROMPT = "startofcontext startoftranscript emo:undefined pnc noitn notimestamp nodiarize"


def small_model():
    """A processor whose tokens are bytes, and a model of two layers on each side."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {token: n for n, token in enumerate(["▁", *sorted(byte_level.alphabet())])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = byte_level(), tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in (*PROMPT.split(), *sorted(LANGUAGES))])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<pad>"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.CohereAsrConfig(
        encoder_config=sizes | {"num_mel_bins": 128, "subsampling_conv_channels": 16},
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
        decoder_start_token_id=0,
        **sizes,
    )
    processor = transformers.CohereAsrProcessor(transformers.CohereAsrFeatureExtractor(), tokenizer)
    return processor, transformers.CohereAsrForConditionalGeneration(config)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("mels", nargs="+", help="folders, manifests or tars")
    parser.add_argument("--model", help="a name or a folder")
    parser.add_argument("--out", default="cohere-tuned", help="for checkpoints")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seconds", type=int, default=120, help="of audio in a batch")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--temperature", type=float, default=5.0)
    parser.add_argument("--validation", type=float, default=10, help="percent to hold out")
    args = parser.parse_args()

    transformers.set_seed(0)
    if args.model:
        processor = transformers.AutoProcessor.from_pretrained(args.model)
        model = transformers.CohereAsrForConditionalGeneration.from_pretrained(args.model).float()
    else:
        processor, model = small_model()

    # The processor gives each row the prompt of its language, which the decoder gets unscored.
    speech = sf.utterances(args.mels, processor=processor, max_tokens=1000)
    parts = speech.split(train=100 - args.validation, val=args.validation)
    languages = sf.mix(parts["train"].by("language"), temperature=args.temperature)
    print(languages.describe())
    options = {"frame_budget": 100 * args.seconds, "fields": "hf"}

    gpu = torch.cuda.is_available()
    trainer = LoaderTrainer(
        model,
        transformers.TrainingArguments(
            args.out,
            max_steps=args.steps,
            learning_rate=args.learning_rate,
            logging_steps=10,
            bf16=gpu and torch.cuda.is_bf16_supported(),
            use_cpu=not gpu,
            report_to="none",
        ),
        train_dataset=sf.Loader(languages, **options),
        eval_dataset=sf.Loader(parts["val"], shuffle=False, **options),
        processing_class=processor,
    )
    print(f"validation loss {trainer.evaluate()['eval_loss']:.3f}")
    trainer.train(resume_from_checkpoint=any(Path(args.out).glob("checkpoint-*")))
    print(f"validation loss {trainer.evaluate()['eval_loss']:.3f}")


if __name__ == "__main__":
    main()
