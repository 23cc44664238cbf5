"""Token shards, made in two steps so that the process which orders them handles only counts.

A worker stages what it has encoded in a file of pieces. Once enough pieces follow each other to
fill a shard, another task joins them into the shard's files.
"""

import contextlib
import io
import itertools
import os
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa
from shardfeed.formats.metadata import COLUMNS_SUFFIX, MASK_SUFFIX, Checksum
from shardfeed.formats.tokens import WRITERS
from shardfeed.prepare._output import PIECE, StoreFolder, deliver, remove_all
from shardfeed.prepare._pipeline import OpenShard, Unreachable, Workplace

_READ_TOGETHER = 64  # pieces
_ROW_GROUP_BYTES = 8 << 20  # of kept columns: a reader decodes a group at a time


class TokenizedPart(NamedTuple):
    """The tokens of one part of the input."""

    tokens: np.ndarray
    ends: np.ndarray  # the offsets in `tokens` at which documents end
    counts: Mapping[str, int]  # besides those of documents and tokens
    mask: np.ndarray | None = None  # whether each token is learnt
    columns: "pa.Table | None" = None  # a row for each document


class ShardLayout(NamedTuple):
    """How token shards are written."""

    format: str
    vocab_size: int
    tokens: int  # a shard ends at the first end of a part and a document after so many
    masked: bool = False

    @property
    def staged_dtype(self) -> str:
        return "<u2" if self.vocab_size <= 1 << 16 else "<u4"


class StagedPiece(NamedTuple):
    """Where a `TokenizedPart` lies in the staging folder."""

    name: str
    ranges: list[tuple[int, int]]  # the offset and size of its tokens, ends, mask and columns
    counts: Mapping[str, int]
    unfinished: bool  # whether its last document goes on in the next piece


