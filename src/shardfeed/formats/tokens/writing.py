"""What the writers of token formats share."""

import contextlib
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

MOST_INT32 = 2**31 - 1


class TokenWriter(ABC):
    """Streams tokens to one shard, behind a header that is filled in at the end."""

    suffix = ".bin"

    def __init__(self, stem: Path, vocab_size: int) -> None:
        self.path = stem.with_name(stem.name + self.suffix)
        self.dtype = self._dtype(vocab_size)
        self._count = 0
        self._file = open(self.path, "wb")  # noqa: SIM115 - until `close` or `discard`
        self._file.write(self._header(0))

    def write(self, tokens: np.ndarray) -> None:
        """Append ids, which must be below `vocab_size`."""
        self._file.write(tokens.astype(self.dtype, copy=False).data)
        self._count += len(tokens)

    def close(self, ends: np.ndarray) -> list[Path]:
        """Complete a shard whose documents end at `ends`. Returns its files, the tokens' last."""
        self._file.seek(0)
        self._file.write(self._header(self._count))
        self._file.close()
        return [self.path]

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)

    def _dtype(self, vocab_size: int) -> np.dtype:
        return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")

    @abstractmethod
    def _header(self, count: int) -> bytes:
        """Of one size, whatever the count."""
