"""Tells from their values whether bare ids have another width than they are read with."""

import numpy as np

_LARGEST_ID = 1 << 20  # no vocabulary in use comes near it
_FEWEST = 8  # ids, below which a pattern may be chance


def likelier_dtype(data: bytes, dtype: np.dtype) -> str | None:
    """The dtype that these bytes more likely have than `dtype`, if there is one.

    They must start at a multiple of 8 in their file.
    """
    for name, width in (("int64", 8), ("uint32", 4), ("uint16", 2)):
        if width > dtype.itemsize and _fits_wider(data, width):
            return name
    if dtype.itemsize < 4 or not _too_large(data, dtype):
        return None
    if dtype.itemsize == 8 and not _too_large(data, np.dtype("<u4")):
        return "uint32"
    return "uint16"


def width_doubt(data: bytes, dtype: np.dtype) -> str | None:
    """A warning for the user, if these bytes do not look like ids of `dtype`."""
    likely = likelier_dtype(data, dtype)
    if likely is None:
        return None
    if np.dtype(likely).itemsize > dtype.itemsize:
        sign = "every second id is 0 or nearly so"
    elif not _too_large(data, dtype.newbyteorder(">")):
        return f"the ids look big-endian. Write them again as little-endian {dtype}."
    else:
        sign = f"most ids are above {_LARGEST_ID:,}"
    return f'read as {dtype}, {sign}. The file looks like {likely}: pass dtype="{likely}".'


def _fits_wider(data: bytes, width: int) -> bool:
    """Whether the values of this width are all small, and yet too large to be a tiny vocabulary."""
    if len(data) % width or data[width - 1 :: width].strip(b"\0"):
        return False
    values = np.frombuffer(data, f"<u{width}")
    if values.max(initial=0) >= _LARGEST_ID:
        return False
    # With narrower ids of a tiny vocabulary, the upper halves would be as large as the lower.
    lower, upper = values % (1 << 4 * width), values >> 4 * width
    return bool(np.count_nonzero(lower > max(upper.max(initial=0), 3)) >= _FEWEST)


def _too_large(data: bytes, dtype: np.dtype) -> bool:
    values = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    wrong = np.count_nonzero((values >= _LARGEST_ID) | (values < -100))
    return bool(2 * wrong > np.count_nonzero(values))
