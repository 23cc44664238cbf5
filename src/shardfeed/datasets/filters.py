"""The conditions of `where`: parsed as Python expressions, and run on columns by PyArrow.

Nothing in a condition is ever executed as code, so one may come from any config file. This module
imports PyArrow, so import it only when a condition is given.
"""

import ast
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError
from shardfeed.datasets import condition_terms as terms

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
        self.columns: tuple[str, ...] = ()
        if len(text) > _LONGEST:
            raise self._error(
                f"it has {len(text):,} characters, and the limit is {_LONGEST:,}. Divide it among "
                "several calls of where, or store the choice as a column"
            )
        try:
            tree = ast.parse(f"({text}\n)", mode="eval").body  # so it may span lines
            self._term = self._compile(tree)
            self.text = ast.unparse(tree)
        except (MemoryError, RecursionError, SyntaxError, ValueError) as error:
            raise self._error(
                f"it cannot be parsed ({getattr(error, 'msg', error)}). Write it as in Python, "
                f"with == for equality, such as {_EXAMPLE}"
            ) from None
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

    def evaluate(self, columns: Mapping[str, Any], rows: int) -> np.ndarray:
        """Whether each of the `rows` rows is kept, given PyArrow or NumPy arrays."""
        try:
            result = self._term({name: terms.widened(columns[name]) for name in self.columns})
        except (pa.ArrowException, OverflowError, RecursionError, TypeError) as error:
            types = ", ".join(
                f"{name} is {terms.widened(columns[name]).type}" for name in self.columns
            )
            cause = str(error).partition("\n")[0]
            raise self._error(
                f"it does not suit its columns, as {types} ({cause}). Compare numbers with "
                "numbers, and text with text in quotes"
            ) from error
        if pa.types.is_null(result.type):
            return np.zeros(rows, bool)
        if not pa.types.is_boolean(result.type):
            raise self._error(f"it gives {result.type}, not true or false. Compare it with a value")
        return np.array(result.fill_null(False), bool)

    def _error(self, cause: str) -> ConfigError:
        return ConfigError(f"Cannot use where({self.text[:200]!r}): {cause}.")

    def _compile(self, node: ast.expr) -> terms.Term:
        if (name := _column_name(node)) is not None:
            self.columns = tuple(dict.fromkeys([*self.columns, name]))
            return lambda columns: columns[name]
        match node:
            case ast.Constant():
                value = self._literal(node)
                return lambda columns: pa.scalar(value)
            case ast.UnaryOp(ast.Not(), operand):
                return terms.applied("invert", self._compile(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return terms.applied("negate_checked", self._compile(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return terms.applied(
                    _ARITHMETIC[type(op)], self._compile(left), self._compile(right)
                )
            case ast.BinOp(left, op, right) if type(op) in _DIVISIONS:
                return terms.divided(
                    _DIVISIONS[type(op)], self._compile(left), self._compile(right)
                )
            case ast.BoolOp(connective, values):
                return terms.joined(_CONNECTIVES[type(connective)], [*map(self._compile, values)])
            case ast.Compare(left, ops, comparators):
                pairs = zip(ops, pairwise([left, *comparators]), strict=True)
                return terms.joined(
                    "and_kleene", [self._comparison(op, *pair) for op, pair in pairs]
                )
        raise self._unsupported(node)

    def _comparison(self, op: ast.cmpop, left: ast.expr, right: ast.expr) -> terms.Term:
        if type(op) in _COMPARISONS:
            return terms.applied(_COMPARISONS[type(op)], self._compile(left), self._compile(right))
        if isinstance(op, ast.Is | ast.IsNot):
            if not (isinstance(right, ast.Constant) and right.value is None):
                raise self._error("`is` works only with None. Use ==")
            test = "is_null" if isinstance(op, ast.Is) else "is_valid"
            return terms.applied(test, self._compile(left))
        found = self._membership(left, right)
        return found if isinstance(op, ast.In) else terms.applied("invert", found)

    def _membership(self, left: ast.expr, right: ast.expr) -> terms.Term:
        if isinstance(right, ast.Tuple | ast.List | ast.Set):
            term, values = self._compile(left), [*map(self._literal, right.elts)]
            return lambda columns: terms.among(term(columns), values)
        if isinstance(left, ast.Constant) and isinstance(part := left.value, str):
            return terms.applied("match_substring", self._compile(right), pattern=part)
        raise self._error("`in` needs a list of values, as in language in ['en']")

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
