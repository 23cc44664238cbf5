"""The way of every run: inputs -> parts -> workers -> results, in order -> shards.

Inputs are cut into parts by their content alone, and a shard ends after a part. So neither the
number of workers, nor who reads an input, nor a worker's death shows in the output.
"""

import contextlib
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed._checks import flag, optional_integer
from shardfeed._errors import ConfigError, DataError, ShardfeedError, warn
from shardfeed._processes import WorkerLost
from shardfeed.formats.metadata import Checksum, Metadata
from shardfeed.prepare._delivery import StoreFolder, deliver, local_folder
from shardfeed.prepare._output import Output, Receipt, open_output
from shardfeed.prepare._series import ShardSeries
from shardfeed.prepare._workers import WorkerGroup, start_workers
from shardfeed.storage.cache import digest
from shardfeed.storage.paths import Found, StorageOptions

SKIPPED = "skipped.log"

_WORTH_A_WORKER = 4 << 20  # bytes of input


@dataclass(frozen=True)
class Summary:
    """What a prepared folder holds.

    Attributes:
        folder: where the shards are: a path, or the URL of a folder in a bucket.
        counts: as in `shardfeed.json`. `skipped` is the number of bad records, which
            `skipped.log` in the folder lists.
        reused: how many of the shards an earlier run had already written.
        seconds: how long this run took.
        column: the column of the input that was read, if it has columns.
        engine: the library that tokenized, and its version.
        example: one conversation, with its scored stretches marked `[[like this]]`.
    """

    folder: Path | str
    counts: Mapping[str, int]
    reused: int
    seconds: float
    column: str | None = None
    engine: str | None = None
    example: str | None = None


class InputPart(NamedTuple):
    """A stretch of one input, which a worker turns into one result."""

    content: Any  # for the worker; its `str` says where it is from
    weight: int  # roughly its bytes
    done: int  # how much of `Conversion.total` it stands for
    whole: bool = False  # it is all of the input: the worker cuts it, and gives a list of results


class Result(NamedTuple):
    """What a worker made of one part."""

    value: Any  # for `OpenShard.add`; None if there is nothing
    bad: Sequence[Any] = ()  # for each record that cannot be used, what `describe` makes a message


class Unreachable(ShardfeedError):
    """A worker on another node does not see an input or the output folder."""


class OpenShard(ABC):
    """A shard that is being written in the scratch folder."""

    counts: Counter[str]

    @abstractmethod
    def add(self, value: Any) -> bool:
        """Append a result, and say whether the shard is full."""

    @abstractmethod
    def close(self) -> list[str] | Callable[[], dict[str, Checksum]]:
        """Complete the files, and name them in the order in which they are to appear.

        Or return a task for a worker, which writes the files and calls `deliver`.
        """

    @abstractmethod
    def abandon(self) -> None:
        """Give back the space, as the disk may be full."""

    def published(self) -> None:  # noqa: B027 - most shards leave nothing behind
        """Remove what the shard was made from."""


class Workplace(NamedTuple):
    """How a run is carried out. None of it may show in the output."""

    workers: int
    shared: bool  # whether workers can read the inputs and write the two folders
    staging: StoreFolder  # for files that workers pass to each other
    delivery: StoreFolder


class Conversion(ABC):
    """What text, chat and speech each bring to a run."""

    command: Metadata  # unfinished; `job` is a hash of the settings
    marks: Sequence[str]  # for each input, a hash of its name and version, and of all before
    counted: Sequence[str]  # the names of the shards' counts, that of the records first
    total: int
    unit: str
    task_weight: int
    work: Callable[[list], list]  # pickled for the workers; gives a `Result` for each part

    def begin(self, workplace: Workplace) -> None:  # noqa: B027 - for those that adapt to it
        """Called before `parts`, and before `work` is sent."""

    @abstractmethod
    def parts(self, start: int) -> Iterator[Iterable[InputPart]]:
        """The parts of each input, from number `start` on."""

    @abstractmethod
    def done_before(self, start: int) -> int:
        """How much of `total` the inputs before number `start` stand for."""

    @abstractmethod
    def open_shard(self, stem: Path) -> OpenShard: ...

    def describe(self, number: int, bad: Any) -> str:
        """The message for a bad record of input `number`."""
        return str(bad)

    def conclude(self, stems: Sequence[Path], scratch: Path) -> list[str]:
        """Write what describes all the shards, and name it."""
        return []


