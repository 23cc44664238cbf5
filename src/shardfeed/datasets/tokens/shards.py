"""The shards of a corpus, as one stream of tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.storage.indexes import digest


@dataclass(frozen=True, slots=True, repr=False)
class Shard:
    """A file's tokens from `start` on: all of them, unless `split` has cut the file."""

    _stored: TokenFile = field(compare=False)
    path: str
    start: int
    num_tokens: int

    @property
    def format(self) -> str:
        """One of "megatron", "llmc", "npy", "dolma", "datatrove" and "headerless"."""
        return self._stored.format

    @property
    def dtype(self) -> np.dtype:
        return self._stored.dtype

    def __repr__(self) -> str:
        return (
            f"<Shard {self.path}: {self.format}, {self.dtype}, "
            f"tokens {self.start:,} to {self.start + self.num_tokens:,}>"
        )


class Stream:
    """Shards end to end, and what their ids mean. A position counts tokens from its start."""

    def __init__(
        self, shards: Sequence[Shard], eos: int | None, bos: int | None, vocab_size: int | None
    ) -> None:
        self.shards = tuple(shards)
        self.eos, self.bos, self.vocab_size = eos, bos, vocab_size
        self.lengths = np.array([shard.num_tokens for shard in shards], np.int64)
        self.starts = np.array([shard.start for shard in shards], np.int64)  # in their files
        self.edges = offsets(self.lengths)  # each shard's position, and then the end
        self.num_tokens = int(self.edges[-1])

    def __str__(self) -> str:
        if not self.shards:
            return "an empty corpus"
        others = len(self.shards) - 1
        return self.shards[0].path + (f" and {others:,} more" if others else "")

    @property
    def separator(self) -> tuple[int, int] | None:
        """The id that marks documents, and how far after it the next one starts."""
        if self.eos is not None:
            return self.eos, 1
        return None if self.bos is None else (self.bos, 0)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Part of stored states."""
        content = [
            (s._stored.file.size, s.dtype.str, s._stored.fingerprint, s.start, s.num_tokens)
            for s in self.shards
        ]
        return {"shards": len(self.shards), "tokens": self.num_tokens, "content": digest(content)}

    @cached_property
    def has_documents(self) -> bool:
        return self.separator is not None or all(shard._stored.bounds for shard in self.shards)

    def require_documents(self, needed_by: str) -> None:
        if self.separator is not None:
            return
        for shard in self.shards:
            if shard._stored.bounds is None:
                raise ConfigError(
                    f"{needed_by} needs to know where documents start, and {shard.path} does not "
                    "say. Give sf.tokens the id that ends each (eos=) or begins each (bos=)."
                )

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each position, and the token's number in that shard's file."""
        shard = np.searchsorted(self.edges, positions, "right") - 1
        return shard, positions - self.edges[shard] + self.starts[shard]

    def between(self, begin: int, end: int) -> "Stream":
        return Stream(list(self._narrowed(begin, end)), self.eos, self.bos, self.vocab_size)

    def _narrowed(self, begin: int, end: int) -> Iterator[Shard]:
        for shard, edge in zip(self.shards, self.edges.tolist(), strict=False):
            first, last = max(begin - edge, 0), min(end - edge, shard.num_tokens)
            if first < last:
                yield replace(shard, start=shard.start + first, num_tokens=last - first)


def read_tokens(shard: Shard, start: int, end: int, vocab_size: int | None = None) -> np.ndarray:
    """Tokens of a shard's file, as int64."""
    stored, width = shard._stored, shard.dtype.itemsize
    data = stored.file.read(stored.data_offset + start * width, (end - start) * width)
    ids = np.frombuffer(data, shard.dtype).astype(np.int64)
    if vocab_size is not None and (outside := (ids < 0) | (ids >= vocab_size)).any():
        at = int(outside.argmax())
        raise DataError(
            f"{shard.path}: the token at offset {start + at} has the id {ids[at]}, but vocab_size "
            f"is {vocab_size}. Check vocab_size, dtype and the file."
        )
    return ids


def check_storable(name: str, value: int, shards: Iterable[Shard]) -> None:
    for dtype, shard in {shard.dtype: shard for shard in shards}.items():
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise ConfigError(
                f"{shard.path} holds {dtype} tokens, so {name}={value} cannot occur in it. "
                f"Check {name} and dtype."
            )


def offsets(counts: np.ndarray | Sequence[int]) -> np.ndarray:
    """0, and then the running sums."""
    sums = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=sums[1:])
    return sums
