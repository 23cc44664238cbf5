"""Signs that bare ids are something else. They are strong but not conclusive, so they only warn."""

import re
import struct

import numpy as np

from shardfeed.formats.tokens.look import Look
from shardfeed.formats.tokens.widths import LARGEST_ID, width_doubt

_SMALLEST = 1024  # bytes; in a shorter file, any of these signs may be chance
_HEADER_SIZES = {*range(4, 68, 4), 128, 256, 512, 1024, 2048, 4096}
_FEWEST_IDS = 16
_FIELDS = 32  # bytes at the start, in which a header's counts are looked for
_LAYOUTS = [  # of those bytes: the width of a field, and how to read them all
    (width, struct.Struct(f"{order}{_FIELDS // width}{code}").unpack_from)
    for order in "<>"
    for code, width in (("I", 4), ("Q", 8))
]
# The upper byte of a 16-bit float: between 0 and 1; and at least 512 in size, or no number.
_FRACTION = re.compile(rb"[\1-\x3b]")
_LARGE = re.compile(rb"[\x60-\x7f\xe0-\xff]")
_TEXT = re.compile(rb".{0,16}?([\t\n\r -~]{28,})", re.S)
_MAGIC = re.compile(rb"[A-Z]{4}[\1-\x09]\0\0\0|[A-Z][A-Z0-9_]{5,14}\0\0|[A-Z][A-Z0-9_]{7}")


def bare_doubt(look: Look, dtype: np.dtype) -> str | None:
    """A warning to follow the file's name, if it does not look like bare ids of `dtype`."""
    data = look.data
    if len(data) < _SMALLEST:
        return width_doubt(data, dtype)
    if not data.lstrip(b"\0"):
        return "its start, middle and end hold only zeros, as after a failed download. Check it."
    if dtype.itemsize > 1 and not data.lstrip(b"\0\1") and b"\1\1" in data:
        return (
            "it holds only the bytes 0 and 1, as a mask does, and would be read as ids. Choose "
            "the token files with a pattern."
        )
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
    if count := _stated_count(look, dtype):
        return f"the number {count:,}, which matches its size"
    if dtype.itemsize >= 4:
        first = np.frombuffer(look.head[:_FIELDS], f"<i{dtype.itemsize}")  # -100 may be padding
        if np.abs(first).max() >= 16 * LARGEST_ID and 0 < _largest_id(look, dtype) < LARGEST_ID:
            return "values far above all later ones"
    return None


def _largest_id(look: Look, dtype: np.dtype) -> int:
    """Of those that lie past any likely header."""
    later = look.data[_SMALLEST // 2 :]
    return int(np.frombuffer(later, dtype, len(later) // dtype.itemsize).max())


def _stated_count(look: Look, dtype: np.dtype) -> int | None:
    """A number at the file's start, or a product of two, that counts the values after a header."""
    size, itemsize = look.file.size, dtype.itemsize
    for width, unpack in _LAYOUTS:
        fields = unpack(look.head)
        for place, field in enumerate(fields):
            if not 0 < field <= size:
                continue
            end, wider = (place + 1) * width, width > itemsize
            rests = (size - field, size - 2 * field, size - 4 * field, size - 8 * field)
            headers = _HEADER_SIZES.intersection(rests)
            counts = bool(headers) and end <= max(headers)
            # Ids could match by chance, so only a header that is nothing but a shape counts.
            shape = (field, fields[0] * field)[place] if place < 2 else 0
            is_shape = shape * itemsize == size - end
            if not (counts or is_shape):
                continue
            largest_id = _largest_id(look, dtype)
            if largest_id < _FEWEST_IDS:  # neighbours would often spell a count
                return None
            if counts and (wider or field > 2 * largest_id):  # so it is no id
                return int(field)
            if is_shape and (wider or largest_id >= _SMALLEST):
                return int(shape)
    return None


def _are_half_floats(data: bytes) -> bool:
    """Whether these are float16 or bfloat16: of ordinary size and both signs, or whole numbers."""
    upper = data[1::2]
    if (_FRACTION if upper.isascii() else _LARGE).search(upper):  # ids end here
        return False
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
