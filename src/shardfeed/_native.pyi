"""Whole-batch kernels. Private."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy
from numpy.typing import NDArray

import shardfeed


def available_isas() -> list[str]:
    """This machine's instruction sets, best first."""

def use_isa(name: str) -> None:
    """Make every kernel use this instruction set."""

class BufferLender:
    """Lends uint8 arrays. Each comes back when the last view of it dies."""

    def __init__(self, allocate: Callable, needed: int, spare_bytes: int) -> None: ...

    def take(self, size: int) -> numpy.ndarray: ...

    def release(self) -> None:
        """Keep nothing. What is lent is freed when it dies."""

def map_file(path: str) -> Annotated[NDArray[numpy.uint8], dict(shape=(None,), writable=False)]:
    """A file's bytes, mapped read-only."""

class KeptMappings:
    """What copy_pieces mapped last. For one thread."""

    def __init__(self) -> None: ...

def copy_pieces(sources: Sequence[str | bytes], source: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], offset: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], size: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], out: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')], target: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], kept: KeptMappings | None = None) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
    """
    Copy pieces of files and of bytes into out. Returns the files that failed.
    """

def unpack_hybrid(data: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)], width: int, skip: int, counted: int, out: Annotated[NDArray[numpy.uint32], dict(shape=(None,), order='C', device='cpu')]) -> int:
    """
    Fill out with Parquet's packed values after skip. Counts those passed over.
    """

class FileTable:
    """Files, as they were when the data was opened."""

    def __init__(self, paths: Sequence[str], sizes: Sequence[int], mtimes_ns: Sequence[int], after: FileTable | None = None) -> None: ...

    def set_mtime(self, file: int, mtime_ns: int) -> None: ...

class Ranges:
    """
    Byte ranges of a table's files. Where staged_at[i] is not negative, range i is taken from that place in staged instead.
    """

    def __init__(self, table: FileTable, file: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], offset: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], size: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], staged: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)] | None = None, staged_at: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)] | None = None, clustered: bool = False) -> None: ...

    def __len__(self) -> int: ...

    def read(self, i: int) -> bytes:
        """The bytes of range i. Any thread may call it."""

def exit_with_parent(parent: int) -> None:
    """End this process once the process `parent` is no longer its parent."""

class Job:
    """The reading of one batch."""

    def wait(self) -> None:
        """Finish the job, here if no worker has begun it, and raise its error."""

    @property
    def done(self) -> bool: ...

    @property
    def succeeded(self) -> bool: ...

    @property
    def bad_rows(self) -> list:
        """A (row, message) for each sample that is unusable."""

    @property
    def used(self) -> int:
        """The batch's tokens or frames, padding aside."""

    @property
    def capacity(self) -> int:
        """The batch's tokens or frames, padding included."""

    @property
    def excluded(self) -> int:
        """The tokens or utterances that exclude() has hidden."""

    @excluded.setter
    def excluded(self, arg: int, /) -> None: ...

class Workers:
    """Threads that run jobs and never take the GIL."""

    def __init__(self, threads: int) -> None: ...

    def submit(self, job: Job) -> None: ...

    def close(self) -> None: ...

class BatchFormat:
    """
    What token batches hold. `fields` maps each key to a field's name, and `columns` to the dtype of a stored column's entries.
    """

    def __init__(self, seq_len: int, row_length: int, segments: Sequence[int], fields: dict, columns: dict, *, has_pairs: bool = False, pair_halves: bool = False, pads_left: bool = False) -> None: ...

    def size(self, samples: int, width: int) -> int:
        """The bytes that a batch's buffer needs."""

class GatherSpec:
    """How a loader's token sources are read."""

    def __init__(self, format: BatchFormat, sources: Annotated[NDArray[numpy.int64], dict(shape=(None, 10), order='C', device='cpu', writable=False)], shards: Annotated[NDArray[numpy.int64], dict(shape=(None, 7), order='C', device='cpu', writable=False)], paths: Sequence[str], tables: Sequence[Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]]) -> None: ...

class GatherPlan:
    """The pieces that make up some batches' samples."""

    def __init__(self, spec: GatherSpec, ranges: Ranges, shard: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], start: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], placed: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], first_range: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], first_piece: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], source: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], source_ids: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], sample_ids: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], seeds: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], parts: Annotated[NDArray[numpy.int64], dict(shape=(None, 3), order='C', device='cpu', writable=False)] | None = None, scores_fillers: bool = False) -> None: ...

