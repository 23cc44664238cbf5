"""The rows that every layout gives."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardfeed._lazy import pa, pc
from shardfeed.audio import ALL_CHANNELS
from shardfeed.formats.speech.arrays import flags
from shardfeed.formats.speech.values import OtherColumns, columns_of

TRANSCRIPT_KEYS = ("transcript", "transcription", "text", "sentence", "normalized_text")
LANGUAGE_KEYS = ("language", "lang", "locale", "source_lang")
SPLIT_HASH = "split_hash"  # a column that `prepare` writes; see `SpeechCorpus.split_hashes`
# Other columns that are interpreted for every layout.
HEEDED_COLUMNS = ("split", "task", "taskname", "source_lang", "target_lang", SPLIT_HASH)

UNPLACED = -1  # as the offset or the size of a payload whose bytes are not yet known
COMMAND = "its audio is a command, and none is ever run. Name the audio file itself."

# The numbers of a row, each with its value where the corpus gives none. Times are in seconds.
NUMBERS: Mapping[str, np.generic] = {
    "offset": np.int64(UNPLACED),  # with "size", the payload's bytes in the source's own file
    "size": np.int64(UNPLACED),
    "start": np.float64("nan"),  # only a segment has one
    "duration": np.float64("nan"),
    "channel": np.int64(ALL_CHANNELS),  # an `audio.channel_code`
    "marked": np.False_,  # whether the corpus says to skip the row
    "line": np.int32(0),  # where a manifest lists the row
}

_RECORDS_AT_A_TIME = 1 << 13


@dataclass(kw_only=True)
class RowBatch:
    """Some rows of one source, column by column. `rows[name]` is one of the `NUMBERS`.

    A row's payload lies in the source's own file, or else in the archive that it names, or else in
    the loose file at its path.
    """

    ids: pa.Array  # null where the corpus gives none
    transcripts: pa.Array
    languages: pa.Array  # "" where the corpus gives none
    paths: pa.Array  # of the file or the archive's member, as the corpus names it, in bytes
    others: OtherColumns
    place: Callable[[int], str] = str  # where the corpus lists a row, for `add_fault`
    archives: pa.Array | None = None  # paths as written; null for a row that is in none
    split_values: pa.Array | None = None  # where the layout has them, and no column `split`
    numbers: dict[str, np.ndarray] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)  # why a row is unusable, and the remedy
    own_names: Mapping[str, str] = field(default_factory=dict)  # the table's names for ours
    # If offsets lie in a compressed column once it is decoded: its name, and each group's bytes.
    cells: tuple[str, Sequence[int]] | None = None
    default_channel: int = ALL_CHANNELS  # what the layout means where a row names none

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.numbers:
            self.numbers[name] = np.full(len(self), NUMBERS[name])
        return self.numbers[name]

    def add_fault(self, rows: np.ndarray, cause: str | Callable[[int], str]) -> None:
        """Mark the rows where `rows` is true as unusable, unless they already are."""
        for row in np.flatnonzero(rows).tolist():
            why = cause if isinstance(cause, str) else cause(row)
            self.faults.setdefault(row, f"{self.place(row)}: {why}")

    def refuse_commands(self) -> None:
        """Kaldi and WebDataset may name a shell command as the audio."""
        commands = pc.or_(pc.ends_with(self.paths, "|"), pc.starts_with(self.paths, "pipe:"))
        self.add_fault(flags(commands), COMMAND)

    def filter(self, keep: np.ndarray) -> RowBatch:
        if keep.all():
            return self
        places = np.cumsum(keep) - 1
        arrays = {n: v.filter(keep) for n, v in vars(self).items() if isinstance(v, pa.Array)}
        others = {name: values.filter(keep) for name, values in self.others.arrays.items()}
        return replace(
            self,
            **arrays,
            others=self.others._replace(arrays=others),
            numbers={name: values[keep] for name, values in self.numbers.items()},
            faults={int(places[row]): fault for row, fault in self.faults.items() if keep[row]},
        )


class Row(NamedTuple):
    """One row, from a layout that is read record by record. See `RowBatch`."""

    path: str = ""
    transcript: str = ""
    id: str | None = None
    language: str = ""
    archive: str | None = None
    others: Mapping[str, Any] = {}
    fault: str | None = None
    offset: int = UNPLACED
    size: int = UNPLACED
    start: float = math.nan
    duration: float = math.nan
    channel: int = ALL_CHANNELS
    line: int = 0


def batched(records: Iterable[Row]) -> Iterator[RowBatch]:
    def texts(values: Iterable[str | None]) -> pa.Array:
        return pa.array([v and v.encode(errors="replace") for v in values], pa.string())

    records = iter(records)
    while some := list(islice(records, _RECORDS_AT_A_TIME)):
        columns = dict(zip(Row._fields, zip(*some, strict=True), strict=True))
        yield RowBatch(
            ids=texts(columns["id"]),
            transcripts=texts(columns["transcript"]),
            languages=texts(columns["language"]),
            paths=pa.array(map(os.fsencode, columns["path"]), pa.binary()),
            others=columns_of(columns["others"]),
            archives=texts(columns["archive"]) if any(columns["archive"]) else None,
            numbers={n: np.array(columns[n], v.dtype) for n, v in NUMBERS.items() if n in columns},
            faults={row: fault for row, fault in enumerate(columns["fault"]) if fault},
        )
