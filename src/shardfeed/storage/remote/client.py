"""Single requests through obstore. Its errors quote URLs and keys, so none gets past here."""

import contextlib
import functools
import importlib.util
import pickle
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed._checks import import_extra
from shardfeed._errors import ConfigError
from shardfeed._processes import dumps
from shardfeed.storage.remote import hub, relay, urls
from shardfeed.storage.remote.boto import BotoBucket, ProfileCredentials, boto_failure
from shardfeed.storage.remote.failures import CHANGED, EXPIRED, ODD_KEY, FailedRequest, classify
from shardfeed.storage.remote.options import Retries, StoreSettings, environment, with_profile
from shardfeed.storage.remote.urls import Origin

_STORES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_SECRET_NAME = re.compile("key|secret|token|passw|auth|cookie|sas|credential", re.IGNORECASE)
_STREAM_STEP = 1 << 18  # the most that a broken connection makes us fetch twice
_RETRIES_OF_A_PART = 4
_HAS_CHANGED = FailedRequest(CHANGED, "it has changed", False)

Sink = Callable[[bytes], object]  # takes the pieces of a range in order, and never raises


class ObjectInfo(NamedTuple):
    """What a store says of one object."""

    size: int
    version: str  # the ETag without its quotes; else "@" and the modification time; "" if unknown


class FolderInfo(NamedTuple):
    """What a store says of one folder."""

    files: dict[str, ObjectInfo]
    folders: list[str]
    spellings: dict[str, str]  # the true key of each name whose key obstore cannot represent


_clients: "weakref.WeakValueDictionary[str, Client]" = weakref.WeakValueDictionary()


def connect(origin: Origin, options: Mapping[str, Any]) -> "Client":
    """A client, shared with all that use the same settings: each holds a pool of connections."""
    settings = repr([vars(origin), options, environment(origin)])
    client = _clients.get(settings)
    if client is None:
        kind = {"s3": S3Client, "http": WebClient, "hf": HubClient}.get(origin.kind, Client)
        client = _clients[settings] = kind(origin, options)
    return client


