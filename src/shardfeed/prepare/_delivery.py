"""Folders that workers write to, and how a complete file is made ready for publishing."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from shardfeed.formats.metadata import Checksum
from shardfeed.storage.files import Store, for_each
from shardfeed.storage.local import LOCAL

PIECE = ".piece"  # ends the name of a file that workers pass to each other


class StoreFolder(NamedTuple):
    """A folder on a disk or in a bucket, in a form that can be sent to workers."""

    store: Store
    path: str

    @property
    def is_local(self) -> bool:
        return "://" not in self.path


def deliver(paths: Sequence[Path], delivery: StoreFolder) -> dict[str, Checksum]:
    """Make complete files ready for `Output.publish`. On a disk they already lie in `delivery`."""
    with ThreadPoolExecutor(1) as hashing:  # while this thread waits for the disk or the network
        checksums = hashing.map(_checksum, paths)
        for path in paths:
            if delivery.is_local:
                sync(path)
            else:
                delivery.store.write(f"{delivery.path}/{path.name}", path)
        files = {path.name: checksum for path, checksum in zip(paths, checksums, strict=True)}
    for path in () if delivery.is_local else paths:
        path.unlink()
    return files


def remove_all(folder: StoreFolder, names: Sequence[str]) -> None:
    for_each(lambda name: folder.store.remove(f"{folder.path}/{name}"), names)


def local_folder(path: Path) -> StoreFolder:
    return StoreFolder(LOCAL, str(path))


def _checksum(path: Path) -> Checksum:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
        return Checksum(file.tell(), digest.hexdigest())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
