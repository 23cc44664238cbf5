"""A loader's data and settings, checked: the part of it that never changes."""

import functools
from typing import Any

from shardfeed._checks import plain
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import Dataset, RaggedDataset, batcher_for, costs_in, seq_len_of
from shardfeed.datasets.batches import Batcher, BatchOptions
from shardfeed.datasets.mix import Mix, branches, mix
from shardfeed.loader.budget_steps import BudgetSteps
from shardfeed.loader.fixed_steps import FixedSteps
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Epochs, Run, SourceRecord
from shardfeed.loader.sizes import Sizing, check_ranks
from shardfeed.loader.sources import record_of
from shardfeed.loader.state import checked_seed, checked_shuffle
from shardfeed.loader.steps import Steps
from shardfeed.order.batching import Budget, Ramp
from shardfeed.order.shuffle import Shuffle


class Feed:
    """What a loader reads and how it batches it. `sources` are the mix's leaves."""

    def __init__(
        self,
        data: object,
        sizing: Sizing,
        options: BatchOptions,
        seed: int,
        shuffle: object,
        drop_last: object,
    ) -> None:
        blend = _as_mix(data)
        self.mix_plan = blend._plan
        self.weight_rules = blend._rules if blend is data else None
        self.sources: dict[str, Any] = blend.leaves
        self.seq_len = seq_len_of(self.sources.values())
        kind, drop_last = checked_shuffle(shuffle), plain(drop_last)
        if drop_last is not None and not isinstance(drop_last, bool):
            raise ConfigError(f"drop_last must be True, False or None, not {drop_last!r}.")
        self.drop_last = bool(kind) if drop_last is None else drop_last

        self._options = options._replace(budgeted=bool(sizing.budget_name) and self.ragged)
        self.batcher: Batcher = batcher_for(self.sources, self._options)
        if options.pad_side != "right" and "pad_side" not in self.batcher.takes:
            raise ConfigError("pad_side is for corpus.rows(). For this data, leave it out.")
        if options.label_multiple and "label_multiple" not in self.batcher.takes:
            raise ConfigError("A pair in pad_multiple is for speech. Pass one number.")
        self._costs = costs_in([*self.sources.values()])
        if sizing.budget_name:
            self.sizes: Ramp | Budget = sizing.budget(self.sources, options)
        else:
            self.sizes = sizing.ramp(self.sources, self._costs is not None)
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
        budget = self.first_run.budget
        return {name: record_of(source, budget) for name, source in self.sources.items()}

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
        check_ranks(sizes, place.world_size, run.shuffle.kind == "local")
        return FixedSteps(*common, sizes, self._costs)

    @property
    def rows_per_sample(self) -> int:
        """More than 1 under `fold_to`."""
        fold_to = self._options.fold_to
        return self.seq_len // fold_to if self.seq_len and fold_to else 1

    @property
    def ragged(self) -> bool:
        """Whether all sources have lengths, as a budget needs."""
        return all(isinstance(source, RaggedDataset) for source in self.sources.values())


def _as_mix(data: Any) -> Mix:
    named = data.leaves if isinstance(data, Mix) else {"default": data}
    for name, source in named.items():
        if isinstance(source, Dataset):
            continue
        what = f"the source {name!r}" if isinstance(data, Mix) else "data"
        first = source[0] if isinstance(source, list) and source else None
        if isinstance(source, Mix):
            advice = (
                "A mix inside a mix can have no size, schedule or method of its own. Give those to "
                "the outer one."
            )
        elif hasattr(source, "windows"):
            advice = "Choose a view of it, such as corpus.windows(2048) or corpus.pack(2048)."
        elif isinstance(source, dict) or isinstance(first, Dataset | Mix):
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
