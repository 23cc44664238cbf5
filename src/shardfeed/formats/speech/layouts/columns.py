"""What the columns of a table of audio mean, whichever format holds the table."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from shardfeed import audio
from shardfeed._errors import DataError, spelt
from shardfeed._lazy import pa, pc
from shardfeed.formats.speech.arrays import flags
from shardfeed.formats.speech.layouts.times import Measure, TimeColumns
from shardfeed.formats.speech.layouts.transcripts import are_file_names
from shardfeed.formats.speech.rows import (
    HEEDED_COLUMNS,
    LANGUAGE_KEYS,
    TRANSCRIPT_KEYS,
    UNPLACED,
    RowBatch,
)
from shardfeed.formats.speech.sources import OR_NO_TRANSCRIPTS, Reading
from shardfeed.formats.speech.values import NO_VALUE, OtherColumns, as_text, numbered
from shardfeed.tables import Table, find_name

# The names that manifests have for each of our columns, by rank. Times are in `times.py`.
USUAL_NAMES = {
    "audio": ("audio_filepath", "file_name", "path", "audio_path", "audio_file", "audio", "wav"),
    "transcript": TRANSCRIPT_KEYS,
    "language": LANGUAGE_KEYS,
    "segment_id": ("segment_id", "utterance_id", "utt_id", "id"),
    "channel": ("channel", "channel_selector"),
    "shard": ("shard_id",),  # NeMo's, for audio_<n>.tar
    "skip": ("_skipme",),  # NeMo's
}

_IF_ABSENT = {
    "audio": " If the file holds only text, tokenize it with `shardfeed prepare text`.",
    "transcript": f" {OR_NO_TRANSCRIPTS}",
}
_NOT_SET = (*NO_VALUE, "0", "0.0", "false", "no")
_MEAN = (*NO_VALUE, "average", "-1")
_SIDES = {"a": "0", "l": "0", "left": "0", "b": "1", "r": "1", "right": "1"}
_NO_CHANNEL = 1 << 62


def names_for(key: str, named: Mapping[str, str]) -> Sequence[str]:
    """The names that one of our columns may have, by rank. `named` is the user's `columns=`."""
    return [*filter(None, [named[key]])] if key in named else USUAL_NAMES[key]