class GatherJob(Job):
    """Fills a buffer with a plan's samples."""

    def __init__(self, plan: GatherPlan, begin: int, end: int, allocate: Callable, width: int) -> None: ...

    def batch(self) -> dict[str, Any]:
        """The finished job's fields, over its buffer."""

class GatherBundle(Job):
    """Fills a buffer with several batches."""

    def __init__(self, plan: GatherPlan, bounds: Sequence[int], allocate: Callable) -> None: ...

    def batches(self, wrap: object | None = None) -> list[tuple[dict[str, Any], int, int, int]]:
        """
        Each finished batch, with `wrap` applied to its arrays, and its `used`, `capacity` and `excluded`.
        """

class AssembleJob(Job):
    """Fills a buffer with the given samples."""

    def __init__(self, format: BatchFormat, allocate: Callable, input_ids: Annotated[NDArray[numpy.int64], dict(shape=(None, None), order='C', device='cpu', writable=False)], targets: Annotated[NDArray[numpy.int64], dict(shape=(None, None), order='C', device='cpu', writable=False)], attention_mask: Annotated[NDArray[numpy.int64], dict(shape=(None, None), order='C', device='cpu', writable=False)], document_ids: Annotated[NDArray[numpy.int64], dict(shape=(None, None), order='C', device='cpu', writable=False)], source_ids: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], sample_ids: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], seeds: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], bad: Annotated[NDArray[numpy.bool_], dict(shape=(None,), order='C', device='cpu', writable=False)], hidden: Annotated[NDArray[numpy.bool_], dict(shape=(None,), order='C', device='cpu', writable=False)], branch_ids: Annotated[NDArray[numpy.int64], dict(shape=(None, None), order='C', device='cpu', writable=False)] | None = None) -> None: ...

    def batch(self) -> dict[str, Any]:
        """The finished job's fields, over its buffer."""

class ScanJob(Job):
    """Finds one id in ranges of tokens."""

    def __init__(self, ranges: Ranges, width: int, is_signed: bool, id: int) -> None: ...

    def places(self) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
        """Where the id is, in the ranges laid end to end."""

class PackingRules:
    """How documents are cut and packed into rows."""

    def __init__(self, seq_len: int, group_tokens: int, multiple: int, most_pieces: int, splits: bool) -> None: ...

    def group_start(self, positions: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], lengths: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], enough: int) -> tuple[int, int, int]:
        """
        The first group with enough pieces before it, or the last: those, its document and its token in that.
        """

class PackingGroups:
    """Consecutive groups. For one thread."""

    def __init__(self, rules: PackingRules, positions: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], lengths: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], pieces: int) -> None: ...

    def fit(self, positions: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], lengths: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
        """
        Takes the pieces carried into the first group, and gives those out of the last.
        """

    def rows(self) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
        """The rows' sizes, and their pieces' positions and lengths."""

LANES: int = 64

LAG_BITS: int = 32

def lane_in_turn(turn: int) -> int:
    """
    The lane that comes so many turns into a step's deal, and the other way round.
    """

def shuffled_samples(source: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], drawn: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], sizes: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], blocks: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], keys: Annotated[NDArray[numpy.uint64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
    """The sample that each source gives after it has given so many."""

def draws_of_sample(sample: int, passes: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], size: int, block: int, key: int) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
    """
    The inverse of shuffled_samples: the count at which each pass gives it.
    """

def draw_evenly(weights: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], children: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], positions: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
    """The source at each position, and how many samples it gave before."""

def count_evenly(weights: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], children: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], position: int) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
    """How many samples each source gives before a position."""

def place_evenly(weights: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], children: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], source: int, drawn: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
    """
    The inverse of draw_evenly: where a source is drawn after it has given so many.
    """

def deal_evenly(weights: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], children: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], sizes: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], offsets: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], bounds: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], first: int, rows: int) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
    """
    For each step between two bounds, the positions of one slice in the order by lane.
    """

def share_out(weights: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], lags: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], limits: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], total: int, counts: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> Annotated[NDArray[numpy.int64], dict(shape=(None,))]:
    """The counts, raised to a total in favour of the sources that lag most."""

def draw_greedily(shares: Annotated[NDArray[numpy.float64], dict(shape=(None,), order='C', device='cpu', writable=False)], counts: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], positions: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], stop: int) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
    """
    Like draw_evenly by Megatron's rule, from counts on. Also gives the counts at stop.
    """

