"""Lowers weights so that no source is drawn more often than it may be.

The result is part of the stored order. It uses only arithmetic that IEEE 754 fixes to the last
bit, and adds in a fixed order, so it is the same on every machine.
"""

from collections.abc import Sequence

import numpy as np

from shardfeed import _native
from shardfeed.order.blends import lags_after

_MOST_ROUNDS = 300
_CLOSE_ENOUGH = 1e-12
_WHOLE_WEIGHT = 2.0**50  # what a phase's lowered weights add up to
_LEAST_FACTOR = 1e-100  # keeps an unfillable run from dividing by 0


class UnfillableError(Exception):
    """The sources' caps leave too few samples for some phase."""


def lowered(weights: np.ndarray, lengths: Sequence[float], room: Sequence[float]) -> np.ndarray:
    """How many samples each source is due in each phase, as [phases, sources].

    Row i adds up to `lengths[i]`, and column j to at most `room[j]` if that can be. Each source's
    weight is multiplied by one factor in all phases, which is 1 unless it uses up its room.
    """
    weights = weights * (np.array(room) > 0) * (np.array(lengths) > 0)[:, None]
    used = np.flatnonzero(lengths)
    if not weights[used].any(axis=1).all():
        raise UnfillableError
    due = np.zeros(weights.shape)
    if len(used):
        due[used] = _fitted(weights[used], np.array(lengths, float)[used], np.array(room, float))
    return due


def whole_run(weights: np.ndarray, lengths: Sequence[float], room: Sequence[float]) -> np.ndarray:
    """`lowered` in whole samples, for a run of one phase."""
    [due], [length] = lowered(weights, lengths, room), lengths
    ends = np.cumsum(due)
    whole = np.minimum(np.rint(ends / (ends[-1] or 1) * length).astype(np.int64), length)
    given: np.ndarray = np.diff(np.where(ends == ends[-1], length, whole), prepend=0)[None]
    _move_excess(given, (weights > 0) & (np.array(room) > 0), np.array(room, np.int64))
    return given


def quotas(
    due: np.ndarray, lengths: Sequence[int], room: Sequence[int], lags: Sequence[int]
) -> tuple[list[list[int]], list[list[int]]]:
    """Each phase's weights and whole samples, from `lowered`, for sources that open with lags."""
    weights = np.ceil(due / np.array(lengths, float)[:, None] * _WHOLE_WEIGHT).astype(np.int64)
    given = np.zeros_like(weights)
    for row, own, length in zip(weights, given, lengths, strict=True):
        own[:] = _native.share_out(row, np.array(lags, np.int64), (row > 0) * length, length, own)
        lags = lags_after(row.tolist(), lags, own.tolist())
    _move_excess(given, weights > 0, np.array(room, np.int64))
    return weights.tolist(), given.tolist()


def _fitted(weights: np.ndarray, lengths: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Scale columns to fit their room and rows to their lengths, in turn, until both hold."""
    factors = np.ones(len(room))
    for _ in range(_MOST_ROUNDS):
        unlowered = weights * (lengths / _sums(weights * factors, 1))[:, None]
        previous, factors = factors, _factors(_sums(unlowered, 0), room, _sums(lengths, 0))
        if np.all(np.abs(factors - previous) <= _CLOSE_ENOUGH * factors):
            break
    weights = weights * factors
    return weights * (lengths / _sums(weights, 1))[:, None]


def _factors(demand: np.ndarray, room: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Share out `total` in proportion to `demand`, filling the tightest sources first."""
    active = np.flatnonzero(demand)
    fits = room[active] / demand[active]
    order = active[np.argsort(fits, kind="stable")]
    filled = np.concatenate([[0], np.cumsum(room[order])[:-1]])
    levels = (total - filled) / np.cumsum(demand[order][::-1])[::-1]
    level = levels[np.argmax(np.append((levels <= np.sort(fits))[:-1], True))]
    factors = np.ones(len(room))
    factors[active] = np.clip(fits / max(level, _LEAST_FACTOR), _LEAST_FACTOR, 1)
    return factors


def _move_excess(given: np.ndarray, allowed: np.ndarray, room: np.ndarray) -> None:
    """Pass on to others whatever exceeds a source's room, as rounding alone may cause."""
    spare = room - given.sum(axis=0)
    for source in np.flatnonzero(spare < 0).tolist():
        while spare[source] < 0:
            moves = _way_out(source, given, allowed, spare)
            taker = moves[-1][2]
            amount = min(-spare[source], spare[taker], *(given[move[:2]] for move in moves))
            for phase, giver, receiver in moves:
                given[phase, giver] -= amount
                given[phase, receiver] += amount
            spare[source] += amount
            spare[taker] -= amount


def _way_out(
    source: int, given: np.ndarray, allowed: np.ndarray, spare: np.ndarray
) -> list[tuple[int, int, int]]:
    """The shortest chain of (phase, giver, receiver) from `source` to one with room to spare."""
    ways: dict[int, list[tuple[int, int, int]]] = {source: []}
    queue, unseen = [source], np.ones(len(given), bool)
    for giver in queue:
        for phase in np.flatnonzero(unseen & (given[:, giver] > 0)).tolist():
            unseen[phase] = False
            for receiver in np.flatnonzero(allowed[phase]).tolist():
                if receiver not in ways:
                    ways[receiver] = [*ways[giver], (phase, giver, receiver)]
                    if spare[receiver] > 0:
                        return ways[receiver]
                    queue.append(receiver)
    raise UnfillableError


def _sums(values: np.ndarray, axis: int) -> np.ndarray:
    """Sums from first to last. `np.sum` chooses its own order, and so its own rounding."""
    return np.cumsum(values, axis).take(-1, axis)
