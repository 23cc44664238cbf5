"""What lies beside a shard that is no table: its loss mask, and the columns of its documents."""

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from shardfeed._errors import ConfigError, DataError, some
from shardfeed._lazy import pa
from shardfeed.formats.metadata import COLUMNS_SUFFIX, MASK_SUFFIX, NAME, parse_metadata
from shardfeed.formats.tokens.base import (
    FIRST_KEPT,
    MASK,
    NOT_LEARNT,
    DocumentColumns,
    Note,
    TokenColumn,
    TokenFile,
    are_flags,
    corrupt,
)
from shardfeed.formats.tokens.containers import parsing
from shardfeed.formats.tokens.look import Look, Side
from shardfeed.formats.tokens.npy import header_size
from shardfeed.formats.tokens.parquet import ParquetContainer
from shardfeed.formats.tokens.roles import MASK_WORD
from shardfeed.storage.decoded import decoded
from shardfeed.storage.files import File

# What `prepare` writes.
PREPARED: tuple[Side, ...] = (
    *(Side(f"*{MASK_SUFFIX}", shard, mask=MASK_SUFFIX) for shard in ("*.bin", "*.npy")),
    *(Side(f"*{COLUMNS_SUFFIX}", shard) for shard in ("*.bin", "*.npy")),
)

_PREPARED_NAME = re.compile(r"shard_[0-9]+\.bin")
_STEP = 1 << 16
_LARGEST_SEARCHED = 1 << 23  # bytes of a mask that is read to see whether it leaves anything out
_CHECKED = 1024  # entries of a mask that is wider than a byte

_metadata = functools.lru_cache(maxsize=16)(parse_metadata)  # all of a folder's shards share it


