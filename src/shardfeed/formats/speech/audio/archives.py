"""The files that hold many rows' audio, as an index names them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from shardfeed.formats.speech.audio.clips import AudioFinder
from shardfeed.formats.speech.audio.discovery import AudioSource
from shardfeed.storage.decoded import decoded
from shardfeed.storage.files import File


class ArchiveName(NamedTuple):
    """A tar or a table. It holds nothing of this machine, so an index can keep it."""

    source: int
    tar: str | None = None  # as the source names it; None if the source is the archive
    column: str | None = None  # of a compressed table, whose audio is read from the cache
    sizes: Sequence[int] = ()  # the bytes of audio in each of that table's row groups

    def find(self, source: AudioSource, finder: AudioFinder) -> File | None:
        if self.tar is not None:
            return finder.file(self.tar)
        file = source.files[0]
        if self.column is None:
            return file
        decode = partial(_decode_group, file, self.column)
        return decoded([file], ["audio-files-1", self.column], self.sizes, decode)


def no_such_member(tar: str, name: str) -> str:
    return f"{tar} has no member {name}. Copy the tar again"


def _decode_group(file: File, column: str, number: int) -> bytes:
    from shardfeed.formats.speech.audio.embedded import decode_group

    return decode_group(file, column, number)
