"""Checks the loader's arguments that say how many samples a batch and an update hold."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardfeed._checks import flag, integer, optional_integer
from shardfeed._errors import ConfigError
from shardfeed.datasets.amounts import by_position
from shardfeed.datasets.base import RaggedDataset, parts_of, seq_len_of
from shardfeed.datasets.batches import BatchOptions
from shardfeed.datasets.foreign import ForeignDataset
from shardfeed.order.batching import MOST_ROWS, Budget, Ramp, padded

_MOST_DEALT = 1 << 28  # samples in one step under shuffle="local", which may all need sorting


class Sizing(NamedTuple):
    """Those arguments, as they were given."""

    batch_size: object
    global_batch_size: object
    balance: object
    frame_budget: object
    token_budget: object

    @property
    def budget_name(self) -> str | None:
        """The argument that bounds rows times the width of the model's input, if one is given."""
        given = (name for name in self._fields[3:] if getattr(self, name) is not None)
        return next(given, None)

    def ramp(self, sources: Mapping[str, Any], has_costs: bool) -> Ramp:
        seq_len, balance = seq_len_of(sources.values()), flag("balance", self.balance)
        if self.batch_size is None:
            needed = "batch_size"
            if self.global_batch_size is not None:
                needed += ": the samples of one rank in each step of an update"
            elif all(isinstance(source, RaggedDataset) for source in sources.values()):
                needed = f"{'token' if seq_len else 'frame'}_budget, batch_size or both"
            raise ConfigError(f"The size of a batch is not set. Pass {needed}.")
        rows = _ramp("batch_size", self.batch_size, seq_len)
        if self.global_batch_size is None:
            return rows
        totals = _ramp("global_batch_size", self.global_batch_size, seq_len)
        starts = tuple(sorted({*rows.starts, *totals.starts}))
        sizes, wholes = (tuple(map(one.size_at, starts)) for one in (rows, totals))
        return Ramp(starts, sizes, wholes, balance and has_costs)

    def budget(self, sources: Mapping[str, Any], options: BatchOptions) -> Budget:
        flag("balance", self.balance)
        if self.global_batch_size is not None:
            raise ConfigError(
                f"global_batch_size counts samples, and under {self.budget_name} their number "
                "differs from batch to batch. Leave out one of the two."
            )
        if isinstance(self.batch_size, Mapping):
            raise ConfigError(
                f"batch_size cannot be a ramp under {self.budget_name}. Pass one number, and "
                "change either at a checkpoint."
            )
        for name, source in sources.items():
            self._check_kind(name, source)
        first = next(iter(sources.values()))
        budget = Budget(
            optional_integer("frame_budget", self.frame_budget),
            optional_integer("batch_size", self.batch_size),
            options.pad_to or first._padding[0],
            options.pad_multiple or first._padding[1],
            optional_integer("token_budget", self.token_budget),
            None if self.token_budget is None else options.label_multiple,
            first._rows_per_sample,
        )
        for name, source in sources.items():
            if len(source):
                _check_fit(budget, name, source)
        return budget

    def _check_kind(self, name: str, source: Any) -> None:
        """Refuse a budget that this kind of data has no measure for."""
        if not isinstance(source, RaggedDataset):
            kinds = "speech" if self.budget_name == "frame_budget" else "corpus.rows(), for speech"
            raise ConfigError(
                f"{self.budget_name} is for {kinds}, and for sf.dataset with lengths=. The samples "
                f"of {name!r} have no lengths of their own, so pass only batch_size."
            )
        if isinstance(parts_of(source)[0], ForeignDataset):
            if None not in (self.frame_budget, self.token_budget):
                raise ConfigError(
                    "The samples of sf.dataset have one length each. Pass either frame_budget or "
                    "token_budget."
                )
        elif seq_len_of([source]):
            if self.frame_budget is not None:
                raise ConfigError(
                    "frame_budget is for speech. For rows of tokens, pass token_budget."
                )
        elif self.frame_budget is None:
            raise ConfigError(
                "For speech, token_budget bounds only the labels. Pass frame_budget too."
            )


def check_ranks(ramp: Ramp, world_size: int, by_lane: bool) -> None:
    """Refuse sizes that so many ranks cannot take."""
    if by_lane and max(ramp.sizes) * world_size > _MOST_DEALT:
        raise ConfigError(
            f"Under shuffle='local' a step holds up to {_MOST_DEALT:,} samples, but batch_size "
            f"times world_size is {max(ramp.sizes) * world_size:,}. Lower one."
        )
    for start, size, total in zip(ramp.starts, ramp.sizes, ramp.totals, strict=False):
        if left := total % (stride := size * world_size):
            totals = [total - left] * (total > stride) + [total - left + stride]
            remedy = f"global_batch_size={' or '.join(map(str, totals))}"
            if total % world_size == 0:
                own = total // world_size
                below = next(n for n in range(size, 0, -1) if own % n == 0)
                above = next(([n] for n in range(size, own + 1) if own % n == 0), [])
                remedy += f", or else batch_size={' or '.join(map(str, [below, *above]))}"
            since = f" from position {start:,} on" if len(ramp.starts) > 1 else ""
            raise ConfigError(
                f"global_batch_size is {total}{since}, which is no multiple of a step: "
                f"batch_size={size} times world_size={world_size}. The nearest sizes that work are "
                f"{remedy}."
            )


def _ramp(name: str, given: object, seq_len: int | None) -> Ramp:
    if not isinstance(given, Mapping):
        return Ramp((0,), (integer(name, given, 1, MOST_ROWS),))
    entries = by_position(name, given, seq_len)
    if not entries or entries[0][0]:
        raise ConfigError(f"{name} gives no size for the run's start. Add the key 0.")
    sizes = [integer(f"{name}[{at}]", size, 1, MOST_ROWS) for at, size in entries]
    return Ramp(tuple(at for at, _ in entries), tuple(sizes))


def _check_fit(budget: Budget, name: str, source: Any) -> None:
    """Refuse a budget that some sample would not fit into, even alone."""
    width = int(budget.widths(source._longest)) * budget.rows_per_sample
    argument, most = "frame_budget", budget.frames
    longest = f"utterance of {name!r} takes {width:,} frames"
    remedy = f"lower {'pad_to and ' if budget.pad_to else ''}max_frames"
    if isinstance(parts_of(source)[0], ForeignDataset):
        longest = f"sample of {name!r} takes {width:,}"
        remedy = "leave out the samples that are too long"
    elif most is None:
        longest = f"sample of {name!r} takes {width:,} tokens"
        remedy = "give rows() a shorter length"
    elif budget.bounds_labels and width <= most:
        width, most = int(padded(source._longest_labels, budget.label_multiple)), None
        longest, remedy = f"transcript of {name!r} takes {width:,} labels", "lower max_tokens"
    if most is None:
        argument, most = "token_budget", budget.tokens or 0
    if width > most:
        raise ConfigError(
            f"The longest {longest}, more than {argument}={most:,}. Raise {argument}, or {remedy}."
        )
