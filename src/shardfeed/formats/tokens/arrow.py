"""Arrow's IPC streams, which Hugging Face datasets saves, and its IPC files (Feather 2).

An uncompressed record batch holds a column's values end to end, so they are read where they lie.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.arrow_messages import (
    DICTIONARY,
    FILE_MAGIC,
    RECORD_BATCH,
    ArrowMessage,
    is_arrow,
    parts_of,
    read_footer,
    read_message,
)
from shardfeed.formats.tokens.arrow_types import (
    decoded_cells,
    describe,
    element_dtype,
    storage_type,
)
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.containers import Cells, Container, parsing
from shardfeed.formats.tokens.look import Look, TokenFormat
from shardfeed.formats.tokens.rows import read_rows
from shardfeed.storage.files import File, Store

if TYPE_CHECKING:
    import pyarrow as pa


class ArrowContainer(Container):
    """An Arrow stream or file. A group is a record batch, and its key is where it starts."""

    format, title = "arrow", "Arrow"

    def __init__(self, file: File, dtype: np.dtype | None) -> None:
        import pyarrow as pa

        super().__init__(file, dtype)
        self._last: ArrowMessage | None = None
        self._batches: list[int] | None = None  # where they start, if a footer says
        if file.read(0, min(file.size, len(FILE_MAGIC))) == FILE_MAGIC:
            self._schema = pa.ipc.open_file(file.open(1 << 12)).schema
            self._batches, self._big_endian = read_footer(file)
        else:
            first = self._message(0)
            self._schema_bytes, self._big_endian = file.read(0, first.end), first.big_endian
            self._schema = pa.ipc.open_stream(self._schema_bytes).schema
        describe(self, self._schema)

        # Each column's first node and first buffer, up to one whose number of them varies.
        self._firsts = [(0, 0)]
        for field in self._schema:
            if (parts := parts_of(field.type)) is None:
                break
            self._firsts.append((self._firsts[-1][0] + parts[0], self._firsts[-1][1] + parts[1]))

    def groups(self) -> Iterator[int]:
        if self._batches is not None:
            return iter(self._batches)
        return (one.start for one in self._walk() if one.kind == RECORD_BATCH)

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        batch = self._message(key)
        plain = {name: self._in_place(batch, name) for name in names}
        found = {name: cells for name, cells in plain.items() if cells}
        if rest := [name for name in names if name not in found]:
            found |= decoded_cells(self, self.scalars(key, rest), rest)
        return found

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        import pyarrow as pa

        fields = sorted(map(self._schema.get_field_index, names))
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        if self._batches is not None:
            reader = pa.ipc.open_file(self.file.open(1 << 12), options=options)
            batch = reader.get_batch(self._batches.index(key))
        else:
            stream = self._stream_of(self._message(key), fields)
            batch = pa.ipc.open_stream(pa.py_buffer(stream), options=options).read_next_batch()
        batch.validate(full=True)
        return pa.Table.from_batches([batch])

    def _in_place(self, batch: ArrowMessage, name: str) -> Cells | None:
        """A column's cells, if their values lie plainly in the file."""
        import pyarrow as pa

        number = self._schema.get_field_index(name)
        dtype = element_dtype(self, self._schema.field(number))
        type = storage_type(self._schema.field(number).type)
        if batch.compressed or self._big_endian or number + 1 >= len(self._firsts):
            return None
        (node, buffer), (_, end) = self._firsts[number : number + 2]
        (rows, null_rows), (count, nulls) = batch.nodes[node : node + 2].tolist()
        buffers = batch.buffers[buffer:end].tolist()
        if dtype.kind not in "iu" or null_rows or nulls or not rows:  # booleans are bits
            return None
        values, size = buffers[-1]
        if rows != batch.rows or not 0 < rows <= self.file.size or count * dtype.itemsize > size:
            raise ValueError("a column does not fit its record batch")

        if pa.types.is_fixed_size_list(type):
            edges = np.arange(rows + 1) * type.list_size
        elif pa.types.is_list(type) or pa.types.is_large_list(type):
            width = 4 if pa.types.is_list(type) else 8
            stored = self.file.read(buffers[1][0], min(buffers[1][1], (rows + 1) * width))
            edges = np.frombuffer(stored, f"<i{width}", rows + 1).astype(np.int64)
        else:
            return None
        if edges[0] < 0 or edges[-1] > count or (edges[1:] < edges[:-1]).any():
            raise ValueError("the offsets of a list are out of order")
        places = values + edges[:-1] * dtype.itemsize

        def first(count: int) -> np.ndarray:
            return np.frombuffer(self.file.read(int(places[0]), count * dtype.itemsize), dtype)

        return Cells(dtype, np.diff(edges), places, first)

    def _stream_of(self, batch: ArrowMessage, fields: list[int]) -> np.ndarray:
        """A stream with this one batch, in which only the buffers of `fields` are filled in."""
        earlier = [(one.start, one.end) for one in self._dictionaries if one.start < batch.start]
        head = b"".join([self._schema_bytes, *self.file.read_ranges(_sized(earlier))])
        wanted = [(batch.start, batch.end)]
        if fields and fields[-1] + 1 < len(self._firsts):
            numbers = [n for i in fields for n in range(self._firsts[i][1], self._firsts[i + 1][1])]
            buffers = batch.buffers[numbers].tolist()
            wanted = [(batch.start, batch.body), *((at, at + size) for at, size in buffers if size)]
        stream = np.zeros(len(head) + batch.end - batch.start, np.uint8)  # untouched pages are free
        stream[: len(head)] = np.frombuffer(head, np.uint8)
        for (start, end), data in zip(wanted, self.file.read_ranges(_sized(wanted)), strict=True):
            shift = len(head) - batch.start
            stream[start + shift : end + shift] = np.frombuffer(data, np.uint8)
        return stream

    @cached_property
    def _dictionaries(self) -> list[ArrowMessage]:
        if not any("dictionary<" in type for type in self.types.values()):
            return []
        return [one for one in self._walk() if one.kind == DICTIONARY]

    def _walk(self) -> Iterator[ArrowMessage]:
        """The messages of a stream, after its schema."""
        start = len(self._schema_bytes)
        while start < self.file.size:
            message = self._last = read_message(self.file, start)
            if message is None:
                if start + 8 < self.file.size:
                    raise ValueError("more data follows the end of its stream")
                return
            if message.kind not in (DICTIONARY, RECORD_BATCH):
                raise ValueError(f"the message at byte {start:,} is of an unknown kind")
            yield message
            start = message.end
        self.doubts.append(
            "the Arrow stream has no end mark, so it may be cut short or unfinished."
        )

    def _message(self, start: int) -> ArrowMessage:
        if self._last is None or self._last.start != start:
            self._last = read_message(self.file, start)
        if self._last is None:
            raise ValueError(f"it ends at byte {start:,}, where a message should be")
        return self._last


def _sized(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(start, end - start) for start, end in spans]


def read(look: Look) -> TokenFile | None:
    named = look.name.endswith(FORMAT.suffixes)
    return read_rows(ArrowContainer, look) if named or is_arrow(look.head) else None


def saved_files(store: Store, folder: str) -> list[str] | None:
    """The files of a dataset from `save_to_disk`. Others in its folder are caches of `map`."""
    state = store.stat(f"{folder}/state.json")
    if state is None:
        return None
    with parsing(state, "the state of a dataset"):
        values = json.loads(state.read())
        if not isinstance(values, dict) or "_data_files" not in values:
            return None
        if values.get("_indices_data_files"):
            raise DataError(
                f"{folder} holds a selection of rows, as early versions of datasets saved one. "
                "Load it, call flatten_indices(), and save it again."
            )
        return [str(entry["filename"]) for entry in values["_data_files"]]


FORMAT: TokenFormat = TokenFormat(
    "arrow", read, (".arrow", ".arrows", ".feather"), container=ArrowContainer, manifest=saved_files
)
