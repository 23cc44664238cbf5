"""Preference pairs. Each is stored as one document: its prompt, the chosen and the rejected."""

import numpy as np

from shardfeed._errors import DataError, warn
from shardfeed.datasets.tokens.columns import document_tables, document_values
from shardfeed.datasets.tokens.documents import Documents, documents
from shardfeed.datasets.tokens.pieces import CHOSEN, PROMPT, REJECTED, Pieces, RowRules
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.pairs import LENGTHS


def check_pairs(stream: Stream, skip_bad: bool) -> None:
    """Refuse or count the bad pairs of tables, which are read as empty documents."""
    if not any(encoding.column for encoding in stream.catalog.encodings):
        return  # `prepare` has seen to them
    every = documents(stream, "Reading pairs")
    if not len(every.empty):
        return
    fault = f"{len(every.empty):,} of {every.count:,} pairs lack an answer or have two equal ones"
    if skip_bad:
        warn(f"In {stream}, {fault}. They are skipped.")
        return
    tables = document_tables(stream, LENGTHS)
    path = next(shard.path for shard, table in tables if 0 in table[LENGTHS[1]].to_numpy())
    raise DataError(
        f"{fault}. The first is pair {every.empty[0]:,}, in {path}. Remove those rows. Or pass "
        "--skip-bad (skip_bad=True) to count and skip them."
    )


class PairLayout:
    """The sequences of each pair: two that begin with the prompt, or three if they share it."""

    def __init__(self, rules: RowRules, documents: Documents) -> None:
        self._rules, self._documents = rules, documents
        self._prompt, self._chosen = (document_values(rules.stream, name) for name in LENGTHS)

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        """A row for each of these pairs, with the lengths of its sequences."""
        prompt, chosen, rejected = self._parts(numbers)[1:]
        shared = self._shared(prompt)
        answers = [prompt - shared + chosen, prompt - shared + rejected]
        return np.column_stack([shared, *answers] if self._rules.share_prompt else answers)

    def costs(self, numbers: np.ndarray) -> np.ndarray:
        """What attention costs for each pair, where a document's cost is its squared length."""
        prompt, chosen, rejected = self._parts(numbers)[1:]
        return np.asarray(
            (prompt + chosen) ** 2 + (prompt + rejected) ** 2 - self._shared(prompt) ** 2
        )

    def pieces(self, row: np.ndarray, numbers: np.ndarray) -> Pieces:
        """The pieces of these pairs, each of which lies in that `row`."""
        position, prompt, chosen, rejected = self._parts(numbers)
        shard, start = self._rules.stream.locate(position)
        shared, none = self._shared(prompt), np.zeros_like(prompt)
        own = prompt - shared  # the prompt's tokens that begin each answer's sequence
        gap = np.where(own > 0, chosen, 0)
        branches = [
            (none + PROMPT, start, shared, shared + 1, none),
            (none + CHOSEN, start + shared, own + chosen, own, none),
            (none + REJECTED, start + shared + chosen - gap, own + rejected, own, gap),
        ]
        branch, start, length, unscored, gap = (
            np.column_stack(column).ravel() for column in zip(*branches, strict=True)
        )
        placed = np.minimum(length, self._rules.seq_len)
        columns = (row.repeat(3), shard.repeat(3), start, placed, np.minimum(length, placed + 1))
        return Pieces(*columns, branch, unscored, gap).take(length > 0)

    def _shared(self, prompt: np.ndarray) -> np.ndarray:
        """The prompt's last token is not shared, as its target is each answer's first."""
        return np.maximum(prompt - 1, 0) * self._rules.share_prompt

    def _parts(self, numbers: np.ndarray) -> tuple[np.ndarray, ...]:
        """The pairs' positions, and the lengths of their prompts, chosen and rejected."""
        position, length = self._documents.spans(numbers)
        stored = self._documents.in_stream(numbers)
        prompt, chosen = (np.asarray(one[stored], np.int64) for one in (self._prompt, self._chosen))
        rejected = length - prompt - chosen
        for at in np.flatnonzero((prompt < 0) | (chosen < 1) | (rejected < 1)):
            raise DataError(
                f"Pair {stored[at]:,} of {self._rules.stream} has {length[at]:,} tokens, with "
                f"prompt_length {prompt[at]:,} and chosen_length {chosen[at]:,}, which leaves an "
                "answer without any. Remove the pair, or prepare the data again."
            )
        return position, prompt, chosen, rejected
