"""The rule for a column that says which split each row belongs to."""

from typing import Any

import numpy as np

from shardfeed._errors import ConfigError, spelt
from shardfeed._lazy import pa, pc
from shardfeed.discovery.splits import ALL, TRAIN, MissingSplit, has_word, split_name, splits_named

SPLIT = "split"  # the column


class RowSplit:
    """Selects the rows of one split, from all the tables of an input.

    Without a `split`, all rows are kept, and held-out rows beside others are refused. A row with no
    value is of the split that its file is named for, and otherwise for training.

    Args:
        by_name: whether the files were chosen by their names, as `Discovered.is_chosen` says. Then
            only the rows that name another split are left out.
    """

    def __init__(self, split: str | None, by_name: bool = False) -> None:
        self.kept = self.left_out = 0
        self._split, self._by_name = split, by_name
        # A name such as "de" chooses files, but none of the splits that their rows may have.
        self._chooses = split is not None and (not by_name or bool(splits_named(split)))
        self._first: tuple[tuple[str, ...], str] | None = None  # a value's held-out words, and it
        self._verdicts: dict[str, bool] = {}

    def keeps(self, value: Any, where: object, rows: int = 1) -> bool:
        """Whether to keep some `rows` that have this value. `where` is their file, for messages."""
        name = str(value).strip() if isinstance(value, str | int) else ""
        if (verdict := self._verdicts.get(name)) is None:
            verdict = self._judge(name, where)
            if len(self._verdicts) < 1024:
                self._verdicts[name] = verdict
        self.kept += rows * verdict
        self.left_out += rows * (not verdict)
        return verdict

    def mask(self, values: Any, where: object) -> np.ndarray:
        """`keeps` for each of some Arrow values."""
        texts = pa.nulls(len(values), "string") if values.type.num_fields else values.cast("string")
        counted = [one.values() for one in pc.value_counts(texts).to_pylist()]
        kept = [value for value, rows in counted if self.keeps(value, where, rows)]
        return np.asarray(pc.is_in(texts, pa.array(kept, pa.string())), bool)

    def without_column(self, where: object) -> bool:
        """Whether to keep the rows of a table that has no such column. They are not counted."""
        return self.keeps(None, where, 0)

    def check(self) -> None:
        """Raise if no row was of the split."""
        if not self._chooses or self._split == ALL:
            return
        named = [name for name in self._verdicts if name]
        is_known = self._by_name or named
        if not is_known or (self.left_out and not self.kept and not self._verdicts.get("")):
            found = f"column {SPLIT!r} holds {spelt(named)}" if named else "names do not say so"
            raise MissingSplit(
                f"No row is of split={self._split!r}: the input's {found}. Name another split, or "
                'pass split="all".'
            )

    def _judge(self, name: str, where: object) -> bool:
        split = self._split
        if split == ALL:
            return True
        if split is None or not self._chooses:
            self._refuse_mixture(name, where)
            return True
        if not name:
            return self._by_name or split_name(split) == TRAIN
        if self._by_name:
            return not splits_named(name) or _held_out(name) == _held_out(split)
        return has_word(name, split) and not (split_name(split) == TRAIN and _held_out(name))

    def _refuse_mixture(self, name: str, where: object) -> None:
        self._first = self._first or (_held_out(name), name)
        words, first = self._first
        if _held_out(name) != words:
            held, other = (first, name) if words else (name, first)
            raise ConfigError(
                f"{where}: the input has rows whose {SPLIT!r} is {held[:40]!r} beside others. "
                f'Choose one split, as with split="{other[:40] or TRAIN}", or pass split="all" to '
                "read everything."
            )


def _held_out(name: str) -> tuple[str, ...]:
    return tuple(word for word in splits_named(name) if word != TRAIN)
