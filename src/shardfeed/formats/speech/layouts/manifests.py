"""Tables of audio: NeMo's, Common Voice's, audiofolder's, LJSpeech's, Lhotse's and the like."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from shardfeed import audio
from shardfeed._errors import DataError
from shardfeed._lazy import pa, pc
from shardfeed.discovery import Folder
from shardfeed.discovery.splits import splits_named
from shardfeed.formats.speech.arrays import spread
from shardfeed.formats.speech.layouts import lhotse, librispeech
from shardfeed.formats.speech.layouts.columns import USUAL_NAMES, AudioColumns, names_for
from shardfeed.formats.speech.layouts.embedded import EmbeddedAudio
from shardfeed.formats.speech.layouts.side_files import clips_and_sides
from shardfeed.formats.speech.layouts.times import ROLES
from shardfeed.formats.speech.layouts.transcripts import are_words, is_spoken_form
from shardfeed.formats.speech.paths import (
    ANCHORS,
    AUDIO_FOLDERS,
    TAR,
    AudioFinder,
    is_audio,
    may_be_audio,
)
from shardfeed.formats.speech.rows import Row, RowBatch, batched
from shardfeed.formats.speech.sources import (
    AUDIO_COLUMNS,
    OR_NO_TRANSCRIPTS,
    Reading,
    SpeechLayout,
    SpeechSource,
    is_searched,
)
from shardfeed.storage.files import File
from shardfeed.tables import LINE, Column, Table, find_name, open_table, read_lines, suffix_of
from shardfeed.tables.text import Advance

if TYPE_CHECKING:
    from shardfeed.tables.columnar import ColumnarTable

_TABLE = re.compile(r"\.(jsonl?|[ct]sv|parquet|arrow)(\.(gz|gzip|zstd?|xz|bz2))?$", re.IGNORECASE)
_COMMON_VOICE = r"((in|un)?validated(_sentences)?|other|reported|clip_durations)\.tsv"
# Manifests that are known by their names, by rank, each with the tables that belong beside it.
_STANDARD = {
    r"metadata\.(csv|jsonl|parquet)": "",
    r"(dev|test|train)\.tsv": _COMMON_VOICE,
    r"validated\.tsv": _COMMON_VOICE,
    r"cuts\.\d+\.jsonl(\.gz)?": r".*\.\d+\.jsonl(\.gz)?",  # Lhotse's Shar
}
_DATASETS_OWN = re.compile(r"(dataset_dict|dataset_infos?|state)\.json|cache-\w+\.arrow")
# In an audiofolder, the folder of a clip may name its split.
_SPLIT_FOLDER = r"^(?:data/)?(?P<split>train|test|val|valid|validation|dev|eval)/"
_HEADERLESS = ("audio", "text", "spoken")  # LJSpeech's columns
_SAMPLE = 64  # rows by which columns without a header are judged


class AudioManifest(SpeechLayout):
    """A table with one row an utterance, which names its audio file or holds it."""

    name = "audio manifest"
    columns = AUDIO_COLUMNS
    is_manifest = True

    def claim(self, folder: Folder, reading: Reading) -> Sequence[SpeechSource]:
        searched = is_searched(folder)
        names = [*filter(is_table if searched else _may_be_table, folder.names)]
        sides = set(clips_and_sides(folder.names)[1] if names else ())
        names = [name for name in names if name not in sides]
        if not searched:
            return [self.source(file) for file in folder.take(names)]
        standard = [self.source(file) for file in _standard(folder, names)]
        others = _manifests(folder, names, reading, is_strict=not (standard or sides))
        if standard or others:
            pass_over_audio(folder)
        sources = [*standard]
        for source in (self.source(file) for file in others):
            if standard and not splits_named(source.files[0].name):  # perhaps another version
                source.names = _first_clips(source, reading)
                standard[0].covers = [*standard[0].covers, source]
            else:
                sources.append(source)
        return sources

    def rows(self, source: SpeechSource, reading: Reading, advance: Advance) -> Iterator[RowBatch]:
        table = _open(source.files[0], reading)
        if lhotse.is_cut_set(table):
            yield from batched(lhotse.CutSet(table, reading.columns).records(advance))
        elif embedded := _embedded(table, reading):
            yield from embedded.rows()
            advance(table.file.size)
        else:
            yield from _named_audio(table, source, reading, advance)


def _named_audio(
    headed: Table, source: SpeechSource, reading: Reading, advance: Advance
) -> Iterator[RowBatch]:
    """The rows of a table that names its audio files."""
    table = _without_header(headed, source, reading) or headed
    names = [name for name in table.names if table is headed or name != "spoken"]
    columns = AudioColumns(table, names, reading.columns, reading)
    wanted = {
        f".{name}": Column([name], "text" if name in columns.textual else "value", False)
        for name in (columns.needed if table is headed else _HEADERLESS)
    }
    malformed: list[str] = []
    for number, batch in enumerate(table.read(wanted, advance, malformed.append)):
        yield from batched(Row(fault=malformed.pop(0)) for _ in malformed[:])
        arrays = {name[1:]: batch[name] for name in wanted}
        if table is not headed:
            arrays["text"] = _spoken(table, arrays, check=number == 0 and reading.transcripts)
        paths = pc.utf8_trim_whitespace(arrays[columns.textual[0]].fill_null(""))
        finder = AudioFinder(source, reading, paths.take(spread(len(paths), ANCHORS)).to_pylist)
        rows = columns.rows(arrays, batch[LINE].to_numpy(), partial(_measure, finder, paths))
        if table.file.name.startswith("metadata.") and not find_name(names, "split"):
            rows.split_values = pc.extract_regex(paths, _SPLIT_FOLDER).flatten()[0]
        yield rows
    yield from batched(Row(fault=message) for message in malformed)


def _spoken(table: Table, arrays: Mapping[str, pa.Array], check: bool) -> pa.Array:
    """The transcripts of a table without a header: as they are spoken, or else as written."""
    written, spoken = (pc.utf8_trim_whitespace(arrays[n].fill_null("")) for n in _HEADERLESS[1:])
    chosen = pc.if_else(pc.equal(spoken, ""), written, spoken)
    second, third, words = (one[:_SAMPLE].to_pylist() for one in (written, spoken, chosen))
    if check and not (is_spoken_form(second, third) and are_words(words)):
        raise _needs_header(table.file, f" (its first row would get {words[0]!r})")
    return chosen


def is_table(name: str) -> bool:
    return _TABLE.search(name) is not None


def _may_be_table(name: str) -> bool:
    return not (may_be_audio(name) or TAR.search(name) or name.endswith(librispeech.TRANSCRIPTS))


def family(path: str) -> str:
    """What the numbered shards of one manifest have in common."""
    return re.sub(r"-\d{5}-of-\d{5}(-[0-9a-f]+)?(?=\.(parquet|arrow)$)|\d", "", path)


def pass_over_audio(folder: Folder) -> None:
    """Beside a manifest, audio is what that lists. Its folders are too large to search for more."""
    inner = (*AUDIO_FOLDERS, "audio", "wav", "sharded_manifests")  # the last is NeMo's second copy
    folder.pass_over(itertools.chain(*clips_and_sides(folder.names)))
    folder.pass_over(name for name in folder.names if name in inner or TAR.search(name))


def lists_audio(file: File, reading: Reading) -> bool:
    """Whether a table has columns of audio and of transcripts."""
    return not _why_not(file, reading)[0]


def _open(file: File, reading: Reading) -> Table:
    usual = itertools.chain(*USUAL_NAMES.values(), ROLES)
    return open_table(file, [*reading.columns.values(), *usual], late_keys=reading.late_keys)


def _embedded(table: Table, reading: Reading) -> EmbeddedAudio | None:
    if table.format not in ("parquet", "arrow"):
        return None
    embedded = EmbeddedAudio(cast("ColumnarTable", table), reading)
    return embedded if embedded.column else None


def _standard(folder: Folder, names: Sequence[str]) -> list[File]:
    """Claims the manifests that are known by their names, and what belongs to them."""
    for pattern, companions in _STANDARD.items():
        if files := folder.take(name for name in names if re.fullmatch(pattern, name.lower())):
            folder.pass_over(name for name in names if re.fullmatch(companions, name.lower()))
            return files
    files = folder.take(_saved_by_datasets(folder))
    folder.pass_over(filter(_DATASETS_OWN.fullmatch, names))
    return files


def _manifests(
    folder: Folder, names: Sequence[str], reading: Reading, is_strict: bool
) -> list[File]:
    """Claims the other tables. If `is_strict`, one that may be meant for a manifest is refused."""
    files = []
    rest = folder.take(name for name in names if name in folder.names)
    for _, (first, *more) in itertools.groupby(rest, lambda file: family(file.name)):
        cause, is_doubtful = _why_not(first, reading)
        if not cause:
            files += [first, *more]
        elif is_doubtful and is_strict:
            folder.refuse(first.name, f"{cause} If it lists no utterances, name the files that do.")
    return files


def _first_clips(source: SpeechSource, reading: Reading) -> list[str]:
    table = _open(source.files[0], reading)
    table = _without_header(table, source, reading) or table
    column = find_name(table.first_names, *names_for("audio", reading.columns)) or ""
    return [str(record.get(column)).rpartition("/")[2][:255] for record in table.sample()]


def _why_not(file: File, reading: Reading) -> tuple[str, bool]:
    """Why a table is no manifest, or ""; and whether it may have been meant for one."""
    try:
        table = _open(file, reading)
        if lhotse.is_cut_set(table):
            return "", True
        table = _without_header(table, AudioManifest().source(file), reading) or table
        names = table.first_names
        has_audio = _embedded(table, reading) or find_name(
            names, *names_for("audio", reading.columns)
        )
    except DataError as error:
        return str(error), suffix_of(file.name) != ".json"  # which holds any settings
    has_text = find_name(names, *names_for("transcript", reading.columns))
    if has_audio and (has_text or not reading.transcripts):
        return "", True
    key = "transcript" if has_audio else "audio"
    cause = f'{file} has no column for the {key}. Name it with columns={{"{key}": NAME}}.'
    return f"{cause} {OR_NO_TRANSCRIPTS}" if has_audio else cause, bool(has_audio or has_text)


def _saved_by_datasets(folder: Folder) -> list[str]:
    """The Arrow files of a `save_to_disk` folder, without any that an earlier save left there."""
    state = folder.file("state.json") if "state.json" in folder.names else None
    try:
        entries = json.loads(state.read())["_data_files"] if state else []
        saved = [str(entry["filename"]) for entry in entries]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    if saved:
        saved = folder.listed("state.json", saved, set(saved).__contains__)
        folder.pass_over(name for name in folder.names if name.endswith(".arrow"))
    return saved


def _without_header(table: Table, source: SpeechSource, reading: Reading) -> Table | None:
    """The table again, if it is LJSpeech's `id|text|text as spoken` or `path|text`."""
    # `id` and the like are too common as values to show that a line is a header.
    telling = [*reading.columns.values(), *USUAL_NAMES["audio"], *USUAL_NAMES["transcript"]]
    if table.format != "csv" or table.find(*filter(None, telling)):
        return None
    lines = (line for _, line in read_lines(table.file) if line.strip(" |\t;,"))
    first = list(itertools.islice(lines, ANCHORS))
    starts = [re.match(r'("?)([^"|\t;,]+)\1([|\t;,])', line) for line in first]
    paths = [start[2].strip() if start else "" for start in starts]
    finder = AudioFinder(source, reading, lambda: [*filter(None, paths)])
    found = [bool(path and finder.file(path)) for path in paths]
    if any(found) and not found[0]:
        raise DataError(
            f"{table.file} has no column names that are known: {first[0][:80]!r} stands above its "
            'rows. Remove that if it is a title; else name the columns, as in columns={"audio": '
            'NAME, "transcript": NAME}.'
        )
    if not (start := starts[0] if starts else None) or not (found[0] or start[3] == "|"):
        return None
    quoted = bool(start[1]) or {"|": False, "\t": None}.get(start[3], True)
    table = open_table(table.file, names=(*_HEADERLESS, "more"), separator=start[3], quoted=quoted)
    if len(table.names) > (2 if is_audio(start[2]) else 3):
        raise _needs_header(table.file)
    return table


def _needs_header(file: File, detail: str = "") -> DataError:
    return DataError(
        f"{file} has no header, and it is unclear which column holds the transcripts{detail}. Add "
        "a first line that names every column, calling one audio and one text."
    )


def _measure(finder: AudioFinder, paths: pa.Array, row: int) -> float:
    file = finder.file(paths[row].as_py())
    try:
        return audio.probe(audio.AudioFile(file)).seconds if file else math.nan
    except audio.AudioError:
        return math.nan
