"""Tells what a command's paths hold."""

import re
from collections.abc import Sequence

from shardfeed.config.sources import Settings
from shardfeed.formats.speech.sources import MEL_SUFFIX
from shardfeed.formats.splits import SPLITS, splits_of
from shardfeed.formats.tokens import SUFFIXES
from shardfeed.storage.files import Store
from shardfeed.storage.paths import StorageOptions, find

_SPEECH = re.compile(r"\.(tar(\.\w{1,4})?|tgz|parquet|(jsonl?|csv|tsv)(\.gz|\.zst)?)$")


def token_splits(paths: list[str], options: StorageOptions) -> list[str]:
    """The splits of some token files, if there are several and each file is of exactly one."""
    found = find(paths, SUFFIXES, options, prefix_of=".bin")
    names = set(splits_of([file.path for one in found for file in one.files]))
    if len(names) > 1 and all(len(words) == 1 for words in names):
        return [word for word in SPLITS if (word,) in names]
    return []


def kind_of(places: Sequence[tuple[Store, str]], settings: Settings) -> str:
    return _kind(*places[0])


def _kind(store: Store, path: str) -> str:
    """Whether a path names "tokens" or "utterances", by the names of its files."""
    if _SPEECH.search(path) or path.endswith(MEL_SUFFIX):
        return "utterances"
    if path.endswith((*SUFFIXES, ".idx")):
        return "tokens"
    fixed = re.sub(r"/[^/]*[*?[{].*", "", path) if store.listdir(path) is None else path
    return _kind_inside(store, fixed, 3) or "tokens"


def _kind_inside(store: Store, folder: str, depth: int) -> str | None:
    names = sorted(name for name in store.listdir(folder) or () if not name.startswith("."))
    if any(name.endswith(SUFFIXES) and not name.endswith(MEL_SUFFIX) for name in names):
        return "tokens"
    tables = [name for name in names if _SPEECH.search(name) and not name.endswith(".json")]
    if tables or any(name.endswith(MEL_SUFFIX) for name in names):
        return "utterances"
    below = (_kind_inside(store, f"{folder}/{name}", depth - 1) for name in names[:8] if depth)
    return next(filter(None, below), None)
