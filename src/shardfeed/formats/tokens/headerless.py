"""Bare token ids, as nanoGPT writes them."""

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import Bounds, TokenFile
from shardfeed.formats.tokens.foreign import refuse_foreign
from shardfeed.formats.tokens.look import Look, TokenFormat
from shardfeed.formats.tokens.widths import likelier_dtype, width_doubt

_UINT16 = np.dtype("<u2")
_FEWEST_ZEROS = 1024  # bytes


def read(look: Look) -> TokenFile:
    if look.options.dtype is None and not look.file.name.endswith(".bin"):
        refuse_foreign(look)
        raise DataError(
            f"{look.file} is in no known token format. If it holds bare token ids and no header, "
            'give their dtype, such as dtype="uint16". If it holds text, run `shardfeed prepare '
            "text`."
        )
    return bare_ids(look, "headerless")


def bare_ids(look: Look, format: str, bounds: Bounds | None = None) -> TokenFile:
    """A file that records no dtype: the user's, or else uint16, checked against the content."""
    refuse_foreign(look)
    dtype, data = look.options.dtype, b"".join(look.samples)
    if dtype is None and (likely := likelier_dtype(data, _UINT16)):
        raise DataError(
            f"{look.file} has no header and looks {8 * np.dtype(likely).itemsize}-bit: read as "
            f'uint16, every second id would be 0 or nearly so. Pass dtype="{likely}", or whatever '
            "dtype it was written with."
        )
    doubt = None if dtype is None else width_doubt(data, dtype)
    if len(data) >= _FEWEST_ZEROS and data.count(0) == len(data):
        doubt = "its start, middle and end hold only zeros, as after a failed download. Check it."
    stored = look.found(format, dtype or _UINT16, bounds=bounds)
    return stored._replace(doubts=(doubt,)) if doubt else stored


FORMAT: TokenFormat = TokenFormat("headerless", read, (".bin",))
