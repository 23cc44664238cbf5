"""What all checks share: a queue of them, the list of problems, and reading with a checksum."""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal, NamedTuple

from shardfeed._errors import DataError
from shardfeed._progress import progress
from shardfeed.formats.metadata import NAME, Metadata, folder_metadata
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import natural

Kind = Literal[
    "missing",
    "corrupt",
    "checksum",
    "not as listed",
    "id out of range",
    "wrong width",
    "mask",
    "not finite",
    "missing member",
    "bad audio",
]

CHUNK = 8 << 20  # bytes that a check holds at a time
_THREADS = 8  # they wait for a disk or a network, or hash without the GIL


class Problem(NamedTuple):
    """A fault that was found."""

    kind: Kind
    path: str
    message: str


class Audit:
    """Checks are queued first, so that the bar knows its total. Any thread may call the rest."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.largest_id: int | None = None
        self._problems: dict[str, Problem] = {}  # by message, as two checks may meet one fault
        self._checks: dict[Hashable, tuple[str, int, Callable[[], None]]] = {}
        self._metadata: dict[str, Metadata | None] = {}
        self._lock = threading.RLock()
        self._stopped = False
        self._advance: Callable[[int], None] = lambda amount: None

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._problems.values(), key=lambda problem: natural(problem.path))

    def report(self, kind: Kind, path: object, message: str) -> None:
        with self._lock:
            self._problems.setdefault(message, Problem(kind, str(path), message))

    @contextmanager
    def watching(self, path: object, kind: Kind = "corrupt") -> Iterator[None]:
        """A `DataError` ends the block, and is one more problem."""
        try:
            yield
        except DataError as error:
            self.report(kind, path, str(error))

    def count(self, **amounts: int) -> None:
        with self._lock:
            self.counts.update(amounts)

    def saw_id(self, token: int) -> None:
        with self._lock:
            self.largest_id = token if self.largest_id is None else max(self.largest_id, token)

    def is_queued(self, key: Hashable) -> bool:
        return key in self._checks

    def queue(self, key: Hashable, path: str, size: int, check: Callable[[], None]) -> None:
        """Of several checks with one key, the first is run. It will read `size` bytes."""
        self._checks.setdefault(key, (path, size, check))

    def queue_checksum(self, file: File) -> None:
        """For a file that no other check reads through."""
        if (metadata := self.metadata(file.store, file.folder)) and file.name in metadata.files:
            self.queue(file, file.path, file.size, lambda: FileReading(self, file).finish())

    def run(self) -> None:
        def one(path: str, size: int, check: Callable[[], None]) -> None:
            with self.watching(path):
                check()

        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="shardfeed-verify")
        with progress("Verifying", sum(size for _, size, _ in self._checks.values())) as advance:
            self._advance = advance
            try:
                for done in [pool.submit(one, *queued) for queued in self._checks.values()]:
                    done.result()
            finally:
                self._stopped = True
                pool.shutdown(cancel_futures=True)

    def advance(self, size: int) -> None:
        if self._stopped:
            raise CancelledError
        self._advance(size)

    def metadata(self, store: Store, folder: str) -> Metadata | None:
        with self._lock:
            if folder not in self._metadata:
                self._metadata[folder] = None
                with self.watching(f"{folder}/{NAME}"):
                    self._metadata[folder] = folder_metadata(store, folder)
            return self._metadata[folder]


class FileReading:
    """Reads a file once from front to back, and compares it with its recorded checksum."""

    def __init__(self, audit: Audit, file: File) -> None:
        metadata = audit.metadata(file.store, file.folder)
        self._recorded = metadata.files.get(file.name) if metadata else None
        self._audit, self._file = audit, file
        self._hash = hashlib.sha256()
        self._held, self._end = b"", 0  # the latest chunk, and where it ends in the file

    def read(self, offset: int, size: int) -> memoryview | bytes:
        """No call may begin before the end of the one before it."""
        parts = []
        while size:
            while offset >= self._end:
                self._fetch()
            start = offset - (self._end - len(self._held))
            parts.append(memoryview(self._held)[start : start + size])
            offset, size = offset + len(parts[-1]), size - len(parts[-1])
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def finish(self) -> None:
        file, recorded = self._file, self._recorded
        while self._end < file.size:
            self._fetch()
        self._audit.count(files=1, bytes=file.size, checksums=int(recorded is not None))
        if recorded and recorded != (file.size, self._hash.hexdigest()):
            how = f"has {file.size:,} bytes, and had {recorded.size:,}"
            if file.size == recorded.size:
                how = "has another SHA-256 than it had"
            message = f"{file} {how} when it was prepared. Copy it again."
            self._audit.report("checksum", file, message)

    def _fetch(self) -> None:
        # At least a byte, so that reading past the end is an error.
        self._held = self._file.read(self._end, max(1, min(CHUNK, self._file.size - self._end)))
        self._end += len(self._held)
        if self._recorded:
            self._hash.update(self._held)
        self._audit.advance(len(self._held))
