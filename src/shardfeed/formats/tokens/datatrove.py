"""datatrove and nanotron: bare tokens in `x.ds`, and documents' ends (uint64) in `x.ds.index`."""

import re

import numpy as np

from shardfeed.formats.tokens.base import SeekableBounds, TokenFile, check_size, corrupt
from shardfeed.formats.tokens.foreign import refuse_foreign
from shardfeed.formats.tokens.headerless import bare_ids
from shardfeed.formats.tokens.look import Look, TokenFormat
from shardfeed.formats.tokens.side_masks import with_side_mask
from shardfeed.storage.files import File

UNSHUFFLED = "_unshuffled.ds"


class _DocumentEnds(SeekableBounds):
    """The `.ds.index` file."""

    def __init__(self, index: File, num_tokens: int) -> None:
        super().__init__(index, index.size // 8, num_tokens)
        self._file = index

    def _read(self, first: int, last: int) -> np.ndarray:
        if first == 0:
            return np.frombuffer(bytes(8) + self._file.read(0, 8 * (last - 1)), "<i8")
        return np.frombuffer(self._file.read(8 * (first - 1), 8 * (last - first)), "<i8")


def read(look: Look) -> TokenFile | None:
    if not look.name.endswith(".ds"):
        return None
    return with_side_mask(_ids(look), look, ".ds.loss", look.sibling(look.name + ".loss"))


def _ids(look: Look) -> TokenFile:
    file, width = look.file, _recorded_width(look)
    index = look.sibling(file.name + ".index")
    if index is None:
        if width is None:
            return bare_ids(look, "datatrove")
        refuse_foreign(look)
        return look.found("datatrove", np.dtype(f"<u{width}"))

    if index.size % 8:
        raise corrupt(index, f"its {index.size:,} bytes are no whole number of entries")
    count = int.from_bytes(index.read(index.size - 8), "little") if index.size else 0
    width = width or (4 if file.size > 2 * count else 2)
    check_size(file, count * width, index)
    return look.found("datatrove", np.dtype(f"<u{width}"), bounds=_DocumentEnds(index, count))


def _recorded_width(look: Look) -> int | None:
    """From `x.ds.metadata`, whose first line is `tokenizer|width`. Early ones name no width."""
    metadata = look.sibling(look.name + ".metadata")
    text = metadata.read(0, min(metadata.size, 4096)) if metadata else b""
    match = re.match(rb"[^\n]*\|([24])\s*(\n|$)", text)
    return int(match[1]) if match else None


FORMAT: TokenFormat = TokenFormat(
    "datatrove", read, (".ds",), dict.fromkeys((".ds.index", ".ds.metadata", ".ds.loss"), ".ds")
)
