"""Signs that bare ids are something else. They are strong but not conclusive, so they only warn."""

import re
import struct
from itertools import pairwise

import numpy as np

from shardfeed.formats.tokens.look import Look
from shardfeed.formats.tokens.widths import LARGEST_ID, width_doubt

_SMALLEST = 1024  # bytes; in a shorter file, any of these signs may be chance
_HEADER_SIZES = {*range(4, 68, 4), 128, 256, 512, 1024, 2048, 4096}
_FEWEST_IDS = 16
_WIDTHS = (1, 2, 4, 8)
_FIELDS = 32  # bytes at the start, in which a header's counts are looked for
_TEXT = re.compile(rb".{0,16}?([\t\n\r -~]{28,})", re.S)
_MAGIC = re.compile(rb"[A-Z]{4}[\1-\x09]\0\0\0|[A-Z][A-Z0-9_]{5,14}\0\0|[A-Z][A-Z0-9_]{7}")


def bare_doubt(look: Look, dtype: np.dtype) -> str | None:
    """A warning to follow the file's name, if it does not look like bare ids of `dtype`."""
    data = b"".join(look.samples)
    if len(data) < _SMALLEST:
        return width_doubt(data, dtype)
    if data.count(0) == len(data):
        return "its start, middle and end hold only zeros, as after a failed download. Check it."
    if dtype.itemsize > 1 and (sign := _header_sign(look, dtype)):
        return (
            f"it seems to start with a header ({sign}), which would be read as ids. Load it with "
            "the library that wrote it, and store the ids with np.save."
        )
    if dtype.itemsize == 2 and _are_half_floats(data):
        return "it seems to hold 16-bit floats, not token ids. Save an integer array with np.save."
    return width_doubt(data, dtype)


def _header_sign(look: Look, dtype: np.dtype) -> str | None:
    # Ids that count up can be printable too, but their high bytes hardly vary.
    text = _TEXT.match(look.head)
    if text and min(len(set(text[1][::2])), len(set(text[1][1::2]))) > 5:
        return repr(text[1][:28].decode())
    if (magic := _MAGIC.match(look.head)) and magic[0][1] != magic[0][3]:
        return repr(magic[0].rstrip(bytes(range(10))).decode())
    later = b"".join(look.samples)[_SMALLEST // 2 :]
    largest_id = int(np.frombuffer(later, dtype, len(later) // dtype.itemsize).max())
    if count := _stated_count(look, dtype, largest_id):
        return f"the number {count:,}, which matches its size"
    if dtype.itemsize >= 4 and 0 < largest_id < LARGEST_ID:
        first = np.frombuffer(look.head[:_FIELDS], f"<i{dtype.itemsize}")  # -100 may be padding
        if np.abs(first).max() >= 16 * LARGEST_ID:
            return "values far above all later ones"
    return None


def _stated_count(look: Look, dtype: np.dtype, largest_id: int) -> int | None:
    """A number at the file's start, or a product of two, that counts the values after a header."""
    size = look.file.size
    if largest_id < _FEWEST_IDS:  # neighbours would often spell a count
        return None
    for order, code, width in (("<", "I", 4), ("<", "Q", 8), (">", "I", 4), (">", "Q", 8)):
        fields = struct.unpack_from(f"{order}{_FIELDS // width}{code}", look.head)
        for place, (before, field) in enumerate(pairwise((0, *fields))):
            if not 0 < field <= size:
                continue
            end, wider = (place + 1) * width, width > dtype.itemsize
            if wider or field > 2 * largest_id:  # so it is no id
                headers = {size - field * one for one in _WIDTHS} & _HEADER_SIZES
                if end <= max(headers, default=0):
                    return int(field)
            # Ids could match by chance, so only a header that is nothing but a shape counts.
            shape = (field, before * field)[place] if place < 2 else 0
            if shape * dtype.itemsize == size - end and (wider or largest_id >= _SMALLEST):
                return int(shape)
    return None


def _are_half_floats(data: bytes) -> bool:
    """Whether these are float16 or bfloat16: of ordinary size and both signs, or whole numbers."""
    bits = np.frombuffer(data, "<u2", len(data) // 2)
    size, negative = bits & 0x7FFF, bits >> 15
    if size.max() >= 0x7C00:
        return False
    if size.max() < 0x6000 and 4 * np.count_nonzero(np.diff(negative)) > len(bits):
        return bool(np.median(size) > 0x1000)
    values = bits.view("<f2")
    if negative.any() or (values != np.floor(values)).any():
        return False
    return len(np.unique(values[values < 1024])) >= 8
