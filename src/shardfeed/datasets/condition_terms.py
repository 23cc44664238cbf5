"""The operations of a `where` condition, on Arrow arrays."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Columns = Mapping[str, Any]
Term = Callable[[Columns], Any]  # a part of a condition; it gives an Arrow array or scalar


def widened(column: Any) -> Any:
    """A plain Arrow array, in which small integers cannot overflow and NaN counts as null."""
    array = column if isinstance(column, pa.Array | pa.ChunkedArray) else pa.array(column)
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if pa.types.is_integer(array.type) and array.type != pa.uint64():
        return array.cast(pa.int64())
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float32()) if pa.types.is_float16(array.type) else array
        return pc.if_else(pc.is_nan(array), None, array)
    return array.cast(pa.large_string()) if str(array.type) == "string_view" else array


def applied(function: str, *terms: Term, **options: Any) -> Term:
    def apply(columns: Columns) -> Any:
        values = [term(columns) for term in terms]
        # A column with no values at all has no type either.
        if not function.startswith("is_") and any(pa.types.is_null(v.type) for v in values):
            if not function.endswith("_kleene"):
                return next(value for value in values if pa.types.is_null(value.type))
            values = [v.cast(pa.bool_()) if pa.types.is_null(v.type) else v for v in values]
        # As in NumPy, a literal takes the column's precision: a stored float32 0.1 equals 0.1.
        if pa.float32() in [value.type for value in values]:
            values = [v.cast(pa.float32()) if isinstance(v, pa.DoubleScalar) else v for v in values]
        for kind in [value.type for value in values if pa.types.is_temporal(value.type)]:
            values = [v.cast(kind) if isinstance(v, pa.StringScalar) else v for v in values]
        return getattr(pc, function)(*values, **options)

    return apply


def joined(function: str, terms: list[Term]) -> Term:
    return functools.reduce(functools.partial(applied, function), terms)


def divided(function: np.ufunc, left: Term, right: Term) -> Term:
    """Division as Python does it, which Arrow's does not for integers. By zero, it gives null."""

    def divide(columns: Columns) -> Any:
        values = left(columns), right(columns)
        if any(pa.types.is_null(value.type) for value in values):
            return next(value for value in values if pa.types.is_null(value.type))
        known = [v.is_valid if isinstance(v, pa.Scalar) else v.is_valid() for v in values]
        above, below = (
            (v.as_py() or 0) if isinstance(v, pa.Scalar) else np.asarray(v.fill_null(0))
            for v in values
        )
        with np.errstate(all="ignore"):
            result = function(above, below)
        valid = np.asarray(known[0]) & np.asarray(known[1]) & (below != 0)
        if result.ndim == 0:
            return pa.scalar(result.item() if valid else None, pa.from_numpy_dtype(result.dtype))
        return pa.array(result, mask=~np.broadcast_to(valid, result.shape))

    return divide


def among(array: Any, values: list[Any]) -> Any:
    if pa.types.is_null(array.type):
        return array
    wanted = pa.array(values, None if values else array.type)
    pc.equal(pa.nulls(1, array.type), pa.nulls(1, wanted.type))  # `is_in` would convert text
    if array.type == pa.float32():
        wanted = wanted.cast(array.type, safe=False)
    elif pa.types.is_floating(wanted.type):
        array = array.cast(wanted.type, safe=False)
    return pc.if_else(pc.is_valid(array), pc.is_in(array, wanted), None)
