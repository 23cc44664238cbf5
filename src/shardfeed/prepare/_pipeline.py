"""The way of every run: inputs -> parts -> workers -> results, in order -> shards.

Inputs are cut into parts by their content alone, and a shard ends after a part. Workers only
turn parts into results, so neither their number nor their fate shows in the output.
"""

import contextlib
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed._checks import optional_integer
from shardfeed._errors import ConfigError, DataError, ShardfeedError, warn
from shardfeed._progress import progress
from shardfeed.formats.metadata import Metadata
from shardfeed.prepare._output import Output, Place
from shardfeed.prepare._workers import WorkerLost, start_workers
from shardfeed.storage.indexes import digest
from shardfeed.storage.paths import Found

SKIPPED = "skipped.log"


@dataclass(frozen=True)
class Summary:
    """What a prepared folder holds.

    Attributes:
        folder: where the shards are.
        counts: as in `shardfeed.json`. `skipped` is the number of bad records, which
            `skipped.log` in the folder lists.
        reused: how many of the shards an earlier run had already written.
        seconds: how long this run took.
    """

    folder: Path
    counts: Mapping[str, int]
    reused: int
    seconds: float


class InputPart(NamedTuple):
    """A stretch of one input, which a worker turns into one result."""

    content: Any  # for the worker; its `str` says where it is from
    weight: int  # roughly its bytes
    done: int  # how much of `Conversion.total` it stands for


class Result(NamedTuple):
    """What a worker made of one part."""

    value: Any  # for `OpenShard.add`; None if there is nothing
    bad: Sequence[str] = ()  # a message for each record that cannot be used


class OpenShard(ABC):
    """A shard that is being written in the scratch folder."""

    counts: Counter[str]

    @abstractmethod
    def add(self, value: Any) -> bool:
        """Append a result, and say whether the shard is full."""

    @abstractmethod
    def close(self) -> list[str]:
        """Complete the files, and name them in the order in which they are to appear."""

    @abstractmethod
    def abandon(self) -> None:
        """Give back the space, as the disk may be full."""


class Conversion(ABC):
    """What text and speech each bring to a run."""

    command: Metadata  # unfinished; `job` is a hash of the settings
    marks: Sequence[str]  # for each input, a hash of its name and version, and of all before
    counted: Sequence[str]  # the names of the shards' counts, that of the records first
    total: int
    unit: str
    task_weight: int
    work: Callable[[list], list[Result]]  # pickled for the workers

    @abstractmethod
    def parts(self, start: int) -> Iterator[Iterable[InputPart]]:
        """The parts of each input, from number `start` on."""

    @abstractmethod
    def done_before(self, start: int) -> int:
        """How much of `total` the inputs before number `start` stand for."""

    @abstractmethod
    def open_shard(self, stem: Path) -> OpenShard: ...

    def conclude(self, stems: Sequence[Path], scratch: Path) -> list[str]:
        """Write what describes all the shards, and name it."""
        return []


