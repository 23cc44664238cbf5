"""The clips of a manifest: NeMo, Common Voice, audiofolder, LJSpeech and their like."""

import functools
import itertools
import math
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardfeed._errors import DataError, spelt
from shardfeed.formats.lines import Lines
from shardfeed.formats.tables import LINE, Column, Table
from shardfeed.prepare._clips import (
    LANGUAGE_KEYS,
    TRANSCRIPT_KEYS,
    Clip,
    Listed,
    Stored,
    is_audio,
    tar_members,
)
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.paths import StorageOptions, resolver

COLUMNS = {
    "audio": ("audio_filepath", "file_name", "path", "audio_path", "audio_file", "audio", "wav"),
    "transcript": TRANSCRIPT_KEYS,
    "language": LANGUAGE_KEYS,
    "offset": ("offset",),
    "duration": ("duration",),
}

_LJSPEECH = ("audio", "text", "spoken")
_AUDIO_FOLDERS = ("clips", "wavs")
_AT_A_TIME = 256


class Manifest:
    def __init__(
        self,
        file: File,
        columns: Mapping[str, str],
        root: str | os.PathLike[str] | None,
        options: StorageOptions | None,
    ) -> None:
        self.file = file
        self._root = root
        self._resolve = resolver(options)
        self._names = {**COLUMNS, **{key: (name,) for key, name in columns.items()}}
        self._required = {"audio", "transcript", *columns}
        self._malformed: list[str] = []
        self._tar = functools.lru_cache(maxsize=16)(self._read_tar)

    @functools.cached_property
    def _table(self) -> Table:
        expected = [name for names in self._names.values() for name in names]
        table = functools.partial(Table, self.file, expected, skip=self._malformed.append)
        found = table()
        if found.format != "csv":
            return found
        head = b"".join(block for _, block in itertools.islice(Lines(self.file, 1 << 16), 2))
        if not any(found.find(*names) for names in self._names.values()):
            return self._headerless(head.decode(), table) or found
        if b"client_id\t" in head:  # Common Voice's sentences hold unmatched quotes
            return table(quoted=False)
        return found

    def _headerless(self, head: str, table: Callable[..., Table]) -> Table | None:
        """LJSpeech's `id|text|text as spoken`, or `path|text`, with any separator."""
        lines = [line for line in head.split("\n") if line.strip(" |\t;,")][:8]
        starts = [re.match(r'("?)([^"|\t;,]+)\1([|\t;,])', line) for line in lines]
        for place, start in enumerate(starts):
            if start and self._audio(start[2].strip()):
                if place:
                    raise DataError(
                        f"{self.file} has no column names that are known: {lines[0][:80]!r} stands "
                        "above its rows. Remove that if it is a title; else name the columns, as "
                        "in --column audio=NAME --column transcript=NAME."
                    )
                break
        else:
            start = starts[0] if starts and starts[0] and starts[0][3] == "|" else None
        if start is None:
            return None
        quoted = bool(start[1]) or {"|": False, "\t": None}.get(start[3], True)
        found = table(names=(*_LJSPEECH, "more"), separator=start[3], quoted=quoted)
        if len(found.names) > (2 if is_audio(start[2]) else 3):
            raise DataError(
                f"{self.file} has no header, so its column of transcripts is not plain to see. "
                "Add a first line that calls one column audio and one text."
            )
        self._names |= {"audio": ("audio",), "transcript": ("text",), "spoken": ("spoken",)}
        return found

    def names_audio(self) -> bool:
        """Whether the file is a manifest at all."""
        try:
            return all(self._table.find(*self._names[key]) for key in ("audio", "transcript"))
        except DataError:
            return False

    def clips(self) -> Iterator[Listed]:
        table = self._table
        columns = {
            key: Column(names, "key", key in self._required) for key, names in self._names.items()
        }
        # Elsewhere a duration only describes the file, in any unit.
        if not (
            table.find("audio_filepath", *self._names["offset"]) or "duration" in self._required
        ):
            del columns["duration"]
        columns["shard"] = Column(["shard_id"], "key", required=False)
        for key, names in self._names.items():
            if key in self._required and not table.find(*names):
                raise DataError(
                    f"{self.file} has no column {' or '.join(map(repr, names))}. Its columns are "
                    f"{spelt(table.names)}. Name the one for the {key} with "
                    f"--column {key}=NAME (columns=)."
                )
        for batch in table.read(columns):
            yield from self._take_malformed()
            for start in range(0, len(batch), _AT_A_TIME):
                yield from for_each(self._clip, batch.slice(start, _AT_A_TIME).to_pylist())
        yield from self._take_malformed()

    def _take_malformed(self) -> list[str]:
        taken = self._malformed[:]
        self._malformed.clear()
        return taken

    def _clip(self, row: dict[str, Any]) -> Listed:
        where, source = self._table.where(row[LINE]), row["audio"]
        transcript = row.get("spoken") or row["transcript"]
        try:
            if not source or transcript is None:
                what = "transcript" if source else "audio path"
                raise ValueError(f"it has no {what}. Fill it in, or remove the row.")
            if source.endswith("|") or source.startswith("pipe:"):
                raise ValueError(f"{source!r} is a command, and none is ever run. Name a file.")
            offset, duration = (_seconds(key, row.get(key)) for key in ("offset", "duration"))
            audio = self._in_tar(source, row["shard"]) or self._audio(source)
            if audio is None:
                raise ValueError(
                    f"there is no audio file {source!r}. If the audio has moved, name its folder "
                    "with --root (root=)."
                )
        except ValueError as error:
            return f"{where}: {error}"
        return Clip(audio, source, transcript, row["language"] or None, where, offset, duration)

    def _in_tar(self, source: str, shard: str | None) -> Stored | None:
        members = None if shard is None else self._tar(shard)
        if members is None:
            return None
        whole = re.sub(r"-sub\d+(?=\.\w+$|$)", "", source)  # NeMo's name for a further stretch
        found = members.get(source) or members.get(whole)
        if found is None:
            raise ValueError(f"audio_{shard}.tar has no member {source}. Copy the tar again.")
        return found

    def _read_tar(self, shard: str) -> Mapping[str, Stored] | None:
        file = self._find(f"audio_{shard}.tar")
        return tar_members(file) if file else None

    def _audio(self, source: str) -> Stored | None:
        endings = [""] if is_audio(source) else ["", ".wav", ".flac", ".mp3"]  # LJSpeech has ids
        for path in dict.fromkeys([source, source.replace("\\", "/")]):
            for ending in endings:
                if file := self._find(path + ending):
                    return Stored.whole(file)
        return None

    def _find(self, path: str) -> File | None:
        if "\0" in path or max(map(len, path.encode().split(b"/"))) > 255:  # a transcript, say
            return None
        whole = "://" in path or path.startswith(("/", "~"))
        if whole and not self._root:
            store, path = self._resolve(path)
            return store.stat(path)
        # Of a path from another machine, some last part lies under the root.
        steps = path.split("/")
        tails = ["/".join(steps[n:]) for n in range(1, len(steps))] if whole else [path]
        found = (
            store.stat(_joined(folder, posixpath.normpath(tail)))
            for store, folder in self._places
            for tail in tails
        )
        return next(filter(None, found), None)

    @functools.cached_property
    def _places(self) -> list[tuple[Store, str]]:
        """Where relative paths are tried, in order."""
        store, top = (
            self._resolve(self._root) if self._root else (self.file.store, self.file.folder)
        )
        names = store.listdir(top) or ()
        places = [(store, top), *((store, f"{top}/{n}") for n in _AUDIO_FOLDERS if n in names)]
        if not self._root:
            above = [top[: slash.start()] for slash in re.finditer(r"(?<=[^/:])/", top)]
            places += [self._resolve("."), *((store, folder) for folder in reversed(above))]
        return places


def _joined(folder: str, path: str) -> str:
    while path.startswith("../"):  # object stores know no parent
        folder, path = folder.rpartition("/")[0], path[3:]
    return f"{folder}/{path}"


def _seconds(name: str, written: str | None) -> float | None:
    if not written or written.lower() in ("n/a", "na", "nan", "null", "none"):
        return None
    try:
        ambiguous = re.fullmatch(r"[1-9]\d{0,2},\d{3}", written)
        seconds = math.nan if ambiguous else float(written.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise ValueError(f"its {name} is {written!r}. Write it in seconds, like 1234.5.")
    return seconds
