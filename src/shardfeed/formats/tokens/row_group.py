"""One group of a container's rows, as tokens: without padding, in documents, and with a mask."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import learnt_labels
from shardfeed.formats.tokens.containers import Container
from shardfeed.formats.tokens.roles import Roles
from shardfeed.formats.tokens.runs import Runs, offsets

_CHECKED = 1 << 18  # entries of a mask that are checked when its file is opened


class RowGroup:
    """Reads no more of the columns `names` than what is asked of it needs."""

    def __init__(self, container: Container, roles: Roles, key: int, names: Sequence[str]) -> None:
        self._file, self._roles = container.file, roles
        self._cells = container.cells(key, names)
        self.ids = self._cells[roles.ids]
        if self.ids.dtype.kind not in "iu":
            raise container.unreadable(roles.ids)
        for name in (roles.padding, *roles.masks):
            if name in self._cells and not np.array_equal(
                self._cells[name].lengths, self.ids.lengths
            ):
                remedy = "Pass mask=False to learn every token" if name in roles.masks else None
                raise self._faulty(name, f"is not as long as {roles.ids!r} in every row", remedy)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The tokens of each row, without padding."""
        if self._real is None:
            return self.ids.lengths
        return np.diff(self._real_before[offsets(self.ids.lengths)])

    def documents(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Each document's length; and each row's number of documents, unless that is one."""
        name = self._roles.lengths or self._roles.starts
        if name is None:
            return self.lengths, None
        cells, rows = self._cells[name], offsets(self.lengths)
        values, firsts = cells.values().astype(np.int64), offsets(cells.lengths)
        if name == self._roles.starts:
            values = np.diff(values + np.repeat(rows[:-1], cells.lengths), append=rows[-1])
        if (values < 0).any() or not np.array_equal(offsets(values)[firsts], rows):
            raise self._faulty(name, "does not divide each row's tokens into documents")
        return values, cells.lengths

    def runs(self) -> Runs | None:
        """Where the tokens and their mask lie in the file, unless they have to be decoded."""
        masks, skipped = [self._cells[name] for name in self._roles.masks], self._leading_padding()
        if self.ids.places is None or skipped is None or len(masks) > 1 or self._roles.shifted:
            return None
        width = self.ids.dtype.itemsize
        mask_width, mask_places = 0, np.zeros_like(self.ids.places)
        if masks:
            # Labels are read in place as signed, which the largest ids of a narrow type are not.
            narrow = self._roles.labels and masks[0].dtype in (np.uint8, np.uint16)
            if masks[0].places is None or narrow:
                return None
            mask_width, mask_places = masks[0].dtype.itemsize, masks[0].places
        places = (self.ids.places + skipped * width, mask_places + skipped * mask_width)
        return Runs.merged(self.lengths, *places, (width, mask_width))

    @property
    def mask_width(self) -> int:
        return self._cells[self._roles.masks[0]].dtype.itemsize if self._roles.masks else 0

    def check_masks(self) -> tuple[bool, bool]:
        """Check the masks' first entries. Returns whether they are labels, and all say learnt."""
        count = min(int(self.ids.lengths.sum()), _CHECKED)
        ids, real = self.ids.first(count), slice(None) if self._real is None else self._real[:count]
        labels, all_learnt = False, True
        for name in self._roles.masks:
            values = self._cells[name].first(count)[real]
            all_learnt &= bool(self._learnt(name, values, ids[real]).all())
            labels |= self._holds_labels(values)
        return labels, all_learnt

    def decoded(self) -> bytes:
        """The ids, and then the mask with one byte a token, if there is one."""
        real = slice(None) if self._real is None else self._real
        ids = self.ids.values()[real]
        if not self._roles.masks:
            return ids.tobytes()
        learnt = np.ones(len(ids), bool)
        for name in self._roles.masks:
            learnt &= self._learnt(name, self._cells[name].values()[real], ids)
        if self._roles.shifted:
            learnt = np.roll(learnt, 1)
            starts = offsets(self.documents()[0])
            learnt[starts[starts < len(ids)]] = False
        return ids.tobytes() + learnt.tobytes()

    @cached_property
    def _real(self) -> np.ndarray | None:
        """Which stored values are not padding; None if all are."""
        if self._roles.padding is None:
            return None
        values = self._cells[self._roles.padding].values()
        if not _are_flags(values):
            raise self._faulty(self._roles.padding, "holds other values than 0 and 1")
        return None if values.all() else values.astype(bool)

    @cached_property
    def _real_before(self) -> np.ndarray:
        assert self._real is not None
        return offsets(self._real)

    def _leading_padding(self) -> np.ndarray | None:
        """The padding at the start of each row; None if some lies between a row's tokens."""
        if self._real is None:
            return np.zeros_like(self.lengths)
        before, rows = self._real_before, offsets(self.ids.lengths)[:-1]
        first = np.where(self.lengths > 0, np.searchsorted(before, before[rows] + 1) - 1, rows)
        together = before[first + self.lengths] - before[first] == self.lengths
        return first - rows if together.all() else None

    def _holds_labels(self, values: np.ndarray) -> bool:
        return self._roles.labels or not _are_flags(values)

    def _learnt(self, name: str, values: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if not self._holds_labels(values):
            return values.astype(bool)
        if not self._roles.labels and values.dtype.kind == "f":
            raise self._faulty(name, "holds other values than 0 and 1, which no mask can")
        return learnt_labels(self._file, name, values, ids)

    def _faulty(self, name: str, fault: str, remedy: str | None = None) -> DataError:
        remedy = remedy or "Correct the column, or write the data without it"
        return DataError(f"{self._file}: the column {name!r} {fault}. {remedy}.")


def _are_flags(values: np.ndarray) -> bool:
    if values.dtype.kind == "f":
        return bool(np.isin(values, (0, 1)).all())
    return len(values) == 0 or bool(values.min() >= 0 and values.max() <= 1)
