"""Holds what a real job of two processes saw against plain loops over a loader."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardfeed as sf
from shardfeed.integrations.lightning import LoaderDataModule
from support import fine_tuning
from support.launch import torchrun
from support.trainers import (
    CHATS,
    CLIPS,
    RAMP,
    ROWS,
    VALIDATIONS,
    Listener,
    epochs_of,
    flat,
    hf_trainer,
    ids,
    lightning_fit,
    llama,
    speech_loader,
    text,
    text_loader,
    weights,
)


@pytest.fixture(scope="module")
def out(data, tmp_path_factory):
    fine_tuning.write_data(data)
    folder = tmp_path_factory.mktemp("job")
    torchrun(Path(__file__).with_name("two_ranks.py"), data, folder)
    return folder


@pytest.fixture(scope="module")
def ranks(out):
    return [json.loads((out / f"rank{rank}.json").read_text()) for rank in range(2)]


def steps(per_rank):
    """Each step's samples, over all ranks."""
    return [flat(batches) for batches in zip(*per_rank, strict=True)]


@pytest.mark.parametrize("kind", ["text", "speech"])
@pytest.mark.parametrize("trainer", ["trainer", "lightning"])
def test_a_crashed_run_resumes_to_the_same_samples_and_weights(data, ranks, trainer, kind):
    runs = [results[f"{trainer}-{kind}"] for results in ranks]
    for rank, run in enumerate(runs):
        make, size = (text_loader, 2) if kind == "text" else (speech_loader, 24)
        expected = flat(epochs_of(make(data, size, rank=rank, world_size=2), 3))
        assert run["unbroken"]["seen"] == expected
        assert 2 < len(run["crashed"]["seen"]) < len(expected)
        assert run["crashed"]["seen"][:2] + run["resumed"]["seen"] == expected
        assert run["resumed"]["weights"] == runs[0]["unbroken"]["weights"]
    if kind == "text":
        resumed = steps(run["crashed"]["seen"][:2] + run["resumed"]["seen"] for run in runs)
        assert [len(set(flat(resumed[first : first + 5]))) for first in (0, 5, 10)] == [20] * 3


