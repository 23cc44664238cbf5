"""The output folder: claims it, lets shards appear whole, and remembers how far a run got.

Files are written in a scratch folder. A receipt names each group of them that is published, so a
rerun knows which files are its own and where in the input to go on.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.metadata import NAME, Checksum, Metadata, parse_metadata
from shardfeed.storage.files import Store, for_each
from shardfeed.storage.locks import lock, unlock
from shardfeed.storage.paths import StorageOptions, resolve

UNFINISHED = ".unfinished"
PIECE = ".piece"  # ends the name of a file that workers pass to each other
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without `flock`

Place = tuple[int, int]  # an input's number, and that of a part of it


class StoreFolder(NamedTuple):
    """A folder on a disk or in a bucket, in a form that can be sent to workers."""

    store: Store
    path: str

    @property
    def is_local(self) -> bool:
        return "://" not in self.path


class Receipt(NamedTuple):
    """The record of one shard, or of the files that describe all shards."""

    last: Place  # the last part that went into the files
    mark: str  # a hash of the inputs up to there
    counts: Mapping[str, int]
    files: Mapping[str, Checksum]


def open_output(out: str | os.PathLike[str], options: StorageOptions | None) -> "Output":
    if not isinstance(out, str | os.PathLike) or not out:
        raise ConfigError(f"out must be a folder or the URL of one in a bucket, not {out!r}.")
    store, path = resolve(out, options)
    if path.startswith(("http://", "https://", "hf://")):
        raise ConfigError(f"{path} cannot be written. Name a folder or a bucket as out.")
    if store.stat(path):
        raise ConfigError(f"{path} is a file. Name a new or empty folder as out.")
    place = StoreFolder(store, path)
    return Output(place) if place.is_local else _BucketOutput(place)


class Output:
    """A folder on a disk. Files wait in `scratch` until a receipt names them, and are renamed.

    Attributes:
        scratch: the folder on this machine in which files are written. It exists after `claim`.
        delivery: where complete files are put, by `deliver`, before they are published.
    """

    def __init__(self, place: StoreFolder) -> None:
        self._store, self._path = place
        self.folder = Path(place.path) if place.is_local else place.path
        self.receipts: list[Receipt] = []
        self.unfinished = StoreFolder(place.store, f"{place.path}/{UNFINISHED}")
        self.scratch = Path(self.unfinished.path)
        self.delivery = self.unfinished if place.is_local else place
        self._held = contextlib.ExitStack()
        names = sorted(self._store.listdir(self._path) or ())
        others = [name for name in names if name[0] != "." and name != "lost+found"]
        if others and NAME not in others:
            raise self._occupied(f"other data ({others[0]})")

    def stem(self, number: int) -> Path:
        """A shard's path in the scratch folder, without a suffix."""
        return self.scratch / f"shard_{number:05d}"

    def metadata(self) -> Metadata | None:
        file = self._store.stat(f"{self._path}/{NAME}")
        return parse_metadata(file) if file else None

    def finished(self, job: str) -> Metadata | None:
        """The metadata, if `job` is already done here. An error if another is."""
        found = self.metadata()
        if found is None or not found.finished:
            return None
        if found.job != job:
            raise self._occupied("shards of other inputs or settings, or of an earlier release")
        if name := self._damaged(found.files):
            raise DataError(
                f"{self._path}/{name} is missing or has changed since it was prepared. Restore "
                "it, or prepare into a new folder."
            )
        self._clean()
        return found

    def claim(self, command: Metadata, marks: Sequence[str]) -> None:
        """Take the folder, keeping the shards of an earlier run whose inputs have not changed."""
        self._acquire()
        found, receipts = self.metadata(), self._read_receipts()
        if found and found.job != command.job and (receipts or found.finished):
            raise self._occupied(
                "an unfinished run with other inputs or settings, or of an earlier release"
            )
        self.receipts = []
        # The metadata names one engine for all shards.
        for receipt in receipts if found is None or found.engine in (None, command.engine) else ():
            number = receipt.last[0]
            if [receipt.mark] != marks[number : number + 1] or self._damaged(receipt.files):
                break
            self.receipts.append(receipt)
        for number in reversed(range(len(self.receipts), len(receipts))):
            for name in receipts[number].files:
                if not (self.scratch / name).exists():  # else it was never moved out
                    self._store.remove(f"{self._path}/{name}")
            self._store.remove(f"{self.unfinished.path}/{_receipt_name(number)}")
        self._remove_leftovers()
        self._write(f"{self._path}/{NAME}", command.encode())

    def publish(self, receipt: Receipt) -> None:
        """Let delivered files appear, in order.

        Other files in the scratch folder with the shard's stem are notes, which outlast this run.
        """
        for name in receipt.files:
            if os.path.lexists(path := f"{self._path}/{name}"):
                raise ConfigError(
                    f"{path} is not from this run, and is never overwritten. Move it away, and run "
                    "the same command again."
                )
        self._record(receipt)
        for name in receipt.files:
            os.rename(self.scratch / name, f"{self._path}/{name}")
        _sync(Path(self._path))

    def finish(self, metadata: Metadata) -> Metadata:
        files = {name: entry for receipt in self.receipts for name, entry in receipt.files.items()}
        metadata = replace(metadata, finished=True, files=files)
        self._write(f"{self._path}/{NAME}", metadata.encode())
        self.release()
        self._clean()
        return metadata

    def release(self) -> None:
        """Give up the claim."""
        self._held.close()

    def _acquire(self) -> None:
        """Make the scratch folder, with the receipts and notes of an earlier run."""
        self.scratch.mkdir(parents=True, exist_ok=True)
        try:
            self._held.callback(unlock, lock(f"{self.scratch}/lock", fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise ConfigError(
                f"Another `shardfeed prepare` is writing {self._path}. Wait for it, or stop it."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        self._held.enter_context(contextlib.suppress(DataError))
        self._held.callback(self._remove_leftovers)  # the disk may be full

    def _record(self, receipt: Receipt) -> None:
        path = f"{self.unfinished.path}/{_receipt_name(len(self.receipts))}"
        self._write(path, json.dumps(receipt).encode())
        self.receipts.append(receipt)

    def _write(self, path: str, content: bytes) -> None:
        """Write a small file, whole or not at all."""
        draft = self.scratch / "draft"
        draft.write_bytes(content)
        if not self.delivery.is_local:
            return self._store.write(path, draft)
        _sync(draft)
        os.replace(draft, path)
        _sync(Path(path).parent)

    def _clean(self) -> None:
        shutil.rmtree(self.unfinished.path, ignore_errors=True)

    def _remove_leftovers(self) -> None:
        names = self._store.listdir(self.unfinished.path) or ()
        remove_all(self.unfinished, [name for name in names if name.endswith(PIECE)])

    def _damaged(self, files: Mapping[str, Checksum]) -> str | None:
        for name, entry in files.items():
            file = self._store.stat(f"{self._path}/{name}")
            if file is None or file.size != entry.size:
                return name
        return None

    def _read_receipts(self) -> list[Receipt]:
        receipts: list[Receipt] = []
        while (path := self.scratch / _receipt_name(len(receipts))).exists():
            try:
                last, mark, counts, files = json.loads(path.read_bytes())
                entries = {os.path.basename(n): Checksum(*entry) for n, entry in files.items()}
                receipts.append(Receipt((last[0], last[1]), mark, counts, entries))
            except (ValueError, TypeError) as error:
                raise DataError(
                    f"{self.unfinished.path}/{path.name} is damaged. Prepare into a new folder."
                ) from error
        return receipts

    def _occupied(self, what: str) -> ConfigError:
        return ConfigError(
            f"{self._path} already holds {what}. Nothing is overwritten: choose a new or empty "
            "folder, or remove this one."
        )


class _BucketOutput(Output):
    """A bucket cannot rename, so files are uploaded to their place and the receipt follows them.

    Receipts and notes are kept in the bucket, so a rerun may be on another machine.
    """

    def publish(self, receipt: Receipt) -> None:
        for note in self.scratch.glob(f"{self.stem(len(self.receipts)).name}.*"):
            self._store.write(f"{self.unfinished.path}/{note.name}", note)
        self._record(receipt)

    def _acquire(self) -> None:
        temporary = tempfile.TemporaryDirectory(prefix="shardfeed-")
        self.scratch = Path(self._held.enter_context(temporary))

        def fetch(name: str) -> None:
            if not name.endswith(PIECE) and (file := self._store.stat(f"{folder}/{name}")):
                (self.scratch / name).write_bytes(file.read())

        folder = self.unfinished.path
        for_each(fetch, self._store.listdir(folder) or [])

    def _remove_leftovers(self) -> None:
        """Also shards, and notes on them, that a stopped run uploaded without a receipt."""
        super()._remove_leftovers()
        for folder in (self.delivery, self.unfinished):
            names = folder.store.listdir(folder.path) or ()
            shards = (re.match(r"shard_(\d{5,})\..*", name) for name in names)
            late = [shard[0] for shard in shards if shard and int(shard[1]) >= len(self.receipts)]
            remove_all(folder, late)

    def _clean(self) -> None:
        remove_all(self.unfinished, self._store.listdir(self.unfinished.path) or [])


def deliver(paths: Sequence[Path], delivery: StoreFolder) -> dict[str, Checksum]:
    """Make complete files ready for `Output.publish`. On a disk they already lie in `delivery`."""
    with ThreadPoolExecutor(1) as hashing:  # while this thread waits for the disk or the network
        checksums = hashing.map(_checksum, paths)
        for path in paths:
            if delivery.is_local:
                _sync(path)
            else:
                delivery.store.write(f"{delivery.path}/{path.name}", path)
        files = {path.name: checksum for path, checksum in zip(paths, checksums, strict=True)}
    for path in () if delivery.is_local else paths:
        path.unlink()
    return files


def remove_all(folder: StoreFolder, names: Sequence[str]) -> None:
    for_each(lambda name: folder.store.remove(f"{folder.path}/{name}"), names)


def _checksum(path: Path) -> Checksum:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
        return Checksum(file.tell(), digest.hexdigest())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _receipt_name(number: int) -> str:
    return f"receipt_{number:05d}.json"
