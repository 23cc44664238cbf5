"""What the rows of a batch hold: stretches of documents, or utterances."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.batches import IGNORED, Piece, Rows
from shardfeed.datasets.extended import locate, part_number, parts_of
from shardfeed.datasets.speech.dataset import Utterances
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.documents import Documents
from shardfeed.datasets.tokens.shards import Shard, read_mask, read_tokens
from shardfeed.inspection.target import Target
from shardfeed.loader.loader import Loader, cursor_of

Entry = dict[str, Any]  # a `Piece`'s fields, and more
Span = dict[str, Any]  # "text", and "scored": whether it is learnt, or None with no loss mask


class RowTokens(NamedTuple):
    """A row without its padding. For speech, the ids are the transcript's characters."""

    ids: np.ndarray
    scored: np.ndarray | None = None  # whether each is learnt; None with no loss mask

    def between(self, start: int, stop: int) -> "RowTokens":
        scored = None if self.scored is None else self.scored[start:stop]
        return RowTokens(self.ids[start:stop], scored)

    def by_mask(self) -> list["RowTokens"]:
        """The tokens, cut wherever the loss mask changes."""
        changes = [] if self.scored is None else (np.flatnonzero(np.diff(self.scored)) + 1).tolist()
        return [self.between(*ends) for ends in pairwise([0, *changes, len(self.ids)])]

    @property
    def is_scored(self) -> bool | None:
        return None if self.scored is None else bool(self.scored.any())


class Contents:
    """Looks into the rows of a loader that was made with `Contents.fields`."""

    def __init__(self, target: Target, loader: Loader, documents: bool = True) -> None:
        """Without `documents`, none is numbered, and so no index of them is built."""
        feed = cursor_of(loader).feed
        self.names = list(feed.sources)  # as `source_ids` number them
        self._target, self._documents = target, documents
        self._datasets, self._batcher = feed.sources, feed.batcher
        self._shards_of = cache(self._find_shards)

    @staticmethod
    def fields(target: Target) -> tuple[str, ...]:
        return ("transcripts",) if target.is_speech else ("input_ids", "targets", "attention_mask")

    def entries(self, rows: Rows, wanted: range | None = None) -> list[Entry]:
        """One for each utterance, or for each document's part of a row."""
        entries = []
        for piece in self._batcher.explain(rows):
            if wanted is not None and piece.row not in wanted:
                continue
            dataset, sample = self._datasets[piece.source], int(rows.sample[piece.row])
            if self._target.is_speech:
                entries.append(_utterance(piece, *locate(dataset, sample)))
            else:
                entries += self._stretches(piece, part_number(dataset, sample))
        for entry in () if self._target.is_speech else entries:
            shard, start = self._shard(entry), entry["offset"]
            if (mask := read_mask(shard, start, start + entry["length"])) is not None:
                entry["scored_tokens"] = int(mask.sum())
        return entries

    def tokens(self, entry: Entry) -> RowTokens:
        """An entry's tokens, as they are stored."""
        shard, start, stop = self._shard(entry), entry["offset"], entry["offset"] + entry["length"]
        return RowTokens(read_tokens(shard, start, stop), read_mask(shard, start, stop))

    def quoted(self, entry: Entry, tokenizer: Any) -> Entry:
        """An entry's `text`; and if a loss mask applies, the same in `spans`."""
        tokens = self.tokens(entry)
        text = {"text": text_of(tokenizer, tokens.ids.tolist())}
        return text if tokens.scored is None else text | {"spans": spans_of(tokens, tokenizer)}

    def add_mapped(self, entries: list[Entry], rows: Rows, tokenizer: Any) -> None:
        """Give each row's last entry `mapped`: the whole row as the user's maps return it."""
        mapped = self.read(rows)
        for row, entry in {entry["row"]: entry for entry in entries}.items():
            entry["mapped"] = self.spans(mapped[row], tokenizer)

    def spans(self, tokens: RowTokens, tokenizer: Any) -> list[Span]:
        if self._target.is_speech:
            return [{"text": "".join(map(chr, tokens.ids.tolist())), "scored": None}]
        return spans_of(tokens, tokenizer)

    def read(self, rows: Rows) -> list[RowTokens]:
        """Each row as training gets it, after any map."""
        started = self._batcher.run(rows)
        for bad in started.bad_rows():
            warn(f"A row could not be made, and is taken for empty. {bad.message}")
        batch = started.finish()
        if self._target.is_speech:
            texts = (text.encode("utf-32-le", "replace") for text in batch["transcripts"])
            return [RowTokens(np.frombuffer(text, np.uint32)) for text in texts]
        is_real, scored = batch["attention_mask"] != 0, np.zeros(batch["targets"].shape, bool)
        scored[:, 1:] = batch["targets"][:, :-1] != IGNORED
        found = []
        for row, ids in enumerate(batch["input_ids"]):
            view, _ = locate(self._datasets[self.names[rows.source[row]]], int(rows.sample[row]))
            is_masked, real = view._rules.stream.masked, is_real[row]
            found.append(RowTokens(ids[real], scored[row, real] if is_masked else None))
        return found

    def samples_of(self, source: str, document: str) -> list[int]:
        """The samples that hold a document, given by its number, or an utterance, by its id."""
        parts = zip(
            self._target.sources[source].data, parts_of(self._datasets[source]), strict=True
        )
        samples, before, documents = [], 0, 0
        number = int(document) if document.isascii() and document.isdigit() else -1
        for data, dataset in parts:
            if isinstance(data, Utterances):
                samples += (before + _samples_named(data, document)).tolist()
            else:
                if 0 <= number - documents < data.num_documents:
                    samples = (before + dataset._samples_of(number - documents)).tolist()
                    # The window before a document may have its first token, but only as a target.
                    return samples[1:] if self._lacks(source, samples[:1], number) else samples
                documents += data.num_documents
            before += len(dataset)
        if not self._target.is_speech:
            raise ConfigError(
                f"The source {source!r} has the documents 0 to {documents - 1:,}, and no "
                f"{document!r}. They are numbered within the split, as explain lists them."
            )
        if not samples:
            raise ConfigError(
                f"The source {source!r} has no utterance with the id {document!r}. It may be in "
                "another split or source, or be left out."
            )
        return samples

    def _lacks(self, source: str, samples: list[int], document: int) -> bool:
        place = np.array([self.names.index(source)])
        rows = (Rows.single(sample)._replace(source=place) for sample in samples)
        return all(entry["document"] != document for own in rows for entry in self.entries(own))

    def _stretches(self, piece: Piece, addition: int) -> Iterator[Entry]:
        shard = self._shards_of(piece.source)[piece.path][addition]
        corpora = self._corpora(piece.source)[: addition + 1]
        if not (self._documents and all(corpus._stream.has_documents for corpus in corpora)):
            yield asdict(piece) | {"document": None, "offset_in_document": None}
            return
        stream, documents = corpora[-1]._stream, corpora[-1]._documents
        before = sum(corpus.num_documents for corpus in corpora[:-1])
        shift = int(stream.edges[shard] - stream.starts[shard])  # from the file to the stream
        begin, end = piece.offset + shift, piece.offset + shift + piece.length
        first, last = _containing(documents, np.array([begin, end - 1])).tolist()
        starts, lengths = (one.tolist() for one in documents.spans(np.arange(first, last + 1)))
        for number, (start, length) in enumerate(zip(starts, lengths, strict=True), first):
            low, high = max(start, begin), min(start + length, end)
            empty = int(np.searchsorted(documents.empty, number, "right"))
            yield asdict(piece) | {
                "offset": low - shift,
                "length": high - low,
                "document": before + number + empty,
                "offset_in_document": low - start,
            }

    def _corpora(self, source: str) -> list[Corpus]:
        """A source's own corpus, and then its additions."""
        return [data for data in self._target.sources[source].data if isinstance(data, Corpus)]

    def _shard(self, entry: Entry) -> Shard:
        addition, number = min(self._shards_of(entry["source"])[entry["path"]].items())
        return self._corpora(entry["source"])[addition]._stream.shard(number)

    def _find_shards(self, source: str) -> dict[str, dict[int, int]]:
        """For each path, its shard's number in each of the source's `_corpora` that holds it."""
        shards: dict[str, dict[int, int]] = {}
        for addition, corpus in enumerate(self._corpora(source)):
            for number, path in enumerate(corpus._stream.paths):
                shards.setdefault(path, {})[addition] = number
        return shards


