"""What the columns of a table of tokens mean: ids, padding, inner documents and the loss mask.

`sf.tokens` and `prepare` both read tables through this module, so they agree.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardfeed._errors import ConfigError, DataError, ShardfeedError, spelt
from shardfeed.formats.tokens.base import MASK, NOT_LEARNT, TokenColumn, are_flags, learnt_labels
from shardfeed.formats.tokens.containers import MALFORMED, Cells, Container
from shardfeed.formats.tokens.look import ReadOptions
from shardfeed.formats.tokens.runs import Runs, offsets

ID_COLUMNS = ("input_ids", "tokens")
MASK_WORDS = ("mask", "label", "loss", "weight", "targets")  # in the name of a column or a file

MASK_WORD = re.compile("|".join(MASK_WORDS), re.IGNORECASE)
SHORTEST_PADDING = 3  # tokens; a shorter run at the end of a row is not taken for padding

_FLAGS = ("assistant_masks", "completion_mask")  # TRL's
_COMPANIONS = ("input_ids", "labels", "loss_mask", *_FLAGS)
_NO_MASKS = ("attention_mask", "position_ids", "token_type_ids", "special_tokens_mask")
_CHECKED = 1 << 18  # entries of a mask that are checked when its file is opened


class Roles(NamedTuple):
    """The columns that are read, by what they mean."""

    ids: str
    padding: str | None  # 0 where a token is stored padding; other values may number documents
    lengths: str | None  # of the documents in a row, as TRL packs them
    starts: str | None  # of the documents in a row, as Megatron-Bridge packs them
    positions: str | None  # which start again with each document
    labels: str | None  # the column that is known by its name to hold labels
    next_mask: str | None  # Megatron-Bridge's, whose entry i is about token i + 1
    masks: tuple[str, ...] = ()  # a token is learnt if all of them say so
    kept: tuple[str, ...] = ()

    @property
    def layout(self) -> list[str]:
        """The columns that say where documents lie."""
        names = (self.ids, self.padding, self.lengths, self.starts, self.positions)
        return [name for name in names if name]

    @property
    def per_token(self) -> list[str]:
        """The columns that are read and have an entry for each token, the ids' first."""
        return list(dict.fromkeys(filter(None, [self.ids, self.padding, *self.masks, *self.kept])))

    @property
    def all(self) -> list[str]:
        return list(dict.fromkeys([*self.layout, *self.masks, *self.kept]))


def named_roles(container: Container, options: ReadOptions) -> Roles:
    """The roles that the columns' names give. `choose_masks` completes them."""
    ids = _ids(container, options.column)

    def lists(name: str) -> str | None:
        found = _companion(container, ids, name)
        return None if found in container.scalar_names else found

    lengths, starts, positions = map(lists, ("seq_lengths", "seq_start_id", "position_ids"))
    return Roles(
        ids,
        padding=lists("attention_mask"),
        lengths=lengths,
        starts=starts,
        positions=positions
        if positions in container.list_names and not (lengths or starts)
        else None,
        labels=_companion(container, ids, "labels"),
        next_mask=lists("loss_mask") if starts else None,
        kept=tuple(_existing(container, "keep", name) for name in options.keep),
    )


def choose_masks(container: Container, roles: Roles, mask: bool | str | None) -> Roles:
    """`roles` with the masks of known writers, or with the one that `mask` names.

    Any other column that would leave out more tokens is an error, unless `mask` is given.
    """
    if mask is False:
        return roles
    if isinstance(mask, str):
        return roles._replace(masks=(_existing(container, "mask", mask),))
    _refuse_lost_mask(container, roles)
    flags = (_companion(container, roles.ids, name) for name in _FLAGS)
    known = [roles.labels, *(name for name in flags if name not in container.scalar_names)]
    roles = roles._replace(masks=tuple(filter(None, known if any(known) else [roles.next_mask])))
    others = unknown_lists(container, roles, mask)
    if others and (first := first_rows(container, roles)):
        learnt = first.group.first_learnt(roles.masks)
        batches = (one for key in container.groups() for one in container.batches(key, [roles.ids]))
        is_all = len(learnt) == first.group.lengths.sum() and len([*islice(batches, 2)]) == 1
        for name in others:
            cells = first.aligned(name)
            values = None if cells is None or cells.dtype.shape else first.group.first(cells)
            if values is not None and _may_be_mask(
                name, values, learnt, not (is_all or roles.masks)
            ):
                raise _doubtful(container, name, values, bool(roles.masks))
    return roles


