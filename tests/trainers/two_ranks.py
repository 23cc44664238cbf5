"""Runs every trainer in one job, as importing them takes longer than the training does."""

import contextlib
import importlib.util
import json
import os
import sys
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardfeed as sf
from shardfeed.integrations.lightning import LoaderDataModule
from support import fine_tuning, trainers
from support.trainers import Listener, hf_trainer, ids, llama, speech_loader, text_loader, weights

data, out = map(Path, sys.argv[1:])
early = text_loader(data, 2)  # made before there is a process group, as many scripts do
dist.init_process_group("gloo")
KINDS = {
    "text": (llama, lambda: text_loader(data, 2)),
    "speech": (Listener, lambda: speech_loader(data, 24)),
}


class Crash(Exception):
    pass


def three_runs(run):
    """An unbroken run; one that crashes after a checkpoint; and its resumption."""
    return {name: run(name) for name in ("unbroken", "crashed", "resumed")}


def with_trainer(kind):
    class Crasher(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                raise Crash

    def run(name):
        make_model, make_loader = KINDS[kind]
        folder = out / f"trainer-{kind}-{name == 'unbroken'}"
        options = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_steps": 1}
        trainer = hf_trainer(make_model(), folder, make_loader(), **options)
        if name == "crashed":
            trainer.add_callback(Crasher)
        with contextlib.suppress(Crash):
            trainer.train(str(folder / "checkpoint-1") if name == "resumed" else None)
        dist.barrier()
        return {"seen": trainer.seen, "weights": weights(trainer.model).tolist()}

    return three_runs(run)


def masked_update():
    """One step of plain gradient descent, over two batches on each rank."""
    loader = sf.Loader(
        sf.tokens(data / "masked.arrow").pack(trainers.SEQ_LEN), 1, fields=("hf", "sample_ids")
    )
    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    trainer = hf_trainer(
        llama(), out, loader, max_steps=1, gradient_accumulation_steps=2, logging_steps=1, **options
    )
    trainer.train()
    return {
        "loss": trainer.state.log_history[0]["loss"],
        "weights": weights(trainer.model).tolist(),
    }


def evaluations():
    text = hf_trainer(llama(), out).predict(text_loader(data, 5, shuffle=False))
    clips = sf.Loader(
        trainers.utterances(data), frame_budget=40, fields=("hf", "sample_ids"), shuffle=False
    )
    speech = hf_trainer(Listener(), out).predict(clips)
    return {
        "text_loss": text.metrics["test_loss"],
        "labels": text.label_ids.tolist(),
        "clips": speech.predictions.tolist(),
    }


def with_lightning(kind):
    class Crasher(lightning.Callback):
        def on_train_batch_start(self, trainer, module, *args):
            self.module = module
            if trainer.global_step == 3:
                raise Crash

    def run(name):
        folder, crasher = out / f"lightning-{kind}-{name}", Crasher()
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        module = LoaderDataModule(KINDS[kind][1](), text_loader(data, 5, shuffle=False))
        try:
            fitted, _ = trainers.lightning_fit(
                module,
                folder,
                resume=out / f"lightning-{kind}-crashed/step=1.ckpt" if name == "resumed" else None,
                callbacks=[saver, crasher] if name == "crashed" else [saver],
                enable_checkpointing=True,
                strategy="ddp",
                devices=2,
                max_epochs=3,
                accumulate_grad_batches=2,
            )
        except Crash:
            fitted = crasher.module
        dist.barrier()
        return {"seen": fitted.seen, "weights": weights(fitted).tolist(), "val": fitted.validated}

    return three_runs(run)


class Scale(lightning.LightningModule):
    """Its loss takes no notice of labels."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, x, sample_ids=None, return_loss=True):
        return {"loss": (self.weight * x).mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        self.seen += batch["x"].tolist()
        self.log("x", batch["x"].float().mean(), sync_dist=True, on_step=True, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def quiet_lightning():
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    return lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_steps=1, **quiet)


def idle_rank():
    def loader():
        return sf.Loader(sf.dataset([{"x": 8.0}]), 2, drop_last=False, fields="sample_ids")

    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    trainer, module = hf_trainer(Scale(), out, loader(), max_steps=1, **options), Scale()
    trainer.train()
    quiet_lightning().fit(module, LoaderDataModule(loader()))
    weights = {"trainer": trainer.model.weight.item(), "lightning": module.weight.item()}
    return weights | {"eval_loss": trainer.evaluate(loader())["eval_loss"]}


def lightning_validation(count, batch_size, bad=()):
    def sample(n, rng):
        return {"x": n + 0 // (n not in bad)}

    module, rows = Scale(), sf.dataset(range(count)).map(sample)
    held_out = LoaderDataModule(val=sf.Loader(rows, batch_size, shuffle=False, skip_bad=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping sample")
        quiet_lightning().validate(module, held_out, verbose=False)
    return module.seen


def with_accelerate():
    def run(loader, resume):
        accelerator, model, seen = accelerate.Accelerator(cpu=True), Listener(), []
        optimizer = torch.optim.Adam(model.parameters())
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        accelerator.register_for_checkpointing(loader)
        if resume:
            accelerator.load_state(out / "accelerate")
        while loader.epoch < 2:
            for batch in loader:
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
                seen.append(ids(batch))
                if len(seen) == 3 and not resume:
                    accelerator.save_state(out / "accelerate")
        return {"seen": seen, "weights": weights(model).tolist()}

    names = {"unbroken": False, "resumed": True}
    return {name: run(text_loader(data, 2, device="cpu"), resume) for name, resume in names.items()}


def with_distributed_checkpoint():
    saver, fresh = speech_loader(data, 24), speech_loader(data, 24)
    batches = saver.stream()
    before = [ids(next(batches)) for _ in range(4)]
    dcp.save({"model": Listener(), "loader": saver}, checkpoint_id=out / "dcp")
    dcp.load({"model": Listener(), "loader": fresh}, checkpoint_id=out / "dcp")
    after = [[ids(next(stream)) for _ in range(4)] for stream in (batches, fresh.stream())]
    return {"before": before, "unbroken": after[0], "resumed": after[1]}


def with_mesh(shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    place = {"rank": mesh["dp"].get_local_rank(), "world_size": mesh["dp"].size()}
    whole = Listener().head
    split = parallelize_module(Listener().head, mesh["tp"], ColwiseParallel())
    seen = []
    for batch in text_loader(data, 2, device="cpu", **place):
        inputs = batch["input_ids"].float().mean(1, keepdim=True)
        parts = [torch.empty(2, trainers.VOCAB // shape[1]) for _ in range(shape[1])]
        dist.all_gather(parts, split(inputs).detach(), group=mesh["tp"].get_group())
        torch.testing.assert_close(torch.cat(parts, 1), whole(inputs))
        seen.append(ids(batch))
    return seen


def with_tensor_parallel_trainer():
    trainer = hf_trainer(llama(), out, text_loader(data, 2), max_steps=2, save_strategy="no")
    trainer.get_tp_size = lambda: 2  # accelerate splits no model on CPUs, so each has a whole one
    predicted = trainer.predict(text_loader(data, 5, shuffle=False))
    trainer.train()
    return {
        "seen": trainer.seen,
        "text_loss": predicted.metrics["test_loss"],
        "labels": predicted.label_ids.tolist(),
    }


def with_trl(kind, layout, lora):
    """The ranks' batches differ in size, and some hold nothing."""
    loader = fine_tuning.loader(data, kind, layout)
    return fine_tuning.outcome(fine_tuning.trainer(kind, out, loader, lora=lora))


def with_global_batch():
    loader = text_loader(data, 1, global_batch_size=trainers.RAMP)
    trainer = hf_trainer(Listener(), out / "global", loader, num_train_epochs=2)
    trainer.train()
    return weights(trainer.model).tolist()


def sharded_losses(make):
    """Six updates' losses; and those of a new model that goes on from a checkpoint after three.

    `make(loader)` gives functions to train on a batch, to save and to load.
    """

    def run(resumes):
        loader, losses = sf.Loader(trainers.text(data), 2, fields="hf", device="cpu"), []
        step, save, load = make(loader)
        if resumes:
            load()
        batches = loader.stream()
        while loader.batches_done < 6:
            losses.append(step(next(batches)).item())
            if loader.batches_done == 3:
                save()
        return losses

    return {"unbroken": run(False), "resumed": run(True)}


def with_fsdp2(loader):
    model, mesh = llama(), init_device_mesh("cpu", (2,))
    for part in *model.model.layers, model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def state():
        parts = zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)
        return {**dict(parts), "loader": loader}

    def load():
        dcp.load(saved := state(), checkpoint_id=out / "fsdp2")
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )

    return step, lambda: dcp.save(state(), checkpoint_id=out / "fsdp2"), load


