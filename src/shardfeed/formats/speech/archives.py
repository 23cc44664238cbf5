"""The members of tars and of Kaldi's archives, wherever those lie."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardfeed import _native
from shardfeed._errors import DataError
from shardfeed.formats.speech.arrays import arrow_strings
from shardfeed.formats.speech.paths import AUDIO_SUFFIXES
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


class ArchiveName(NamedTuple):
    """A file or a folder that holds many rows' payloads, as a source names it.

    It holds nothing of this machine, so an index can keep it.
    """

    source: int
    path: str | None = None  # None if the source is the archive
    first_file: str | None = None  # for a folder of mels: a file that it must hold
    column: str | None = None  # of a compressed table, whose audio is read from the cache
    sizes: Sequence[int] = ()  # the bytes of audio in each of that table's row groups


class Member(NamedTuple):
    """A file in an archive."""

    offset: int
    size: int
    content: bytes = b""  # only of a side file, and only if those were asked for


class AudioTar:
    """A tar's visible files, by name."""

    def __init__(self, file: File, with_sides: bool = False) -> None:
        scans = _native.list_tar, _native.list_tar_through
        names, ranges, contents = scanned(file, *scans, with_sides)
        names, contents = (arrow_strings(*strings).to_pylist() for strings in (names, contents))
        self.members: dict[str, Member] = {}
        for stored, place, content in zip(
            names, ranges.reshape(-1, 2).tolist(), contents, strict=True
        ):
            name = posixpath.normpath(os.fsdecode(stored))
            if posixpath.basename(name).startswith("."):
                continue
            if name in self.members or place[1] < 0:
                raise DataError(
                    f"{file}: the member {name} is a link, is sparse or comes twice. Unpack the "
                    "tar, and give the folder."
                )
            self.members[name] = Member(place[0], place[1], content)

    def audio(self, name: str) -> Member | None:
        """The member that a manifest means. Shar leaves its suffix out, and NeMo adds -sub1."""
        if member := self.members.get(name):
            return member
        suffixed = (name + suffix for suffix in (*AUDIO_SUFFIXES, ".original"))
        names = [re.sub(r"-sub\d+(?=\.\w+$|$)", "", name), *suffixed]
        return next(filter(None, map(self.members.get, names)), None)


class Ark:
    """A Kaldi archive of whole audio files, as ESPnet writes it. Members are named by offset."""

    def __init__(self, file: File) -> None:
        self._file = file

    def audio(self, name: str) -> Member | None:
        offset, total = int(name), self._file.size
        head = self._file.read(offset, min(16, total - offset)) if offset + 8 < total else b""
        if head.startswith(b"RIFF"):
            size = 8 + int.from_bytes(head[4:8], "little")
        elif head.startswith(b"AUDIO"):  # then the width of the size, the size, and any audio file
            offset, size = offset + 6 + head[5], int.from_bytes(head[6 : 6 + head[5]], "little")
        else:
            return None
        return Member(offset, size) if offset + size <= total else None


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
