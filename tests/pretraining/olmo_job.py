"""Trains in OLMo-core's own Trainer, and writes what each rank saw.

Usage: olmo_job.py CONFIG FOLDER STEPS MICRO_BATCH_ROWS
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.distributed.utils import get_rank
from olmo_core.nn.attention.backend import TorchAttentionBackend
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import (
    Duration,
    TrainerConfig,
    callbacks,
    prepare_training_environment,
    teardown_training_environment,
)
from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModuleConfig

from shardfeed.integrations.olmo import OlmoDataLoader, OlmoEvaluator
from support.pretraining import LENGTH, VOCABULARY, attend_within, reference_losses


def attend(self, qkv, cu_doc_lens=None, **kwargs):
    rows, length = qkv[0].shape[:2]
    bounds = torch.arange(rows + 1) * length if cu_doc_lens is None else cu_doc_lens
    return attend_within(*(x.flatten(0, 1) for x in qkv), bounds).unflatten(0, (rows, length))


@dataclass
class Record(callbacks.Callback):
    seen: dict = field(default_factory=lambda: {"rows": {}, "loss": {}, "val": {}})

    def pre_step(self, batch):
        self.seen["rows"][self.step] = batch["input_ids"].tolist()
        if self.step == 3:
            with torch.no_grad():
                self.seen |= reference_losses(
                    lambda ids: self.trainer.train_module.model(ids[None])[0],
                    batch["input_ids"],
                    batch["labels"],
                )

    def log_metrics(self, step, metrics):
        for name, key in {"loss": "train/CE loss", "val": "eval/val/CE loss"}.items():
            if key in metrics:
                self.seen[name][step] = metrics[key]


config, folder, steps, rows = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
TorchAttentionBackend.forward = attend
prepare_training_environment(seed=0, backend="gloo")
model = TransformerConfig.llama_like(
    d_model=16, vocab_size=VOCABULARY, n_layers=1, n_heads=2, init_std=0.3
).build(init_device="meta")
sharded = TransformerDataParallelConfig(name=DataParallelType.fsdp, reduce_dtype=DType.float32)
module = TransformerTrainModuleConfig(
    rank_microbatch_size=rows * LENGTH,
    max_sequence_length=LENGTH,
    optim=AdamWConfig(lr=0.01),
    dp_config=sharded if torch.distributed.get_world_size() > 1 else None,
).build(model)
forward = module.model_forward


def forward_over_all_ranks(*args, loss_div_factor=None, **kwargs):
    """OLMo-core averages each rank's tokens apart, which would make losses differ by layout."""
    if loss_div_factor is not None:
        loss_div_factor = loss_div_factor / torch.distributed.get_world_size()
        torch.distributed.all_reduce(loss_div_factor)
    return forward(*args, loss_div_factor=loss_div_factor, **kwargs)


module.model_forward = forward_over_all_ranks
place = {"sequence_length": LENGTH, "dp_process_group": module.dp_process_group}
loader = OlmoDataLoader(config, global_batch_size=4 * LENGTH, **place)
ramp = callbacks.BatchSizeSchedulerCallback(
    batch_sizes=[4 * LENGTH, 8 * LENGTH], schedule=[Duration.steps(0), Duration.steps(2)]
)
evaluation = callbacks.EvaluatorCallback(
    evaluators=[OlmoEvaluator(config, batch_size=rows, **place)], eval_interval=4
)
record = Record()
TrainerConfig(
    save_folder=str(folder / "checkpoints"),
    save_overwrite=True,
    max_duration=Duration.steps(steps),
    metrics_collect_interval=1,
    async_bookkeeping=False,
    callbacks={
        "checkpointer": callbacks.CheckpointerCallback(
            save_interval=3, save_async=False, pre_train_checkpoint=False, max_checkpoints=None
        ),
        "ramp": ramp,
        "evaluation": evaluation,
        "record": record,
    },
).build(module, loader).fit()
(folder / f"seen{get_rank()}.json").write_text(json.dumps(record.seen))
teardown_training_environment()
