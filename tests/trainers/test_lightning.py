import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy

import shardfeed as sf
from shardfeed.integrations.lightning import LoaderDataModule
from support.trainers import (
    ROWS,
    epochs_of,
    flat,
    lightning_fit,
    speech_loader,
    text,
    text_loader,
    weights,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:You defined a `validation_step`"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
    pytest.mark.filterwarnings("error:Total length of"),
    pytest.mark.filterwarnings("error:You're resuming from a checkpoint"),
]

# Where ModelCheckpoint saves.
USUAL = "on_train_batch_end", "on_validation_end", "on_train_epoch_end"
# Where an exception, a signal or a user's callback may.
UNUSUAL = "on_train_epoch_start", "on_before_backward"


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (text_loader, {"max_epochs": 2, "val_check_interval": 2}),
        (speech_loader, {"max_epochs": 3}),
        (speech_loader, {"max_epochs": 3, "limit_val_batches": 0}),
        (speech_loader, {"max_steps": 12}),
        (speech_loader, {"max_steps": 12, "limit_val_batches": 0}),
    ],
)
def test_every_checkpoint_resumes_exactly(data, tmp_path, make, options):
    def fit(**more):
        module = LoaderDataModule(make(data), text_loader(data, ROWS, shuffle=False))
        return lightning_fit(module, tmp_path, num_sanity_val_steps=0, **options, **more)

    expected = flat(epochs_of(make(data), options.get("max_epochs", 3)))[: options.get("max_steps")]
    unbroken, saved = fit(hooks=USUAL + UNUSUAL)
    assert unbroken.seen == expected
    for path, done in saved:
        done -= path.stem.endswith("on_before_backward")  # that batch has taught nothing yet
        resumed, _ = fit(resume=path)
        assert resumed.seen == expected[done:], path.name
        assert torch.equal(weights(resumed), weights(unbroken)), path.name


def ramp_loader(data):
    return text_loader(data, {0: 2, 10: 4, 30: 8})


@pytest.mark.parametrize("late", [False, True], ids=["loads first", "sets up first"])
@pytest.mark.parametrize(
    ("make", "accumulated"), [(text_loader, 1), (speech_loader, 1), (ramp_loader, 2)]
)
def test_a_module_that_asks_for_the_number_of_steps_gets_it_and_resumes_exactly(
    data, tmp_path, monkeypatch, make, accumulated, late
):
    monkeypatch.setattr(SingleDeviceStrategy, "restore_checkpoint_after_setup", late)

    def fit(**more):
        options = {"max_epochs": 3, "accumulate_grad_batches": accumulated, **more}
        module = LoaderDataModule(make(data))
        return lightning_fit(
            module, tmp_path, ask=lambda t: t.estimated_stepping_batches, **options
        )

    unbroken, saved = fit(
        hooks=["on_train_batch_end"] * (accumulated == 1) + ["on_train_epoch_end"]
    )
    assert unbroken.seen == flat(epochs_of(make(data), 3))
    assert unbroken.asked == unbroken.trainer.global_step
    for path, done in saved:
        resumed, _ = fit(resume=path)
        assert (resumed.seen, resumed.asked) == (unbroken.seen[done:], unbroken.asked), path.name
        assert resumed.trainer.estimated_stepping_batches == unbroken.asked


def test_a_module_may_ask_for_the_dataloader_before_a_resume(data, tmp_path):
    def fit(**more):
        ask = {"ask": lambda trainer: len(trainer.datamodule.train_dataloader())}
        module = LoaderDataModule(text_loader(data))
        return lightning_fit(module, tmp_path, max_epochs=2, **ask, **more)

    unbroken, saved = fit(hooks=["on_train_batch_end"])
    resumed, _ = fit(resume=saved[6][0])
    assert (resumed.asked, resumed.seen) == (5, unbroken.seen[7:])


def test_a_seek_past_a_checkpoint_is_refused_and_a_skip_in_a_callback_works(data, tmp_path):
    first, saved = lightning_fit(
        LoaderDataModule(text_loader(data)), tmp_path, max_epochs=2, hooks=["on_train_batch_end"]
    )
    loader = text_loader(data)
    loader.seek(4)
    skipper = LambdaCallback(on_train_start=lambda *_: loader.skip(2))
    options = {"max_epochs": 2, "resume": saved[0][0]}
    with pytest.raises(sf.StateError, match=r"loader\.skip"):
        lightning_fit(LoaderDataModule(loader), tmp_path, **options)
    loader.seek(0)
    resumed, _ = lightning_fit(LoaderDataModule(loader), tmp_path, callbacks=[skipper], **options)
    assert resumed.seen == first.seen[3:]


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 12}])
def test_a_bare_loader_of_tokens_resumes_too(data, tmp_path, limit):
    def fit(**more):
        return lightning_fit(text_loader(data, device="cpu"), tmp_path, **limit, **more)

    expected = flat(epochs_of(text_loader(data), 3))[: limit.get("max_steps", 10)]
    unbroken, saved = fit(hooks=USUAL)
    assert unbroken.seen == expected
    for path, done in saved:
        assert fit(resume=path)[0].seen == expected[done:], path.name


def test_a_bare_loader_gets_its_state_at_an_epochs_end(data, tmp_path):
    options = {"max_epochs": 1, "hooks": ["on_train_epoch_end"]}
    _, [(path, _)] = lightning_fit(text_loader(data, device="cpu"), tmp_path, **options)
    with pytest.raises(sf.StateError, match="seed"):
        lightning_fit(text_loader(data, device="cpu", seed=1), tmp_path, max_epochs=2, resume=path)


