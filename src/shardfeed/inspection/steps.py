"""Finds steps of a run, by the numbers under which the user knows them or from a checkpoint."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardfeed._checks import LARGEST, import_extra, integer
from shardfeed._errors import ConfigError, StateError, warn
from shardfeed.config import settings as config
from shardfeed.config import values
from shardfeed.datasets.amounts import samples_in
from shardfeed.datasets.base import seq_len_of
from shardfeed.discovery.patterns import find
from shardfeed.inspection.target import SIZES, Target
from shardfeed.loader.loader import Loader, cursor_of
from shardfeed.loader.route import LocatedStep
from shardfeed.loader.state import last_settings
from shardfeed.storage.files import File
from shardfeed.storage.local import LocalStore
from shardfeed.storage.paths import StorageOptions

_REMEDY = "Save loader.state_dict() with json.dump, and give that file."
_DEPTH = 6


class SavedRun(NamedTuple):
    """What a checkpoint says about a run's data."""

    path: str
    states: list[Mapping[str, Any]]  # a validation loader's may be among them
    global_step: int | None  # the optimizer steps so far, if Trainer or Lightning saved it


class StepCounting(NamedTuple):
    """How the run went, and how its steps were numbered."""

    state: str | None = None  # the path of a checkpoint
    remix: bool = False  # whether the run went on from that state with another mix
    epochs: bool = False  # whether it looped over epochs, and did not use `stream()`
    accumulation: int = 1  # batches in a numbered step
    first: int = 0  # the first step's number
    changed: Sequence[str] = ()  # the sources whose data may differ from the state's


class NumberedBatch(NamedTuple):
    """One batch on each rank, and the number of the step that it belongs to, if that is known."""

    step: int | None
    located: LocatedStep


