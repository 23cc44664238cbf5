"""The nested lists inside a state, written and read back.

A reader raises whatever a wrong value leads to, and `state.decode` reports the state as damaged.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from shardfeed._checks import LARGEST, integer, one_of, optional_integer
from shardfeed.loader.history import CAUSES, MOST_LEGS, History, Leg, Pace
from shardfeed.loader.ranks import MOST_RANKS
from shardfeed.loader.run import Epochs, Mark, SortWindow, SourceRecord
from shardfeed.order.batching import LARGEST_WINDOW, Budget
from shardfeed.order.passes import Extension
from shardfeed.order.ramps import MOST_ROWS, Ramp
from shardfeed.order.timeline import METHODS, Phase

_MOST_BUDGETS = 64  # in one sort window, each of which a resume must plan again


def encode_mark(mark: Mark) -> list[Any]:
    if (window := mark.window) is None:
        return [mark.position, None]
    turns = [[*budget, taken] for budget, taken in window.taken]
    return [mark.position, [window.start, window.end, turns]]


def encode_history(history: History) -> list[Any]:
    legs = [
        [leg.first, *encode_mark(leg.mark), leg.cause, leg.pace and _encode_pace(leg.pace)]
        for leg in history.legs
    ]
    return [legs, history.batches, history.complete]


def read_source(
    identity: Any, size: object, lengths: Any, extensions: Any, facts: Any
) -> SourceRecord:
    require(isinstance(json.loads(identity), dict) and isinstance(lengths, str | None), "a source")
    known = [] if facts is None else json.loads(facts)
    require(isinstance(known, list) and all(isinstance(one, dict) for one in known), "a source")
    grown = tuple(Extension(*(integer("an extension", n, 0) for n in one)) for one in extensions)
    size = optional_integer("a source's size", size, 0)
    return SourceRecord(identity, size, lengths, grown, facts)


def read_mark(position: object, window: Any) -> Mark:
    position = integer("position", position, 0)
    if window is None:
        return Mark(position)
    start, end, taken = window
    start = integer("a window's start", start, 0, position - 1)
    end = integer("a window's end", end, position + 1, min(start + LARGEST_WINDOW, LARGEST))
    require(1 <= len(taken) <= _MOST_BUDGETS, "a window")
    turns = tuple((read_budget(*budget), integer("batches", count, 0)) for *budget, count in taken)
    return Mark(position, SortWindow(start, end, turns))


def read_budget(frames: object, *optional: object) -> Budget:
    others = (optional_integer("a budget's setting", value) for value in optional)
    return Budget(integer("frame_budget", frames), *others)


def read_phase(
    start: int, method: object, pairs: Any, quotas: Any, names: Mapping[str, object]
) -> Phase:
    weights = tuple((name, weight) for name, weight in pairs)
    method = one_of("method", method, METHODS)
    kind = int if method == "even" else float
    require(all(name in names and type(w) is kind and w > 0 for name, w in weights), "weights")
    require(len(dict(weights)) == len(weights), "weights")
    require(0 < math.fsum(weight for _, weight in weights) <= LARGEST, "weights")
    quotas = tuple(integer("a quota", quota, 0) for quota in quotas)
    require(len(quotas) in (0, len(weights)) and sum(quotas) <= LARGEST, "quotas")
    return Phase(start, method, weights, quotas)


def read_history(entries: Any, batches: object, complete: object) -> History:
    batches, legs, first = integer("batches", batches, 0), [], 0
    require(isinstance(complete, bool) and len(entries) <= MOST_LEGS, "the history")
    for number, position, window, cause, pace in entries:
        first = integer("a batch's number", number, first, batches)
        cause = one_of("cause", cause, CAUSES)
        legs.append(
            Leg(
                first,
                read_mark(position, window),
                cause,
                None if pace is None else _read_pace(*pace),
            )
        )
    return History(tuple(legs), batches, bool(complete))


def require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"impossible values in {what}")


def _encode_pace(pace: Pace) -> list[Any]:
    sizes = [*map(list, pace.sizes)] if isinstance(pace.sizes, Ramp) else list(pace.sizes)
    return [pace.world_size, sizes, pace.drop_last, pace.endless, list(pace.epochs)]


def _read_pace(world_size: object, sizes: Any, drop_last: Any, endless: Any, epochs: Any) -> Pace:
    require(isinstance(drop_last, bool) and isinstance(endless, bool), "the history")
    size, number, start, end = (integer("an epoch", value, 0, 2 * LARGEST) for value in epochs)
    require(size > 0 and start < end, "the history")
    return Pace(
        integer("world_size", world_size, 1, MOST_RANKS),
        _read_ramp(*sizes) if len(sizes) == len(Ramp._fields) else read_budget(*sizes),
        drop_last,
        endless,
        Epochs(size, number, start, end),
    )


def _read_ramp(starts: Any, sizes: Any) -> Ramp:
    ramp = Ramp(
        tuple(integer("a ramp's position", start, 0) for start in starts),
        tuple(integer("batch_size", size, 1, MOST_ROWS) for size in sizes),
    )
    require(len(starts) == len(sizes) and list(ramp.starts) == sorted({0, *starts}), "a ramp")
    return ramp
