import json
import math

import numpy as np
import pytest
import torch
import transformers

import shardfeed as sf
from shardfeed.integrations.transformers import LoaderTrainer
from support.commands import run_json
from support.trainers import (
    CLIPS,
    ROWS,
    SEQ_LEN,
    VOCAB,
    Listener,
    epochs_of,
    flat,
    hf_trainer,
    llama,
    speech_loader,
    text,
    text_loader,
    utterances,
    weights,
)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize(
    ("make", "accumulated", "length"),
    [
        (text_loader, 1, {"max_steps": 7}),
        (text_loader, 2, {"num_train_epochs": 2.5}),
        (speech_loader, 2, {"max_steps": 8}),
        (speech_loader, 2, {"num_train_epochs": 3}),
        (speech_loader, 1, {"num_train_epochs": 1.5}),
        (lambda data: text_loader(data, {0: 2, 10: 4, 30: 8}), 2, {"num_train_epochs": 3}),
    ],
)
def test_every_checkpoint_resumes_exactly(data, tmp_path, make, accumulated, length):
    updates = [
        [epoch[first : first + accumulated] for first in range(0, len(epoch), accumulated)]
        for epoch in epochs_of(make(data), 4)
    ]
    whole, part = divmod(length.get("num_train_epochs", 3), 1)
    last = updates[int(whole)]
    updates = flat(updates[: int(whole)]) + last[: math.ceil(part * len(last))]
    updates = updates[: length.get("max_steps")]

    def run(name, checkpoint=None):
        arguments = {"gradient_accumulation_steps": accumulated, **length}
        trainer = hf_trainer(Listener(), tmp_path / name, make(data), **arguments)
        trainer.train(checkpoint)
        return trainer

    unbroken = run("unbroken")
    assert unbroken.seen == flat(updates)
    assert unbroken.state.global_step == unbroken.state.max_steps == len(updates)
    for step in range(1, len(updates) + 1):
        resumed = run("resumed", str(tmp_path / "unbroken" / f"checkpoint-{step}"))
        assert resumed.seen == flat(updates[step:])
        assert resumed.train_dataset.stats()["batches"] == len(resumed.seen)  # none replayed
        assert resumed.state.epoch == unbroken.state.epoch
        assert torch.equal(weights(resumed.model), weights(unbroken.model))


@pytest.mark.parametrize("drop_last", [True, False])
def test_explain_numbers_steps_as_the_trainer_logs_them(data, tmp_path, drop_last):
    config = tmp_path / "data.yaml"
    config.write_text(f"tokens: {data}/tokens.bin\neos: 63\nseq_len: 16\ndrop_last: {drop_last}")
    updates = {}

    class Logging(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            updates[state.global_step], trainer.seen = flat(trainer.seen), []

    loader = sf.load(config, batch_size=5, fields=("hf", "sample_ids"))
    arguments = {"gradient_accumulation_steps": 3, "max_steps": 5, "save_steps": 3}
    trainer = hf_trainer(Listener(), tmp_path, loader, **arguments)
    trainer.add_callback(Logging)
    trainer.train()
    for known in (["--batch-size", 5], ["--state", tmp_path / "checkpoint-3"]):
        options = *known, "--trainer", "--accumulation", 3, "--steps", "1:6", "--quick"
        explained = {}
        for piece in run_json("explain", config, *options)["pieces"]:
            if piece["sample"] >= 0:
                explained.setdefault(piece["step"], []).append(piece["sample"])
        assert explained == updates


def test_epochs_end_where_the_loaders_do(data, tmp_path):
    lengths = [len(epoch) for epoch in epochs_of(speech_loader(data), 3)]
    assert len(set(lengths)) == 3
    val = text_loader(data, shuffle=False)
    every_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "label_names": ["labels"]}
    trainer = hf_trainer(Listener(), tmp_path, speech_loader(data), val, **every_epoch)
    trainer.train()
    evaluated = [(e["epoch"], e["step"]) for e in trainer.state.log_history if "eval_loss" in e]
    assert evaluated == list(enumerate(np.cumsum(lengths), 1))
    saved = json.loads((tmp_path / f"checkpoint-{lengths[0]}" / "loader_state.json").read_text())
    assert (saved["epoch"], saved["position"]) == (1, 14)


def test_a_resume_with_other_batches_still_ends_with_the_last_epoch(data, tmp_path):
    options = {"drop_last": False}
    first = hf_trainer(Listener(), tmp_path, text_loader(data, 8, **options), num_train_epochs=2)
    first.train()
    second = hf_trainer(Listener(), tmp_path, text_loader(data, 3, **options), num_train_epochs=2)
    second.train(str(tmp_path / "checkpoint-1"))
    seen = flat(first.seen[:1] + second.seen)
    assert [i for i in seen if i >= 0] == [i for i in flat(first.seen) if i >= 0]
    assert second.state.epoch == 2