def spans_of(tokens: RowTokens, tokenizer: Any) -> list[Span]:
    """The tokens as text, cut wherever the loss mask changes."""
    space = "" if tokenizer else " "
    return [
        {"text": space * (n > 0) + text_of(tokenizer, own.ids.tolist()), "scored": own.is_scored}
        for n, own in enumerate(tokens.by_mask())
    ]


def text_of(tokenizer: Any, ids: list[int]) -> str:
    """Without a tokenizer, the ids themselves. An id that it lacks is shown, not passed over."""
    if tokenizer is None:
        return " ".join(map(str, ids))
    parts = []
    for known, run in groupby(
        ids, lambda i: 0 <= i < 2**32 and tokenizer.id_to_token(i) is not None
    ):
        if known:
            parts.append(tokenizer.decode([*run], skip_special_tokens=False))
        else:
            parts += [f"<unknown id {token}>" for token in run]
    return "".join(parts)


def _containing(documents: Documents, positions: np.ndarray) -> np.ndarray:
    low, high = np.zeros_like(positions), np.full_like(positions, documents.count)
    for _ in range(documents.count.bit_length()):
        middle = (low + high) // 2
        before = documents.positions(middle) <= positions
        low, high = np.where(before, middle, low), np.where(before, high, middle)
    return low


def _utterance(piece: Piece, speech: Utterances, sample: int) -> Entry:
    table, row = speech._corpus.table, speech._selection.rows[sample]
    return asdict(piece) | {
        "utterance_id": table.ids[row],
        "language": table.languages[table.language_numbers[row]],
        "text": table.transcripts[row],
    }


def _samples_named(speech: Utterances, utterance_id: str) -> np.ndarray:
    import pyarrow.compute as pc

    ids = speech._corpus.table.ids.arrow()
    matches = pc.equal(ids, utterance_id.encode(errors="replace")).to_numpy(zero_copy_only=False)
    return np.flatnonzero(matches[speech._selection.rows])
