"""Indexes put beside the data, so that no other node has to scan it.

Each is one uncompressed zip file in the folder `.shardfeed` beside the first file that it covers.
The zip format's own checksums find any damage as it is unpacked.

Its name holds the files' sizes and times, which a copy of the data keeps. So does a rewrite, at
times: on a disk, the zip file's comment tells the two apart.
"""

import os
import posixpath
import shutil
import struct
import zipfile
from contextlib import suppress
from pathlib import Path

from shardfeed._errors import ConfigError, warn
from shardfeed.storage.cache import digest
from shardfeed.storage.file_list import FileList
from shardfeed.storage.files import File, Store, for_each
from shardfeed.storage.index_cache import unfinished_path
from shardfeed.storage.index_files import Index, is_name, open_if_sound, seal

_FOLDER = ".shardfeed"
_SUFFIX = ".index"
_STEP = 32 << 20
_DAMAGE = (zipfile.BadZipFile, EOFError, ValueError, OverflowError, RuntimeError, struct.error)


def name_of(kind: str, files: FileList, settings: object) -> str:
    """An index's name, wherever its folder is mounted or served."""
    home, parts = "/" + files[0].folder, [path.rpartition("/") for path in files.paths]
    folders = {one: posixpath.relpath("/" + one, home) for one in {part[0] for part in parts}}
    paths = [f"{folders[folder]}/{name}".removeprefix("./") for folder, _, name in parts]
    states = zip(paths, files.sizes.tolist(), files.stamps.tolist(), strict=True)
    return f"{kind}-{digest([settings, [*states]])}"


def publish(index: Index, name: str, files: FileList) -> str:
    """Put an index beside the data, and return its path."""
    path, scratch = _path(name, files[0]), unfinished_path(index.folder)
    try:
        scratch.mkdir()
        with zipfile.ZipFile(scratch / "packed", "w", strict_timestamps=False) as archive:
            archive.comment = b" ".join(_witness(files))
            for member in index.files:
                archive.write(member, member.name)
        files[0].store.write(path, scratch / "packed")
    except OSError as error:
        raise ConfigError(
            f"Cannot pack the index {index.folder} for publishing: {error.strerror or error}. "
            "See that SHARDFEED_CACHE is a writable folder with room, and publish again."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return path


def fetch(name: str, files: FileList, folder: Path) -> bool:
    """Unpack a published index into the empty `folder`, if there is a sound and current one."""
    file = files[0].store.stat(_path(name, files[0]))
    if file is None:
        return False
    fault = "is damaged"
    with suppress(*_DAMAGE), zipfile.ZipFile(file.open(_STEP)) as archive:
        then, now = archive.comment.split(), _witness(files)
        if then[:1] == now[:1] and then != now:
            fault = "is older than a change to its files"
        else:
            seal(folder, _unpack(archive, file.size, folder))
            if open_if_sound(folder):
                return True
    warn(f"{file} {fault}, so the index is built here. Publish it again.")
    shutil.rmtree(folder, ignore_errors=True)
    return False


def _witness(files: FileList) -> list[bytes]:
    """For files on a disk: their folder's inode, which no copy has, and a hash of their changes."""
    if not files.changes[0]:
        return []
    return [b"%d" % os.stat(f"{files[0].folder}/").st_ino, files.changes_digest.encode()]


def _unpack(archive: zipfile.ZipFile, size: int, folder: Path) -> dict[str, int]:
    """Returns the checksum of each member."""
    for member in archive.infolist():
        plain = not member.compress_type and not member.flag_bits & 1
        if not (plain and is_name(member.filename) and 0 <= member.header_offset < size):
            raise zipfile.BadZipFile(f"unexpected member {member.filename!r}")
        with archive.open(member) as source, open(folder / member.filename, "wb") as out:
            shutil.copyfileobj(source, out, _STEP)
    return {member.filename: member.CRC for member in archive.infolist()}


def published_in(store: Store, folder: str) -> list[File]:
    """The indexes published beside the files of a folder."""
    present = sorted(store.listdir(f"{folder}/{_FOLDER}") or ())
    paths = [f"{folder}/{_FOLDER}/{name}" for name in present if name.endswith(_SUFFIX)]
    return [file for file in for_each(store.stat, paths) if file]


def _path(name: str, beside: File) -> str:
    return f"{beside.folder}/{_FOLDER}/{name}{_SUFFIX}"
