"""A container as a token shard: a row is a document, and the rows' tokens follow each other."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa
from shardfeed.discovery.splits import ALL, split_name
from shardfeed.formats.tokens.base import (
    MASK,
    Bounds,
    DocumentColumns,
    Note,
    RowBounds,
    TokenColumn,
    TokenFile,
    corrupt,
)
from shardfeed.formats.tokens.containers import PART, Cells, Container, parsing
from shardfeed.formats.tokens.headerless import refuse_error_page
from shardfeed.formats.tokens.look import Look, ReadOptions
from shardfeed.formats.tokens.pairs import PairRows, pair_columns
from shardfeed.formats.tokens.roles import (
    Roles,
    RowGroup,
    choose_masks,
    first_rows,
    named_roles,
    without_repeated_masks,
)
from shardfeed.formats.tokens.runs import Runs, concatenated, offsets
from shardfeed.storage.decoded import decoded
from shardfeed.storage.files import File
from shardfeed.tables import SPLIT, RowSplit

_AND = " and "  # between the names of the columns that make up one mask


class _SplitRows(Container):
    """The rows of a container that belong to the split that is read."""

    def __init__(self, whole: Container, options: ReadOptions) -> None:
        super().__init__(whole.file, whole.dtype)
        self.types, self.scalar_names = whole.types, whole.scalar_names
        self.list_names, self.unstored = whole.list_names, whole.unstored
        self.splits: Counter[Any] = Counter()  # of the groups that have been read
        self.whole = whole
        # Without a split, the survey refuses held-out rows, as it sees those of all files.
        self.rule = RowSplit(options.split or ALL, options.by_name)
        self._column = next((one for one in whole.scalar_names if one.lower() == SPLIT), None)
        self._rows: dict[int, np.ndarray | None] = {}
        self.is_wanted = bool(self._column) or self.rule.without_column(self.file)
        if not self._column:
            self.splits[None] = 0

    def groups(self) -> Iterator[int]:
        return self.whole.groups() if self.is_wanted else iter(())

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        cells, rows = self.whole.cells(key, names), self._kept(key)
        return cells if rows is None else {name: one.take(rows) for name, one in cells.items()}

    def batches(self, key: int, names: Sequence[str]) -> Iterator[dict[str, Cells]]:
        rows = self._kept(key)
        for cells in self.whole.batches(key, names):
            if rows is not None:
                own, rows = np.split(rows, [len(cells[names[0]].lengths)])
                cells = {name: one.take(own) for name, one in cells.items()}
            yield cells

    def parts(self, key: int, names: Sequence[str]) -> Sequence[int]:
        return self.whole.parts(key, names) if self._kept(key) is None else [key]

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        table, rows = self._named(key, names), self._kept(key)
        return table if rows is None else table.filter(rows)

    def count(self, key: int, name: str, padding: str | None) -> tuple[int, np.dtype] | None:
        return self.whole.count(key, name, padding) if self._kept(key) is None else None

    def _named(self, key: int, names: Sequence[str]) -> "pa.Table":
        from shardfeed.tables.columnar import named_labels  # imports PyArrow

        return named_labels(self.whole.scalars(key, names))

    def _kept(self, key: int) -> np.ndarray | None:
        """Which of a group's rows are kept; None if all are."""
        if self._column and key < PART and key not in self._rows:
            values = self._named(key, [self._column])[self._column]
            self.splits.update(values.to_pylist())
            rows = self.rule.mask(values, self.file)
            self._rows[key] = None if rows.all() else rows
        return self._rows.get(key)


