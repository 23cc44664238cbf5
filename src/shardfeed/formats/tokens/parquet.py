"""Parquet. Its pages are encoded, so a row group is decoded when it is first needed."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from shardfeed.formats.tokens.arrow_types import decoded_cells, describe, element_dtype
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.containers import Cells, Container
from shardfeed.formats.tokens.look import Look, TokenFormat
from shardfeed.formats.tokens.parquet_footer import ChunkStatistics, ParquetFooter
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
        # The columns of a table without rows may have no type.
        return iter(range(self._reader.num_row_groups if self._reader.metadata.num_rows else 0))

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        for name in names:  # before a column of text, say, is read in vain
            element_dtype(self, self._schema.field(name))
        return decoded_cells(self, self.scalars(key, names), names)

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        return self._reader.read_row_group(key, list(names), use_threads=False)

    def count(self, key: int, name: str, padding: str | None) -> tuple[int, np.dtype] | None:
        dtype, ids = element_dtype(self, self._schema.field(name)), self._statistics(key, name)
        if ids is None or dtype.kind not in "iu":
            return None
        if padding is not None and self._statistics(key, padding) != (ids.values, True):
            return None
        return ids.values, dtype

    def _statistics(self, key: int, name: str) -> ChunkStatistics | None:
        leaves = [i for i, path in enumerate(self._leaves) if path.startswith(f"{name}.list.")]
        return self._footer.statistics(key, leaves[0]) if len(leaves) == 1 else None

    @cached_property
    def _footer(self) -> ParquetFooter:
        return ParquetFooter(self.file)


def read(look: Look) -> TokenFile | None:
    named = look.name.endswith(".parquet")
    return read_rows(ParquetContainer, look) if look.head.startswith(b"PAR1") or named else None


FORMAT: TokenFormat = TokenFormat("parquet", read, (".parquet",), container=ParquetContainer)
