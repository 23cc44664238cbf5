"""A catalog: what is known of a corpus's token files, as arrays with one entry a file."""

from collections.abc import Sequence

import numpy as np

from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.npy import RowBounds
from shardfeed.formats.tokens.runs import ByteRuns, Runs, offsets
from shardfeed.storage.files import File

KIND = np.dtype(
    [
        ("num_tokens", "<i8"),
        ("width", "<i8"),  # of an id, in bytes
        ("signed", "?"),
        ("mask_width", "<i8"),  # 0 if there is no mask
        ("mask_labels", "?"),  # as `Mask.labels`
        ("indexed", "?"),  # whether the format records where documents start
        ("row_length", "<i8"),  # the length of all its documents, if the format fixes one; else 0
    ]
)


class Catalog:
    """Token files that are not empty, in order."""

    def __init__(self, stored: Sequence[TokenFile]) -> None:
        self._stored = stored
        self.paths = [one.file.path for one in stored]
        self.kinds = np.array([_kind(one) for one in stored], KIND)
        self.edges = offsets(self.kinds["num_tokens"])
        self._first_file = offsets([len(one.sources) for one in stored])
        runs = [one.runs for one in stored]
        first = np.repeat(self._first_file[:-1], [len(one.file) for one in runs])
        _, file, offset, mask_file, mask_offset = map(np.concatenate, zip(*runs, strict=True))
        self._runs = Runs(
            offsets(np.concatenate([np.diff(one.position) for one in runs])),
            file + first,
            offset,
            np.where(mask_file < 0, -1, mask_file + first),
            mask_offset,
        )

    def token_file(self, number: int) -> TokenFile:
        return self._stored[number]

    def format(self, number: int) -> str:
        return self._stored[number].format

    def dtype(self, number: int) -> np.dtype:
        return self._stored[number].dtype

    def files(self, numbers: range) -> list[File]:
        return [file for number in numbers for file in self._stored[number].sources]

    def index_files(self, numbers: range) -> list[File]:
        stored = [self._stored[number] for number in numbers]
        sides = [one.bounds.side_file for one in stored if one.bounds and one.bounds.side_file]
        return [one.file for one in stored] + sides

    def contents(self, numbers: range) -> tuple[list[int], list[str], list[str]]:
        stored = [self._stored[number] for number in numbers]
        return (
            [one.file.size for one in stored],
            [one.dtype.str for one in stored],
            [one.fingerprint for one in stored],
        )

    def byte_runs(
        self, numbers: range, shard: np.ndarray, start: np.ndarray, count: np.ndarray, masked: bool
    ) -> ByteRuns:
        shard = shard + numbers.start
        mask_width = self.kinds["mask_width"][shard] if masked else None
        runs = self._runs.cut(
            self.edges[shard] + start, count, self.kinds["width"][shard], mask_width
        )
        if skipped := self._first_file[numbers.start]:
            mask_file = None if runs.mask_file is None else np.maximum(runs.mask_file - skipped, -1)
            return runs._replace(file=runs.file - skipped, mask_file=mask_file)
        return runs


def _kind(stored: TokenFile) -> tuple[int, ...]:
    return (
        stored.num_tokens,
        stored.dtype.itemsize,
        stored.dtype.kind == "i",
        stored.mask.dtype.itemsize if stored.mask else 0,
        bool(stored.mask and stored.mask.labels),
        stored.bounds is not None,
        stored.bounds.length if isinstance(stored.bounds, RowBounds) else 0,
    )