class RowReader(NamedTuple):
    """Reads a container again after it was surveyed. It holds nothing open, and can be pickled."""

    kind: type[Container]
    file: File
    options: ReadOptions
    mask: str | None = None  # the name of the mask that the survey chose

    @contextmanager
    def opened(self) -> Iterator[tuple[_SplitRows, Roles]]:
        with parsing(self.file, self.kind.title):
            whole = self.kind(self.file, self.options.dtype)
            if self.options.column is None and (columns := pair_columns(whole)):
                whole = PairRows(whole, columns)
            container = _SplitRows(whole, self.options)
            masks = [self.mask] if self.mask in container.types else (self.mask or "").split(_AND)
            roles = named_roles(container, self.options)
            yield container, roles._replace(masks=tuple(filter(None, masks)))

    def decode(self, keys: np.ndarray, unit: int) -> bytes:
        """The columns of a group, or of a part of one, one after another."""
        key = int(keys[unit])
        with self.opened() as (container, roles):
            names = roles.all if key < PART else roles.per_token
            batches = [one.values() for one in RowGroup.batches(container, roles, key, names)]
        pieces = (one for column in zip(*batches, strict=True) for one in column)
        return b"".join(
            np.ascontiguousarray(one).data for one in pieces if one is not None and len(one)
        )

    def decoded_file(self, groups: np.ndarray, token_size: int) -> File:
        """The groups one after another, as `decode` gives them."""
        keys, tokens = groups[groups[:, 1] > 0].T
        settings = ["token-rows-2", self.mask, *self.options.as_json()]
        return decoded([self.file], settings, tokens * token_size, partial(self.decode, keys))

    def bounds(self, groups: np.ndarray, row_length: int) -> Bounds:
        if row_length:
            return RowBounds(int(groups[:, 1].sum()) // row_length, row_length)
        return _GroupBounds(self, _whole_groups(groups))

    def columns(self, groups: np.ndarray) -> DocumentColumns:
        return _GroupColumns(self, _whole_groups(groups)[:, 0])


def _whole_groups(groups: np.ndarray) -> np.ndarray:
    """The key and the tokens of each group, from those of groups and parts."""
    if not (groups[:, 0] >= PART).any():
        return groups
    firsts = np.flatnonzero(groups[:, 0] < 2 * PART)
    return np.column_stack([groups[firsts, 0] % PART, np.add.reduceat(groups[:, 1], firsts)])


class _Surveyed(NamedTuple):
    """What opening learns of one group of rows, or of one part."""

    key: int
    tokens: int
    dtype: np.dtype
    in_place: tuple[list[TokenColumn | None], Runs] | None = None
    row_length: int = 0  # of all its documents, if they have one length


def read_rows(kind: type[Container], look: Look) -> TokenFile:
    """Survey a container: count its tokens, and find those that can be read where they lie."""
    refuse_error_page(look)
    with RowReader(kind, look.file, look.options).opened() as (container, roles):
        roles = without_repeated_masks(container, choose_masks(container, roles, look.options.mask))
        surveyed = [
            _survey(container, roles, part)
            for key in container.groups()
            # A mask that is shifted back needs whole rows.
            for part in ([key] if roles.next_mask else container.parts(key, roles.per_token))
        ]
        filled = [one for one in surveyed if one.tokens]
        columns, labels = _decoded_columns(container, roles, filled[0].dtype if filled else None)
    if len({one.dtype for one in filled}) > 1:
        raise DataError(
            f"{look.file}: the rows of {roles.ids!r} differ in dtype. Write them in one."
        )
    reader = RowReader(kind, look.file, look.options, _AND.join(roles.masks) or None)
    groups = np.array([one[:2] for one in surveyed], np.int64).reshape(-1, 2)

    in_place = [one.in_place for one in filled if one.in_place]
    if len(in_place) == len(filled) and len({tuple(one[0]) for one in in_place}) == 1:
        columns, source = in_place[0][0], look.file
        runs = Runs.joined([one[1] for one in in_place], len(columns))
        if mask := columns[MASK]:
            columns[MASK] = mask._replace(labels=labels)
    else:
        before = offsets([one.dtype.itemsize if one else 0 for one in columns])
        position = offsets([one.tokens for one in filled])
        places = (position[:-1] * before[-1] + np.diff(position) * size for size in before[:-1])
        runs, source = Runs(position, tuple(places)), reader.decoded_file(groups, int(before[-1]))

    lengths = {one.row_length for one in surveyed}
    selected = container.rule.left_out or not container.is_wanted
    notes = {Note.UNPADDED: roles.padding, Note.POSITIONS: roles.positions, Note.SELECTED: selected}
    notes[Note.PAIRS] = isinstance(container.whole, PairRows)
    return TokenFile(
        look.file,
        kind.format,
        look.fingerprint(
            f"{roles.ids} {split_name(look.options.split or ALL)}" if selected else roles.ids
        ),
        tuple(columns),
        runs,
        source,
        reader.bounds(groups, lengths.pop() if len(lengths) == 1 else 0),
        reader.columns(groups),
        groups,
        tuple(note for note, holds in notes.items() if holds),
        container.splits,
    )


def _survey(container: Container, roles: Roles, key: int) -> _Surveyed:
    if counted := container.count(key, roles.ids, roles.padding):
        return _Surveyed(key, *counted)
    if key >= PART:
        part = RowGroup.read(container, roles, key, [roles.ids, *filter(None, [roles.padding])])
        return _Surveyed(key, int(part.lengths.sum()), part.ids.dtype)
    # Positions are as large as the ids, so they are read only when documents are needed.
    names = [name for name in roles.all if name != roles.positions or name in roles.kept]
    found = []
    for group in RowGroup.batches(container, roles, key, names):
        found.append(group.documents()[0])
    lengths = concatenated(found)
    alike = len(lengths) and not roles.positions and (lengths == lengths[0]).all()
    tokens, row_length = int(lengths.sum()), int(lengths[0]) if alike else 0
    return _Surveyed(key, tokens, group.ids.dtype, group.in_place(), row_length)


def _decoded_columns(
    container: Container, roles: Roles, dtype: np.dtype | None
) -> tuple[list[TokenColumn | None], bool]:
    """The columns as `decode` gives them, and whether the mask is stored as labels.

    It checks the masks of the first rows. `dtype` is that of the ids, if there are any.
    """
    ids = TokenColumn(roles.ids, np.dtype("<i4") if dtype is None else dtype)
    if not ((roles.masks or roles.kept) and (first := first_rows(container, roles))):
        return [ids, None, *[None] * len(roles.kept)], False
    group = first.group
    group.first_learnt(roles.masks)
    mask = TokenColumn(_AND.join(roles.masks), np.dtype("i1")) if roles.masks else None
    return [ids, mask, *map(group.column, roles.kept)], any(map(group.holds_labels, roles.masks))


class _GroupBounds(Bounds):
    """Documents' starts, from the lengths of a container's rows."""

    def __init__(self, reader: RowReader, groups: np.ndarray) -> None:
        self._reader = reader
        self._groups = groups

    def starts(self, near: int = 0) -> Iterator[np.ndarray]:
        edges = offsets(self._groups[:, 1])
        with self._reader.opened() as (container, roles):
            for number in range(max(int(np.searchsorted(edges, near)) - 1, 0), len(self._groups)):
                key, tokens = self._groups[number].tolist()
                done = 0
                for group in RowGroup.batches(container, roles, key, roles.layout):
                    starts = done + offsets(group.documents()[0])
                    done = int(starts[-1])
                    if len(starts) > 1 and done <= tokens:
                        yield starts[:-1] + edges[number]
                if done != tokens:
                    cause = f"a group of rows has {done:,} tokens, but {tokens:,} are recorded"
                    raise corrupt(container.file, cause)


class _GroupColumns(DocumentColumns):
    """A container's own columns. A row's values stand for each document that is packed in it."""

    def __init__(self, reader: RowReader, keys: np.ndarray) -> None:
        self.file = reader.file
        self._reader = reader
        self._keys = keys

    @cached_property
    def names(self) -> tuple[str, ...]:
        with self._reader.opened() as (container, _):
            return container.scalar_names

    @cached_property
    def lists(self) -> dict[str, bool]:
        with self._reader.opened() as (container, roles):
            first = first_rows(container, roles._replace(kept=()))
            names = (name for name in container.list_names if name != roles.ids)
            return {name: bool(first and first.aligned(name)) for name in names}

    def read(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        with self._reader.opened() as (container, roles):
            stored = {one if one in container.types else one.partition(".")[0] for one in names}
            for key in self._keys.tolist():
                table = container.scalars(key, sorted(stored))
                while (flat := table.flatten()).column_names != table.column_names:
                    table = flat
                if (repeats := _documents_per_row(container, roles, key)) is not None:
                    table = table.take(np.repeat(np.arange(len(repeats)), repeats))
                yield table


def _documents_per_row(container: Container, roles: Roles, key: int) -> np.ndarray | None:
    """None if each row is one."""
    if packed := roles.lengths or roles.starts:
        return container.cells(key, [packed])[packed].lengths
    numbered = roles.padding and not container.count(key, roles.ids, roles.padding)
    if not (roles.positions or numbered):
        return None
    counts = []
    for group in RowGroup.batches(container, roles, key, roles.layout):
        own = group.documents()[1]
        counts.append(np.ones_like(group.lengths) if own is None else own)
    return concatenated(counts)
