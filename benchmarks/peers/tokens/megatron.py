"""Megatron-Core's GPTDataset, with no attention mask and its indexes cached."""

import itertools
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.datasets.utils import Split
from token_data import EOS
from torch.utils.data import DataLoader

from peers import Batch, Job, Loop, grid, processes
from peers.tokens import rows_at_once, shards

SETTINGS = [
    *grid(grouped=[False, True], workers=[0], mmap=[True]),
    {"grouped": True, "workers": 2, "mmap": True},
    {"grouped": False, "workers": 0, "mmap": False},
]

TOKENIZER = SimpleNamespace(eod=EOS, vocab_size=EOS + 1, unique_identifiers={})


def convert(job: Job) -> None:
    builder = IndexedDatasetBuilder(str(job.folder / "tokens.bin"), np.uint16)
    for shard in shards(job):
        for document in np.split(shard, np.flatnonzero(shard == EOS) + 1)[:-1]:
            builder.add_document(document, [len(document)])
    builder.finalize(str(job.folder / "tokens.idx"))
    dataset(job, positions=False, mmap=True)  # builds the indexes


def dataset(job: Job, positions: bool, mmap: bool) -> GPTDataset:
    prefix = str(job.folder / "tokens")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=job.seq_len,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=str(job.folder / "cache"),
        mmap_bin_files=mmap,
        tokenizer=TOKENIZER,
        reset_position_ids=positions,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    stored = GPTDataset.build_low_level_dataset(prefix, config)
    documents = np.arange(len(stored), dtype=np.int32)
    return GPTDataset(stored, prefix, documents, None, Split.train, config)


def start(
    job: Job, state: int | None, grouped: bool, workers: int, mmap: bool, positions: bool = False
) -> Loop:
    data, size = dataset(job, positions, mmap), rows_at_once(job, grouped)
    keys = {"input_ids": "tokens", "targets": "labels"}
    keys |= {"position_ids": "position_ids"} if positions else {}

    def collate(samples: list[dict]) -> Batch:
        return {key: torch.stack([sample[own] for sample in samples]) for key, own in keys.items()}

    def cut(groups: Iterable[Batch]) -> Iterator[Batch]:
        for group in groups:
            for parts in zip(*(value.split(job.rows) for value in group.values()), strict=True):
                yield dict(zip(group, parts, strict=True))

    # The dataset is shuffled already. Megatron's samplers count up from the samples consumed.
    sampler = (index % len(data) for index in itertools.count((state or 0) * job.rows))
    loader = DataLoader(data, size, sampler=sampler, collate_fn=collate, **processes(workers))
    return Loop(cut(loader) if grouped else iter(loader), lambda taken: taken)
