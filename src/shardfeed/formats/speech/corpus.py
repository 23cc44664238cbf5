"""A speech corpus: a table of utterances, and the payload (mels or audio) of each row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.files import File
from shardfeed.storage.indexes import Index, IndexWriter
from shardfeed.storage.paths import Path, StorageOptions
from shardfeed.storage.reading import Extents

LOOSE = -1  # in place of an archive's number, for a payload that is a file of its own


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The settings with which a corpus is opened."""

    columns: Mapping[str, str] = field(default_factory=dict)  # the manifest's names for ours
    root: Path | None = None
    options: StorageOptions | None = None
    skip_missing: bool = False
    language: str | None = None  # of the rows that give none
    # For audio:
    transcripts: bool = True  # False accepts audio that has none, such as noise
    features: str | None = None  # with `sample_rate`, it decides how many frames a second makes
    sample_rate: int = 16_000


class Recorded(NamedTuple):
    """What `shardfeed prepare` recorded of some mels."""

    features: str | None
    normalize: str


class Payload(ABC):
    """Where the spectrogram or the audio of each row lies. Methods take rows of the table."""

    format: str  # for people, as in "mel tars"
    archives: Sequence[File]  # the files that hold many rows each
    has_loose: bool  # whether some rows are files of their own
    bands: int | None  # None for audio
    recorded: Mapping[Recorded, File]  # each with one of the files that it describes
    identity: Mapping[str, Any]  # what a saved state knows the payloads by
    mean_bytes_per_frame: float

    @abstractmethod
    def frames(self, rows: np.ndarray) -> np.ndarray:
        """Each row's length in frames of 10 ms, as int64. No payload is read."""

    @abstractmethod
    def missing(self, rows: np.ndarray) -> np.ndarray:
        """Whether `skip_missing` leaves each row out."""

    @abstractmethod
    def extents(self, rows: np.ndarray) -> Extents:
        """Each row's bytes. Its file is a place in `archives`, or `LOOSE`."""

    @abstractmethod
    def files(self, rows: np.ndarray) -> list[File]:
        """Each row's file as it is now. Loose ones are too many to look at before their use."""

    @abstractmethod
    def path(self, row: int) -> str:
        """The archive or the loose file that holds a row."""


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
        return self.table.derived_index(kind, [self.identity["lengths"], settings], build)

    def __getattr__(self, name: str) -> Any:  # until the batcher and the commands have moved
        if name in ("frames", "offsets", "layouts", "shard_numbers"):
            payload: Any = self.payload
            index = payload._rows if name == "shard_numbers" else payload._places
            return index[{"frames": "frames"}.get(name, name.split("_")[0].rstrip("s"))]
        name = {"has_folders": "has_loose", "tars": "archives"}.get(name, name)
        return getattr(self.table if hasattr(self.table, name) else self.payload, name)


def _reopened(reopen: Callable[[], SpeechCorpus], identity: Mapping[str, Any]) -> SpeechCorpus:
    corpus = reopen()
    if corpus.identity != identity:
        raise DataError(
            f"The data of {corpus.table.name} changed after the dataset was pickled. Restore it, "
            "or open it again with sf.utterances."
        )
    return corpus
