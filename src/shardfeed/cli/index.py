"""`shardfeed index`: builds, publishes, lists and clears indexes."""

import posixpath
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Annotated, Any

import typer

from shardfeed._errors import ConfigError
from shardfeed.cli.output import AsJson, byte_size, counted, say, show_json, show_table
from shardfeed.cli.target import Target, with_target
from shardfeed.config.building import samples_of
from shardfeed.config.settings import Source
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.documents import documents
from shardfeed.formats.speech.sources import find_sources
from shardfeed.formats.tokens import SUFFIXES
from shardfeed.storage import indexes
from shardfeed.storage.cache import cache_folder
from shardfeed.storage.files import File
from shardfeed.storage.indexes import IndexInfo
from shardfeed.storage.paths import find, resolve


@with_target
def index(
    target: Target | None = None,
    publish: Annotated[
        bool,
        typer.Option(
            "--publish", help="Also put them beside the data, so that no other node scans it."
        ),
    ] = False,
    listing: Annotated[
        bool, typer.Option("--list", help="List PATH's indexes; without PATH, all in the cache.")
    ] = False,
    clear: Annotated[
        bool,
        typer.Option(
            "--clear",
            help="Delete PATH's indexes from the cache; without PATH, empty the whole cache.",
        ),
    ] = False,
    unpublish: Annotated[
        bool, typer.Option("--unpublish", help="Delete the indexes that are beside PATH's data.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Build indexes before a job starts; or list or clear them.

    It builds what a loader with the same settings needs, for every split unless --split names
    one. The cache is the folder SHARDFEED_CACHE, by default in your user's cache.

    \b
      shardfeed index data.yaml
      shardfeed index s3://bucket/web/ --eos 0 --view pack --seq-len 2048 --publish
      shardfeed index --list
    """
    if publish + listing + (clear or unpublish) > 1:
        raise ConfigError("Give one of --publish, --list and --clear or --unpublish at a time.")
    if target is None and (unpublish or not (listing or clear)):
        raise ConfigError("Give the PATH of the data or of a config; or --list or --clear.")
    began = perf_counter()
    result: dict[str, Any] = {"cache": str(cache_folder())}
    if target and not (listing or clear or unpublish):
        result |= _build(target, publish) | {"seconds": perf_counter() - began}
        titles = {"cached": "Ready in the cache", "published": "Published"}
    elif listing:
        result |= _list(target)
        titles = {"cached": "In the cache", "published": "Beside the data"}
    else:
        result |= _clear(target, clear, unpublish)
        titles = {"cached": "Deleted from the cache", "published": "Deleted from beside the data"}

    if as_json:
        show_json(result | {k: [one._asdict() for one in result[k]] for k in titles if k in result})
        return
    say(f"The cache is {result['cache']}")
    for key, title in titles.items():
        if key in result:
            _show(title, result[key])
    if "seconds" in result and not result["cached"]:
        say(
            "None is needed. Files without a record of their documents get one with --eos or --bos."
        )
    if result.get("remote_bytes"):
        say(f"{titles['cached']}: {byte_size(result['remote_bytes'])} of remote files")


def _build(target: Target, publish: bool) -> dict[str, Any]:
    target.take_splits_apart()
    with indexes.recording() as used, indexes.publishing() if publish else nullcontext() as done:
        for part in (part for split in target.each_split() for part in split.parts):
            if isinstance(part.data, Corpus) and part.data._stream.has_documents:
                documents(part.data._stream, "index")
            if "seq_len" in part.source.settings:
                samples_of(part)
    folders = set(map(str, used))
    result = {"cached": [info for info in indexes.list_cached() if info.path in folders]}
    return result | ({"published": done} if publish else {})


def _list(target: Target | None) -> dict[str, Any]:
    if target is None:
        return {"cached": indexes.list_cached(), "remote_bytes": indexes.cached_data_size()}
    return {
        "cached": [*filter(_covers(target), indexes.list_cached())],
        "published": _beside(target, indexes.list_published),
    }


def _clear(target: Target | None, clear: bool, unpublish: bool) -> dict[str, Any]:
    if target is None:
        size = indexes.cached_data_size()
        indexes.clear_cached_data()
        return {"cached": indexes.clear_cached(), "remote_bytes": size}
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
        if source.kind == "tokens":
            folders = [file.folder for file in find(path, SUFFIXES, options, ".bin")[0].files]
        else:
            shards = find_sources(path, options)
            folders = [one.folder if isinstance(one, File) else one.path for one in shards]
        for folder in set(folders) - found.keys():
            # By way of the path as it was typed, whose login or query the folder needs too.
            way = posixpath.relpath(f"/{folder}", "/" + resolve(path, options)[1])
            address, *query = re.split(r"(\?[\w-]+=.*)", path)
            found[folder] = act("".join([address, "/", way, *query]), options)
    return [info for folder in sorted(found) for info in found[folder]]


def _paths(target: Target) -> list[tuple[Source, str]]:
    return [(source, path) for source in target.whole_sources() for path in source.paths]


def _options(source: Source) -> Any:
    return source.settings.get("storage_options")


def _show(title: str, found: Sequence[IndexInfo]) -> None:
    size = f", {byte_size(sum(info.size for info in found))}" if found else ""
    say(f"{title}: {counted(len(found), 'index', 'indexes')}{size}")
    if found:
        rows = [[info.kind, byte_size(info.size), info.covers] for info in found]
        show_table(["kind", "size", "data"], sorted(rows, key=lambda row: row[2]))
