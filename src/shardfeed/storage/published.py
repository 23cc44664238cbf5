"""Indexes put beside the data, so that no other node has to scan it.

Each is one zip file in the folder `.shardfeed` beside the first file that it covers.

Its name holds the files' sizes and times, which a copy of the data keeps. So does a rewrite, at
times: on a disk, the zip file's comment tells the two apart.
"""

import json
import os
import posixpath
from contextlib import suppress
from pathlib import Path

from shardfeed._errors import ConfigError, warn
from shardfeed.storage.cache import digest
from shardfeed.storage.file_list import FileList
from shardfeed.storage.index_files import CHECKPOINT, Index, IndexWriter
from shardfeed.storage.zips import DAMAGE, ArrayZip, write_zip

FOLDER, SUFFIX = ".shardfeed", ".index"
_DESCRIPTION = "index.json"


def path_of(kind: str, files: FileList, settings: object) -> str:
    """Where an index is published. Its name is the same wherever its folder is mounted."""
    home, parts = "/" + files[0].folder, [path.rpartition("/") for path in files.paths]
    folders = {one: posixpath.relpath("/" + one, home) for one in {part[0] for part in parts}}
    paths = [f"{folders[folder]}/{name}".removeprefix("./") for folder, _, name in parts]
    states = zip(paths, files.sizes.tolist(), files.stamps.tolist(), strict=True)
    return f"{files[0].folder}/{FOLDER}/{kind}-{digest([settings, [*states]])}{SUFFIX}"


def publish(index: Index, path: str, files: FileList) -> None:
    arrays = {name: (one.dtype.str, len(one)) for name, one in index.arrays.items()}
    description = json.dumps({"arrays": arrays, "facts": index.facts}).encode()
    members, comment = {_DESCRIPTION: description, **index.arrays}, b" ".join(_witness(files))
    try:
        write_zip(files[0].store, path, members, comment, index.folder.parent)
    except OSError as error:
        raise ConfigError(
            f"Cannot pack the index {index.folder} for publishing: {error.strerror or error}. "
            "See that SHARDFEED_CACHE is a writable folder with room, and publish again."
        ) from error


def fetch(path: str, files: FileList, folder: Path) -> IndexWriter | None:
    """Unpack a published index, if there is a sound and current one."""
    file = files[0].store.stat(path)
    if file is None:
        return None
    fault = "is damaged"
    with suppress(*DAMAGE, KeyError, TypeError, AttributeError), ArrayZip(file) as archive:
        then, now = archive.comment.split(), _witness(files)
        description = json.loads(archive.read(_DESCRIPTION))
        if then[:1] == now[:1] and then != now:
            fault = "is older than a change to its files"
        elif {_DESCRIPTION, *description["arrays"]} == set(archive.namelist()):
            dtypes = {name: one[0] for name, one in description["arrays"].items()}
            (folder / CHECKPOINT).unlink(missing_ok=True)  # that of a stopped builder
            writer = IndexWriter(folder)
            writer.require_room(file.size)
            archive.unpack(dtypes, writer)
            writer.facts.update(description["facts"])
            return writer
    warn(f"{file} {fault}, so the index is built here. Publish it again.")
    return None


def _witness(files: FileList) -> list[bytes]:
    """For files on a disk: their folder's inode, which no copy has, and a hash of their changes."""
    if not files.changes[0]:
        return []
    return [b"%d" % os.stat(f"{files[0].folder}/").st_ino, files.changes_digest.encode()]