def test_a_resume_may_leave_its_epoch_no_whole_step(data, tmp_path):
    hf_trainer(Listener(), tmp_path, text_loader(data, 4), max_steps=4).train()
    resumed = hf_trainer(Listener(), tmp_path, text_loader(data, 8), num_train_epochs=2)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.seen == epochs_of(text_loader(data, 8), 2)[1]


def test_a_checkpoint_in_the_middle_of_an_update_counts_none_of_its_batches(data, tmp_path):
    class Signalled(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 1:
                trainer._save_checkpoint(trainer.model, None)  # as enable_jit_checkpoint does

    arguments = {"max_steps": 3, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    trainer = hf_trainer(Listener(), tmp_path, text_loader(data), **arguments)
    trainer.add_callback(Signalled)
    trainer.train()
    resumed = hf_trainer(Listener(), tmp_path, text_loader(data), **arguments)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.seen == trainer.seen[2:]


def test_each_call_without_a_checkpoint_starts_where_the_first_did(data, tmp_path):
    loader = text_loader(data)
    loader.seek(1)
    trainer = hf_trainer(Listener(), tmp_path, loader, num_train_epochs=1, save_strategy="no")
    trainer.train()
    trainer.train()
    assert trainer.seen == 2 * epochs_of(text_loader(data), 1)[0][1:]


def test_other_data_is_refused_unless_asked_for(data, tmp_path):
    def trainer(weights, steps, remix=False, **arguments):
        mix = sf.mix({name: text(data) for name in weights}, weights)
        loader = sf.Loader(mix, 4, fields=("hf", "sample_ids", "source_ids"))
        extra = {"remix": remix}
        return hf_trainer(Listener(), tmp_path, loader, max_steps=steps, trainer=extra, **arguments)

    first, checkpoint = trainer({"a": 1}, 2), str(tmp_path / "checkpoint-2")
    first.train()
    with pytest.raises(sf.StateError, match="remix=True"):
        trainer({"a": 1, "b": 1}, 4).train(checkpoint)
    remixed = trainer({"a": 1, "b": 1}, 4, remix=True)
    remixed.train(checkpoint)
    seen = flat(first.seen + remixed.seen)
    assert (len(set(seen)), sum(number >= 100 for number in seen)) == (16, 4)

    (tmp_path / "checkpoint-2" / "loader_state.json").unlink()
    with pytest.raises(sf.StateError, match=r"loader_state\.json.*ignore_data_skip"):
        trainer({"a": 1}, 4).train(checkpoint)
    anew = trainer({"a": 1}, 4, ignore_data_skip=True)
    anew.train(checkpoint)
    assert anew.seen == first.seen


@pytest.mark.parametrize("batch_size", [3, 32])
def test_evaluation_counts_each_target_once(data, tmp_path, batch_size):
    model, everything = llama(), next(iter(text_loader(data, ROWS, shuffle=False, device="cpu")))
    with torch.no_grad():
        expected = model(**everything)
    loader = text_loader(data, batch_size, shuffle=False)
    trainer = hf_trainer(model, tmp_path, val={"web": loader})
    for _ in range(2):
        assert trainer.evaluate()["eval_web_loss"] == pytest.approx(expected.loss.item(), 1e-5)
    predicted = trainer.predict(loader)
    np.testing.assert_array_equal(predicted.label_ids, everything["labels"])
    np.testing.assert_allclose(predicted.predictions, expected.logits, atol=1e-4)
    assert loader.position == 0


def test_metrics_by_the_batch_learn_which_is_the_last(data, tmp_path):
    calls = []

    def count(prediction, compute_result):
        calls.append((len(prediction.label_ids), compute_result))
        return {}

    val, metrics = text_loader(data, 10, shuffle=False), {"compute_metrics": count}
    hf_trainer(llama(), tmp_path, val=val, trainer=metrics, batch_eval_metrics=True).evaluate()
    assert calls == [(10, False), (10, False), (2, True)]


def test_whisper_trains_and_generates_under_seq2seq_trainer(data, tmp_path):
    sizes = {"d_model": 8, "num_mel_bins": 8, "max_source_positions": 8, "vocab_size": VOCAB}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 1, f"{part}_ffn_dim": 8}
    special = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(**sizes, **special, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config)
    options = {"frame_budget": 128, "pad_to": 16, "fields": "hf"}

    class Trainer(LoaderTrainer, transformers.Seq2SeqTrainer):
        pass

    trainer = Trainer(
        model,
        transformers.Seq2SeqTrainingArguments(
            str(tmp_path),
            use_cpu=True,
            disable_tqdm=True,
            learning_rate=0.03,
            eval_on_start=True,
            eval_strategy="epoch",
            predict_with_generate=True,
            generation_max_length=3,
        ),
        train_dataset=sf.Loader(utterances(data), **options),
        eval_dataset=sf.Loader(utterances(data), shuffle=False, **options),
        compute_metrics=lambda result: {"clips": len(result.predictions)},
    )
    trainer.train()
    assert logged(trainer, "eval_clips") == [CLIPS] * 4
    assert logged(trainer, "eval_loss") == sorted(logged(trainer, "eval_loss"), reverse=True)


@pytest.mark.parametrize("task", ["next token", "regression"])
def test_the_loss_of_a_users_dataset_does_not_depend_on_the_batch_size(tmp_path, task):
    model, rows = llama(), [{"input_ids": [*range(1, 3 + n)]} for n in range(5)]
    if task == "regression":
        model.config.update({"num_labels": 1, "pad_token_id": 0})
        model = transformers.LlamaForSequenceClassification(model.config)
    for n, row in enumerate(rows):
        row["labels"] = float(n) if task == "regression" else row["input_ids"]
    trainer = hf_trainer(model, tmp_path)
    loaders = (sf.Loader(sf.dataset(rows), size, shuffle=False) for size in (5, 1, 4))
    whole, *others = (trainer.evaluate(loader)["eval_loss"] for loader in loaders)
    assert others == pytest.approx([whole] * 2, rel=1e-5)


def test_predictions_have_every_row_of_a_folded_sample(data, tmp_path):
    loader = text_loader(data, shuffle=False, fold_to=SEQ_LEN // 2)
    predicted = hf_trainer(Listener(), tmp_path, label_names=["labels"]).predict(loader)
    assert predicted.predictions.tolist() == np.arange(ROWS).repeat(2).tolist()


def test_ordinary_datasets_still_work(data, tmp_path):
    rows = [{"input_ids": torch.arange(SEQ_LEN), "labels": torch.arange(SEQ_LEN)}] * 3
    trainer = hf_trainer(llama(), tmp_path, text_loader(data), rows, max_steps=1)
    trainer.train()
    assert math.isfinite(trainer.evaluate()["eval_loss"])


def test_mistakes_are_named(data, tmp_path):
    shifted = sf.Loader(text(data), 4, fields=("lm", "sample_ids"))
    with pytest.raises(sf.ConfigError, match='fields="hf"'):
        hf_trainer(llama(), tmp_path, shifted).train()
    with pytest.raises(sf.ConfigError, match=r"rank 1 of 2.*0 of 1"):
        hf_trainer(llama(), tmp_path, text_loader(data, rank=1, world_size=2)).train()
    with pytest.raises(sf.ConfigError, match="auto_find_batch_size"):
        hf_trainer(llama(), tmp_path, text_loader(data), auto_find_batch_size=True).train()
    with pytest.raises(sf.ConfigError, match="less than one step"):
        hf_trainer(llama(), tmp_path, text_loader(data, ROWS + 1)).train()


def test_several_gpus_in_one_process_are_refused(data, tmp_path):
    trainer = hf_trainer(llama(), tmp_path, text_loader(data), text_loader(data, shuffle=False))
    trainer.args._n_gpu = 2
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(sf.ConfigError, match="torchrun"):
            call()


def test_a_collator_is_not_ignored(data, tmp_path):
    trainer = hf_trainer(llama(), tmp_path, text_loader(data), trainer={"data_collator": print})
    for call in trainer.train, lambda: trainer.evaluate(text_loader(data)):
        with pytest.raises(sf.ConfigError, match="collate="):
            call()


def test_a_seek_past_a_checkpoint_is_refused_and_a_skip_in_a_callback_works(data, tmp_path):
    class Skipper(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            loader.skip(2)

    first = hf_trainer(Listener(), tmp_path, text_loader(data), max_steps=7)
    first.train()
    loader = text_loader(data)
    loader.seek(4)
    resumed = hf_trainer(Listener(), tmp_path, loader, max_steps=5)
    with pytest.raises(sf.StateError, match=r"loader\.skip"):
        resumed.train(str(tmp_path / "checkpoint-1"))
    loader.seek(0)
    resumed.add_callback(Skipper)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert resumed.seen == first.seen[3:]


def test_repaired_data_is_accepted_by_name(tmp_path):
    def trainer(value, steps, **extra):
        np.save(tmp_path / "a.npy", np.resize(np.uint16([value, 7, 0]), 10 * SEQ_LEN + 1))
        view = sf.tokens(tmp_path / "a.npy", eos=0).windows(SEQ_LEN)
        loader = sf.Loader(view, 2, fields=("hf", "sample_ids"))
        return hf_trainer(Listener(), tmp_path / "run", loader, max_steps=steps, trainer=extra)

    first = trainer(1, 2)
    first.train()
    with pytest.raises(sf.StateError, match="changed="):
        trainer(2, 5).train(True)
    second = trainer(2, 5, changed=["default"])
    second.train(True)
    assert sorted(flat(first.seen + second.seen)) == list(range(10))
