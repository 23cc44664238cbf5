"""Bare token ids, as nanoGPT writes them."""

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import Bounds, TokenFile
from shardfeed.formats.tokens.doubts import bare_doubt
from shardfeed.formats.tokens.foreign import refuse_foreign
from shardfeed.formats.tokens.look import Look, TokenFormat
from shardfeed.formats.tokens.widths import wider_dtype

_UINT16 = np.dtype("<u2")


def read(look: Look) -> TokenFile:
    if look.options.dtype is None and not look.name.endswith(".bin"):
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
    dtype = look.options.dtype
    if dtype is None and (likely := wider_dtype(look.data, _UINT16)):
        raise DataError(
            f"{look.file} has no header and looks {8 * np.dtype(likely).itemsize}-bit: read as "
            f'uint16, every second id would be 0 or nearly so. Pass dtype="{likely}", or whatever '
            "dtype it was written with."
        )
    stored = look.found(format, dtype or _UINT16, bounds=bounds)
    doubt = bare_doubt(look, stored.dtype)
    return stored._replace(doubts=(doubt,)) if doubt else stored


FORMAT: TokenFormat = TokenFormat("headerless", read, (".bin",))
