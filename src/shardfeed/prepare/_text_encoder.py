"""Encodes documents of text, with the fast engine where there is one."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.formats.engines import FastEngine, fast_engine
from shardfeed.prepare._columns import ColumnKeeper
from shardfeed.prepare._documents import whole_text
from shardfeed.prepare._pipeline import Result
from shardfeed.prepare._records import FileSlice, RecordReader, Records, as_text, field
from shardfeed.prepare._token_conversion import PART_BYTES, PartEncoder
from shardfeed.prepare._token_shards import TokenizedPart
from shardfeed.prepare._tokenizer import parse_tokenizer

_LONG = 1 << 19  # characters; `tokenizers` needs some hundred bytes of memory for each
_CONTEXT = 1024  # characters that are looked at on each side of a cut
_CUTS = re.compile(r"(?<=\S)\s|(?<=\n)\S|(?<=\w)[^\w\s]")


class Passage(NamedTuple):
    """A document, or a stretch of one that is too long to encode at once."""

    text: str
    before: str  # the text that precedes it, whose last token ends exactly there
    ends: bool
    path: str = ""

    def __str__(self) -> str:
        return self.path


@dataclass
class WorkerTokenizer:
    """A tokenizer that is pickled as its definition, and loaded when it is first used."""

    name: str
    definition: str  # the content of a tokenizer.json
    fast: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (self.name, self.definition, self.fast)

    @functools.cached_property
    def reference(self) -> Any:
        return parse_tokenizer(self.definition)

    @functools.cached_property
    def engine(self) -> FastEngine | None:
        return fast_engine(self.definition, self.reference) if self.fast else None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self.engine:
            return self.engine.encode(texts)
        return [np.array(one.ids, np.uint32) for one in self.encodings(texts, offsets=False)]

    def encodings(self, texts: Sequence[str], offsets: bool) -> list[Any]:
        """The `Encoding`s of `tokenizers`, which from release 0.20 can leave the offsets out."""
        encode = self.reference.encode_batch
        encode = encode if offsets else getattr(self.reference, "encode_batch_fast", encode)
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:  # the library raises no narrower class
            raise ConfigError(
                f"The tokenizer {self.name} cannot encode the text: {error}"
            ) from None

    def passages(self, pieces: Iterable[str], size: int) -> Iterator[Passage]:
        """One document in passages of about `size` characters, which give the same tokens."""
        before, text, start, at = "", "", 0, size
        for piece in pieces:
            text, at, start = text[start:] + piece, at - start, 0
            while len(text) >= at + 2 * _CONTEXT:
                cut = self._cut(text, start, at, before)
                if cut is None:
                    at += size
                    continue
                yield Passage(text[start:cut], before, ends=False)
                before, start, at = _context(text, start, cut, before), cut, cut + size
        yield Passage(text[start:], before, ends=True)

    def encode_passage(self, passage: Passage) -> np.ndarray:
        ids, context = self.encode([passage.before + passage.text, passage.before])
        return ids[len(context) :] if passage.before else ids

    def _cut(self, text: str, start: int, at: int, before: str) -> int | None:
        """A place from `at` on where the tokenizer, seeing both sides, ends a token anyway."""
        for match, _ in zip(_CUTS.finditer(text, at, at + _CONTEXT), range(16), strict=False):
            cut = match.start()
            left = _context(text, start, cut, before)
            ids, both = self.encode([left, left + text[cut : cut + _CONTEXT]])
            if len(ids) and np.array_equal(both[: len(ids)], ids):
                return cut
        return None


def _in_worker(name: str, definition: str, fast: bool) -> WorkerTokenizer:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each worker has one core
    return WorkerTokenizer(name, definition, fast)


def _context(text: str, start: int, cut: int, before: str) -> str:
    return (before + text[max(start, cut - _CONTEXT) : cut])[-_CONTEXT:]


@dataclass(frozen=True)
class TextEncoder(PartEncoder):
    """A part is `Records`, a `Passage` of a text file, or the message about a bad file."""

    reader: RecordReader
    kept: ColumnKeeper
    tokenizer: WorkerTokenizer
    lines: bool
    eos: int
    bos: int | None

    def parts(self, source: FileSlice) -> Iterator[tuple[Any, int, int]]:
        if source.kind != "text" or self.lines:
            yield from super().parts(source)
            return
        file = source.file
        try:  # all of it first, as half a document cannot be taken back
            length = sum(map(len, whole_text(file, PART_BYTES)))
        except ValueError as error:
            yield str(error), 0, file.size
            return
        seen = 0
        for passage in self.tokenizer.passages(whole_text(file, PART_BYTES), PART_BYTES):
            seen += len(passage.text)
            passed = file.size * seen // max(length, 1)
            yield passage._replace(path=file.path), len(passage.text), passed

    def encode(self, part: Records | Passage | str) -> Result:
        if isinstance(part, str):
            return Result(None, [part])
        if isinstance(part, Passage):
            ids = self.tokenizer.encode_passage(part)
            return Result(self._framed([ids], begins=not part.before, ends=part.ends))
        column, kept = self.reader.columns[0], self.kept
        rows, bad = part.convert(
            lambda row: (as_text(field(row, column), column), kept.values(row, part.kind))
        )
        documents = self.tokenizer.encode([text if len(text) <= _LONG else "" for text, _ in rows])
        for number, (text, _) in enumerate(rows):
            if len(text) > _LONG:
                passages = self.tokenizer.passages([text], _LONG)
                documents[number] = np.concatenate([*map(self.tokenizer.encode_passage, passages)])
        values = [values for (_, values), ids in zip(rows, documents, strict=True) if len(ids)]
        return Result(self._framed(documents)._replace(columns=kept.table(values, part.path)), bad)

    def _framed(
        self, documents: list[np.ndarray], begins: bool = True, ends: bool = True
    ) -> TokenizedPart:
        """Put `bos` and `eos` around the documents, and leave out those that have no token."""
        filled = [ids for ids in documents if len(ids) or not begins]
        before = np.array([self.bos] if begins and self.bos is not None else [], np.uint32)
        after = np.array([self.eos] if ends else [], np.uint32)
        gap = np.concatenate([after, before])
        pieces = [piece for ids in filled for piece in (gap, ids)]
        tokens = np.concatenate([before, *pieces[1:], after]) if filled else gap[:0]
        lengths = np.fromiter(map(len, filled if ends else ()), np.int64) + len(gap)
        added = len(filled) * (len(after) + (len(before) if self.bos == self.eos else 0))
        counts = {
            "empty": len(documents) - len(filled),
            "inner_ends": int(np.count_nonzero(tokens == self.eos)) - added,
        }
        return TokenizedPart(tokens, np.cumsum(lengths), counts)
