"""Encodes documents of text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardfeed.prepare._kept_columns import ColumnKeeper
from shardfeed.prepare._pipeline import Result
from shardfeed.prepare._records import RecordReader, Records, as_text, field
from shardfeed.prepare._token_conversion import PART_BYTES, PartEncoder
from shardfeed.prepare._token_shards import TokenizedPart
from shardfeed.prepare._worker_tokenizer import Passage, WorkerTokenizer
from shardfeed.tables import Slice
from shardfeed.tables.text import NotText, encoded, read_pieces

_LONG = 1 << 19  # characters; `tokenizers` needs some hundred bytes of memory for each


@dataclass(frozen=True)
class TextEncoder(PartEncoder):
    """A part is `Records`, a `Passage` of a text file, or the message about a bad file."""

    reader: RecordReader
    kept: ColumnKeeper
    tokenizer: WorkerTokenizer
    lines: bool
    eos: int
    bos: int | None
    indexed: bool  # without an index of documents, each `eos` in a shard ends one

    def parts(self, source: Slice) -> Iterator[tuple[Any, int, int]]:
        if source.table.format != "text" or self.lines:
            yield from super().parts(source)
            return
        file, line, length = source.table.file, 1, 0
        try:  # all of it first, as half a document cannot be taken back
            for piece in read_pieces(file, PART_BYTES):
                line += encoded(piece, file, line).count(b"\n")
                length += len(piece)
        except NotText as error:
            yield str(error), 0, file.size
            return
        seen = 0
        for passage in self.tokenizer.passages(read_pieces(file, PART_BYTES), PART_BYTES):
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
            lambda row: (as_text(field(row, column), column), kept.values(row))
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
        if not self.indexed and filled and (np.concatenate(filled) == self.eos).any():
            filled = list(map(self._without_ends, filled))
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

    def _without_ends(self, ids: np.ndarray) -> np.ndarray:
        """Where a text spells the end token, it gets the ids of those characters."""
        if self.eos not in ids:
            return ids
        token = self.tokenizer.reference.id_to_token(self.eos)
        spelling, _ = self.tokenizer.encode_inside(token, as_text=True)
        first, *others = np.split(ids, np.flatnonzero(ids == self.eos))
        return np.concatenate([first, *(part for one in others for part in (spelling, one[1:]))])
