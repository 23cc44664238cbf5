"""A loader's data and settings, checked: the part of it that never changes."""

import functools
from typing import Any

from shardfeed._checks import integer, optional_integer, plain
from shardfeed._errors import ConfigError
from shardfeed.datasets.base import Dataset, RaggedDataset
from shardfeed.datasets.batches import Batcher, BatchOptions, Fields
from shardfeed.datasets.mix import Mix
from shardfeed.loader.budget_steps import BudgetSteps, check_budget
from shardfeed.loader.ranks import Place
from shardfeed.loader.run import Epochs, Run
from shardfeed.loader.state import checked_seed, checked_shuffle, identity_text
from shardfeed.loader.steps import FixedSteps, Steps
from shardfeed.order.batching import Budget
from shardfeed.order.shuffle import Shuffle


class Feed:
    def __init__(
        self,
        data: object,
        batch_size: int | None,
        frame_budget: int | None,
        pad_to: int | None,
        pad_multiple: int | None,
        fields: Fields,
        seed: int,
        shuffle: object,
        drop_last: object,
    ) -> None:
        mix = _as_mix(data)
        self.sources: dict[str, Any] = mix.sources
        self.batch_size = optional_integer("batch_size", batch_size)
        kind, drop_last = checked_shuffle(shuffle), plain(drop_last)
        if drop_last is not None and not isinstance(drop_last, bool):
            raise ConfigError(f"drop_last must be True, False or None, not {drop_last!r}.")
        self.drop_last = bool(kind) if drop_last is None else drop_last

        padding = optional_integer("pad_to", pad_to), optional_integer("pad_multiple", pad_multiple)
        first = next(iter(self.sources.values()))
        if not (fields is None or isinstance(fields, str)) and hasattr(fields, "__iter__"):
            fields = tuple(fields)
        self._make_batcher = functools.partial(
            first._batcher, self.sources, BatchOptions(fields, *padding)
        )
        self.batcher: Batcher = self._make_batcher()
        budget = self._budget(frame_budget, padding, isinstance(first, RaggedDataset))
        if kind is True:
            self.batcher.files.expect_scattered_reads(self.batcher.row_bytes)

        sizes = {name: len(source) for name, source in self.sources.items()}
        blocks = {name: data._block for name, data in self.sources.items() if kind == "local"}
        self.first_run = Run(
            Shuffle(checked_seed(seed), kind, sizes, blocks),
            mix._timeline,
            Epochs(len(mix), 0, 0, len(mix)),
            budget,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "batcher"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.batcher = self._make_batcher()

    @functools.cached_property
    def identities(self) -> dict[str, str]:
        return {name: identity_text(source._identity()) for name, source in self.sources.items()}

    def steps(self, run: Run, place: Place) -> Steps:
        common = run, place, self.drop_last, self.batcher.rows_per_plan
        if run.budget or not self.batch_size:
            return BudgetSteps(*common, self.sources)
        return FixedSteps(*common, self.batch_size)

    def _budget(
        self, frames: int | None, padding: tuple[int | None, int | None], ragged: bool
    ) -> Budget | None:
        if frames is None:
            if self.batch_size is None:
                needed = "frame_budget, batch_size or both" if ragged else "batch_size"
                raise ConfigError(f"The size of a batch is not set. Pass {needed}.")
            return None
        if not ragged:
            raise ConfigError("frame_budget is for speech. For tokens, pass only batch_size.")
        budget = Budget(integer("frame_budget", frames), self.batch_size, *padding)
        check_budget(budget, self.sources)
        return budget


def _as_mix(data: Any) -> Mix:
    named = data.sources if isinstance(data, Mix) else {"default": data}
    for name, source in named.items():
        if isinstance(source, Dataset):
            continue
        what = f"the source {name!r}" if isinstance(data, Mix) else "data"
        if isinstance(source, Mix):
            advice = "Flatten the two into one sf.mix, multiplying their weights."
        elif hasattr(source, "windows"):
            advice = "Choose a view of it, such as corpus.windows(2048) or corpus.pack(2048)."
        elif isinstance(source, dict | list):
            advice = "Pick one of its datasets, or blend them with sf.mix."
        else:
            advice = (
                "Use a view of sf.tokens, sf.utterances or an sf.mix of them. Other datasets, and "
                "mixes of them, go in a torch.utils.data.DataLoader."
            )
        raise ConfigError(f"A Loader cannot read {what}, a {type(source).__name__}. {advice}")
    if len(data) == 0:
        raise ConfigError("The dataset has no samples. Check its paths, seq_len and filters.")
    return data if isinstance(data, Mix) else Mix._of_one(data)