class Client:
    """The requests to one bucket."""

    lists = True  # whether folders can be listed
    _sends_if_match = True

    def __init__(self, origin: Origin, options: Mapping[str, Any]) -> None:
        self.origin = origin
        self._given = options  # kept, as `connect` knows a provider by its address
        self.options = with_profile(origin, options)
        self.answered = False  # whether any request has succeeded
        self.paused_until = 0.0  # by `time.monotonic`, if the server has named a time to come back
        self._settings = StoreSettings(origin, self.options)
        secrets = {origin.user, origin.password, origin.query}
        secrets.update(_secrets([self._settings.arguments, environment(origin)]))
        self._secrets = sorted((one for one in secrets if len(one) > 3), key=len, reverse=True)
        self._store = self._make_store()

    def __reduce__(self) -> tuple[Any, ...]:
        return connect, (self.origin, self.options)

    def request(self, verb: str, *arguments: object) -> Any:
        """What the method `_verb` returns, or a `FailedRequest`."""
        if relay.needed():
            result = relay.request(self._pickled, verb, *arguments)
        else:
            try:
                result = getattr(self, f"_{verb}")(*arguments)
            except Exception as error:
                result = self._failure(error)
        if not isinstance(result, FailedRequest):
            self.answered = True
        elif result.pause:
            self.paused_until = time.monotonic() + result.pause
        return result

    def get(
        self, key: str, info: ObjectInfo, start: int, stop: int, sink: Sink
    ) -> FailedRequest | None:
        """Pass a range on as it comes. Pieces stay in the core's cache; a whole one would not."""
        failure: FailedRequest | None
        if relay.needed():
            parts, failure = self.request("get_parts", key, info, start, stop)
            for part in parts:
                sink(part)
        else:
            failure = self.request("get", key, info, start, stop, sink)
        return failure

    @functools.cached_property
    def _pickled(self) -> bytes:
        with contextlib.suppress(TypeError, pickle.PicklingError):
            return dumps(self)
        raise ConfigError(
            "A forked process cannot use these storage_options, as they cannot be pickled. Give a "
            "credential provider that can be, or the name of an AWS profile."
        )

    def _make_store(self, url: str = "", retries: int = 0, **client_options: object) -> Any:
        arguments = self._settings.arguments | {"retry_config": {"max_retries": retries}}
        arguments["client_options"] = arguments["client_options"] | client_options
        stores = import_extra("obstore.store", "cloud")
        kind = getattr(stores, _STORES.get(self.origin.kind, "HTTPStore"))
        try:
            with self._settings.overridden_variables_hidden():
                return kind.from_url(url or self._settings.url(), **arguments)
        except Exception as error:
            problem = self._scrub(str(error).partition("\n")[0])
        raise ConfigError(
            f"Cannot set up {self.origin.url}: {problem.rstrip('.')}. Check storage_options, which "
            "takes obstore's names, such as endpoint, region, access_key_id and skip_signature."
        )

    # A listing or an upload is many requests. obstore repeats one that fails, where we could only
    # begin again.

    @functools.cached_property
    def _lister(self) -> Any:
        return self._make_store(retries=self._retries_of_a_part)

    @functools.cached_property
    def _uploader(self) -> Any:
        """A server is silent while it receives, so silence is no fault here."""
        whole = self._settings.arguments["client_options"]["timeout"]
        return self._make_store(retries=self._retries_of_a_part, read_timeout=whole)

    @property
    def _retries_of_a_part(self) -> int:
        count = Retries.of(self.options).count
        return _RETRIES_OF_A_PART if count is None else min(count, _RETRIES_OF_A_PART)

    def _head(self, key: str) -> ObjectInfo | FailedRequest:
        return _info(self._store.head(key))

    def _list(self, key: str) -> FolderInfo | FailedRequest:
        listing = self._lister.list_with_delimiter(key or None)
        start = len(key) + bool(key)
        files = {meta["path"][start:]: _info(meta) for meta in listing["objects"]}
        files.pop("", None)  # the object that marks a folder
        return FolderInfo(files, [prefix[start:] for prefix in listing["common_prefixes"]], {})

    def _list_all(self, key: str, most: int) -> FolderInfo | None:
        """As `_list`, but None if more than `most` files lie below the folder."""
        start, below = len(key) + bool(key), {}
        for page in self._store.list(key or None, chunk_size=1000):
            below.update({meta["path"][start:]: _info(meta) for meta in page})
            if len(below) > most:
                return None
        files = {name: info for name, info in below.items() if name and "/" not in name}
        return FolderInfo(files, [path.partition("/")[0] for path in below if "/" in path], {})

    def _download(self, key: str, options: Mapping[str, Any]) -> Any:
        return self._store.get(key, options=options)

    def _pieces(self, key: str, info: ObjectInfo, start: int, stop: int) -> Iterable[bytes] | None:
        """None if the object has changed."""
        options: dict[str, Any] = {"range": (start, stop)}
        if self._sends_if_match and not info.version.startswith(("@", "W/")):  # only strong tags
            options["if_match"] = f'"{info.version}"'
        answer = self._download(key, options)
        # Some servers ignore If-Match.
        return answer.stream(_STREAM_STEP) if _info(answer.meta) == info else None

    def _get(
        self, key: str, info: ObjectInfo, start: int, stop: int, sink: Sink
    ) -> FailedRequest | None:
        pieces = self._pieces(key, info, start, stop)
        if pieces is None:
            return _HAS_CHANGED
        for piece in pieces:
            start += len(piece)
            if start > stop:
                return FailedRequest(200, "the server sent more than was asked for", False)
            sink(piece)
        return None if start == stop else FailedRequest(0, "the answer ended early", True)

    def _get_parts(self, *what: Any) -> tuple[list[bytes], FailedRequest | None]:
        parts: list[bytes] = []
        return parts, self.request("get", *what, lambda part: parts.append(bytes(part)))

    def _put(self, key: str, source: Path) -> FailedRequest | None:
        self._uploader.put(key, source, chunk_size=max(8 << 20, source.stat().st_size // 9000))
        return None

    def _delete(self, key: str) -> FailedRequest | None:
        self._store.delete(key)
        return None

    def _failure(self, error: Exception) -> FailedRequest:
        failure = classify(error)
        return failure._replace(reason=self._scrub(failure.reason))

    def _scrub(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)


class S3Client(Client):
    """Renews expired keys, and turns to boto3 for the keys that obstore cannot represent."""

    _renewed_at = 0.0

    @functools.cached_property
    def _boto(self) -> BotoBucket:
        provider = self.options.get("credential_provider")
        return BotoBucket(self.origin.url.partition("://")[2], self._settings.merged, provider)

    def _head(self, key: str) -> ObjectInfo | FailedRequest:
        try:
            return super()._head(key)
        except Exception as error:
            failure = self._failure(error)
        if failure.status != 400 or not self.answered:
            return failure
        self._renew()  # the answer to a HEAD has no body to say that the keys have expired
        return failure._replace(temporary=True)

    def _list(self, key: str) -> FolderInfo | FailedRequest:
        try:
            if not urls.is_odd(key):
                return super()._list(key)
        except Exception as error:
            if classify(error).status != ODD_KEY or not importlib.util.find_spec("boto3"):
                raise
        found, keys = FolderInfo({}, [], {}), dict[tuple[str, bool], str]()
        for true_key, info in self._boto.walk(f"{key}/" if key else ""):
            name = true_key.rpartition("/")[2]
            if (twin := keys.setdefault((name, info is None), true_key)) != true_key:
                reason = f"it holds both {twin} and {true_key}, which are the same path"
                return FailedRequest(ODD_KEY, reason, False, remedy="Remove or rename one of them.")
            if info is None:
                found.folders.append(name)
            else:
                found.files[name] = ObjectInfo(*info)
            if urls.is_odd(true_key):
                found.spellings[name] = true_key
        return found

    def _pieces(self, key: str, info: ObjectInfo, start: int, stop: int) -> Iterable[bytes] | None:
        if urls.is_odd(key):
            return self._boto.get(key, info.version, start, stop)
        return super()._pieces(key, info, start, stop)

    def _failure(self, error: Exception) -> FailedRequest:
        failure = boto_failure(error) or super()._failure(error)
        if failure.code in EXPIRED:
            self._renew()
        return failure

    def _renew(self) -> None:
        """Make obstore forget its keys. Of the many requests that fail at once, one does it."""
        if time.monotonic() > self._renewed_at + 1:
            self._renewed_at = time.monotonic()
            if isinstance(provider := self.options.get("credential_provider"), ProfileCredentials):
                provider.expired()
            self._store = self._make_store()
            for name in ("_boto", "_lister", "_uploader"):
                vars(self).pop(name, None)


class WebClient(Client):
    """The requests to one web server."""

    lists = False

    def __init__(self, origin: Origin, options: Mapping[str, Any]) -> None:
        super().__init__(origin, options)
        self._store_at = functools.lru_cache(64)(self._make_store)

    def _head(self, key: str) -> ObjectInfo | FailedRequest:
        try:  # a URL signed for GET refuses HEAD
            answer = self._download(key, {"range": (0, 1)})
        except Exception as error:
            if self._failure(error).status == 416:
                return ObjectInfo(0, "@empty")
            raise
        info = _info(answer.meta)
        answer.bytes()  # frees the connection for the next request
        return info

    def _download(self, key: str, options: Mapping[str, Any]) -> Any:
        # obstore would escape an escape again, except in a store's own URL.
        escaped, plain = urls.split_escaped(key)
        store = self._store_at(self._settings.url(escaped)) if escaped else self._store
        return store.get(plain, options=options)


class HubClient(WebClient):
    """The requests to the Hugging Face Hub, which is only read. It is asked once for each file."""

    lists = True
    _sends_if_match = False  # not every server that the Hub redirects to honours it
    _READ_ONLY = FailedRequest(405, "hf:// is read-only", False, remedy="Use a folder or a bucket.")

    def __init__(self, origin: Origin, options: Mapping[str, Any]) -> None:
        super().__init__(origin, options)
        headers = self._settings.arguments["client_options"]["default_headers"]
        self._hub = hub.Hub(options, headers)
        self._locations: dict[str, tuple[str, tuple[tuple[str, str], ...]]] = {}  # with headers
        self._locating = [threading.Lock() for _ in range(64)]
        self._store_for = functools.lru_cache(64)(self._make_store_for)

    def _head(self, key: str) -> ObjectInfo | FailedRequest:
        return super()._head(key) if hub.is_file(key) else FailedRequest(404, "a folder", False)

    def _list(self, key: str) -> FolderInfo | FailedRequest:
        files, folders = self._hub.list_folder(key)
        return FolderInfo({name: ObjectInfo(size, "") for name, size in files.items()}, folders, {})

    def _list_all(self, key: str, most: int) -> None:
        """A listing has no ETags, so it would save no request."""

    def _download(self, key: str, options: Mapping[str, Any]) -> Any:
        known = self._locations.get(key)
        if known:
            try:
                return self._store_for(*known).get("", options=options)
            except Exception as error:
                if classify(error).status not in (400, 401, 403, 404, 410, 429):
                    raise
        with self._locating[hash(key) % len(self._locating)]:  # many reads fail at once on expiry
            if self._locations.get(key) is known:
                url = self._hub.locate(key)
                self._locations[key] = url, tuple(self._hub.headers(url).items())
        return self._store_for(*self._locations[key]).get("", options=options)

    def _make_store_for(self, url: str, headers: tuple[tuple[str, str], ...]) -> Any:
        return self._make_store(url, default_headers=dict(headers))

    def _put(self, key: str, source: Path) -> FailedRequest:
        return self._READ_ONLY

    def _delete(self, key: str) -> FailedRequest:
        return self._READ_ONLY

    def _failure(self, error: Exception) -> FailedRequest:
        failure = self._hub.failure(error) or super()._failure(error)
        return failure._replace(remedy=hub.REFUSED) if failure.status in (401, 403) else failure


def _info(meta: Mapping[str, Any]) -> ObjectInfo:
    tag = (meta["e_tag"] or "").strip('"')  # listings and headers differ on the quotes
    return ObjectInfo(meta["size"], tag or f"@{meta['last_modified'].timestamp():.0f}")


def _secrets(value: object, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and isinstance(value, str):
        yield value
