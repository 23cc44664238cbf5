"""No filler, bad or unscored row reaches a loss or a metric, and data and model must agree."""

import lightning
import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import transformers

import shardfeed as sf
from shardfeed.integrations.lightning import LoaderDataModule
from shardfeed.integrations.transformers import LoaderTrainer
from support.trainers import CLIPS, ROWS, Listener, hf_trainer, llama, text_loader, utterances

pytestmark = pytest.mark.filterwarnings("ignore:Skipping sample", "ignore:.*LeafSpec")

TEXTS = ["abc", "a", "abcabcabc", "ba", "cab"]  # the third is over max_tokens


def trainer_of(model, folder, train=None, kind=LoaderTrainer, **options):
    plain = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, max_steps=1, **plain
    )
    return kind(model, arguments, train_dataset=train, **options)


class Scale(torch.nn.Module):
    """Its loss takes no notice of labels."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, return_loss=True):
        return {"loss": (self.weight * x).mean(), "x": x}


def inverses(size, **options):
    """Its samples are 1, a bad one, 1/2, 1/4 and 1/4."""
    data = sf.dataset([1, 0, 2, 4, 4], **options).map(lambda n, rng: {"x": 1 / n})
    return sf.Loader(data, size, shuffle=False, skip_bad=True)


def twice(samples):
    return {"x": torch.tensor([sample["x"] for sample in samples] * 2)}


@pytest.mark.parametrize("collate", [None, twice])
def test_a_loss_that_knows_no_labels_sees_only_good_samples(tmp_path, collate):
    trainer = trainer_of(Scale(), tmp_path, inverses(8, collate=collate))
    for size in 1, 2, 8:
        loss = trainer.evaluate(inverses(size, collate=collate))["eval_loss"]
        assert loss == pytest.approx(0.5)
    trainer.train()
    assert trainer.model.weight.item() == pytest.approx(1 - 0.5)


def test_a_batch_with_no_good_sample_teaches_nothing(tmp_path):
    class Own(LoaderTrainer):
        def compute_loss(self, model, inputs, **others):
            return model.weight**2

    loader = inverses(1)
    loader.seek(1)
    trainer = trainer_of(Scale(), tmp_path, loader, Own)
    trainer.train()
    assert trainer.model.weight.item() == 1


def test_predictions_include_bad_samples_and_metrics_do_not(tmp_path):
    rows = sf.dataset([1, 0, 2]).map(lambda n, rng: {"input_ids": [2 // n] * 2, "labels": [n] * 2})
    metrics = {"compute_metrics": lambda results: {"rows": len(results.label_ids)}}
    predicted = trainer_of(llama(), tmp_path, **metrics).predict(sf.Loader(rows, 2, skip_bad=True))
    assert predicted.label_ids[:, 0].tolist() == [1, -100, 2]
    assert predicted.metrics["test_rows"] == 2


def test_predictions_are_whole_and_in_order_under_a_shuffle_or_a_budget(data, tmp_path):
    def metrics(results):
        assert len(results.losses) == len(results.predictions)
        return {"sorted": bool((np.diff(results.predictions) > 0).all())}

    options = {"label_names": ["labels"], "trainer": {"compute_metrics": metrics}}
    trainer = hf_trainer(Listener(), tmp_path, include_for_metrics=["loss"], **options)
    clips = sf.Loader(utterances(data), frame_budget=40, fields=("hf", "sample_ids"), shuffle=False)
    for loader, count in (text_loader(data, 5), ROWS), (clips, CLIPS):
        predicted = trainer.predict(loader)
        assert predicted.predictions.tolist() == [*range(count)]
        assert predicted.metrics["test_sorted"]


def test_lightning_gets_only_good_samples_but_predicts_all(tmp_path):
    class Module(lightning.LightningModule):
        def validation_step(self, batch):
            seen.extend(batch["x"].tolist())

        def predict_step(self, batch):
            return batch["x"]

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", **quiet)
    for size in 1, 3:
        seen = []
        trainer.validate(Module(), LoaderDataModule(val=inverses(size)), verbose=False)
        assert seen == [1, 0.5, 0.25, 0.25]
    shuffled = sf.Loader(sf.dataset([{"x": n} for n in range(9)]), 4)
    predicted = trainer.predict(Module(), LoaderDataModule(predict=shuffled))
    assert torch.cat(predicted).tolist() == [*range(9)]


@pytest.mark.filterwarnings("ignore:.*max_tokens")
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_ctc_never_takes_an_unscored_row_for_silence(tmp_path, reduction):
    for number, text in enumerate(TEXTS):
        noise = np.random.default_rng(number).normal(0, 0.1, 4000)
        soundfile.write(tmp_path / f"{number}.wav", noise, 16000)
        (tmp_path / f"{number}.txt").write_text(text)
    speech = sf.utterances(
        tmp_path,
        tokenizer=lambda text, _: [ord(letter) - 96 for letter in text],
        max_tokens=4,
        too_long="skip",
    )
    torch.manual_seed(0)
    still = ["hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
    config = transformers.Wav2Vec2Config(
        **dict.fromkeys([*still, "layerdrop", "mask_time_prob"], 0.0),
        **sizes,
        intermediate_size=8,
        conv_dim=(8,) * 7,
        ctc_loss_reduction=reduction,
    )
    model = transformers.Wav2Vec2ForCTC(config)

    def loader(size, **options):
        return sf.Loader(speech, size, shuffle=False, fields="hf", **options)

    batch = loader(len(speech), device="cpu").batch(0)
    scored = (batch["labels"] != -100).any(1)
    assert scored.sum() == 4
    expected = model(**{key: value[scored] for key, value in batch.items()}).loss.item()
    trainer = trainer_of(model, tmp_path / "run", loader(8))
    for size in 1, 3, 8:
        assert trainer.evaluate(loader(size))["eval_loss"] == pytest.approx(expected, 1e-4)
    assert trainer.train().training_loss == pytest.approx(expected, 1e-4)


def test_a_batch_may_be_a_list(tmp_path):
    class Own(LoaderTrainer):
        def compute_loss(self, model, rows, **others):
            return model(torch.tensor([row["x"] for row in rows]))["loss"]

    trainer = trainer_of(Scale(), tmp_path, inverses(8, collate=list), Own)
    assert trainer.train().training_loss == 0.5


def test_padding_must_be_the_models_where_it_matters(tmp_path):
    rows = [{"input_ids": [5 + n] * (1 + n), "labels": n % 2} for n in range(4)]
    causal = llama()
    causal.config.pad_token_id = 2
    classifier = trainer_of(transformers.LlamaForSequenceClassification(causal.config), tmp_path)

    def loss(trainer, size, **options):
        return trainer.evaluate(sf.Loader(sf.dataset(rows, **options), size))["eval_loss"]

    assert loss(classifier, 1) == pytest.approx(loss(classifier, 4, pad_id=2), 1e-4)
    with pytest.raises(sf.ConfigError, match="pad_id=2"):
        loss(classifier, 4)
    rows = [row | {"labels": row["input_ids"]} for row in rows]
    causal = trainer_of(causal, tmp_path)
    assert loss(causal, 4) == pytest.approx(loss(causal, 4, pad_id=2), 1e-4)
    with pytest.raises(sf.ConfigError, match="pad_id=2"):
        loss(causal, 4, pad_id=3)


def test_the_trainers_tokenizer_must_be_the_datas(tmp_path):
    def letters(order):
        vocabulary = {letter: number for number, letter in enumerate(order)}
        return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))

    (tmp_path / "a.txt").write_text("abcabc")
    own, out = letters("abc."), tmp_path / "out"
    sf.prepare.text(tmp_path / "a.txt", tokenizer=own, eos=3, out=out, workers=1)

    def train(tokenizer):
        wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
        loader = sf.Loader(sf.tokens(out).pack(8), 1, fields="hf")
        return trainer_of(llama(), tmp_path / "run", loader, processing_class=wrapped).train()

    assert train(own).global_step == 1
    with pytest.raises(sf.ConfigError, match="processing_class="):
        train(letters("cba."))
