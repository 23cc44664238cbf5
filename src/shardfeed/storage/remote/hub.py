"""Datasets on the Hugging Face Hub: it lists folders, and says where each file can be downloaded.

A key is `owner/name[@revision]/path`, with any "/" of the revision written as %2F.
"""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from shardfeed._checks import import_extra
from shardfeed.storage.remote.failures import FailedRequest, answered

REFUSED = (
    "Check the dataset's name. For a private or gated one, accept its terms, and set HF_TOKEN or "
    "run hf auth login."
)
_MOST_REDIRECTS = 8


def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


class Hub:
    """The requests that go to the Hub itself, which allows a few thousand in five minutes."""

    def __init__(self, options: Mapping[str, Any], headers: Mapping[str, str]) -> None:
        self._library = import_extra("huggingface_hub", "cloud")
        self._utils = import_extra("huggingface_hub.utils", "cloud")
        self._server, self._headers = endpoint(), headers
        # Beside a bucket's settings, `token` is the bucket's.
        is_ours = set(options) <= {"token", "client_options", "retry_config"}
        self._token = options.get("token") if is_ours else None

    def headers(self, url: str) -> dict[str, str]:
        """For a request to `url`. The stored token is read each time, as it may be renewed."""
        if not url.startswith(f"{self._server}/"):
            return {}
        given = isinstance(self._token, str) or self._token is False
        token = self._token if given else self._library.get_token()
        login = {"authorization": f"Bearer {token}"} if token else {}
        return login | {name.lower(): value for name, value in self._headers.items()}

    def locate(self, key: str) -> str:
        """The URL that serves a file's bytes. That of a large file is signed, and expires."""
        repository, revision, path = _parts(key)
        url = f"{self._server}/datasets/{repository}/resolve/{revision}/{quote(path)}"
        for _ in range(_MOST_REDIRECTS):
            headers = self.headers(url) | {"range": "bytes=0-0", "accept-encoding": "identity"}
            with self._library.get_session().stream(
                "GET", url, headers=headers, follow_redirects=False, timeout=30
            ) as answer:
                if answer.next_request is None:
                    if answer.status_code != 416:  # an empty file
                        answer.raise_for_status()
                    break
                url = str(answer.next_request.url)
            if not url.startswith(f"{self._server}/"):
                break
        return url

    def list_folder(self, key: str) -> tuple[dict[str, int], list[str]]:
        """The sizes of a folder's files, by name, and the names of its folders."""
        repository, revision, path = _parts(key)
        if "/" not in repository:
            return {}, []
        url = f"{self._server}/api/datasets/{repository}/tree/{revision}/{quote(path)}".rstrip("/")
        entries = []
        while url:  # `HfApi.list_repo_tree` has no timeout, and retries by rules of its own
            page = self._library.get_session().get(url, headers=self.headers(url), timeout=30)
            if page.status_code == 404:
                return {}, []
            entries += page.raise_for_status().json()
            url = page.links.get("next", {}).get("url", "")
        inside = {one["path"].rpartition("/")[2]: one for one in entries if one["path"] != path}
        files = {name: one["size"] for name, one in inside.items() if one["type"] == "file"}
        return files, [name for name in inside if name not in files]

    def failure(self, error: Exception) -> FailedRequest | None:
        """What an error means, if it holds an answer of the Hub's."""
        answer = getattr(error, "response", None)
        if answer is None:
            return None
        limit = self._utils.parse_ratelimit_headers(answer.headers)
        after = answer.headers.get("retry-after", "")
        pause = limit.reset_in_seconds if limit else int(after) if after.isdigit() else 0
        failure = answered(answer.status_code, answer.reason_phrase)
        return failure._replace(pause=pause if failure.status == 429 else 0)


def is_file(key: str) -> bool:
    """False for a dataset's own folder, and those above it."""
    return bool(_parts(key)[2])


def _parts(key: str) -> tuple[str, str, str]:
    parts = key.split("/")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    return repository, revision or "main", "/".join(parts[2:])
