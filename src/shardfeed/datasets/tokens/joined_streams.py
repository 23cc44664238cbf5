"""The streams of a mix, with their shards and files numbered through all of them."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from shardfeed.datasets.batches import groups_of
from shardfeed.datasets.tokens.shards import Stream
from shardfeed.formats.tokens.runs import offsets


class JoinedStreams:
    """Several streams as one list of shards. It has a `Stream`'s `byte_runs`."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams
        self._first_shard = offsets([len(stream.paths) for stream in streams])
        self._first_file = offsets([len(stream.files) for stream in streams])
        self.paths = list(chain.from_iterable(stream.paths for stream in streams))
        self.files = list(chain.from_iterable(stream.files for stream in streams))
        self.kinds = np.concatenate([stream.kinds for stream in streams])

    def byte_runs(self, shard, start, count):  # type: ignore[no-untyped-def]
        if len(self._streams) == 1 or not len(shard):
            return self._streams[0].byte_runs(shard, start, count)
        parts = []
        for i, pieces in groups_of(np.searchsorted(self._first_shard, shard, "right") - 1):
            own = shard[pieces] - self._first_shard[i]
            runs = self._streams[i].byte_runs(own, start[pieces], count[pieces])
            first, none = self._first_file[i], np.full(len(runs.file), -1)
            masks = (none, none) if runs.mask_file is None else (runs.mask_file, runs.mask_offset)
            mask_file = np.where(masks[0] < 0, -1, masks[0] + first)
            piece = np.repeat(pieces, np.diff(runs.first))
            parts.append((piece, runs.tokens, runs.file + first, runs.offset, mask_file, masks[1]))
        piece, *columns = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(piece, kind="stable")
        return type(runs)(offsets(np.bincount(piece)), *(column[order] for column in columns))
