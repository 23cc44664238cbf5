"""Grain over ArrayRecord, its own format, uncompressed and with one record a group."""

from collections.abc import Callable, Sequence

import grain
import numpy as np
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter

from peers import Job, Loop, grid
from peers.tokens import joined, rows_at_once, widened, windows

SETTINGS = [
    *grid(grouped=[False, True], threads=[0], workers=[0]),
    {"grouped": True, "threads": 2, "workers": 0},
    {"grouped": True, "threads": 0, "workers": 2},
]

flags.FLAGS.mark_as_parsed()


def convert(job: Job) -> None:
    for number, rows in enumerate(windows(job)):
        writer = ArrayRecordWriter(str(job.folder / str(number)), "group_size:1,uncompressed")
        for row in rows:
            writer.write(row.tobytes())
        writer.close()


def start(job: Job, state: dict | None, **settings: int) -> Loop:
    source = grain.sources.ArrayRecordDataSource(sorted(map(str, job.folder.iterdir())))
    return pipeline(job, state, source, joined, **settings)


def pipeline(
    job: Job,
    state: dict | None,
    source: Sequence,
    stack: Callable[[Sequence], np.ndarray],
    grouped: bool,
    threads: int,
    workers: int,
) -> Loop:
    data = grain.MapDataset.source(source).shuffle(seed=0).repeat(1 << 20)  # endless overflows len
    data = data.batch(rows_at_once(job, grouped), batch_fn=stack)
    data = data.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=4 * threads))
    if workers:
        data = data.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=4))
    fetched = iter(data)
    if state:
        fetched.set_state(state)
    return Loop(widened(job, fetched), lambda taken: fetched.get_state())
