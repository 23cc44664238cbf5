"""The saved state: its layout, and reading it back with every value checked.

It is a flat dict with fixed keys, whose values are scalars or nested lists of them. So it is JSON,
and `torch.distributed.checkpoint` loads all of it. That asks a checkpoint for exactly the keys of a
fresh loader's state, so no version may add a key. Versions append to its lists instead:

- each entry of `sources` has, from version 2, its size, a hash of its lengths and its extensions,
  and from version 3 its facts;
- each entry of `phases` has, from version 3, the sources' lags and any quotas. From version 2, the
  first may be a hash that stands for a long stretch of the loader's own schedule;
- `origin` is followed, from version 2, by a hash of the weights as they were written and by the
  history, and from version 3 by `Timeline.lags_from` and the latest `set_weights`, if any;
- the history ends, from version 3, with `History.continued`, unless that is 0;
- a budget or a ramp has, from version 3, its fields that have defaults, if any of those is set.
"""

import json
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from shardfeed._checks import LARGEST, integer, one_of, optional_integer, plain
from shardfeed._errors import ConfigError, StateError
from shardfeed.loader.ranks import MOST_RANKS
from shardfeed.loader.run import (
    CAUSES,
    MOST_LEGS,
    MOST_PAST_ENTRIES,
    Epochs,
    History,
    Leg,
    Mark,
    Pace,
    Run,
    SortWindow,
    SourceRecord,
)
from shardfeed.order.batching import LARGEST_WINDOW, MOST_ROWS, Budget, Ramp
from shardfeed.order.blends import ONE_SAMPLE
from shardfeed.order.passes import Extension
from shardfeed.order.shuffle import Shuffling
from shardfeed.order.timeline import METHODS, Phase, Standing, Timeline
from shardfeed.order.weighting import Steering

VERSION = 3  # of the layout
ORDER = 1  # of the algorithms and constants that turn a position into a sample

_LARGEST_LAG = ONE_SAMPLE << 24
_HASHED = "hashed"  # in the place of a phase's method

_MOST_BUDGETS = 64  # in one sort window, each of which a resume must plan again


class Saved(NamedTuple):
    """What a state says. `timeline` ends with the last phase that had been planned from."""

    seed: int
    shuffle: Shuffling
    sources: dict[str, SourceRecord]  # with the removed ones
    timeline: Timeline
    openings: dict[int, Standing]  # by the start of each phase, and of the hashed ones
    hashed: str | None  # stands for the phases from `remixed_at` to the timeline's start
    written: str | None  # `MixPlan.written_before` the position
    epochs: Epochs
    budget: Budget | None
    remixed_at: int
    origin: Mark
    mark: Mark
    history: History
    steering: Steering | None


def encode(
    run: Run, mark: Mark, history: History, records: Mapping[str, SourceRecord], written: str
) -> dict[str, Any]:
    timeline, extensions = run.timeline, run.shuffle.extensions
    counts = timeline.counts(mark.planned.start)
    sources = sorted([*records.items(), *run.retired])
    phases, origin = _encode_phases(run, mark, [name for name, _ in sources])
    legs = [[n, *_encode_mark(at), cause, _listed(pace)] for n, at, cause, pace in history.legs]
    counted = history[1:] if history.continued else history[1:3]
    past = [*_encode_mark(origin), written, [legs, *counted], timeline.lags_from]
    if steering := run.steering:
        past.append([steering.start, [[name, str(w)] for name, w in steering.weights.items()]])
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
            [name, counts.get(name, 0), *record, _listed(extensions.get(name, own)), facts]
            for name, (*record, own, facts) in sources
        ],
        "phases": phases,
        "remixed_at": run.remixed_at,
        "budget": _listed(run.budget),
        "window": _encode_mark(mark)[1],
        "origin": past,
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
        return _decode(_upgraded(state))
    except KeyError as error:
        raise StateError(f"The state lacks {error}: it is damaged. Load an earlier one.") from error
    except (ArithmeticError, ConfigError, RecursionError, TypeError, ValueError) as error:
        raise damaged(error) from error


def damaged(cause: Exception) -> StateError:
    return StateError(f"The state is damaged ({str(cause).rstrip('.')}). Load an earlier one.")


