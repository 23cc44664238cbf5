"""A loader's data and settings, checked: the part of it that never changes."""

import functools
from collections.abc import Mapping
from typing import Any

from shardfeed._checks import integer, optional_integer, plain
from shardfeed._errors import ConfigError
from shardfeed.datasets.amounts import by_position
from shardfeed.datasets.base import Dataset, RaggedDataset, batcher_for, seq_len_of
from shardfeed.datasets.batches import Batcher, BatchOptions
from shardfeed.datasets.mix import Mix, branches, mix
from shardfeed.loader.budget_steps import BudgetSteps, check_budget
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Epochs, Run, SourceRecord
from shardfeed.loader.sources import record_of
from shardfeed.loader.state import checked_seed, checked_shuffle
from shardfeed.loader.steps import FixedSteps, Steps
from shardfeed.order.batching import MOST_ROWS, Budget, Ramp
from shardfeed.order.shuffle import Shuffle

_MOST_DEALT = 1 << 28  # samples in one step under shuffle="local", which may all need sorting


class Feed:
    """What a loader reads and how it batches it. `sources` are the mix's leaves."""

    def __init__(
        self,
        data: object,
        batch_size: object,
        frame_budget: int | None,
        options: BatchOptions,
        seed: int,
        shuffle: object,
        drop_last: object,
    ) -> None:
        blend = _as_mix(data)
        self.mix_plan = blend._plan
        self.sources: dict[str, Any] = blend.leaves
        self.seq_len = seq_len_of(self.sources.values())
        kind, drop_last = checked_shuffle(shuffle), plain(drop_last)
        if drop_last is not None and not isinstance(drop_last, bool):
            raise ConfigError(f"drop_last must be True, False or None, not {drop_last!r}.")
        self.drop_last = bool(kind) if drop_last is None else drop_last

        self._options = options
        self.batcher: Batcher = batcher_for(self.sources, options)
        if frame_budget is None:
            self.sizes: Ramp | Budget = self._ramp(batch_size)
        else:
            self.sizes = self._budget(frame_budget, batch_size)
        if kind is True:
            self.batcher.files.expect_scattered_reads(self.batcher.row_bytes)

        sizes = {name: len(source) for name, source in self.sources.items()}
        blocks = {name: data._block for name, data in self.sources.items() if kind == "local"}
        self.first_run = Run(
            Shuffle(checked_seed(seed), kind, sizes, blocks),
            blend._timeline,
            Epochs(len(blend), 0, 0, len(blend)),
            self.sizes if isinstance(self.sizes, Budget) else None,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "batcher"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.batcher = batcher_for(self.sources, self._options)

    @functools.cached_property
    def records(self) -> dict[str, SourceRecord]:
        """What a state holds of each source, but for its extensions."""
        budgeted = isinstance(self.sizes, Budget)
        return {name: record_of(source, budgeted) for name, source in self.sources.items()}

    @functools.cached_property
    def branches(self) -> dict[str, list[str]]:
        """The leaves of each group, and each leaf by itself."""
        return {name: leaves for name, _, _, leaves in branches(self.mix_plan.weighting)}

    def steps(
        self,
        run: Run,
        place: Place,
        sizes: Ramp | Budget | None = None,
        drop_last: bool | None = None,
    ) -> Steps:
        """The steps of `run`, by default with the loader's own batch sizes and `drop_last`."""
        sizes, drop_last = sizes or self.sizes, self.drop_last if drop_last is None else drop_last
        common = run, place, drop_last, self.batcher.rows_per_plan
        if isinstance(sizes, Budget):
            return BudgetSteps(*common, sizes, self.sources)
        if run.shuffle.kind == "local" and max(sizes.sizes) * place.world_size > _MOST_DEALT:
            raise ConfigError(
                f"Under shuffle='local' a step holds up to {_MOST_DEALT:,} samples, but batch_size "
                f"times world_size is {max(sizes.sizes) * place.world_size:,}. Lower one."
            )
        return FixedSteps(*common, sizes)

    @property
    def rows_per_sample(self) -> int:
        """More than 1 under `fold_to`."""
        fold_to = self._options.fold_to
        return self.seq_len // fold_to if self.seq_len and fold_to else 1

    @property
    def ragged(self) -> bool:
        """Whether all sources have lengths, as a frame budget needs."""
        return all(isinstance(source, RaggedDataset) for source in self.sources.values())

    def _ramp(self, batch_size: object) -> Ramp:
        if batch_size is None:
            needed = "frame_budget, batch_size or both" if self.ragged else "batch_size"
            raise ConfigError(f"The size of a batch is not set. Pass {needed}.")
        if not isinstance(batch_size, Mapping):
            return Ramp((0,), (integer("batch_size", batch_size, 1, MOST_ROWS),))
        entries = by_position("batch_size", batch_size, self.seq_len)
        if not entries or entries[0][0]:
            raise ConfigError("batch_size gives no size for the run's start. Add the key 0.")
        sizes = [integer(f"batch_size[{at}]", size, 1, MOST_ROWS) for at, size in entries]
        return Ramp(tuple(at for at, _ in entries), tuple(sizes))

    def _budget(self, frames: int, batch_size: object) -> Budget:
        if not self.ragged:
            raise ConfigError(
                "frame_budget is for speech, and for sf.dataset with lengths=. For this data, pass "
                "only batch_size."
            )
        if isinstance(batch_size, Mapping):
            raise ConfigError(
                "batch_size cannot be a ramp under frame_budget. Pass one number, and change "
                "either at a checkpoint."
            )
        rows, options = optional_integer("batch_size", batch_size), self._options
        budget = Budget(integer("frame_budget", frames), rows, options.pad_to, options.pad_multiple)
        check_budget(budget, self.sources)
        return budget


def _as_mix(data: Any) -> Mix:
    named = data.leaves if isinstance(data, Mix) else {"default": data}
    for name, source in named.items():
        if isinstance(source, Dataset):
            continue
        what = f"the source {name!r}" if isinstance(data, Mix) else "data"
        if isinstance(source, Mix):
            advice = (
                "A mix inside a mix can have no size, schedule or method of its own. Give those to "
                "the outer one."
            )
        elif hasattr(source, "windows"):
            advice = "Choose a view of it, such as corpus.windows(2048) or corpus.pack(2048)."
        elif isinstance(source, dict) or _lists_datasets(source):
            advice = "Pick one of its datasets, or blend them with sf.mix."
        else:
            advice = (
                "Use a view of sf.tokens, sf.utterances or an sf.mix of them. Wrap any other "
                "dataset in sf.dataset(items), or use a torch.utils.data.DataLoader."
            )
        raise ConfigError(f"A Loader cannot read {what}, a {type(source).__name__}. {advice}")
    if len(data) == 0:
        raise ConfigError("The dataset has no samples. Check its paths, seq_len and filters.")
    return data if isinstance(data, Mix) else mix({"default": data})


def _lists_datasets(data: object) -> bool:
    return isinstance(data, list) and any(isinstance(item, Dataset | Mix) for item in data[:1])
