"""Where the cache is, and how much of the disk it may take."""

import hashlib
import json
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from shardfeed._errors import ConfigError

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)


def cache_folder() -> Path:
    named = os.environ.get("SHARDFEED_CACHE")
    if not named:
        return _default_folder()
    folder = os.path.expanduser(named)
    if folder.startswith("~"):
        raise ConfigError(
            f"SHARDFEED_CACHE is {named!r}, but there is no such home folder. Give a whole path."
        )
    return Path(folder).absolute()


def private_folder(name: str) -> Path:
    """A folder of the cache that only this user can enter, as it holds copies of their data.

    Where the name is another user's, it gets a suffix. If it cannot be made, writing says why.
    """
    for folder in (cache_folder() / own for own in (name, f"{name}-{os.getuid()}")):
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.stat()
            if status.st_uid != os.getuid():
                continue
            if status.st_mode & 0o077:
                folder.chmod(0o700)
        break
    return folder


def names_in(folder: str | Path) -> list[str]:
    """What a folder of the cache holds. It may be deleted at any time."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _default_folder() -> Path:
    """The user's cache folder or, with no home that can be written to, a temporary one."""
    from platformdirs import user_cache_dir

    with suppress(RuntimeError, KeyError):
        folder = Path(user_cache_dir("shardfeed"))
        existing = next(one for one in (folder, *folder.parents) if os.path.exists(one))
        if folder.is_absolute() and existing.is_dir() and os.access(existing, os.W_OK):
            return folder
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"shardfeed-{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():  # anyone could have made it first
            return folder
    raise ConfigError(
        "There is no home or temporary folder for the cache. Set SHARDFEED_CACHE to a folder."
    )


def cache_limit() -> int:
    """How many bytes of remote and decoded data a node may keep. Indexes do not count."""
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