def last_settings(state: object) -> dict[str, Any]:
    """The `Loader` arguments that cut the state's last batch. Empty if it records none."""
    if (pace := decode(state).history.last_pace) is None:
        return {}
    settings: dict[str, Any] = dict.fromkeys(["global_batch_size", "frame_budget", "token_budget"])
    settings |= {"world_size": pace.world_size, "drop_last": pace.drop_last}
    if isinstance(sizes := pace.sizes, Budget):
        names = "frame_budget", "batch_size", "pad_to", "pad_multiple", "token_budget"
        settings |= dict(zip(names, sizes, strict=False))
        if sizes.label_multiple:
            settings["pad_multiple"] = sizes.pad_multiple, sizes.label_multiple
        return settings
    for name, values in ("batch_size", sizes.sizes), ("global_batch_size", sizes.totals):
        if values:
            ramp = dict(zip(sizes.starts, values, strict=True))
            settings[name] = ramp if len({*values}) > 1 else ramp[0]
    return settings | ({"balance": sizes.balanced} if sizes.totals else {})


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

    def entry(index: int, method: str, weights: object, quotas: Sequence[int] = ()) -> list[Any]:
        counts, lags = ([one.get(name, 0) for name in names] for one in timeline.opening(index))
        start = timeline.phases[index].start
        return [start, method, weights, counts, lags if any(lags) else [], [*quotas]]

    first, entries = timeline.index(mark.planned.start), []
    own = min(first, timeline.index(run.remixed_at))
    if first * len(names) <= MOST_PAST_ENTRIES:
        first = own = 0
    elif own < first:
        entries.append(entry(own, _HASHED, timeline.fingerprint(range(own, first))))
    if origin.planned.start < timeline.phases[own].start:
        origin = Mark(min(run.remixed_at, mark.planned.start))
    last = timeline.index(max(mark.planned.start, mark.planned.stop - 1, run.remixed_at))
    for index, (_, method, weights, quotas) in enumerate(timeline.phases[first : last + 1], first):
        entries.append(entry(index, method, [*map(list, weights)], quotas))
    return entries, origin


