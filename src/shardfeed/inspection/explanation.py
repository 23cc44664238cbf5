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
from shardfeed.inspection.target import Target
from shardfeed.loader.loader import cursor_of
from shardfeed.loader.route import LocatedStep

SORTS = ("repetition", "rarity")

_COUNTED_TOKENS = 1 << 21  # from which the frequencies of ids are estimated
_USUAL_ROW = 100  # tokens, where rows differ in length
_NARROW = "(narrow it with --steps)"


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
            listed = self._suspects(counted(), one_of("--sort", sort, SORTS))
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
            span = self._positions(steps)
            draws = [
                (position, sample)
                for sample in samples
                for position in loader.find(name, sample, span.stop)
                if position >= span.start
            ]
        found, unread = self._drawn_rows(names.index(name), sorted(draws), steps, span.stop)
        return {
            "source": name,
            "document": key,
            "samples": samples,
            "until": span.stop,
            "passed_over": unread,
            "steps": sorted({one["step"] for one in found}),
            "found": found,
        }

    def _positions(self, steps: range | None) -> range:
        """Those that may be in `steps`, or be passed over on the way to them."""
        finder = self.steps
        if steps is None:
            return range(finder.cursor.run.epochs.around(finder.loader.position).stop)
        stop = [*finder.numbered(steps[-1:])][-1].located.end
        if not finder.is_unbroken or steps.start <= finder.first_number:
            return range(stop)
        return range(next(finder.numbered(steps)).located.position, stop)

    def _drawn_rows(
        self, source: int, draws: list[tuple[int, int]], steps: range | None, until: int
    ) -> tuple[list[Entry], int]:
        """The rows in `steps` of some (position, sample) pairs, and how many no batch holds."""
        drawn: dict[tuple[int | None, int], tuple[NumberedBatch, dict[int, int]]] = {}
        unread, found = 0, list[Entry]()
        holding = self.steps.holding(position for position, _ in draws)
        with progress(f"Finding steps {_NARROW}", len(draws), "draws") as advance:
            for (position, sample), batches in zip(draws, holding, strict=False):
                unread += not batches
                for batch in (one for one in batches if steps is None or one.step in steps):
                    key = batch.step, batch.located.position
                    drawn.setdefault(key, (batch, {}))[1][position] = sample
                advance(1)
        with progress(f"Finding rows {_NARROW}", len(drawn), "batches") as advance:
            for key in sorted(drawn):
                found += self._rows_with(source, *drawn[key], until)
                advance(1)
        return found, unread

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

    def _rows_with(
        self, source: int, batch: NumberedBatch, samples: dict[int, int], until: int
    ) -> Iterator[Entry]:
        place = {"step": batch.step, "position": batch.located.position}
        for rank, row, sample in self._places_in(batch.located, source, samples, until):
            if self._detail.rank in (None, rank):
                epoch = batch.located.epoch
                yield place | {"rank": rank, "epoch": epoch, "row": row, "sample": sample}

    def _places_in(
        self, located: LocatedStep, source: int, samples: dict[int, int], until: int
    ) -> Iterator[tuple[int, int, int]]:
        """The rank, row and number of some samples, given by their positions before `until`."""
        run, size = self.steps.cursor.run, located.batch_size
        ranks: Iterable[int] = range(located.world_size)
        if size and not run.budget and run.shuffle.kind != "local":
            places = [(*divmod(at - located.position, size), samples[at]) for at in sorted(samples)]
            if located.position + size * located.world_size <= until:
                yield from places
                return
            ranks = sorted({rank for rank, _, _ in places})
        for rank in (rank for rank in ranks if self._detail.rank in (None, rank)):
            rows = located.rows(rank)
            matches = (rows.source_ids == source) & np.isin(rows.sample_ids, [*samples.values()])
            for row in np.flatnonzero(matches).tolist():
                yield rank, row, int(rows.sample_ids[row])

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
        size = {"batch_size": min(wanted, len(target.data)), "frame_budget": None, "world_size": 1}
        loader = target.loader(**self._settings, **size)
        rows = self._contents.read(cursor_of(loader).next_step(True).rows(0))
        return TokenFrequencies(np.concatenate([row.ids for row in rows]))
