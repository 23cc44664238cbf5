"""What the columns of a table of audio mean, whichever format holds the table."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfeed._errors import DataError, spelt
from shardfeed.formats.speech.audio.clips import ALL_CHANNELS
from shardfeed.formats.speech.audio.rows import LANGUAGE_KEYS, TRANSCRIPT_KEYS, AudioRows, flags
from shardfeed.formats.speech.audio.times import TimeColumns, numbers
from shardfeed.formats.speech.audio.transcripts import are_file_names
from shardfeed.formats.speech.corpus import Reading
from shardfeed.formats.speech.table import NO_VALUE, plain_name
from shardfeed.formats.speech.table_writer import OtherColumns, as_text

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
# Keys that later JSON records may have, although the first ones do not.
LATE_KEYS = (
    *("offset", "start", "end", "duration", "channel", "channel_selector"),
    *("language", "lang", "shard_id", "_skipme"),
)

_IF_TEXT = " If the file holds only text, tokenize it with `shardfeed prepare text`."
_NOT_SET = (*NO_VALUE, "0", "0.0", "false", "no")
_MEAN = (*NO_VALUE, "average", "-1")
_CHANNEL_SPELLINGS = (("^(a|l|left)$", "0"), ("^(b|r|right)$", "1"), (r"^\[ *(\d+) *\]$", r"\1"))


class AudioColumns:
    """Turns batches of a table with the columns `names` into rows.

    Args:
        named: the table's names for ours, where the user or the layout gives them.
        late: more names, of columns that only later rows may have.
        typed: whether the table's format has types, which CSV has not.
    """

    def __init__(
        self,
        file: object,
        names: Sequence[str],
        named: Mapping[str, str],
        reading: Reading,
        late: Sequence[str] = (),
        typed: bool = True,
    ) -> None:
        self._file, self._typed, self._reading = file, typed, reading
        for key in (*named, "audio", *(["transcript"] if reading.transcripts else [])):
            choices = [named[key]] if key in named else USUAL_NAMES[key]
            if not find_name(names, choices):
                raise DataError(
                    f"{file} has no column {' or '.join(map(repr, choices))}. Its columns are "
                    f"{spelt(names)}. Name the one for the {key} with "
                    f'columns={{"{key}": NAME}} (--column {key}=NAME).'
                    + (_IF_TEXT if key == "audio" and key not in named else "")
                )
        late = [name for name in late if not find_name(names, [name])]
        known = [*names, *late]
        choices_of = {**USUAL_NAMES, **{key: [name] for key, name in named.items()}}
        found = {k: find_name(names, c) or find_name(known, c) for k, c in choices_of.items()}
        self.found = {key: name for key, name in found.items() if name}
        self._spellings = {  # of each of ours; a row has the first that it gives a value
            key: [name, *(other for other in choices_of[key] if other in late)]
            for key, name in self.found.items()
        }
        from_nemo = bool(find_name(names, ["audio_filepath"]))
        self._times = TimeColumns(file, names, late, {k: self.found[k] for k in named}, from_nemo)
        keys = ("audio", "transcript", "language")
        self._own_names = {key: self.found[key] for key in keys if key in self.found}
        ours = self._own_names.values()
        self._others = [n for n in names if n and n not in ours and names.count(n) == 1]
        self._has_channels: bool | None = True if "channel" in named else None
        self._checks_transcripts = "transcript" not in named

    @property
    def needed(self) -> list[str]:
        """The columns that `rows` wants."""
        ours = itertools.chain(*self._spellings.values())
        return [*dict.fromkeys([*ours, *self._times.names, *self._others])]

    def rows(
        self,
        batch: Mapping[str, pa.Array],
        place: Callable[[int], str],
        measure: Callable[[AudioRows, int], float | None],
    ) -> AudioRows:
        count = len(batch[self.found["audio"]])

        def text(key: str) -> pa.Array:
            given = [batch[name] for name in self._spellings.get(key, ())] or [pa.nulls(count)]
            return pc.utf8_trim_whitespace(pc.coalesce(*map(as_text, given)))

        ids, shards, transcripts = text("segment_id"), text("shard"), text("transcript")
        rows = AudioRows(
            ids=pc.if_else(pc.equal(ids, ""), None, ids),
            transcripts=transcripts.fill_null(""),
            languages=text("language").fill_null(""),
            paths=text("audio").fill_null("").cast(pa.binary()),
            starts=np.full(count, np.nan),
            durations=np.full(count, np.nan),
            channels=np.full(count, ALL_CHANNELS, np.int32),
            others=OtherColumns({name: batch[name] for name in self._others}, self._typed),
            place=place,
            own_names=self._own_names,
        )
        if shards.null_count < count:
            shards = pc.if_else(pc.equal(shards, ""), None, shards)
            rows.tars = pc.binary_join_element_wise("audio_", shards, ".tar", "").fill_null("")
        if self._reading.transcripts:
            self._check_transcripts(rows, transcripts)
        rows.refuse_commands()
        self._fill_channels(rows, text("channel"))
        self._times.fill(rows, batch, lambda row: measure(rows, int(row)))
        if (skips := text("skip")).null_count < count:
            rows.marked = ~flags(pc.is_in(pc.ascii_lower(skips.fill_null("")), pa.array(_NOT_SET)))
        return rows

    def _check_transcripts(self, rows: AudioRows, transcripts: pa.Array) -> None:
        lacking = flags(transcripts.is_null())
        rows.add_fault(lacking, lambda row: "it has no transcript. Fill it in, or remove the row.")
        if self._checks_transcripts and are_file_names(rows.transcripts[:64].to_pylist()):
            raise DataError(
                f"{self._file}: the column {self.found['transcript']!r} holds names of files, such "
                f"as {rows.transcripts[0].as_py()!r}. Put the words there, or name the column "
                'that has them with columns={"transcript": NAME} (--column transcript=NAME).'
            )
        self._checks_transcripts = False

    def _fill_channels(self, rows: AudioRows, written: pa.Array) -> None:
        """Channels are numbered from 0, or called A and B, or left and right. [1] is 1."""
        if written.null_count == len(rows):
            return
        texts = pc.ascii_lower(written.fill_null(""))
        texts = pc.if_else(pc.is_in(texts, pa.array(_MEAN)), None, texts)
        for pattern, number in _CHANNEL_SPELLINGS:
            texts = pc.replace_substring_regex(texts, pattern, number)
        values = numbers(texts)
        given = ~np.isnan(values)
        valid = (values >= 0) & (values < 1024) & (values == np.floor(values))
        if self._has_channels is None and given.any():  # else it is a broadcaster's name, say
            self._has_channels = bool(valid[given].mean() > 0.5)
        if self._has_channels:
            rows.channels[valid] = values[valid]
            rows.add_fault(
                given & ~valid,
                lambda row: f"its channel is {written[row].as_py()!r}. Write one number, from 0.",
            )


def find_name(names: Sequence[str], choices: Sequence[str]) -> str | None:
    """The spelling among `names` of the first of `choices` that is there, in any letter case."""
    for choice in choices:
        alike = (name for name in names if plain_name(name) == plain_name(choice))
        if found := choice if choice in names else next(alike, None):
            return found
    return None
