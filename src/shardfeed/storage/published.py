"""Indexes put beside the data, so that no other node has to scan it.

Each is one uncompressed zip file in the folder `.shardfeed` beside the first file that it covers.
"""

import posixpath
import re
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from shardfeed._errors import warn
from shardfeed.storage.files import File, Store, for_each

_FOLDER = ".shardfeed"
_SUFFIX = ".index"
_MEMBER = re.compile(r"\w[\w.-]*")
_STEP = 32 << 20


def places(files: Sequence[File]) -> list[tuple[str, int, str]]:
    """What identifies the files wherever their folder is mounted or served."""
    home = "/" + files[0].folder
    return [(posixpath.relpath("/" + file.path, home), file.size, file.version) for file in files]


def publish(folder: Path, name: str, beside: File) -> str:
    """Put the index in `folder` beside the data, and return its path."""
    path = _path(name, beside)
    with tempfile.NamedTemporaryFile(dir=folder.parent, suffix=".unfinished") as packed:
        with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
            for member in sorted(folder.iterdir()):
                archive.write(member, member.name)
        packed.flush()
        beside.store.write(path, Path(packed.name))
    return path


def fetch(name: str, beside: File, folder: Path) -> bool:
    """Unpack a published index into the new `folder`, if there is a sound one."""
    file = beside.store.stat(_path(name, beside))
    if file is None:
        return False
    folder.mkdir()
    try:
        with zipfile.ZipFile(file.open(_STEP)) as archive:
            for member in archive.infolist():
                if member.compress_type or member.flag_bits & 1 or not is_name(member.filename):
                    raise zipfile.BadZipFile(f"unexpected member {member.filename!r}")
                with archive.open(member) as source, open(folder / member.filename, "wb") as out:
                    shutil.copyfileobj(source, out, _STEP)
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        warn_damaged(name, beside)
        shutil.rmtree(folder)
        return False
    return True


def warn_damaged(name: str, beside: File) -> None:
    warn(f"{_path(name, beside)} is damaged, so the index is built here. Publish it again.")


def is_name(name: str) -> bool:
    """Whether an array's name is a plain file name. A published index may come from anyone."""
    return _MEMBER.fullmatch(name) is not None


def published_in(store: Store, folder: str) -> list[File]:
    """The indexes published beside the files of a folder."""
    names = sorted(store.listdir(f"{folder}/{_FOLDER}") or ())
    paths = [f"{folder}/{_FOLDER}/{name}" for name in names if name.endswith(_SUFFIX)]
    return [file for file in for_each(store.stat, paths) if file]


def _path(name: str, beside: File) -> str:
    return f"{beside.folder}/{_FOLDER}/{name}{_SUFFIX}"
