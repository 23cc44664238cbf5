"""Lhotse's CutSets, alone or as Shar, where a tar beside each holds the audio."""

import contextlib
import functools
import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from shardfeed import audio
from shardfeed.formats.speech.rows import COMMAND, Row
from shardfeed.tables import Table
from shardfeed.tables.text import Advance

_SLACK = 0.01  # seconds by which a supervision may overhang its cut
_SAVE_AUDIO = "Write the audio out first, with CutSet.save_audios or to_shar."
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError)

_Json = Mapping[str, Any]


class _CutError(Exception):
    """A cut or a supervision cannot be used. The text gives the cause and the remedy."""


def is_cut_set(table: Table) -> bool:
    names = table.first_names if table.format == "json" else ()
    return "type" in names and ("supervisions" in names or "tracks" in names)


class CutSet:
    """A cut with one supervision or none is an utterance. With several, each of those is.

    Cuts that overlap list each other's supervisions. Each is taken once, from a cut that holds it.
    """

    def __init__(self, table: Table, columns: Mapping[str, str]) -> None:
        self._table, self._columns = table, columns
        number = re.match(r"cuts(\.\d+)?", table.file.name)
        self._tar = f"recording{(number and number[1]) or ''}.tar"
        self._taken: set[Hashable] = set()

    def records(self, advance: Advance) -> Iterator[Row]:
        malformed: list[str] = []
        for line, cut in self._table.records(None, advance, malformed.append):
            yield from (Row(fault=malformed.pop(0)) for _ in malformed[:])
            yield from self._records_of(cut, line)
        yield from (Row(fault=message) for message in malformed)

    def _records_of(self, cut: _Json, line: int) -> list[Row]:
        def record(supervision: _Json, is_alone: bool) -> Row:
            try:
                found = _record(cut, supervision, is_alone, self._tar, self._columns)
            except _CutError as error:
                return Row(id=str(cut.get("id")), fault=f"{self._table.where(line)}: {error}")
            return found._replace(line=line)

        try:
            supervisions = cut.get("supervisions") or [{}]
            if len(supervisions) == 1:
                return [record(supervisions[0], True)]
            return [record(one, False) for one in supervisions if self._takes(cut, one)]
        except _MALFORMED as error:
            cause = f"it is not a Lhotse cut ({error!r}). Write it again."
            return [Row(fault=f"{self._table.where(line)}: {cause}")]

    def _takes(self, cut: _Json, supervision: _Json) -> bool:
        key = _key(supervision)
        if not _is_inside(cut, supervision):
            return key not in self._held  # else it is a fault
        is_new = key not in self._taken
        self._taken.add(key)
        return is_new

    @functools.cached_property
    def _held(self) -> set[Hashable]:
        """The supervisions that lie wholly inside some cut."""
        held: set[Hashable] = set()
        for _, cut in self._table.records(skip=lambda message: None):
            with contextlib.suppress(*_MALFORMED):
                held.update(_key(one) for one in cut["supervisions"] if _is_inside(cut, one))
        return held


def _key(supervision: _Json) -> Hashable:
    return tuple(str(supervision.get(name)) for name in ("recording_id", "id", "duration", "text"))


def _is_inside(cut: _Json, supervision: _Json) -> bool:
    offset, length = float(supervision.get("start", 0)), float(supervision.get("duration", 0))
    return not (offset < -_SLACK or offset + length > float(cut["duration"]) + _SLACK)


def _record(
    cut: _Json, supervision: _Json, is_alone: bool, tar: str, columns: Mapping[str, str]
) -> Row:
    recording = _recording(cut)
    own, spoken = _listed(cut["channel"]), _listed(supervision.get("channel", cut["channel"]))
    channels = [channel for channel in spoken if channel in own] or (own if is_alone else spoken)
    source, channel = _source(recording, channels)
    in_shar = source["type"] == "shar"  # then the tar has the cut's own audio

    start, duration = 0.0 if in_shar else float(cut["start"]), float(cut["duration"])
    if not _is_inside(cut, supervision):
        raise _CutError(
            f"the supervision {supervision.get('id')!r} reaches outside its cut, which lacks some "
            "of its words. Cut at supervisions, with trim_to_supervisions(keep_overlapping=False)."
        )
    if not is_alone:
        start += max(float(supervision.get("start", 0)), 0)
        duration = float(supervision.get("duration", 0))
    if not (0 <= start < 1e9 and 0 < duration < 1e9):
        raise ValueError(f"it starts at {start} s and lasts {duration} s")
    is_whole = start == 0 and abs(duration - float(recording["duration"])) < 1e-4

    others = {key: supervision.get(key) for key in ("speaker", "gender") if key in supervision}
    others["recording_id"] = recording["id"]
    for custom in (cut.get("custom"), supervision.get("custom")):
        others |= {k: v for k, v in (custom or {}).items() if not isinstance(v, dict)}
    described = {**supervision, **others}
    if missing := [name for name in columns.values() if name and name not in described]:
        raise _CutError(f"it has no {missing[0]!r}. Fill it in, or correct columns=.")
    own_id = cut["id"] if is_alone else supervision["id"]
    return Row(
        path=str(cut["id"] if in_shar else source["source"]),
        transcript=str(described.get(columns.get("transcript", "text")) or "").strip(),
        id=str(described[columns["segment_id"]] if columns.get("segment_id") else own_id),
        language=str(described.get(columns.get("language", "language")) or ""),
        start=math.nan if is_whole else start,
        duration=duration,
        channel=channel,
        archive=tar if in_shar else None,
        others=others,
    )


def _recording(cut: _Json) -> _Json:
    if cut["type"] not in ("MonoCut", "MultiCut", "Cut"):
        raise _CutError(f"it is a {cut['type']}, which only Lhotse can put together. {_SAVE_AUDIO}")
    if not cut.get("recording"):
        raise _CutError("it has no recording. Use cuts with audio: Lhotse's features are not read.")
    recording: _Json = cut["recording"]
    # Resampling is done here in any case.
    if lazy := [t["name"] for t in recording.get("transforms") or () if t["name"] != "Resample"]:
        raise _CutError(
            f"its recording has the transform {lazy[0]}, which only Lhotse can apply. {_SAVE_AUDIO}"
        )
    return recording


def _source(recording: _Json, channels: Sequence[int]) -> tuple[_Json, int]:
    """The file that holds the channels, and which of its own channels they are."""
    source = next((s for s in recording["sources"] if channels[0] in s["channels"]), None)
    if source is None or not {*channels} <= {*source["channels"]}:
        raise _CutError(
            f"its channels {channels} are not in one file. Choose one, with cut.to_mono() or "
            "with_channels()."
        )
    if source["type"] == "command":
        raise _CutError(f"{COMMAND} {_SAVE_AUDIO}")
    if source["type"] not in ("file", "url", "shar"):
        raise _CutError(f"its audio is of the type {source['type']!r}, not a file. {_SAVE_AUDIO}")
    # A recording may list only the first channel of a stereo file, so one channel is not "all".
    if len(channels) == len(source["channels"]) > 1:
        return source, audio.ALL_CHANNELS
    return source, audio.channel_code(map(source["channels"].index, channels))


def _listed(channels: Any) -> list[int]:
    return channels if isinstance(channels, list) else [channels]
