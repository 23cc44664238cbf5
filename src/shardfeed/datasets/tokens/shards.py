"""The shards of a corpus, as one stream of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from shardfeed._checks import LARGEST, integer
from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.fingerprints import RecordedTokenizer
from shardfeed.formats.tokens.base import Note, TokenFile
from shardfeed.formats.tokens.catalog import Catalog
from shardfeed.formats.tokens.surveying import survey_again
from shardfeed.storage.cache import digest
from shardfeed.storage.file_list import FileList


@dataclass(frozen=True, slots=True, repr=False)
class Shard:
    """A file's tokens from `start` on: all of them, unless `split` has cut the file."""

    _catalog: Catalog = field(compare=False)
    _number: int = field(compare=False)
    path: str
    start: int
    num_tokens: int

    @property
    def format(self) -> str:
        """The name of the file's format, such as "megatron", "npy" or "arrow"."""
        return self._catalog.encoding(self._number).format

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._catalog.encoding(self._number).dtype)

    @property
    def _stored(self) -> TokenFile:
        return self._catalog.token_file(self._number)

    def __repr__(self) -> str:
        return (
            f"<Shard {self.path}: {self.format}, {self.dtype}, "
            f"tokens {self.start:,} to {self.start + self.num_tokens:,}>"
        )


class Stream:
    """Shards end to end, and what their ids mean. A position counts tokens from its start.

    It is a stretch of a catalog's tokens. Its arrays have one entry a shard, so that nothing needs
    a loop over the shards.
    """

    def __init__(
        self,
        catalog: Catalog,
        eos: int | None,
        bos: int | None,
        vocab_size: int | None,
        tokenizer: RecordedTokenizer | None = None,
        span: tuple[int, int] | None = None,
    ) -> None:
        self.catalog = catalog
        self.eos, self.bos, self.vocab_size, self.tokenizer = eos, bos, vocab_size, tokenizer
        self._begin, end = span or (0, int(catalog.edges[-1]))
        first = int(np.searchsorted(catalog.edges, self._begin, "right")) - 1
        last = int(np.searchsorted(catalog.edges, end)) if end > self._begin else first
        self.numbers = slice(first, last)  # of its shards, in the catalog

        edges = np.clip(catalog.edges[first : last + 1], self._begin, end)
        self.edges = edges - self._begin  # each shard's position, and then the end
        self.lengths = np.diff(edges)
        self.starts = edges[:-1] - catalog.edges[first:last]  # in their files
        self.num_tokens = end - self._begin
        self.paths = catalog.paths[first:last]
        self.records = catalog.shards[first:last]  # one `SHARD` each
        self.paired = Note.PAIRS.value in catalog.facts.get("notes", ())  # see formats/tokens/pairs
        self.masked = bool(self.records["mask_width"].any())

    def __reduce__(self) -> tuple[Any, ...]:
        span = (self._begin, self._begin + self.num_tokens)
        return Stream, (self.catalog, self.eos, self.bos, self.vocab_size, self.tokenizer, span)

    def __str__(self) -> str:
        if not self.paths:
            return "an empty corpus"
        others = len(self.paths) - 1
        return self.paths[0] + (f" and {others:,} more" if others else "")

    @cached_property
    def shards(self) -> tuple[Shard, ...]:
        return tuple(map(self.shard, range(len(self.paths))))

    def shard(self, number: int) -> Shard:
        start, length = int(self.starts[number]), int(self.lengths[number])
        return Shard(self.catalog, self.numbers.start + number, self.paths[number], start, length)

    @cached_property
    def index_files(self) -> FileList:
        """The files on which the documents depend: the token files, and then their indexes."""
        return self.catalog.files_of(self.numbers, "file", "index_file")

    @property
    def separator(self) -> tuple[int, int] | None:
        """The id that marks documents, and how far after it the next one starts."""
        if self.eos is not None:
            return self.eos, 1
        return None if self.bos is None else (self.bos, 0)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Part of stored states."""
        whole = self.num_tokens == self.catalog.edges[-1]
        content = self.catalog.facts.get("content") if whole else None  # a listing records it
        if content is None:
            columns = self.catalog.contents(self.numbers)
            content = digest(
                [*zip(*columns, self.starts.tolist(), self.lengths.tolist(), strict=True)]
            )
        return {"shards": len(self.paths), "tokens": self.num_tokens, "content": content}

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What else a state knows of the corpus. A key whose value is not known is left out."""
        facts = dict(self.catalog.state_facts)
        if self.tokenizer and self.tokenizer.vocabulary:
            facts["tokenizer"] = self.tokenizer.vocabulary
        if self.separator and (self.eos is None or not self.records["indexed"].all()):
            facts["separator"] = ["bos" if self.eos is None else "eos", self.separator[0]]
        return facts

    @cached_property
    def has_documents(self) -> bool:
        return self.separator is not None or bool(self.records["indexed"].all())

    def require_documents(self, needed_by: str) -> None:
        if not self.has_documents:
            path = self.paths[int(self.records["indexed"].argmin())]
            raise ConfigError(
                f"{needed_by} needs to know where documents start, and {path} does not "
                "say. Give sf.tokens the id that ends each (eos=) or begins each (bos=)."
            )

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each position, and the token's number in that shard's file."""
        shard = np.searchsorted(self.edges, positions, "right") - 1
        return shard, positions - self.edges[shard] + self.starts[shard]

    def between(self, begin: int, end: int) -> "Stream":
        span = (self._begin + begin, self._begin + end)
        return Stream(self.catalog, self.eos, self.bos, self.vocab_size, self.tokenizer, span)

    def keeping(self, names: Sequence[str]) -> "Stream":
        """The same tokens, with these columns of an entry a token, numbered from `FIRST_KEPT`."""
        if not names:
            return self
        old = self.catalog
        new = survey_again(old, old.options._replace(keep=tuple(names)))
        before, now = (one.shards["mask_width"] > 0 for one in (old, new))
        if not (np.array_equal(old.edges, new.edges) and np.array_equal(before, now)):
            raise DataError(f"{self} changed after it was opened or listed. Open or list it again.")
        for name in names:
            new.kept_dtype(name)  # which checks it
        span = (self._begin, self._begin + self.num_tokens)
        return Stream(new, self.eos, self.bos, self.vocab_size, self.tokenizer, span)

    @property
    def whole(self) -> "Stream":
        """The stream of which this may be a part."""
        return self.between(-self._begin, int(self.catalog.edges[-1]) - self._begin)

    def check_stored_pad(self, stored_pad: int | bool | None, view: str) -> int | None:
        """A view's `stored_pad`, as an id or None. It must be given if the rows seem padded."""
        if stored_pad is False:
            return None
        if stored_pad is not None:
            stored_pad = integer("stored_pad", stored_pad, -LARGEST)
            check_storable("stored_pad", stored_pad, self)
            return stored_pad
        for place, padding in self.catalog.facts.get("padded", ()):
            other = "" if view in ("rows", "pack") else " to rows or pack"
            raise ConfigError(
                f"Most rows of {self.catalog.files[place]} end in a run of the id {padding}, which "
                f"{view}() would teach. If that is padding, pass stored_pad={padding}{other}. If "
                f"it also ends documents, give sf.tokens eos={padding} too, which keeps the first. "
                "If all of it is to be learnt, pass stored_pad=False."
            )
        return None


