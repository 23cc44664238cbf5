"""A container as a token shard: a row is a document, and the rows' tokens follow each other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import Bounds, Columns, Mask, RowBounds, TokenFile, corrupt
from shardfeed.formats.tokens.containers import Container, parsing
from shardfeed.formats.tokens.foreign import refuse_error_page
from shardfeed.formats.tokens.look import Look, ReadOptions
from shardfeed.formats.tokens.roles import Roles, choose_roles
from shardfeed.formats.tokens.row_group import RowGroup
from shardfeed.formats.tokens.runs import Runs, offsets
from shardfeed.storage.decoded import decoded
from shardfeed.storage.files import File

if TYPE_CHECKING:
    import pyarrow as pa

_POSITIONS_SEEN = 1 << 14


class RowReader(NamedTuple):
    """Reads a container again after it was surveyed. It holds nothing open, and can be pickled."""

    kind: type[Container]
    file: File
    options: ReadOptions

    @contextmanager
    def opened(self) -> Iterator[tuple[Container, Roles]]:
        with parsing(self.file, self.kind.title):
            container = self.kind(self.file, self.options.dtype)
            yield container, choose_roles(container, self.options)

    def decode(self, keys: np.ndarray, unit: int) -> bytes:
        with self.opened() as (container, roles):
            return RowGroup(container, roles, int(keys[unit]), roles.all).decoded()

    def decoded_file(self, groups: np.ndarray, token_size: int) -> File:
        """The groups one after another, as `RowGroup.decoded` gives them."""
        keys, tokens = groups[groups[:, 1] > 0].T
        settings = ["token-rows-1", *self.options.as_json()]
        return decoded([self.file], settings, tokens * token_size, partial(self.decode, keys))

    def bounds(self, groups: np.ndarray, row_length: int) -> Bounds:
        if row_length:
            return RowBounds(int(groups[:, 1].sum()) // row_length, row_length)
        return _GroupBounds(self, groups)

    def columns(self, groups: np.ndarray) -> Columns:
        return _GroupColumns(self, groups[:, 0])


class _Surveyed(NamedTuple):
    """What opening learns of one group of rows."""

    key: int
    tokens: int
    dtype: np.dtype
    mask_width: int = 1
    runs: Runs | None = None  # None if it has to be decoded
    row_length: int = 0  # of all its documents, if they have one length


def read_rows(kind: type[Container], look: Look) -> TokenFile:
    """Survey a container: count its tokens, and find those that can be read where they lie."""
    refuse_error_page(look)
    reader = RowReader(kind, look.file, look.options)
    with reader.opened() as (container, roles):
        surveyed = [_survey(container, roles, key) for key in container.groups()]
        filled = [one for one in surveyed if one.tokens]
        labels, all_learnt = False, True
        if roles.masks and filled:
            labels, all_learnt = RowGroup(container, roles, filled[0].key, roles.all).check_masks()
        doubts = [*container.doubts, *(_unused_mask(roles) if all_learnt else ())]
        if filled:
            doubts += _unused_positions(container, roles, filled[0].key)
    if len({one.dtype for one in filled}) > 1:
        raise DataError(
            f"{look.file}: the rows of {roles.ids!r} differ in dtype. Write them in one."
        )
    dtype = filled[0].dtype if filled else np.dtype("<i4")
    groups = np.array([one[:2] for one in surveyed], np.int64).reshape(-1, 2)

    in_place = [one.runs for one in filled if one.runs]
    if len(in_place) == len(filled):
        runs, source = Runs.joined(in_place), look.file
        mask = Mask(" and ".join(roles.masks), filled[0].mask_width if filled else 1, labels)
    else:
        token_size = dtype.itemsize + bool(roles.masks)
        position = offsets([one.tokens for one in filled])
        places = position[:-1] * token_size
        runs = Runs(position, places, places + np.diff(position) * dtype.itemsize)
        source = reader.decoded_file(groups, token_size)
        mask = Mask(" and ".join(roles.masks), 1, False)

    lengths = {one.row_length for one in surveyed}
    return TokenFile(
        look.file,
        kind.format,
        dtype,
        look.fingerprint(roles.ids),
        runs,
        source,
        reader.bounds(groups, lengths.pop() if len(lengths) == 1 else 0),
        mask if roles.masks else None,
        reader.columns(groups),
        roles.ids,
        groups,
        tuple(dict.fromkeys(doubts)),
    )


def _survey(container: Container, roles: Roles, key: int) -> _Surveyed:
    if counted := container.count(key, roles.ids, roles.padding):
        return _Surveyed(key, *counted)
    group = RowGroup(container, roles, key, roles.all)
    lengths, _ = group.documents()
    row_length = int(lengths[0]) if len(lengths) and (lengths == lengths[0]).all() else 0
    tokens = int(lengths.sum())
    return _Surveyed(key, tokens, group.ids.dtype, group.mask_width, group.runs(), row_length)


def _unused_mask(roles: Roles) -> Iterator[str]:
    if name := roles.unused_mask:
        unsure = "loss_mask" in name and not roles.starts
        condition = " if its entry i is about token i, and not the next" if unsure else ""
        effect, other = "so every token is learnt", "False"
        if roles.masks:
            effect = f"and {roles.masks[0]!r} leaves out no token of the first rows"
            other = f'"{roles.masks[0]}"'
        yield (
            f'the column {name!r} is not used, {effect}. Pass mask="{name}"{condition}, or '
            f"mask={other} to ignore it."
        )


def _unused_positions(container: Container, roles: Roles, key: int) -> Iterator[str]:
    """Rows that were packed with `position_ids` alone would pass for one document each."""
    if (name := roles.unused_positions) is None:
        return
    with suppress(DataError):  # the column holds something else
        cells = container.cells(key, [name])[name]
        first = cells.first(min(int(cells.lengths.sum()), _POSITIONS_SEEN))
        restarts = np.flatnonzero((first[:-2] > 1) & (first[1:-1] == 0) & (first[2:] == 1)) + 1
        if not np.isin(restarts, offsets(cells.lengths)).all():
            yield (
                f"the column {name!r} starts again inside a row, but is not used, so each row "
                "counts as one document. To keep them apart, store their lengths as 'seq_lengths'."
            )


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
                starts = offsets(RowGroup(container, roles, key, roles.layout).documents()[0])
                if starts[-1] != tokens:
                    cause = (
                        f"a group of rows has {starts[-1]:,} tokens, but {tokens:,} are recorded"
                    )
                    raise corrupt(container.file, cause)
                if len(starts) > 1:
                    yield starts[:-1] + edges[number]


class _GroupColumns(Columns):
    """A container's own columns. A row's values stand for each document that is packed in it."""

    def __init__(self, reader: RowReader, keys: np.ndarray) -> None:
        self.file = reader.file
        self._reader = reader
        self._keys = keys

    @cached_property
    def names(self) -> tuple[str, ...]:
        with self._reader.opened() as (container, _):
            return container.scalar_names

    def read(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        with self._reader.opened() as (container, roles):
            stored = {one if one in container.types else one.partition(".")[0] for one in names}
            for key in self._keys.tolist():
                table = container.scalars(key, sorted(stored))
                while (flat := table.flatten()).column_names != table.column_names:
                    table = flat
                if packed := roles.lengths or roles.starts:
                    repeats = container.cells(key, [packed])[packed].lengths
                    table = table.take(np.repeat(np.arange(len(repeats)), repeats))
                yield table
