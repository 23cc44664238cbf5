"""Token files. A format is a module with a `FORMAT`, and one entry in `FORMATS`."""

import re

from shardfeed._errors import DataError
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
    sides,
)
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.look import Look, Nearby, ReadOptions
from shardfeed.storage.files import File, refuse_lfs_pointer

# The strongest evidence comes first. The last one reads or refuses whatever is left.
FORMATS = (
    megatron.FORMAT,
    llmc.FORMAT,
    npy.FORMAT,
    arrow.FORMAT,
    parquet.FORMAT,
    dolma.FORMAT,
    datatrove.FORMAT,
    mds.FORMAT,
    litdata.FORMAT,
    headerless.FORMAT,
)

WRITERS = {one.name: one.writer for one in FORMATS if one.writer}
CONTAINERS = {one.name: one.container for one in FORMATS if one.container}
SUFFIXES = tuple(dict.fromkeys(s for one in FORMATS if not one.container for s in one.suffixes))
TABLE_SUFFIXES = tuple(s for one in FORMATS if one.container for s in one.suffixes)
LISTING_SUFFIX = ".listing"
SIDES = (*(side for one in FORMATS for side in one.sides), *sides.PREPARED)

_MASKS = [side for side in SIDES if side.mask]
_SIDE_STARTS = tuple(side.pattern[:-1] for side in SIDES if side.pattern.endswith("*"))
_SIDE_ENDS = tuple(side.pattern[1:] for side in SIDES if side.pattern.startswith("*"))
_SHARD_ENDS = (*SUFFIXES, *TABLE_SUFFIXES)
_NO_TOKENS = (*_SIDE_ENDS, ".json", ".pkl", LISTING_SUFFIX, *megatron.CACHE_SUFFIXES)
_ONE_OF_SEVERAL = re.compile(r"[0-9]-of-[0-9]")


def is_side_file(name: str) -> bool:
    """Whether a file that lies among shards is known by its name to be none."""
    return name.endswith(_NO_TOKENS) or name.startswith(_SIDE_STARTS)


def is_shard(name: str) -> bool:
    """Whether a file is named as a shard of some format is."""
    return name.endswith(_SHARD_ENDS) and not is_side_file(name)


def sides_of(shard: str) -> list[str]:
    """The names that the side files of a shard would have."""
    return [name for side in SIDES if (name := side.beside(shard))]


def shards_of(side_file: str) -> list[str]:
    """The names that the shard of a side file would have."""
    return [name for side in SIDES if (name := side.shard_of(side_file))]


def open_tokens(file: File, options: ReadOptions, nearby: Nearby | None = None) -> TokenFile:
    """Tell a file's format from its content, and find its ids."""
    return recognise(Look.at(file, options, nearby))


def recognise(look: Look) -> TokenFile:
    """`open_tokens` for a file that has been looked at.

    It may have no tokens only if its header or index says so, as for a writer that got no data.
    """
    refuse_lfs_pointer(look.file, look.head)
    if is_side_file(look.name) and any(side.shard_of(look.name) for side in _MASKS):
        raise DataError(
            f"{look.file} is a loss mask, not token ids. Open the token file beside it, which "
            "uses it."
        )
    for one in FORMATS:
        if stored := one.read(look):
            if stored.is_empty and _ONE_OF_SEVERAL.search(look.name):
                raise DataError(f"{look.file} is empty. Copy or write it again.")
            return stored if one.container else sides.with_sides(stored, look, _MASKS)
    raise AssertionError("the last format reads or refuses every file")
