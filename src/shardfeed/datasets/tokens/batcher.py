"""Turns rows of token views into batches."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardfeed import _native
from shardfeed._buffers import Allocate
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Batcher, BatchOptions, Located, Piece, Plan, Rows, Started
from shardfeed.datasets.tokens.fields import TokenFields, batch_keys
from shardfeed.datasets.tokens.gathering import Gatherer
from shardfeed.datasets.tokens.pieces import Locator, RowRules
from shardfeed.storage.files import Extents

Views = Mapping[str, tuple[RowRules, Locator]]

_BUNDLE_BYTES = 2_000_000  # of the batches that one job makes together


class TokenBatcher(Batcher):
    """Batches of token views that have no maps. The native gather kernel makes them."""

    unit = "tokens"
    steps_per_plan = 4096  # bundled batches are so quick that each plan's fixed cost shows

    def __init__(self, views: Views, options: BatchOptions) -> None:
        self._names = list(views)
        self._rules = [rules for rules, _ in views.values()]
        seq_len, segments = self._shared("seq_len"), self._shared("segments")
        keys = batch_keys(options.fields, segments)
        self._fields = TokenFields(keys, seq_len, options.fold_to or seq_len, segments)
        if key := self._fields.document_key:
            for rules in self._rules:
                rules.stream.require_documents(f"The field {key}")

        self._gatherer = self._make_gatherer(list(views.values()))
        self.files = self._gatherer.files
        self.row_bytes = self._gatherer.row_bytes
        self.rows_per_plan = min(max((1 << 24) // seq_len, 256), 16384)

    def locate(self, rows: Rows) -> Located:
        return LocatedTokens(self, rows, *self._gatherer.locate(rows))

    def plan(self, plan: _native.GatherPlan, rows: Rows) -> Plan:
        bounds = list(map(int, rows.bounds))
        counts = set(map(operator.sub, bounds[1:], bounds))
        return _NativePlan(
            plan, bounds, {count: self._fields.buffer_size(count) for count in counts}
        )

    def explain(self, rows: Rows) -> list[Piece]:
        width, paths = self._fields.row_length, self._gatherer.paths
        folds = self._fields.seq_len // width  # if above 1, a sample is one piece of seq_len
        names = [self._names[source] for source in rows.source.tolist()]
        samples = rows.sample_ids.tolist()
        columns = (column.tolist() for column in self._gatherer.pieces(rows))
        return [
            Piece(
                row * folds + fold,
                names[row],
                samples[row],
                paths[shard],
                start + fold * width,
                placed // folds,
            )
            for row, shard, start, placed, _ in zip(*columns, strict=True)
            for fold in range(folds)
        ]

    def _make_gatherer(self, views: Sequence[tuple[RowRules, Locator]]) -> Gatherer:
        return Gatherer(views, self._fields, [bool(self._fields.document_key)] * len(views))

    def _shared(self, setting: str) -> Any:
        values = [getattr(rules, setting) for rules in self._rules]
        for name, value in zip(self._names, values, strict=True):
            if value != values[0]:
                raise ConfigError(
                    f"Sources that share a batch need the same {setting}, but {self._names[0]!r} "
                    f"has {values[0] or None} and {name!r} has {value or None}."
                )
        return values[0]


class LocatedTokens(NamedTuple):
    """The bytes of some rows, as `Gatherer.locate` gives them."""

    batcher: TokenBatcher
    rows: Rows
    extents: Extents
    gather_plan: Callable[[_native.Ranges], _native.GatherPlan]

    def plan(self, ranges: _native.Ranges) -> Plan:
        return self.batcher.plan(self.gather_plan(ranges), self.rows)


class _NativePlan(NamedTuple):
    """Some steps that the gather kernel makes without Python, one or a bundle to a job."""

    plan: _native.GatherPlan
    bounds: list[int]
    sizes: Mapping[int, int]  # of a batch's buffer, by its number of samples

    def start(self, step: int, allocate: Allocate) -> Started:
        plan, bounds, sizes = self
        begin, end = bounds[step], bounds[step + 1]
        job = _native.GatherJob(plan, begin, end, allocate(sizes[end - begin]))
        return Started(job)

    @property
    def steps_per_bundle(self) -> int:
        return _BUNDLE_BYTES // max(1, *self.sizes.values())

    def start_bundle(self, steps: range, allocate: Allocate) -> _native.GatherBundle:
        buffer = allocate(len(steps) * max(self.sizes.values()))
        return _native.GatherBundle(self.plan, self.bounds[steps.start : steps.stop + 1], buffer)
