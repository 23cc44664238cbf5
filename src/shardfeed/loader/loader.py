"""The loader: a position in a run, and the ways to move it."""

import copy
import inspect
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from shardfeed._checks import LARGEST, integer, one_of, optional_integer, plain
from shardfeed._errors import ConfigError, StateError
from shardfeed.datasets.amounts import samples_in
from shardfeed.datasets.base import Dataset
from shardfeed.datasets.batches import Batch, BatchOptions, Fields, Piece, Rows, listed_fields
from shardfeed.datasets.mix import Mix
from shardfeed.datasets.mix_settings import GivenWeights, leaves_named
from shardfeed.loader import state as states
from shardfeed.loader.cursor import Cursor, Loop, find
from shardfeed.loader.feed import Feed
from shardfeed.loader.ranks import Placement
from shardfeed.loader.resume import resume
from shardfeed.loader.run import Mark
from shardfeed.loader.sizes import Sizing, check_ranks
from shardfeed.loader.supply import Supply
from shardfeed.order.batching import Ramp

Position = int | str  # a number of samples, or an amount such as "10B tokens"

_WIDEST = 1 << 24  # tokens or frames that a row is padded to


class Loader:
    """Batches of a dataset or a mix, each a function of the data, the seed and a position.

    `for batch in loader` runs to the end of the epoch, and the next loop is the next epoch;
    `stream()` never ends. A batch is a dict, valid for as long as anything refers to it.

    Args:
        data: A view of `tokens`, `utterances`, a `dataset`, or a `mix` of one of these kinds.
        batch_size: Samples for each rank, or a ramp of them by position, as in
            `{0: 2, "10B tokens": 8}`. With a budget, the most that a batch may have.
        global_batch_size: The samples of one update, over all ranks and `accumulation` steps, or a
            ramp of them. An update holds the same samples at any world size and batch size.
        balance: Whether an update's packed rows are dealt to its steps and ranks by their attention
            cost, so that no rank waits for another.
        frame_budget: For speech, or a `dataset` with lengths: the most that rows times the padded
            length may come to.
        token_budget: The same for `rows` of tokens, whose batches are then as wide as their longest
            row. For speech, beside `frame_budget`, the most that rows times labels may come to.
        pad_to: For speech, the exact width of every batch.
        pad_multiple: For speech and `rows`, what widths are rounded up to. For speech, a pair
            rounds the frames and the labels.
        pad_side: For `rows`, the side on which a row is padded.
        fold_to: For windows of tokens, the length of the rows that each sample is cut into.
        fields: What a batch holds: a preset, or a tuple of presets and keys.
        seed: Decides the order. Give every rank the same.
        shuffle: True for a full shuffle, "local" for one that suits object stores, or False.
        drop_last: Whether an epoch leaves out an incomplete last step, or fills it with unscored
            rows. By default, whether it is shuffled.
        rank: This process's data-parallel rank. By default from `torch.distributed`, else RANK.
        world_size: The number of such ranks. By default likewise, else WORLD_SIZE.
        device: None for NumPy arrays; "cpu", "cuda" or a `torch.device` for tensors.
        prefetch: How many batches are read ahead, or how many bundles of small token batches.
            With 0, the loader starts no thread.
        threads: How many threads read them.
        workers: How many processes run maps and read the items of a `dataset`. With 0, a
            thread does. A tokenizer always runs in this process.
        skip_bad: Whether a sample that cannot be made becomes an unscored row, with a warning,
            instead of an error.
    """

    def __init__(
        self,
        data: Dataset | Mix,
        batch_size: int | Mapping[Any, int] | None = None,
        *,
        global_batch_size: int | Mapping[Any, int] | None = None,
        balance: bool = True,
        frame_budget: int | None = None,
        token_budget: int | None = None,
        pad_to: int | None = None,
        pad_multiple: int | tuple[int, int] | None = None,
        pad_side: Literal["right", "left"] = "right",
        fold_to: int | None = None,
        fields: Fields = None,
        seed: int = 0,
        shuffle: bool | Literal["local"] = True,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: Any = None,
        prefetch: int | None = None,
        threads: int | None = None,
        workers: int = 0,
        skip_bad: bool = False,
    ) -> None:
        placement = Placement(rank, world_size)
        frames, labels = _multiples(pad_multiple)
        options = BatchOptions(
            None if fields is None else listed_fields(fields),
            optional_integer("pad_to", pad_to, high=_WIDEST),
            frames,
            optional_integer("fold_to", fold_to),
            labels,
            one_of("pad_side", pad_side, ("right", "left")),
        )
        sizing = Sizing(batch_size, global_batch_size, balance, frame_budget, token_budget)
        feed = Feed(data, sizing, options, seed, shuffle, drop_last)
        if isinstance(feed.sizes, Ramp):  # a trainer may yet say that there are fewer ranks
            check_ranks(feed.sizes, 1 if placement.follows else placement.now().world_size, False)
        self._feed = feed
        self._cursor = Cursor(feed, placement)
        self._supply = Supply(feed.sources, device, prefetch, threads, workers, skip_bad)

    @property
    def position(self) -> int:
        """How many samples all ranks together have taken or passed over since the run began."""
        return self._cursor.position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.epoch

    @property
    def batches_done(self) -> int | None:
        """The batches handed over in the whole run. None once it has loaded a version 1 state."""
        history = self._cursor.history
        return history.batches if history.complete else None

    @property
    def batch_size(self) -> int | None:
        """The samples in this rank's next batch. Under a budget, the most, if that is set."""
        return self._feed.sizes.size_at(self._cursor.mark.planned.start)

    @property
    def global_batch_size(self) -> int | None:
        """The size of the update that the next batch is in, if one is set."""
        return self._feed.sizes.total_at(self._cursor.mark.planned.start)

    @property
    def accumulation(self) -> int:
        """The steps of the update that the next batch is in: 1 without a `global_batch_size`.

        With `drop_last=False`, an epoch's last update has only as many as its samples need.
        """
        return self._cursor.next_step().accumulation if self.global_batch_size else 1

    @property
    def rank(self) -> int:
        return self._cursor.placement.now().rank

    @property
    def world_size(self) -> int:
        return self._cursor.placement.now().world_size

    @property
    def sampler(self) -> "_Sampler":
        """For trainers that call `loader.sampler.set_epoch`. It moves only an unused loader."""
        return _Sampler(self)

    def __len__(self) -> int:
        """The steps of a whole epoch. Under a ramp or a budget, of the present one."""
        run = self._cursor.run
        epoch = run.epochs.around(self.position)
        irregular = run.budget or len(epoch) != run.epochs.size
        if irregular and epoch.start < run.origin.position:  # partly of other settings
            epoch = run.epochs.around(epoch.stop)
        return self._cursor.steps().count_from(Mark(epoch.start), epoch.stop)

    def __iter__(self) -> Iterator[Batch]:
        """The batches from the position to the end of its epoch, equally many on every rank."""
        self._cursor.steps().check_epoch(self._cursor.mark)
        return Loop(self._cursor, self._supply, endless=False)

    def stream(self) -> Iterator[Batch]:
        """Endless batches from the position on, with nothing dropped between epochs."""
        return Loop(self._cursor, self._supply, endless=True)

    def set_epoch(self, epoch: int) -> None:
        """Jump to the start of `epoch`, unless the loader is in it.

        Just after loading a state saved on that epoch's last batch, the next loop is empty
        instead: a trainer that resumes with the saved epoch does not replay it.
        """
        self._cursor.set_epoch(integer("epoch", epoch, 0, LARGEST // self._cursor.epoch_size))

    def seek(self, step: int | None = None, *, position: Position | None = None) -> None:
        """Move to a step of `stream()`, counted from position 0, or to a position."""
        self._cursor.jump(self._locate(step, position, seeking=True))
        self._supply.stop()

    def skip(self, steps: int) -> None:
        """Pass over the next steps without reading them. Call it on every rank.

        The loader ends up where taking and discarding those batches would leave it, but they do
        not count in `batches_done`. With a `global_batch_size`, `steps` counts whole updates, and
        one that has begun is the first.
        """
        if count := integer("steps", steps, 0):
            self._cursor.skip(count)
            self._supply.stop()

    def set_weights(self, weights: GivenWeights) -> None:
        """Give the mix other weights, as a schedule entry here would. Call it on every rank.

        They hold from the next step, or after the open update or sort window, until the schedule
        next changes them. The state holds the change, and loads into the mix as it was written.
        """
        if (rules := self._feed.weight_rules) is None:
            raise ConfigError("set_weights is for a loader over sf.mix, and this has one dataset.")
        last = self._cursor.run.remixed_at
        self._cursor.set_weights(rules.exact(weights))
        # The next change is likely to come as long after this one, and would void what lies beyond.
        self._supply.horizon = 2 * self._cursor.run.remixed_at - last

    def batch(self, step: int | None = None, *, position: Position | None = None) -> Batch:
        """This rank's batch at a step or position, as `seek` counts. The loader stays put."""
        return self._supply.read(self._feed.batcher, self._rows(step, position))

    def explain(self, step: int | None = None, *, position: Position | None = None) -> list[Piece]:
        """The stretches of files that make up `batch(step)`."""
        return self._feed.batcher.explain(self._rows(step, position))

    def position_of(self, n: int) -> int:
        """Where the run's `n`-th batch began, from 0, through every resize, skip and seek.

        From `batches_done` on, it is where that batch will begin under the present settings.
        """
        if (route := self._cursor.own_route()) is None:
            raise StateError(
                "This run has gone on from a version 1 state, which has no history. Log "
                "loader.position before each batch instead."
            )
        return route.step(integer("n", n, 0)).position

    def find(self, source: str | int, sample: int, until: Position | None = None) -> list[int]:
        """The positions at which a sample is drawn before `until`, by default the epoch's end.

        `source` is a name, or a value of `source_ids`. Under a budget or balance, a position is
        the sample's place when the batches are laid end to end.
        """
        names = list(self._feed.sources)
        if isinstance(source := plain(source), str):  # type: ignore[assignment]
            number = names.index(one_of("source", source, names))
        else:
            number = integer("source", source, 0, len(names) - 1)
        sample = integer("sample", sample, 0, len(self._feed.sources[names[number]]) - 1)
        if until is None:
            until = self._cursor.run.epochs.around(self.position).stop
        return find(self._cursor, number, sample, samples_in("until", until, self._feed.seq_len))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed over: small, JSON-safe and equal on all ranks.

        Inside an update, it is the place where that update began.
        """
        (mark, history), feed = self._cursor.saved, self._feed
        written = feed.mix_plan.written_before(mark.position)
        return states.encode(self._cursor.run, mark, history, feed.records, written)

    def load_state_dict(
        self, state: Mapping[str, Any], *, remix: bool = False, changed: Iterable[str] | None = None
    ) -> None:
        """Go on from a state, at any world size and batch size.

        Other data, seed or weights raise a `StateError`, but a source may have been `extended`.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.
            remix: Whether weights and sources may differ. Sources are matched by name, and each
                goes on from where it was.
            changed: The sources or groups whose data or its reading differs on purpose, as after a
                repair. Each must have as many samples as before, packed in the same way.
        """
        if isinstance(changed, str) or not isinstance(changed, Iterable | None):
            raise ConfigError(f'changed must be a list of names, as in ["web"], not {changed!r}.')
        sources = self._feed.sources
        repaired = {
            leaf for one in changed or () for leaf in leaves_named("source", str(one), sources)
        }
        saved = states.decode(state)
        self._cursor.load(*resume(saved, self._feed, remix, repaired))
        self._cursor.dropped_samples += self.position - saved.mark.position
        self._supply.stop()

    def stats(self) -> dict[str, float]:
        """This rank's throughput, padding and waiting, and the run's shares so far."""
        cursor = self._cursor
        counts = cursor.run.timeline.counts(cursor.mark.planned.start)
        total = sum(counts.values()) or 1
        stats: dict[str, float] = {"position": self.position, "epoch": self.epoch}
        stats |= self._supply.counters.summary(self._feed.batcher.unit)
        stats["dropped_samples"] += cursor.dropped_samples
        stats |= {"skipped_steps": cursor.skipped_steps, "skipped_samples": cursor.skipped_samples}
        for name, leaves in self._feed.branches.items():
            stats[f"share/{name}"] = sum(counts.get(leaf, 0) for leaf in leaves) / total
        return stats

    def close(self) -> None:
        """End the threads and processes, and free the buffers. Another batch starts them again."""
        self._supply.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: object) -> None:
        """Refuse a new value for a setting, which would be ignored. Other names are the user's."""
        if name in _SETTINGS and type(self) is Loader:  # a subclass may keep its arguments
            raise AttributeError(
                f"A Loader's {name} cannot be changed. Make a new one with another {name}=, and "
                "load this one's state_dict() into it."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursor": copy.copy(self._cursor), "_supply": copy.copy(self._supply)}

    def __repr__(self) -> str:
        return f"<Loader in epoch {self.epoch}, at position {self.position:,}>"

    def _locate(self, step: int | None, position: Position | None, seeking: bool = False) -> Mark:
        if (step is None) == (position is None):
            raise ConfigError("Pass either a step or position=, and not both.")
        if step is None:
            position = samples_in("position", position, self._feed.seq_len)
            return self._cursor.mark_at(position, past_only=seeking)
        return self._cursor.steps().at_step(integer("step", step, 0))

    def _rows(self, step: int | None, position: Position | None) -> Rows:
        return self._cursor.steps().chunk(self._locate(step, position), 1, endless=True).rows


_SETTINGS = inspect.signature(Loader).parameters.keys() - {"data"}


def _multiples(given: object) -> tuple[int | None, int | None]:
    """What `pad_multiple` rounds widths up to, and what it rounds labels up to."""
    if not isinstance(given, tuple | list):
        return optional_integer("pad_multiple", given, high=_WIDEST), None
    if len(given) != 2:
        raise ConfigError(f"pad_multiple must be a number or (frames, labels), not {given!r}.")
    frames, labels = (optional_integer("pad_multiple", one, high=_WIDEST) for one in given)
    return frames, labels


def cursor_of(loader: Loader) -> Cursor:
    """A loader's position, for the layers above: trainers' integrations and the commands."""
    return loader._cursor


def supply_of(loader: Loader) -> Supply:
    """A loader's device, threads and counters, likewise."""
    return loader._supply


class _Sampler:
    """Lets a trainer that knows only epochs place an unused loader."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        if self._loader.position == 0:
            _load_states_that_lightning_holds()
        if self._loader.position == 0:  # else it knows its place better than the trainer does
            self._loader.set_epoch(epoch)


def _load_states_that_lightning_holds() -> None:
    """From a checkpoint at an epoch's end, Lightning reads its loaders' states but loads none.

    All that a bare loader then hears from it is `set_epoch`, so its loop is found in the stack.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "on_advance_start":
            loop: Any = frame.f_locals.get("self")
            if saved := getattr(loop, "_combined_loader_states_to_load", None):
                loop._combined_loader._load_state_dicts(saved)
                loop._combined_loader_states_to_load = []
