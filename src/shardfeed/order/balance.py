"""Deals an update's rows to its steps and ranks so that no rank waits long for another.

It uses only integers and stable sorts, so every rank on every machine finds the same deal.
"""

import numpy as np


def balanced(costs: np.ndarray) -> np.ndarray:
    """The flat index of the row for each place in `costs`, which is [updates, steps, ranks, rows].

    Rows are first joined into batches of like cost. Each step then takes the dearest batches that
    are left, so the ranks agree within it, and hands them out so that they agree over the update.
    """
    updates, steps, ranks, rows = costs.shape
    flat, update = costs.reshape(updates, -1), np.arange(updates)[:, None, None]
    batches = _handed_out(flat, steps * ranks).swapaxes(1, 2)
    turns = _handed_out(flat[update, batches].sum(axis=2), ranks)
    order: np.ndarray = batches[update, turns] + update[..., None] * (steps * ranks * rows)
    return order


def _handed_out(costs: np.ndarray, takers: int) -> np.ndarray:
    """The places in each row of `costs`, as [rows, rounds, takers], dearest first.

    In each round, the taker that has the least so far gets the dearest.
    """
    row = np.arange(len(costs))[:, None]
    order = _ranked(costs.max() - costs).reshape(len(costs), -1, takers)
    loads = costs[row, order[:, 0]]
    for turn in order.swapaxes(0, 1)[1:]:
        turn[row, _ranked(loads)] = turn.copy()
        loads += costs[row, turn]
    return order


def _ranked(values: np.ndarray) -> np.ndarray:
    """A stable `argsort` of rows with nothing negative. A sort with the places is quicker."""
    bits = values.shape[1].bit_length()
    if int(values.max()).bit_length() + bits > 63:
        return np.argsort(values, kind="stable")
    return np.sort(values << bits | np.arange(values.shape[1])) & ((1 << bits) - 1)
