"""Writes the rows of any sources to the index that `table.py` and `locations.py` read."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from shardfeed._errors import ConfigError, DataError
from shardfeed._progress import progress
from shardfeed.audio import ALL_CHANNELS
from shardfeed.formats.speech.archives import ArchiveName
from shardfeed.formats.speech.arrays import SparseWriter, StringsWriter, ahead
from shardfeed.formats.speech.arrow import pa, pc
from shardfeed.formats.speech.ids import UniqueIds, complete_ids, stems
from shardfeed.formats.speech.locations import LOOSE
from shardfeed.formats.speech.paths import URL_SECRET, public
from shardfeed.formats.speech.rows import SPLIT_HASH, UNPLACED, RowBatch
from shardfeed.formats.speech.sources import OR_SKIP_MISSING, Reading, SpeechSource
from shardfeed.formats.speech.table import STORED_NUMBERS, UNKNOWN, plain_language
from shardfeed.formats.speech.values import ColumnsWriter, numbered
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import IndexWriter
from shardfeed.tables import RowSplit
from shardfeed.tables.text import Advance

_ENGLISH = ("en", "eng", "english")
_TRANSLATING = ("translate", "translation", "ast", "st", "s2t_translation")
_TRANSCRIBING = ("transcribe", "transcription", "asr")


def write_rows(
    sources: Sequence[SpeechSource], reading: Reading, is_chosen: bool, writer: IndexWriter
) -> None:
    """`is_chosen` is false if the split is in no source's name, so that a column must have it."""
    rows_writer, others = _RowsWriter(writer, sources, reading), ColumnsWriter(writer)
    for source, rows in _listed(sources, reading, is_chosen):
        rows_writer.append(source, rows)
        if reading.other_columns:
            others.append(len(rows), rows.others)
    rows_writer.finish()
    others.finish()


def write_columns(
    sources: Sequence[SpeechSource], reading: Reading, is_chosen: bool, writer: IndexWriter
) -> None:
    others = ColumnsWriter(writer)
    for _, rows in _listed(sources, reading, is_chosen):
        others.append(len(rows), rows.others)
    others.finish()


def _listed(
    sources: Sequence[SpeechSource], reading: Reading, is_chosen: bool
) -> Iterator[tuple[int, RowBatch]]:
    """The rows that belong to the split, each with an id, and the numbers of their sources.

    Reading, naming and the caller's writing each depend on the batches before, so they run side by
    side on a thread each. Arrow and NumPy release the GIL.
    """
    unique, rule = UniqueIds(), RowSplit(reading.split, is_chosen)
    sizes = [sum(file.size for file in one.files) + len(one.names) for one in sources]
    unlisted = {one.path: one for source in sources for one in source.covers}

    def read(advance: Advance) -> Iterator[tuple[int, RowBatch]]:
        for number, source in enumerate(sources):
            yield from ((number, rows) for rows in source.reader.rows(source, reading, advance))
            if not source.is_manifest:
                advance(sizes[number])

    def named(advance: Advance) -> Iterator[tuple[int, RowBatch]]:
        for number, rows in ahead(read(advance)):
            if not reading.transcripts:
                rows.transcripts = pa.repeat("", len(rows))
            rows.numbers["split_hash"] = complete_ids(rows, unique)
            yield number, rows

    with progress("Listing utterances", sum(sizes)) as advance:
        for number, rows in ahead(named(advance)):
            if unlisted:
                names = _names_in(rows)
                unlisted = {path: one for path, one in unlisted.items() if _lacks(names, one)}
            if (splits := rows.split_values or rows.others.find("split")) is not None:
                rows = rows.filter(rule.mask(splits, sources[number]))
            elif len(rows.faults) < len(rows) and not rule.without_column(sources[number]):
                continue
            if len(rows):
                yield number, rows
    rule.check()
    for other in unlisted:
        raise ConfigError(
            f"{other} has utterances that {sources[0]} does not list. Name the manifest to read it "
            "alone, or both in a list."
        )


