"""The saved state: its layout, and reading it back with every value checked.

It is a flat dict with fixed keys, whose values are scalars or nested lists of them. So it is JSON,
and `torch.distributed.checkpoint` loads all of it. That asks a checkpoint for exactly the keys of a
fresh loader's state, so no version may add a key. Version 2 appends to version 1's lists instead:

- each entry of `sources` has its size, a hash of its lengths and its extensions;
- `origin` is followed by a hash of the weights as they were written, and the history;
- `phases` may begin with a hash that stands for a long stretch of the loader's own schedule.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardfeed._checks import LARGEST, integer, one_of, optional_integer, plain
from shardfeed._errors import ConfigError, StateError
from shardfeed.loader.history import CAUSES, MOST_LEGS, History, Leg, Pace
from shardfeed.loader.ranks import MOST_RANKS
from shardfeed.loader.run import Epochs, Mark, Run, SortWindow, SourceRecord
from shardfeed.order.batching import LARGEST_WINDOW, Budget
from shardfeed.order.passes import Extension
from shardfeed.order.ramps import Ramp
from shardfeed.order.shuffle import Shuffling
from shardfeed.order.timeline import METHODS, Counts, Phase, Timeline

VERSION = 2  # of the layout
ORDER = 1  # of the algorithms and constants that turn a position into a sample
MOST_ROWS = 1 << 24  # in a batch of a fixed size

_MOST_BUDGETS = 64  # in one sort window, each of which a resume must plan again
_MOST_PAST_ENTRIES = 2048  # sources times past phases, beyond which a hash stands for the phases
_HASHED = "hashed"  # in the place of a phase's method


class Saved(NamedTuple):
    """What a state says. `timeline` ends with the last phase that had been planned from."""

    seed: int
    shuffle: Shuffling
    sources: dict[str, SourceRecord]  # with the removed ones
    timeline: Timeline
    openings: dict[int, Counts]  # by the start of each phase, and of the hashed ones
    hashed: str | None  # stands for the phases from `remixed_at` to the timeline's start
    written: str | None  # `MixPlan.written_before` the position
    epochs: Epochs
    budget: Budget | None
    remixed_at: int
    origin: Mark
    mark: Mark
    history: History


def encode(
    run: Run, mark: Mark, history: History, records: Mapping[str, SourceRecord], written: str
) -> dict[str, Any]:
    extensions, counts = run.shuffle.extensions, run.timeline.counts(mark.planned.start)
    sources = sorted([*records.items(), *run.retired])
    phases, origin = _encode_phases(run, mark, [name for name, _ in sources])
    legs = [
        [leg.first, *_encode_mark(leg.mark), leg.cause, leg.pace and _encode_pace(leg.pace)]
        for leg in history.legs
    ]
    return {
        "version": VERSION,
        "order": ORDER,
        "seed": run.shuffle.seed,
        "shuffle": run.shuffle.kind,
        "position": mark.position,
        "epoch": run.epochs.number_at(mark.position),
        "epoch_start": run.epochs.around(mark.position).start,
        "epoch_size": run.epochs.size,
        "sources": [
            [name, counts.get(name, 0), *facts, [*map(list, extensions.get(name, own))]]
            for name, (*facts, own) in sources
        ],
        "phases": phases,
        "remixed_at": run.remixed_at,
        "budget": run.budget and list(run.budget),
        "window": _encode_mark(mark)[1],
        "origin": [*_encode_mark(origin), written, [legs, history.batches, history.complete]],
    }


def decode(state: object) -> Saved:
    if not isinstance(state, Mapping) or not {"version", "order"} <= state.keys():
        raise StateError(
            f"This {type(state).__name__} is not a loader's state. Pass what "
            "Loader.state_dict() returned."
        )
    for what, latest in (("version", VERSION), ("order", ORDER)):
        if type(state[what]) is not int or not 1 <= state[what] <= latest:
            raise StateError(
                f"The state's {what} is {state[what]!r}, and the latest that this shardfeed knows "
                f"is {latest}. Run: pip install --upgrade shardfeed"
            )
    try:
        return _decode(_upgraded(state) if state["version"] == 1 else state)
    except KeyError as error:
        raise StateError(f"The state lacks {error}: it is damaged. Load an earlier one.") from error
    except (ConfigError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise damaged(error) from error


def damaged(cause: Exception) -> StateError:
    return StateError(f"The state is damaged ({str(cause).rstrip('.')}). Load an earlier one.")


def last_settings(state: object) -> dict[str, Any]:
    """The `Loader` arguments that cut the state's last batch. Empty if it records none."""
    if (pace := decode(state).history.last_pace) is None:
        return {}
    settings: dict[str, Any] = {"world_size": pace.world_size, "drop_last": pace.drop_last}
    if isinstance(pace.sizes, Budget):
        names = "frame_budget", "batch_size", "pad_to", "pad_multiple"
        return settings | dict(zip(names, pace.sizes, strict=True))
    ramp = dict(zip(*pace.sizes, strict=True))
    return settings | {"batch_size": ramp if len(ramp) > 1 else ramp[0], "frame_budget": None}


