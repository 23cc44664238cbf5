"""NumPy's `.npy`: a 1-D stream of tokens, or 2-D rows that are a document each."""

import functools
import io
import math

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import RowBounds, TokenFile, check_size, corrupt
from shardfeed.formats.tokens.headerless import unless_mask
from shardfeed.formats.tokens.look import Look, TokenFormat, TokenWriter

MAGIC = b"\x93NUMPY"


def read(look: Look) -> TokenFile | None:
    if not look.head.startswith(MAGIC):
        return None
    file = look.file
    data_offset = header_size(look.head)
    try:
        shape, fortran_order, dtype = _parse_header(look.head[:data_offset])
    except Exception as error:  # NumPy lets the errors of Python's own parser through
        raise corrupt(file, "its NumPy header cannot be read") from error

    if dtype.kind == "O":
        raise DataError(
            f"{file} holds object values: a pickle, as NeMo and Megatron-Bridge pack sequences, "
            "which is unsafe to load. Write the rows as Parquet or Arrow."
        )
    if dtype.kind not in "iu":
        raise DataError(f"{file} holds {dtype} values, not token ids. Save an integer array.")
    if dtype.byteorder == ">":
        raise DataError(f"{file} is big-endian. Save it again after astype({dtype.name!r}).")
    if len(shape) not in (1, 2) or min(shape) < 0:
        raise DataError(f"{file} has the shape {shape}. Save tokens as a 1-D or 2-D array.")
    if fortran_order and len(shape) == 2:
        raise DataError(f"{file} is in Fortran order. Save it again after np.ascontiguousarray.")
    check_size(file, data_offset + math.prod(shape) * dtype.itemsize)
    rows = RowBounds(*shape) if len(shape) == 2 else None
    return unless_mask(look.found("npy", dtype, data_offset, rows), look)


def header_size(head: bytes) -> int:
    """Of a file that starts with `head`; 0 if it has no NumPy header."""
    prefix = 10 if head[6:7] == b"\1" else 12
    return prefix + int.from_bytes(head[8:prefix], "little") if head.startswith(MAGIC) else 0


@functools.lru_cache(maxsize=16)  # parsing is slow, and a corpus's shards mostly share a header
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(header)
    major, _ = np.lib.format.read_magic(stream)
    if major == 1:
        return np.lib.format.read_array_header_1_0(stream)
    if major in (2, 3):  # they differ only in how names of fields are encoded
        return np.lib.format.read_array_header_2_0(stream)
    raise ValueError(f"unknown version {major}")


class NpyWriter(TokenWriter):
    """Writes a 1-D array."""

    suffix = ".npy"

    def _header(self, count: int) -> bytes:
        # NumPy's own header leaves room for the shape to grow, so its size is always 128.
        header = io.BytesIO()
        fields = {"descr": self.dtype.str, "fortran_order": False, "shape": (count,)}
        np.lib.format.write_array_header_1_0(header, fields)
        return header.getvalue()


FORMAT: TokenFormat = TokenFormat("npy", read, (".npy",), writer=NpyWriter)
