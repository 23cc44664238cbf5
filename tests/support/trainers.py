"""Tiny data and models for the trainers, and runs of them that record what they were fed."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import shardfeed as sf
from support import speech, tokens

VOCAB, EOS, SEQ_LEN = 64, 63, 16
ROWS, CLIPS = 22, 30
RAMP = {
    0: 2,
    2: 6,
    14: 4,
    26: 8,
}  # of global_batch_size
# Samples, batch size and bad samples, such that some step has nothing for one of two ranks.
VALIDATIONS = [(29, 6, []), (29, 7, []), (9, 1, [0, 4, 5, 7]), (12, 2, [2, 3, 4, 6, 7, 8, 9, 10])]
# They pack into four rows, which differ much in how many tokens are scored.
CHATS = [
    {
        "input_ids": [*range(n, n + length)],
        "labels": [-100] * prompt + [*range(n + prompt, n + length)],
    }
    for n, (length, prompt) in enumerate([(16, 1), (15, 14), (9, 2), (7, 5), (10, 9), (5, 3)])
]


def write_data(folder):
    """`ROWS` windows of tokens, `CLIPS` utterances, and `CHATS`."""
    ids = tokens.joined(tokens.random_documents(100, 12, eos=EOS))
    tokens.write_bin(folder / "tokens.bin", ids[: ROWS * SEQ_LEN + 1])
    lengths = np.random.default_rng(0).integers(2, 17, CLIPS)
    speech.write_corpus(folder, speech.clips(lengths, languages=("en", "en", "fr")))
    table = pa.Table.from_pylist(CHATS)
    with pa.ipc.new_stream(folder / "masked.arrow", table.schema) as writer:
        writer.write_table(table)
    return folder


def text(folder):
    return sf.tokens(Path(folder, "tokens.bin"), eos=EOS).windows(SEQ_LEN)


def utterances(folder):
    def tokenizer(transcript, language):
        return [byte % VOCAB for byte in transcript.encode()]

    return sf.utterances(Path(folder, "manifest.parquet"), tokenizer=tokenizer, mel_dtype="float32")


def text_loader(folder, batch_size=4, **options):
    return sf.Loader(text(folder), batch_size, fields=("hf", "sample_ids"), **options)


def speech_loader(folder, frame_budget=40, **options):
    """Its epochs hold different utterances, and so different numbers of batches."""
    data = sf.mix(utterances(folder).by("language"), temperature=2, size=14)
    fields = "hf", "sample_ids", "source_ids"
    return sf.Loader(data, frame_budget=frame_budget, fields=fields, seed=1, **options)


def ids(batch):
    """A batch's samples, as numbers that differ between sources."""
    return (batch["sample_ids"] + 100 * batch.get("source_ids", 0)).tolist()


def epochs_of(loader, count):
    """What plain loops see."""
    return [[ids(batch) for batch in loader] for _ in range(count)]


def flat(lists):
    return [item for one in lists for item in one]


def llama(attention="sdpa"):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,  # so that context matters
        attn_implementation=attention,
    )
    return LlamaForCausalLM(config)


class Listener(torch.nn.Module):
    """Takes speech or text of any width, and predicts each label from the row's mean input."""

    main_input_name = "input_features"
    accepts_loss_kwargs = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = torch.nn.Linear(1, VOCAB)

    def forward(self, labels, sample_ids, input_features=None, input_ids=None, **others):
        inputs = input_ids / VOCAB if input_features is None else input_features.abs().mean(1)
        logits = self.head(inputs.sum(1, keepdim=True) / SEQ_LEN)
        each = logits[:, :, None].expand(-1, -1, labels.shape[1])
        return {"loss": torch.nn.functional.cross_entropy(each, labels), "ids": sample_ids}


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def hf_trainer(model, folder, train=None, val=None, *, trainer=None, **arguments):
    """A `LoaderTrainer` whose `seen` lists the batches that it has trained on."""
    from transformers import TrainingArguments

    from shardfeed.integrations.transformers import LoaderTrainer

    class Recording(LoaderTrainer):
        def training_step(self, model, inputs, *args):
            self.seen.append(ids(inputs))
            return super().training_step(model, inputs, *args)

    defaults = {"use_cpu": True, "disable_tqdm": True, "learning_rate": 0.01, "save_steps": 1}
    made = TrainingArguments(str(folder), **defaults | arguments)
    result = Recording(model, made, train_dataset=train, eval_dataset=val, **(trainer or {}))
    result.seen = []
    return result


def lightning_fit(data, folder, *, resume=None, hooks=(), ask=None, **options):
    """Returns the module, with `seen` batches and `validated` loops, and the checkpoints saved.

    Each of `hooks` saves one whenever it is called: its path, and the batches trained before it.
    `ask(trainer)` is called while the optimizer is set up, and its answer kept in `asked`.
    """
    import lightning

    saved = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.seen, self.validated = Listener(), [], []

        def training_step(self, batch):
            self.seen.append(ids(batch))
            return self.model(**batch)["loss"]

        def on_validation_start(self):
            self.validated.append([])

        def validation_step(self, batch, index, dataloader_idx=0):
            self.validated[-1] += ids(batch)

        test_step = validation_step
        on_test_start = on_validation_start

        def configure_optimizers(self):
            self.asked = ask and ask(self.trainer)
            return torch.optim.Adam(self.parameters(), 0.01)

    def saver(hook):
        def save(self, trainer, module, *args):
            if not trainer.sanity_checking:
                saved.append((Path(folder, f"{len(saved)}-{hook}.ckpt"), len(module.seen)))
                trainer.save_checkpoint(saved[-1][0])

        return save

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callback = type("Saver", (lightning.Callback,), {hook: saver(hook) for hook in hooks})()
    options = {"callbacks": [callback], "enable_checkpointing": False, **quiet, **options}
    trainer, module = lightning.Trainer(accelerator="cpu", **options), Module()
    trainer.fit(module, data, ckpt_path=resume)
    return module, saved