def _upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A state of any version in the layout of the latest."""
    sources, phases, origin = state["sources"], state["phases"], state["origin"]
    if state["version"] < 2:
        sources = [[*source, None, None, []] for source in sources]
        origin = [*origin, None, [[], 0, False]]
    if state["version"] < 3:
        sources = [[*source, None] for source in sources]
        origin = [*origin, max(start for start, *_ in phases) + 1]
        phases = [[*phase, [], []] for phase in phases]
    return {**state, "sources": sources, "phases": phases, "origin": origin}


def _decode(state: Mapping[str, Any]) -> Saved:
    """Raises whatever a wrong value leads to, which `decode` reports as damage."""
    mark = _read_mark(state["position"], state["window"])
    origin_position, origin_window, written, history, lags_from, *steering = state["origin"]
    origin = _read_mark(origin_position, origin_window)
    _require(not (mark.in_update or origin.in_update), "a window")
    sources: dict[str, SourceRecord] = {}
    counts: dict[str, int] = {}
    for name, count, *record in state["sources"]:
        _require(isinstance(name, str), "a source")
        sources[name], counts[name] = _read_source(*record), integer("a source's count", count, 0)

    openings: dict[int, Standing] = {}
    phases, hashed = [], None
    for index, (start, method, weights, given, lags, quotas) in enumerate(state["phases"]):
        start = integer("a phase's start", start, max(openings, default=-1) + 1)
        given = [integer("a count", count, 0) for count in given]
        lags = [integer("a lag", lag, -_LARGEST_LAG, _LARGEST_LAG) for lag in lags]
        _require(sum(given) == start, "phases")
        openings[start] = Standing(
            dict(zip(sources, given, strict=True)), dict(zip(sources, lags, strict=bool(lags)))
        )
        if index == 0 and method == _HASHED:
            hashed = str(weights)
        else:
            phases.append(_read_phase(start, method, weights, quotas, sources))
    remixed_at = integer("remixed_at", state["remixed_at"], 0)
    _require(bool(phases) and remixed_at in openings, "phases")
    _require(hashed is None or remixed_at == min(openings), "phases")
    _require(phases[0].start <= mark.planned.start, "phases")
    _require(phases[-1].start <= max(mark.planned.stop, remixed_at), "phases")
    _require(min(openings) <= origin.planned.start <= mark.planned.start, "origin")
    _require(origin.position <= mark.position and isinstance(written, str | None), "origin")
    timeline = Timeline(list(sources), phases, openings, integer("a position", lags_from, 0))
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
        None if state["budget"] is None else _read_budget(*state["budget"]),
        remixed_at,
        origin,
        mark,
        _read_history(*history),
        _read_steering(*steering) if steering else None,
    )


def _encode_mark(mark: Mark) -> list[Any]:
    if (window := mark.window) is None:
        return [mark.position, None]
    turns = [[*_listed(budget), taken] for budget, taken in window.taken]
    return [mark.position, [window.start, window.end, turns]]


def _listed(value: Any) -> Any:
    """With lists for tuples, as JSON gives them back. Defaults are left out if all of them hold."""
    if not isinstance(value, tuple | list):
        return value
    defaults = tuple(getattr(value, "_field_defaults", {}).values())
    unset = defaults and value[-len(defaults) :] == defaults
    return [*map(_listed, value[: -len(defaults)] if unset else value)]


def _read_steering(entry: Any) -> Steering:
    start, pairs = entry
    weights = {name: Fraction(*map(int, str(text).split("/"))) for name, text in pairs}
    _require(min(weights.values()) >= 0 < max(weights.values()), "weights")
    return Steering(integer("a position", start, 0), weights)


def _read_source(
    identity: Any, size: object, lengths: Any, extensions: Any, facts: Any
) -> SourceRecord:
    _require(isinstance(json.loads(identity), dict) and isinstance(lengths, str | None), "a source")
    known = [] if facts is None else json.loads(facts)
    _require(isinstance(known, list) and all(isinstance(one, dict) for one in known), "a source")
    grown = tuple(Extension(*(integer("an extension", n, 0) for n in one)) for one in extensions)
    size = optional_integer("a source's size", size, 0)
    return SourceRecord(identity, size, lengths, grown, facts)


def _read_mark(position: object, window: Any) -> Mark:
    position = integer("position", position, 0)
    if window is None:
        return Mark(position)
    start, end, taken = window
    start = integer("a window's start", start, 0, position - 1)
    longest = LARGEST_WINDOW if taken else MOST_ROWS
    end = integer("a window's end", end, position + 1, min(start + longest, LARGEST))
    _require(len(taken) <= _MOST_BUDGETS, "a window")
    turns = tuple((_read_budget(*budget), integer("batches", count, 0)) for *budget, count in taken)
    return Mark(position, SortWindow(start, end, turns))


def _read_budget(*settings: Any) -> Budget:
    budget = Budget(*settings)
    for value in budget:
        optional_integer("a budget's setting", value)
    _require(budget.capacity > 0, "a budget")
    return budget


def _read_phase(
    start: int, method: object, pairs: Any, quotas: Any, names: Mapping[str, object]
) -> Phase:
    weights = tuple((name, weight) for name, weight in pairs)
    method = one_of("method", method, METHODS)
    kind = int if method == "even" else float
    _require(all(name in names and type(w) is kind and w > 0 for name, w in weights), "weights")
    _require(len(dict(weights)) == len(weights), "weights")
    _require(0 < math.fsum(weight for _, weight in weights) <= LARGEST, "weights")
    quotas = tuple(integer("a quota", quota, 0) for quota in quotas)
    _require(len(quotas) in (0, len(weights)) and sum(quotas) <= LARGEST, "quotas")
    return Phase(start, method, weights, quotas)


def _read_history(
    entries: Any, batches: object, complete: object, continued: object = 0
) -> History:
    batches, legs = integer("batches", batches, 0), []
    _require(isinstance(complete, bool) and len(entries) <= MOST_LEGS, "the history")
    continued = first = integer("a number of batches", continued, 0, batches)
    for number, position, window, cause, pace in entries:
        first = integer("a batch's number", number, first, batches)
        mark, pace = _read_mark(position, window), None if pace is None else _read_pace(*pace)
        legs.append(Leg(first, mark, one_of("cause", cause, CAUSES), pace))
    return History(tuple(legs), batches, bool(complete), continued)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"impossible values in {what}")


def _read_pace(world_size: object, sizes: Any, drop_last: Any, endless: Any, epochs: Any) -> Pace:
    _require(isinstance(drop_last, bool) and isinstance(endless, bool), "the history")
    size, number, start, end = (integer("an epoch", value, 0, 2 * LARGEST) for value in epochs)
    _require(size > 0 and start < end and len(sizes) > 1, "the history")
    return Pace(
        integer("world_size", world_size, 1, MOST_RANKS),
        _read_ramp(*sizes) if isinstance(sizes[0], Sequence) else _read_budget(*sizes),
        drop_last,
        endless,
        Epochs(size, number, start, end),
    )


def _read_ramp(starts: Any, sizes: Any, totals: Any = (), balanced: Any = False) -> Ramp:
    ramp = Ramp(
        tuple(integer("a ramp's position", start, 0) for start in starts),
        tuple(integer("batch_size", size, 1, MOST_ROWS) for size in sizes),
        tuple(integer("global_batch_size", total, 1, MOST_ROWS) for total in totals),
        balanced,
    )
    _require(len(totals) in (0, len(starts)) and isinstance(balanced, bool), "a ramp")
    _require(len(starts) == len(sizes) and list(ramp.starts) == sorted({0, *starts}), "a ramp")
    return ramp