def test_a_checkpoint_inside_an_update_loses_none_of_its_batches(data, tmp_path):
    def fit(**more):
        module = LoaderDataModule(text_loader(data))
        return lightning_fit(module, tmp_path, max_epochs=2, accumulate_grad_batches=2, **more)

    unbroken, saved = fit(hooks=["on_train_batch_end"])
    for (path, _), learnt in zip(saved, [0, 2, 2, 4, 5], strict=False):
        assert fit(resume=path)[0].seen == unbroken.seen[learnt:], path.name


def test_other_trainers_are_left_as_they_are(data, tmp_path):
    module, _ = lightning_fit(LoaderDataModule(text_loader(data)), tmp_path, max_steps=1)
    assert isinstance(module.trainer, lightning.Trainer)
    assert lightning.Trainer.estimated_stepping_batches.fget.__code__.co_filename.endswith(
        "trainer/trainer.py"
    )


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_run_that_ended_early_goes_on_from_its_last_checkpoint(data, tmp_path, stop):
    def fit(**more):
        checkpoints = ModelCheckpoint(tmp_path, save_last=True)
        options = {"callbacks": [checkpoints], "enable_checkpointing": True, **more}
        module = LoaderDataModule(speech_loader(data))
        return lightning_fit(module, tmp_path, accumulate_grad_batches=2, **options)[0]

    first = fit(max_steps=stop)
    with pytest.warns(UserWarning, match="exists and is not empty"):
        second = fit(max_steps=8, resume=tmp_path / "last.ckpt")
    assert first.seen + second.seen == flat(epochs_of(speech_loader(data), 3))


def test_every_epoch_ends_with_a_whole_validation(data, tmp_path):
    val = {"a": text_loader(data, 8, shuffle=False), "b": text_loader(data, ROWS, shuffle=False)}
    module = LoaderDataModule(speech_loader(data), val, test=val["b"])
    fitted, _ = lightning_fit(module, tmp_path, max_epochs=3)
    sanity, *validations = fitted.validated
    assert sanity == [*range(16), *range(ROWS)]
    assert validations == [[*range(ROWS), *range(ROWS)]] * 3
    fitted.trainer.test(fitted, module, verbose=False)
    assert fitted.validated[-1] == [*range(ROWS)]


@pytest.mark.parametrize(("before", "after"), [(8, 3), (2, 8)])
def test_a_resume_with_other_batches_loses_nothing(data, tmp_path, before, after):
    def fit(batch_size, **more):
        val = text_loader(data, ROWS, shuffle=False)
        module = LoaderDataModule(text_loader(data, batch_size, drop_last=False), val)
        return lightning_fit(module, tmp_path, max_epochs=2, num_sanity_val_steps=0, **more)

    first, saved = fit(before, hooks=["on_train_batch_end"])
    second, _ = fit(after, resume=saved[1][0])
    seen = flat(first.seen[:2] + second.seen)
    assert [i for i in seen if i >= 0] == [i for i in flat(first.seen) if i >= 0]
    assert len(second.validated) == 2


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_a_resume_may_leave_its_epoch_no_whole_step(data, tmp_path, hook):
    first = LoaderDataModule(text_loader(data, 4))
    _, saved = lightning_fit(first, tmp_path, max_steps=4, hooks=[hook])
    second = LoaderDataModule(text_loader(data, 8))
    resumed, _ = lightning_fit(second, tmp_path, max_epochs=2, resume=saved[-1][0])
    assert resumed.seen == epochs_of(text_loader(data, 8), 2)[1]


@pytest.mark.parametrize("shuffle", [True, False])
def test_shortened_epochs_go_on_through_the_data(data, tmp_path, shuffle):
    module = LoaderDataModule(text_loader(data, shuffle=shuffle))
    fitted, _ = lightning_fit(module, tmp_path, max_epochs=2, limit_train_batches=2)
    assert fitted.seen == epochs_of(text_loader(data, shuffle=shuffle), 1)[0][:4]


def test_other_data_is_refused_unless_asked_for(data, tmp_path):
    def fit(names, remix=False, **more):
        mix = sf.mix({name: text(data) for name in names}, size=16)
        loader = sf.Loader(mix, 4, fields=("hf", "sample_ids", "source_ids"))
        return lightning_fit(LoaderDataModule(loader, remix=remix), tmp_path, **more)

    first, [(path, _)] = fit("a", max_epochs=1, hooks=["on_train_epoch_end"])
    with pytest.raises(sf.StateError, match="remix=True"):
        fit("ab", max_epochs=2, resume=path)
    second, _ = fit("ab", remix=True, max_steps=7, resume=path)
    seen = flat(first.seen + second.seen)
    assert (len(set(seen)), sum(number >= 100 for number in seen)) == (28, 6)


def test_mistakes_are_named(data, tmp_path):
    with pytest.raises(sf.ConfigError, match="train= takes a shardfeed"):
        LoaderDataModule(text(data))
    with pytest.raises(sf.ConfigError, match="Pass train="):
        lightning_fit(LoaderDataModule(), tmp_path, max_steps=1)
    with pytest.raises(sf.ConfigError, match="less than one step"):
        lightning_fit(LoaderDataModule(text_loader(data, ROWS + 1)), tmp_path, max_steps=1)
    misplaced = LoaderDataModule(text_loader(data, rank=1, world_size=2))
    with pytest.raises(sf.ConfigError, match=r"rank 1 of 2.*0 of 1"):
        lightning_fit(misplaced, tmp_path, max_steps=1)
