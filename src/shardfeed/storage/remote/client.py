"""Single requests through obstore. Its errors quote URLs and keys, so none gets past here."""

import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError
from shardfeed.storage.remote import relay
from shardfeed.storage.remote.options import environment, store_arguments
from shardfeed.storage.remote.urls import Origin

_STORES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore", "http": "HTTPStore"}
_SECRET_NAME = re.compile("key|secret|token|passw|auth|cookie|sas|credential", re.IGNORECASE)
_STREAM_STEP = 1 << 18  # the most that a broken connection makes us fetch twice

CHANGED = 412
UNTRUSTED = 526

Sink = Callable[[bytes], object]  # takes the pieces of a range in order, and never raises


class Entry(NamedTuple):
    size: int
    version: str  # the ETag without its quotes; else "@" and the modification time


class Failure(NamedTuple):
    """Why a request failed, in words that are safe to show."""

    status: int  # of HTTP; 0 where no whole answer came
    reason: str
    passing: bool  # whether the same request may yet succeed


_clients: "weakref.WeakValueDictionary[str, Client]" = weakref.WeakValueDictionary()


def connect(origin: Origin, options: Mapping[str, Any]) -> "Client":
    """A client, shared with all that use the same settings: each holds a pool of connections."""
    settings = repr([vars(origin), options, environment(origin)])
    client = _clients.get(settings)
    if client is None:
        client = _clients[settings] = Client(origin, options)
    return client


class Client:
    def __init__(self, origin: Origin, options: Mapping[str, Any]) -> None:
        self.origin = origin
        self.options = dict(options)
        self.answered = False  # whether any request has succeeded
        stores = import_extra("obstore.store", "cloud")
        arguments = store_arguments(origin, options)
        secrets = {origin.user, origin.password, origin.query}
        secrets.update(_secrets([arguments, environment(origin)]))
        self._secrets = sorted((one for one in secrets if len(one) > 3), key=len, reverse=True)
        url = origin.url
        if origin.kind == "http" and origin.query:
            url = f"{url}/?{origin.query}"
        try:
            self._store = getattr(stores, _STORES[origin.kind]).from_url(url, **arguments)
            return
        except Exception as error:
            problem = self._scrub(str(error).partition("\n")[0])
        raise ConfigError(
            f"Cannot set up {origin.url}: {problem.rstrip('.')}. Check storage_options, which "
            "takes obstore's names, such as endpoint, region, access_key_id and skip_signature."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return connect, (self.origin, self.options)

    def request(self, verb: str, *arguments: object) -> Any:
        """What the method `_verb` returns, or a `Failure`."""
        if relay.needed():
            result = relay.call(self.request, verb, *arguments)
        else:
            try:
                result = getattr(self, f"_{verb}")(*arguments)
            except Exception as error:
                result = self._failure(error)
        self.answered |= not isinstance(result, Failure)
        return result

    def get(self, key: str, entry: Entry, start: int, stop: int, sink: Sink) -> Failure | None:
        """Pass a range on as it comes. Pieces stay in the core's cache; a whole one would not."""
        failure: Failure | None
        if relay.needed():
            parts, failure = self.request("get_parts", key, entry, start, stop)
            for part in parts:
                sink(part)
        else:
            failure = self.request("get", key, entry, start, stop, sink)
        return failure

    def _head(self, key: str) -> Entry:
        if self.origin.kind != "http":
            return _entry(self._store.head(key))
        try:  # a URL signed for GET refuses HEAD
            answer = self._store.get(key, options={"range": (0, 1)})
        except Exception as error:
            if self._failure(error).status == 416:
                return Entry(0, "@empty")
            raise
        entry = _entry(answer.meta)
        answer.bytes()  # frees the connection for the next request
        return entry

    def _list(self, key: str) -> tuple[dict[str, Entry], list[str]]:
        """A folder's files and folders, by name."""
        listing = self._store.list_with_delimiter(key or None)
        start = len(key) + bool(key)
        files = {meta["path"][start:]: _entry(meta) for meta in listing["objects"]}
        files.pop("", None)  # the object that marks a folder
        return files, [prefix[start:] for prefix in listing["common_prefixes"]]

    def _list_all(self, key: str, most: int) -> dict[str, Entry] | None:
        """All files below a folder, by their paths from it, or None if there are too many."""
        start, files = len(key) + bool(key), {}
        for page in self._store.list(key or None, chunk_size=1000):
            files.update({meta["path"][start:]: _entry(meta) for meta in page})
            if len(files) > most:
                return None
        return files

    def _get(self, key: str, entry: Entry, start: int, stop: int, sink: Sink) -> Failure | None:
        options: dict[str, Any] = {"range": (start, stop)}
        if not entry.version.startswith(("@", "W/")):  # If-Match takes only strong tags
            options["if_match"] = f'"{entry.version}"'
        answer = self._store.get(key, options=options)
        if _entry(answer.meta) != entry:  # some servers ignore If-Match
            return Failure(CHANGED, "it has changed", False)
        for part in answer.stream(_STREAM_STEP):
            start += len(part)
            if start > stop:
                return Failure(200, "the server sent more than was asked for", False)
            sink(part)
        return None if start == stop else Failure(0, "the answer ended early", True)

    def _get_parts(self, *what: Any) -> tuple[list[bytes], Failure | None]:
        parts: list[bytes] = []
        return parts, self.request("get", *what, parts.append)

    def _put(self, key: str, source: Path) -> None:
        self._store.put(key, source, chunk_size=max(8 << 20, source.stat().st_size // 9000))

    def _delete(self, key: str) -> None:
        self._store.delete(key)

    def _failure(self, error: Exception) -> Failure:
        text = str(error)
        summary = text.partition("\n\nDebug source")[0]
        if found := re.search(r"status code: ((\d{3})[A-Za-z ]*)", summary):
            status, code = int(found[2]), re.search(r"<Code>(\w+)</Code>", summary)
            reason = f"the server answered {found[1]}" + (f" ({code[1]})" if code else "")
            return Failure(status, reason, status >= 500 or status in (408, 429))
        if "TimedOut" in text or "timed out" in text:
            return Failure(0, "the request timed out", True)
        if "InvalidCertificate" in text:
            return Failure(UNTRUSTED, "the server's certificate is not trusted", False)
        if "redirect" in summary.lower():
            return Failure(301, "the server sent the request elsewhere", False)
        if "Range request not supported" in summary or "NotPartial" in text:
            return Failure(200, "the server does not serve byte ranges", False)
        cause = re.search(r'message: "([^"]+)"', text)
        reason = summary.partition("\n")[0].rpartition(" - ")[2]
        reason += f" ({cause[1]})" if cause else ""
        mistake = isinstance(error, ValueError | TypeError) or "builder error" in summary
        return Failure(0, self._scrub(reason), not mistake)

    def _scrub(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)


def _entry(meta: Mapping[str, Any]) -> Entry:
    tag = (meta["e_tag"] or "").strip('"')  # listings and headers differ on the quotes
    return Entry(meta["size"], tag or f"@{meta['last_modified'].timestamp():.0f}")


def _secrets(value: object, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and isinstance(value, str):
        yield value
