"""Rows that are already token ids. Their columns mean what they mean to `sf.tokens`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardfeed._checks import LARGEST, integer
from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.tokens.containers import Cells, Container
from shardfeed.formats.tokens.look import ReadOptions
from shardfeed.formats.tokens.roles import (
    SHORTEST_PADDING,
    Roles,
    RowGroup,
    choose_masks,
    common_padding,
    named_roles,
    unknown_lists,
)
from shardfeed.prepare._columns import ColumnChoice
from shardfeed.prepare._kept_columns import ColumnKeeper
from shardfeed.prepare._pipeline import Result
from shardfeed.prepare._records import MISSING, RecordReader, Records, field, shown
from shardfeed.prepare._token_conversion import PartEncoder
from shardfeed.prepare._token_shards import TokenizedPart
from shardfeed.storage.files import for_each

_Document = tuple[np.ndarray, np.ndarray]  # its ids, and whether each is learnt


class _OneRow(Container):
    """One record, as a container of one row. Its faults begin with `place`."""

    def __init__(self, record: dict, column: str, place: Any) -> None:
        super().__init__(place, None)
        values = {**record, column: field(record, column)}
        self._values = {n: v for n, v in values.items() if v is not None and v is not MISSING}
        self.types = dict.fromkeys(self._values, "")
        self.list_names = tuple(
            n for n, v in self._values.items() if isinstance(v, list | np.ndarray)
        )
        self.scalar_names = tuple(name for name in self._values if name not in self.list_names)
        self._column = column
        if column not in self.list_names:
            shape = shown(values[column], "a list of integers")
            raise DataError(f"{place}: {column!r} is {shape}. Fix or remove the row.")

    def roles(self, mask: bool | str | None) -> Roles:
        if isinstance(mask, str) and field(self._values, mask) is MISSING:
            raise DataError(f"{self.file}: the mask {mask!r} is missing. Name another with mask=.")
        return choose_masks(self, named_roles(self, ReadOptions(column=self._column)), mask)

    def documents(self, roles: Roles) -> list[_Document]:
        group = RowGroup.read(self, roles, 0, roles.all)
        ids, mask = group.values()
        assert ids is not None
        mask = np.ones(len(ids), bool) if mask is None else mask
        ends = np.cumsum(group.documents()[0]).tolist()
        return [
            (ids[a:b].astype(np.int64), mask[a:b]) for a, b in zip([0, *ends], ends, strict=False)
        ]

    def groups(self) -> Iterator[int]:
        yield 0

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        return {name: self._cell(name) for name in names}

    def scalars(self, key: int, names: Sequence[str]) -> NoReturn:
        raise AssertionError("only lists have a role")

    def unreadable(self, name: str) -> DataError:
        shape = shown(self._values[name], "a list of integers")
        return DataError(f"{self.file}: {name!r} is {shape}. Fix or remove the row.")

    def _cell(self, name: str) -> Cells:
        with suppress(ValueError):  # lists of several lengths
            values = np.asarray(self._values[name])
            if values.ndim == 1 and values.dtype.kind in "biuf":
                return Cells.of(
                    values if len(values) else values.astype(int), np.array([len(values)])
                )
        raise self.unreadable(name)


class IdColumns(NamedTuple):
    """What the first rows of a run's tables show of their columns."""

    names: Sequence[str]  # of those that are read, the ids' first
    masked: bool
    mask: bool | str | None
    stored_pad: int | None

    @classmethod
    def of(
        cls, choices: Sequence[ColumnChoice], mask: bool | str | None, stored_pad: int | bool | None
    ) -> "IdColumns":
        found = for_each(lambda choice: _first_columns(choice, mask, stored_pad), choices)
        kinds = {masked: one.file for one, (_, masked) in zip(choices, found, strict=True)}
        if True in kinds and False in kinds and mask is None:
            raise ConfigError(
                f"{kinds[True]} has a loss mask, but {kinds[False]} has none. Prepare them apart, "
                "or pass mask=True to learn every token of the rows without one."
            )
        if mask and True not in kinds:
            raise ConfigError(f"{choices[0].file} has no loss mask for mask={mask!r}. Check that.")
        names = [*dict.fromkeys([choices[0].name, *(name for some, _ in found for name in some)])]
        given = stored_pad is not None and stored_pad is not False
        padding = integer("stored_pad", stored_pad, -LARGEST) if given else None
        return cls(names, True in kinds, mask, padding)


