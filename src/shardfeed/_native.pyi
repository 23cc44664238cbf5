"""Whole-batch kernels. Private."""

from collections.abc import Callable, Sequence
from typing import Annotated

import numpy
from numpy.typing import NDArray


def available_isas() -> list[str]:
    """This machine's instruction sets, best first."""

def use_isa(name: str) -> None:
    """Make every kernel use this instruction set."""

def map_file(path: str) -> Annotated[NDArray[numpy.uint8], dict(shape=(None,), writable=False)]:
    """A file's bytes, mapped read-only."""

def copy_pieces(sources: Sequence[str | bytes], source: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], offset: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], size: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], out: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')], target: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
    """
    Copy pieces of files and of bytes into out. Returns the files that failed.
    """

class FileTable:
    """Files, as they were when the data was opened."""

    def __init__(self, paths: Sequence[str], sizes: Sequence[int], mtimes_ns: Sequence[int]) -> None: ...

class Ranges:
    """
    Byte ranges of a table's files. Where staged_at[i] is not negative, range i is taken from that place in staged instead.
    """

    def __init__(self, table: FileTable, file: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], offset: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], size: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], staged: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)] | None = None, staged_at: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)] | None = None, clustered: bool = False) -> None: ...

class Job:
    """The reading of one batch."""

    def wait(self) -> None:
        """Finish the job, here if no worker has begun it, and raise its error."""

    @property
    def done(self) -> bool: ...

    @property
    def succeeded(self) -> bool: ...

    @property
    def used(self) -> int:
        """The batch's tokens or frames, padding aside."""

    @property
    def capacity(self) -> int:
        """The batch's tokens or frames, padding included."""

class Workers:
    """Threads that run jobs and never take the GIL."""

    def __init__(self, threads: int) -> None: ...

    def submit(self, job: Job) -> None: ...

    def close(self) -> None: ...

class GatherSpec:
    """What is the same for all token batches of a loader."""

    def __init__(self, seq_len: int, rules: Annotated[NDArray[numpy.int64], dict(shape=(None, 11), order='C', device='cpu', writable=False)], tables: Sequence[Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]], segments: Sequence[int], outputs: Sequence[str], counts_targets: bool) -> None: ...

    def layout(self, rows: int) -> tuple[int, dict[str, int]]:
        """A batch's size and its arrays' offsets, in bytes."""

class GatherPlan:
    """The pieces that make up the rows of some batches."""

    def __init__(self, spec: GatherSpec, ranges: Ranges, placed: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], first_piece: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], source_ids: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], sample_ids: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> None: ...

class GatherJob(Job):
    """Fills a buffer with a plan's rows."""

    def __init__(self, plan: GatherPlan, begin: int, end: int, buffer: object) -> None: ...

    @property
    def num_sequences(self) -> int: ...

    @property
    def max_seqlen(self) -> int: ...

    @property
    def num_targets(self) -> int: ...

class ScanJob(Job):
    """Finds one id in ranges of tokens."""

    def __init__(self, ranges: Ranges, width: int, is_signed: bool, id: int) -> None: ...

    def places(self) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
        """Where the id is, in the ranges laid end to end."""

class Packer:
    """Packs a stream's pieces into rows. For one thread."""

    def __init__(self, seq_len: int, window: int) -> None: ...

    def add(self, stored: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
        """
        The rows that are now final: their sizes, and their pieces' positions and lengths.
        """

    def finish(self) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
        """The remaining rows."""

LANES: int = 64

def shuffled_samples(source: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], drawn: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], sizes: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], blocks: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], keys: Annotated[NDArray[numpy.uint64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
    """The sample that each source gives after it has given so many."""

def draw_evenly(weights: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], children: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], positions: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
    """The source at each position, and how many samples it gave before."""

def draw_greedily(shares: Annotated[NDArray[numpy.float64], dict(shape=(None,), order='C', device='cpu', writable=False)], counts: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], positions: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], stop: int) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
    """
    Like draw_evenly by Megatron's rule, from counts on. Also gives the counts at stop.
    """

def batch_by_width(widths: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], identities: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], budget: int, most_rows: int) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
    """The items in the order of their batches, and the batches' bounds."""

LONGEST_MEL_HEADER: int = 4096

FRAME_MAJOR: int = 16

def mel_header(head: bytes, size: int) -> tuple:
    """
    ((offset, bands, frames, layout), fault) of a .npy file that starts with head.
    """

def scan_mel_tar(table: FileTable, with_sides: bool) -> tuple:
    """
    (keys, headers, faults, side names, side contents) of a table's one file.
    """

def scan_mel_tar_through(read: Callable[[int, int], bytes], path: str, size: int, with_sides: bool) -> tuple:
    """
    The same, where read(offset, size) gives at least that many bytes of the tar.
    """

def take_strings(ends: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], bytes: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)], rows: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> list[str]:
    """Some strings of a column."""

def hash_strings(ends: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], bytes: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)], rows: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> Annotated[NDArray[numpy.uint64], dict(shape=(None,))]:
    """A hash of some strings of a column, the same in every release."""

class MelJob(Job):
    """
    Fills out with preface, then with count ranges from begin as padded spectrograms. A row is (layout, frames kept, normalisation).
    """

    def __init__(self, ranges: Ranges, rows: object, begin: int, count: int, bands: int, width: int, value_size: int, names: bytes, preface: object, out: object) -> None: ...
