"""A speech corpus: a table of utterances, and the payload (mels or audio) of each row."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.speech.arrays import IndexKey
from shardfeed.formats.speech.listing import write_columns, write_rows
from shardfeed.formats.speech.locations import Locations
from shardfeed.formats.speech.payload import Payload, StoredAudio, StoredMels
from shardfeed.formats.speech.sources import Reading, SpeechSource
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.cache import digest
from shardfeed.storage.file_list import FileList
from shardfeed.storage.files import for_each
from shardfeed.storage.indexes import Index, IndexWriter


class SpeechCorpus:
    """The rows of some sources, in their order. None of the chosen split is left out here.

    `is_chosen` is false if no source is named for the split, so that a column must have it. It
    pickles as its arguments, because the cache may be gone when it is loaded.
    """

    def __init__(
        self, sources: Sequence[SpeechSource], reading: Reading, is_chosen: bool = True
    ) -> None:
        self._arguments = sources, reading, is_chosen
        _refuse_unheeded_columns(sources, reading)
        self.has_transcripts, holds_mels = reading.transcripts, sources[0].reader.holds_mels
        if not holds_mels:
            import_extra("soundfile", "audio")
        key = _key(sources, reading)
        # A manifest of mels is quick to read again, so its other columns wait until they are used.
        first = replace(reading, other_columns=not holds_mels)
        rows = key.index("speech-rows-2", is_chosen, partial(write_rows, sources, first, is_chosen))
        columns = partial(
            key.index, "speech-columns-2", None, partial(write_columns, *self._arguments)
        )
        self.table = UtteranceTable(
            sources[0].path, rows, key, columns if holds_mels else lambda: rows, reading.language
        )
        locations = Locations(self.table, sources, reading)
        self.payload: Payload = (StoredMels if holds_mels else StoredAudio)(locations)
        self.identity = {"manifest": self.table.digest, **self.payload.identity}

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._arguments, self.identity)

    def __len__(self) -> int:
        return len(self.table)

    def derived_index(
        self, kind: str, settings: object, build: Callable[[IndexWriter], None]
    ) -> Index:
        """An index that depends on these rows and their lengths."""
        return self.table.derived_index(kind, [self.payload.lengths_key, settings], build)

    def split_hashes(self, rows: np.ndarray) -> np.ndarray:
        """The hashes that place rows in the parts of a split: as a rule, those of their ids.

        Rows with the same audio have that of the first. The number that makes a derived id unique
        does not count, so that added rows move none of the others.
        """
        locations = self.payload.locations
        if self.payload.bands is None and len(locations.copies[0]):  # a mel is found by its id
            later, firsts = locations.copies
            places = np.minimum(np.searchsorted(later, rows), len(later) - 1)
            rows = np.where(later[places] == rows, firsts[places], rows)
        own = self.table.numbers["split_hash"][rows]
        return np.where(own, own, self.table.ids.hashes(rows))


def _reopened(arguments: tuple[Any, ...], identity: Mapping[str, Any]) -> SpeechCorpus:
    corpus = SpeechCorpus(*arguments)
    if corpus.identity != identity:
        raise DataError(
            f"The data of {corpus.table.name} changed after the dataset was pickled. Restore it, "
            "or open it again with sf.utterances."
        )
    return corpus


def _key(sources: Sequence[SpeechSource], reading: Reading) -> IndexKey:
    """The table depends on every file that holds a transcript, and on the names of the others."""
    loose = [(one, name) for one in sources for name in one.sides or one.names[: not one.files]]
    found = for_each(lambda pair: pair[0].store.stat(f"{pair[0].path}/{pair[1]}"), loose)
    files = [*(file for source in sources for file in source.files), *filter(None, found)]
    names = [
        [one.layout, one.names, one.prefix, [covered.names for covered in one.covers]]
        for one in sources
    ]
    root = reading.root and digest(os.fspath(reading.root))  # audio may settle what times mean
    switches = [reading.split, reading.skip_missing, reading.transcripts, reading.durations]
    settings = digest([sorted(reading.columns.items()), names, root, switches])
    return IndexKey(FileList.of(files), settings, reading.single_pass)


def _refuse_unheeded_columns(sources: Sequence[SpeechSource], reading: Reading) -> None:
    layouts = {source.layout: source.reader for source in sources}
    known = dict.fromkeys(name for layout in layouts.values() for name in layout.columns)
    for key, name in reading.columns.items():
        if name and key not in known:
            choices = f"only {', '.join(known)}" if known else "none"
            raise ConfigError(
                f"columns= maps {key!r}, but {sources[0]} ({', '.join(layouts)}) has {choices} to "
                "map. Leave it out."
            )
