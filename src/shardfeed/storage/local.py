"""Files on a mounted file system."""

import itertools
import os
import shutil
import stat
import uuid
from collections.abc import Sequence
from pathlib import Path

from shardfeed._errors import DataError
from shardfeed.storage.files import File, Store

_SMALL_READ = 1 << 16
_FEW_LOOKS = 300
_NAMES_PER_LOOK = 50  # so that a mix of a large folder's files does not list it once for each
_ABSENT = (FileNotFoundError, NotADirectoryError, ValueError)  # the last: no possible name


class LocalStore(Store):
    """Every file that the operating system can open."""

    def stat(self, path: str) -> File | None:
        try:
            status = os.stat(path)
        except _ABSENT:
            return None
        except OSError as error:
            raise _unreadable(path, error) from error
        if not stat.S_ISREG(status.st_mode):
            return None
        change = hash((status.st_ctime_ns, status.st_ino)) or 1
        return File(path, status.st_size, str(status.st_mtime_ns), self, change)

    def listdir(self, path: str) -> list[str] | None:
        try:
            return os.listdir(path or "/")
        except _ABSENT:
            return None
        except OSError as error:
            raise _unreadable(path, error) from error

    def glance(self, path: str, looks: int) -> list[str] | None:
        if looks > _FEW_LOOKS:
            return super().glance(path, looks)
        most = _NAMES_PER_LOOK * looks
        try:
            with os.scandir(path or "/") as entries:
                names = [entry.name for entry in itertools.islice(entries, most + 1)]
        except OSError:
            return None
        return names if len(names) <= most else None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def as_written(self, path: str) -> str | None:
        return None if "://" in path else os.path.abspath(path)

    def read(self, file: File, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        try:
            descriptor = os.open(file.path, os.O_RDONLY)
            try:
                if hasattr(os, "posix_fadvise") and all(n < _SMALL_READ for _, n in ranges):
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead
                parts = [_read_whole(descriptor, offset, length) for offset, length in ranges]
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _unreadable(file.path, error) from error
        if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.version):
            raise DataError(
                f"{file} changed after it was opened. Restore it, or open the data again."
            )
        return parts

    def write(self, path: str, source: Path) -> None:
        unfinished = Path(f"{path}.{uuid.uuid4().hex}.unfinished")
        try:
            unfinished.parent.mkdir(exist_ok=True)
            try:
                shutil.copyfile(source, unfinished)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)
        except OSError as error:
            raise _unwritable(path, error) from error

    def remove(self, path: str) -> None:
        try:
            Path(path).unlink(missing_ok=True)
        except OSError as error:
            raise _unwritable(path, error) from error


LOCAL = LocalStore()


def _read_whole(descriptor: int, offset: int, length: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    while len(data) < length:
        more = os.pread(descriptor, length - len(data), offset + len(data))
        if not more:
            raise OSError(0, "it ends too early")
        data += more
    return data


def _unreadable(path: str, error: OSError) -> DataError:
    return DataError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.")


def _unwritable(path: str, error: OSError) -> DataError:
    return DataError(f"Cannot change {path}: {error.strerror}. Check the folder's room and rights.")
