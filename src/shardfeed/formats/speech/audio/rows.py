"""The rows that every layout's reader gives."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfeed.formats.speech.audio.clips import ALL_CHANNELS
from shardfeed.formats.speech.table_writer import OtherColumns, columns_of

TRANSCRIPT_KEYS = ("transcript", "transcription", "text", "sentence", "normalized_text")
LANGUAGE_KEYS = ("language", "lang", "locale", "source_lang")
UNPLACED = -1  # as the offset or the size of audio whose bytes are not yet known

_RECORDS_AT_A_TIME = 1 << 13


class DecodedCells(NamedTuple):
    """A compressed column of audio files: its name, and the bytes in each of its row groups."""

    column: str
    sizes: Sequence[int]


@dataclass(kw_only=True)
class AudioRows:
    """Some rows of one source, column by column. Times are in seconds, and NaN if not given.

    A row's audio lies at `ranges` in the source's own file, or else in the tar that `tars` names,
    or else in the loose file at `paths`.
    """

    ids: pa.Array  # null where the corpus gives none
    transcripts: pa.Array
    languages: pa.Array  # "" where the corpus gives none
    paths: pa.Array  # the audio as the corpus names it, as bytes
    starts: np.ndarray  # NaN for a whole file
    durations: np.ndarray
    channels: np.ndarray
    others: OtherColumns
    place: Callable[[int], str | None]  # where the corpus lists a row, for messages
    own_names: Mapping[str, str] = field(default_factory=dict)  # the table's names for ours
    faults: dict[int, str] = field(default_factory=dict)  # why a row is unusable, and the remedy
    marked: np.ndarray | None = None  # whether the corpus says to skip each row
    tars: pa.Array | None = None  # "" for a row that is in none
    ranges: np.ndarray | None = None  # [n, 2]: offset and size
    cells: DecodedCells | None = None  # if `ranges` lie in that column once it is decoded
    binding_durations: bool = False  # whether `prepare` cuts a longer file to its duration

    def __len__(self) -> int:
        return len(self.starts)

    def add_fault(self, rows: np.ndarray, cause: Callable[[int], str]) -> None:
        """Mark the rows where `rows` is true as unusable, unless they already are."""
        for row in np.flatnonzero(rows).tolist():
            if row not in self.faults:
                self.faults[row] = f"{self.place(row)}: {cause(row)}"

    def refuse_commands(self) -> None:
        """Kaldi, Lhotse and WebDataset may name a shell command as the audio."""
        commands = pc.or_(pc.ends_with(self.paths, "|"), pc.starts_with(self.paths, "pipe:"))
        self.add_fault(
            flags(commands), lambda row: command_fault(os.fsdecode(self.paths[row].as_py()))
        )


class AudioRecord(NamedTuple):
    """One row, from a layout that is read record by record. See `AudioRows`."""

    path: str = ""
    transcript: str = ""
    id: str | None = None
    language: str = ""
    start: float = math.nan
    duration: float = math.nan
    channel: int = ALL_CHANNELS
    tar: str = ""
    range: tuple[int, int] = (UNPLACED, UNPLACED)
    others: Mapping[str, Any] = {}
    place: str | None = None
    fault: str | None = None


def batched(records: Iterable[AudioRecord]) -> Iterator[AudioRows]:
    records = iter(records)
    while some := list(islice(records, _RECORDS_AT_A_TIME)):
        yield _rows_of(some)


def command_fault(command: str) -> str:
    return f"{command!r} is a command, and none is ever run. Name the audio file itself."


def flags(values: pa.Array) -> np.ndarray:
    """Arrow booleans in NumPy, with False for null."""
    result: np.ndarray = values.fill_null(False).to_numpy(zero_copy_only=False)
    return result


def _rows_of(records: Sequence[AudioRecord]) -> AudioRows:
    def texts(values: Iterable[str | None]) -> pa.Array:
        return pa.array([v and v.encode(errors="replace") for v in values], pa.string())

    columns = AudioRecord(*zip(*records, strict=True))._asdict()
    ranges = np.array(columns["range"], np.int64)
    return AudioRows(
        ids=texts(columns["id"]),
        transcripts=texts(columns["transcript"]),
        languages=texts(columns["language"]),
        paths=pa.array(map(os.fsencode, columns["path"]), pa.binary()),
        starts=np.array(columns["start"], np.float64),
        durations=np.array(columns["duration"], np.float64),
        channels=np.array(columns["channel"], np.int32),
        others=columns_of(columns["others"]),
        place=columns["place"].__getitem__,
        faults={row: fault for row, fault in enumerate(columns["fault"]) if fault},
        tars=texts(columns["tar"]) if any(columns["tar"]) else None,
        ranges=ranges if (ranges != UNPLACED).any() else None,
    )