def _first_columns(
    choice: ColumnChoice, mask: bool | str | None, stored_pad: int | bool | None
) -> tuple[list[str], bool]:
    """The columns of a table that matter, and whether it has a mask."""
    names: list[str] = []
    masked, tails, sample = False, [], choice.table.sample()
    for values in sample:
        try:
            record = _OneRow(values, choice.name, choice.file)
        except DataError:  # the workers report it
            continue
        record.unstored = getattr(choice.table, "unstored", ())
        if isinstance(mask, str) and field(values, mask) is MISSING:
            continue
        roles = record.roles(mask)
        names += [*roles.all, *unknown_lists(record, roles, mask)]
        masked |= bool(roles.masks)
        with suppress(DataError):
            for ids, learnt in [] if roles.padding else record.documents(roles)[-1:]:
                if len(ids) > SHORTEST_PADDING and ids[0] != ids[-1] and learnt[-1]:
                    tails.append(ids[-SHORTEST_PADDING:])
    padding = common_padding(np.array(tails).reshape(-1, SHORTEST_PADDING), len(sample))
    if padding is not None and stored_pad is None:
        raise ConfigError(
            f"Most rows of {choice.file} end in a run of the id {padding}. If that is padding, "
            f"pass stored_pad={padding}. If it is to be learnt, pass stored_pad=False."
        )
    return names, masked


@dataclass(frozen=True)
class IdEncoder(PartEncoder):
    """Copies ids. `bos` and `eos` are added only to documents that lack them."""

    reader: RecordReader
    kept: ColumnKeeper
    columns: IdColumns
    vocab_size: int
    eos: int | None
    bos: int | None

    def encode(self, part: Records) -> Result:
        rows, bad = part.convert(
            lambda row: (self._documents(row, part.path), self.kept.values(row))
        )
        documents = [(*one, values) for found, values in rows for one in found]
        filled = [self._framed(ids, mask) for ids, mask, _ in documents if len(ids)]
        tokens = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in filled)])
        mask = np.concatenate([np.empty(0, bool), *(mask for _, mask in filled)])
        ends = np.cumsum([len(ids) for ids, _ in filled], dtype=np.int64)
        counts = {"empty": len(documents) - len(filled), "scored": int(mask.sum())}
        if self.eos is not None:
            added = len(ends) * (2 if self.bos == self.eos else 1)
            counts["inner_ends"] = max(int(np.count_nonzero(tokens == self.eos)) - added, 0)
        columns = self.kept.table([values for ids, _, values in documents if len(ids)], part.path)
        return Result(
            TokenizedPart(tokens, ends, counts, mask if self.columns.masked else None, columns), bad
        )

    def _documents(self, row: dict, path: str) -> list[_Document]:
        try:
            record = _OneRow(row, self.columns.names[0], path)
            roles = record.roles(self.columns.mask)
            documents = [self._unpadded(*one) for one in record.documents(roles)]
        except DataError as error:
            raise ValueError(str(error).removeprefix(f"{path}: ")) from None
        if bool(roles.masks) != self.columns.masked and (roles.masks or not self.columns.mask):
            raise ValueError(
                f"it has {'a' if roles.masks else 'no'} loss mask, unlike the first rows. Give "
                "every row one, or pass mask=False to learn every token."
            )
        for ids, _ in documents:
            if len(ids) and not 0 <= ids.min() <= ids.max() < self.vocab_size:
                raise ValueError(
                    f"the ids run from {ids.min():,} to {ids.max():,}, outside a vocabulary of "
                    f"{self.vocab_size:,}. Check the column and the tokenizer."
                )
        return documents

    def _unpadded(self, ids: np.ndarray, mask: np.ndarray) -> _Document:
        if self.columns.stored_pad is None:
            return ids, mask
        end = int(np.flatnonzero(ids != self.columns.stored_pad).max(initial=-1)) + 1
        return ids[:end], mask[:end]

    def _framed(self, ids: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.eos is not None and ids[-1] != self.eos:
            ids, mask = np.append(ids, self.eos), np.append(mask, mask[-1])
        if self.bos is not None and ids[0] != self.bos:
            ids, mask = np.insert(ids, 0, self.bos), np.insert(mask, 0, False)
        return ids, mask
