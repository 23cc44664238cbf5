"""Dolma and OLMo: bare tokens in a file called `x.npy`, and documents in an optional `x.csv.gz`.

open-instruct writes the same, with a loss mask beside each part.
"""

import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from itertools import islice

import numpy as np

from shardfeed.formats.tokens.base import CHUNK, Bounds, TokenFile, check_size, corrupt
from shardfeed.formats.tokens.headerless import bare_ids, refuse_foreign, wider_dtype
from shardfeed.formats.tokens.look import Look, Side, TokenFormat
from shardfeed.storage.files import File

_MASK = Side("labels_mask_part_*", "token_ids_part_*", mask="labels_mask_part_*")
_SMALL_SIDE_FILE = 1 << 16
_LONGEST_LINE = 1 << 20


class _DocumentSpans(Bounds):
    """The `.csv.gz` file."""

    def __init__(self, side_file: File, file: File, width: int) -> None:
        self.side_file: File = side_file
        self._file = file
        self._width = width

    def starts(self, near: int = 0) -> Iterator[np.ndarray]:
        spans, end = _spans(self.side_file, self._file.size // self._width), 0
        while len(chunk := np.fromiter(islice(spans, CHUNK), np.dtype((np.int64, 2)))):
            end = int(chunk[-1, 1])
            yield chunk[:, 0]
        check_size(self._file, end * self._width, self.side_file)


def read(look: Look) -> TokenFile | None:
    if not look.name.endswith(".npy"):
        return None
    file, dtype = look.file, look.options.dtype
    side_file = look.sibling(file.name[:-4] + ".csv.gz")
    mask = look.sibling(name) if dtype is None and (name := _MASK.beside(look.name)) else None
    if mask and mask.size and file.size in (mask.size * width for width in (1, 2, 4, 8)):
        dtype = np.dtype(f"<u{file.size // mask.size}")  # the mask has a byte a token
        look = look._replace(options=look.options._replace(dtype=dtype))
    if side_file is None:
        return bare_ids(look, "dolma")

    # The side file's last row tells the width, but all the rest must be unpacked to reach it. For
    # a large file the content decides, and the side file confirms it once documents are read.
    if side_file.size > _SMALL_SIDE_FILE:
        if dtype is not None:
            return bare_ids(look, "dolma", _DocumentSpans(side_file, file, dtype.itemsize))
        refuse_foreign(look)
        dtype = np.dtype(wider_dtype(look.data, np.dtype("<u2")) or "<u2")
    else:
        count = max((end for _, end in _spans(side_file, file.size)), default=0)
        dtype = dtype or np.dtype("<u4" if file.size > 2 * count else "<u2")
        check_size(file, count * dtype.itemsize, side_file)
    return look.found("dolma", dtype, bounds=_DocumentSpans(side_file, file, dtype.itemsize))


def _spans(side_file: File, limit: int) -> Iterator[tuple[int, int]]:
    """Each document's start and end. The rows have no header, and go on with id, path and line."""
    with side_file.open(1 << 16) as stored:
        text = io.TextIOWrapper(gzip.GzipFile(fileobj=stored), "utf-8-sig", "replace", newline="")
        rows = csv.reader(_lines(text, side_file, limit))
        previous = 0
        try:
            for row in filter(any, rows):
                start, end = map(int, row[:2])
                if not previous == start <= end <= limit:
                    raise corrupt(
                        side_file,
                        f"line {rows.line_num:,} names tokens {start:,} to {end:,}, which do not "
                        f"follow on from {previous:,} or lie past the end of the token file",
                    )
                previous = end
                yield start, end
        except (ValueError, csv.Error) as error:
            cause = f"line {rows.line_num:,} does not start with two integers and a comma between"
            raise corrupt(side_file, cause) from error
        except (OSError, EOFError, zlib.error) as error:
            raise corrupt(side_file, f"gzip cannot unpack it ({error})") from error


def _lines(text: io.TextIOWrapper, side_file: File, tokens: int) -> Iterator[str]:
    """gzip packs up to a thousand to one, so the tokens must justify what is unpacked."""
    lines, characters = tokens + (1 << 14), 1024 * tokens + _LONGEST_LINE
    while line := text.readline(_LONGEST_LINE):
        lines, characters = lines - 1, characters - len(line)
        if lines < 0 or characters < 0:
            raise corrupt(side_file, "it unpacks to far more than its tokens need")
        yield line


FORMAT: TokenFormat = TokenFormat("dolma", read, (".npy",), (Side("*.csv.gz", "*.npy"), _MASK))
