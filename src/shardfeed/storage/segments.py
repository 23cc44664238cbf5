"""Remote and decoded data on the local disk, shared by a node's processes, within a limit.

A segment is a file `<cell>/<start>-<stop>-<checksum>`. A cell is a fixed stretch of one version of
one remote file, which keeps listings short, or one unit of a decoded file. While a segment is made
it is `<start>-<stop>-<random>.part`, locked by its writer, so that others wait for it and do not
make it too. Where locks do not reach all writers, each still has a file of its own.

A segment's modification time says when it may be evicted: readers set it ahead while they still
need the segment. The ledger holds the bytes in use, or more. Locks die with their process, so a
`kill -9` leaves nothing that the next eviction does not put right.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import xxhash

from shardfeed._errors import warn
from shardfeed.storage.cache import cache_limit, digest, names_in, private_folder
from shardfeed.storage.files import File
from shardfeed.storage.locks import is_locked, lock, unlock

CELL = 16 << 20  # no segment crosses a multiple of this
LEASE = 600  # seconds for which a needed segment is safe from eviction
_SMALLEST = 1 << 16  # millions of smaller files would cost more than they save
_BLOCK = 4096
_WRITE = 1 << 19  # aligned writes give the page cache large pages, which map twice as fast
_SPARE = 1 << 29  # of the disk is never taken: checkpoints need it more
_PATIENCE = 20  # seconds to wait for a segment that another process is fetching
_NAME = re.compile(r"([0-9]+)-([0-9]+)-[0-9a-f]{16}(\.part)?")

_warned: set[str] = set()
_trusted: set[str] = set()  # the segments that this process has written or checked

Fetch = Callable[[int, int, Callable[[bytes], object]], None]  # passes a range on, piece by piece


class Segment(NamedTuple):
    """The bytes of a file from `start` to `stop`."""

    start: int
    stop: int
    source: str | bytes  # a path in the cache, or the bytes themselves


class Segments:
    """This node's cache of segments."""

    def __init__(self) -> None:
        self.folder = str(private_folder("data"))
        self.limit = cache_limit()
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        self.share = self.limit // max(1, int(ranks) if ranks.isdigit() else 1)  # of one rank
        self.trouble = ""  # why the disk cannot be used, if it cannot
        self._full_until = 0.0

    def obtain(self, file: File, start: int, stop: int, fetch: Fetch) -> list[Segment]:
        """Segments that cover a range within one cell, in order. Only what is absent is fetched."""
        cell = f"{self.folder}/{digest(ascii(file))}-{start // CELL}"
        return self._obtain(cell, start, stop, fetch, _SMALLEST)

    def obtain_whole(self, key: str, size: int, make: Callable[[], bytes]) -> str | bytes:
        """The source of the one segment that holds the `size` bytes known by `key`."""

        def fetch(start: int, stop: int, sink: Callable[[bytes], object]) -> None:
            sink(make())

        return self._obtain(f"{self.folder}/{digest(key)}", 0, size, fetch, smallest=0)[0].source

    def _obtain(
        self, cell: str, start: int, stop: int, fetch: Fetch, smallest: int
    ) -> list[Segment]:
        if not self.limit:
            return [in_memory(start, stop, fetch)]
        deadline, pause = time.monotonic() + _PATIENCE, 0.002
        while True:
            found, start_missing, stop_missing = _cover(cell, start, stop)
            if start_missing == stop_missing:
                return found
            missing = start_missing, stop_missing
            try:
                small = stop_missing - start_missing < smallest
                new = in_memory(*missing, fetch) if small else self._add(cell, *missing, fetch)
            except BlockingIOError:
                if time.monotonic() < deadline:
                    time.sleep(pause)
                    pause = min(2 * pause, 0.05)
                    continue
                new = in_memory(*missing, fetch)
            before = [one for one in found if one.stop <= start_missing]
            return [*before, new, *(one for one in found if one.start >= stop_missing)]

    def report(self) -> None:
        """Warn, once a process, if the disk cannot be used."""
        if self.trouble and self.folder not in _warned:
            _warned.add(self.folder)
            warn(
                f"Cannot cache data in {self.folder}: {self.trouble}. It is held in memory "
                "until used. Make room, or set SHARDFEED_CACHE to another folder."
            )

    def size(self) -> int:
        """The bytes that count against the limit."""
        return sum(cost for _, cost, _ in self._scan())

    def clear(self) -> None:
        """Readers that were counting on a segment fetch it again."""
        if os.path.isdir(self.folder):
            with self._ledger() as ledger:
                _write_count(ledger, self._evict(0, leased_too=True))

    def _add(self, cell: str, start: int, stop: int, fetch: Fetch) -> Segment:
        """Raises `BlockingIOError` if another is fetching this range, or just has."""
        part, out = f"{cell}/{start}-{stop}-{secrets.token_hex(8)}.part", None
        try:
            out = self._claim(part, stop - start)
        except BlockingIOError:
            raise
        except OSError as error:
            self.trouble = error.strerror or str(error)
        if out is None:
            return in_memory(start, stop, fetch)
        try:
            path = f"{cell}/{start}-{stop}-{_write(out, start, stop, fetch)}"
            lease(part)
            os.rename(part, path)
            _trust(path)
            return Segment(start, stop, path)
        except OSError as error:
            if error.errno != errno.ENOENT:  # which only means that the cache was cleared
                self.trouble = error.strerror or str(error)
                self._full_until = time.monotonic() + _PATIENCE
        finally:
            remove(part)
            unlock(out)
        return in_memory(start, stop, fetch)

    def _claim(self, part: str, size: int) -> BinaryIO | None:
        """Make room for a segment and lock its unfinished file. None if there is no room."""
        cost = _cost(size)
        if time.monotonic() < self._full_until or cost > self.limit:
            return None
        cell, name = os.path.split(part)
        with self._ledger() as ledger:
            for other in names_in(cell):
                if other.rpartition("-")[0] == name.rpartition("-")[0]:
                    path = f"{cell}/{other}"
                    # A part that has vanished since the listing was renamed: its writer finished.
                    if not other.endswith(".part") or is_locked(path) or not os.path.exists(path):
                        raise BlockingIOError
                    remove(path)  # its writer has died
            count = os.pread(ledger.fileno(), 32, 0)
            used = int(count) if count.strip().isdigit() else self.size()
            room = min(self.limit, used + shutil.disk_usage(self.folder).free - _SPARE)
            if used + cost > room:
                began = time.monotonic()
                used = self._evict(room - max(cost, room // 10))
                if used + cost > room:
                    self._full_until = began + 10 * (time.monotonic() - began)
                    self.trouble = self.trouble if room == self.limit else "the disk is full"
                    _write_count(ledger, used)
                    return None
            _write_count(ledger, used + cost)
            os.makedirs(cell, 0o700, exist_ok=True)
            return lock(part, fcntl.LOCK_EX | fcntl.LOCK_NB)

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[BinaryIO]:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        ledger = lock(f"{self.folder}/ledger", fcntl.LOCK_EX)
        try:
            yield ledger
        finally:
            unlock(ledger)

    def _evict(self, target: int, leased_too: bool = False) -> int:
        """Remove what has been idle longest, down to `target` bytes. Returns what is left."""
        now, segments = time.time(), sorted(self._scan())
        used = sum(cost for _, cost, _ in segments)
        for free_from, cost, path in segments:
            if path.endswith("part"):
                goes = not is_locked(path)
            else:
                goes = used > target and (leased_too or not now < free_from <= now + LEASE + 60)
            if goes and remove(path):
                used -= cost
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.dirname(path))
        return used

    def _scan(self) -> Iterator[tuple[float, int, str]]:
        """Each segment's time, cost and path. Writers may rename theirs meanwhile."""
        for cell in names_in(self.folder):
            for name in names_in(f"{self.folder}/{cell}"):
                if match := _NAME.fullmatch(name):
                    path, free_from = f"{self.folder}/{cell}/{name}", 0.0
                    with contextlib.suppress(OSError):
                        free_from = os.stat(path).st_mtime
                    yield free_from, _cost(int(match[2]) - int(match[1])), path


def _write(out: BinaryIO, start: int, stop: int, fetch: Fetch) -> str:
    """Fetch a range into a file, and return its checksum. `fetch` must not see an error."""
    checksum, errors = xxhash.xxh3_64(), list[OSError]()
    waiting: list[memoryview] = []

    def add(data: bytes) -> None:
        checksum.update(rest := memoryview(data))
        if (size := sum(map(len, waiting)) + len(rest)) >= _WRITE:
            cut = len(rest) - size % _WRITE
            waiting.append(rest[:cut])
            rest = rest[cut:]
            flush()
        waiting.append(rest)

    def flush() -> None:
        try:
            done = os.writev(out.fileno(), waiting)
            for piece in waiting:  # after a short write, the next says what is wrong
                while done < len(piece):
                    done += os.write(out.fileno(), piece[done:])
                done -= len(piece)
        except OSError as error:
            errors.append(error)
        waiting.clear()

    fetch(start, stop, add)
    if waiting:
        flush()
    if errors:
        raise errors[0]
    return checksum.hexdigest()


def _adopt(segment: Segment) -> bool:
    """Check a segment, as a power cut can leave a finished name on holes, and lease it."""
    path, size = str(segment.source), segment.stop - segment.start
    if path not in _trusted:
        checksum = xxhash.xxh3_64()
        try:
            with open(path, "rb", buffering=0) as stream:
                while piece := stream.read(1 << 18):
                    checksum.update(piece)
                whole = stream.tell() == size and path.endswith(checksum.hexdigest())
        except OSError:
            return False
        if not whole:
            remove(path)
            return False
        _trust(path)
    lease(path)
    return True


def _trust(path: str) -> None:
    if len(_trusted) > 50_000:
        _trusted.clear()
    _trusted.add(path)


def lease(path: str, seconds: float = LEASE) -> None:
    """Keep a segment from eviction for so long; 0 gives it up."""
    until = time.time() + seconds
    with contextlib.suppress(OSError):
        os.utime(path, (until, until))


def remove(path: str) -> bool:
    _trusted.discard(path)
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


def in_memory(start: int, stop: int, fetch: Fetch) -> Segment:
    pieces: list[bytes] = []
    fetch(start, stop, pieces.append)
    return Segment(start, stop, b"".join(pieces))


def _cover(cell: str, start: int, stop: int) -> tuple[list[Segment], int, int]:
    """Good segments that cover a range from its two ends, and the range left between them."""
    named = [(_NAME.fullmatch(name), f"{cell}/{name}") for name in names_in(cell)]
    known = [Segment(int(m[1]), int(m[2]), path) for m, path in named if m and not m[3]]
    head: list[Segment] = []
    tail: list[Segment] = []
    for one in sorted(known, key=lambda one: (one.start, -one.stop)):
        if one.start <= start < min(one.stop, stop) and _adopt(one):
            head.append(one)
            start = min(one.stop, stop)
    for one in sorted(known, key=lambda one: (-one.stop, one.start)):
        if max(one.start, start) < stop <= one.stop and _adopt(one):
            tail.insert(0, one)
            stop = max(one.start, start)
    return head + tail, start, stop


def _cost(size: int) -> int:
    """Whole blocks, and one more for the cell's folder."""
    return -(-size // _BLOCK) * _BLOCK + _BLOCK


def _write_count(ledger: BinaryIO, count: int) -> None:
    os.pwrite(ledger.fileno(), b"%20d" % count, 0)
