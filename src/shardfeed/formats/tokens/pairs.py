"""Preference pairs in TRL's tokenized columns, as `prepare pairs` would store them.

A pair is one document: its prompt, its chosen answer and its rejected one, end to end. A
bad pair, whose answers are equal or which lacks one, is an empty document.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shardfeed._lazy import pa
from shardfeed.formats.tokens.containers import Cells, Container
from shardfeed.formats.tokens.roles import ID_COLUMNS, MASK_WORD

_ROLES = ("prompt", "chosen", "rejected")
LENGTHS = ("prompt_length", "chosen_length")


def pair_columns(container: Container) -> list[str] | None:
    """The columns of the prompt, if there is one, and of the answers; None if it has no pairs.

    Where each answer has labels or padding of its own, it may also repeat the prompt.
    """
    own = [name for name in container.list_names if name.startswith(_ROLES)]
    if any(map(MASK_WORD.search, own)) or {*ID_COLUMNS} & {*map(str.lower, container.types)}:
        return None
    for suffix in ("_ids", "_input_ids"):
        if {f"chosen{suffix}", f"rejected{suffix}"} <= set(own):
            return [role + suffix for role in _ROLES if role + suffix in own]
    return None


class PairRows(Container):
    """A table of pairs, with one column of ids and the lengths that divide it."""

    def __init__(self, whole: Container, columns: Sequence[str]) -> None:
        super().__init__(whole.file, whole.dtype)
        self._whole, self._columns = whole, columns
        self.list_names = ID_COLUMNS[:1]
        self.scalar_names = tuple(dict.fromkeys([*whole.scalar_names, *LENGTHS]))
        others = {name: type for name, type in whole.types.items() if name not in whole.list_names}
        self.types = {**others, **dict.fromkeys([*self.list_names, *LENGTHS], "int64")}

    def groups(self) -> Iterator[int]:
        return self._whole.groups()

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        return self._joined(self._whole.cells(key, self._columns), names)

    def batches(self, key: int, names: Sequence[str]) -> Iterator[dict[str, Cells]]:
        return (self._joined(cells, names) for cells in self._whole.batches(key, self._columns))

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        stored = [name for name in names if name not in LENGTHS]
        table = self._whole.scalars(key, stored) if stored else pa.table({})
        columns = dict(zip(table.column_names, table.columns, strict=True))
        if len(stored) < len(names):
            batches = self._whole.batches(key, self._columns)
            lengths = np.hstack([self._pairs(cells)[1] for cells in batches])
            columns |= dict(zip(LENGTHS, lengths, strict=False))
        return pa.table(columns, metadata=table.schema.metadata)

    def _joined(self, cells: dict[str, Cells], names: Sequence[str]) -> dict[str, Cells]:
        for name in {*names} - {*self.list_names}:
            raise self.unreadable(name)
        ids, lengths = self._pairs(cells)
        return {self.list_names[0]: Cells.of(ids, lengths.sum(0))}

    def _pairs(self, cells: dict[str, Cells]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and three rows of lengths: of the prompts, the chosen and the rejected."""
        for name in (name for name in self._columns if cells[name].dtype.kind not in "iu"):
            raise self._whole.unreadable(name)
        parts = [cells[name] for name in self._columns]
        lengths = np.zeros((3, len(parts[0].lengths)), np.int64)
        lengths[-len(parts) :] = [part.lengths for part in parts]
        role = np.repeat(np.tile(np.arange(3, dtype=np.uint8), lengths.shape[1]), lengths.T.ravel())
        dtype = np.result_type(*(part.dtype for part in parts))
        ids = np.empty(len(role), dtype if dtype.kind in "iu" else np.int64)
        for number, part in enumerate(parts, 3 - len(parts)):
            ids[role == number] = part.values()

        is_good, ends = lengths[1:].min(0) > 0, lengths.sum(0).cumsum()
        for row in np.flatnonzero(lengths[1] == lengths[2]):
            chosen, rejected = np.split(ids[ends[row] - 2 * lengths[1, row] : ends[row]], 2)
            is_good[row] = not np.array_equal(chosen, rejected)
        return ids[is_good.repeat(lengths.sum(0))], lengths * is_good
