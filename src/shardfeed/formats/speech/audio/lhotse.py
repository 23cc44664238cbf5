"""Lhotse's CutSets, alone or as Shar, where a tar beside each holds the audio."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardfeed.formats.json_documents import JsonDocument, is_json_document
from shardfeed.formats.lines import Lines
from shardfeed.formats.speech.audio.clips import ALL_CHANNELS
from shardfeed.formats.speech.audio.rows import AudioRecord, command_fault
from shardfeed.storage.files import File

_SLACK = 0.01  # seconds by which a supervision may overhang its cut
_SAVE_AUDIO = "Write the audio out first, with CutSet.save_audios or to_shar."

_Json = Mapping[str, Any]


class _CutError(Exception):
    """A cut or a supervision cannot be used. The text gives the cause and the remedy."""


def is_cut_set(names: Sequence[str]) -> bool:
    """Whether JSON lines with these keys are cuts."""
    return "type" in names and ("supervisions" in names or "tracks" in names)


def cut_records(
    file: File, columns: Mapping[str, str], advance: Callable[[int], None]
) -> Iterator[AudioRecord]:
    """A cut with one supervision or none is an utterance. With several, each of those is."""
    tar = "recording." + file.name.removeprefix("cuts.").partition(".jsonl")[0] + ".tar"
    for line, text in _json_texts(file, advance):
        if text.strip():
            yield from _records_of_line(text, f"{file}, line {line}", tar, columns)


def _json_texts(file: File, advance: Callable[[int], None]) -> Iterator[tuple[int, bytes]]:
    """The records of JSON lines or of a JSON array, each with its line."""
    if is_json_document(next(Lines(file, 1 << 16).pieces(), b"")):
        yield from JsonDocument(file)
        advance(file.size)
        return
    lines, done = Lines(file), 0
    for first, block in lines:
        advance(lines.consumed - done)
        done = lines.consumed
        yield from enumerate(block.split(b"\n"), first)


def _records_of_line(
    text: bytes, place: str, tar: str, columns: Mapping[str, str]
) -> list[AudioRecord]:
    def record(cut: _Json, supervision: _Json, is_alone: bool) -> AudioRecord:
        try:
            return _record(cut, supervision, is_alone, tar, columns)._replace(place=place)
        except _CutError as error:
            return AudioRecord(id=str(cut.get("id")), fault=f"{place}: {error}")

    try:
        cut = json.loads(text)
        supervisions = cut.get("supervisions") or [{}]
        return [record(cut, one, len(supervisions) == 1) for one in supervisions]
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        return [AudioRecord(fault=f"{place}: it is not a Lhotse cut ({error!r}). Write it again.")]


def _record(
    cut: _Json, supervision: _Json, is_alone: bool, tar: str, columns: Mapping[str, str]
) -> AudioRecord:
    recording = _recording(cut)
    channels = cut["channel"] if is_alone else supervision.get("channel", cut["channel"])
    source, channel = _source(recording, channels if isinstance(channels, list) else [channels])
    in_shar = source["type"] == "shar"  # then the tar has the cut's own audio

    start, duration = 0.0 if in_shar else float(cut["start"]), float(cut["duration"])
    offset, length = float(supervision.get("start", 0)), float(supervision.get("duration", 0))
    if offset < -_SLACK or offset + length > duration + _SLACK:
        raise _CutError(
            f"the supervision {supervision.get('id')!r} reaches outside its cut, which lacks some "
            "of its words. Cut at supervisions, with trim_to_supervisions(keep_overlapping=False)."
        )
    if not is_alone:
        start, duration = start + max(offset, 0), length
    if not (0 <= start < 1e9 and 0 < duration < 1e9):
        raise ValueError(f"it starts at {start} s and lasts {duration} s")
    is_whole = start == 0 and abs(duration - float(recording["duration"])) < 1e-4

    others = {key: supervision.get(key) for key in ("speaker", "gender") if key in supervision}
    others["recording_id"] = recording["id"]
    for custom in (cut.get("custom"), supervision.get("custom")):
        others |= {k: v for k, v in (custom or {}).items() if not isinstance(v, dict)}
    described = {**supervision, **others}
    if missing := [n for key, n in columns.items() if key != "audio" and n not in described]:
        raise _CutError(f"it has no {missing[0]!r}. Fill it in, or correct columns= (--column).")
    own_id = cut["id"] if is_alone else supervision["id"]
    return AudioRecord(
        path=str(cut["id"] if in_shar else source["source"]),
        transcript=str(described.get(columns.get("transcript", "text")) or "").strip(),
        id=str(described[columns["segment_id"]] if "segment_id" in columns else own_id),
        language=str(described.get(columns.get("language", "language")) or ""),
        start=math.nan if is_whole else start,
        duration=duration,
        channel=channel,
        tar=tar if in_shar else "",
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
    whole = source is not None and sorted(channels) == sorted(source["channels"])
    if source is None or (len(channels) > 1 and not whole):
        raise _CutError(
            f"its channels {channels} are neither one channel nor one whole file. Choose one, with "
            "cut.to_mono() or with_channels()."
        )
    if source["type"] == "command":
        raise _CutError(f"{command_fault(source['source'])} {_SAVE_AUDIO}")
    if source["type"] not in ("file", "url", "shar"):
        raise _CutError(f"its audio is of the type {source['type']!r}, not a file. {_SAVE_AUDIO}")
    # A recording may list only the first channel of a stereo file, so one channel is not "all".
    return source, source["channels"].index(channels[0]) if len(channels) == 1 else ALL_CHANNELS
