"""Files that only one chunk of batches names: too many for a `FileSet`, and of unknown size."""

import functools
from collections import deque
from typing import NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed.storage.files import TO_THE_END, Ahead, Extents, File, LooseFile, for_each
from shardfeed.storage.local import LocalStore
from shardfeed.storage.requests import Request, Requests

_CHUNKS_AHEAD = 8
_FILES_AHEAD = 512  # at most, in the chunks after the next

_Wanted = tuple[File | LooseFile, int, int]  # a file, and the offset and size of a range in it


class Opened(NamedTuple):
    """What a kernel needs in order to read one range of a loose file."""

    path: str
    file_size: int
    mtime_ns: int
    size: int  # of the range
    data: bytes | None  # None where the kernel reads the file itself


class LooseReader:
    """Looks local files up, and fetches others ahead."""

    def __init__(self, first: int) -> None:
        self._first = first  # the number by which extents name their first loose file
        self._queue = Requests()
        self._sent: deque[dict[_Wanted, Request[Opened]]] = deque()  # for each coming chunk

    def close(self) -> None:
        self._queue.close()

    def open(self, extents: Extents, ahead: Ahead) -> list[Opened]:
        """One entry for each range of a loose file, in order."""
        wanted = self._wanted(extents)
        early = self._sent.popleft() if self._sent else {}
        # A request that failed long before its use deserves another try.
        requests = {one: request for one, request in early.items() if not request.error}
        requests |= self._send([one for one in wanted if one not in requests], urgent=True)
        if requests:
            self._look_ahead(ahead)
        local = [one for one in wanted if one not in requests]
        found = dict(zip(local, for_each(lambda one: _look_up(*one), local), strict=True))
        return [found.get(one) or self._queue.wait(requests[one]) for one in wanted]

    def _wanted(self, extents: Extents) -> list[_Wanted]:
        if not extents.loose:
            return []
        ranges = np.column_stack(extents[:3])[extents.file >= self._first].tolist()
        return [(extents.loose[file - self._first], offset, size) for file, offset, size in ranges]

    def _look_ahead(self, ahead: Ahead) -> None:
        while len(self._sent) < _CHUNKS_AHEAD and sum(map(len, self._sent)) < _FILES_AHEAD:
            if (extents := ahead(len(self._sent) + 1)) is None:
                return
            self._sent.append(self._send(self._wanted(extents), urgent=False))

    def _send(self, wanted: list[_Wanted], urgent: bool) -> dict[_Wanted, Request[Opened]]:
        remote = [one for one in wanted if not isinstance(one[0].store, LocalStore)]
        requests = {one: Request(functools.partial(_fetch, *one)) for one in remote}
        if requests:
            self._queue.submit(requests.values(), urgent)
        return requests


def _look_up(loose: File | LooseFile, offset: int, size: int) -> Opened:
    """A file that is missing or too short fails when it is read, and so at its own step."""
    file = loose if isinstance(loose, File) else loose.store.stat(loose.path)
    if size == TO_THE_END:
        size = max(0, file.size - offset) if file else 0
    if file is None or file.size < offset + size:
        return Opened(loose.path, offset + size, -1, size, None)
    return Opened(file.path, file.size, int(file.version), size, None)


def _fetch(loose: File | LooseFile, offset: int, size: int) -> Opened:
    file = loose if isinstance(loose, File) else loose.store.stat(loose.path)
    if file is None and size in (0, TO_THE_END):  # audio, whose decoder reports it as a bad sample
        return Opened(loose.path, offset, 0, 0, b"")
    if file is None:
        raise DataError(
            f"{loose.path} is missing. Restore it, or pass skip_missing=True to leave out and "
            "count such rows."
        )
    data = file.read(offset, None if size == TO_THE_END else size)
    return Opened(file.path, file.size, 0, len(data), data)
