"""Preference pairs in TRL's tokenized columns, as `prepare pairs` would store them.

A pair is one document: its prompt, its chosen answer and its rejected one, end to end.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa
from shardfeed.formats.tokens.containers import Cells, Container
from shardfeed.formats.tokens.roles import ID_COLUMNS, MASK_WORD
from shardfeed.formats.tokens.runs import offsets

_ROLES = ("prompt", "chosen", "rejected")
_LENGTHS = ("prompt_length", "chosen_length")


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
        self.scalar_names = tuple(dict.fromkeys([*whole.scalar_names, *_LENGTHS]))
        others = {name: type for name, type in whole.types.items() if name not in whole.list_names}
        self.types = {**others, **dict.fromkeys([*self.list_names, *_LENGTHS], "int64")}

    def groups(self) -> Iterator[int]:
        return self._whole.groups()

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        return self._joined(self._whole.cells(key, self._columns), names)

    def batches(self, key: int, names: Sequence[str]) -> Iterator[dict[str, Cells]]:
        return (self._joined(cells, names) for cells in self._whole.batches(key, self._columns))

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        stored = [name for name in names if name not in _LENGTHS]
        table = self._whole.scalars(key, stored) if stored else pa.table({})
        columns = dict(zip(table.column_names, table.columns, strict=True))
        if len(stored) < len(names):
            batches = self._whole.batches(key, self._columns)
            lengths = np.hstack([_lengths([cells[n] for n in self._columns]) for cells in batches])
            columns |= dict(zip(_LENGTHS, lengths, strict=False))
        return pa.table(columns, metadata=table.schema.metadata)

    def _joined(self, cells: dict[str, Cells], names: Sequence[str]) -> dict[str, Cells]:
        for name in {*names} - {*self.list_names}:
            raise self.unreadable(name)
        for name in (name for name in self._columns if cells[name].dtype.kind not in "iu"):
            raise self._whole.unreadable(name)
        parts = [cells[name] for name in self._columns]
        lengths = _lengths(parts)
        role = np.repeat(np.tile(np.arange(3, dtype=np.uint8), lengths.shape[1]), lengths.T.ravel())
        dtype = np.result_type(*(part.dtype for part in parts))
        ids = np.empty(len(role), dtype if dtype.kind in "iu" else np.int64)
        for number, part in enumerate(parts, 3 - len(parts)):
            ids[role == number] = part.values()

        ends = offsets(lengths.sum(0))[1:]
        for row in np.flatnonzero((lengths[1] == lengths[2]) | ~lengths[1:].all(0)).tolist():
            chosen, rejected = lengths[1:, row]
            first, second = np.split(ids[ends[row] - chosen - rejected : ends[row]], [chosen])
            if chosen != rejected or np.array_equal(first, second):
                fault = "has two equal answers" if chosen and rejected else "lacks an answer"
                start = ids[ends[row] - lengths[:, row].sum() : ends[row]][:8].tolist()
                raise DataError(
                    f"{self.file}: the pair that starts with the ids {start} {fault}. Remove such "
                    f"rows: keep those where {' and '.join(self._columns[-2:])} differ and are "
                    "not empty."
                )
        return {self.list_names[0]: Cells.of(ids, lengths.sum(0))}


def _lengths(parts: Sequence[Cells]) -> np.ndarray:
    """Three rows: of the prompts, of the chosen answers and of the rejected ones."""
    none = [np.zeros_like(parts[0].lengths)] * (3 - len(parts))
    return np.stack([*none, *(part.lengths for part in parts)])
