"""The provider, with megatron-core's own ranks, batch size schedule and datasets.

`pretrain()` is not in that package, so its arguments are given here.
"""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from megatron.core import mpu
from megatron.core import num_microbatches_calculator as calculator

import shardfeed as sf
from shardfeed.integrations.megatron import provider
from support.pretraining import END, LENGTH, write_config

ARGUMENTS = {
    "dataloader_type": "external",
    "seq_length": LENGTH,
    "micro_batch_size": 2,
    "global_batch_size": 8,
    "iteration": 0,
    "consumed_valid_samples": 0,
    "eval_iters": 1,
    "save": None,
    "load": None,
    "virtual_pipeline_model_parallel_size": None,
    "dataloader_inter_document_masking": True,
    "create_attention_mask_in_dataloader": False,
    "reset_attention_mask": False,
    "reset_position_ids": False,
    "eod_mask_loss": False,
}


@pytest.fixture
def provide(tmp_path, monkeypatch):
    config = write_config(tmp_path)

    def provide(options=None, rank=0, ranks=1, ramp=None, **arguments):
        args = provide.args = SimpleNamespace(**ARGUMENTS | arguments)
        tokenizer = SimpleNamespace(eod=END)
        module = SimpleNamespace(get_args=lambda: args, get_tokenizer=lambda: tokenizer)
        monkeypatch.setitem(sys.modules, "megatron.training", module)
        monkeypatch.setattr(mpu, "get_data_parallel_rank", lambda: rank)
        monkeypatch.setattr(mpu, "get_data_parallel_world_size", lambda: ranks)
        sizes = args.global_batch_size, args.micro_batch_size, ranks
        calculator.reconfigure_num_microbatches_calculator(rank, ramp, *sizes)
        return provider(config, **options or {})(None)

    yield provide
    calculator.destroy_num_microbatches_calculator()


def update(batches):
    steps = [next(batches) for _ in range(calculator.get_num_microbatches())]
    return sorted(row for step in steps for row in step["tokens"].tolist())


def test_bounds_are_given_for_each_row(provide):
    batch = next(provide(micro_batch_size=8)[0])
    assert batch["cu_seqlens"].dtype == batch["max_seqlen"].dtype == torch.int32
    for row, tokens in enumerate(batch["tokens"].numpy()):
        bounds = sorted({0, *(np.flatnonzero(tokens == END) + 1), LENGTH})
        padded = bounds + [LENGTH] * (batch["cu_seqlens"].shape[1] - len(bounds))
        assert batch["cu_seqlens"][row].tolist() == padded
        assert batch["max_seqlen"][row] == np.diff(bounds).max()
        assert batch["position_ids"][row].tolist() == [n for d in np.diff(bounds) for n in range(d)]
        scored = (tokens != END) & (tokens != 0)
        assert batch["loss_mask"][row].tolist() == scored.tolist()
        assert batch["labels"][row].tolist() == (np.roll(tokens, -1) * scored).tolist()


@pytest.mark.filterwarnings("ignore:.*drops")
@pytest.mark.parametrize("reset", [False, True])
def test_masks_of_windows_are_those_of_megatrons_dataset(provide, reset):
    from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids as theirs

    flags = dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], reset)
    batches = provide(
        {"view": "windows"},
        dataloader_inter_document_masking=False,
        create_attention_mask_in_dataloader=True,
        **flags,
    )[0]
    for batch in (next(batches) for _ in range(16)):
        for row, tokens in enumerate(batch["tokens"]):
            expected = theirs(tokens, END, reset, reset, reset, True)
            keys = ("attention_mask", "loss_mask", "position_ids")
            assert all(map(torch.equal, (batch[key][row] for key in keys), expected))


def test_a_ramp_and_a_resume_on_two_ranks_keep_each_updates_rows(provide, tmp_path):
    ramp, consumed, updates = [4, 4, 8], 0, []
    train = provide(ramp=ramp, save=str(tmp_path))[0]
    for iteration in range(6):
        calculator.update_num_microbatches(consumed)
        if iteration == 3:
            file = tmp_path / "dataloader/iter_0000003/mp_rank_00/train_dataloader_dprank000.pt"
            file.parent.mkdir(parents=True)
            torch.save({"dataloader_state_dict": train.save_state()}, file)
        updates.append(update(train))
        consumed += len(updates[-1])
    assert provide.args.dataloader_save == str(tmp_path / "dataloader")
    plain = sf.load(tmp_path / "data.yaml", seq_len=LENGTH, batch_size=consumed).batch(0)
    ends = np.cumsum([4, 4, 8, 8, 8])
    assert updates == [sorted(rows.tolist()) for rows in np.split(plain["input_ids"], ends)]

    resuming = {"ranks": 2, "micro_batch_size": 1, "iteration": 3, "load": str(tmp_path)}
    halves = [update(provide(rank=rank, **resuming)[0]) for rank in (0, 1)]
    assert sorted(halves[0] + halves[1]) == updates[3]
    with pytest.raises(sf.StateError, match="seed"):
        provide({"seed": 1}, **resuming)


def test_a_checkpoint_without_a_state_needs_restart(provide, tmp_path):
    resuming = {"iteration": 3, "load": str(tmp_path)}
    with pytest.raises(sf.StateError, match="restart=True"):
        provide(**resuming)
    assert update(provide({"restart": True}, **resuming)[0]) == update(provide()[0])


def test_validation_is_whole_and_goes_on_after_a_resume(provide, tmp_path):
    _, valid, test = provide()
    ids = np.fromfile(tmp_path / "data/val.bin", np.uint16)
    assert test is None
    assert sum(batch["loss_mask"].sum() for batch in valid) == (ids != END).sum()
    taken = [next(valid)["tokens"].tolist() for _ in range(2 * len(valid) + 1)]
    assert taken[: len(valid) + 1] == taken[len(valid) :]
    resumed = provide(consumed_valid_samples=2 * (len(valid) + 1))[1]
    assert next(resumed)["tokens"].tolist() == taken[1]


@pytest.mark.parametrize(
    ("options", "arguments", "named"),
    [
        ({}, {"dataloader_type": "single"}, "--dataloader-type"),
        ({}, {"dataloader_inter_document_masking": False}, "--dataloader-inter-document-masking"),
        ({}, {"save": "x", "virtual_pipeline_model_parallel_size": 2}, "virtual"),
        ({"global_batch_size": {0: 8, 16: 16}}, {}, "global_batch_size"),
        ({"seq_len": 16}, {}, "seq_len"),
        ({"global_batch_size": 16}, {}, "global_batch_size"),
    ],
)
def test_what_would_train_wrongly_is_refused(provide, options, arguments, named):
    with pytest.raises(sf.ConfigError, match=named):
        provide(options, **arguments)
