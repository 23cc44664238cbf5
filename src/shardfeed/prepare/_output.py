"""The output folder: claims it, lets shards appear whole, and remembers how far a run got.

Files are written in a hidden folder. Before they are moved out of it, a receipt there names them,
so a rerun knows which files are its own and where in the input to go on.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.metadata import NAME, Checksum, Metadata, parse_metadata
from shardfeed.storage.local import LOCAL

Place = tuple[int, int]  # an input's number, and that of a part of it


class Receipt(NamedTuple):
    last: Place  # the last part that went into the files
    mark: str  # a hash of the inputs up to there
    counts: Mapping[str, int]
    files: Mapping[str, Checksum]


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scratch = folder / ".unfinished"
        self.receipts: list[Receipt] = []
        self._lock = FileLock(self.scratch / "lock")

    def refuse_other_data(self) -> None:
        names = sorted(LOCAL.listdir(str(self.folder)) or ())
        others = [name for name in names if name[0] != "." and name != "lost+found"]
        if others and NAME not in others:
            raise self._occupied(f"other data ({others[0]})")

    def finished(self, job: str) -> Metadata | None:
        """The metadata, if `job` is already done here. An error if another is."""
        found = self._metadata()
        if found is None or not found.finished:
            return None
        if found.job != job:
            raise self._occupied("shards of other inputs or settings")
        if name := self._damaged(found.files):
            raise DataError(
                f"{self.folder / name} is missing or has changed since it was prepared. Restore "
                "it, or prepare into a new folder."
            )
        shutil.rmtree(self.scratch, ignore_errors=True)
        return found

    def claim(self, command: Metadata, marks: Sequence[str]) -> None:
        """Take the folder, keeping the shards of an earlier run whose inputs have not changed."""
        self.scratch.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise ConfigError(
                f"Another `shardfeed prepare` is writing {self.folder}. Wait for it, or stop it."
            ) from None
        found, receipts = self._metadata(), self._read_receipts()
        if found and found.job != command.job and (receipts or found.finished):
            raise self._occupied("an unfinished run with other inputs or settings")
        for receipt in receipts:
            number = receipt.last[0]
            if [receipt.mark] != marks[number : number + 1] or self._damaged(receipt.files):
                break
            self.receipts.append(receipt)
        for number in reversed(range(len(self.receipts), len(receipts))):
            for name in receipts[number].files:
                if not (self.scratch / name).exists():  # else it was never moved out
                    (self.folder / name).unlink(missing_ok=True)
            self._receipt_path(number).unlink()
        self._write(self.folder / NAME, command.encode())

    def publish(
        self, names: Sequence[str], last: Place, mark: str, counts: Mapping[str, int]
    ) -> None:
        """Move finished files from the scratch folder into place, in the order given."""
        receipt = Receipt(last, mark, counts, {n: _sealed(self.scratch / n) for n in names})
        for name in names:
            if os.path.lexists(self.folder / name):
                raise ConfigError(
                    f"{self.folder / name} is not from this run, and is never overwritten. Move "
                    "it away, and run the same command again."
                )
        self._write(self._receipt_path(len(self.receipts)), json.dumps(receipt).encode())
        self.receipts.append(receipt)
        for name in names:
            os.rename(self.scratch / name, self.folder / name)
        _sync(self.folder)

    def finish(self, metadata: Metadata) -> Metadata:
        files = {name: entry for receipt in self.receipts for name, entry in receipt.files.items()}
        metadata = replace(metadata, finished=True, files=files)
        self._write(self.folder / NAME, metadata.encode())
        self.release()
        shutil.rmtree(self.scratch, ignore_errors=True)
        return metadata

    def release(self) -> None:
        self._lock.release()

    def _metadata(self) -> Metadata | None:
        file = LOCAL.stat(str(self.folder / NAME))
        return parse_metadata(file) if file else None

    def _damaged(self, files: Mapping[str, Checksum]) -> str | None:
        for name, entry in files.items():
            file = LOCAL.stat(str(self.folder / name))
            if file is None or file.size != entry.size:
                return name
        return None

    def _receipt_path(self, number: int) -> Path:
        return self.scratch / f"receipt_{number:05d}.json"

    def _read_receipts(self) -> list[Receipt]:
        receipts: list[Receipt] = []
        while (path := self._receipt_path(len(receipts))).exists():
            try:
                last, mark, counts, files = json.loads(path.read_bytes())
                entries = {os.path.basename(n): Checksum(*entry) for n, entry in files.items()}
                receipts.append(Receipt((last[0], last[1]), mark, counts, entries))
            except (ValueError, TypeError) as error:
                raise DataError(f"{path} is damaged. Prepare into a new folder.") from error
        return receipts

    def _write(self, path: Path, content: bytes) -> None:
        draft = self.scratch / "draft"
        draft.write_bytes(content)
        _sync(draft)
        os.replace(draft, path)
        _sync(path.parent)

    def _occupied(self, what: str) -> ConfigError:
        return ConfigError(
            f"{self.folder} already holds {what}. Nothing is overwritten: choose a new or empty "
            "folder, or remove this one."
        )


def _sealed(path: Path) -> Checksum:
    _sync(path)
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
