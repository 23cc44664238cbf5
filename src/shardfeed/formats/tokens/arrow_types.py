"""What the containers that have an Arrow schema share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.containers import Cells, Container

if TYPE_CHECKING:
    import pyarrow as pa


def describe(container: Container, schema: "pa.Schema") -> None:
    """Give a container its `types` and `scalar_names`."""
    if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise DataError(f"{container.file} has two columns called {twice[0]!r}. Rename one.")
    container.types = {field.name: str(field.type) for field in schema}
    container.scalar_names = tuple(_scalar_names(schema))


def _scalar_names(fields: Iterable["pa.Field"], prefix: str = "") -> Iterator[str]:
    import pyarrow as pa

    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _scalar_names(field.type, f"{prefix}{field.name}.")
        elif not pa.types.is_nested(storage_type(field.type)):
            yield prefix + field.name


def storage_type(type: "pa.DataType") -> "pa.DataType":
    return getattr(type, "storage_type", type)  # of an extension type


def element_dtype(container: Container, field: "pa.Field") -> np.dtype:
    """The type of the values in a column of lists, which must be numbers or booleans."""
    import pyarrow as pa

    type = storage_type(field.type)
    if "list" in str(type).partition("<")[0]:
        if pa.types.is_boolean(type.value_type):
            return np.dtype(bool)
        if pa.types.is_integer(type.value_type):
            return np.dtype(str(type.value_type))
        if pa.types.is_floating(type.value_type):  # a mask may be
            return np.dtype(f"<f{type.value_type.bit_width // 8}")
    raise container.unreadable(field.name)


def decoded_cells(
    container: Container, table: "pa.Table | pa.RecordBatch", names: Sequence[str]
) -> dict[str, Cells]:
    """Columns that PyArrow has read. A null row counts as an empty one."""
    import pyarrow as pa

    def cells(name: str) -> Cells:
        dtype, column = element_dtype(container, table.schema.field(name)), table[name]
        lengths, values = [np.zeros(0, np.int64)], [np.zeros(0, dtype)]
        for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            lists = getattr(chunk, "storage", chunk)
            lists.validate(full=True)
            flat = lists.flatten()
            if flat.null_count:
                raise DataError(
                    f"{container.file}: a list in the column {name!r} holds a null. Remove it."
                )
            lengths.append(np.asarray(lists.value_lengths().fill_null(0)))
            values.append(flat.to_numpy(zero_copy_only=False))
        joined = values[1] if len(values) == 2 else np.concatenate(values)
        return Cells(dtype, np.concatenate(lengths), None, lambda count: joined[:count])

    return {name: cells(name) for name in names}