def read_tokens(shard: Shard, start: int, end: int, vocab_size: int | None = None) -> np.ndarray:
    """Tokens of a shard's file, as int64."""
    ids = shard._stored.read(start, end).astype(np.int64)
    if vocab_size is not None and (outside := (ids < 0) | (ids >= vocab_size)).any():
        at = int(outside.argmax())
        raise DataError(
            f"{shard.path}: the token at offset {start + at} has the id {ids[at]}, but vocab_size "
            f"is {vocab_size}. Check vocab_size, dtype and the file."
        )
    return ids


def read_mask(shard: Shard, start: int, end: int) -> np.ndarray | None:
    """Whether each of these tokens of a shard's file is learnt, or None if it has no mask."""
    return shard._stored.read_mask(start, end)


def check_storable(name: str, value: int, stream: Stream, among: np.ndarray | None = None) -> None:
    """Raise if the dtype of a shard cannot hold an id. `among` says which shards to check."""
    for number, encoding in enumerate(stream.catalog.encodings):
        dtype = np.dtype(encoding.dtype)
        shards = (stream.records["encoding"] == number) & (True if among is None else among)
        if shards.any() and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise ConfigError(
                f"{stream.paths[int(shards.argmax())]} holds {dtype} tokens, so {name}={value} "
                f"cannot occur in it. Check {name} and dtype."
            )
