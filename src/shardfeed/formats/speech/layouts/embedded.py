"""Parquet and Arrow tables that hold the audio files themselves, as Hugging Face writes them.

Where a file's bytes lie in the table as they are, they are read in place. Where they are
compressed, or are arrays of samples, each row group is decoded into the cache when it is first
needed.
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np

from shardfeed import audio
from shardfeed._checks import import_extra
from shardfeed._errors import DataError
from shardfeed._lazy import pa, pc
from shardfeed.formats.speech.arrays import flags
from shardfeed.formats.speech.layouts.columns import USUAL_NAMES, AudioColumns
from shardfeed.formats.speech.rows import UNPLACED, RowBatch
from shardfeed.formats.speech.sources import Reading
from shardfeed.storage.files import File
from shardfeed.tables import find_name, open_table

if TYPE_CHECKING:
    from shardfeed.tables.columnar import ColumnarTable


class EmbeddedAudio:
    """A Parquet or Arrow file. `column` is that of its audio files, or None if it has none."""

    def __init__(self, table: ColumnarTable, reading: Reading) -> None:
        self._table, self._reading = table, reading
        holding = [field.name for field in table.schema if _holds_files(field.type)]
        nested = [field.name for field in table.schema if field.type.num_fields]
        named = [reading.columns["audio"]] if "audio" in reading.columns else USUAL_NAMES["audio"]
        if not holding and (name := find_name(table.names, *named)) in nested:
            raise DataError(
                f"{table.file}: the column {name!r} holds neither audio files nor paths. Give "
                'samples as {"array": floats of one channel, "sampling_rate": rate}, or save the '
                f"dataset again after cast_column({name!r}, datasets.Audio())."
            )
        if "audio" in reading.columns:
            self.column = find_name(holding, reading.columns["audio"])
        elif len(holding) > 1 and not find_name(holding, "audio"):
            raise DataError(
                f"{table.file} has several columns of files: {', '.join(holding)}. Name the one to "
                'read with columns={"audio": NAME}.'
            )
        else:
            self.column = find_name(holding, "audio", *holding)
        self._unused = [name for name in holding if name != self.column]

    def rows(self) -> Iterator[RowBatch]:
        assert self.column
        table, named = self._table, {**self._reading.columns, "audio": self.column}
        names = [name for name in table.names if name not in self._unused]
        columns = AudioColumns(table, names, named, self._reading)
        listed: list[RowBatch] = []
        sizes: list[int] = []
        places, done = [], 0
        with table.file.open(1 << 16) as raw:
            stream = _RecordingStream(raw)
            for group in table.groups(columns.needed, stream=stream):
                rows, cells = self._rows_of(group, columns, done)
                lengths = np.maximum(rows["size"], 0)
                rows["offset"][:] = sum(sizes) + np.cumsum(lengths) - lengths
                rows["offset"][rows["size"] == UNPLACED] = UNPLACED
                places.append(stream.places_of(cells))
                sizes.append(int(lengths.sum()))
                listed.append(rows)
                done += len(rows)
        in_place = None not in places
        for rows, offsets in zip(listed, places, strict=True):
            if in_place:
                rows["offset"][:] = offsets
            else:
                rows.cells = self.column, tuple(sizes)
        return filter(len, listed)

    def _rows_of(
        self, group: pa.Table, columns: AudioColumns, before: int
    ) -> tuple[RowBatch, pa.Array]:
        # Copied, or each small column would keep the memory of the group's audio alive.
        every = pa.array(np.arange(len(group)))
        names = [name for name in group.schema.names if name != self.column]
        arrays = {name: group[name].take(every).combine_chunks() for name in names}
        cells, paths = _cells_and_paths(group[self.column])
        arrays[self.column] = paths.take(every)

        def measure(row: int) -> float:
            try:
                return audio.probe(cells[row].as_py() or b"").seconds or math.nan
            except audio.AudioError:
                return math.nan

        sizes = pc.binary_length(cells).fill_null(UNPLACED).to_numpy().astype(np.int64)
        rows = columns.rows(arrays, before + 1 + np.arange(len(group)), measure, sizes)
        whole = np.isnan(rows["start"]) & flags(cells.is_valid())
        if self._reading.durations != "cut":  # measured now, as the bytes are at hand
            rows["duration"][whole] = [measure(row) for row in np.flatnonzero(whole).tolist()]
        return rows, cells


def decode_group(file: File, column: str, number: int) -> bytes:
    """The audio files of one row group or record batch, end to end."""
    group = next(cast("ColumnarTable", open_table(file)).groups([column], number))
    cells, _ = _cells_and_paths(group[column])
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


def _holds_files(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind):
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    fields = {field.name: field.type for field in kind}
    samples = getattr(fields.get("array"), "value_type", pa.null())
    is_plain = "sampling_rate" in fields and pa.types.is_floating(samples)
    return is_plain or "bytes" in fields or [*fields] == ["path"]


def _cells_and_paths(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.Array]:
    """The files in a column, and their names."""
    nothing = pa.chunked_array([pa.nulls(len(column), pa.binary())])
    if not pa.types.is_struct(column.type):
        return column, pa.nulls(len(column), pa.string())
    fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    cells = fields.get("bytes", nothing)
    if "bytes" not in fields and "array" in fields:
        files = map(_as_wav, fields["array"], fields["sampling_rate"].to_pylist())
        cells = pa.chunked_array([pa.array(files, pa.large_binary())])
    cells = nothing if pa.types.is_null(cells.type) else cells
    return cells, fields.get("path", nothing).combine_chunks()


def _as_wav(samples: pa.ListScalar, rate: object) -> bytes | None:
    """Samples as a file. Without a rate it is empty, and so a bad sample."""
    if not samples.is_valid:
        return None
    out, soundfile = io.BytesIO(), import_extra("soundfile", "audio")
    if isinstance(rate, int | float) and 1 <= rate < 2**31:
        values = samples.values.to_numpy(zero_copy_only=False).astype(np.float32)
        soundfile.write(out, values, round(rate), "FLOAT", format="WAV")
    return out.getvalue()


def _find(data: bytes, value: bytes, start: int) -> int:
    """`data.find`, without its preparation of a long needle where the value comes next."""
    at = data.find(value[:64], start)
    return at if at < 0 or data.startswith(value, at) else data.find(value, at)
