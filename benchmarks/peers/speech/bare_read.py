"""No loader: the spectrograms are read in shuffled order into a small buffer, and dropped."""

import numpy as np
from speech import CORES, bare_read

from peers import Job, Loop, grid

SETTINGS = grid(threads=sorted({1, min(CORES, 4)}))


def start(job: Job, state: None, threads: int) -> Loop:
    epochs = iter(bare_read(job.corpus, threads), None)
    return Loop(({"mel_lengths": np.array(frames)} for frames in epochs), lambda taken: None)
