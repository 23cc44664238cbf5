"""Arrow's IPC streams, which Hugging Face datasets saves, and its IPC files (Feather 2).

An uncompressed record batch holds a column's values end to end, so they are read where they lie.
PyArrow tells where buffers lie only once it has read a whole record batch, which for a large or a
remote file would be all of it. So a few fields of Message.fbs and File.fbs are read here.
"""

import re
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.containers import (
    Cells,
    Container,
    decoded_cells,
    describe,
    element_dtype,
    storage_type,
)
from shardfeed.formats.tokens.look import Look, Manifest, TokenFormat
from shardfeed.formats.tokens.rows import read_rows
from shardfeed.storage.files import File

_FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3
CACHED_MAP = re.compile(r"cache-\w+\.arrow")
_USUAL_HEADER = 2048  # bytes that are read at first, so that one read mostly suffices


class _FlatTable(NamedTuple):
    """A table in a FlatBuffer. Its fields are numbered in the order of their declaration."""

    data: bytes
    at: int

    @classmethod
    def root(cls, data: bytes) -> "_FlatTable":
        return cls(data, _unpack("<I", data, 0))

    def number(self, field: int, code: str) -> int:
        place = self._place(field)
        return _unpack(code, self.data, place) if place else 0

    def table(self, field: int) -> "_FlatTable | None":
        place = self._place(field)
        return _FlatTable(self.data, place + _unpack("<I", self.data, place)) if place else None

    def structs(self, field: int, words: int) -> np.ndarray:
        """A vector of structs, each as so many int64."""
        vector = self.table(field)
        if vector is None:
            return np.zeros((0, words), np.int64)
        count = _unpack("<I", self.data, vector.at)
        return np.frombuffer(self.data, "<i8", count * words, vector.at + 4).reshape(count, words)

    def _place(self, field: int) -> int:
        fields = self.at - _unpack("<i", self.data, self.at)
        if 4 + 2 * field >= _unpack("<H", self.data, fields):
            return 0
        offset = _unpack("<H", self.data, fields + 4 + 2 * field)
        return self.at + offset if offset else 0


class _Message(NamedTuple):
    """A schema, a dictionary or a record batch: metadata, and then a body of buffers."""

    kind: int
    start: int
    body: int
    end: int
    header: _FlatTable

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end - self.start

    @property
    def nodes(self) -> np.ndarray:
        """The length and the number of nulls of each array, parents before their children."""
        return self.header.structs(1, 2)

    @property
    def buffers(self) -> np.ndarray:
        """The offset in the file and the size of each buffer."""
        buffers = self.header.structs(2, 2)
        size = self.end - self.body
        if ((buffers < 0) | (buffers > size)).any() or (buffers.sum(1) > size).any():
            raise ValueError("a buffer lies outside its record batch")
        return np.asarray(buffers + np.array([self.body, 0]))

    @property
    def compressed(self) -> bool:
        return self.header.table(3) is not None


def _is_arrow(head: bytes) -> bool:
    """Whether a file starts as Arrow does. A stream has no magic number, but a schema."""
    if not head.startswith(_CONTINUATION):
        return head.startswith(_FILE_MAGIC)
    try:
        message = _FlatTable.root(head[8 : 8 + _unpack("<I", head, 4)])
        known_version = 3 <= message.number(0, "<h") < 16
        return known_version and message.number(1, "<B") == _SCHEMA and bool(message.table(2))
    except (ValueError, struct.error):
        return False


def _read_message(file: File, start: int) -> _Message | None:
    """The message at `start`, or None at the mark that ends a stream."""
    data = file.read(start, max(min(_USUAL_HEADER, file.size - start), 8))
    if not data.startswith(_CONTINUATION):
        raise ValueError(f"no message starts at byte {start:,}")
    size = _unpack("<I", data, 4)
    if size == 0:
        return None
    message = _FlatTable.root(
        data[8 : 8 + size] if 8 + size <= len(data) else file.read(start + 8, size)
    )
    body, header = start + 8 + size, message.table(2)
    end = body + message.number(3, "<q")
    if header is None or not body <= end <= file.size:
        raise ValueError(f"the message at byte {start:,} runs past the file's end")
    return _Message(message.number(1, "<B"), start, body, end, header)