class StepFinder:
    """A loader in the place of the run, and the way from step numbers to its batches and back."""

    def __init__(self, target: Target, counting: StepCounting, **settings: Any) -> None:
        if counting.remix and counting.state is None:
            raise ConfigError("--remix needs the --state at which the mix changed.")
        self._counting = counting
        saved = None
        if counting.state is None:
            target.require_batches("explain")
            self.loader = target.loader(**settings)
        else:
            saved = _read_saved_run(counting.state, target.storage_options)
            self.loader = _restored(target, saved, counting, settings)
        self.cursor = cursor_of(self.loader)
        self._by_updates = self.loader.global_batch_size is not None
        if self._by_updates and counting.accumulation > 1:
            raise ConfigError(
                "Under a global_batch_size, steps are numbered by update. Leave out --accumulation."
            )
        own = self.cursor.own_route(False if counting.epochs else None) if saved else None
        self._has_history = own is not None
        self._route = own or self.cursor.route(not counting.epochs)
        if saved and (counting.first or counting.accumulation > 1):
            self._check_count(saved)

    def numbered(self, steps: range) -> Iterator[NumberedBatch]:
        """The batches of some steps."""
        first = self._counting.first
        if steps.start < first:
            raise StateError(
                f"Step {steps.start:,} would be before the run's start: the first is {first}."
            )
        self._require_numbers()
        number = self._first_batch(integer("The step", steps.start - first, 0))
        located = self._route.step(number)
        self._warn_of_tails(located, 0)
        # Going on from a step is quick, and right until the run's settings change or it jumps.
        changes = {leg.first for leg in self.cursor.history.legs} | {self.loader.batches_done}
        for step in steps:
            epoch = located.epoch
            for _ in range(self._size_of(step - first, number)):
                yield NumberedBatch(step, located)
                number += 1
                located = self._route.step(number) if number in changes else located.moved(1)
                if self._counting.epochs and located.epoch != epoch:
                    break

    def at(self, place: str | None, after: int) -> list[NumberedBatch]:
        """The step `after` steps on from a position or an amount, or else from the state."""
        endless, after = not self._counting.epochs, integer("--after", after, -LARGEST)
        position = None
        if place is not None:
            with config.located("--position"):
                given = values.amount(place, values.ValueOrigin())
            position = samples_in(
                "--position", given, seq_len_of(self.cursor.feed.sources.values())
            )
            if isinstance(given, str) or self._by_updates:  # it may fall inside a step
                self._require_numbers()
                numbers = self._route.numbers_at(position)
                if not numbers:
                    raise StateError(f"No step holds {place}: the run passed over that position.")
                return self._batches_of(self._step_of(numbers[-1]) + after)
        if self._has_history and (number := self._own_number(position)) is not None:
            return self._batches_of(self._step_of(number) + after)
        if position is not None:
            return [NumberedBatch(None, self.cursor.step_at(position, endless).moved(after))]
        located = self.cursor.next_step(endless).moved(after)
        self._warn_of_tails(located, self.loader.position)
        return [NumberedBatch(None, located)]

    def holding(self, positions: Iterable[int]) -> Iterator[list[NumberedBatch]]:
        """For each position, the batches with its sample: none if the run passed over it."""
        self._require_numbers()
        for position in positions:
            found = [(n, self._route.step(n)) for n in self._route.numbers_at(position)]
            for _, located in found:
                self._warn_of_tails(located, 0)
            yield [NumberedBatch(self._step_of(number), located) for number, located in found]

    def _own_number(self, position: int | None) -> int | None:
        if position is None:
            return self.loader.batches_done
        numbers = reversed(self._route.numbers_at(position))
        return next((n for n in numbers if self._route.step(n).position == position), None)

    def _batches_of(self, step: int) -> list[NumberedBatch]:
        return [*self.numbered(range(step, step + 1))]

    def _first_batch(self, step: int) -> int:
        """The number of the first batch of a step, both counted from 0."""
        if self._by_updates:
            return self._route.first_of(step)
        start, size = 0, self._counting.accumulation
        while end := self._next_epoch(start, start + step * size):
            start, step = end, step - -(-(end - start) // size)
        return start + step * size

    def _step_of(self, batch: int) -> int:
        start, step, size = 0, self._counting.first, self._counting.accumulation
        if self._by_updates:
            return step + self._route.update_of(batch)
        while end := self._next_epoch(start, batch):
            start, step = end, step + -(-(end - start) // size)
        return step + (batch - start) // size

    def _size_of(self, step: int, first_batch: int) -> int:
        """The batches of a step, unless an epoch's end cuts it short."""
        if self._by_updates:
            return self._route.first_of(step + 1) - first_batch
        return self._counting.accumulation

    def _next_epoch(self, start: int, last: int) -> int | None:
        """The first batch after `start`, up to `last`, at which an epoch begins a step anew."""
        if self._counting.accumulation == 1 or not self._counting.epochs:
            return None
        batches, epoch = range(start, last + 1), self._route.step(start).epoch
        inside = bisect_right(batches, epoch, key=lambda batch: self._route.step(batch).epoch)
        return start + inside if inside < len(batches) else None

    def _require_numbers(self) -> None:
        if not (self._has_history or self._route.passes(self.cursor.mark)):
            raise StateError(
                f"The state is at position {self.loader.position:,}, where no step counted from "
                "the start ends. Check --world-size and --epochs. If the batch size has changed "
                "on the way, count from the state with --after."
            )

    def _check_count(self, saved: SavedRun) -> None:
        """A trainer's checkpoint knows its step, so it shows a wrong or changed accumulation."""
        done = self.loader.batches_done
        if saved.global_step is None or done is None:
            return
        if self._first_batch(saved.global_step) != done:
            raise StateError(
                f"{saved.path} is at optimizer step {saved.global_step:,}, after {done:,} batches, "
                f"which --accumulation {self._counting.accumulation} does not explain. Give the "
                "run's. If it changed on the way, count batches from the state with --after."
            )

    def _warn_of_tails(self, located: LocatedStep, counted_from: int) -> None:
        """Where an epoch's end lies in the way, the two kinds of loop give different answers."""
        if self._has_history or self._counting.epochs:
            return
        run = self.cursor.run
        stride = located.global_batch_size or (located.batch_size or 1) * located.world_size
        uneven = located.world_size > 1 if run.budget else run.epochs.size % stride
        if uneven and located.epoch != run.epochs.number_at(counted_from):
            warn(
                "Steps were counted across an epoch's end as stream() counts them. If the run "
                "looped over epochs, add --epochs."
            )


def _restored(
    target: Target, saved: SavedRun, counting: StepCounting, settings: Mapping[str, Any]
) -> Loader:
    """A loader with the state that is of this data. A validation loader's may be there too."""
    errors, loaders = [], {}
    for state in saved.states:
        try:
            given, recorded = target.config.loader, last_settings(state)
            if not (target.has_samples and recorded):
                target.require_batches("explain")
            missing = {key: value for key, value in recorded.items() if key not in given}
            loader = target.loader(**missing | dict(settings))
            loader.load_state_dict(state, remix=counting.remix, changed=counting.changed or None)
            loaders[loader.position] = loader, recorded
        except StateError as error:
            errors.append(error)
    if not loaders:
        raise StateError(f"{saved.path}: {errors[0]}")
    if len(loaders) > 1:
        listed = ", ".join(f"{position:,}" for position in sorted(loaders)[:5])
        raise StateError(f"{saved.path} holds states at several positions ({listed}). Give one.")
    [(loader, recorded)] = loaders.values()
    for key in ("world_size", *SIZES):
        now, then = target.config.loader.get(key), recorded.get(key)
        if isinstance(now, int) and then not in (now, None) and key not in target.overrides:
            warn(
                f"The state's last batch had {key}={then}. Steps after the state are counted with "
                f"the config's {now}; if the run kept it, give --{key.replace('_', '-')} {then}."
            )
    return loader


def _read_saved_run(path: str, options: StorageOptions | None) -> SavedRun:
    [found] = find(path, options)
    names = found.store.listdir(found.path) if found.kind == "folder" else None
    inside = [f"{found.path}/{name}" for name in sorted(names or ()) if name.endswith(".json")]
    files = found.files or filter(None, map(found.store.stat, inside))
    contents = list(map(_content, files))
    states = [state for content in contents for state in _states_in(content, _DEPTH)]
    if not states:
        raise StateError(f"{found.path} holds no loader's state. {_REMEDY}")
    steps = (content.get("global_step") for content in contents if isinstance(content, Mapping))
    return SavedRun(found.path, states, next((one for one in steps if type(one) is int), None))


def _content(file: File) -> Any:
    if file.read(0, min(file.size, 4)) == b"PK\x03\x04":
        return _checkpoint(file)
    try:
        if file.read(0, min(file.size, 1)) == b"\x80":
            raise ValueError("it is a pickle, and those are never opened")
        return json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise StateError(
            f"{file} is neither JSON nor a PyTorch checkpoint ({error}). {_REMEDY}"
        ) from None


def _checkpoint(file: File) -> Any:
    """Mapped where it can be, so that the weights are not read. No code in it is run."""
    torch, local = import_extra("torch", "torch"), isinstance(file.store, LocalStore)
    try:
        source = file.path if local else file.open()
        return torch.load(source, map_location="cpu", weights_only=True, mmap=local)
    except Exception as error:  # the library raises no narrower class
        raise StateError(
            f"PyTorch cannot open {file} safely ({type(error).__name__}): it is damaged, or holds "
            f"objects other than tensors and plain values. {_REMEDY}"
        ) from error


def _states_in(value: object, depth: int) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping) and {"version", "order", "position"} <= value.keys():
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _states_in(inner, depth - 1)