def checked_seed(seed: object) -> int:
    return integer("seed", seed, -(2**63), 2**64 - 1)


def checked_shuffle(shuffle: object) -> Shuffling:
    shuffle = plain(shuffle)
    if isinstance(shuffle, bool):
        return shuffle
    if isinstance(shuffle, str) and shuffle == "local":
        return "local"
    raise ConfigError(f"shuffle must be True, False or 'local', not {shuffle!r}.")


def _encode_phases(run: Run, mark: Mark, names: list[str]) -> tuple[list[Any], Mark]:
    """The phases so far, and the origin. Of a long past, only a hash of the mix's own is kept."""
    timeline, origin = run.timeline, run.origin

    def entry(index: int, method: str, weights: object) -> list[Any]:
        opening = timeline.opening(index)
        return [timeline.phases[index].start, method, weights, [opening.get(n, 0) for n in names]]

    first, entries = timeline.index(mark.planned.start), []
    own = min(first, timeline.index(run.remixed_at))
    if first * len(names) <= _MOST_PAST_ENTRIES:
        first = own = 0
    elif own < first:
        entries.append(entry(own, _HASHED, timeline.fingerprint(range(own, first))))
    if origin.planned.start < timeline.phases[own].start:
        origin = Mark(min(run.remixed_at, mark.planned.start))
    last = timeline.index(max(mark.planned.start, mark.planned.stop - 1, run.remixed_at))
    for index, (_, method, weights) in enumerate(timeline.phases[first : last + 1], first):
        entries.append(entry(index, method, [*map(list, weights)]))
    return entries, origin


def _encode_mark(mark: Mark) -> list[Any]:
    if (window := mark.window) is None:
        return [mark.position, None]
    turns = [[*budget, taken] for budget, taken in window.taken]
    return [mark.position, [window.start, window.end, turns]]


def _encode_pace(pace: Pace) -> list[Any]:
    sizes = [*map(list, pace.sizes)] if isinstance(pace.sizes, Ramp) else list(pace.sizes)
    return [pace.world_size, sizes, pace.drop_last, pace.endless, list(pace.epochs)]