class _KeptColumns(DocumentColumns):
    """The columns that `prepare` kept, for a shard of so many tokens."""

    def __init__(self, file: File, names: tuple[str, ...], num_tokens: int) -> None:
        self.file, self._names, self._num_tokens = file, names, num_tokens

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    @functools.cached_property
    def lists(self) -> dict[str, bool]:
        with parsing(self.file, "Parquet"):
            names = ParquetContainer(self.file, None).list_names
        return {name: self.token_column(name) is not None for name in names}

    def token_column(self, name: str) -> TokenColumn | None:
        """The column as a file of its own; None unless it has an entry for each token."""
        with parsing(self.file, "Parquet"):
            table = ParquetContainer(self.file, None)
            if name not in table.list_names:
                return None
            batches = (
                cells[name] for key in table.groups() for cells in table.batches(key, [name])
            )
            dtype = next((cells.dtype for cells in batches if cells.lengths.any()), np.dtype("u1"))
            sizes = np.array([table.numbers(key, name) for key in table.groups()])
        sizes *= dtype.base.itemsize
        if sizes.sum() != self._num_tokens * dtype.itemsize:
            return None
        decode = functools.partial(self._decode, name)
        return TokenColumn(name, dtype, decoded([self.file], ["column-1", name], sizes, decode))

    def _decode(self, name: str, key: int) -> bytes:
        with parsing(self.file, "Parquet"):
            batches = ParquetContainer(self.file, None).batches(key, [name])
            return b"".join(cells[name].values().tobytes() for cells in batches)

    def read(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        with parsing(self.file, "Parquet"):
            table = ParquetContainer(self.file, None)
            for key in table.groups():
                yield table.scalars(key, names)


def with_sides(stored: TokenFile, look: Look, masks: Sequence[Side]) -> TokenFile:
    """`stored` with its side files. `masks` are the kinds of mask whose writers are known."""
    nearby, stem = look.nearby, look.name.rpartition(".")[0]
    if nearby and not (nearby.files or nearby.lookalikes or "://" in stored.file.path):
        return stored
    described = look.sibling(NAME)
    metadata = _metadata(described) if described else None
    if metadata and look.name not in metadata.files:
        metadata = None

    if metadata and stored.bounds is None and f"{stem}.idx" in metadata.files:
        raise DataError(
            f"{stored.file} was prepared with {stem}.idx, which is missing. Copy it again."
        )
    if metadata and metadata.columns and (columns := look.sibling(stem + COLUMNS_SUFFIX)):
        kept = _KeptColumns(columns, metadata.columns, stored.num_tokens)
        stored = stored._replace(columns=kept)
        for number, column in enumerate(map(kept.token_column, look.options.keep), FIRST_KEPT):
            if column:
                stored = stored.with_column(number, column, 0)
    if metadata and metadata.kind == "pairs":
        stored = stored._replace(notes=(Note.PAIRS,))
    if look.options.mask is False or not stored.num_tokens:
        return stored

    names = {name: side.mask for side in masks if (name := side.beside(look.name))}
    known = [(file, kind) for name, kind in names.items() if (file := look.sibling(name))]
    if metadata and metadata.masked and not known:
        raise DataError(
            f"{stored.file} was prepared with a loss mask, and {stem}{MASK_SUFFIX} is missing. "
            "Copy it again, or pass mask=False to learn every token."
        )
    if not (metadata or known):
        _refuse_hidden(stored, look, list(names))
    if other := _lookalike(stored, look, bool(known)):
        return _masked(stored, other, "side file")
    if not known:
        return stored
    file, kind = known[0]
    # datatrove writes a mask for plain text too. That is not to be packed as chats are.
    if look.options.mask is None and kind != MASK_SUFFIX and _is_all_ones(file, stored):
        return stored._replace(notes=(Note.ALL_LEARNT,))
    return _masked(stored, file, kind)


def _refuse_hidden(stored: TokenFile, look: Look, names: Sequence[str]) -> None:
    """A web server may answer 403 both for a file that is absent and for one that it guards.

    If it serves the shard's index, it would serve a mask. Only `prepare` records what it wrote, so
    its shards are not trusted without that record.
    """
    for name in names:
        ours = name.endswith(MASK_SUFFIX)
        expected = _PREPARED_NAME.fullmatch(look.name) if ours else stored.bounds is None
        if expected and stored.file.store.hides(f"{stored.file.folder}/{name}"):
            raise DataError(
                f"{stored.file} may have a loss mask, but the server answers 403 for {name}. Use "
                "a URL that gives access to the whole folder, or pass mask=False if it has none."
            )


def _lookalike(stored: TokenFile, look: Look, has_known: bool) -> File | None:
    """The mask of an unknown writer that the user has chosen. An error if there is no choice."""
    if look.nearby is None:
        return None
    found, wanted = [], look.options.mask
    for file in look.nearby.lookalikes.get(stored.file.path, ()):
        if layout := _layout(file, stored):
            found += [file] if MASK_WORD.search(file.name) or _hides_any(file, *layout) else []
        elif file.path in look.nearby.requested:
            raise DataError(
                f"{file} is named like the loss mask of {look.name}, but has no entry for each of "
                "its tokens. Copy it again, or pass mask=False to leave it out."
            )
    chosen = [file for file in found if not isinstance(wanted, str) or wanted in file.name]
    if not found or (wanted is True and has_known):
        return None
    if wanted and len(chosen) == 1:
        return chosen[0]
    choice = "mask=True" if len(found) == 1 and not has_known else "a part of its name as mask="
    raise ConfigError(
        f"{some([file.path for file in found])} looks like a loss mask of {look.name}. If its "
        f"entry i is 1 or the id where token i is learnt, and else 0 or -100, pass {choice}. To "
        "learn every token, pass mask=False."
    )


def _layout(file: File, stored: TokenFile) -> tuple[int, int] | None:
    """Where a file's entries start and their width, if it has one for each token."""
    start = 0
    if file.size != stored.num_tokens:
        start = header_size(file.read(0, min(file.size, 12)))
    width, spare = divmod(file.size - start, stored.num_tokens)
    return (start, width) if width in (1, 2, 4, 8) and not spare else None


def _hides_any(file: File, start: int, width: int) -> bool:
    """Whether a file's first entries are those of a mask that leaves out some tokens."""
    values = np.frombuffer(file.read(start, min(file.size - start, _STEP)), f"<i{width}")
    return bool(NOT_LEARNT in values or (are_flags(values) and not values.all()))


def _masked(stored: TokenFile, file: File, kind: str | None) -> TokenFile:
    if (layout := _layout(file, stored)) is None:
        cause = f"its {file.size:,} bytes are no entry for each of {stored.num_tokens:,} tokens"
        raise corrupt(file, cause)
    start, width = layout
    mask, count = TokenColumn(kind, np.dtype(f"<i{width}"), file), min(stored.num_tokens, _CHECKED)
    if width > 1:
        data = file.read(start, count * width)
        if not any(are_flags(np.frombuffer(data, f"<{code}{width}")) for code in "if"):
            mask = mask._replace(labels=True)
    stored = stored.with_column(MASK, mask, start)
    if mask.labels:
        stored.read_mask(0, count)  # which refuses shifted ones
    return stored


def _is_all_ones(file: File, stored: TokenFile) -> bool:
    if file.size != stored.num_tokens or file.size > _LARGEST_SEARCHED:
        return False
    done = 0
    while done < file.size:
        data = file.read(done, min(done + _STEP, file.size - done))
        if b"\0" in data:
            return False
        done += len(data)
    return True