class Preparation:
    """A run's settings that have no bearing on its shards, checked before any slow work."""

    def __init__(
        self,
        out: str | os.PathLike[str],
        workers: int | None,
        ray: str | None,
        skip_bad: bool,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if not isinstance(ray, str | None):
            raise ConfigError(f'ray must be a cluster\'s address, "auto" or None, not {ray!r}.')
        self.output = open_output(out, storage_options)
        self.output.refuse_other_data()
        self.folder = self.output.folder
        self._workers = optional_integer("workers", workers)
        self._ray = ray
        self._skip_bad = switch("skip_bad", skip_bad)
        self._started = time.perf_counter()
        self._early: WorkerGroup | None = None

    @contextlib.contextmanager
    def starting_workers(self, input_bytes: int) -> Iterator[None]:
        """Local workers start while this process loads a tokenizer, which takes about as long."""
        if self._ray is not None:
            yield
            return
        with contextlib.closing(start_workers(self._workers, None)) as self._early:
            self._early.start_early(input_bytes // _WORTH_A_WORKER)
            yield

    def reject(self, message: str) -> None:
        """Stop at a bad record, unless such are skipped."""
        if not self._skip_bad:
            raise DataError(
                f"{message} Or pass --skip-bad (skip_bad=True) to count and list such records."
            )

    def complete(self, job: Conversion, inputs: Sequence[Found]) -> Summary:
        output = self.output
        whole = digest([job.command.job, job.marks[-1:]])
        try:
            if metadata := output.finished(whole):
                reused = metadata.counts["shards"]
            else:
                # Only a rerun on the very same paths may replace this run's shards.
                owner = digest([job.command.job, [found.path for found in inputs]])
                output.claim(replace(job.command, job=owner), job.marks)
                reused = sum(receipt.counts["shards"] for receipt in output.receipts)
                self._write_shards(job)
                counts = _conclude(job, output)
                metadata = output.finish(replace(job.command, job=whole, counts=counts))
        except OSError as error:
            raise ShardfeedError(
                f"Cannot write {self.folder}: {error.strerror or error}. Once that is put right, "
                "the same command finishes the rest."
            ) from error
        finally:
            output.release()
        if skipped := metadata.counts["skipped"]:
            warn(f"Skipped {skipped:,} bad records. {self.folder}/{SKIPPED} lists them.")
        elif not metadata.counts["shards"]:
            warn(f"The input holds no {job.counted[0]}, so {self.folder} holds no shards.")
        seconds = time.perf_counter() - self._started
        return Summary(self.folder, metadata.counts, reused, seconds, engine=metadata.engine)

    def _write_shards(self, job: Conversion) -> None:
        output = self.output
        here = local_folder(output.scratch)
        with contextlib.closing(self._early or start_workers(self._workers, self._ray)) as workers:
            staging = here if self._ray is None else output.unfinished
            try:
                try:
                    job.begin(Workplace(workers.count, True, staging, output.delivery))
                    ShardSeries(job, output, workers, self.reject).write()
                except Unreachable:  # a cluster with no shared disk: all passes through here
                    job.begin(Workplace(workers.count, False, here, output.delivery))
                    ShardSeries(job, output, workers, self.reject).write()
            except WorkerLost as lost:
                task, cause = lost.args
                raise ShardfeedError(
                    f"Every worker that took up {task if callable(task) else task[0]} was lost "
                    f"({cause}). If memory ran out, run the same command with fewer --workers; on "
                    "Ray, check that every node has this release of shardfeed."
                ) from lost


def switch(name: str, value: object) -> bool:
    """Any true or false value but text, as "no" would count as true."""
    return flag(name, value) if isinstance(value, str) and value else bool(value)


def _conclude(job: Conversion, output: Output) -> dict[str, int]:
    counts = {
        name: sum(receipt.counts.get(name, 0) for receipt in output.receipts)
        for name in ("shards", *job.counted, "skipped")
    }
    stems = [output.stem(number) for number in range(len(output.receipts))]
    names = job.conclude(stems[: counts["shards"]], output.scratch)
    if counts["skipped"]:
        with open(output.scratch / SKIPPED, "wb") as log:
            for stem, receipt in zip(stems, output.receipts, strict=True):
                if receipt.counts.get("skipped"):
                    with open(stem.with_suffix(".log"), "rb") as piece:
                        shutil.copyfileobj(piece, log)
        names.append(SKIPPED)
        if not counts["shards"]:
            with open(output.scratch / SKIPPED, encoding="utf-8") as listed:
                raise DataError(
                    f"All {counts['skipped']:,} records are bad. The first: {listed.readline()}"
                )
    files = deliver([output.scratch / name for name in names], output.delivery)
    output.publish(Receipt((0, 0), "", {}, files))  # matches no mark, so a rerun writes them again
    return counts