def with_deepspeed(loader):
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it compiles a kernel for shared memory
    config = {
        "train_micro_batch_size_per_gpu": loader.batch_size,
        "zero_optimization": {"stage": 2},
        "gradient_clipping": 0,
    }
    model = llama()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(batch):
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        return loss

    def save():
        engine.save_checkpoint(out / "deepspeed", client_state={"loader": loader.state_dict()})

    def load():
        loader.load_state_dict(engine.load_checkpoint(out / "deepspeed")[1]["loader"])

    return step, save, load


results = {
    "early": [ids(batch) for batch in early],
    **{f"trainer-{kind}": with_trainer(kind) for kind in KINDS},
    "masked": masked_update(),
    "evaluations": evaluations(),
    "accelerate": with_accelerate(),
    "dcp": with_distributed_checkpoint(),
    "mesh": {"tp": with_mesh((1, 2)), "dp": with_mesh((2, 1))},
    **{f"lightning-{kind}": with_lightning(kind) for kind in KINDS},
    "lightning-val": [lightning_validation(*case) for case in trainers.VALIDATIONS],
    "lightning-val-of-one": lightning_validation(2, 1, [0]),
    "idle": idle_rank(),
    "trainer-tp": with_tensor_parallel_trainer(),
    "trl": [with_trl(*case) for case in fine_tuning.ON_TWO_RANKS],
    "global": with_global_batch(),
    "fsdp2": sharded_losses(with_fsdp2),
}
# `make test` installs it apart, as accelerate would otherwise import it in every test.
apart = Path(sys.prefix, "deepspeed")
sys.path.append(str(apart))
os.environ["PATH"] += f"{os.pathsep}{apart / 'bin'}"
if importlib.util.find_spec("deepspeed"):
    results["deepspeed"] = sharded_losses(with_deepspeed)
(out / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
dist.destroy_process_group()
