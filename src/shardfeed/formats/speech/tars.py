"""Runs the native scans of a tar's headers, wherever the tar lies."""

from collections.abc import Callable
from typing import Any

from shardfeed._errors import DataError
from shardfeed.storage.files import File, refuse_lfs_pointer
from shardfeed.storage.reading import direct_table

_REMOTE_WINDOW = 8 << 20  # a request costs as much as megabytes do
_PACKED = {
    b"\x1f\x8b": "gunzip",
    b"\x28\xb5\x2f\xfd": "unzstd",
    b"\xfd7zXZ\0": "unxz",
    b"BZh91AY": "bunzip2",
    b"\x04\x22\x4d\x18": "unlz4",
}


def scanned(
    tar: File, on_disk: Callable[..., Any], through: Callable[..., Any], with_sides: bool
) -> Any:
    """The result of one of a pair of native scans: for a file on a disk, or for any other.

    A `_native.BrokenTar` tells a corrupt or cut tar from a failure of its storage.
    """
    head = tar.read(0, min(tar.size, 32))
    for start, command in _PACKED.items():
        if head.startswith(start):
            raise DataError(
                f"{tar} is compressed, so it cannot be read at random. Unpack it to a plain .tar "
                f"with {command}, or unpack it with tar -xf and give the folder."
            )
    refuse_lfs_pointer(tar, head)

    def window(offset: int, size: int) -> bytes:
        return tar.read(offset, min(max(size, _REMOTE_WINDOW), tar.size - offset))

    if (table := direct_table(tar)) is not None:
        return on_disk(table, with_sides)
    return through(window, tar.path, tar.size, with_sides)
