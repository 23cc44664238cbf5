"""`shardfeed index`: builds, publishes, lists and clears indexes."""

from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from shardfeed._display import byte_size, counted
from shardfeed._errors import ConfigError
from shardfeed._workers import using_cluster
from shardfeed.cli.output import say, show_json, show_table
from shardfeed.inspection.indexing import build_indexes, clear_indexes, list_indexes, make_listing
from shardfeed.inspection.target import Target
from shardfeed.storage.cache import cache_folder
from shardfeed.storage.indexes import IndexInfo


def index(
    target: Target | None = None,
    publish: bool = False,
    ray: str | None = None,
    listing: str | None = None,
    only_list: bool = False,
    clear: bool = False,
    unpublish: bool = False,
    as_json: bool = False,
) -> None:
    """Build indexes before a job starts; or list or clear them.

    It builds what a loader with the same settings needs, for every split unless --split names
    one. The cache is the folder SHARDFEED_CACHE, by default in your user's cache. If it is
    stopped, the same command goes on from there.

      shardfeed index data.yaml
      shardfeed index s3://bucket/web/ --eos 0 --view pack --seq-len 2048 --publish
      shardfeed index fineweb/ --split train --listing fineweb/train.listing
      shardfeed index --list

    Args:
        publish: Also put them beside the data, so that no other node scans it.
        ray: Read token files on the Ray cluster at this address, or "auto". Every node needs this
            release, and the data at the same path or URL. Only this machine needs the cache.
        listing: Describe all token shards in this file, to open in their place.
        only_list: List PATH's indexes; without PATH, all in the cache.
        clear: Delete PATH's indexes from the cache; without PATH, empty the whole cache, but
            for prepared data that a job is using.
        unpublish: Delete the indexes that are beside PATH's data.
    """
    if publish + only_list + (listing is not None) + (clear or unpublish) > 1:
        raise ConfigError(
            "Give one of --publish, --listing, --list and --clear or --unpublish at a time."
        )
    if target is None and (unpublish or not (only_list or clear)):
        raise ConfigError("Give the PATH of the data or of a config; or --list or --clear.")
    if ray is not None and (only_list or clear or unpublish or listing is not None):
        raise ConfigError("--ray is for building indexes. Give it alone or with --publish.")
    if target and listing is not None:
        _write_listing(target, listing, as_json)
        return
    began = perf_counter()
    result: dict[str, Any] = {"cache": str(cache_folder())}
    if target and not (only_list or clear or unpublish):
        with nullcontext() if ray is None else using_cluster(ray):
            result |= build_indexes(target, publish) | {"seconds": perf_counter() - began}
        titles = {"cached": "Ready in the cache", "published": "Published"}
    elif only_list:
        result |= list_indexes(target)
        titles = {"cached": "In the cache", "published": "Beside the data"}
    else:
        result |= clear_indexes(target, clear, unpublish)
        titles = {"cached": "Deleted from the cache", "published": "Deleted from beside the data"}

    if as_json:
        show_json(result | {k: [one._asdict() for one in result[k]] for k in titles if k in result})
        return
    say(f"The cache is {result['cache']}")
    for key, title in titles.items():
        if key in result:
            _show(title, result[key])
    if "seconds" in result and not result["cached"]:
        say("None is needed. To index documents that the files do not mark, give --eos or --bos.")
    for key, what in {"remote_bytes": "remote files", "prepared_bytes": "prepared data"}.items():
        if result.get(key):
            say(f"{titles['cached']}: {byte_size(result[key])} of {what}")


def _write_listing(target: Target, path: str, as_json: bool) -> None:
    result = make_listing(target, path)
    if as_json:
        show_json(result)
    else:
        shards = counted(result["shards"], "shard")
        say(f"Wrote {result['listing']}, which describes {shards} of {result['tokens']:,} tokens.")
        say("Open it in place of the shards. If you move them, move it with them.")


def _show(title: str, found: Sequence[IndexInfo]) -> None:
    size = f", {byte_size(sum(info.size for info in found))}" if found else ""
    say(f"{title}: {counted(len(found), 'index', 'indexes')}{size}")
    if found:
        by_path = sorted(found, key=lambda info: info.covers)
        show_table([{"kind": i.kind, "size": byte_size(i.size), "data": i.covers} for i in by_path])
