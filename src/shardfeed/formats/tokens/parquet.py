"""Parquet. Its pages are encoded, so a row group is decoded when it is first needed."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shardfeed.formats.tokens.arrow_types import decoded_cells, describe, element_dtype
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.containers import Cells, Container
from shardfeed.formats.tokens.look import Look, TokenFormat
from shardfeed.formats.tokens.rows import read_rows
from shardfeed.storage.files import File

if TYPE_CHECKING:
    import pyarrow as pa


class ParquetContainer(Container):
    """A Parquet file. A group is a row group, and its key is its number."""

    format, title = "parquet", "Parquet"

    def __init__(self, file: File, dtype: np.dtype | None) -> None:
        from pyarrow import parquet

        super().__init__(file, dtype)
        self._reader = parquet.ParquetFile(
            file.open(1 << 12), pre_buffer=False, page_checksum_verification=True
        )
        self._schema = self._reader.schema_arrow
        describe(self, self._schema)
        self._leaves = [self._reader.schema.column(i).path for i in range(len(self._reader.schema))]

    def groups(self) -> Iterator[int]:
        return iter(range(self._reader.num_row_groups))

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        for name in names:  # before a column of text, say, is read in vain
            element_dtype(self, self._schema.field(name))
        return decoded_cells(self, self.scalars(key, names), names)

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        return self._reader.read_row_group(key, list(names), use_threads=False)

    def count(self, key: int, name: str, padding: str | None) -> tuple[int, np.dtype] | None:
        # An empty list takes one place among a column's values, which PyArrow's statistics count
        # as a null. Other writers differ in that.
        dtype = element_dtype(self, self._schema.field(name))
        if dtype.kind == "b" or not (self._reader.metadata.created_by or "").startswith(
            "parquet-cpp"
        ):
            return None
        if padding is not None:
            flags = self._chunk(key, padding)
            if flags is None or not (flags.statistics.min == flags.statistics.max == 1):
                return None
        ids = self._chunk(key, name)
        if ids is None or not 0 <= ids.statistics.null_count <= ids.num_values < 1 << 40:
            return None
        return ids.num_values - ids.statistics.null_count, dtype

    def _chunk(self, key: int, name: str) -> Any:
        """The metadata of a column of lists in a row group, if it has statistics."""
        leaves = [i for i, path in enumerate(self._leaves) if path.startswith(f"{name}.list.")]
        if len(leaves) != 1:
            return None
        chunk = self._reader.metadata.row_group(key).column(leaves[0])
        return chunk if chunk.is_stats_set and chunk.statistics.has_null_count else None


def read(look: Look) -> TokenFile | None:
    named = look.file.name.endswith(".parquet")
    return read_rows(ParquetContainer, look) if look.head.startswith(b"PAR1") or named else None


FORMAT = TokenFormat("parquet", read, (".parquet",), container=ParquetContainer)
