"""The rows of ids in MDS and LitData shards, read as `sf.tokens` reads them."""

import itertools
from collections.abc import Iterator

import numpy as np

from shardfeed.formats.tokens import litdata, mds, open_tokens
from shardfeed.formats.tokens.base import NOT_LEARNT, TokenFile
from shardfeed.formats.tokens.look import ReadOptions
from shardfeed.storage.files import File, Store

UNNAMED = "input_ids"  # the column of items that have no names

_ROWS = 256  # that are read at once


def listed_shards(store: Store, folder: str) -> list[str] | None:
    """The shards that a folder's index.json lists, if it is one of these formats'."""
    found = (
        one.manifest.shards(store, folder) for one in (mds.FORMAT, litdata.FORMAT) if one.manifest
    )
    return next((names for names in found if names is not None), None)


def open_container(file: File, column: str | None) -> TokenFile:
    return open_tokens(file, ReadOptions(column=None if column == UNNAMED else column))


def container_rows(file: File, column: str) -> Iterator[tuple[int, dict, int]]:
    """Each row with its number, and the bytes passed. Any mask is given as `labels`."""
    stored = open_container(file, column)
    starts = [*stored.bounds.starts()] if stored.bounds else [[0]]
    edges = np.concatenate([*starts, [stored.num_tokens]]).tolist()
    for first in range(0, len(edges) - 1, _ROWS):
        some = edges[first : first + _ROWS + 1]
        ids, mask = stored.read(some[0], some[-1]), stored.read_mask(some[0], some[-1])
        labels = None if mask is None else np.where(mask, ids.astype(np.int64), NOT_LEARNT)
        passed = file.size * some[-1] // max(edges[-1], 1)
        for number, (start, end) in enumerate(itertools.pairwise(some), first + 1):
            row = slice(start - some[0], end - some[0])
            beside = {} if labels is None else {"labels": labels[row]}
            yield number, {column: ids[row], **beside}, passed
