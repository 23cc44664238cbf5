"""What `prepare` writes beside a token shard: its loss mask, and the columns of its documents."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from shardfeed._errors import DataError
from shardfeed.formats.metadata import COLUMNS_SUFFIX, MASK_SUFFIX, NAME, parse_metadata
from shardfeed.formats.tokens.base import Columns, TokenFile
from shardfeed.formats.tokens.containers import parsing
from shardfeed.formats.tokens.look import Look
from shardfeed.formats.tokens.parquet import ParquetContainer
from shardfeed.formats.tokens.side_masks import with_side_mask
from shardfeed.storage.files import File

if TYPE_CHECKING:
    import pyarrow as pa

SIDES: tuple[tuple[str, str], ...] = (
    (MASK_SUFFIX, ".bin"),
    (COLUMNS_SUFFIX, ".bin"),
    (COLUMNS_SUFFIX, ".npy"),
)

_metadata = functools.lru_cache(maxsize=16)(parse_metadata)  # all of a folder's shards share it


class _KeptColumns(Columns):
    """The columns that `prepare text --keep` wrote."""

    def __init__(self, file: File, names: tuple[str, ...]) -> None:
        self.file = file
        self._names = names

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    def read(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        with parsing(self.file, "Parquet"):
            table = ParquetContainer(self.file, None)
            for key in table.groups():
                yield table.scalars(key, names)


def with_sides(stored: TokenFile, look: Look) -> TokenFile:
    """`stored` with the side files that `prepare` wrote for it, if any."""
    stem = look.name.rpartition(".")[0]
    described = look.sibling(NAME)
    metadata = _metadata(described) if described else None
    if metadata and look.name not in metadata.files:
        metadata = None

    if metadata and metadata.columns and (columns := look.sibling(stem + COLUMNS_SUFFIX)):
        stored = stored._replace(columns=_KeptColumns(columns, metadata.columns))
    if stored.mask or not look.name.endswith(".bin"):
        return stored
    mask, masked = look.sibling(stem + MASK_SUFFIX), bool(metadata and metadata.masked)
    if masked and mask is None and look.options.mask is not False:
        raise DataError(
            f"{stored.file} was prepared with a loss mask, and {stem}{MASK_SUFFIX} is missing. "
            "Copy it again, or pass mask=False to learn every token."
        )
    return with_side_mask(stored, look, MASK_SUFFIX, mask, by_default=masked)
