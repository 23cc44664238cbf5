"""The messages of Arrow's IPC formats, as far as is needed to find a column's bytes.

PyArrow tells where buffers lie only once it has read a whole record batch, which for a large or a
remote file would be all of it. The few fields here are those of Arrow's Message.fbs and File.fbs.
"""

import struct
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardfeed.formats.tokens.arrow_types import storage_type
from shardfeed.storage.files import File

if TYPE_CHECKING:
    import pyarrow as pa

FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3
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


class ArrowMessage(NamedTuple):
    """A schema, a dictionary or a record batch: metadata, and then a body of buffers."""

    kind: int
    start: int
    body: int
    end: int
    header: _FlatTable

    @property
    def big_endian(self) -> bool:
        """Of a schema."""
        return self.header.number(0, "<h") != 0

    @property
    def rows(self) -> int:
        return self.header.number(0, "<q")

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


def is_arrow(head: bytes) -> bool:
    """Whether a file starts as Arrow does. A stream has no magic number, but a schema."""
    if not head.startswith(_CONTINUATION):
        return head.startswith(FILE_MAGIC)
    try:
        message = _FlatTable.root(head[8 : 8 + _unpack("<I", head, 4)])
        known_version = 3 <= message.number(0, "<h") < 16
        return known_version and message.number(1, "<B") == SCHEMA and bool(message.table(2))
    except (ValueError, struct.error):
        return False


def read_message(file: File, start: int) -> ArrowMessage | None:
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
    return ArrowMessage(message.number(1, "<B"), start, body, end, header)


def read_footer(file: File) -> tuple[list[int], bool]:
    """Where each of a file's record batches starts, and whether its values are big-endian."""
    size = _unpack("<I", file.read(file.size - 10, 4), 0)
    footer = _FlatTable.root(file.read(file.size - 10 - size, size))
    schema = footer.table(1)
    return list(footer.structs(3, 3)[:, 0].tolist()), bool(schema and schema.number(0, "<h"))


def parts_of(type: "pa.DataType") -> tuple[int, int] | None:
    """How many nodes and buffers a column has in each batch; None if that is not fixed."""
    import pyarrow as pa

    type = storage_type(type)
    if pa.types.is_null(type):
        return 1, 0
    if pa.types.is_union(type) or str(type).startswith(("run_end", "string_view", "binary_view")):
        return None
    nodes, buffers = 1, type.num_buffers
    for number in range(type.num_fields):
        if (child := parts_of(type.field(number).type)) is None:
            return None
        nodes, buffers = nodes + child[0], buffers + child[1]
    return nodes, buffers


def _unpack(code: str, data: bytes, at: int) -> int:
    if at < 0:
        raise ValueError("an offset in its metadata is negative")
    return int(struct.unpack_from(code, data, at)[0])
