"""What was in some steps of a run, which of those rows look wrong, and when a document comes."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError
from shardfeed._progress import heartbeat, progress
from shardfeed.config import settings as config
from shardfeed.datasets.batches import Rows
from shardfeed.datasets.inspector import Entry, RowTokens
from shardfeed.inspection.contents import Contents
from shardfeed.inspection.steps import NumberedBatch, StepCounting, StepFinder
from shardfeed.inspection.suspects import SuspectStretch, TokenFrequencies, repetition
from shardfeed.inspection.target import SIZES, Target
from shardfeed.loader.loader import cursor_of

_COUNTED_TOKENS = 1 << 21  # from which the frequencies of ids are estimated
_USUAL_ROW = 100  # tokens, where rows differ in length


class Detail(NamedTuple):
    """How much to say about the rows."""

    rank: int | None = None  # None for all
    limit: int | None = None  # the most rows to list
    documents: bool = True  # whether to number documents, which needs their index
    text: bool = False  # whether to give it even where it would be ids, for want of a tokenizer
    tokenizer: str | None = None  # by default the recorded one


class _RankBatch(NamedTuple):
    """One rank's share of a batch."""

    batch: NumberedBatch
    rank: int
    rows: Rows

    def place(self) -> dict[str, Any]:
        return {"step": self.batch.step, "position": self.batch.located.position, "rank": self.rank}