def without_repeated_masks(container: Container, roles: Roles) -> Roles:
    """TRL makes its labels from its flags. One mask can be read in place, and two cannot."""
    if roles.labels and len(roles.masks) > 1 and (first := first_rows(container, roles)):
        learnt = first.group.first_learnt([roles.labels])
        if not learnt.all() and (learnt == first.group.first_learnt(roles.masks)).all():
            return roles._replace(masks=(roles.labels,))
    return roles


def unknown_lists(container: Container, roles: Roles, mask: bool | str | None) -> list[str]:
    """The columns that may be masks: lists with no role, here or for another column of ids."""
    if mask is False or (mask and roles.masks):
        return []
    others = [name for name in container.types if "input_ids" in name and name != roles.ids]
    taken = {_companion(container, ids, name) for ids in others for name in _COMPANIONS}
    taken.update(others, roles.all)
    names = (name for name in container.list_names if name not in taken)
    return [name for name in names if not any(one in name.lower() for one in _NO_MASKS)]


def common_padding(tails: np.ndarray, rows: int) -> int | None:
    """The id with which most of `rows` rows end. `tails` has a row for each that may be padded."""
    runs = tails[(tails == tails[:, -1:]).all(1), -1]
    ((padding, count),) = Counter(runs.tolist()).most_common(1) or [(0, 0)]
    return int(padding) if count > max(rows // 2, 1) else None


class FirstRows(NamedTuple):
    """A container's first batch of rows that has tokens, by which its columns are judged."""

    container: Container
    key: int
    number: int  # among the batches of its group
    group: "RowGroup"

    def aligned(self, name: str) -> Cells | None:
        """A column of these rows; None unless it has a number or a vector for each token."""
        with suppress(ShardfeedError, *MALFORMED):
            cells = next(islice(self.container.batches(self.key, [name]), self.number, None))[name]
            return cells if np.array_equal(cells.lengths, self.group.ids.lengths) else None
        return None


def first_rows(container: Container, roles: Roles) -> FirstRows | None:
    for key in container.groups():
        for number, group in enumerate(RowGroup.batches(container, roles, key, roles.all)):
            if group.lengths.any():
                return FirstRows(container, key, number, group)
    return None


def _refuse_lost_mask(container: Container, roles: Roles) -> None:
    if roles.labels in container.scalar_names:
        raise DataError(
            f"{container.file}: the column {roles.labels!r} has one value a row, so it is no loss "
            "mask. Pass mask=False to learn every token."
        )
    if any(map(MASK_WORD.search, container.unstored)):
        raise DataError(
            f"{container.file}: of the fields {spelt(container.unstored)}, its writer stored only "
            "the first. Write the items without TokensLoader, or pass mask=False to learn every "
            "token of that field."
        )


def _may_be_mask(name: str, values: np.ndarray, learnt: np.ndarray, unseen: bool) -> bool:
    """Whether a column would leave out some of `learnt`, or by its name of `unseen` tokens."""
    named = bool(MASK_WORD.search(name))
    if (values == NOT_LEARNT).any():
        return bool((learnt & (values == NOT_LEARNT)).any())
    flags = are_flags(values)
    if flags or (named and values.dtype.kind == "f"):
        hides = (learnt & (values == 0)).any() and (named or values.any())
        return bool(hides or (named and unseen and flags))
    return False


def _doubtful(container: Container, name: str, values: np.ndarray, masked: bool) -> ConfigError:
    choice = (
        "looks like a loss mask. If its entry i is 1 or the id where token i itself is learnt, and "
        f'else 0 or -100, pass mask="{name}"'
        if values.dtype.kind != "f" or are_flags(values)
        else "looks like weights of the loss, some of them 0, which your own loss must apply"
    )
    return ConfigError(
        f"{container.file}: the column {name!r} {choice}. To ignore it, or to have it in each "
        f"batch as the field {name!r}, pass mask={masked}."
    )


def _companion(container: Container, ids: str, name: str) -> str | None:
    """`chosen_input_ids` goes with `chosen_labels`; plain `labels` go with `input_ids`."""
    if "input_ids" in ids.lower():
        name = ids.lower().replace("input_ids", name)
    elif _spelling(container, "input_ids"):
        return None
    found = _spelling(container, name)
    return None if found == ids else found


def _spelling(container: Container, name: str) -> str | None:
    """A column's name in any letter case."""
    if name in container.types:
        return name
    return next((one for one in container.types if one.lower() == name.lower()), None)


def _ids(container: Container, column: str | None) -> str:
    if column is not None:
        return _existing(container, "column", column)
    for name in ID_COLUMNS:
        if found := _spelling(container, name):
            return found
    raise ConfigError(
        f"{container.file} has no column 'input_ids' or 'tokens'; it has "
        f"{spelt(list(container.types))}. Name the one that holds token ids with column=, or "
        "tokenize text with sf.text or `shardfeed prepare text`."
    )


def _existing(container: Container, argument: str, name: str) -> str:
    if (found := _spelling(container, name)) is None:
        raise ConfigError(
            f"{container.file} has no column {name!r}. Give {argument}= one of "
            f"{spelt(list(container.types))}."
        )
    return found


class RowGroup:
    """Some rows as tokens: without padding, in documents, and with a mask.

    It reads no more of `cells` than what is asked of it needs. Errors begin with `place`.
    """

    def __init__(self, cells: Mapping[str, Cells], roles: Roles, place: object) -> None:
        self._cells, self._roles, self._place = cells, roles, place
        self.ids = cells[roles.ids]
        for name in cells.keys() - {roles.lengths, roles.starts}:
            aligned = np.array_equal(cells[name].lengths, self.ids.lengths)
            if not aligned or (cells[name].dtype.shape and name not in roles.kept):
                remedy = "Pass mask=False to learn every token" if name in roles.masks else None
                raise self._faulty(name, f"is not as long as {roles.ids!r} in every row", remedy)

    @classmethod
    def read(cls, container: Container, roles: Roles, key: int, names: Sequence[str]) -> "RowGroup":
        """These columns of a container's group."""
        return cls._of(container, roles, container.cells(key, names))

    @classmethod
    def batches(
        cls, container: Container, roles: Roles, key: int, names: Sequence[str]
    ) -> Iterator["RowGroup"]:
        """`read`, for a few rows at a time."""
        return (cls._of(container, roles, cells) for cells in container.batches(key, names))

    @classmethod
    def _of(cls, container: Container, roles: Roles, cells: Mapping[str, Cells]) -> "RowGroup":
        if cells[roles.ids].dtype.kind not in "iu":
            raise container.unreadable(roles.ids)
        return cls(cells, roles, container.file)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The tokens of each row, without padding."""
        if self._real is None:
            return self.ids.lengths
        return np.diff(self._real_before[offsets(self.ids.lengths)])

    def documents(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Each document's length; and each row's number of documents, unless that is one."""
        rows = offsets(self.lengths)
        if name := self._roles.lengths or self._roles.starts:
            cells = self._cells[name]
            values, firsts = cells.values().astype(np.int64), offsets(cells.lengths)
            if name == self._roles.starts:
                values = np.diff(values + np.repeat(rows[:-1], cells.lengths), append=rows[-1])
            if (values < 0).any() or not np.array_equal(offsets(values)[firsts], rows):
                raise self._faulty(name, "does not divide each row's tokens into documents")
            return values, cells.lengths
        restarts = self._restarts()
        if not (len(restarts) and len(inner := np.setdiff1d(restarts, rows))):
            return self.lengths, None
        starts = np.sort(np.concatenate([rows, inner]))
        return np.diff(starts), np.diff(np.searchsorted(inner, rows)) + 1

    def values(self) -> list[np.ndarray | None]:
        """The entries of each column, by its number. The mask is booleans."""
        ids, *kept = (self._unpadded(name) for name in (self._roles.ids, *self._roles.kept))
        masks = [self._learnt(name, self._unpadded(name), ids) for name in self._roles.masks]
        return [ids, np.logical_and.reduce(masks) if masks else None, *kept]

    def in_place(self) -> tuple[list[TokenColumn | None], Runs] | None:
        """The columns as they lie in the file, and their runs; None if they must be decoded."""
        roles, skipped = self._roles, self._leading_padding()
        if skipped is None or len(roles.masks) > 1 or roles.next_mask in roles.masks:
            return None
        columns: list[TokenColumn | None] = []
        places, widths = [], []
        for name in (roles.ids, next(iter(roles.masks), None), *roles.kept):
            cells = self._cells[name] if name else None
            if cells and cells.places is None:
                return None
            columns.append(TokenColumn(name, cells.dtype) if cells else None)
            widths.append(cells.dtype.itemsize if cells else 0)
            places.append((cells.places if cells else 0) + skipped * widths[-1])
        if mask := columns[MASK]:
            # Masks are read as signed integers, which floats and the largest narrow ids are not.
            narrow = mask.name == roles.labels and mask.dtype in (np.uint8, np.uint16)
            if narrow or mask.dtype.kind == "f":
                return None
            columns[MASK] = mask._replace(dtype=np.dtype(f"<i{widths[MASK]}"))
        return columns, Runs.merged(self.lengths, places, widths)

    def first(self, cells: Cells) -> np.ndarray:
        """A column's entries for the first tokens, which are checked when a file is opened."""
        values = cells.first(min(int(self.ids.lengths.sum()), _CHECKED))
        return values if self._real is None else values[self._real[: len(values)]]

    def first_learnt(self, masks: Sequence[str]) -> np.ndarray:
        """Which of the first tokens are learnt under all these masks."""
        ids = self.first(self.ids)
        own = (self._learnt(name, self.first(self._cells[name]), ids) for name in masks)
        return np.logical_and.reduce([np.ones(len(ids), bool), *own])

    def column(self, name: str) -> TokenColumn:
        return TokenColumn(name, self._cells[name].dtype)

    def holds_labels(self, name: str) -> bool:
        return name == self._roles.labels or not are_flags(self.first(self._cells[name]))

    @cached_property
    def _attention(self) -> np.ndarray | None:
        if (name := self._roles.padding) is None:
            return None
        values = self._cells[name].values()
        if values.min(initial=0) < 0 or (values.dtype.kind == "f" and (values % 1).any()):
            remedy = "Store 0 for padding, and for a token 1 or its document's number"
            raise self._faulty(name, "holds values that are negative or not whole", remedy)
        return values

    @cached_property
    def _real(self) -> np.ndarray | None:
        """Which stored values are not padding; None if all are."""
        values = self._attention
        return None if values is None or values.all() else values.astype(bool)

    @cached_property
    def _real_before(self) -> np.ndarray:
        assert self._real is not None
        return offsets(self._real)

    def _unpadded(self, name: str) -> np.ndarray:
        values = self._cells[name].values()
        return values if self._real is None else values[self._real]

    def _restarts(self) -> np.ndarray:
        """The tokens at which `attention_mask` changes its number, or the positions start again."""
        found = [np.zeros(0, np.int64)]
        if (numbers := self._attention) is not None and numbers.max(initial=0) > 1:
            numbers = numbers[numbers != 0]
            found.append(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1)
        if (name := self._roles.positions) and name in self._cells:
            positions = self._unpadded(name)
            later = positions[1:]  # RoBERTa counts from 2; infilling jumps back, but not so far
            again = (later == 0) | ((later < positions[:-1]) & (later <= 2))
            found.append(np.flatnonzero(again) + 1)
        return np.concatenate(found)

    def _leading_padding(self) -> np.ndarray | None:
        """The padding at the start of each row; None if some lies between a row's tokens."""
        if self._real is None:
            return np.zeros_like(self.lengths)
        before, rows = self._real_before, offsets(self.ids.lengths)[:-1]
        first = np.where(self.lengths > 0, np.searchsorted(before, before[rows] + 1) - 1, rows)
        together = before[first + self.lengths] - before[first] == self.lengths
        return first - rows if together.all() else None

    def _learnt(self, name: str, values: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if name != self._roles.labels and are_flags(values):
            learnt = values.astype(bool)
        elif name != self._roles.labels and values.dtype.kind == "f":
            raise self._faulty(name, "holds other values than 0 and 1, which no mask can")
        else:
            learnt = learnt_labels(self._place, name, values, ids)
        if name == self._roles.next_mask:
            learnt, starts = np.roll(learnt, 1), offsets(self.documents()[0])
            learnt[starts[starts < len(ids)]] = False
        return learnt

    def _faulty(self, name: str, fault: str, remedy: str | None = None) -> DataError:
        remedy = remedy or "Correct the column, or write the data without it"
        return DataError(f"{self._place}: the column {name!r} {fault}. {remedy}.")
