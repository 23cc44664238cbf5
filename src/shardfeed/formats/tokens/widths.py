"""Tells from their values whether bare ids have another width than they are read with.

The bytes that are given must start at a multiple of 8 in their file.
"""

import zlib

import numpy as np

LARGEST_ID = 1 << 20  # no vocabulary in use comes near it
_FEWEST = 8  # ids, below which a pattern may be chance
_SIXTEENTHS = bytes(byte // 16 for byte in range(256))
# Each dtype that bare ids may have, its width, and a bound on its ids.
_WIDE = (("int64", 8, 1 << 32), ("uint32", 4, LARGEST_ID), ("uint16", 2, 1 << 8))
_FEWEST_BYTES = 1024  # from which the spread of single bytes tells something


def wider_dtype(data: bytes, dtype: np.dtype) -> str | None:
    """The dtype that these bytes more likely have, if there is one that is wider than `dtype`."""
    for name, width, bound in _WIDE:
        if width > dtype.itemsize and _fits_wider(data, width, bound):
            return name
    return None


def width_doubt(data: bytes, dtype: np.dtype) -> str | None:
    """A warning for the user, if these bytes do not look like ids of `dtype`."""
    if likely := wider_dtype(data, dtype) or _nearly_wider(data, dtype):
        sign = "every second id is 0 or nearly so"
    elif dtype.itemsize > 1 and _are_single_bytes(data):
        likely, sign = "uint8", "the ids skip all values with a byte above 127"
    elif dtype.itemsize >= 4 and not _too_large(data, dtype):
        return None
    elif _are_big_endian(data, dtype):
        return f"the ids look big-endian. Write them again as little-endian {dtype}."
    elif dtype.itemsize >= 4 and _halves_are_alike(data, dtype.itemsize):
        sign = f"most ids are above {LARGEST_ID:,}"
        likely = "uint16" if _are_pairs(data, np.dtype("<u4")) else "uint32"
    else:
        return None
    return f'read as {dtype}, {sign}. The file looks like {likely}: pass dtype="{likely}".'


def _fits_wider(data: bytes, width: int, bound: int) -> bool:
    """Whether the values of this width are all small, and yet too large to be a tiny vocabulary."""
    if len(data) % width or int.from_bytes(data[:width], "little") >= bound:
        return False
    if np.frombuffer(data, f"<u{width}").max(initial=0) >= bound:
        return False
    lower, upper = _halves(data, width)
    # With narrower ids of a tiny vocabulary, the upper halves would be as large as the lower.
    return bool(np.count_nonzero(lower > max(upper.max(initial=0), 3)) >= _FEWEST)


def _nearly_wider(data: bytes, dtype: np.dtype) -> str | None:
    """As `wider_dtype`, but for ids among negative padding, or in a file that is cut short."""
    for name, width, bound in _WIDE[:2]:
        first = int.from_bytes(data[:width], "little", signed=True)
        if width > dtype.itemsize and -100 <= first < bound:
            values = np.frombuffer(data, f"<i{width}", len(data) // width)
            padding = (values < 0) & (values >= -100)
            if _fits_wider(values[~padding].tobytes(), width, bound):
                return name.removeprefix("u") if padding.any() else name
    return None


def _are_single_bytes(data: bytes) -> bool:
    """In wider ids that pass 255, half of the low bytes would be above 127."""
    if len(data) < _FEWEST_BYTES or not data.isascii():
        return False
    return len(set(data[1::2])) >= _FEWEST and _halves_are_alike(data, 2)


def _are_big_endian(data: bytes, dtype: np.dtype) -> bool:
    """Ids of 32 bits or more must be known to be too large as they are."""
    if dtype.itemsize >= 4:
        return not _too_large(data, dtype.newbyteorder(">"))
    if dtype.itemsize == 1 or len(data) < _FEWEST_BYTES:
        return False
    low, high = data[:-1:2], data[1::2]  # in text, small ids are the most common
    if high.isascii() or 2 * _rough_sum(low) >= _rough_sum(high) + 15 * len(high):
        return False
    return 2 * sum(low) < sum(high) and len(set(high)) > 128


def _rough_sum(data: bytes) -> int:
    """The sum of up to 4 KiB, each rounded down to a multiple of 16. Adler-32 adds quickly."""
    return 16 * (zlib.adler32(data.translate(_SIXTEENTHS), 0) & 0xFFFF)


def _are_pairs(data: bytes, dtype: np.dtype) -> bool:
    return _too_large(data, dtype) and _halves_are_alike(data, dtype.itemsize)


def _too_large(data: bytes, dtype: np.dtype) -> bool:
    values = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    wrong = np.count_nonzero((values >= LARGEST_ID) | (values < -100))
    return bool(2 * wrong > np.count_nonzero(values))


def _halves_are_alike(data: bytes, width: int) -> bool:
    """Two narrower ids come from one distribution. The halves of one large number do not."""
    lower, upper = _halves(data, width)
    varied = 4 * len(np.unique(upper)) >= len(np.unique(lower))
    return varied and bool(8 * upper.mean() >= lower.mean())


def _halves(data: bytes, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The lower and the upper half of each value of this width."""
    halves = np.frombuffer(data, f"<u{width // 2}", len(data) // width * 2)
    return halves[::2], halves[1::2]
