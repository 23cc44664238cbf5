"""Token files. A format is a module with a `FORMAT`, and one entry in `FORMATS`."""

from shardfeed.formats.tokens import (
    arrow,
    datatrove,
    dolma,
    headerless,
    litdata,
    llmc,
    mds,
    megatron,
    npy,
    parquet,
    prepared,
)
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.look import Look, ReadOptions
from shardfeed.storage.files import File, refuse_lfs_pointer

# The strongest evidence comes first. The last one reads or refuses whatever is left.
FORMATS = (
    megatron.FORMAT,
    llmc.FORMAT,
    npy.FORMAT,
    dolma.FORMAT,
    datatrove.FORMAT,
    arrow.FORMAT,
    parquet.FORMAT,
    mds.FORMAT,
    litdata.FORMAT,
    headerless.FORMAT,
)

WRITERS = {one.name: one.writer for one in FORMATS if one.writer}
CONTAINERS = {one.name: one.container for one in FORMATS if one.container}
SUFFIXES = tuple(dict.fromkeys(s for one in FORMATS if not one.container for s in one.suffixes))
TABLE_SUFFIXES = tuple(s for one in FORMATS if one.container for s in one.suffixes)
LISTING_SUFFIX = ".listing"
_SIDES = (*(pair for one in FORMATS for pair in one.sides.items()), *prepared.SIDES)
_NO_TOKENS = (
    *(side for side, _ in _SIDES),
    ".json",
    ".pkl",
    LISTING_SUFFIX,
    *megatron.CACHE_SUFFIXES,
)


def is_side_file(name: str) -> bool:
    """Whether a file that lies among shards is known by its name to be none."""
    return name.endswith(_NO_TOKENS) or name.startswith(dolma.MASK_PREFIX)


def sides_of(shard: str) -> list[str]:
    """The names that the side files of a shard would have."""
    names = [shard.removesuffix(own) + side for side, own in _SIDES if shard.endswith(own)]
    if shard.startswith(dolma.IDS_PREFIX):
        names.append(dolma.MASK_PREFIX + shard.removeprefix(dolma.IDS_PREFIX))
    return names


def shards_of(side_file: str) -> list[str]:
    """The names that the shard of a side file would have."""
    if side_file.startswith(dolma.MASK_PREFIX):
        return [dolma.IDS_PREFIX + side_file.removeprefix(dolma.MASK_PREFIX)]
    return [side_file.removesuffix(side) + own for side, own in _SIDES if side_file.endswith(side)]


def open_tokens(file: File, options: ReadOptions) -> TokenFile:
    """Tell a file's format from its content, and find its ids."""
    return recognise(Look.at(file, options))


def recognise(look: Look) -> TokenFile:
    """`open_tokens` for a file that has been looked at."""
    refuse_lfs_pointer(look.file, look.head)
    for one in FORMATS:
        if stored := one.read(look):
            return stored if one.container else prepared.with_sides(stored, look)
    raise AssertionError("the last format reads or refuses every file")
