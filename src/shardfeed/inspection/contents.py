"""What the rows of a step hold: stretches of documents, or utterances."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from shardfeed.datasets.batches import Piece, Rows
from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.documents import Documents
from shardfeed.datasets.tokens.shards import read_tokens
from shardfeed.inspection.target import Target
from shardfeed.loader.loader import Loader

Entry = dict[str, Any]  # a `Piece`'s fields, and more


class Contents:
    def __init__(self, target: Target, loader: Loader, documents: bool = True) -> None:
        self._data = {part.name: part.data[0] for part in target.sources.values()}
        self._batcher = loader._feed.batcher
        self._documents = documents
        self._shard_numbers = cache(self._number_shards)

    def entries(self, rows: Rows) -> list[Entry]:
        """One for each utterance, or for each document's part of a row."""
        entries = []
        for piece in self._batcher.explain(rows):
            data = self._data[piece.source]
            if isinstance(data, Utterances):
                entries.append(_utterance(data, piece, int(rows.sample[piece.row])))
            else:
                entries += self._stretches(data, piece)
        return entries

    def tokens(self, entry: Entry) -> list[int]:
        corpus = self._data[entry["source"]]
        assert isinstance(corpus, Corpus)
        shard = corpus.shards[self._shard_numbers(corpus)[entry["path"]]]
        return read_tokens(shard, entry["offset"], entry["offset"] + entry["length"]).tolist()

    def _stretches(self, corpus: Corpus, piece: Piece) -> Iterator[Entry]:
        stream = corpus._stream
        if not (self._documents and stream.has_documents):
            yield asdict(piece) | {"document": None, "offset_in_document": None}
            return
        shard = self._shard_numbers(corpus)[piece.path]
        shift = int(stream.edges[shard] - stream.starts[shard])  # from the file to the stream
        begin, end = piece.offset + shift, piece.offset + shift + piece.length
        documents = corpus._documents
        first, last = _containing(documents, np.array([begin, end - 1])).tolist()
        starts = documents.positions(np.arange(first, last + 2)).tolist()
        for number, start, stop in zip(range(first, last + 1), starts, starts[1:], strict=False):
            low, high = max(start, begin), min(stop, end)
            yield asdict(piece) | {
                "offset": low - shift,
                "length": high - low,
                "document": number + int(np.searchsorted(documents.empty, number, "right")),
                "offset_in_document": low - start,
            }

    @staticmethod
    def _number_shards(corpus: Corpus) -> dict[str, int]:
        return {shard.path: number for number, shard in enumerate(corpus.shards)}


def decoded(tokenizer: Any, ids: list[int]) -> str:
    """The text of some ids. One that the tokenizer lacks is shown, and not passed over."""
    parts, run, size = [], [], 2**32
    for token in [*ids, None]:
        if token is not None and 0 <= token < size and tokenizer.id_to_token(token) is not None:
            run.append(token)
            continue
        parts += [tokenizer.decode(run, skip_special_tokens=False)]
        parts += [] if token is None else [f"<unknown id {token}>"]
        run = []
    return "".join(parts)


def _containing(documents: Documents, positions: np.ndarray) -> np.ndarray:
    low, high = np.zeros_like(positions), np.full_like(positions, documents.count)
    for _ in range(documents.count.bit_length()):
        middle = (low + high) // 2
        before = documents.positions(middle) <= positions
        low, high = np.where(before, middle, low), np.where(before, high, middle)
    return low


def _utterance(speech: Utterances, piece: Piece, sample: int) -> Entry:
    corpus, row = speech._corpus, speech._selection.rows[sample]
    return asdict(piece) | {
        "utterance_id": corpus.ids[row],
        "language": corpus.languages[corpus.language_numbers[row]],
        "text": corpus.transcripts[row],
    }
