"""Tables that name audio files: NeMo's, Common Voice's, audiofolder's, LJSpeech's and the like."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from shardfeed import audio
from shardfeed._errors import DataError
from shardfeed.formats.lines import Lines
from shardfeed.formats.speech.audio.clips import AudioFinder, is_audio
from shardfeed.formats.speech.audio.columns import LATE_KEYS, USUAL_NAMES, AudioColumns
from shardfeed.formats.speech.audio.rows import AudioRecord, AudioRows, batched, flags
from shardfeed.formats.speech.audio.times import ROLES
from shardfeed.formats.speech.audio.transcripts import are_words, is_spoken_form
from shardfeed.formats.speech.corpus import Reading
from shardfeed.formats.tables import LINE, Column, Table
from shardfeed.storage.files import File

_HEADERLESS = ("audio", "text", "spoken")  # LJSpeech's columns
_TEXTUAL = ("audio", "transcript", "language", "segment_id")
_SAMPLE = 64  # rows by which columns without a header are judged


class AudioManifest:
    """A Parquet, JSON lines, CSV or TSV file with one row an utterance."""

    def __init__(self, file: File, reading: Reading, finder: AudioFinder) -> None:
        self._file, self._reading, self._finder = file, reading, finder
        self._malformed: list[str] = []
        usual = itertools.chain(*USUAL_NAMES.values(), ROLES)
        expected = [*reading.columns.values(), *usual]
        open_table = functools.partial(Table, file, expected, skip=self._malformed.append)
        self.table: Table = open_table()
        self._has_header = True
        # `id` and the like are too common as values to show that a line is a header.
        telling = [*reading.columns.values(), *USUAL_NAMES["audio"], *USUAL_NAMES["transcript"]]
        if self.table.format == "csv" and not self.table.find(*telling):
            self._read_without_header(open_table)

    def lists_audio(self) -> bool:
        keys = ["audio", *(["transcript"] if self._reading.transcripts else [])]
        named = self._reading.columns
        return all(self.table.find(*([named[k]] if k in named else USUAL_NAMES[k])) for k in keys)

    def rows(self, advance: Callable[[int], None]) -> Iterator[AudioRows]:
        table, is_json = self.table, self.table.format == "jsonl"
        columns = AudioColumns(
            self._file,
            [name for name in table.names if self._has_header or name != "spoken"],
            self._reading.columns,
            self._reading,
            LATE_KEYS if is_json else (),
            typed=table.format != "csv",
        )
        textual = [columns.found.get(key) for key in _TEXTUAL]
        names = columns.needed if self._has_header else _HEADERLESS
        wanted = {
            f".{name}": Column([name], "text" if name in textual else "value", required=False)
            for name in names
        }
        for number, batch in enumerate(table.read(wanted, advance)):
            yield from self._take_malformed()
            arrays = {name: batch[f".{name}"] for name in names}
            if not self._has_header:
                arrays["text"] = self._transcripts(arrays, check=number == 0)
            rows = columns.rows(
                arrays, functools.partial(_place, table, batch[LINE]), self._measure
            )
            nameless = flags(pc.equal(pc.binary_length(rows.paths), 0))
            rows.add_fault(
                nameless, lambda _: "it has no audio path. Fill it in, or remove the row."
            )
            yield rows
        yield from self._take_malformed()

    def _read_without_header(self, open_table: Callable[..., Table]) -> None:
        """LJSpeech's `id|text|text as spoken`, or `path|text`, with any separator."""
        head = b"".join(block for _, block in itertools.islice(Lines(self._file, 1 << 16), 2))
        lines = [line for line in head.decode().split("\n") if line.strip(" |\t;,")][:8]
        starts = [re.match(r'("?)([^"|\t;,]+)\1([|\t;,])', line) for line in lines]
        for place, start in enumerate(starts):
            if start and self._finder.audio(start[2].strip()):
                if place:
                    raise DataError(
                        f"{self._file} has no column names that are known: {lines[0][:80]!r} "
                        "stands above its rows. Remove that if it is a title; else name the "
                        "columns, as in --column audio=NAME --column transcript=NAME (columns=)."
                    )
                break
        else:
            start = starts[0] if starts and starts[0] and starts[0][3] == "|" else None
        if start is None:
            return
        quoted = bool(start[1]) or {"|": False, "\t": None}.get(start[3], True)
        self.table = open_table(names=(*_HEADERLESS, "more"), separator=start[3], quoted=quoted)
        self._has_header = False
        if len(self.table.names) > (2 if is_audio(start[2]) else 3):
            raise self._needs_header()

    def _transcripts(self, arrays: dict[str, pa.Array], check: bool) -> pa.Array:
        """Of a table without a header: the text as it is spoken, or else as it is written."""
        written = pc.utf8_trim_whitespace(arrays["text"].fill_null(""))
        spoken = pc.utf8_trim_whitespace(arrays["spoken"].fill_null(""))
        chosen = pc.if_else(pc.equal(spoken, ""), written, spoken)
        if check and self._reading.transcripts:
            second, third, words = (a[:_SAMPLE].to_pylist() for a in (written, spoken, chosen))
            if not (is_spoken_form(second, third) and are_words(words)):
                raise self._needs_header(f" (its first row would get {words[0]!r})")
        return chosen

    def _needs_header(self, detail: str = "") -> DataError:
        return DataError(
            f"{self._file} has no header, and it is unclear which column holds the transcripts"
            f"{detail}. Add a first line that names every column, calling one audio and one text."
        )

    def _measure(self, rows: AudioRows, row: int) -> float | None:
        file = self._finder.audio(os.fsdecode(rows.paths[row].as_py()))
        try:
            return audio.probe(audio.Encoded(file)).seconds if file else None
        except audio.AudioError:
            return None

    def _take_malformed(self) -> Iterator[AudioRows]:
        taken = self._malformed[:]
        self._malformed.clear()
        return batched(AudioRecord(fault=message) for message in taken)


def _place(table: Table, lines: pa.Array, row: int) -> str:
    return table.where(lines[row].as_py())
