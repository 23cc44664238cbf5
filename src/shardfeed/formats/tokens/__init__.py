"""Token files. Each format is a module whose `read` returns None for another format's file."""

import numpy as np

from shardfeed.formats.tokens import datatrove, dolma, headerless, llmc, megatron, npy
from shardfeed.formats.tokens.base import Look, TokenFile
from shardfeed.formats.tokens.writing import TokenWriter
from shardfeed.storage.files import File, refuse_lfs_pointer

# The strongest evidence comes first.
READERS = (
    megatron.read,
    llmc.read,
    npy.read,
    dolma.read,
    datatrove.read,
)
WRITERS: dict[str, type[TokenWriter]] = {
    "megatron": megatron.MegatronWriter,
    "llmc": llmc.LlmcWriter,
    "npy": npy.NpyWriter,
}
SUFFIXES = (".bin", ".npy", ".ds")
SHARD_OF_SIDE = {
    ".idx": ".bin",
    ".ds.index": ".ds",
    ".ds.metadata": ".ds",
    ".ds.loss": ".ds",
    ".csv.gz": ".npy",
}
SIDE_SUFFIXES = (*SHARD_OF_SIDE, ".json", ".pkl", *megatron.CACHE_SUFFIXES)


def open_tokens(file: File, dtype: np.dtype | None = None) -> TokenFile:
    """Tell a file's format from its content. `dtype` serves where the format records none."""
    look = Look.at(file, dtype)
    refuse_lfs_pointer(file, look.head)
    for read in READERS:
        if found := read(look):
            return found
    return headerless.read(look)