def _upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A version 1 state in the layout of version 2."""
    sources = [[*source, None, None, []] for source in state["sources"]]
    return {**state, "sources": sources, "origin": [*state["origin"], None, [[], 0, False]]}


def _decode(state: Mapping[str, Any]) -> Saved:
    mark = _mark(state["position"], state["window"])
    origin_position, origin_window, written, history = state["origin"]
    origin = _mark(origin_position, origin_window)
    sources, counts = {}, {}
    for name, count, *facts in state["sources"]:
        _require(isinstance(name, str), "a source")
        sources[name], counts[name] = _source(*facts), integer("a source's count", count, 0)

    openings, phases, hashed = {}, [], None
    for index, (start, method, weights, given) in enumerate(state["phases"]):
        start = integer("a phase's start", start, max(openings, default=-1) + 1)
        openings[start] = {n: integer("a count", c, 0) for n, c in zip(sources, given, strict=True)}
        _require(sum(openings[start].values()) == start, "phases")
        if index == 0 and method == _HASHED:
            hashed = str(weights)
        else:
            phases.append(_phase(start, method, weights, sources))
    remixed_at = integer("remixed_at", state["remixed_at"], 0)
    _require(bool(phases) and remixed_at in openings, "phases")
    _require(hashed is None or remixed_at == min(openings), "phases")
    _require(phases[0].start <= mark.planned.start, "phases")
    _require(phases[-1].start <= max(mark.planned.stop, remixed_at), "phases")
    _require(min(openings) <= origin.planned.start <= mark.planned.start, "origin")
    _require(origin.position <= mark.position and isinstance(written, str | None), "origin")
    timeline = Timeline(list(sources), phases, openings)
    timeline.remember(mark.planned.start, counts)

    size = integer("epoch_size", state["epoch_size"])
    start = integer("epoch_start", state["epoch_start"], 0, mark.planned.start)
    return Saved(
        checked_seed(state["seed"]),
        checked_shuffle(state["shuffle"]),
        sources,
        timeline,
        dict(openings),
        hashed,
        written,
        Epochs(size, integer("epoch", state["epoch"], 0), start, start + size),
        None if state["budget"] is None else _budget(*state["budget"]),
        remixed_at,
        origin,
        mark,
        _history(*history),
    )


def _source(identity: Any, size: object, lengths: Any, extensions: Any) -> SourceRecord:
    _require(isinstance(json.loads(identity), dict) and isinstance(lengths, str | None), "a source")
    grown = tuple(Extension(*(integer("an extension", n, 0) for n in one)) for one in extensions)
    return SourceRecord(identity, optional_integer("a source's size", size, 0), lengths, grown)


def _mark(position: object, window: Any) -> Mark:
    position = integer("position", position, 0)
    if window is None:
        return Mark(position)
    start, end, taken = window
    start = integer("a window's start", start, 0, position - 1)
    end = integer("a window's end", end, position + 1, min(start + LARGEST_WINDOW, LARGEST))
    _require(1 <= len(taken) <= _MOST_BUDGETS, "a window")
    turns = tuple((_budget(*budget), integer("batches", count, 0)) for *budget, count in taken)
    return Mark(position, SortWindow(start, end, turns))


def _budget(frames: object, *optional: object) -> Budget:
    others = (optional_integer("a budget's setting", value) for value in optional)
    return Budget(integer("frame_budget", frames), *others)


def _phase(start: int, method: object, pairs: Any, names: Mapping[str, object]) -> Phase:
    weights = tuple((name, weight) for name, weight in pairs)
    method = one_of("method", method, METHODS)
    kind = int if method == "even" else float
    _require(all(name in names and type(w) is kind and w > 0 for name, w in weights), "weights")
    _require(len(dict(weights)) == len(weights), "weights")
    _require(0 < math.fsum(weight for _, weight in weights) <= LARGEST, "weights")
    return Phase(start, method, weights)


def _history(entries: Any, batches: object, complete: object) -> History:
    batches, legs, first = integer("batches", batches, 0), [], 0
    _require(isinstance(complete, bool) and len(entries) <= MOST_LEGS, "the history")
    for number, position, window, cause, pace in entries:
        first = integer("a batch's number", number, first, batches)
        cause = one_of("cause", cause, CAUSES)
        legs.append(
            Leg(first, _mark(position, window), cause, None if pace is None else _pace(*pace))
        )
    return History(tuple(legs), batches, bool(complete))


def _pace(world_size: object, sizes: Any, drop_last: Any, endless: Any, epochs: Any) -> Pace:
    _require(isinstance(drop_last, bool) and isinstance(endless, bool), "the history")
    size, number, start, end = (integer("an epoch", value, 0, 2 * LARGEST) for value in epochs)
    _require(size > 0 and start < end, "the history")
    return Pace(
        integer("world_size", world_size, 1, MOST_RANKS),
        _ramp(*sizes) if len(sizes) == len(Ramp._fields) else _budget(*sizes),
        drop_last,
        endless,
        Epochs(size, number, start, end),
    )


def _ramp(starts: Any, sizes: Any) -> Ramp:
    ramp = Ramp(
        tuple(integer("a ramp's position", start, 0) for start in starts),
        tuple(integer("batch_size", size, 1, MOST_ROWS) for size in sizes),
    )
    _require(len(starts) == len(sizes) and list(ramp.starts) == sorted({0, *starts}), "a ramp")
    return ramp


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"impossible values in {what}")
