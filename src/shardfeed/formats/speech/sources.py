"""The settings with which speech is opened, and what a layout of speech files must provide."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError
from shardfeed.discovery import Folder, Source
from shardfeed.formats.speech.rows import RowBatch
from shardfeed.storage.files import File
from shardfeed.storage.paths import Path, StorageOptions
from shardfeed.tables.text import Advance

# Our names for a manifest's columns, which `Reading.columns` maps.
TEXT_COLUMNS = ("segment_id", "language", "transcript")
MEL_COLUMNS = (*TEXT_COLUMNS, "shard_path", "mel_path")
AUDIO_COLUMNS = (*TEXT_COLUMNS, "audio", "offset", "end", "duration", "channel")

OR_NO_TRANSCRIPTS = "To train on audio alone, pass transcripts=False to sf.utterances."
OR_SKIP_MISSING = "Or pass skip_missing=True to leave out and count such rows."


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The settings with which a corpus is opened."""

    # The manifest's names for ours. An empty name says that it has no such column.
    columns: Mapping[str, str] = field(default_factory=dict)
    root: Path | None = None
    options: StorageOptions | None = None
    skip_missing: bool = False
    language: str | None = None  # of the rows that give none
    split: str | None = None  # chooses files by their names, and rows by a column called split
    # For callers that read every payload at once, as `prepare` and `verify` do: nothing is cached,
    # no audio is measured, and `Payload.faults` says why each missing row is so.
    single_pass: bool = False
    other_columns: bool = True  # False lets a layout leave out those that nothing here interprets
    late_keys: bool = True  # see `open_table`
    # For audio:
    durations: str = "check"  # what the stated length of a whole file means
    transcripts: bool = True  # False reads none
    features: str | None = None  # with `sample_rate`, it decides how many frames a second makes
    sample_rate: int = 16_000

    def __post_init__(self) -> None:
        columns = self.columns
        if not (isinstance(columns, Mapping) and all(isinstance(n, str) for n in columns.values())):
            raise ConfigError(f'columns must be like {{"transcript": "said"}}, not {columns!r}.')
        for ours in columns:
            one_of("key of columns", ours, [*dict.fromkeys([*MEL_COLUMNS, *AUDIO_COLUMNS])])
        if self.root is not None and not isinstance(self.root, str | os.PathLike):
            raise ConfigError(f"root must be a path, not {self.root!r}.")
        if self.language is not None and not (isinstance(self.language, str) and self.language):
            raise ConfigError(f'language must be a code such as "en", not {self.language!r}.')
        one_of("durations", self.durations, ("check", "measure", "cut"))


@dataclass(slots=True, kw_only=True)
class SpeechSource(Source):
    """One manifest, tar or folder, which lists some utterances."""

    reader: "SpeechLayout"
    base: str  # the folder from which its rows name their files
    sides: Sequence[str] = ()  # the files in a folder that describe its `names`
    # Transcribed clips and other manifests near this one. It must list some of their `names`.
    covers: Sequence["SpeechSource"] = ()

    @property
    def is_manifest(self) -> bool:
        return self.reader.is_manifest

    @property
    def prefix(self) -> str:
        """What comes before each of a folder's `names`, in its path from `base`."""
        return f"{self.path}/"[len(self.base) + 1 :] if self.names else ""

    def read(self, name: str) -> bytes:
        """One of `sides`. One that has gone is empty."""
        file = self.store.stat(f"{self.path}/{name}") if self.sides else None
        return file.read() if file else b""


class SpeechLayout(ABC):
    """A way of storing utterances. To add one, write a subclass and name it in `opening.py`."""

    name: str  # for people
    columns: Sequence[str] = ()  # the keys of `columns=` that it heeds
    is_manifest = False  # whether its rows name files that may lie anywhere
    holds_mels = False

    @abstractmethod
    def claim(self, folder: Folder, reading: Reading) -> Sequence[SpeechSource]:
        """Take the entries of a folder that are in this layout. It runs at every opening."""

    @abstractmethod
    def rows(self, source: SpeechSource, reading: Reading, advance: Advance) -> Iterator[RowBatch]:
        """The utterances of a source, in order. It runs only when an index is built.

        A manifest tells `advance` of its bytes as it passes them.
        """

    def source(self, *files: File, is_table: bool = True) -> SpeechSource:
        """The source whose rows are in `files`, and which is named after the first."""
        first = files[0]
        return SpeechSource(
            self.name, first.path, first.store, files, (), is_table, reader=self, base=first.folder
        )


def is_searched(folder: Folder) -> bool:
    """Whether the user named all of a folder, and not some of its files."""
    return folder.is_whole or folder.would_cover("")
