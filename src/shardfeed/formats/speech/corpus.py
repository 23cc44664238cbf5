"""A speech corpus: a table of utterances, and the payload (mels or audio) of each row."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.files import Extents, File, LooseFile, Store
from shardfeed.storage.indexes import Index, IndexWriter
from shardfeed.storage.paths import Path, StorageOptions

LOOSE = -1  # in place of an archive's number, for a payload that is a file of its own
OR_SKIP_MISSING = "Or pass skip_missing=True to leave out and count such rows."

# Our names for a manifest's columns, which `Reading.columns` maps.
TEXT_COLUMNS = ("segment_id", "language", "transcript")
MEL_COLUMNS = (*TEXT_COLUMNS, "shard_path", "mel_path")
AUDIO_COLUMNS = (*TEXT_COLUMNS, "audio", "offset", "end", "duration", "channel")
DURATIONS = ("check", "measure", "cut")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The settings with which a corpus is opened."""

    columns: Mapping[str, str] = field(default_factory=dict)  # the manifest's names for ours
    root: Path | None = None
    options: StorageOptions | None = None
    skip_missing: bool = False
    language: str | None = None  # of the rows that give none
    split: str | None = None  # chooses files by their names, and rows by a column called split
    # For audio:
    durations: str = "check"  # one of DURATIONS: what the stated length of a whole file means
    transcripts: bool = True  # False accepts audio that has none, such as noise
    all_splits: bool = False  # True reads every split of a folder, not only that for training
    features: str | None = None  # with `sample_rate`, it decides how many frames a second makes
    sample_rate: int = 16_000
    measures: bool = False  # whether to take the length of audio whose bytes are read in any case
    trusts_durations: bool = True  # False measures each whole file, whatever its corpus says

    def __post_init__(self) -> None:
        if self.root is not None and not isinstance(self.root, str | os.PathLike):
            raise ConfigError(f"root must be a path, not {self.root!r}.")
        if self.language is not None and not (isinstance(self.language, str) and self.language):
            raise ConfigError(f'language must be a code such as "en", not {self.language!r}.')
        if self.split is not None and not (isinstance(self.split, str) and self.split):
            raise ConfigError(f'split must be a name such as "train", not {self.split!r}.')
        one_of("durations", self.durations, DURATIONS)


class Recorded(NamedTuple):
    """What `shardfeed prepare` recorded of some mels."""

    features: str | None
    normalize: str


class Payload(ABC):
    """Where the spectrogram or the audio of each row lies. Methods take rows of the table."""

    format: str  # for people, as in "mel tars"
    archives: Sequence[File]  # the files that hold many rows each
    has_loose: bool  # whether some rows are files of their own
    loose_stores: Sequence[Store]  # those of the loose files
    bands: int | None  # None for audio
    recorded: Mapping[Recorded, File]  # each with one of the files that it describes
    identity: Mapping[str, Any]  # what a saved state knows the payloads by
    lengths_key: object  # a JSON value that determines `frames` and `missing`
    mean_bytes_per_frame: int  # an estimate; part of the order under shuffle="local"

    @abstractmethod
    def frames(self, rows: np.ndarray) -> np.ndarray:
        """Each row's length in frames of 10 ms, as int64. No payload is read."""

    @abstractmethod
    def seconds(self, rows: np.ndarray) -> np.ndarray:
        """Each row's length, as float64: its corpus's word for it, or else its own."""

    @abstractmethod
    def missing(self, rows: np.ndarray) -> np.ndarray:
        """Whether `skip_missing` leaves each row out."""

    @abstractmethod
    def extents(self, rows: np.ndarray) -> Extents:
        """Each row's bytes. Its file is a place in `archives`, or `LOOSE`."""

    @abstractmethod
    def loose_files(self, rows: np.ndarray) -> Sequence[File | LooseFile]:
        """The files of rows that are `LOOSE`. They are too many to look at before their use."""

    @abstractmethod
    def path(self, row: int) -> str:
        """The archive or the loose file that holds a row."""

    def first_frame(self, row: int) -> int:
        """Where a row begins in its recording. Only a segment begins after 0."""
        return 0


class SpeechCorpus:
    """Every row of some manifests or shards, in their order. None is left out here.

    It pickles as `reopen`, a call that opens it again, because the cache may be gone by then.
    """

    def __init__(
        self, table: UtteranceTable, payload: Payload, reopen: Callable[[], "SpeechCorpus"]
    ) -> None:
        self.table = table
        self.payload = payload
        self.identity = {"manifest": table.digest, **payload.identity}
        self._reopen = reopen

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._reopen, self.identity)

    def __len__(self) -> int:
        return len(self.table)

    def derived_index(
        self, kind: str, settings: object, build: Callable[[IndexWriter], None]
    ) -> Index:
        """An index that depends on these rows and their lengths."""
        return self.table.derived_index(kind, [self.payload.lengths_key, settings], build)


def _reopened(reopen: Callable[[], SpeechCorpus], identity: Mapping[str, Any]) -> SpeechCorpus:
    corpus = reopen()
    if corpus.identity != identity:
        raise DataError(
            f"The data of {corpus.table.name} changed after the dataset was pickled. Restore it, "
            "or open it again with sf.utterances."
        )
    return corpus
