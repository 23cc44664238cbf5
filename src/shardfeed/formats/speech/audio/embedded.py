"""Parquet and Arrow tables that hold the audio files themselves, as Hugging Face writes them.

Where a file's bytes lie in the table as they are, they are read in place. Where they are
compressed, each row group is decoded into the cache when it is first needed.
"""

import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from shardfeed import audio
from shardfeed._errors import DataError
from shardfeed.formats.speech.audio.columns import USUAL_NAMES, AudioColumns, find_name
from shardfeed.formats.speech.audio.rows import UNPLACED, AudioRows, DecodedCells, flags
from shardfeed.formats.speech.corpus import Reading
from shardfeed.storage.files import File, refuse_lfs_pointer

_ARROW_FILE, _ARROW_STREAM, _PARQUET = b"ARRO", b"\xff\xff\xff\xff", b"PAR1"


class EmbeddedAudio:
    """A Parquet or Arrow file. `column` is that of its audio files, or None if it has none."""

    def __init__(self, file: File, reading: Reading) -> None:
        self._file, self._reading = file, reading
        with _opened(file) as (_, schema, _):
            self.names: list[str] = schema.names
        holding = [field.name for field in schema if _holds_files(field.type)]
        arrays = [field.name for field in schema if _holds_samples(field.type)]
        named = [reading.columns["audio"]] if "audio" in reading.columns else USUAL_NAMES["audio"]
        if not holding and (name := find_name(self.names, named)) in arrays:
            raise DataError(
                f"{file}: the column {name!r} holds arrays of samples, not audio files. Save "
                f"the dataset again after cast_column({name!r}, datasets.Audio())."
            )
        if "audio" in reading.columns:
            self.column = find_name(holding, [reading.columns["audio"]])
        elif len(holding) > 1 and not find_name(holding, ["audio"]):
            raise DataError(
                f"{file} has several columns of files: {', '.join(holding)}. Name the one to "
                'read with columns={"audio": NAME} (--column audio=NAME).'
            )
        else:
            self.column = find_name(holding, ["audio", *holding])
        self._unused = [name for name in holding if name != self.column]

    def lists_audio(self) -> bool:
        wanted = self._reading.columns.get("transcript")
        choices = [wanted] if wanted else USUAL_NAMES["transcript"]
        described = not self._reading.transcripts or find_name(self.names, choices)
        return bool(described and (self.column or find_name(self.names, USUAL_NAMES["audio"])))

    def rows(self, advance: Callable[[int], None]) -> Iterator[AudioRows]:
        named = {**self._reading.columns, **({"audio": self.column} if self.column else {})}
        names = [name for name in self.names if name not in self._unused]
        columns = AudioColumns(self._file, names, named, self._reading)
        listed: list[AudioRows] = []
        sizes, places, done = [0], [], 0
        with _opened(self._file) as (stream, _, groups):
            for group in groups(columns.needed, 0):
                rows, cells = self._rows_of(group, columns, done)
                lengths = pc.binary_length(cells).fill_null(0).to_numpy().astype(np.int64)
                starts = sum(sizes) + np.cumsum(lengths) - lengths
                rows.ranges = np.column_stack([starts, lengths])
                rows.ranges[flags(cells.is_null())] = UNPLACED
                places.append(stream.places_of(cells))
                sizes.append(int(lengths.sum()))
                listed.append(rows)
                done += len(rows)
        in_place = all(offsets is not None for offsets in places)
        for rows, offsets in zip(listed, places, strict=True):
            if in_place and rows.ranges is not None:
                rows.ranges[:, 0] = offsets
            else:
                rows.cells = DecodedCells(columns.found["audio"], sizes[1:])
        advance(self._file.size)
        return (rows for rows in listed if len(rows))

    def _rows_of(
        self, group: pa.Table, columns: AudioColumns, before: int
    ) -> tuple[AudioRows, pa.Array]:
        name = columns.found["audio"]
        # Copied, or each small column would keep the memory of the group's audio alive.
        every = pa.array(np.arange(len(group)))
        arrays = {n: group[n].take(every).combine_chunks() for n in group.schema.names if n != name}
        cells, paths = _cells_and_paths(group[name])
        arrays[name] = paths.take(every)

        def measure(_: AudioRows, row: int) -> float | None:
            with contextlib.suppress(audio.AudioError):
                return audio.probe(cells[row].as_py()).seconds if cells[row].is_valid else None
            return None

        file = self._file
        rows = columns.rows(arrays, lambda row: f"{file}, row {before + row + 1}", measure)
        absent = flags(cells.is_null()) & flags(pc.equal(pc.binary_length(rows.paths), 0))
        rows.add_fault(absent, lambda _: "it has no audio. Fill it in, or remove the row.")
        if self._reading.measures:  # now, as the bytes are at hand
            for row in np.flatnonzero(np.isnan(rows.starts) & flags(cells.is_valid())).tolist():
                rows.durations[row] = measure(rows, row) or np.nan
        return rows, cells