def _read_footer(file: File) -> tuple[list[int], bool]:
    """Where each of a file's record batches starts, and whether its values are big-endian."""
    size = _unpack("<I", file.read(file.size - 10, 4), 0)
    footer = _FlatTable.root(file.read(file.size - 10 - size, size))
    schema = footer.table(1)
    return list(footer.structs(3, 3)[:, 0].tolist()), bool(schema and schema.number(0, "<h"))


def _parts_of(type: "pa.DataType") -> tuple[int, int] | None:
    """How many nodes and buffers a column has in each batch; None if that is not fixed."""
    type = storage_type(type)
    if pa.types.is_null(type):
        return 1, 0
    if pa.types.is_union(type) or str(type).startswith(("run_end", "string_view", "binary_view")):
        return None
    nodes, buffers = 1, type.num_buffers
    for number in range(type.num_fields):
        if (child := _parts_of(type.field(number).type)) is None:
            return None
        nodes, buffers = nodes + child[0], buffers + child[1]
    return nodes, buffers


def _unpack(code: str, data: bytes, at: int) -> int:
    if at < 0:
        raise ValueError("an offset in its metadata is negative")
    return int(struct.unpack_from(code, data, at)[0])


class ArrowContainer(Container):
    """An Arrow stream or file. A group is a record batch, and its key is where it starts."""

    format, title = "arrow", "Arrow"

    def __init__(self, file: File, dtype: np.dtype | None) -> None:
        super().__init__(file, dtype)
        self._last: _Message | None = None
        self._batches: list[int] | None = None  # where they start, if a footer says
        if file.read(0, min(file.size, len(_FILE_MAGIC))) == _FILE_MAGIC:
            self._schema = pa.ipc.open_file(file.open(1 << 12)).schema
            self._batches, self._big_endian = _read_footer(file)
        else:
            first = self._message(0)
            self._schema_bytes = file.read(0, first.end)
            self._big_endian = first.header.number(0, "<h") != 0
            self._schema = pa.ipc.open_stream(self._schema_bytes).schema
        describe(self, self._schema)

        # Each column's first node and first buffer, up to one whose number of them varies.
        self._firsts = [(0, 0)]
        for field in self._schema:
            if (parts := _parts_of(field.type)) is None:
                break
            self._firsts.append((self._firsts[-1][0] + parts[0], self._firsts[-1][1] + parts[1]))

    def groups(self) -> Iterator[int]:
        if self._batches is not None:
            return iter(self._batches)
        return (one.start for one in self._walk() if one.kind == _RECORD_BATCH)

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        batch = self._message(key)
        plain = {name: self._in_place(batch, name) for name in names}
        found = {name: cells for name, cells in plain.items() if cells}
        if rest := [name for name in names if name not in found]:
            found |= decoded_cells(self, self.scalars(key, rest), rest)
        return found

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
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

    def _in_place(self, batch: _Message, name: str) -> Cells | None:
        """A column's cells, if their values lie plainly in the file."""
        number = self._schema.get_field_index(name)
        dtype = element_dtype(self, self._schema.field(number))
        type = storage_type(self._schema.field(number).type)
        if batch.compressed or self._big_endian or number + 1 >= len(self._firsts):
            return None
        (node, buffer), (last_node, end) = self._firsts[number : number + 2]
        nodes = batch.nodes[node:last_node]
        rows, count = nodes[:2, 0].tolist()
        buffers = batch.buffers[buffer:end].tolist()
        if dtype.base.kind == "b" or nodes[:, 1].any() or not count:  # booleans are bits
            return None
        if rows != batch.header.number(0, "<q") or not 0 < rows <= self.file.size:
            raise ValueError("a column has other rows than its record batch")
        if (edges := self._edges(type, buffers, rows, count)) is None:
            return None
        values, size = buffers[-1]
        if dtype.shape == (0,):  # the offsets of the inner lists tell if they are vectors
            inner = self._edges(type.value_type, buffers[-4:], count, int(nodes[2, 0]))
            if inner is None or len(sizes := np.unique(np.diff(inner))) != 1 or not sizes[0]:
                return None
            values += int(inner[0]) * dtype.base.itemsize
            dtype = np.dtype((dtype.base, (int(sizes[0]),)))
        if values + count * dtype.itemsize > buffers[-1][0] + size:
            raise ValueError("a column does not fit its record batch")
        places = values + edges[:-1] * dtype.itemsize

        def first(count: int) -> np.ndarray:
            return np.frombuffer(self.file.read(int(places[0]), count * dtype.itemsize), dtype)

        return Cells(dtype, np.diff(edges), places, first)

    def _edges(
        self, type: "pa.DataType", buffers: list[list[int]], lists: int, entries: int
    ) -> np.ndarray | None:
        """The entry at which each list starts, and then the end. None for views of lists."""
        if pa.types.is_fixed_size_list(type):
            edges = np.arange(lists + 1) * type.list_size
        elif pa.types.is_list(type) or pa.types.is_large_list(type):
            width = 4 if pa.types.is_list(type) else 8
            stored = self.file.read(buffers[1][0], min(buffers[1][1], (lists + 1) * width))
            edges = np.frombuffer(stored, f"<i{width}", lists + 1).astype(np.int64)
        else:
            return None
        if edges[0] < 0 or edges[-1] > entries or (edges[1:] < edges[:-1]).any():
            raise ValueError("the offsets of a list are out of order")
        return np.asarray(edges)

    def _stream_of(self, batch: _Message, fields: list[int]) -> np.ndarray:
        """A stream with this one batch, in which only the buffers of `fields` are filled in."""
        earlier = [one.span for one in self._dictionaries if one.start < batch.start]
        head, wanted = b"".join([self._schema_bytes, *self.file.read_ranges(earlier)]), [batch.span]
        if fields and fields[-1] + 1 < len(self._firsts):
            numbers = [n for i in fields for n in range(self._firsts[i][1], self._firsts[i + 1][1])]
            wanted = [(batch.start, batch.body - batch.start), *batch.buffers[numbers].tolist()]
        stream = np.zeros(len(head) + batch.end - batch.start, np.uint8)  # untouched pages are free
        stream[: len(head)] = np.frombuffer(head, np.uint8)
        for (start, size), data in zip(wanted, self.file.read_ranges(wanted), strict=True):
            stream[len(head) + start - batch.start :][:size] = np.frombuffer(data, np.uint8)
        return stream

    @cached_property
    def _dictionaries(self) -> list[_Message]:
        if not any("dictionary<" in type for type in self.types.values()):
            return []
        return [one for one in self._walk() if one.kind == _DICTIONARY]

    def _walk(self) -> Iterator[_Message]:
        """The messages of a stream, after its schema."""
        start = len(self._schema_bytes)
        while start < self.file.size:
            message = self._last = _read_message(self.file, start)
            if message is None:
                if start + 8 < self.file.size:
                    raise ValueError("more data follows the end of its stream")
                return
            if message.kind not in (_DICTIONARY, _RECORD_BATCH):
                raise ValueError(f"the message at byte {start:,} is of an unknown kind")
            yield message
            start = message.end
        raise ValueError("the stream has no end mark, which its writer adds when it is closed")

    def _message(self, start: int) -> _Message:
        if self._last is None or self._last.start != start:
            self._last = _read_message(self.file, start)
        if self._last is None:
            raise ValueError(f"it ends at byte {start:,}, where a message should be")
        return self._last


def read(look: Look) -> TokenFile | None:
    named = look.name.endswith(FORMAT.suffixes)
    return read_rows(ArrowContainer, look) if named or _is_arrow(look.head) else None


def _saved_files(state: File, values: Mapping[str, Any]) -> list[str]:
    """The files of a dataset from `save_to_disk`. Others in its folder are caches of `map`."""
    if values.get("_indices_data_files"):
        raise DataError(
            f"{state.folder} holds a selection of rows, as early versions of datasets saved one. "
            "Load it, call flatten_indices(), and save it again."
        )
    return [str(entry["filename"]) for entry in values["_data_files"]]


def _cached_maps(names: Collection[str]) -> list[str]:
    """The rows after a `map`, which datasets leaves beside those that it saved."""
    caches = [name for name in names if name.startswith("cache-") and CACHED_MAP.fullmatch(name)]
    return caches if caches and len(caches) < sum(name.endswith(".arrow") for name in names) else []


FORMAT: TokenFormat = TokenFormat(
    "arrow",
    read,
    (".arrow", ".arrows", ".feather"),
    container=ArrowContainer,
    manifest=Manifest("state.json", ("_data_files",), _saved_files, r"data-\d{5}-of-\d{5}\.arrow"),
    copies=_cached_maps,
)
