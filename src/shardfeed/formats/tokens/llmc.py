"""llm.c and modded-nanogpt: 256 int32 of header (magic, version, token count), then tokens."""

import struct

import numpy as np

from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.tokens.base import TokenFile, check_size, corrupt
from shardfeed.formats.tokens.look import MOST_INT32, Look, TokenFormat, TokenWriter

HEADER_SIZE = 1024
KINDS: dict[int, tuple[int, np.dtype]] = {  # magic: version, dtype
    20240520: (1, np.dtype("<u2")),
    20240801: (7, np.dtype("<u4")),
}
_OTHER_MAGICS = {20240326, 20240327, 20240328, 20240522, 20240527, 20240803}


def read(look: Look) -> TokenFile | None:
    magic = int.from_bytes(look.head[:4], "little")
    if magic in _OTHER_MAGICS:
        raise DataError(
            f"{look.file} is an llm.c file of weights, a tokenizer or the like (magic {magic}), "
            "not of tokens. Choose the token files with split= or a pattern."
        )
    if magic not in KINDS:
        return None
    if look.file.size < HEADER_SIZE:
        raise corrupt(look.file, "it ends inside its llm.c header")
    version, count = struct.unpack_from("<II", look.head, 4)
    expected, dtype = KINDS[magic]
    if version != expected:
        raise corrupt(look.file, f"its llm.c header has version {version}, not {expected}")
    check_size(look.file, HEADER_SIZE + count * dtype.itemsize)
    return look.found("llmc", dtype, HEADER_SIZE)


class LlmcWriter(TokenWriter):
    """Writes the header that llm.c has for the width of the ids."""

    def _header(self, count: int) -> bytes:
        if count > MOST_INT32:
            raise ConfigError(
                f"An llm.c shard holds at most {MOST_INT32:,} tokens, not {count:,}. Lower "
                "shard_tokens, or use the npy format."
            )
        magic = next(magic for magic, (_, dtype) in KINDS.items() if dtype == self.dtype)
        return struct.pack("<3i", magic, KINDS[magic][0], count).ljust(HEADER_SIZE, b"\0")


FORMAT: TokenFormat = TokenFormat("llmc", read, (".bin",), writer=LlmcWriter)