def test_trainer_resumes_on_one_process(data, out, ranks, tmp_path):
    options = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    trainer = hf_trainer(llama(), tmp_path, text_loader(data, 4), **options)
    trainer.train(str(out / "trainer-text-True" / "checkpoint-2"))
    unbroken = [results["trainer-text"]["unbroken"] for results in ranks]
    assert trainer.seen == steps(run["seen"] for run in unbroken)[4:]
    expected = torch.tensor(unbroken[0]["weights"])
    torch.testing.assert_close(weights(trainer.model), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*LeafSpec")
def test_lightning_resumes_on_one_process(data, out, ranks, tmp_path):
    module, path = (
        LoaderDataModule(text_loader(data, 4)),
        out / "lightning-text-crashed/step=2.ckpt",
    )
    fitted, _ = lightning_fit(
        module, tmp_path, resume=path, max_epochs=3, accumulate_grad_batches=2
    )
    assert fitted.seen == steps(run["lightning-text"]["unbroken"]["seen"] for run in ranks)[4:]


def test_lightning_validates_each_sample_once(ranks):
    last = flat(results["lightning-speech"]["resumed"]["val"][-1] for results in ranks)
    assert sorted(last) == [*range(ROWS)]
    for case, (count, _, bad) in enumerate(VALIDATIONS):
        seen = flat(results["lightning-val"][case] for results in ranks)
        assert sorted(seen) == [n for n in range(count) if n not in bad]
    assert [results["lightning-val-of-one"] for results in ranks] == [[1], [1]]


@pytest.mark.parametrize("trainer", ["trainer", "lightning"])
def test_a_rank_with_only_filler_rows_adds_no_gradient(ranks, trainer):
    # Only rank 0 has a sample, whose gradient is 8, and the ranks' gradients are averaged.
    assert [results["idle"][trainer] for results in ranks] == [-4, -4]
    assert [results["idle"]["eval_loss"] for results in ranks] == [-32, -32]


@pytest.mark.parametrize("job", ["evaluations", "trainer-tp"])
def test_trainer_evaluates_as_one_batch_would(data, ranks, job):
    everything = text_loader(data, ROWS, shuffle=False, device="cpu").batch(0)
    for results in ranks:
        assert results[job]["text_loss"] == pytest.approx(llama()(**everything).loss.item(), 1e-5)
        assert results[job]["labels"] == everything["labels"].tolist()


def test_an_update_is_the_mean_over_all_scored_tokens_of_all_ranks_and_batches(ranks):
    model, total, count = llama(), 0, 0
    for chat in CHATS:
        ids, labels = torch.tensor(chat["input_ids"]), torch.tensor(chat["labels"])
        logits = model(ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")
        count += int((labels[1:] >= 0).sum())
    (total / count).backward()
    expected = torch.cat([(p - p.grad).detach().flatten() for p in model.parameters()])
    for results in ranks:
        assert results["masked"]["loss"] == pytest.approx(total.item() / count, 1e-5)
        got = torch.tensor(results["masked"]["weights"])
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_trainer_gathers_batches_of_unequal_size_in_order(ranks):
    assert ranks[0]["evaluations"]["clips"] == [*range(CLIPS)]


def test_accelerate_does_not_shard_again_and_resumes(data, ranks):
    runs = [results["accelerate"] for results in ranks]
    expected = flat(epochs_of(text_loader(data, 4), 2))
    assert steps(run["unbroken"]["seen"] for run in runs) == expected
    assert steps(run["resumed"]["seen"] for run in runs) == expected[3:]
    assert runs[1]["resumed"]["weights"] == runs[0]["unbroken"]["weights"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_at_any_world_size(data, out, ranks):
    runs = [results["dcp"] for results in ranks]
    assert [run["resumed"] for run in runs] == [run["unbroken"] for run in runs]
    loader = speech_loader(data, 24)
    dcp.load({"loader": loader}, checkpoint_id=out / "dcp")
    assert loader.state_dict()["window"]  # which a fresh loader's state lacks
    batches = loader.stream()
    alone = flat(ids(next(batches)) for _ in range(8))
    assert alone == flat(steps(run["unbroken"] for run in runs))


def test_tensor_parallel_peers_get_the_same_batch(data, ranks):
    [alone], [doubled] = (epochs_of(text_loader(data, size), 1) for size in (2, 4))
    assert [results["mesh"]["tp"] for results in ranks] == [alone, alone]
    assert [results["trainer-tp"]["seen"] for results in ranks] == [alone[:2], alone[:2]]
    assert steps(results["mesh"]["dp"] for results in ranks) == doubled


def test_a_loader_made_before_the_process_group_follows_it(data, ranks):
    assert [steps(results["early"] for results in ranks)] == epochs_of(text_loader(data, 4), 1)


@pytest.mark.parametrize("case", fine_tuning.ON_TWO_RANKS, ids=str)
def test_trls_trainers_give_the_update_of_one_batch(ranks, tmp_path, case):
    kind, _, lora = case
    alone = fine_tuning.trainer(kind, tmp_path, fine_tuning.rows_for_trl(kind), lora=lora)
    expected = fine_tuning.outcome(alone)
    for results in ranks:
        got = results["trl"][fine_tuning.ON_TWO_RANKS.index(case)]
        fine_tuning.assert_same_outcome(got, expected)


def test_a_ramp_of_global_batches_resumes_on_one_process(data, out, ranks, tmp_path):
    loader = text_loader(data, 2, global_batch_size=RAMP)
    trainer = hf_trainer(Listener(), tmp_path, loader, num_train_epochs=2, save_strategy="no")
    trainer.train(str(out / "global" / "checkpoint-2"))
    torch.testing.assert_close(weights(trainer.model), torch.tensor(ranks[0]["global"]))


@pytest.mark.parametrize("name", ["fsdp2", "deepspeed"])
def test_a_sharded_model_resumes_with_the_same_losses(data, ranks, name):
    if name not in ranks[0]:
        pytest.skip(f"{name} is not installed")
    model, expected = llama(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loaders = [
        sf.Loader(text(data), 2, fields="hf", device="cpu", rank=rank, world_size=2)
        for rank in range(2)
    ]
    for step in range(6):
        losses = torch.stack([model(**loader.batch(step)).loss for loader in loaders])
        expected.append(losses.tolist())
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for results, own in zip(ranks, zip(*expected, strict=True), strict=True):
        assert results[name]["unbroken"] == pytest.approx(own, rel=1e-3)
        assert results[name]["resumed"] == results[name]["unbroken"][3:]