class Explainer:
    """Answers `shardfeed explain`'s questions about one run."""

    def __init__(self, target: Target, counting: StepCounting, detail: Detail) -> None:
        self._target, self._detail = target, detail
        self._settings = Contents.settings(target)
        self.steps = StepFinder(target, counting, **self._settings)
        self._contents = Contents(target, self.steps.loader, detail.tokenizer, detail.documents)

    def explain(self, batches: Iterable[NumberedBatch], sort: str | None = None) -> dict[str, Any]:
        """The batches' rows: in order, or by `sort` with the most suspect first."""
        batches, drawn = list(batches), Counter[int]()

        def counted() -> Iterator[_RankBatch]:
            for own in self._on_ranks(batches):
                drawn.update(own.rows.source_ids[own.rows.real].tolist())
                yield own

        if sort is None:
            listed = {"pieces": self._first_rows(counted())}
        else:
            listed = self._suspects(counted(), one_of("--sort", sort, ("repetition", "rarity")))
        names, first = self._contents.names, batches[0].located
        return {
            "step": batches[0].step,
            "last_step": batches[-1].step,
            "batches": len(batches),
            "position": first.position,
            "epoch": first.epoch,
            "world_size": first.world_size,
            "unit": self._target.kind.units.length,
            "rows": drawn.total(),
            "sources": {names[number]: count for number, count in drawn.most_common()},
            **listed,
        }

    def find(self, source: str | None, document: str, steps: range | None) -> dict[str, Any]:
        """Where a document, or an utterance, is trained on: in `steps`, or to the epoch's end."""
        names, loader = self._contents.names, self.steps.loader
        if source is None and len(names) > 1:
            raise ConfigError(f"Say which source has the document, as in --source {names[0]}.")
        name = one_of("source", source or names[0], names)
        with config.located(f"The source {name!r}"):
            key, samples = self._target.inspectors[name].samples_of(document)
        with heartbeat(lambda: "Following the order from its start (earlier --steps are quicker)"):
            until = self.steps.cursor.run.epochs.around(loader.position).stop
            if steps is not None:
                until = [*self.steps.numbered(steps[-1:])][-1].located.end
            draws = {at: sample for sample in samples for at in loader.find(name, sample, until)}
        found, unread = self._drawn_rows(names.index(name), draws, steps)
        return {
            "source": name,
            "document": key,
            "samples": samples,
            "until": until,
            "passed_over": unread,
            "steps": sorted({one["step"] for one in found}),
            "found": found,
        }

    def _drawn_rows(
        self, source: int, draws: dict[int, int], steps: range | None
    ) -> tuple[list[Entry], int]:
        """The rows in `steps` of the samples at some positions, and how many no batch holds."""
        found, unread = dict[tuple[Any, ...], Entry](), 0
        with progress(
            "Finding steps (earlier --steps are quicker)", len(draws), "draws"
        ) as advance:
            for position, batches in zip(draws, self.steps.holding(draws), strict=True):
                unread += not batches
                for batch in (one for one in batches if steps is None or one.step in steps):
                    for entry in self._rows_with(batch, position, source, draws[position]):
                        found[batch.step, entry["position"], entry["rank"], entry["row"]] = entry
                advance(1)
        return [found[place] for place in sorted(found)], unread

    def _rows_with(
        self, batch: NumberedBatch, position: int, source: int, sample: int
    ) -> Iterator[Entry]:
        """The rows of a batch that hold the sample which was drawn at `position`."""
        located, run = batch.located, self.steps.cursor.run
        ranks: Iterable[int] = range(located.world_size)
        if located.batch_size and not run.budget and run.shuffle.kind != "local":
            ranks = [(position - located.position) // located.batch_size]  # so as not to try all
        for rank in (rank for rank in ranks if self._detail.rank in (None, rank)):
            own = _RankBatch(batch, rank, located.rows(rank))
            matches = (own.rows.source_ids == source) & (own.rows.sample_ids == sample)
            for row in np.flatnonzero(matches).tolist():
                yield own.place() | {"epoch": located.epoch, "row": row, "sample": sample}

    def _on_ranks(self, batches: Iterable[NumberedBatch]) -> Iterator[_RankBatch]:
        asked = self._detail.rank
        for batch in batches:
            world_size = batch.located.world_size
            if asked is not None and asked >= world_size:
                raise ConfigError(
                    f"There is no rank {asked} among {world_size}. Ranks count from 0; give the "
                    "run's --world-size."
                )
            for rank in range(world_size) if asked is None else [asked]:
                yield _RankBatch(batch, rank, batch.located.rows(rank))

    def _first_rows(self, batches: Iterable[_RankBatch]) -> list[Entry]:
        entries, left = [], self._detail.limit
        for own in batches:
            rows = range(len(own.rows.sample))[:left]
            entries += self._entries(own, rows) if rows else []
            left = None if left is None else left - len(rows)
        return entries

    def _entries(self, own: _RankBatch, rows: range) -> list[Entry]:
        contents = self._contents
        entries = [own.place() | entry for entry in contents.entries(own.rows, rows)]
        for entry in entries if self._detail.text or contents.decoder else ():
            entry |= contents.quoted(contents.stored(entry))
        return entries

    def _suspects(self, batches: Iterable[_RankBatch], sort: str) -> dict[str, Any]:
        score = repetition if sort == "repetition" else self._frequencies().rarity
        scored = (
            (score(tokens.ids), own, row, tokens)
            for own in batches
            for row, tokens in enumerate(self._contents.read(own.rows))
            if own.rows.sample_ids[row] >= 0
        )
        worst = heapq.nlargest(self._detail.limit or 2**62, scored, key=lambda one: one[0].score)
        suspects, pieces = [], []
        for stretch, own, row, tokens in worst:
            entries = self._entries(own, range(row, row + 1))
            suspects.append(self._suspect(stretch, entries, tokens))
            pieces += entries
        return {"sort": sort, "suspects": suspects, "pieces": pieces}

    def _suspect(self, stretch: SuspectStretch, entries: list[Entry], tokens: RowTokens) -> Entry:
        score, start, stop = stretch
        spans = self._contents.spans(tokens.between(start, stop))
        quoted = {"score": score, "text": "".join(span["text"] for span in spans), "spans": spans}
        return self._target.kind.narrowed(entries, start, stop) | quoted

    def _frequencies(self) -> TokenFrequencies:
        """From the start of the run, so that a score does not depend on the steps asked about."""
        target = self._target
        wanted = -(-_COUNTED_TOKENS // (target.seq_len or _USUAL_ROW))
        size = dict.fromkeys(SIZES) | {"batch_size": min(wanted, len(target.data)), "world_size": 1}
        loader = target.loader(**self._settings, **size)
        rows = self._contents.read(cursor_of(loader).next_step(True).rows(0))
        return TokenFrequencies(np.concatenate([row.ids for row in rows]))