class Preparation:
    """A run's settings that have no bearing on its shards, checked before any slow work."""

    def __init__(
        self, out: str | os.PathLike[str], workers: int | None, ray: str | None, skip_bad: bool
    ) -> None:
        if not isinstance(out, str | os.PathLike) or not out or "://" in os.fspath(out):
            raise ConfigError(
                f"out must be a folder on a mounted disk, not {out!r}. To fill a bucket, copy the "
                "finished folder there."
            )
        self.folder = Path(os.path.abspath(os.path.expanduser(out)))
        if self.folder.exists() and not self.folder.is_dir():
            raise ConfigError(f"{self.folder} is a file. Name a new or empty folder as out.")
        self._output = Output(self.folder)
        self._output.refuse_other_data()
        self._workers = optional_integer("workers", workers)
        self._ray = ray
        self._skip_bad = skip_bad
        self._started = time.perf_counter()

    def reject(self, message: str) -> None:
        """Stop at a bad record, unless such are skipped."""
        if not self._skip_bad:
            raise DataError(
                f"{message} Or pass --skip-bad (skip_bad=True) to count and list such records."
            )

    def complete(self, job: Conversion, inputs: Sequence[Found]) -> Summary:
        output = self._output
        whole = digest([job.command.job, job.marks[-1:]])
        try:
            if metadata := output.finished(whole):
                reused = metadata.counts["shards"]
            else:
                # Only a rerun on the very same paths may replace this run's shards.
                owner = digest([job.command.job, [found.path for found in inputs]])
                output.claim(replace(job.command, job=owner), job.marks)
                reused = sum(receipt.counts["shards"] for receipt in output.receipts)
                self._write_shards(job, output)
                counts = self._conclude(job, output)
                metadata = output.finish(replace(job.command, job=whole, counts=counts))
        except OSError as error:
            raise ShardfeedError(
                f"Cannot write {self.folder}: {error.strerror or error}. Once that is put right, "
                "the same command finishes the rest."
            ) from error
        finally:
            output.release()
        if skipped := metadata.counts["skipped"]:
            warn(f"Skipped {skipped:,} bad records. {self.folder / SKIPPED} lists them.")
        elif not metadata.counts["shards"]:
            warn(f"The input holds no {job.counted[0]}, so {self.folder} holds no shards.")
        return Summary(self.folder, metadata.counts, reused, time.perf_counter() - self._started)

    def _write_shards(self, job: Conversion, output: Output) -> None:
        after = output.receipts[-1].last if output.receipts else (0, -1)
        shard: OpenShard | None = None
        with (
            progress(f"Preparing {job.command.kind}", job.total, job.unit) as advance,
            contextlib.closing(self._results(job, after, advance)) as results,
        ):
            try:
                for place, result in results:
                    if shard is None:
                        stem = _stem(output, len(output.receipts))
                        stem.with_suffix(".log").write_bytes(b"")
                        shard = job.open_shard(stem)
                    if result.bad:
                        self.reject(result.bad[0])
                        shard.counts["skipped"] += len(result.bad)
                        _list(result.bad, stem.with_suffix(".log"))
                    if result.value is not None and shard.add(result.value):
                        _publish(job, output, shard, place)
                        shard = None
                if shard:
                    _publish(job, output, shard, place)
            except BaseException:
                if shard:
                    shard.abandon()
                raise

    def _results(
        self, job: Conversion, after: Place, advance: Callable[[int], None]
    ) -> Generator[tuple[Place, Result], None, None]:
        """The place and the result of each part after the place `after`."""
        under_way: deque[tuple[Place, int]] = deque()

        def tasks() -> Iterator[list]:
            advance(job.done_before(after[0]))
            task, weight = [], 0
            for number, parts in enumerate(job.parts(after[0]), after[0]):
                for index, part in enumerate(parts):
                    if (number, index) <= after:
                        advance(part.done)
                        continue
                    under_way.append(((number, index), part.done))
                    task.append(part.content)
                    weight += part.weight
                    if weight >= job.task_weight:
                        yield task
                        task, weight = [], 0
            if task:
                yield task

        with contextlib.closing(start_workers(job.work, self._workers, self._ray)) as workers:
            try:
                for results in workers.map(tasks()):
                    for result in results:
                        place, done = under_way.popleft()
                        advance(done)
                        yield place, result
            except WorkerLost as lost:
                task, cause = lost.args
                raise ShardfeedError(
                    f"Every worker that took up {task[0]} and what follows it was lost ({cause}). "
                    "If memory ran out, run the same command with fewer --workers; on Ray, check "
                    "that every node has this release of shardfeed."
                ) from lost

    def _conclude(self, job: Conversion, output: Output) -> dict[str, int]:
        counts = {
            name: sum(receipt.counts.get(name, 0) for receipt in output.receipts)
            for name in ("shards", *job.counted, "skipped")
        }
        stems = [_stem(output, number) for number in range(len(output.receipts))]
        names = job.conclude(stems[: counts["shards"]], output.scratch)
        if counts["skipped"]:
            with open(output.scratch / SKIPPED, "wb") as log:
                for stem in stems:
                    with open(stem.with_suffix(".log"), "rb") as piece:
                        shutil.copyfileobj(piece, log)
            names.append(SKIPPED)
            if not counts["shards"]:
                with open(output.scratch / SKIPPED, encoding="utf-8") as listed:
                    raise DataError(
                        f"All {counts['skipped']:,} records are bad. The first: {listed.readline()}"
                    )
        output.publish(names, (0, 0), "", {})  # matches no mark, so a rerun writes them again
        return counts


def _stem(output: Output, number: int) -> Path:
    return output.scratch / f"shard_{number:05d}"


def _publish(job: Conversion, output: Output, shard: OpenShard, last: Place) -> None:
    # The input may end in bad or empty records, which are counted but make no shard.
    names = shard.close() if shard.counts[job.counted[0]] else []
    if not names:
        shard.abandon()
    output.publish(names, last, job.marks[last[0]], {**shard.counts, "shards": int(bool(names))})


def _list(messages: Iterable[str], path: Path) -> None:
    with open(path, "a", encoding="utf-8", errors="backslashreplace") as log:
        log.writelines(" ".join(message.splitlines()) + "\n" for message in messages)
        log.flush()
        os.fsync(log.fileno())
