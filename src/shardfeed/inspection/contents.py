"""What the rows of a batch hold. Each source's inspector knows that for its own."""

from dataclasses import replace
from typing import Any

from shardfeed._errors import warn
from shardfeed.datasets.batches import Rows
from shardfeed.datasets.inspector import Entry, RowTokens, Span
from shardfeed.inspection.target import Target
from shardfeed.loader.loader import Loader, cursor_of


class Contents:
    """Looks into the rows of a loader that was made with `Contents.settings`."""

    def __init__(
        self, target: Target, loader: Loader, tokenizer: str | None = None, documents: bool = True
    ) -> None:
        """Without `documents`, none is numbered, and so no index of them is built."""
        feed = cursor_of(loader).feed
        self.names = list(feed.sources)  # as `source_ids` number them
        self._target, self._batcher, self._documents = target, feed.batcher, documents
        decoders = (one.decoder(tokenizer) for one in target.inspectors.values())
        self.decoder = next(filter(None, decoders), None)

    @staticmethod
    def settings(target: Target) -> dict[str, Any]:
        """A folded row is a part of a sample, so samples are shown whole."""
        return {"fields": target.kind.fields, "fold_to": None}

    def entries(self, rows: Rows, wanted: range | None = None) -> list[Entry]:
        """One for each utterance, or for each document's part of a row.

        Under a map, each row's last entry has `mapped`: the whole row as the map returns it.
        """
        entries = []
        for piece in self._batcher.explain(rows):
            piece = replace(piece, row=piece.row % len(rows.sample))  # a pair is shown as one row
            if wanted is None or piece.row in wanted:
                inspector, sample = self._target.inspectors[piece.source], rows.sample[piece.row]
                entries += inspector.entries(piece, int(sample), self._documents)
        if self._target.is_mapped:
            mapped = self.read(rows)
            for row, entry in {entry["row"]: entry for entry in entries}.items():
                entry["mapped"] = self.spans(mapped[row])
        return entries

    def stored(self, entry: Entry) -> RowTokens:
        return self._target.inspectors[entry["source"]].tokens_of(entry)

    def read(self, rows: Rows) -> list[RowTokens]:
        """Each row as training gets it, after any map."""
        started = self._batcher.run(rows)
        for bad in started.bad_rows():
            warn(f"A row could not be made, and is taken for empty. {bad.message}")
        batch, inspectors = started.finish(), self._target.inspectors
        return [
            inspectors[self.names[n]].tokens_in(batch, row) for row, n in enumerate(rows.source)
        ]

    def spans(self, tokens: RowTokens) -> list[Span]:
        return self._target.kind.spans(tokens, self.decoder)

    def quoted(self, tokens: RowTokens) -> Entry:
        """Their `text`; and if a loss mask applies, the same in `spans`."""
        [whole] = self.spans(RowTokens(tokens.ids))
        return {"text": whole["text"]} | (
            {} if tokens.scored is None else {"spans": self.spans(tokens)}
        )