class AudioColumns:
    """Turns batches of a table's columns `names` into rows. `named` has its names for ours."""

    def __init__(
        self, table: Table, names: Sequence[str], named: Mapping[str, str], reading: Reading
    ) -> None:
        self._table, self._reading = table, reading
        needed = ["audio", *["transcript"] * reading.transcripts]
        for key in (*needed, *(key for key in named if named[key])):
            if not find_name(names, *(choices := names_for(key, named))):
                raise DataError(
                    f"{table.file} has no column {' or '.join(map(repr, choices))}. Its columns "
                    f'are {spelt(names)}. Name the right one with columns={{"{key}": NAME}}.'
                    + ("" if key in named else _IF_ABSENT[key])
                )
        self._found: dict[str, list[str]] = {}  # a row has the first of these that it gives a value
        for key in USUAL_NAMES:
            found = [*filter(None, (find_name(names, name) for name in names_for(key, named)))]
            self._found[key] = found if key in ("language", "channel") else found[:1]
        spellings = {key: find_name(names, name) or "" for key, name in named.items()}
        from_nemo = bool(find_name(names, "audio_filepath"))
        self._times = TimeColumns(
            table.file, names, spellings, from_nemo, reading.durations == "cut"
        )
        keys = ("audio", "transcript", "language")
        self._own_names = {key: self._found[key][0] for key in keys if self._found[key]}
        ours = {*self._own_names.values()}.difference(HEEDED_COLUMNS)
        self._others = [n for n in names if n and n not in ours and names.count(n) == 1]
        self._has_channels = "channel" in named or bool(find_name(names, "channel_selector"))
        self._checks_transcripts = reading.transcripts and "transcript" not in named
        self.textual = [name for key in (*keys, "segment_id") for name in self._found[key][:1]]
        self.needed = [*dict.fromkeys([*self.textual, *self._others])]

    def rows(
        self,
        batch: Mapping[str, pa.Array],
        lines: np.ndarray,
        measure: Measure,
        sizes: np.ndarray | None = None,
    ) -> RowBatch:
        """`sizes` are those of the audio files, where the table holds them."""

        def text(key: str) -> pa.Array:
            given = [batch[name] for name in self._found[key] if name in batch]
            texts = map(as_text, given or [pa.nulls(len(lines))])
            return pc.utf8_trim_whitespace(pc.coalesce(*texts))

        ids, shards, transcripts = text("segment_id"), text("shard"), text("transcript")
        rows = RowBatch(
            ids=pc.if_else(pc.equal(ids, ""), None, ids),
            transcripts=transcripts.fill_null(""),
            languages=text("language").fill_null(""),
            paths=text("audio").fill_null("").cast(pa.binary()),
            others=OtherColumns({name: batch[name] for name in self._others}, self._table.typed),
            place=lambda row: self._table.where(lines[row]),
            numbers={"line": lines, **({} if sizes is None else {"size": sizes})},
            own_names=self._own_names,
        )
        if sizes is None and shards.null_count < len(rows):
            shards = pc.if_else(pc.equal(shards, ""), None, shards)
            rows.archives = pc.binary_join_element_wise("audio_", shards, ".tar", "")
        if self._reading.transcripts:
            lacking = flags(transcripts.is_null())
            rows.add_fault(lacking, "it has no transcript. Fill it in, or remove the row.")
        if self._checks_transcripts and are_file_names(rows.transcripts[:64].to_pylist()):
            raise DataError(
                f"{self._table.file}: the column {self._own_names['transcript']!r} holds names of "
                f"files, such as {rows.transcripts[0].as_py()!r}. Put the words there, or name the "
                'column that has them with columns={"transcript": NAME}.'
            )
        self._checks_transcripts = False
        rows.refuse_commands()
        nameless = pc.binary_length(rows.paths).to_numpy() == 0
        absent = nameless if sizes is None else nameless & (sizes == UNPLACED)
        rows.add_fault(absent, "it has no audio path. Fill it in, or remove the row.")
        if self._found["channel"]:
            self._fill_channels(rows, text("channel"))
        self._times.fill(rows, batch, measure)
        if self._found["skip"]:
            skips = pc.ascii_lower(text("skip").fill_null(""))
            rows.numbers["marked"] = ~flags(pc.is_in(skips, pa.array(_NOT_SET)))
        return rows

    def _fill_channels(self, rows: RowBatch, written: pa.Array) -> None:
        """A column in which no value is a channel holds something else, such as broadcasters."""
        seen: dict[str, int] = {}
        places = numbered(written.fill_null(""), seen)
        codes = np.array([_channel_code(text.lower()) for text in seen], np.int64)
        self._has_channels |= any(code not in (_NO_CHANNEL, audio.ALL_CHANNELS) for code in codes)
        if self._has_channels:
            wrong = codes[places] == _NO_CHANNEL
            rows["channel"][~wrong] = codes[places][~wrong]
            rows.add_fault(
                wrong,
                lambda row: (
                    f"its channel is {written[row].as_py()!r}. Write a number from 0 or a list of "
                    'them, or pass columns={"channel": ""} if that column means something else.'
                ),
            )


def _channel_code(text: str) -> int:
    """Channels are numbered from 0, or called A and B, or left and right. [0, 1] is both."""
    if text in _MEAN:
        return audio.ALL_CHANNELS
    names = (_SIDES.get(name, name) for name in re.split(r"[\s,;]+", text.strip("[]() ")))
    try:
        channels = [int(name.removesuffix(".0")) for name in names]
        return audio.channel_code(channels) if max(channels) < 1024 else _NO_CHANNEL
    except ValueError:
        return _NO_CHANNEL
