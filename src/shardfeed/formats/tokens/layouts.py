"""Which files under a path are token shards."""

import re
from collections.abc import Sequence

from shardfeed._errors import ConfigError
from shardfeed.discovery import Folder, Kind, Source
from shardfeed.formats.metadata import NAME, folder_metadata
from shardfeed.formats.tokens import FORMATS, LISTING_SUFFIX, SUFFIXES, TABLE_SUFFIXES, is_side_file
from shardfeed.formats.tokens.datatrove import UNSHUFFLED
from shardfeed.formats.tokens.litdata import may_be_chunk, unpacked_name
from shardfeed.storage.files import File

BARE, TABLE = "token file", "token table"

_INDEXES = {".idx": ".bin", ".ds.index": ".ds"}  # the suffix of an index, and of its tokens
_NOTES = (".md", ".txt", ".yaml", ".yml", ".log", ".py", ".sh", "_SUCCESS", "LICENSE")
# What `datasets` leaves in a saved folder: the rows after a `map`, and an earlier save's shards.
CACHED_MAP = re.compile(r"cache-\w+\.arrow")
_SAVED_SHARD = re.compile(r"data-\d{5}-of-\d{5}\.arrow")


def _is_shard(name: str) -> bool:
    return name.endswith((*SUFFIXES, *TABLE_SUFFIXES)) and not is_side_file(name)


def _listings(folder: Folder) -> list[Source]:
    """A listing is read only if nothing else is named. It judges `split` itself, as tables do."""
    if folder.is_whole or not all(name.endswith(LISTING_SUFFIX) for name in folder.names):
        return []
    return folder.sources("listing", folder.names, is_table=True)


def _without_copies(folder: Folder) -> list[Source]:
    """Passes over the files in which a library repeats the tokens of others."""
    names = folder.names
    caches = [name for name in names if name.startswith("cache-") and CACHED_MAP.fullmatch(name)]
    unshuffled = [name for name in names if name.endswith(UNSHUFFLED)]
    for copies, suffix in ((caches, ".arrow"), (unshuffled, ".ds")):
        if copies and len(copies) < sum(name.endswith(suffix) for name in names):
            folder.pass_over(copies)
    folder.pass_over(name for name in names if ".mds." in name and name.rpartition(".")[0] in names)
    packed = [name for name in names if ".zstd" in name and may_be_chunk(name)]
    folder.pass_over(set(map(unpacked_name, packed)).difference(packed))
    return []


def indexed_tables(folder: Folder) -> list[Source]:
    """The shards that the state.json of `datasets`, or the index.json of MDS or LitData, lists."""
    _without_copies(folder)
    is_bare = any(name.endswith(SUFFIXES) and not may_be_chunk(name) for name in folder.names)
    if folder.is_named or is_bare or (folder.is_whole and not _has_index(folder)):
        return []
    for format in FORMATS:
        names = format.manifest(folder.store, folder.path) if format.manifest else None
        if names is not None:
            index = "state.json" if format.name == "arrow" else "index.json"
            folder.pass_over([index, *set(filter(_SAVED_SHARD.fullmatch, folder.names)) - {*names}])
            return folder.sources(TABLE, folder.listed(index, names, _is_shard), is_table=True)
    return []


def _has_index(folder: Folder) -> bool:
    return "state.json" in folder.names or "index.json" in folder.names


def _prepared(folder: Folder) -> list[Source]:
    """Checks that a folder from `prepare` holds what that wrote."""
    if not folder.is_named and (metadata := folder_metadata(folder.store, folder.path)):
        folder.listed(NAME, [*metadata.files], _is_shard)
    return []


def _shards(folder: Folder) -> list[Source]:
    """The files with a shard's suffix. A pattern or a list may name any others too."""
    names = list(folder.names)
    if not folder.is_whole:  # a Megatron pair may be named by its index
        names = [*dict.fromkeys(re.sub(r"\.idx$", ".bin", name) for name in names)]
    shards = list(filter(_is_shard, names))
    if not folder.is_whole and len(shards) < len(names):
        notes = _NOTES if shards else ()
        others = [name for name in names if not is_side_file(name) and not name.endswith(notes)]
        shards = others or (names if folder.is_named else [])
    files = folder.take(shards)
    _refuse_lone_indexes(folder, {file.name for file in files})
    folder.pass_over(filter(is_side_file, folder.names))
    return [
        Source(TABLE if is_table else BARE, file.path, file.store, (file,), (), is_table)
        for file in files
        for is_table in [file.path.endswith(TABLE_SUFFIXES)]
    ]


def _refuse_lone_indexes(folder: Folder, shards: set[str]) -> None:
    for suffix, of_tokens in _INDEXES.items():
        for index in [name for name in folder.names if name.endswith(suffix)]:
            name = index.removesuffix(suffix) + of_tokens
            if name not in shards and not folder.file(name):
                message = f"is an index, and its {of_tokens} is missing. Put the two side by side."
                folder.refuse(name, f"{folder.path}/{index} {message}")


def _has_ids(file: File) -> bool:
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
    named = (one.name for one in FORMATS if one.container and source.path.endswith(one.suffixes))
    return next(named, source.layout) if source.is_table else BARE


class _Tokens(Kind):
    described = f"token files ({', '.join(SUFFIXES)}, Arrow, Parquet or MDS). Check the path"
    layouts = (_listings, indexed_tables, _prepared, _shards)
    prefix_of = ".bin"
    sorts_braces = True

    def is_data(self, name: str) -> bool:
        return _is_shard(name.lower()) or name.endswith(".npz")

    def settle(self, sources: list[Source]) -> list[Source]:
        """A table without ids, beside token files, describes them or holds their text."""
        if all(source.is_table for source in sources):
            return sources
        return [one for one in sources if not one.is_table or _has_ids(one.files[0])]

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
