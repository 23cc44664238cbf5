"""Megatron and fairseq: bare tokens in `x.bin`, described by `x.idx`.

After its header, the index holds each sequence's length (int32), each sequence's first byte
(int64), and each document's first sequence (int64). fairseq's has no documents.

GPT-NeoX writes its labels as a second pair of files, with -100 or the token itself for each token.
"""

import struct
from pathlib import Path

import numpy as np

from shardfeed._errors import DataError
from shardfeed.formats.tokens.base import SeekableBounds, TokenFile, check_size, corrupt
from shardfeed.formats.tokens.headerless import unless_mask
from shardfeed.formats.tokens.look import MOST_INT32, Look, Side, TokenFormat, TokenWriter
from shardfeed.storage.files import File, refuse_lfs_pointer

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_FAIRSEQ_HEADER_SIZE = HEADER.size - 8

# Arrays of integers that a training run leaves near the data. They would pass for tokens.
CACHE_SUFFIXES = (
    *(f"_{kind}_idx.npy" for kind in ("doc", "sample", "shuffle")),
    *(f"-{kind}_index.npy" for kind in ("document", "sample", "shuffle")),
    *(f"-{kind}_index.npy" for kind in ("dataset", "dataset_sample")),  # of a blend
)


class _MegatronIndex(SeekableBounds):
    """The `.idx` file."""

    def __init__(self, index: File, data_size: int) -> None:
        self._file = index
        self.dtype, self._sequences, self._documents, self._lengths_at = _read_header(index)
        self._pointers_at = self._lengths_at + 4 * self._sequences
        self._bounds_at = self._lengths_at + 12 * self._sequences
        self._data_size = data_size
        count = self._documents or self._sequences
        super().__init__(index, count, data_size // self.dtype.itemsize)

    def described_size(self) -> int:
        """The size that the `.bin` should have."""
        if self._sequences == 0:
            return 0
        ranges = [(self._pointers_at - 4, 4), (self._bounds_at - 8, 8)]
        if self._documents:
            ranges.append((self._bounds_at + 8 * self._documents, 8))
        length, pointer, *end = (
            int.from_bytes(b, "little") for b in self._file.read_ranges(ranges)
        )
        if end and end[0] != self._sequences:
            raise corrupt(
                self._file, f"its documents hold {end[0]:,} of its {self._sequences:,} sequences"
            )
        return pointer + length * self.dtype.itemsize

    def sequence_start(self, share: float) -> int:
        number = round(share * self._sequences)
        return int(self._sequence_starts(number, number)[0])

    def _read(self, first: int, last: int) -> np.ndarray:
        if not self._documents:
            return self._sequence_starts(first, last)[:-1]
        bounds = np.frombuffer(
            self._file.read(self._bounds_at + 8 * first, 8 * (last - first)), "<i8"
        )
        low, high = int(bounds.min()), int(bounds.max())
        if low < 0 or high > self._sequences:
            raise corrupt(self._file, "a document names a sequence that does not exist")
        return np.asarray(self._sequence_starts(low, high)[bounds - low])

    def _sequence_starts(self, first: int, last: int) -> np.ndarray:
        """The first tokens of sequences `first` to `last` inclusive, which may be the end."""
        stored = min(last + 1, self._sequences) - first
        lengths, pointers = self._file.read_ranges(
            [
                (self._lengths_at + 4 * first, 4 * (last - first)),
                (self._pointers_at + 8 * first, 8 * stored),
            ]
        )
        starts = np.frombuffer(pointers, "<i8")
        if last == self._sequences:
            starts = np.append(starts, self._data_size)
        sizes = np.frombuffer(lengths, "<i4").astype(np.int64) * self.dtype.itemsize
        if (wrong := np.diff(starts) != sizes).any():
            where = first + int(wrong.argmax())
            raise corrupt(self._file, f"sequence {where:,} does not end where the next starts")
        return np.asarray(starts // self.dtype.itemsize)


def read(look: Look) -> TokenFile | None:
    index_file = look.sibling(look.name[:-4] + ".idx") if look.name.endswith(".bin") else None
    if index_file is None:
        return None
    index = _MegatronIndex(index_file, look.file.size)
    check_size(look.file, index.described_size(), index_file)
    return unless_mask(look.found("megatron", index.dtype, bounds=index), look)


def _read_header(index: File) -> tuple[np.dtype, int, int, int]:
    """The dtype, the numbers of sequences and of documents, and the header's size."""
    head = index.read(0, min(index.size, HEADER.size))
    refuse_lfs_pointer(index, head)
    if head.startswith(b"TNTIDX"):
        raise DataError(
            f"{index} has the legacy layout TNTIDX. Write it again with --dataset-impl mmap."
        )
    if not head.startswith(MAGIC):
        raise DataError(
            f"{index} is not a Megatron index. Copy it again, or move it away to read the .bin "
            "beside it as bare token ids."
        )
    if index.size < _FAIRSEQ_HEADER_SIZE:
        raise corrupt(index, "it ends inside its header")
    _, version, code, sequences, bounds = HEADER.unpack(head.ljust(HEADER.size, b"\0"))
    if code in (6, 7):
        raise DataError(f"{index} describes floats, not token ids. Write it with an integer dtype.")
    if version != 1 or code not in DTYPES:
        raise corrupt(index, f"its header has version {version} and dtype code {code}")

    dtype = np.dtype(DTYPES[code])
    if index.size == _FAIRSEQ_HEADER_SIZE + 12 * sequences:
        return dtype, sequences, 0, _FAIRSEQ_HEADER_SIZE
    size = HEADER.size + 12 * sequences + 8 * bounds
    if index.size != size + sequences:  # a multimodal index ends with a byte a sequence
        check_size(index, size)
    # A writer that never ended a document leaves none, and then each sequence counts as one.
    return dtype, sequences, max(bounds - 1, 0), HEADER.size


class MegatronWriter(TokenWriter):
    """Writes each document as one sequence, in the dtype that Megatron itself would choose."""

    def close(self, ends: np.ndarray) -> list[Path]:
        lengths = np.diff(ends, prepend=0)
        if lengths.max(initial=0) > MOST_INT32:
            raise DataError(
                f"A document has {lengths.max():,} tokens, and Megatron's index holds at most "
                f"{MOST_INT32:,}. Divide it, or use the npy format."
            )
        code = next(code for code, dtype in DTYPES.items() if dtype == self.dtype)
        with open(self.path.with_suffix(".idx"), "wb") as index:
            index.write(HEADER.pack(MAGIC, 1, code, len(ends), len(ends) + 1))
            index.write(lengths.astype("<i4").data)
            index.write(((ends - lengths) * self.dtype.itemsize).astype("<i8").data)
            index.write(np.arange(len(ends) + 1, dtype="<i8").data)
        return [self.path.with_suffix(".idx"), *super().close(ends)]

    def _dtype(self, vocab_size: int) -> np.dtype:
        return np.dtype("<u2" if vocab_size < 65_500 else "<i4")

    def _header(self, count: int) -> bytes:
        return b""


_SIDES = (
    Side("*.idx", "*.bin", is_index=True),
    Side("*_label_document.bin", "*_document.bin", mask="_label_document.bin"),
    Side("*_label_document.bin", "*_text_document.bin", mask="_label_document.bin"),
)
FORMAT: TokenFormat = TokenFormat("megatron", read, (".bin",), _SIDES, MegatronWriter)
