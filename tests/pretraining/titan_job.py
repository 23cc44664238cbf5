"""Trains in torchtitan's own Trainer, on one CPU rank, and writes what it saw.

Usage: titan_job.py CONFIG FOLDER
"""

import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed.pipelining
from tokenizers import Tokenizer, models

import shardfeed as sf
from support.pretraining import LENGTH, attend_within, reference_losses

# torchtitan is written for GPUs and a newer PyTorch. These stand in for what it would not use here.
torch.distributed.pipelining.analyze_pipeline_activation_liveness = None
torch.distributed.pipelining.PipelineStageInfo = None
sys.modules["renderers.client"] = MagicMock()
from torchtitan.tools import utils  # noqa: E402

utils.device_type, utils.device_module = "cpu", MagicMock()
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module.get_device_name.return_value = "CPU"
utils.device_module.get_device_properties().total_memory = 2**30
utils.device_module.memory_stats.return_value = defaultdict(int)

from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.validator import Validator  # noqa: E402
from torchtitan.distributed import utils as distributed  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.models.common.decoder import Decoder  # noqa: E402
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel  # noqa: E402

from shardfeed.integrations.torchtitan import TitanDataLoader  # noqa: E402

distributed.set_pg_timeouts = lambda **_: None
Decoder._apply_fsdp = lambda *_, **__: None  # one rank needs none
attention.varlen_attn = lambda q, k, v, bounds, *_, **__: attend_within(q, k, v, bounds)


def train(path, folder, rows):
    config = llama3_debugmodel(seq_len=LENGTH)
    config.model.layers = config.model.layers[:1]
    config.dump_folder, config.hf_assets_path = str(folder), str(folder.parent)
    config.activation_remat, config.debug.seed = None, 0
    config.training.steps, config.training.mixed_precision_param = 6, "float32"
    config.training.num_tokens_per_microbatch_per_dp_rank = rows * LENGTH
    config.training.num_tokens_per_train_step = 8 * LENGTH
    config.checkpointer = CheckpointManager.Config(interval=3, keep_latest_k=0)
    config.dataloader = TitanDataLoader.Config(path=path, max_num_documents=4 * rows)
    held_out = TitanDataLoader.Config(path=path, overrides={"split": "val"})
    config.validator = Validator.Config(dataloader=held_out, freq=4)

    trainer, seen = config.build(), {"rows": defaultdict(list), "loss": {}, "val": {}}
    engine, metrics = trainer.engine, trainer.metrics_processor
    forward_backward = engine.forward_backward

    def logits_of(ids):
        one = {"input": ids, "labels": ids, "positions": torch.arange(len(ids))}
        [model] = engine.model_parts
        ids, _, arguments, _ = model.preprocess_inputs(
            one, parallelism_context=engine.parallelism_context, parallelism=config.parallelism
        )
        hidden = model(ids, **arguments)
        return hidden if hidden.shape[-1] == config.model.vocab_size else model.lm_head(hidden)

    def recorded(microbatch_groups, **counts):
        batches = [group[0] for group in microbatch_groups]
        ids = torch.cat([one.input for one in batches]).view(-1, LENGTH)
        seen["rows"][engine.num_completed_steps + 1] = ids.tolist()
        if engine.num_completed_steps == 2:
            with torch.no_grad(), engine.parallelism_context.activate_spmd():
                labels = torch.cat([one.labels for one in batches]).view(-1, LENGTH)
                seen.update(reference_losses(logits_of, ids, labels))
        return forward_backward(microbatch_groups=microbatch_groups, **counts)

    engine.forward_backward = recorded
    metrics.log = lambda step, loss, *_, **__: seen["loss"].update({step: loss})
    metrics.log_validation = lambda loss, step, **_: seen["val"].update({step: loss})
    trainer.train()
    trainer.close()
    (folder / "seen0.json").write_text(json.dumps(seen | {"refused": dict(refusals(path))}))


def refusals(path):
    """What a loader says of each key that contradicts the trainer, which takes 2 rows a step."""
    for key, value in {"max_documents": 5, "global_batch_size": 8, "seq_len": 16}.items():
        config = TitanDataLoader.Config(path=path, overrides={key: value}, max_num_documents=8)
        sizes = {"max_context_length": LENGTH, "num_tokens_per_microbatch": 2 * LENGTH}
        try:
            loader = config.build(dp_world_size=1, dp_rank=0, tokenizer=None, **sizes)
            next(iter(loader))
            loader.state_dict()
        except sf.ConfigError as error:
            yield key, str(error)


path, folder = sys.argv[1], Path(sys.argv[2])
Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
train(path, folder / "whole", rows=4)
shutil.copytree(folder / "whole/checkpoint/step-3", folder / "resumed/checkpoint/step-3")
train(path, folder / "resumed", rows=2)
