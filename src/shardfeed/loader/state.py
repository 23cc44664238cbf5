"""The saved state: its layout, and reading it back with every value checked.

It is a flat dict with fixed keys, whose values are scalars or nested lists of them. So it is JSON,
and `torch.distributed.checkpoint`, which loads only the keys that it finds in a fresh loader's
state, loads all of it.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardfeed._checks import LARGEST, integer, one_of, optional_integer, plain
from shardfeed._errors import ConfigError, StateError
from shardfeed.loader.run import Epochs, Mark, Run, Window
from shardfeed.order.batching import LARGEST_WINDOW, Budget
from shardfeed.order.shuffle import Shuffling
from shardfeed.order.timeline import METHODS, Phase, Timeline

VERSION = 1  # of the layout
ORDER = 1  # of the algorithms and constants that turn a position into a sample

_MOST_BUDGETS = 64  # in one window, each of which a resume must plan again


class Saved(NamedTuple):
    """What a state says. `timeline` ends with the last phase that had been planned from."""

    seed: int
    shuffle: Shuffling
    identities: dict[str, str]  # as JSON, by name, with those of removed sources
    timeline: Timeline
    epochs: Epochs
    budget: Budget | None
    remixed_at: int
    origin: Mark
    mark: Mark


def identity_text(identity: Mapping[str, Any]) -> str:
    return json.dumps(identity, sort_keys=True, separators=(",", ":"))


def encode(run: Run, mark: Mark, identities: Mapping[str, str]) -> dict[str, Any]:
    timeline, epoch = run.timeline, run.epochs.around(mark.position)
    sources = sorted([*identities.items(), *run.retired])
    counts = timeline.counts(mark.planned.start)
    used = 1 + timeline.index(max(mark.planned.start, mark.planned.stop - 1, run.remixed_at))
    phases = [
        [start, method, [*map(list, weights)], [opening.get(name, 0) for name, _ in sources]]
        for (start, method, weights), opening in zip(timeline.phases[:used], timeline.openings)  # noqa: B905
    ]
    return {
        "version": VERSION,
        "order": ORDER,
        "seed": run.shuffle.seed,
        "shuffle": run.shuffle.kind,
        "position": mark.position,
        "epoch": run.epochs.number_at(mark.position),
        "epoch_start": epoch.start,
        "epoch_size": run.epochs.size,
        "sources": [[name, counts.get(name, 0), identity] for name, identity in sources],
        "phases": phases,
        "remixed_at": run.remixed_at,
        "budget": run.budget and list(run.budget),
        "window": _encode_window(mark.window),
        "origin": [run.origin.position, _encode_window(run.origin.window)],
    }


def decode(state: object) -> Saved:
    if not isinstance(state, Mapping) or not {"version", "order"} <= state.keys():
        raise StateError(
            f"This {type(state).__name__} is not a loader's state. Pass what "
            "Loader.state_dict() returned."
        )
    for what, known in (("version", VERSION), ("order", ORDER)):
        if type(state[what]) is not int or state[what] != known:
            raise StateError(
                f"The state's {what} is {state[what]!r}, and this shardfeed knows only {known}. "
                "Run: pip install --upgrade shardfeed"
            )
    try:
        return _decode(state)
    except KeyError as error:
        raise StateError(f"The state lacks {error}: it is damaged. Load an earlier one.") from error
    except (ConfigError, OverflowError, RecursionError, TypeError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise StateError(f"The state is damaged ({cause}). Load an earlier one.") from error


def _encode_window(window: Window | None) -> list[Any] | None:
    if window is None:
        return None
    return [window.start, window.end, [[*budget, taken] for budget, taken in window.taken]]


def _decode(state: Mapping[str, Any]) -> Saved:
    mark = _mark(state["position"], state["window"])
    origin = _mark(*state["origin"])
    identities, counts = {}, {}
    for name, count, identity in state["sources"]:
        _require(isinstance(name, str) and isinstance(json.loads(identity), dict), "a source")
        identities[name], counts[name] = identity, integer("a source's count", count, 0)

    phases = [_phase(start, how, pairs, identities) for start, how, pairs, _ in state["phases"]]
    openings = [
        {name: integer("a count", n, 0) for name, n in zip(identities, phase[-1], strict=True)}
        for phase in state["phases"]
    ]
    starts = [phase.start for phase in phases]
    _require(bool(starts) and starts == sorted(set(starts)), "phases")
    _require(starts[0] <= origin.planned.start <= mark.planned.start, "origin")
    _require(origin.position <= mark.position, "origin")
    remixed_at = integer("remixed_at", state["remixed_at"], 0, mark.planned.stop)
    _require(remixed_at in starts and starts[-1] <= mark.planned.stop, "phases")
    timeline = Timeline(list(identities), phases, openings)
    timeline.remember(mark.planned.start, counts)

    size = integer("epoch_size", state["epoch_size"])
    start = integer("epoch_start", state["epoch_start"], 0, mark.planned.start)
    epochs = Epochs(size, integer("epoch", state["epoch"], 0), start, start + size)
    budget = None if state["budget"] is None else _budget(*state["budget"])
    seed, shuffle = checked_seed(state["seed"]), checked_shuffle(state["shuffle"])
    return Saved(seed, shuffle, identities, timeline, epochs, budget, remixed_at, origin, mark)


def checked_seed(seed: object) -> int:
    return integer("seed", seed, -(2**63), 2**64 - 1)


def checked_shuffle(shuffle: object) -> Shuffling:
    shuffle = plain(shuffle)
    if isinstance(shuffle, bool):
        return shuffle
    if isinstance(shuffle, str) and shuffle == "local":
        return "local"
    raise ConfigError(f"shuffle must be True, False or 'local', not {shuffle!r}.")


def _mark(position: object, window: Any) -> Mark:
    position = integer("position", position, 0)
    if window is None:
        return Mark(position)
    start, end, taken = window
    start = integer("a window's start", start, 0, position - 1)
    end = integer("a window's end", end, position + 1, min(start + LARGEST_WINDOW, LARGEST))
    _require(1 <= len(taken) <= _MOST_BUDGETS, "a window")
    turns = tuple((_budget(*budget), integer("batches", count, 0)) for *budget, count in taken)
    return Mark(position, Window(start, end, turns))


def _budget(frames: object, *optional: object) -> Budget:
    others = (optional_integer("a budget's setting", value) for value in optional)
    return Budget(integer("frame_budget", frames), *others)


def _phase(start: object, method: object, pairs: Any, names: Mapping[str, str]) -> Phase:
    weights = tuple((name, weight) for name, weight in pairs)
    method = one_of("method", method, METHODS)
    kind = int if method == "even" else float
    _require(all(name in names and type(w) is kind and w > 0 for name, w in weights), "weights")
    _require(len(dict(weights)) == len(weights), "weights")
    _require(0 < math.fsum(weight for _, weight in weights) <= LARGEST, "weights")
    return Phase(integer("a phase's start", start, 0), method, weights)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"impossible values in {what}")
