"""Kaldi's data directories: wav.scp and text, with segments, utt2spk and others if they exist."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa, pc
from shardfeed.audio import ALL_CHANNELS
from shardfeed.discovery import Folder
from shardfeed.formats.speech.arrays import flags
from shardfeed.formats.speech.layouts.manifests import is_table, pass_over_audio
from shardfeed.formats.speech.layouts.times import numbers
from shardfeed.formats.speech.rows import RowBatch
from shardfeed.formats.speech.sources import (
    OR_NO_TRANSCRIPTS,
    Reading,
    SpeechLayout,
    SpeechSource,
    is_searched,
)
from shardfeed.formats.speech.values import OtherColumns
from shardfeed.storage.files import File
from shardfeed.tables import read_blocks
from shardfeed.tables.text import Advance

_FILES = ("wav.scp", "text", "segments", "utt2spk", "utt2dur", "utt2lang", "spk2gender")
_SEGMENT = r"^(?P<recording>\S+)\s+(?P<start>\S+)\s+(?P<end>\S+)\s*(?P<channel>\d{0,3})$"


class KaldiDirectory(SpeechLayout):
    """A line of wav.scp names an audio file, or one inside an archive as `wav.ark:offset`."""

    name = "Kaldi directory"
    is_manifest = True

    def claim(self, folder: Folder, reading: Reading) -> Sequence[SpeechSource]:
        if "wav.scp" not in folder.names:
            return ()
        if is_searched(folder):
            pass_over_audio(folder)
            # Kaldi divides a directory for its jobs into copies called split4 and the like.
            folder.pass_over(n for n in folder.names if is_table(n) or re.match(r"split\d", n))
        return [self.source(*folder.take(_FILES), is_table=False)]

    def rows(self, source: SpeechSource, reading: Reading, advance: Advance) -> Iterator[RowBatch]:
        yield from _rows(source.files, reading.transcripts)
        advance(sum(file.size for file in source.files))


class _KeyedLines(NamedTuple):
    """A file whose every line is a key, white space and a value."""

    keys: pa.Array
    values: pa.Array

    @classmethod
    def read(cls, file: File | None) -> _KeyedLines:
        blocks = pa.array([b for _, b in read_blocks(file)] if file else [], pa.large_string())
        lines = pc.utf8_trim_whitespace(pc.split_pattern(blocks, "\n").flatten())
        lines = lines.filter(pc.not_equal(lines, ""))
        keys, values = pc.extract_regex(lines, r"^(?P<key>\S+)\s*(?P<value>.*)$").flatten()
        counts = keys.value_counts()
        if len(counts) < len(keys):
            twice = counts.filter(pc.greater(counts.field("counts"), 1))[0]["values"].as_py()
            raise DataError(f"{file} has more than one line for {twice!r}. Keep one.")
        return cls(keys, values)

    def get(self, keys: pa.Array) -> pa.Array:
        """The value of each key, or null."""
        return self.values.take(pc.index_in(keys, self.keys))


def _rows(files: Sequence[File], with_transcripts: bool) -> Iterator[RowBatch]:
    """`files` are those that the directory has, and the first is wav.scp."""
    folder, by_name = files[0].folder, {file.name: file for file in files}
    if with_transcripts and "text" not in by_name:
        raise DataError(
            f"{folder} has wav.scp but no file called text. Add it. {OR_NO_TRANSCRIPTS}"
        )

    def read(name: str) -> _KeyedLines:
        return _KeyedLines.read(by_name.get(name))

    recordings, text = read("wav.scp"), read("text")
    listing = "segments" if "segments" in by_name else "wav.scp"
    utterances = read("segments") if listing == "segments" else recordings
    unlisted = text.keys.filter(pc.invert(pc.is_in(text.keys, utterances.keys)))
    ids = pa.concat_arrays([utterances.keys, unlisted])
    if not len(ids):
        return
    segments = pc.extract_regex(utterances.get(ids), _SEGMENT) if listing == "segments" else None
    recording_ids = ids if segments is None else segments.flatten()[0]
    paths, transcripts = recordings.get(recording_ids), text.get(ids)
    speakers = read("utt2spk").get(ids)
    genders = read("spk2gender").get(speakers)
    others = {"speaker": speakers, "gender": genders, "recording_id": recording_ids}
    durations = numbers(read("utt2dur").get(ids))
    archives, offsets = pc.extract_regex(paths, r"^(?P<ark>[^|]*\.ark):(?P<at>\d{1,18})$").flatten()
    rows = RowBatch(
        ids=ids,
        transcripts=transcripts.fill_null(""),
        languages=read("utt2lang").get(ids).fill_null(""),
        paths=pc.coalesce(offsets, paths).fill_null("").cast(pa.large_binary()),
        archives=archives if archives.null_count < len(archives) else None,
        numbers={"duration": np.where((durations > 0) & (durations < 1e9), durations, np.nan)},
        default_channel=0,  # as Kaldi's own programs read a file of several
        others=OtherColumns({n: a for n, a in others.items() if a.null_count < len(a)}),
        place=lambda row: f"{folder}, utterance {ids[row].as_py()}",
    )
    fix = "Run Kaldi's utils/fix_data_dir.sh, or add the line."
    is_unlisted = np.arange(len(ids)) >= len(utterances.keys)
    rows.add_fault(is_unlisted, f"it is in text but not in {listing}. {fix}")
    if segments is not None:
        _fill_segments(rows, segments)
    rows.add_fault(flags(paths.is_null()), f"its recording is not in wav.scp. {fix}")
    if with_transcripts:
        rows.add_fault(flags(transcripts.is_null()), f"it is not in text. {fix}")
    rows.refuse_commands()
    yield rows


def _fill_segments(rows: RowBatch, segments: pa.StructArray) -> None:
    starts, ends, channels = map(numbers, segments.flatten()[1:])
    to_the_end = ends == -1
    valid = (starts >= 0) & (starts < 1e9) & (to_the_end | ((starts < ends) & (ends < 1e9)))
    cause = "its line in segments is not a recording, a start and a later end, in seconds"
    rows.add_fault(~valid, f"{cause}. Correct it.")
    rows.numbers["start"] = np.where(valid, starts, np.nan)
    rows.numbers["duration"] = (np.where(to_the_end, np.nan, ends) - rows["start"]).round(9)
    rows.numbers["channel"] = np.nan_to_num(channels, nan=ALL_CHANNELS).astype(np.int64)
