"""Datasets on the Hugging Face Hub: a web server for the bytes, and an API that lists folders.

A key is `owner/name[@revision]/path`, with any "/" of the revision written as %2F.
"""

import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from shardfeed.storage.remote.failures import FailedRequest, answered

REMEDY = (
    "Check the dataset's name. For a private or gated one, accept its terms, and set HF_TOKEN or "
    "run hf auth login."
)


def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def token(options: Mapping[str, Any]) -> str:
    """The user's token, from where Hugging Face's own tools look for it."""
    # Beside a bucket's settings, `token` is the bucket's.
    if set(options) <= {"token", "client_options", "retry_config"}:
        given = options.get("token")
        if isinstance(given, str) or given is False:
            return given or ""
    found = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    path = os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or f"{home}/token")
    if not found:
        with suppress(OSError, ValueError), open(path) as stored:
            found = stored.read()
    return found.strip()


def download_path(key: str) -> str | None:
    """Where the server has a key's bytes. None for a dataset's own folder, and those above it."""
    repository, revision, path = _parts(key)
    return f"datasets/{repository}/resolve/{revision}/{path}" if path else None


def list_folder(
    server: str, headers: Mapping[str, str], key: str
) -> tuple[dict[str, int], list[str]] | FailedRequest:
    """The sizes of a folder's files, by name, and the names of its folders."""
    repository, revision, path = _parts(key)
    if "/" not in repository:
        return {}, []
    url = f"{server}/api/datasets/{quote(repository)}/tree/{revision}/{quote(path)}".rstrip("/")
    entries = []
    try:
        while url:
            request = urllib.request.Request(url)
            for name, value in headers.items() if url.startswith(f"{server}/") else ():
                request.add_unredirected_header(name, value)
            with urllib.request.urlopen(request, timeout=30) as answer:
                entries += json.load(answer)
                more = re.search(r'<(https?://[^>]+)>;\s*rel="next"', answer.headers["Link"] or "")
            url = more[1] if more else ""
    except urllib.error.HTTPError as error:
        with error:
            return ({}, []) if error.code == 404 else answered(error.code, error.reason)
    inside = {one["path"].rpartition("/")[2]: one for one in entries if one["path"] != path}
    files = {name: one["size"] for name, one in inside.items() if one["type"] == "file"}
    return files, [name for name in inside if name not in files]


def _parts(key: str) -> tuple[str, str, str]:
    parts = key.split("/")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    return repository, revision or "main", "/".join(parts[2:])