def is_columnar(file: File) -> bool:
    head = file.read(0, min(file.size, 4))
    return head in (_PARQUET, _ARROW_FILE, _ARROW_STREAM) or file.name.endswith(".arrow")


def is_parquet(file: File) -> bool:
    return file.read(0, min(file.size, 4)) == _PARQUET


def decode_group(file: File, column: str, number: int) -> bytes:
    """The audio files of one row group or record batch, end to end."""
    with _opened(file) as (_, _, groups):
        cells, _ = _cells_and_paths(next(groups([column], number))[column])
    return b"".join(cell.as_buffer() for cell in cells if cell.is_valid)


class _RecordingStream(io.RawIOBase):
    """A file that keeps what was read from it, so that values can be found in those bytes."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._pieces: list[tuple[int, bytes]] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        self._pieces.append((self._stream.tell(), self._stream.read(size or 0)))
        return self._pieces[-1][1]

    def places_of(self, cells: pa.Array) -> list[int] | None:
        """Each value's offset in the file, if all were read as they are since the last call."""
        pieces, self._pieces = sorted(self._pieces, key=lambda piece: -len(piece[1])), []
        offsets, after = [], 0
        for cell in cells:
            if not cell.is_valid:
                offsets.append(UNPLACED)
                continue
            value = cell.as_py()
            # Values follow each other in the largest piece, unless a dictionary holds them.
            tries = [(*pieces[0], after), *((*piece, 0) for piece in pieces)]
            found = ((start, _find(data, value, first)) for start, data, first in tries)
            start, at = next(((start, at) for start, at in found if at >= 0), (0, -1))
            if at < 0:
                return None
            offsets.append(start + at)
            after = at + len(value)
        return offsets


_Groups = Callable[[Sequence[str], int], Iterator[pa.Table]]  # some columns, from a group on


@contextlib.contextmanager
def _opened(file: File) -> Iterator[tuple[_RecordingStream, pa.Schema, _Groups]]:
    head = file.read(0, min(file.size, 32))
    refuse_lfs_pointer(file, head)
    try:
        with file.open(1 << 16) as raw:
            stream = _RecordingStream(raw)
            if head.startswith(_PARQUET):
                table = parquet.ParquetFile(stream, pre_buffer=False)
                yield stream, table.schema_arrow, functools.partial(_row_groups, table)
            else:
                opener = pa.ipc.open_file if head.startswith(_ARROW_FILE) else pa.ipc.open_stream
                reader = opener(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
                yield stream, reader.schema, functools.partial(_record_batches, reader)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{file} is not a whole Parquet or Arrow file ({str(error).strip()}). Copy or write it "
            "again."
        ) from error


def _row_groups(table: Any, columns: Sequence[str], first: int) -> Iterator[pa.Table]:
    for number in range(first, table.num_row_groups):
        yield table.read_row_group(number, columns, use_threads=False)


def _record_batches(reader: Any, columns: Sequence[str], first: int) -> Iterator[pa.Table]:
    if hasattr(reader, "get_batch"):
        batches: Iterator[Any] = map(reader.get_batch, range(first, reader.num_record_batches))
    else:
        batches = itertools.islice(reader, first, None)
    return (pa.Table.from_batches([batch]).select(columns) for batch in batches)


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        return True
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _holds_samples(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.get_field_index("array") >= 0)


def _cells_and_paths(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.Array]:
    """The files in a column, and their names. A column of paths holds no files."""
    nothing = pa.chunked_array([pa.nulls(len(column), pa.binary())])
    if not _holds_files(column.type):
        return nothing, column.combine_chunks()
    if not pa.types.is_struct(column.type):
        return column, pa.nulls(len(column), pa.string())
    fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    cells = nothing if pa.types.is_null(fields["bytes"].type) else fields["bytes"]
    return cells, fields.get("path", nothing).combine_chunks()


def _find(data: bytes, value: bytes, start: int) -> int:
    """`data.find`, without its preparation of a long needle where the value comes next."""
    at = data.find(value[:64], start)
    return at if at < 0 or data.startswith(value, at) else data.find(value, at)
