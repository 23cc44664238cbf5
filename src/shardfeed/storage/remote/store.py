"""Files in a bucket or on a web server."""

import bisect
import contextlib
import hashlib
import itertools
import random
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardfeed._errors import ConfigError, DataError
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.remote.client import Client, FolderInfo, ObjectInfo, Sink, connect
from shardfeed.storage.remote.failures import CHANGED, FailedRequest
from shardfeed.storage.remote.options import Retries
from shardfeed.storage.remote.urls import Origin, is_odd, key_of

_LOOKS_BEFORE_LISTING = 16  # so many files of one folder are asked for singly
_LONGEST_GUESSED_LISTING = 50_000
_ONE_PAGE = 999  # files that one request lists
_LONGEST_RATE_LIMIT = 900  # seconds; the Hub counts requests over five minutes
_FIRST_CONTACT_RETRIES = 4  # a store that has never answered is more likely misnamed than down
_SHORTEST_WAIT = 0.001  # seconds
_GAP = 1 << 16
_REQUEST = 8 << 20

_jitter = random.SystemRandom()  # leaves the program's own generator alone

_Contents = dict[str, ObjectInfo | None]  # None for a folder


class RemoteStore(Store):
    """It remembers its listings, and so shows a folder as it was when the data was opened."""

    def __init__(
        self, client: Client, found_any: bool = False, spellings: dict[str, str] | None = None
    ) -> None:
        self._client = client
        self._origin = client.origin
        self._retries = Retries.of(client.options)
        self._listings: dict[str, _Contents] = {}
        self._looks: dict[str, tuple[Iterator[int], threading.Event]] = {}
        self._refused: set[str] = set()
        self._found_any = found_any
        self._spellings = spellings or {}  # the true keys of paths that hold "//" or the like

    @classmethod
    def at(cls, origin: Origin, options: Mapping[str, Any] | None) -> "RemoteStore":
        if not isinstance(options, Mapping | None):
            raise ConfigError(f"storage_options must be a dict, not a {type(options).__name__}.")
        return cls(connect(origin, options or {}))

    def __reduce__(self) -> tuple[type, tuple[Client, bool, dict[str, str]]]:
        return RemoteStore, (self._client, self._found_any, self._spellings)

    def stat(self, path: str) -> File | None:
        key = key_of(path)
        entry = self._look(key, path) if key else None
        if entry is None:
            return None
        return File(f"{self._origin.url}/{key}", entry.size, entry.version + self._salt, self)

    def listdir(self, path: str) -> list[str] | None:
        key = key_of(path)
        if not self._client.lists:
            return None
        if key not in self._listings and not self._is_absent(key):
            self._keep(key, self._succeed("list", path, self._spellings.get(key, key)))
        return list(self._listings.get(key, ())) or None

    def glance(self, path: str, looks: int) -> list[str] | None:
        key = key_of(path)
        if self._client.lists and key not in self._listings and looks <= _LOOKS_BEFORE_LISTING:
            self._list_if_short(key, _ONE_PAGE)
            if key not in self._listings:
                return None
        return super().glance(path, looks)

    def hides(self, path: str) -> bool:
        return key_of(path) in self._refused

    def learn_spelling(self, path: str) -> None:
        """List the folders above a path that was written with "//", which its key may hold too."""
        if self._origin.kind == "s3":
            parts = key_of(path).split("/")
            for count in range(len(parts)):
                with contextlib.suppress(DataError):  # listing may be allowed only further down
                    self.listdir("/".join([self._origin.url, *parts[:count]]))

    def read(self, file: File, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        spans: list[list[int]] = []
        for offset, length in sorted((start, size) for start, size in ranges if size):
            if not spans or offset > spans[-1][1] + _GAP:
                spans.append([offset, offset])
            spans[-1][1] = max(spans[-1][1], offset + length)

        def read_part(start: int, stop: int) -> list[bytes]:
            pieces: list[bytes] = []
            self.get(file, start, stop, pieces.append)
            return pieces

        def read_span(span: list[int]) -> bytes:
            starts = range(span[0], span[1], _REQUEST)
            parts = for_each(lambda at: read_part(at, min(at + _REQUEST, span[1])), starts)
            return b"".join(itertools.chain(*parts))

        data, starts = for_each(read_span, spans), [start for start, _ in spans]

        def cut(offset: int, length: int) -> bytes:
            span = bisect.bisect_right(starts, offset) - 1
            return data[span][offset - starts[span] : offset - starts[span] + length]

        return [cut(offset, length) if length else b"" for offset, length in ranges]

    def get(
        self, file: File, start: int, stop: int, sink: Sink, end: threading.Event | None = None
    ) -> None:
        """One range, in one request unless that fails. Setting `end` stops the retries."""
        key = key_of(file.path)
        key = self._spellings.get(key, key)
        entry = ObjectInfo(file.size, file.version.removesuffix(self._salt))

        def take(piece: bytes) -> None:
            nonlocal start
            sink(piece)
            start += len(piece)

        for attempt in self._attempts(end):
            result = self._client.get(key, entry, start, stop, take)
            if result is None or start == stop:
                return
            if result.status in (CHANGED, 404, 416):
                how = "deleted" if result.status == 404 else "replaced"
                raise DataError(
                    f"{file} was {how} after it was opened. Restore it, or open the data again."
                )
            error = result.error(f"read {file} from byte {start:,}", attempt)
            if not result.temporary:
                break
        raise error

    def write(self, path: str, source: Path) -> None:
        self._listings.clear()
        self._succeed("put", path, key_of(path), source)

    def remove(self, path: str) -> None:
        self._listings.clear()
        self._succeed("delete", path, key_of(path))

    def why_missing(self) -> str:
        if self._client.lists:
            return ""
        return " A web server lists no folders: name each file, or a range such as {000..127}."

    @property
    def _salt(self) -> str:
        """Tells apart files that differ only in their query, which a path leaves out."""
        names = [part.partition("=")[0].lower() for part in self._origin.query.split("&")]
        if not self._origin.query or any("sig" in name or "token" in name for name in names):
            return ""
        return "#" + hashlib.blake2b(self._origin.query.encode(), digest_size=4).hexdigest()

    def _look(self, key: str, path: str) -> ObjectInfo | None:
        folder, _, name = key.rpartition("/")
        web = not self._client.lists
        if self._is_absent(key):
            return None
        if is_odd(self._spellings.get(folder, "")):
            self.listdir(path.rpartition("/")[0])
        elif folder not in self._listings and not web:
            self._list_if_busy(folder)
        if (listing := self._listings.get(folder)) is not None:
            listed = listing.get(name)
            if listed is None or listed.version:
                return listed
        result, attempts = self._try("head", key)
        if not isinstance(result, FailedRequest):
            entry: ObjectInfo = result
            self._found_any = True
            return entry if entry.size or self.listdir(path) is None else None
        # Signed URLs and public buckets answer 403 for a side file that is not there.
        if result.status == 403 and web and self._found_any:
            self._refused.add(key)
            return None
        if result.status == 404:
            return None
        raise result.error(f"open {path}", attempts)

    def _is_absent(self, key: str) -> bool:
        """Whether the listing of some folder above it rules `key` out."""
        while key:
            key, _, name = key.rpartition("/")
            if (listing := self._listings.get(key)) is not None:
                return name not in listing
        return False

    def _list_if_busy(self, folder: str) -> None:
        """One request lists a thousand files. It is a guess, so it may fail or be given up."""
        looks, listed = self._looks.setdefault(folder, (itertools.count(), threading.Event()))
        look = next(looks)
        if look > _LOOKS_BEFORE_LISTING:
            listed.wait(5)
        if look == _LOOKS_BEFORE_LISTING:
            self._list_if_short(folder, _LONGEST_GUESSED_LISTING)
            listed.set()

    def _list_if_short(self, folder: str, most: int) -> None:
        if isinstance(found := self._client.request("list_all", folder, most), FolderInfo):
            self._keep(folder, found)

    def _keep(self, folder: str, found: FolderInfo) -> None:
        files, folders = found.files, dict.fromkeys(found.folders)
        self._found_any |= bool(files)
        self._spellings |= {f"{folder}/{n}".lstrip("/"): key for n, key in found.spellings.items()}
        # Azure lists a folder as an empty file too.
        kept = {name: one for name, one in files.items() if one.size or name not in folders}
        self._listings[folder] = folders | kept

    def _succeed(self, verb: str, path: str, *arguments: object) -> Any:
        result, attempts = self._try(verb, *arguments)
        if isinstance(result, FailedRequest):
            raise result.error(f"{'write' if verb == 'put' else verb} {path}", attempts)
        return result

    def _try(self, verb: str, *arguments: object) -> tuple[Any, int]:
        for attempt in self._attempts():
            result = self._client.request(verb, *arguments)
            if not isinstance(result, FailedRequest) or not result.temporary:
                break
            unproven = not (self._client.answered or self._found_any) and self._retries.is_default
            if unproven and result.status in (0, 400) and attempt > _FIRST_CONTACT_RETRIES:
                break
        return result, attempt

    def _attempts(self, end: threading.Event | None = None) -> Iterator[int]:
        """Count from 1, waiting ever longer in between, until either bound is reached."""
        retries, wait = self._retries, self._retries.first_wait
        deadline = time.monotonic() + retries.total
        last_deadline = deadline + _LONGEST_RATE_LIMIT
        yield 1
        for attempt in itertools.count(2):
            pause = max(0.0, self._client.paused_until - time.monotonic())
            if retries.is_default and pause:  # a rate limit that will end is no outage
                deadline = max(deadline, min(time.monotonic() + pause + 1, last_deadline))
            left = deadline - time.monotonic()
            if left <= 0 or (retries.count is not None and attempt > retries.count + 1):
                return
            wait = min(wait, retries.longest_wait)
            if (end or threading.Event()).wait(min(left, pause + wait * _jitter.uniform(0.5, 1))):
                return
            yield attempt
            wait = max(wait * retries.base, _SHORTEST_WAIT)
