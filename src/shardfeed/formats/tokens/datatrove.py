"""datatrove and nanotron: bare tokens in `x.ds`, and documents' ends (uint64) in `x.ds.index`.

`x.ds.loss` has a byte for each token, which is 1 if that token is learnt.
"""

import re
from collections.abc import Collection

import numpy as np

from shardfeed.formats.tokens.base import SeekableBounds, TokenFile, check_size, corrupt
from shardfeed.formats.tokens.headerless import bare_ids, refuse_foreign
from shardfeed.formats.tokens.look import Look, Side, TokenFormat
from shardfeed.storage.files import File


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
    file, (width, tokens) = look.file, _recorded(look)
    index = look.sibling(file.name + ".index")
    if index is None or not (file.size or index.size or tokens == 0):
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


def _recorded(look: Look) -> tuple[int | None, int | None]:
    """From `x.ds.metadata`: `tokenizer|width`, and on the next line the number of tokens.

    Early ones name no width.
    """
    metadata = look.sibling(look.name + ".metadata")
    text = metadata.read(0, min(metadata.size, 4096)) if metadata else b""
    match = re.match(rb"[^\n]*?(?:\|([24]))?\s*(?:\n([0-9]{0,19})|$)", text)
    width, tokens = (int(one) if one else None for one in (match.groups() if match else (0, 0)))
    return width, tokens


def _unshuffled(names: Collection[str]) -> list[str]:
    """datatrove leaves these beside the shuffled files."""
    copies = [name for name in names if name.endswith("_unshuffled.ds")]
    return copies if copies and len(copies) < sum(name.endswith(".ds") for name in names) else []


_SIDES = (
    Side("*.ds.index", "*.ds", is_index=True),
    Side("*.ds.metadata", "*.ds"),
    Side("*.ds.loss", "*.ds", mask=".ds.loss"),
)
FORMAT: TokenFormat = TokenFormat("datatrove", read, (".ds",), _SIDES, copies=_unshuffled)
