"""Splits a URL into what may be shown and what is secret."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from shardfeed._errors import ConfigError

_KINDS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gs",
    "az": "az",
    "http": "http",
    "https": "http",
    "hf": "hf",
}
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_WEB = re.compile(r"(?:([^/?#]*)@)?([\w.-]+(?::\d+)?|\[[\w:.]+\](?::\d+)?)(/[^?#]*)?(?:\?([^#]*))?")
# Keys hold "/" unescaped as often as not. A "?" is a wildcard unless a parameter follows it.
_BUCKET = re.compile(r"(?:([^/:]*:.*?|[^/]*)@)?([\w.-]+)(/.*?)?(?:\?([\w-]+=.*))?")
_HUB = re.compile(
    r"datasets/+([\w.-]+/[\w.-]+)(?:@(refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(/.*)?", re.DOTALL
)
# To a web server, %2F need not mean "/", nor %2B "+". Such escapes stay in a path as they are.
_KEPT_ESCAPE = re.compile("(%(?:2[14-9A-CF]|3[ABD]|40|5[BDE]|7C))", re.IGNORECASE)
_ODD = re.compile(r"(^|/)(\.{1,2}(/|$)|/)|^/|[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class Origin:
    """A bucket or a web server, with the secrets that its URL carried."""

    url: str  # scheme://name
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    query: str = field(default="", repr=False)

    @property
    def kind(self) -> str:
        return _KINDS[self.url.partition(":")[0]]


def is_url(path: str) -> bool:
    return _SCHEME.match(path) is not None


def parse(url: str) -> tuple[Origin, str]:
    """A URL's origin, and the URL without its secrets."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme not in _KINDS:
        raise ConfigError(
            f"Cannot read {scheme}:// URLs. Use a path, or s3://, gs://, az://, hf://, http:// or "
            "https://."
        )
    kind = _KINDS[scheme]
    if kind == "hf":
        return _parse_hub(rest)
    match = _WEB.fullmatch(rest.partition("#")[0]) if kind == "http" else _BUCKET.fullmatch(rest)
    if match is None:
        raise ConfigError(
            f"A URL that starts with {scheme}:// names no valid "
            f"{'host' if kind == 'http' else 'bucket'}. It is not shown, as it may hold a secret. "
            f"Write {scheme}://name/path, with any password percent-encoded."
        )
    login, name, key, query = match.groups("")
    user, _, password = login.partition(":")
    origin = Origin(f"{scheme}://{name}", unquote(user), unquote(password), query)
    parts = (_decoded(key) if kind == "http" else key).split("/")
    path = _join(origin.url, parts)
    if (login and kind in ("gs", "az")) or (query and kind in ("s3", "gs")):
        raise ConfigError(
            f"{path} was given with a login or a query, which {scheme}:// URLs do not take. "
            "Pass credentials in storage_options, or use a signed https:// URL."
        )
    return origin, path


def _parse_hub(rest: str) -> tuple[Origin, str]:
    match = _HUB.fullmatch(rest)
    if match is None:
        raise ConfigError(
            "An hf:// URL names no dataset. Write hf://datasets/owner/name/path, or "
            "hf://datasets/owner/name@revision/path."
        )
    repository, revision, path = match.groups("")
    revision = "refs/convert/parquet" if revision == "~parquet" else unquote(revision)
    at = f"@{quote(revision, safe='')}" if revision else ""
    return Origin("hf://datasets"), _join(f"hf://datasets/{repository}{at}", path.split("/"))


def is_odd(key: str) -> bool:
    """Whether obstore would refuse or change a key, as it would `data//0.bin`."""
    return _ODD.search(key) is not None


def split_escaped(key: str) -> tuple[str, str]:
    """A web server's key as a URL's path up to the last kept escape, and the plain rest."""
    last = max((escape.end() for escape in _KEPT_ESCAPE.finditer(key)), default=0)
    if not last:
        return "", key
    end, _, plain = key[last:].partition("/")
    parts = _KEPT_ESCAPE.split(key[:last] + end)
    parts[::2] = [quote(part, safe="/!$&'()*+,;=:@") for part in parts[::2]]
    return "".join(parts), plain


def _decoded(path: str) -> str:
    parts = _KEPT_ESCAPE.split(path)
    parts[::2] = map(unquote, parts[::2])
    return "".join(parts)


def key_of(path: str) -> str:
    """What follows the origin in a path."""
    return _join("", path.split("/")[3:]).removeprefix("/")


def _join(start: str, parts: list[str]) -> str:
    kept = [start]
    for part in parts:
        if part == ".." and len(kept) > 1:
            kept.pop()
        elif part not in ("", ".", ".."):
            kept.append(part)
    return "/".join(kept)
