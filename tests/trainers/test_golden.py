"""Checkpoints that both trainers wrote with versions 1 and 2 of the state go on exactly."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.integrations.lightning import LoaderDataModule
from support.trainers import EOS, SEQ_LEN, Listener, hf_trainer, lightning_fit

GOLDEN = Path(__file__).parents[1] / "golden"


def loader(folder):
    sources = {}
    for name, rows in (("a", 13), ("b", 7)):
        np.save(folder / f"{name}.npy", np.arange(rows * SEQ_LEN + 1, dtype=np.uint16) % (EOS + 1))
        sources[name] = sf.tokens(folder / f"{name}.npy", eos=EOS).windows(SEQ_LEN)
    fields = "hf", "sample_ids", "source_ids"
    return sf.Loader(sf.mix(sources, [2, 1]), 3, fields=fields, seed=5)


@pytest.fixture(params=["trainers_v1", "trainers_v2"])
def golden(request):
    return GOLDEN / request.param


@pytest.fixture
def after_step_4(golden):
    return json.loads((golden / "batches.json").read_text())[4:]


def test_a_transformers_checkpoint(tmp_path, golden, after_step_4):
    checkpoint = shutil.copytree(golden / "checkpoint-4", tmp_path / "checkpoint-4")
    trainer = hf_trainer(Listener(), tmp_path, loader(tmp_path), num_train_epochs=2)
    trainer.train(str(checkpoint))
    assert trainer.seen == after_step_4


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*LeafSpec")
def test_a_lightning_checkpoint(tmp_path, golden, after_step_4):
    options = {"max_epochs": 2, "ask": lambda trainer: trainer.estimated_stepping_batches}
    data = LoaderDataModule(loader(tmp_path))
    module, _ = lightning_fit(data, tmp_path, resume=golden / "step-4.ckpt", **options)
    assert (module.seen, module.asked) == (after_step_4, 12)
