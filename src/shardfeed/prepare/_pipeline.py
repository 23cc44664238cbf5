"""The way of every run: inputs -> parts -> workers -> results, in order -> shards.

Inputs are cut into parts by their content alone, and a shard ends after a part. So neither the
number of workers, nor who reads an input, nor a worker's death shows in the output.
"""

import contextlib
import functools
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed._checks import flag, optional_integer
from shardfeed._display import one_line
from shardfeed._errors import ConfigError, DataError, ShardfeedError, warn
from shardfeed._processes import WorkerLost
from shardfeed._progress import progress
from shardfeed._workers import Pending, WorkerGroup, start_workers
from shardfeed.formats.metadata import Checksum, Metadata
from shardfeed.prepare._output import Output, Place, Receipt, StoreFolder, deliver, open_output
from shardfeed.storage.cache import digest
from shardfeed.storage.entries import cache_entry, require_room
from shardfeed.storage.local import LOCAL
from shardfeed.storage.paths import StorageOptions

SKIPPED = "skipped.log"
CACHE: Any = object()  # as `out`: a folder of the cache that is named for the job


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
    done: int  # how much of its input's size it stands for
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
    sizes: Sequence[int]  # of each input, in the `unit` in which progress is shown
    unit: str
    task_weight: int
    work: Callable[[list], list]  # pickled for the workers; gives a `Result` for each part

    @property
    def whole(self) -> str:
        """A hash of the settings and of all the inputs."""
        return digest([self.command.job, self.marks[-1:]])

    def begin(self, workplace: Workplace) -> None:  # noqa: B027 - for those that adapt to it
        """Called before `parts`, and before `work` is sent."""

    @abstractmethod
    def parts(self, start: int) -> Iterator[Iterable[InputPart]]:
        """The parts of each input, from number `start` on."""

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
        self.is_cached = out is CACHE
        if not self.is_cached:
            self.output = open_output(out, storage_options)
        elif ray is not None:
            raise ConfigError("Other nodes cannot write this cache. Use sf.prepare with ray=.")
        self.folder = "" if self.is_cached else self.output.folder
        self._workers = optional_integer("workers", workers)
        self._ray = ray
        self._skip_bad = flag("skip_bad", skip_bad)
        self._started = time.perf_counter()

    @contextlib.contextmanager
    def in_cache(self, job: Conversion, versions: object, size: int) -> Iterator[None]:
        """Let the block write to the cache, once any other process that does the job has ended.

        Args:
            versions: what tells the inputs from all others, here and now.
            size: about how many bytes the shards will take.
        """
        title = f"the shards of {job.command.kind}"
        with cache_entry("prepared", digest([job.whole, versions]), title) as folder:
            self.folder = folder
            try:
                self.output = open_output(folder, None)
                is_done = self.output.finished(job.whole) is not None
            except ShardfeedError:  # a part of it was deleted
                shutil.rmtree(folder, ignore_errors=True)
                self.output, is_done = open_output(folder, None), False
            if not is_done:
                require_room(folder, size, title)
            yield

    def reject(self, message: str) -> None:
        """Stop at a bad record, unless such are skipped."""
        if not self._skip_bad:
            raise DataError(
                f"{message} Or pass --skip-bad (skip_bad=True) to count and list such records."
            )

    def complete(self, job: Conversion, inputs: Sequence[str]) -> Summary:
        """Do what is left of the job. `inputs` are the user's paths, made whole."""
        output = self.output
        try:
            if metadata := output.finished(job.whole):
                reused = metadata.counts["shards"]
            else:
                # Only a rerun on the very same paths may replace this run's shards.
                owner = digest([job.command.job, [] if self.is_cached else list(inputs)])
                output.claim(replace(job.command, job=owner), job.marks)
                reused = sum(receipt.counts["shards"] for receipt in output.receipts)
                self._write_shards(job)
                counts = _conclude(job, output)
                metadata = output.finish(replace(job.command, job=job.whole, counts=counts))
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
        here = StoreFolder(LOCAL, str(output.scratch))
        with contextlib.closing(start_workers(self._workers, self._ray)) as workers:
            series = functools.partial(_ShardSeries, job, output, workers, self.reject)
            try:
                try:
                    series().write(True, here if self._ray is None else output.unfinished)
                except Unreachable:  # a cluster with no shared disk: all passes through here
                    series().write(False, here)
            except WorkerLost as lost:
                task, cause = lost.args
                raise ShardfeedError(
                    f"Every worker that took up {task if callable(task) else task[0]} was lost "
                    f"({cause}). If memory ran out, run the same command with fewer --workers; on "
                    "Ray, check that every node has this release of shardfeed."
                ) from lost


