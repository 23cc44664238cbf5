"""The interface of formats that hold rows and columns: Arrow, Parquet, MDS and LitData.

A format only says where a column's values lie, group of rows by group. `rows.py` decides what the
columns mean.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import corrupt
from shardfeed.storage.files import File

if TYPE_CHECKING:
    import pyarrow as pa

# What a parser raises on bytes or JSON that are not as it expects.
MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    struct.error,
)


class Cells(NamedTuple):
    """One column of a group of rows. Each cell is a list of numbers or of booleans."""

    dtype: np.dtype
    lengths: np.ndarray  # int64
    places: np.ndarray | None  # each cell's offset in the file; None if it has to be decoded
    first: Callable[[int], np.ndarray]  # reads so many values, from the first cell on

    def values(self) -> np.ndarray:
        """All the cells, end to end."""
        return self.first(int(self.lengths.sum()))


class Container(ABC):
    """An open file of rows, in groups that can be read apart. It serves one thread."""

    format: ClassVar[str]  # as `Shard.format` gives it
    title: ClassVar[str]  # as messages give it

    types: Mapping[str, str]  # of all its columns by name, in the format's own words
    scalar_names: tuple[str, ...]  # those with one value a row; "a.b" is a field of the struct "a"

    def __init__(self, file: File, dtype: np.dtype | None) -> None:
        """`dtype` is the user's, for a column of bytes that records none."""
        self.file = file
        self.dtype = dtype
        self.doubts: list[str] = []  # as in `TokenFile`

    @abstractmethod
    def groups(self) -> Iterator[int]:
        """A key for each group of rows, in order."""

    @abstractmethod
    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        """These columns of a group. A `DataError` if one holds no lists of integers."""

    @abstractmethod
    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        """These columns of a group, which have one value a row."""

    def count(self, key: int, name: str, padding: str | None) -> tuple[int, np.dtype] | None:
        """The number and type of a column's values in a group, if metadata spares decoding it.

        It must also show that the column `padding` holds no zero.
        """
        return None

    def unreadable(self, name: str) -> DataError:
        return DataError(
            f"{self.file}: the column {name!r} holds {self.types[name][:80]}, and shardfeed reads "
            "only flat lists of integers. Write it as those, or name another with column= or "
            "mask=. Tokenize text with `shardfeed prepare text`."
        )


@contextmanager
def parsing(file: File, title: str) -> Iterator[None]:
    """Report whatever a parser raises on a malformed file as a `DataError`."""
    import pyarrow as pa

    try:
        yield
    except (*MALFORMED, OSError, pa.ArrowException) as error:  # OSError: PyArrow's
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise corrupt(file, f"it cannot be read as {title} ({cause})") from error
