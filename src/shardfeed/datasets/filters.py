"""The conditions of `where`: parsed as Python expressions, and run on columns by PyArrow.

Nothing in a condition is ever executed as code, so one may come from any config file. This module
imports PyArrow, so import it only when a condition is given.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError

Columns = Mapping[str, Any]

_EXAMPLE = "\"duration >= 1 and language in ('en', 'de')\""
_LONGEST = 1 << 20  # characters

# PyArrow's function for each operator.
_COMPARISONS = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_ARITHMETIC = {
    ast.Add: "add_checked",
    ast.Sub: "subtract_checked",
    ast.Mult: "multiply_checked",
    ast.Pow: "power_checked",
}
_UNARY = {ast.Not: "invert", ast.USub: "negate_checked"}
_DIVISIONS = {ast.Div: np.true_divide, ast.FloorDiv: np.floor_divide, ast.Mod: np.remainder}
_CONNECTIVES = {ast.And: "and_kleene", ast.Or: "or_kleene"}


class Condition:
    """A parsed condition. Nulls follow SQL's rules, and a row whose result is null is dropped.

    Attributes:
        text: The condition in a standard spelling, for identities and cache keys.
        columns: The names that it uses. `a.b` is the column "a.b".
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ConfigError(f"where takes text such as {_EXAMPLE}, not {repr(text)[:80]}.")
        self.text = text
        if len(text) > _LONGEST:
            raise self._error(
                f"it has {len(text):,} characters, and the limit is {_LONGEST:,}. Divide it among "
                "several calls of where, or store the choice as a column"
            )
        try:
            self._tree = ast.parse(f"({text}\n)", mode="eval").body  # so it may span lines
            self.text = ast.unparse(self._tree)
        except (MemoryError, RecursionError, SyntaxError, ValueError) as error:
            raise self._error(
                f"it cannot be parsed ({getattr(error, 'msg', error)}). Write it as in Python, "
                f"with == for equality, such as {_EXAMPLE}"
            ) from None
        # A run on no rows finds what is not supported, and which columns are used.
        used: Columns = defaultdict(partial(pa.nulls, 0))
        self._result(used)
        self.columns = tuple(used)
        if not self.columns:
            raise self._error("it uses no column. Write column names without quotes")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Condition, (self.text,)

    def __repr__(self) -> str:
        return f"Condition({self.text!r})"

    def check_columns(self, available: Collection[str], where: object) -> None:
        """Raise a `ConfigError` that lists the columns of `where`, if a name is not among them."""
        for name in self.columns:
            if name not in available:
                try:
                    one_of("column", name, available)
                except ConfigError as error:
                    raise self._error(f"in {where}: {error} Put text in quotes") from None

    def evaluate(self, columns: Columns, rows: int) -> np.ndarray:
        """Whether each of the `rows` rows is kept, given PyArrow or NumPy arrays."""
        result = self._result({name: _widened(columns[name]) for name in self.columns})
        if _untyped(result):
            return np.zeros(rows, bool)
        if not pa.types.is_boolean(result.type):
            raise self._error(f"it gives {result.type}, not true or false. Compare it with a value")
        return np.array(result.fill_null(False), bool)

    def _error(self, cause: str) -> ConfigError:
        return ConfigError(f"Cannot use where({self.text[:200]!r}): {cause}.")

    def _result(self, columns: Columns) -> Any:
        try:
            return self._value(columns, self._tree)
        except (pa.ArrowException, OverflowError, RecursionError, TypeError) as error:
            types = ", ".join(f"{name} is {column.type}" for name, column in columns.items())
            cause = str(error).partition("\n")[0]
            raise self._error(
                f"it does not suit its columns, as {types} ({cause}). Compare numbers with "
                "numbers, and text with text in quotes"
            ) from error

    def _value(self, columns: Columns, node: ast.expr) -> Any:
        """A part of the condition, as an Arrow array or scalar."""
        value = partial(self._value, columns)
        if (name := _column_name(node)) is not None:
            return columns[name]
        match node:
            case ast.Constant():
                return pa.scalar(self._literal(node))
            case ast.UnaryOp(op, operand) if type(op) in _UNARY:
                return _applied(_UNARY[type(op)], value(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _applied(_ARITHMETIC[type(op)], value(left), value(right))
            case ast.BinOp(left, op, right) if type(op) in _DIVISIONS:
                return _divided(_DIVISIONS[type(op)], value(left), value(right))
            case ast.BoolOp(connective, parts):
                return reduce(partial(_joined, _CONNECTIVES[type(connective)]), map(value, parts))
            case ast.Compare(left, ops, comparators):
                pairs = zip(ops, pairwise([left, *comparators]), strict=True)
                results = (self._comparison(columns, op, *pair) for op, pair in pairs)
                return reduce(partial(_joined, "and_kleene"), results)
        raise self._unsupported(node)

    def _comparison(self, columns: Columns, op: ast.cmpop, left: ast.expr, right: ast.expr) -> Any:
        value = partial(self._value, columns)
        if type(op) in _COMPARISONS:
            return _applied(_COMPARISONS[type(op)], value(left), value(right))
        if isinstance(op, ast.Is | ast.IsNot):
            if not (isinstance(right, ast.Constant) and right.value is None):
                raise self._error("`is` works only with None. Use ==")
            return (pc.is_null if isinstance(op, ast.Is) else pc.is_valid)(value(left))
        if isinstance(right, ast.Tuple | ast.List | ast.Set):
            found = _among(value(left), [*map(self._literal, right.elts)])
        elif isinstance(left, ast.Constant) and isinstance(left.value, str):
            found = _applied("match_substring", value(right), pattern=left.value)
        else:
            raise self._error("`in` needs a list of values, as in language in ['en']")
        return found if isinstance(op, ast.In) else _applied("invert", found)

    def _literal(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(bool() | int() | float() | str() as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Constant(None):
                raise self._error("a null equals nothing. Write `is None` or `is not None`")
            case ast.Name(name):
                raise self._error(f"a list may hold only values. Write {name!r}, in quotes")
        raise self._unsupported(node)

    def _unsupported(self, node: ast.expr) -> ConfigError:
        return self._error(
            f"`{ast.unparse(node)[:80]}` is not supported. Use columns, numbers, text in quotes, "
            "comparisons, arithmetic, `and`, `or`, `not` and `in`"
        )


def _column_name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute) and (parent := _column_name(node.value)):
        return f"{parent}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _widened(column: Any) -> Any:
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


def _untyped(*values: Any) -> list[Any]:
    """Those that come from a column with no values at all. Any result of one is null too."""
    return [value for value in values if pa.types.is_null(value.type)]


def _applied(function: str, *values: Any, **options: Any) -> Any:
    for null in _untyped(*values):
        return null
    # As in NumPy, a literal takes the column's precision: a stored float32 0.1 equals 0.1.
    for kind in [value.type for value in values]:
        if kind == pa.float32() or pa.types.is_temporal(kind):
            literal = pa.DoubleScalar if kind == pa.float32() else pa.StringScalar
            values = tuple(one.cast(kind) if isinstance(one, literal) else one for one in values)
    return getattr(pc, function)(*values, **options)


def _joined(function: str, *values: Any) -> Any:
    return getattr(pc, function)(*(v.cast(pa.bool_()) if _untyped(v) else v for v in values))


def _divided(function: np.ufunc, *values: Any) -> Any:
    """Division as Python does it, which Arrow's does not for integers. By zero, it gives null."""
    for null in _untyped(*values):
        return null
    known = [v.is_valid if isinstance(v, pa.Scalar) else v.is_valid() for v in values]
    above, below = (
        (v.as_py() or 0) if isinstance(v, pa.Scalar) else np.asarray(v.fill_null(0)) for v in values
    )
    with np.errstate(all="ignore"):
        result = function(above, below)
    valid = np.asarray(known[0]) & np.asarray(known[1]) & (below != 0)
    if result.ndim == 0:
        return pa.scalar(result.item() if valid else None, pa.from_numpy_dtype(result.dtype))
    return pa.array(result, mask=~np.broadcast_to(valid, result.shape))


def _among(array: Any, values: list[Any]) -> Any:
    if _untyped(array):
        return array
    wanted = pa.array(values, None if values else array.type)
    pc.equal(pa.nulls(1, array.type), pa.nulls(1, wanted.type))  # `is_in` would convert text
    if array.type == pa.float32():
        wanted = wanted.cast(array.type, safe=False)
    elif pa.types.is_floating(wanted.type):
        array = array.cast(wanted.type, safe=False)
    return pc.if_else(pc.is_valid(array), pc.is_in(array, wanted), None)
