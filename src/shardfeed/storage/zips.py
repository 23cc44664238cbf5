"""Arrays as the members of an uncompressed zip file, as listings and published indexes hold them.

The zip format's own checksums find any damage as a member is read.
"""

import struct
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from shardfeed.storage.files import File, Store
from shardfeed.storage.index_files import IndexWriter

# What reading a damaged one may raise.
DAMAGE = (zipfile.BadZipFile, EOFError, ValueError, OverflowError, RuntimeError, struct.error)


class ArrayZip(zipfile.ZipFile):
    """Such a file, which may come from anyone, open for reading."""

    def __init__(self, file: File) -> None:
        super().__init__(file.open(1 << 16))
        self._stored = file
        for one in self.infolist():
            if one.compress_type or one.flag_bits & 1 or not 0 <= one.header_offset < file.size:
                raise ValueError(f"its member {one.filename!r} is compressed, encrypted or lost")

    def whole(self, name: str) -> bytes:
        """As `read`, which would copy the bytes twice more."""
        member, read = self.getinfo(name), self._stored.read
        lengths = struct.unpack("<2H", read(member.header_offset + 26, 4))  # of name and extras
        data = read(member.header_offset + 30 + sum(lengths), member.file_size)
        if zlib.crc32(data) != member.CRC:
            raise ValueError(f"its member {name!r} does not match its checksum")
        return data

    def unpack(self, dtypes: Mapping[str, str], writer: IndexWriter) -> None:
        for name, dtype in dtypes.items():
            writer.append(name, [], dtype)
            with self.open(name) as member:
                while data := member.read(np.dtype(dtype).itemsize << 22):
                    writer.append(name, np.frombuffer(data, dtype), dtype)


def write_zip(
    store: Store,
    path: str,
    members: Mapping[str, np.ndarray | bytes],
    comment: bytes = b"",
    scratch: Path | None = None,
) -> None:
    """The file appears whole or not at all. It is first made in the folder `scratch`."""
    with tempfile.NamedTemporaryFile(dir=scratch) as packed:
        with zipfile.ZipFile(packed, "w") as archive:
            archive.comment = comment
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), np.frombuffer(data, np.uint8).data)
        packed.flush()
        store.write(path, Path(packed.name))
