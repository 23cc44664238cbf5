"""Which files under a path are token shards."""

import re
from collections.abc import Sequence

from shardfeed._errors import ConfigError
from shardfeed.discovery import Folder, Kind, Source
from shardfeed.formats.metadata import NAME, folder_metadata
from shardfeed.formats.tokens import (
    FORMATS,
    LISTING_SUFFIX,
    SIDES,
    SUFFIXES,
    TABLE_SUFFIXES,
    is_shard,
    is_side_file,
    shards_of,
)
from shardfeed.formats.tokens.listing import is_listing
from shardfeed.formats.tokens.litdata import may_be_chunk
from shardfeed.storage.files import File

BARE, TABLE, LISTING = "token file", "token table", "listing"

_NOTES = (".md", ".txt", ".yaml", ".yml", ".log", ".py", ".sh", "_SUCCESS", "LICENSE")


def _listings(folder: Folder) -> list[Source]:
    """A listing is read only if nothing else is named. It judges `split` itself, as tables do."""
    if folder.is_named:
        named = (name for name in folder.names if not name.endswith(SUFFIXES))
        names = [name for name in named if (file := folder.file(name)) and is_listing(file)]
        return folder.sources(LISTING, names, is_table=True)
    if folder.is_whole or not all(name.endswith(LISTING_SUFFIX) for name in folder.names):
        return []
    return folder.sources(LISTING, folder.names, is_table=True)


def indexed_tables(folder: Folder) -> list[Source]:
    """The shards that a format's manifest lists. Copies of shards are passed over."""
    for format in FORMATS:
        folder.pass_over(format.copies(folder.names) if format.copies else ())
    is_bare = any(name.endswith(SUFFIXES) and not may_be_chunk(name) for name in folder.names)
    if folder.is_named or is_bare:
        return []
    for manifest in (one.manifest for one in FORMATS if one.manifest):
        index, stale = manifest.name, manifest.stale
        absent = folder.is_whole and index not in folder.names
        file = None if absent else folder.store.stat(f"{folder.path}/{index}")
        if (names := manifest.shards_in(file)) is not None:
            earlier = {name for name in folder.names if stale and re.fullmatch(stale, name)}
            folder.pass_over([index, *earlier.difference(names)])
            return folder.sources(TABLE, folder.listed(index, names, is_shard), is_table=True)
    return []


def _prepared(folder: Folder) -> list[Source]:
    """Checks that a folder from `prepare` holds what that wrote."""
    if not folder.is_named and (metadata := folder_metadata(folder.store, folder.path)):
        folder.listed(NAME, [*metadata.files], is_shard)
    return []


def _shards(folder: Folder) -> list[Source]:
    """The files with a shard's suffix. A pattern or a list may name any others too."""
    names = list(folder.names)
    if not folder.is_whole:  # a Megatron pair may be named by its index
        names = [
            *dict.fromkeys(name[:-4] + ".bin" if name.endswith(".idx") else name for name in names)
        ]
    shards = list(filter(is_shard, names))
    if not folder.is_whole and len(shards) < len(names):
        notes = _NOTES if shards else ()
        others = [name for name in names if not is_side_file(name) and not name.endswith(notes)]
        shards = others or (names if folder.is_named else [])
    files = folder.take(shards)
    if folder.names:
        _refuse_lone_sides(folder, {file.name for file in files})
    folder.pass_over(filter(is_side_file, folder.names))
    return [
        Source(TABLE if is_table else BARE, file.path, file.store, (file,), (), is_table)
        for file in files
        for is_table in [file.path.endswith(TABLE_SUFFIXES)]
    ]


def _refuse_lone_sides(folder: Folder, shards: set[str]) -> None:
    """An index or a mask shows that its shard is missing."""
    joined = "\0".join(folder.names)
    for side in SIDES:
        if (side.is_index or side.mask) and side.occurs_in(joined):
            for name in list(folder.names):
                shard = side.shard_of(name)
                if not shard or shard in shards:
                    continue
                if not any(map(folder.file, [*shards_of(name), name.rpartition(".")[0]])):
                    what = "a loss mask" if side.mask else "an index"
                    message = f"is {what}, and its {shard} is missing. Put the two side by side."
                    folder.refuse(shard, f"{folder.path}/{name} {message}")
                    folder.pass_over([name])


def has_ids(file: File) -> bool:
    """Whether a table has a column of lists of integers. One that cannot be read may have."""
    import pyarrow as pa
    from pyarrow import ipc, parquet

    for read in (parquet.read_schema, ipc.open_stream, ipc.open_file):
        try:
            opened = read(file.open(1 << 16))
        except (pa.ArrowException, OSError):
            continue
        types = getattr(opened, "schema", opened).types
        return any(pa.types.is_integer(getattr(one, "value_type", pa.null())) for one in types)
    return True


def _format_of(source: Source) -> str:
    if not source.is_table:
        return BARE
    named = (one.name for one in FORMATS if one.container and source.path.endswith(one.suffixes))
    return next(named, source.layout)


class _Tokens(Kind):
    """The layouts of token files, for discovery."""

    described = f"token files ({', '.join(SUFFIXES)}, Arrow, Parquet or MDS). Check the path"
    layouts = (_listings, indexed_tables, _prepared, _shards)
    prefix_of = ".bin"
    sorts_braces = True

    def is_data(self, name: str) -> bool:
        return is_shard(name.lower()) or name.endswith(".npz")

    def settle(self, sources: list[Source]) -> list[Source]:
        """A table without ids, beside token files, describes them or holds their text."""
        if all(source.is_table for source in sources):
            return sources
        return [one for one in sources if not one.is_table or has_ids(one.files[0])]

    def check(self, folder: str, sources: Sequence[Source]) -> None:
        """Token folders often keep their shards' parts, or another format of them, nearby."""
        by_folder = {source.path.rpartition("/")[0]: source for source in sources}
        pairs = [[*{_format_of(source): source for source in sources}.values()]]
        for path, source in by_folder.items():
            above = (path[: slash.start()] for slash in re.finditer("/", path))
            pairs += [[by_folder[one], source] for one in above if one in by_folder]
        if pair := next((pair for pair in pairs if len(pair) > 1), None):
            raise ConfigError(
                f"{folder} holds both {pair[0]} and {pair[1]}, which may be copies of the same "
                "tokens. Name the shards with a pattern, such as folder/*.bin, or folder/**/*.bin "
                "to include subfolders."
            )


TOKENS = _Tokens()
