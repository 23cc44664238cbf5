"""The token contenders. Each gives int64 `input_ids` and `targets`, from uint16 shards."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from peers import Batch, Contender, Job

OURS = Contender('shardfeed, "lm"', "tokens.shardfeed", "shardfeed", (("fields", "lm"),))
OURS_PACKED = OURS._replace(name='shardfeed, "packed"', options=(("fields", "packed"),))
MEGATRON = Contender("Megatron-Core", "tokens.megatron", "megatron-core")
MEGATRON_PACKED = MEGATRON._replace(
    name="Megatron-Core, position ids", options=(("positions", True),)
)
DATASETS = Contender("Hugging Face datasets", "tokens.datasets", "datasets")
LITDATA = Contender("LitData", "tokens.litdata", "litdata")
STREAMING = Contender("Mosaic Streaming", "tokens.streaming", "mosaicml-streaming")
ZEPHON = Contender("Zephon", "tokens.zephon", "zephon", files_of=LITDATA.module)
PEERS = [
    DATASETS,
    LITDATA,
    Contender("Grain, ArrayRecord", "tokens.grain", "grain"),
    Contender("Grain, memory map", "tokens.grain_mapped", "grain"),
    STREAMING,
    ZEPHON,
    MEGATRON,
    MEGATRON_PACKED,
]


def _on_files_of(peer: Contender, format: str, **options: str) -> Contender:
    module, settings = "tokens.shardfeed_on_theirs", tuple(options.items())
    return Contender(f"shardfeed on {format}", module, "shardfeed", settings, peer.module)


_ON_LITDATA = _on_files_of(LITDATA, "LitData", view="rows")
# Each peer, and shardfeed on the very files that the peer reads.
ON_THEIR_FILES = {
    DATASETS: _on_files_of(DATASETS, "Arrow", view="rows", column="ids"),
    LITDATA: _ON_LITDATA,
    ZEPHON: _ON_LITDATA,
    STREAMING: _on_files_of(STREAMING, "MDS", view="rows", column="ids", dtype="uint16"),
    MEGATRON: _on_files_of(MEGATRON, "Megatron", view="windows"),
}
CONTENDERS = [OURS, OURS_PACKED, *PEERS, *dict.fromkeys(ON_THEIR_FILES.values())]

GROUP_TOKENS = 1 << 19  # what a grouped look-up fetches


def shards(job: Job) -> list[np.ndarray]:
    return [np.asarray(np.memmap(path, np.uint16, "r")) for path in sorted(job.corpus.iterdir())]


def windows(job: Job) -> list[np.ndarray]:
    """Each shard as rows of `seq_len + 1` tokens, each of which starts on the last one's end."""
    slide = np.lib.stride_tricks.sliding_window_view
    return [slide(shard, job.seq_len + 1)[:: job.seq_len] for shard in shards(job)]


def rows_at_once(job: Job, grouped: bool) -> int:
    """Fetching several batches at a call spreads the cost of the call, and of a worker's pipe."""
    return GROUP_TOKENS // job.seq_len if grouped else job.rows


def joined(rows: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(rows), np.uint16).reshape(len(rows), -1)


def widened(job: Job, fetched: Iterable[np.ndarray]) -> Iterator[Batch]:
    """Batches from stored rows, as cheaply as can be: one int64 array, and two views of it."""
    for rows in fetched:
        for first in range(0, len(rows) - job.rows + 1, job.rows):
            wide = rows[first : first + job.rows].astype(np.int64)
            yield {
                "input_ids": torch.from_numpy(wide[:, :-1]),
                "targets": torch.from_numpy(wide[:, 1:]),
            }
