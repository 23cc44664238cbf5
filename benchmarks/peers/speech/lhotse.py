"""Lhotse: uncompressed NumPy features, and its dynamic bucketing sampler."""

import io
import itertools
import tarfile
from collections.abc import Iterator

import lhotse
import numpy as np
import pyarrow.parquet as pq
from lhotse.dataset import DynamicBucketingSampler, PrecomputedFeatures
from speech import BUDGET
from torch.utils.data import DataLoader, Dataset

from peers import Batch, Job, Loop, grid, processes
from peers.speech import Utterance, collate, load_tokenizer

SETTINGS = [
    *grid(workers=[0, 1, 2], reader=["load_features"], lazy=[False]),
    {"workers": 2, "reader": "load_features", "lazy": True},
    {"workers": 2, "reader": "PrecomputedFeatures", "lazy": False},
]


def convert(job: Job) -> None:
    rows = pq.read_table(job.corpus / "manifest.parquet").to_pylist()
    transcripts = {row["segment_id"]: row["transcript"] for row in rows}
    with (
        lhotse.NumpyFilesWriter(job.folder / "features") as store,
        lhotse.CutSet.open_writer(job.folder / "cuts.jsonl") as manifest,
    ):
        for name, mel in spectrograms(job):
            seconds = mel.shape[1] / 100
            features = lhotse.Features(
                type="fbank",
                num_frames=mel.shape[1],
                num_features=len(mel),
                frame_shift=0.01,
                sampling_rate=16000,
                start=0,
                duration=seconds,
                storage_type=store.name,
                storage_path=store.storage_path,
                storage_key=store.write(name, mel.T),  # column-major, so never transposed in memory
            )
            said = lhotse.SupervisionSegment(name, name, 0, seconds, text=transcripts[name])
            manifest.write(lhotse.MonoCut(name, 0, seconds, 0, [said], features))


def spectrograms(job: Job) -> Iterator[tuple[str, np.ndarray]]:
    for path in sorted(job.corpus.glob("*.tar")):
        with tarfile.open(path) as tar:
            for member in tar:
                if member.name.endswith(".mel.npy"):
                    mel = np.load(io.BytesIO(tar.extractfile(member).read()))
                    yield member.name.removesuffix(".mel.npy"), mel


class Batches(Dataset):
    def __init__(self, job: Job, reader: str) -> None:
        self.tokenizer, self.reader = load_tokenizer(job), reader

    def __getitem__(self, cuts: lhotse.CutSet) -> Batch:
        if self.reader == "load_features":
            mels = [cut.load_features().T for cut in cuts]
        else:
            padded, lengths = PrecomputedFeatures()(cuts)
            mels = [own[:frames].numpy().T for own, frames in zip(padded, lengths, strict=True)]
        pairs = zip(cuts, mels, strict=True)
        return collate(
            [Utterance(c.id, m, c.supervisions[0].text) for c, m in pairs], self.tokenizer
        )


def start(job: Job, state: dict | None, workers: int, reader: str, lazy: bool) -> Loop:
    cuts = lhotse.load_manifest_lazy(job.folder / "cuts.jsonl")
    sampler = DynamicBucketingSampler(
        cuts if lazy else cuts.to_eager(), max_duration=BUDGET / 100, num_buckets=30, shuffle=True
    )
    if state:
        sampler.load_state_dict(state)

    def epochs() -> Iterator[lhotse.CutSet]:  # one stream, so that the workers never run dry
        for epoch in itertools.count(sampler.epoch + 1):
            yield from sampler
            sampler.set_epoch(epoch)

    loader = DataLoader(Batches(job, reader), None, sampler=epochs(), **processes(workers))
    return Loop(iter(loader), lambda taken: sampler.state_dict())
