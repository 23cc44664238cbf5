"""Builds, lists and deletes the indexes of a target's data."""

import posixpath
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from shardfeed._errors import ConfigError
from shardfeed.config.building import open_whole
from shardfeed.config.settings import SourceConfig, located
from shardfeed.inspection.target import Target
from shardfeed.storage import indexes
from shardfeed.storage.entries import clear_entries, entries_size
from shardfeed.storage.indexes import IndexInfo
from shardfeed.storage.paths import resolve


def build_indexes(target: Target, publish: bool) -> dict[str, Any]:
    if publish:
        _refuse_raw_data(target)
    target.take_splits_apart()
    with indexes.recording() as used, indexes.publishing() if publish else nullcontext() as done:
        for split in target.each_split():
            for inspector in split.inspectors.values():
                inspector.build_indexes()
    folders = set(map(str, used))
    result = {"cached": [info for info in indexes.list_cached() if info.path in folders]}
    return result | ({"published": done} if publish else {})


def make_listing(target: Target, path: str) -> dict[str, Any]:
    """Describe one source's token files in a file that `sf.tokens` opens in their place."""
    target.overrides["where"] = None  # a listing is of whole files
    _refuse_raw_data(target)
    source, *others = target.config.sources.values()
    if others or source.additions:
        raise ConfigError(
            f"A listing is of one corpus, and {target.name} has several. Give the PATH of each "
            "source or addition in turn."
        )
    with located(source.place):
        if source.missing:
            raise source.missing
        data = open_whole(source, source.paths, {})
    return target.kind.write_listing(data, path, _options(source))


def list_indexes(target: Target | None) -> dict[str, Any]:
    if target is None:
        sizes = {"remote_bytes": indexes.cached_data_size(), "prepared_bytes": entries_size()}
        return {"cached": indexes.list_cached(), **sizes}
    return {
        "cached": [*filter(_covers(target), indexes.list_cached())],
        "published": _beside(target, indexes.list_published),
    }


def clear_indexes(target: Target | None, clear: bool, unpublish: bool) -> dict[str, Any]:
    if target is None:
        sizes = {"remote_bytes": indexes.cached_data_size(), "prepared_bytes": clear_entries()}
        indexes.clear_cached_data()
        return {"cached": indexes.clear_cached(), **sizes}
    result = {"cached": indexes.clear_cached(_covers(target))} if clear else {}
    return result | ({"published": _beside(target, indexes.clear_published)} if unpublish else {})


def _covers(target: Target) -> Callable[[IndexInfo], bool]:
    """Whether an index is of the target's data. It looks at none, as that may be gone."""
    roots = {resolve(path, _options(source))[1] for source, path in _paths(target)}
    names = roots | {root.removesuffix(".idx") + ".bin" for root in roots}
    starts = tuple(re.split(r"[*?[{]", f"{root}/")[0] for root in roots)
    return lambda info: info.covers in names or info.covers.startswith(starts)


def _beside(target: Target, act: Callable[[str, Any], list[IndexInfo]]) -> list[IndexInfo]:
    """Act on each folder of the data: an index is published beside the first of its files."""
    found: dict[str, list[IndexInfo]] = {}
    for source, path in _paths(target):
        options = _options(source)
        sources = target.kind.discover([path], source.opening).sources
        folders = [one.files[0].folder if one.files else one.path for one in sources]
        for folder in set(folders) - found.keys():
            # By way of the path as it was typed, whose login or query the folder needs too.
            way = posixpath.relpath(f"/{folder}", "/" + resolve(path, options)[1])
            address, *query = re.split(r"(\?[\w-]+=.*)", path)
            found[folder] = act("".join([address, "/", way, *query]), options)
    return [info for folder in sorted(found) for info in found[folder]]


def _paths(target: Target) -> list[tuple[SourceConfig, str]]:
    _refuse_raw_data(target)
    return [(source, path) for source, paths in target.all_paths() for path in paths]


def _refuse_raw_data(target: Target) -> None:
    for source in target.config.sources.values():
        if source.opener != source.kind:
            raise ConfigError(
                f"The shards of `{source.opener}:` lie in this node's cache, which --list and "
                "--clear cover without PATH. To share them, write them with `shardfeed prepare`."
            )


def _options(source: SourceConfig) -> Any:
    return source.settings.get("storage_options")