def batch_by_width(widths: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], rooms: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], identities: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> tuple[Annotated[NDArray[numpy.int64], dict(shape=(None,))], Annotated[NDArray[numpy.int64], dict(shape=(None,))]]:
    """The items in the order of their batches, and the batches' bounds."""

class BrokenTar(shardfeed.DataError):
    pass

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

def list_tar(table: FileTable, with_sides: bool) -> tuple:
    """(names, offsets and sizes, side contents) of a table's one file."""

def list_tar_through(read: Callable[[int, int], bytes], path: str, size: int, with_sides: bool) -> tuple:
    """The same, through read(offset, size)."""

def take_strings(ends: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], bytes: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)], rows: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> list[str]:
    """Some strings of a column."""

def hash_strings(ends: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], bytes: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)], rows: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> Annotated[NDArray[numpy.uint64], dict(shape=(None,))]:
    """A hash of some strings of a column, the same in every release."""

class AudioError(ValueError):
    pass

class UnsupportedAudio(Exception):
    pass

class AudioLibraries:
    """libsndfile and soxr, by the addresses of their functions."""

    def __init__(self, address_of: Callable) -> None: ...

    def probe(self, read: Callable, size: int) -> tuple:
        """
        (rate, channels, samples) of a file whose bytes read(offset, size) gives.
        """

    def decode(self, read: Callable, size: int, start: float, duration: float, channel: int, longest: float) -> tuple:
        """
        (samples, rate). A negative duration is all. See Mixer for the channel.
        """

def check_decoded(samples: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], rate: int, start: float, duration: float, longest: float) -> None:
    """
    The checks of AudioLibraries.decode, for samples that come from elsewhere.
    """

class Mixer:
    """Makes one channel of several; see audio/decode.h."""

    def __init__(self, channel: int) -> None: ...

    def mix(self, block: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu', writable=False)]) -> Annotated[NDArray[numpy.float32], dict(shape=(None,))]:
        """The mix of [samples, channels]."""

    @property
    def replacement(self) -> int | None:
        """The channel to decode instead, if the averaged ones have cancelled."""

class LogMel:
    """Log-mel spectrograms of 16 kHz audio by one recipe."""

    def __init__(self, style: str, window: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], filters: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu', writable=False)], dither: float) -> None: ...

    def __call__(self, samples: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> Annotated[NDArray[numpy.float32], dict(shape=(None,))]:
        """The values of [bands, frames], flat."""

ENCODED_AUDIO: int = 0

LEFT_TO_PYTHON: int = -1

def add_noise(samples: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu')], noise: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], level: float) -> None:
    """Add noise whose RMS is level times that of the samples, in place."""

def add_room(samples: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu')], response: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> None:
    """Convolve with an impulse response, in place; see speech/room.h."""

def narrow_lines(memory: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')], lines: int, size: int, new_size: int) -> None:
    """
    Cut each line of size bytes down to new_size, in place, and close the gaps.
    """

class Treatment:
    """A source's features, normalisation and masks."""

    def __init__(self, bands: int, features: LogMel | None, normalization: int, mean: Sequence[float], deviation: Sequence[float], time_masks: int, time_mask_share: float, band_masks: int, band_mask_width: int, frame_major: bool = False, padding: float = 0.0, zero_tail: bool = False) -> None: ...

    def write(self, values: Annotated[NDArray[numpy.float32], dict(order='C', device='cpu', writable=False)], seed: int, kept: int, out: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu')]) -> int:
        """
        Write samples or a spectrogram as one row. Returns its length, or 0 if it is bad.
        """

class SpeechRows:
    """The rows of many batches; see speech/batch.h."""

    def __init__(self, ranges: Ranges, clips: object, starts: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], stride: int, treatments: tuple, libraries: AudioLibraries | None, audio: object | None) -> None: ...

class SpeechJob(Job):
    """Fills out with preface, then with rows as spectrograms or waveforms."""

    def __init__(self, rows: SpeechRows, begin: int, end: int, bands: int, width: int, value_size: int, names: bytes, preface: object, out: object) -> None: ...

    @property
    def lengths(self) -> list[int]:
        """Each row's length, or 0 if it could not be made."""

    @property
    def clip_lengths(self) -> list[int]:
        """Each clip's samples or stored frames, or 0 if it was not read."""