class _RowsWriter:
    """Takes rows a batch at a time. Nothing that it writes depends on where the batches end."""

    def __init__(
        self, writer: IndexWriter, sources: Sequence[SpeechSource], reading: Reading
    ) -> None:
        self._writer, self._sources, self._reading = writer, sources, reading
        self._texts = {name: StringsWriter(writer, name) for name in ("id", "transcript", "path")}
        self._numbers = {n: SparseWriter(writer, n, value) for n, value in STORED_NUMBERS.items()}
        self._counts = np.zeros(len(sources), np.int64)
        self._archives: dict[ArchiveName, int] = {}
        self._first_files: dict[ArchiveName, str | None] = {}
        self._languages: dict[str, int] = {}  # by `plain_language`
        self._spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._tasks = {"": 0}
        self._own_names: set[tuple[str, str]] = set()
        # Saved states hold these: one for each array of the table, and one of starts and channels.
        self._hashes = [hashlib.sha256() for _ in range(5)]
        self._segments = hashlib.sha256()
        writer.facts.update(url=None, faults=[])

    def append(self, source: int, rows: RowBatch) -> None:
        self._take_faults(rows)
        self._check_urls(source, rows)
        self._find_tasks(rows)
        if (recorded := rows.others.find(SPLIT_HASH)) is not None:
            digits = pc.if_else(pc.match_substring_regex(recorded, r"^\d{1,19}$"), recorded, "0")
            rows.numbers["split_hash"] = digits.cast(pa.uint64()).to_numpy() << np.uint64(1)
        self._own_names.update(rows.own_names.items())
        self._counts[source] += len(rows)

        languages = self._language_numbers(rows.languages)
        ids = self._texts["id"].append(rows.ids)
        arrays = (*ids, *self._texts["transcript"].append(rows.transcripts), languages)
        for running, array in zip(self._hashes, arrays, strict=True):
            running.update(array.data)
        if not self._sources[source].reader.holds_mels:
            parts = np.column_stack([np.nan_to_num(rows["start"]), rows["channel"]])
            self._segments.update(parts.data)
            rows["channel"][rows["channel"] == ALL_CHANNELS] = rows.default_channel
        self._texts["path"].append(rows.paths)
        blank = pc.binary_length(pc.utf8_trim_whitespace(rows.transcripts)).to_numpy() == 0
        self._writer.append("blank", blank & self._reading.transcripts, np.bool_)
        self._writer.append("language", languages, np.int32)
        self._writer.append("archive", self._archive_numbers(source, rows), np.int32)
        for name, column in self._numbers.items():
            column.append(rows.numbers.get(name, np.broadcast_to(STORED_NUMBERS[name], len(rows))))

    def finish(self) -> None:
        if not self._counts.any():
            raise DataError(
                f"{self._sources[0]} lists no utterances. Check that it is the right file."
            )
        languages = [
            max(own, key=lambda name: (own[name], name == plain, name))
            for plain, own in self._spellings.items()
        ]
        self._writer.append("source_ends", np.cumsum(self._counts))
        self._writer.facts.update(
            digest=digest([[one.hexdigest() for one in self._hashes], languages]),
            segments=self._segments.hexdigest()[:32],
            languages=languages,
            tasks=[*self._tasks],
            archives=[n._replace(first_file=self._first_files.get(n)) for n in self._archives],
            own_names=sorted(self._own_names),
        )

    def _take_faults(self, rows: RowBatch) -> None:
        if not rows.faults:
            return
        faulty = rows.numbers["faulty"] = np.zeros(len(rows), bool)
        faulty[[*rows.faults]] = True
        rows.paths = pc.if_else(faulty, b"", rows.paths)  # a command may hold a secret
        for row in np.flatnonzero(faulty & ~rows["marked"]).tolist():
            message = public(rows.faults[row])
            if not self._reading.skip_missing:
                raise DataError(f"{message} {OR_SKIP_MISSING}")
            if self._reading.single_pass:
                number = self._texts["id"].count + row
                self._writer.facts["faults"].append([[number], "corrupt", message])

    def _check_urls(self, source: int, rows: RowBatch) -> None:
        """A cached index would keep the secrets of URLs, and may be published."""
        for paths in (rows.paths, *(() if rows.archives is None else [rows.archives.unique()])):
            if not len(urls := paths.filter(pc.match_substring(paths, "://"))):
                continue
            has_secret = pc.any(pc.match_substring_regex(urls, URL_SECRET)).as_py()
            if has_secret and not self._reading.single_pass:
                raise DataError(
                    f"{self._sources[source]} names files by URLs with a login or a query, which "
                    "may be secret. Write plain paths there, and pass credentials in "
                    "storage_options or in the URL of root=."
                )
            self._writer.facts["url"] = self._writer.facts["url"] or os.fsdecode(urls[0].as_py())

    def _find_tasks(self, rows: RowBatch) -> None:
        """Which rows are translations. Their language is the spoken one."""
        task, target = rows.others.find("task", "taskname"), rows.others.find("target_lang")
        if task is None and target is None:
            return
        spoken = languages = rows.languages.cast(pa.string())
        if (given := rows.others.find("source_lang")) is not None:
            spoken = pc.if_else(pc.equal(given, ""), languages, given)
        columns = ("" if column is None else column for column in (task, spoken, target))
        seen: dict[str, int] = {}
        codes = numbered(pc.binary_join_element_wise(*columns, "\0"), seen)
        tasks = [_task(*key.lower().split("\0", 2)) for key in seen]
        numbers = [self._tasks.setdefault(one, len(self._tasks)) for one in tasks]
        rows.numbers["task"] = np.array(numbers)[codes]
        translates = np.array([one.startswith("translate") for one in tasks])[codes]
        rows.languages = pc.if_else(translates, spoken, languages)

    def _language_numbers(self, languages: pa.Array) -> np.ndarray:
        """Spellings such as EN and en are one language, which is named as most rows spell it."""
        seen: dict[str, int] = {}
        codes = numbered(languages, seen)
        numbers = []
        for spelling, count in zip(seen, np.bincount(codes).tolist(), strict=True):
            key = plain_language(spelling or UNKNOWN)
            numbers.append(self._languages.setdefault(key, len(self._languages)))
            self._spellings[key][spelling or UNKNOWN] += count
        return np.take(np.array(numbers, np.int32), codes)

    def _archive_numbers(self, source: int, rows: RowBatch) -> np.ndarray:
        def number(name: ArchiveName) -> int:
            return self._archives.setdefault(name, len(self._archives))

        holds_mels = self._sources[source].reader.holds_mels
        if rows.archives is None:
            own = np.full(len(rows), True) if holds_mels else rows["size"] != UNPLACED
            name = ArchiveName(source, None, None, *(rows.cells or ()))
            return np.where(own, number(name) if own.any() else LOOSE, LOOSE)
        paths: dict[str | None, int] = {}
        codes = numbered(rows.archives, paths)
        names = [ArchiveName(source, path) for path in paths]
        if holds_mels:  # a folder is known by a file that it holds
            firsts = rows.paths.take(np.unique(codes, return_index=True)[1]).to_pylist()
            for name, first in zip(names, firsts, strict=True):
                self._first_files.setdefault(name, os.fsdecode(first) or None)
        numbers = [LOOSE if name.path is None else number(name) for name in names]
        return np.take(numbers, codes)


def _task(task: str, spoken: str, target: str) -> str:
    """See `UtteranceTable.tasks`."""
    spoken, target = ("en" if c in _ENGLISH else re.split("[-_]", c)[0] for c in (spoken, target))
    if spoken != target if spoken and target else task in _TRANSLATING:
        return "translate" if target in ("en", "") else f"translate to {target}"
    return "transcribe" if (spoken and target) or task in _TRANSCRIBING else ""


def _names_in(rows: RowBatch) -> set[str]:
    """The stems of the rows' files, and the folders of their archives."""
    archives = [] if rows.archives is None else rows.archives.unique().drop_null().to_pylist()
    return {*stems(rows.paths).to_pylist(), *(part for one in archives for part in one.split("/"))}


def _lacks(named: set[str], source: SpeechSource) -> bool:
    return named.isdisjoint(os.path.splitext(name)[0] for name in source.names)
