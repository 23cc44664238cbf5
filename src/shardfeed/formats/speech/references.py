"""Finds the mel shards that a manifest names."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.speech.sources import MelShard, MelSource, is_manifest, shard_at, stem
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.paths import Path, StorageOptions, resolver


class Reference(NamedTuple):
    """A shard as a source names it. It holds nothing of this machine, so an index can keep it."""

    source: int
    path: str | None  # None if the source is the shard
    first_file: str | None  # for a folder named by `mel_path`: a file that it must hold


def locate_shards(
    references: Sequence[Reference],
    sources: Sequence[MelSource],
    root: Path | None,
    options: StorageOptions | None,
    skip_missing: bool = False,
) -> list[MelShard | None]:
    """Where the shards are now. With `skip_missing`, None for one that is not found."""
    resolve_path = resolver(options)
    root_folder = None if root is None else resolve_path(root)
    # Shards that were written side by side have moved together, which saves most looks.
    moved: dict[tuple[int, str], tuple[Store, str]] = {}

    def search(reference: Reference) -> MelShard | None:
        source = sources[reference.source]
        if reference.path is None:
            return source
        assert isinstance(source, File)
        parent, _, name = reference.path.rpartition("/")
        known = moved.get((reference.source, parent))
        if known and (shard := shard_at(known[0], f"{known[1]}/{name}", reference.first_file)):
            return shard
        for store, path in _candidates(reference, source, root_folder, resolve_path):
            if shard := shard_at(store, path, reference.first_file):
                if path.endswith(f"/{name}"):
                    moved.setdefault((reference.source, parent), (store, path[: -len(name) - 1]))
                return shard
        return None

    def locate(reference: Reference) -> MelShard | None:
        if shard := search(reference):
            return shard
        if skip_missing:  # the folder's first file may be the only one that is missing
            return search(reference._replace(first_file=None)) if reference.first_file else None
        written = "/".join(filter(None, reference[1:]))
        raise DataError(
            f"{sources[reference.source]} names {written}, which is not "
            + (
                f"under the root {root_folder[1]}. "
                if root_folder
                else "there or beside the manifest. "
            )
            + "Set root= to the folder where the shards are now, or restore the file. Or pass "
            "skip_missing=True to leave out and count its rows."
        )

    groups = {(r.source, (r.path or "").rpartition("/")[0]): r for r in reversed(references)}
    firsts = dict(zip(groups.values(), for_each(locate, [*groups.values()]), strict=True))
    shards = for_each(lambda reference: firsts.get(reference) or locate(reference), references)
    _refuse_confusion(references, shards, sources)
    return shards


def _candidates(
    reference: Reference,
    manifest: File,
    root: tuple[Store, str] | None,
    resolve: Callable[[Path], tuple[Store, str]],
) -> Iterator[tuple[Store, str]]:
    """The path as written, then ever shorter ends of it under the root or beside the manifest."""
    written = reference.path or ""
    origin = manifest.path.split("/", 3)[:3]
    if root is None and "://" in written:
        same = written.split("/", 3)[:3] == origin  # then it is read with the manifest's login
        yield (manifest.store, written) if same else resolve(written)
    elif root is None and written.startswith("/") and (own := manifest.store.as_written(written)):
        yield manifest.store, own
    store, base = root or (manifest.store, manifest.folder)
    parts = [part for part in written.split("/") if part not in ("", ".")]
    for dropped in range(len(parts)):
        yield store, _joined(base, parts[dropped:])
    if reference.first_file is not None:
        yield store, f"{base}/{stem(manifest.name)}"
        yield store, base
    if (
        root is None
        and parts
        and "://" not in written
        and (own := store.as_written("/".join(parts)))
    ):
        yield store, own


def _joined(base: str, parts: Sequence[str]) -> str:
    while len(parts) > 1 and parts[0] == ".." and "://" in base:  # object stores take no ".."
        base, parts = base.rpartition("/")[0], parts[1:]
    return "/".join([base, *parts])


def _refuse_confusion(
    references: Sequence[Reference], shards: Sequence[MelShard | None], sources: Sequence[MelSource]
) -> None:
    """`en/0.tar` and `de/0.tar` must not be taken for one `0.tar`, nor one shard for two."""
    seen: dict[tuple[int, str], str] = {}
    alone = {source.path for source in sources if not is_manifest(source)}
    for reference, shard in zip(references, shards, strict=True):
        if shard is None:
            continue
        if reference.path is not None and shard.path in alone:
            raise ConfigError(
                f"{shard} would be read twice: by itself, and as a shard of "
                f"{sources[reference.source]}. Give only the manifest."
            )
        path = "/" + stem(reference.path or "").lstrip("./")
        other = seen.setdefault((reference.source, shard.path), path)
        if not (path.endswith(other) or other.endswith(path)):
            raise DataError(
                f"{sources[reference.source]} names shards at both {other} and {path}, but only "
                f"{shard} was found. Set root= to the folder above those that tell them apart."
            )
