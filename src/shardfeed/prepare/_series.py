"""Hands a run's parts to the workers, and publishes the shards that their results fill."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from shardfeed._display import one_line
from shardfeed._errors import ShardfeedError
from shardfeed._processes import WorkerLost
from shardfeed._progress import progress
from shardfeed.formats.metadata import Checksum
from shardfeed.prepare._delivery import deliver
from shardfeed.prepare._output import Output, Place, Receipt
from shardfeed.prepare._workers import Pending, WorkerGroup

if TYPE_CHECKING:
    from shardfeed.prepare._pipeline import Conversion, InputPart, OpenShard, Result


class ShardSeries:
    """Writes the shards that follow the output's last receipt."""

    def __init__(
        self, job: Conversion, output: Output, workers: WorkerGroup, reject: Callable[[str], None]
    ) -> None:
        self._job = job
        self._output = output
        self._workers = workers
        self._reject = reject
        self._closing: deque[tuple[OpenShard, Place, Pending]] = deque()
        workers.set_work(job.work)

    def write(self) -> None:
        job = self._job
        with progress(f"Preparing {job.command.kind}", job.total, job.unit) as advance:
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
                shard.abandon()
            raise

    def _results(self, advance: Callable[[int], None]) -> Iterator[tuple[Place, Result]]:
        """The place and the result of each part that is in no shard yet."""
        job, receipts = self._job, self._output.receipts
        after = receipts[-1].last if receipts else (0, -1)
        under_way: deque[tuple[Place, InputPart]] = deque()

        def tasks() -> Iterator[list]:
            advance(job.done_before(after[0]))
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
        while self._closing and (len(self._closing) > most or self._closing[0][2].done()):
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
