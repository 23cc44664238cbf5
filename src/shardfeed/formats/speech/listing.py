"""Writes the rows of any sources to the index that `table.py` and `locations.py` read."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from shardfeed._errors import ConfigError, DataError
from shardfeed._lazy import pa, pc
from shardfeed._progress import progress
from shardfeed._threads import ahead, in_threads, thread_pool
from shardfeed.audio import ALL_CHANNELS
from shardfeed.formats.speech.archives import ArchiveName
from shardfeed.formats.speech.arrays import SparseWriter, StringsWriter
from shardfeed.formats.speech.ids import AudioNames, UniqueIds, stems
from shardfeed.formats.speech.locations import LOOSE
from shardfeed.formats.speech.paths import URL_SECRET, public
from shardfeed.formats.speech.rows import SPLIT_HASH, UNPLACED, RowBatch
from shardfeed.formats.speech.sources import OR_SKIP_MISSING, Reading, SpeechSource
from shardfeed.formats.speech.table import STORED_NUMBERS, UNKNOWN
from shardfeed.formats.speech.values import ColumnsWriter, numbered
from shardfeed.storage.cache import digest
from shardfeed.storage.indexes import IndexWriter
from shardfeed.tables import RowSplit, plain_spelling, suffix_of
from shardfeed.tables.text import Advance

_ENGLISH = ("en", "eng", "english")
_TRANSLATING = ("translate", "translation", "ast", "st", "s2t_translation")
_TRANSCRIBING = ("transcribe", "transcription", "asr")


_Listed = Generator[tuple[int, RowBatch], None, None]  # with the numbers of their sources


def write_rows(
    sources: Sequence[SpeechSource], reading: Reading, is_chosen: bool, writer: IndexWriter
) -> None:
    """`is_chosen` is false if the split is in no source's name, so that a column must have it."""

    def write(listed: _Listed) -> None:
        rows_writer = _RowsWriter(writer, sources, reading)
        with thread_pool(5) as pool:
            for source, rows in listed:
                for job in [*map(pool.submit, rows_writer.jobs(source, rows))]:
                    job.result()
        rows_writer.finish()

    _write_listed(sources, reading, is_chosen, writer, write)


def write_columns(
    sources: Sequence[SpeechSource], reading: Reading, is_chosen: bool, writer: IndexWriter
) -> None:
    def write(listed: _Listed) -> None:
        others = ColumnsWriter(writer)
        for _, rows in listed:
            others.append(len(rows), rows.others)
        others.finish()

    _write_listed(sources, reading, is_chosen, writer, write)


def _write_listed(
    sources: Sequence[SpeechSource],
    reading: Reading,
    is_chosen: bool,
    writer: IndexWriter,
    write: Callable[[_Listed], None],
) -> None:
    """A key that first appears late in JSON lines may change what the rows before it mean.

    That is rare, so the pass that finds all keys is made only if reading fails without it.
    """
    if any(one.is_manifest and suffix_of(one.path) in (".json", ".jsonl") for one in sources):
        try:
            with closing(_listed(sources, replace(reading, late_keys=False), is_chosen)) as listed:
                return write(listed)
        except DataError:
            writer.clear()
    return write(_listed(sources, reading, is_chosen))


def _listed(sources: Sequence[SpeechSource], reading: Reading, is_chosen: bool) -> _Listed:
    """The rows that belong to the split, each with an id.

    Reading, making ids unique and the caller's writing each depend on the batches before, so they
    run side by side on a thread each. What needs one batch alone runs on all cores.
    """
    unique, rule = UniqueIds(), RowSplit(reading.split, is_chosen)
    sizes = [sum(file.size for file in one.files) + len(one.names) for one in sources]
    unlisted = {one.path: one for source in sources for one in source.covers}

    def read(advance: Advance) -> _Listed:
        for number, source in enumerate(sources):
            yield from ((number, rows) for rows in source.reader.rows(source, reading, advance))
            if not source.is_manifest:
                advance(sizes[number])

    def named(advance: Advance) -> _Listed:
        batches = ahead(read(advance))
        for (number, rows), names in in_threads(lambda one: (one, AudioNames.of(one[1])), batches):
            if not reading.transcripts:
                rows.transcripts = pa.repeat("", len(rows))
            if names:
                names.give(rows, unique)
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
        self._others = ColumnsWriter(writer)
        self._counts = np.zeros(len(sources), np.int64)
        self._archives: dict[ArchiveName, int] = {}
        self._first_files: dict[ArchiveName, str | None] = {}
        self._languages: dict[str, int] = {}  # by `plain_spelling`
        self._spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._tasks = {"": 0}
        self._own_names: set[tuple[str, str]] = set()
        # Saved states hold these: one for each array of the table, and one of starts and channels.
        self._hashes = {name: (hashlib.sha256(), hashlib.sha256()) for name in ("id", "transcript")}
        self._language_hash = hashlib.sha256()
        self._segments = hashlib.sha256()
        writer.facts.update(url=None, faults=[])

    def jobs(self, source: int, rows: RowBatch) -> Iterator[Callable[[], None]]:
        """Together they append the rows. Each has arrays of its own, so they may run at once."""
        self._take_faults(rows)
        yield partial(self._append_hashed, "id", rows.ids)
        yield partial(self._append_hashed, "transcript", rows.transcripts)
        yield partial(self._append_paths, source, rows)
        yield partial(self._append_numbers, source, rows)
        if self._reading.other_columns:
            yield partial(self._others.append, len(rows), rows.others)

    def _append_hashed(self, name: str, texts: pa.Array) -> None:
        for running, array in zip(self._hashes[name], self._texts[name].append(texts), strict=True):
            running.update(array.data)

    def _append_paths(self, source: int, rows: RowBatch) -> None:
        self._check_urls(source, rows)
        self._texts["path"].append(rows.paths)
        self._writer.append("archive", self._archive_numbers(source, rows), np.int32)

    def _append_numbers(self, source: int, rows: RowBatch) -> None:
        self._find_tasks(rows)
        if (recorded := rows.others.find(SPLIT_HASH)) is not None:
            digits = pc.if_else(pc.match_substring_regex(recorded, r"^\d{1,19}$"), recorded, "0")
            rows.numbers["split_hash"] = digits.cast(pa.uint64()).to_numpy() << np.uint64(1)
        self._own_names.update(rows.own_names.items())
        self._counts[source] += len(rows)

        languages = self._language_numbers(rows.languages)
        self._language_hash.update(languages.data)
        if not self._sources[source].reader.holds_mels:
            parts = np.column_stack([np.nan_to_num(rows["start"]), rows["channel"]])
            self._segments.update(parts.data)
            rows["channel"][rows["channel"] == ALL_CHANNELS] = rows.default_channel
        blank = pc.binary_length(pc.utf8_trim_whitespace(rows.transcripts)).to_numpy() == 0
        self._writer.append("blank", blank & self._reading.transcripts, np.bool_)
        self._writer.append("language", languages, np.int32)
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
        hashes = *self._hashes["id"], *self._hashes["transcript"], self._language_hash
        self._others.finish()
        self._writer.append("source_ends", np.cumsum(self._counts))
        self._writer.facts.update(
            digest=digest([[one.hexdigest() for one in hashes], languages]),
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
            key = plain_spelling(spelling or UNKNOWN)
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