class PieceWriter:
    """One file of pieces. They can be read once it is closed."""

    def __init__(self, staging: StoreFolder, layout: ShardLayout) -> None:
        self.name = uuid.uuid4().hex + PIECE
        self._staging = staging
        self._layout = layout
        self._file: BinaryIO | None = None
        self.path = Path(staging.path if staging.is_local else tempfile.gettempdir(), self.name)

    def add(self, encoded: TokenizedPart) -> StagedPiece:
        tokens, ends, counts, mask, columns = encoded
        self._file = self._file or open(self.path, "wb")  # noqa: SIM115 - until `close`
        sections = [
            tokens.astype(self._layout.staged_dtype, copy=False).data,
            ends.astype("<i8", copy=False).data,
            b"" if mask is None else mask.astype(np.uint8).data,
            b"" if columns is None else _serialized(columns),
        ]
        ranges = [(self._file.tell(), self._file.write(section)) for section in sections]
        unfinished = len(tokens) > (ends[-1] if len(ends) else 0)
        counts = {"documents": len(ends), "tokens": len(tokens), **counts}
        return StagedPiece(self.name, ranges, counts, bool(unfinished))

    def close(self) -> None:
        if self._file:
            self._file.close()
            if not self._staging.is_local:
                self._staging.store.write(f"{self._staging.path}/{self.name}", self.path)
                self.path.unlink()

    def discard(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
            self.path.unlink(missing_ok=True)


def require_folder(folder: StoreFolder) -> None:
    """For a worker, which may be on another node."""
    if folder.is_local and not os.path.isdir(folder.path):
        raise Unreachable(f"A worker does not see {folder.path}.")


class OpenTokenShard(OpenShard):
    """Collects a shard's pieces.

    `staged` holds, in order, the names of the run's staged files that are not removed yet.
    """

    def __init__(
        self, stem: Path, layout: ShardLayout, workplace: Workplace, staged: dict[str, None]
    ) -> None:
        self.counts = Counter()
        self._stem = stem
        self._layout = layout
        self._workplace = workplace
        self._staged = staged
        self._pieces: list[StagedPiece] = []
        self._writer = PieceWriter(workplace.staging, layout)  # for workers that cannot stage

    def add(self, value: StagedPiece | TokenizedPart) -> bool:
        piece = self._writer.add(value) if isinstance(value, TokenizedPart) else value
        self.counts.update(piece.counts)
        self._staged[piece.name] = None
        if not piece.counts["tokens"]:
            return False
        self._pieces.append(piece)
        return not piece.unfinished and self.counts["tokens"] >= self._layout.tokens

    def close(self) -> "list[str] | ShardAssembly":
        self._writer.close()
        _, shared, staging, delivery = self._workplace
        assembly = ShardAssembly(self._stem.name, self._layout, self._pieces, staging, delivery)
        return assembly if shared else [path.name for path in assembly.write(self._stem.parent)]

    def abandon(self) -> None:
        self._writer.discard()

    def published(self) -> None:
        if self._pieces:
            last = self._pieces[-1].name  # which may hold the next shard's first pieces
            used = list(itertools.takewhile(last.__ne__, self._staged))
            remove_all(self._workplace.staging, used)
            for name in used:
                del self._staged[name]


@dataclass(frozen=True)
class ShardAssembly:
    """The task that joins pieces into one shard's files."""

    name: str
    layout: ShardLayout
    pieces: Sequence[StagedPiece]
    staging: StoreFolder
    delivery: StoreFolder

    def __str__(self) -> str:
        return self.name

    def __call__(self) -> dict[str, Checksum]:
        require_folder(self.staging)
        if self.delivery.is_local:
            return deliver(self.write(Path(self.delivery.path)), self.delivery)
        with tempfile.TemporaryDirectory(prefix="shardfeed-") as folder:
            return deliver(self.write(Path(folder)), self.delivery)

    def write(self, folder: Path) -> list[Path]:
        """The files, with the tokens last: a reader that finds them finds the others too."""
        stem, layout = folder / self.name, self.layout
        writer = WRITERS[layout.format](stem, layout.vocab_size)
        beside = [stem.with_suffix(MASK_SUFFIX)] if layout.masked else []
        all_ends, all_columns, count = [], [], 0
        try:
            with open(beside[0], "wb") if beside else io.BytesIO() as masks:
                for stored, ends, mask, columns in self._sections():
                    tokens = np.frombuffer(stored, layout.staged_dtype)
                    writer.write(tokens)
                    masks.write(mask)
                    all_ends.append(np.frombuffer(ends, "<i8") + count)
                    all_columns += [columns] if columns else []
                    count += len(tokens)
            if all_columns:
                beside.append(stem.with_suffix(COLUMNS_SUFFIX))
                _write_columns(all_columns, beside[-1])
            return [*beside, *writer.close(np.concatenate(all_ends))]
        except BaseException:
            writer.discard()
            raise

    def _sections(self) -> Iterator[Sequence[bytes]]:
        for name, group in itertools.groupby(self.pieces, lambda piece: piece.name):
            file = self.staging.store.stat(f"{self.staging.path}/{name}")
            if file is None:
                raise Unreachable(f"A worker does not see {self.staging.path}/{name}.")
            while some := list(itertools.islice(group, _READ_TOGETHER)):
                sections = file.read_ranges([one for piece in some for one in piece.ranges])
                yield from (sections[at : at + 4] for at in range(0, len(sections), 4))


def _serialized(columns: "pa.Table") -> bytes:
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, columns.schema) as writer:
        writer.write_table(columns)
    return sink.getvalue()


def _write_columns(serialized: Sequence[bytes], path: Path) -> None:
    from pyarrow import parquet

    tables = [pa.ipc.open_stream(one).read_all() for one in serialized]
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
        rows = _ROW_GROUP_BYTES * len(table) // max(table.nbytes, 1)
        parquet.write_table(table, path, row_group_size=min(max(rows, 1), 1 << 20))
    except pa.ArrowException as error:
        raise DataError(
            f"The kept columns of {path.name} cannot be stored ({error}). Keep only columns that "
            "hold one type of value."
        ) from error
