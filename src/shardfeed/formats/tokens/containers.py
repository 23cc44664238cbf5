"""The interface of formats that hold rows and columns: Arrow, Parquet, MDS and LitData.

A format only says where a column's values lie, group of rows by group. `roles.py` decides what the
columns mean.
"""

import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa
from shardfeed.formats.tokens.base import corrupt
from shardfeed.storage.files import File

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

PART = 1 << 32  # the key of a group's part n, from 1, is the group's own plus n times this


class Cells(NamedTuple):
    """One column of a group of rows. Each cell is a list of numbers, booleans or vectors."""

    dtype: np.dtype
    lengths: np.ndarray  # int64
    places: np.ndarray | None  # each cell's offset in the file; None if it has to be decoded
    first: Callable[[int], np.ndarray]  # reads so many values, from the first cell on

    @classmethod
    def of(cls, values: np.ndarray, lengths: np.ndarray) -> "Cells":
        """Cells whose values are in memory, end to end."""
        dtype = np.dtype((values.dtype, values.shape[1:]))
        return cls(dtype, lengths, None, lambda count: values[:count])

    def take(self, rows: np.ndarray) -> "Cells":
        """The cells for which `rows` is true."""

        def first(count: int) -> np.ndarray:
            last = int(np.searchsorted(np.cumsum(self.lengths * rows), count)) + 1
            taken = np.repeat(rows[:last], self.lengths[:last])
            return np.asarray(self.first(len(taken))[taken][:count])

        places = None if self.places is None else self.places[rows]
        return Cells(self.dtype, self.lengths[rows], places, first)

    def values(self) -> np.ndarray:
        """All the cells, end to end."""
        return self.first(int(self.lengths.sum()))


class Container(ABC):
    """An open file of rows, in groups that can be read apart. It serves one thread."""

    format: ClassVar[str]  # as `Shard.format` gives it
    title: ClassVar[str]  # as messages give it

    types: Mapping[str, str]  # of all its columns by name, in the format's own words
    scalar_names: tuple[str, ...]  # those with one value a row; "a.b" is a field of the struct "a"
    list_names: tuple[str, ...]  # those that may hold lists of numbers
    unstored: tuple[str, ...] = ()  # fields that the writer was given, if it dropped any of them

    def __init__(self, file: File, dtype: np.dtype | None) -> None:
        """`dtype` is the user's, for a column of bytes that records none."""
        self.file = file
        self.dtype = dtype

    @abstractmethod
    def groups(self) -> Iterator[int]:
        """A key for each group of rows, in order."""

    @abstractmethod
    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        """These columns of a group. A `DataError` if one holds no lists of integers."""

    @abstractmethod
    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        """These columns of a group, which have one value a row."""

    def batches(self, key: int, names: Sequence[str]) -> Iterator[dict[str, Cells]]:
        """`cells`, for so few rows at a time that a large group needs little memory."""
        yield self.cells(key, names)

    def parts(self, key: int, names: Sequence[str]) -> Sequence[int]:
        """The keys of a group's parts that can be decoded apart. A part may begin within a row.

        All these columns have an entry for each token, and the first holds the ids.
        """
        return [key]

    def count(self, key: int, name: str, padding: str | None) -> tuple[int, np.dtype] | None:
        """The number and type of a column's values in a group, if metadata spares decoding it.

        It must also show that the column `padding` holds no zero.
        """
        return None

    def uneven(self, name: str) -> DataError:
        return DataError(
            f"{self.file}: the lists within the column {name!r} differ in length, so it holds "
            "neither flat lists nor vectors. Write a number or a vector of one size for each token."
        )

    def unreadable(self, name: str) -> DataError:
        return DataError(
            f"{self.file}: the column {name!r} holds {self.types[name][:80]}, and shardfeed reads "
            "only flat lists of integers. Write it as those, or name another with column= or "
            "mask=. Tokenize text with `shardfeed prepare text`."
        )


@contextmanager
def parsing(file: File, title: str) -> Iterator[None]:
    """Report whatever a parser raises on a malformed file as a `DataError`."""
    try:
        yield
    except MemoryError as error:  # PyArrow's is an ArrowException too
        raise DataError(
            f"Ran out of memory while reading {file}. Free some memory, or write the file in "
            "smaller groups of rows, each of which is read whole."
        ) from error
    except (*MALFORMED, OSError, pa.ArrowException) as error:  # OSError: PyArrow's
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise corrupt(file, f"it cannot be read as {title} ({cause})") from error


def describe(container: Container, schema: "pa.Schema") -> None:
    """Give a container the names and types of an Arrow schema's columns."""
    if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise DataError(f"{container.file} has two columns called {twice[0]!r}. Rename one.")
    container.types = {field.name: str(field.type) for field in schema}
    container.scalar_names = tuple(_scalar_names(schema))
    container.list_names = tuple(one.name for one in schema if _entry_dtype(one.type) is not None)


def _scalar_names(fields: Iterable["pa.Field"], prefix: str = "") -> Iterator[str]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _scalar_names(field.type, f"{prefix}{field.name}.")
        elif not pa.types.is_nested(storage_type(field.type)):
            yield prefix + field.name


def storage_type(type: "pa.DataType") -> "pa.DataType":
    return getattr(type, "storage_type", type)  # of an extension type


def element_dtype(container: Container, field: "pa.Field") -> np.dtype:
    """The type of the entries in a column of lists."""
    if (dtype := _entry_dtype(field.type)) is None:
        raise container.unreadable(field.name)
    return dtype


def _entry_dtype(type: "pa.DataType") -> np.dtype | None:
    """None unless `type` is a list of numbers, of booleans, or of lists of those.

    The last are vectors. Their size is 0 here if the type does not fix it.
    """
    type = storage_type(type)
    if "list" not in str(type).partition("<")[0]:
        return None
    entry = type.value_type
    if (inner := _entry_dtype(entry)) is not None:
        return None if inner.shape else np.dtype((inner, (getattr(entry, "list_size", 0),)))
    if pa.types.is_floating(entry):
        return np.dtype(f"<f{entry.bit_width // 8}")
    is_plain = pa.types.is_integer(entry) or pa.types.is_boolean(entry)
    return np.dtype(str(entry)) if is_plain else None


def decoded_cells(
    container: Container, table: "pa.Table | pa.RecordBatch", names: Sequence[str]
) -> dict[str, Cells]:
    """Columns that PyArrow has read. A null row counts as an empty one."""

    def cells(name: str) -> Cells:
        dtype, column = element_dtype(container, table.schema.field(name)), table[name]
        lengths, values = [np.zeros(0, np.int64)], []
        for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            lists = getattr(chunk, "storage", chunk)
            lists.validate(full=True)
            flat = lists.flatten()
            numbers = flat.flatten() if dtype.shape else flat
            if flat.null_count or numbers.null_count:
                raise DataError(
                    f"{container.file}: a list in the column {name!r} holds a null. Remove it."
                )
            lengths.append(np.asarray(lists.value_lengths().fill_null(0)))
            if len(flat):
                sizes = flat.value_lengths().unique().to_pylist() if dtype.shape else []
                if len(sizes) > 1 or 0 in sizes:
                    raise container.uneven(name)
                values.append(numbers.to_numpy(zero_copy_only=False).reshape(-1, *sizes))
        values = values or [np.zeros((0, *(size or 1 for size in dtype.shape)), dtype.base)]
        joined = values[0] if len(values) == 1 else np.concatenate(values)
        return Cells.of(joined, np.concatenate(lengths))

    return {name: cells(name) for name in names}
