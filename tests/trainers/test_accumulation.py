"""Under `global_batch_size`, an update is the same as one batch of its samples would give."""

import pytest
import torch
import transformers

import shardfeed as sf
from shardfeed.integrations.lightning import LoaderDataModule
from support.trainers import (
    RAMP,
    Listener,
    epochs_of,
    flat,
    hf_trainer,
    lightning_fit,
    llama,
    text_loader,
    weights,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:You defined a `validation_step`", "ignore:.*LeafSpec"
)


@pytest.mark.parametrize(("epochs", "drop_last"), [(2, True), (1.5, False)])
def test_trainer_follows_a_ramp_and_resumes_with_other_batches(data, tmp_path, epochs, drop_last):
    class Counter(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            begun.append(state.global_step)

    def run(name, size, checkpoint=None, **options):
        loader = text_loader(data, size, drop_last=drop_last, **options)
        arguments = {"num_train_epochs": epochs, "optim": "sgd", "learning_rate": 0.1}
        trainer = hf_trainer(llama(), tmp_path / name, loader, **arguments)
        trainer.add_callback(Counter)
        trainer.train(checkpoint)
        return trainer

    begun = []
    whole = run("whole", RAMP)
    begun.clear()
    accumulated = run("accumulated", 1, global_batch_size=RAMP)
    assert flat(accumulated.seen) == flat(whole.seen)
    assert accumulated.state.max_steps == accumulated.state.global_step == len(whole.seen)
    assert begun == [*range(len(whole.seen))]
    assert accumulated.args.gradient_accumulation_steps == 1
    checkpoint = tmp_path / "accumulated" / "checkpoint-2"
    resumed = run("resumed", 2, str(checkpoint), global_batch_size=RAMP)
    for trainer in accumulated, resumed:
        torch.testing.assert_close(weights(trainer.model), weights(whole.model), atol=1e-4, rtol=0)
    saved = torch.load(checkpoint / "training_args.bin", weights_only=False)
    assert type(saved.gradient_accumulation_steps) is int


def test_lightning_follows_a_ramp_and_resumes_from_inside_an_update(data, tmp_path):
    def fit(size, ramp=None, **more):
        module = LoaderDataModule(text_loader(data, size, global_batch_size=ramp))
        options = {"max_epochs": 2, "ask": lambda trainer: trainer.estimated_stepping_batches}
        return lightning_fit(module, tmp_path, **options, **more)

    updates, (whole, _) = flat(epochs_of(text_loader(data, RAMP), 2)), fit(RAMP)
    accumulated, saved = fit(2, RAMP, hooks=["on_train_batch_end"])
    assert flat(accumulated.seen) == flat(updates)
    assert accumulated.asked == accumulated.trainer.global_step == len(updates)
    assert accumulated.trainer.accumulate_grad_batches == 1
    for fitted in accumulated, *(fit(1, RAMP, resume=path)[0] for path, _ in saved):
        assert fitted.trainer.global_step == len(updates)
        torch.testing.assert_close(weights(fitted), weights(whole))


def test_another_accumulation_is_refused(data, tmp_path):
    def loader():
        return text_loader(data, 2, global_batch_size=6)

    def trainer(steps):
        options = {"max_steps": 1, "gradient_accumulation_steps": steps}
        return hf_trainer(Listener(), tmp_path, loader(), **options)

    assert trainer(3).train().global_step == 1
    with pytest.raises(sf.ConfigError, match="Leave gradient_accumulation_steps out"):
        trainer(2).train()
    with pytest.raises(sf.ConfigError, match="Leave accumulate_grad_batches out"):
        lightning_fit(LoaderDataModule(loader()), tmp_path, max_steps=1, accumulate_grad_batches=2)
