"""Rows in memory as a table, so that `prepare` needs no copy of them on a disk."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardfeed.discovery.memory import MemoryRows
from shardfeed.storage.files import File
from shardfeed.storage.local import LOCAL
from shardfeed.tables.columnar import RECORD_ROWS, batch_records, named_labels
from shardfeed.tables.table import Rows, Slice, Table
from shardfeed.tables.text import Advance, ignore


class MemoryTable(Table):
    """The rows `span` of a dataset. It is pickled with just those; its `file` only names them."""

    format = "memory"
    unit = "row"

    def __init__(self, data: MemoryRows, span: range | None = None) -> None:
        self._data, self._span = data, range(data.length) if span is None else span
        size = -(-data.size * len(self._span) // max(data.length, 1))
        super().__init__(File(data.title, size, data.version, LOCAL))

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self._data.take(slice(self._span.start, self._span.stop))
        if isinstance(rows, pa.Table):  # whose pickle would hold the buffers of all the rows
            with pa.ipc.new_stream(stream := pa.BufferOutputStream(), rows.schema) as writer:
                writer.write_table(rows)
            rows = stream.getvalue()
        return _received, (self.file, self._data.names, rows)

    @property
    def first_names(self) -> list[str]:
        return self._data.names

    def slices(self, size: int) -> list[Slice]:
        tables = [MemoryTable(self._data, span) for span in self._data.spans(size)]
        return [Slice(table, table.file.size) for table in tables]

    def rows_before(self, span: range | None) -> int:
        return self._span.start

    def rows(
        self, columns: Sequence[str] | None, span: range | None = None, advance: Advance = ignore
    ) -> Rows:
        names = self.found(columns)
        for first in range(0, len(self._span), RECORD_ROWS):
            own = self._span[first : first + RECORD_ROWS]
            some = self._data.take(slice(own.start, own.stop))
            if isinstance(some, pa.Table):
                batch = named_labels(some.select(names), some.schema)
                some = batch_records(self, batch, own.start + 1)
            advance(self.file.size * len(own) // len(self._span))
            yield from enumerate(some, first + 1)


def _received(file: File, names: list[str], rows: Any) -> MemoryTable:
    rows = rows if isinstance(rows, list) else pa.ipc.open_stream(rows).read_all()
    return MemoryTable(MemoryRows(file.path, names, len(rows), file.size, "", rows.__getitem__))
