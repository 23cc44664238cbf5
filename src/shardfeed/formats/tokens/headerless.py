"""Bare token ids, as nanoGPT writes them."""

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import Look, TokenFile

_UINT16 = np.dtype("<u2")
_NOT_TOKENS = {
    b"\x1f\x8b\x08\x00": "compressed with gzip. Unpack it",
    b"\x1f\x8b\x08\x08": "compressed with gzip. Unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    b"PK\x03\x04": "a zip archive, as torch.save and np.savez write. Store the ids with np.save",
    b"PAR1": "a Parquet file. Tokenize it with `shardfeed prepare text`",
}


def read(look: Look) -> TokenFile:
    if look.dtype is None and not look.file.name.endswith(".bin"):
        raise DataError(
            f"{look.file} is in no known token format. If it holds bare token ids, give their "
            'dtype, such as dtype="uint16". If it holds text, run `shardfeed prepare text`.'
        )
    return look.found("headerless", assumed_dtype(look))


def assumed_dtype(look: Look) -> np.dtype:
    """The user's dtype; else uint16, unless the content speaks against it."""
    if look.dtype is not None:
        return look.dtype
    if verdict := _NOT_TOKENS.get(look.head[:4]):
        raise DataError(f"{look.file} is {verdict}. If it does hold bare ids, give their dtype.")
    if look.looks_32_bit():
        raise DataError(
            f"{look.file} has no header and looks 32-bit: read as uint16, every second id would "
            'be 0 to 3. Pass dtype="uint32", or whatever dtype it was written with.'
        )
    return _UINT16