@dataclass
class _ShardSeries:
    """Writes the shards that follow the output's last receipt."""

    _job: Conversion
    _output: Output
    _workers: WorkerGroup
    _reject: Callable[[str], None]
    _closing: deque[tuple[OpenShard, Place, Pending]] = field(default_factory=deque)

    def write(self, shared: bool, staging: StoreFolder) -> None:
        job = self._job
        job.begin(Workplace(self._workers.count, shared, staging, self._output.delivery))
        self._workers.set_work(job.work)
        with progress(f"Preparing {job.command.kind}", sum(job.sizes), job.unit) as advance:
            try:
                self._fill(self._results(advance))
            except ShardfeedError:
                with contextlib.suppress(ShardfeedError, OSError, WorkerLost):
                    self._publish_closed(0)  # so that a rerun keeps them
                raise
            self._publish_closed(0)

    def _fill(self, results: Iterator[tuple[Place, Result]]) -> None:
        shard: OpenShard | None = None
        try:
            for place, result in results:
                if shard is None:
                    stem = self._output.stem(len(self._output.receipts) + len(self._closing))
                    stem.with_suffix(".log").unlink(missing_ok=True)
                    shard = self._job.open_shard(stem)
                if result.bad:
                    messages = [self._job.describe(place[0], bad) for bad in result.bad]
                    self._reject(messages[0])
                    shard.counts["skipped"] += len(messages)
                    _list(messages, stem.with_suffix(".log"))
                if result.value is not None and shard.add(result.value):
                    self._close(shard, place)
                    shard = None
                self._publish_closed(self._workers.count)
            if shard:
                self._close(shard, place)
        except BaseException:
            if shard:
                with contextlib.suppress(OSError):
                    shard.abandon()
            raise

    def _results(self, advance: Callable[[int], None]) -> Iterator[tuple[Place, Result]]:
        """The place and the result of each part that is in no shard yet."""
        job, receipts = self._job, self._output.receipts
        after = receipts[-1].last if receipts else (0, -1)
        under_way: deque[tuple[Place, InputPart]] = deque()

        def tasks() -> Iterator[list]:
            advance(sum(job.sizes[: after[0]]))
            task, weight = [], 0
            for number, parts in enumerate(job.parts(after[0]), after[0]):
                for index, part in enumerate(parts):
                    if (number, index) <= after and not part.whole:
                        advance(part.done)
                        continue
                    under_way.append(((number, index), part._replace(content=None)))
                    task.append(part.content)
                    weight += part.weight
                    if weight >= job.task_weight:
                        yield task
                        task, weight = [], 0
            if task:
                yield task

        for answers in self._workers.map(tasks()):
            for answer in answers:
                (number, first), part = under_way.popleft()
                advance(part.done)
                for index, result in enumerate(answer if part.whole else [answer], first):
                    if (number, index) > after:
                        yield (number, index), result

    def _close(self, shard: OpenShard, last: Place) -> None:
        # The input may end in bad or empty records, which are counted but make no shard.
        made = shard.close() if shard.counts[self._job.counted[0]] else []
        if callable(made):
            self._closing.append((shard, last, self._workers.submit(made)))
            return
        if not made:
            shard.abandon()
        self._publish_closed(0)
        paths = [self._output.scratch / name for name in made]
        self._publish(shard, last, deliver(paths, self._output.delivery))

    def _publish_closed(self, most: int) -> None:
        """Publish the shards that workers have written, waiting until `most` are left to write."""
        while self._closing and (len(self._closing) > most or self._closing[0][2].answer.done()):
            shard, last, pending = self._closing.popleft()
            try:
                self._publish(shard, last, pending.result())
            except BaseException:
                self._closing.clear()  # no later shard may take this one's number
                raise

    def _publish(self, shard: OpenShard, last: Place, files: dict[str, Checksum]) -> None:
        counts = {**shard.counts, "shards": int(bool(files))}
        self._output.publish(Receipt(last, self._job.marks[last[0]], counts, files))
        shard.published()


def _list(messages: Iterable[str], path: Path) -> None:
    with open(path, "a", encoding="utf-8", errors="backslashreplace") as log:
        log.writelines(one_line(message) + "\n" for message in messages)
        log.flush()
        os.fsync(log.fileno())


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
                    log.write(stem.with_suffix(".log").read_bytes())
        names.append(SKIPPED)
        if not counts["shards"]:
            with open(output.scratch / SKIPPED, encoding="utf-8") as listed:
                raise DataError(
                    f"All {counts['skipped']:,} records are bad. The first: {listed.readline()}"
                )
    files = deliver([output.scratch / name for name in names], output.delivery)
    output.publish(Receipt((0, 0), "", {}, files))  # matches no mark, so a rerun writes them again
    return counts
