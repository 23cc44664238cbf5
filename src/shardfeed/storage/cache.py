"""Where the cache is, and how much of the disk it may take."""

import hashlib
import json
import os
import re
from pathlib import Path

from shardfeed._errors import ConfigError

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)


def cache_folder() -> Path:
    from platformdirs import user_cache_dir

    folder = os.environ.get("SHARDFEED_CACHE") or user_cache_dir("shardfeed")
    return Path(folder).expanduser().absolute()


def cache_limit() -> int:
    """How many bytes of remote files a node may keep. Indexes do not count."""
    text = os.environ.get("SHARDFEED_CACHE_LIMIT") or "16GiB"
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ConfigError(f"SHARDFEED_CACHE_LIMIT is {text!r}. Give a size, such as 500MB or 2TiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def digest(value: object) -> str:
    """A short hash of a JSON value."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
