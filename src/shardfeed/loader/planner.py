"""Plans a pipeline's steps, a chunk at a time."""

from collections import deque
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from shardfeed._checks import LARGEST
from shardfeed._errors import ShardfeedError
from shardfeed.datasets.batches import Batcher, Located, Plan
from shardfeed.loader import forks
from shardfeed.loader.run import Mark
from shardfeed.loader.steps import Chunk, Steps
from shardfeed.loader.threads import Threads
from shardfeed.storage.files import Extents

_CHUNKS_AHEAD = 2

Planned = tuple[Plan, Chunk] | BaseException


class Planner:
    """Plans chunks in order: ahead on one of `threads`, or without them when asked.

    An error takes its chunk's place.
    """

    def __init__(
        self, steps: Steps, batcher: Batcher, mark: Mark, endless: bool, threads: Threads | None
    ) -> None:
        # A loop's next epoch may never come, so it is read ahead only where that costs nothing.
        self.end = LARGEST
        if not endless and batcher.files.costly:
            self.end = steps.run.epochs.around(mark.position).stop
        chunks = steps.chunks(mark, endless, self.end, batcher.steps_per_plan)
        self._chunks = _LocatedChunks(chunks, batcher)
        clustered = steps.run.shuffle.kind == "local"
        self._reader = batcher.files.reader(self._chunks.upcoming(), clustered, endless)
        self._planned: SimpleQueue[Planned] = SimpleQueue()
        self._requests: SimpleQueue[None] = SimpleQueue()
        self._closed = False
        self._ahead = threads is not None
        if threads:
            for _ in range(_CHUNKS_AHEAD):
                self._requests.put(None)
            threads.start("shardfeed-plan", self._work)

    def get(self, wait: bool) -> Planned | None:
        """The next chunk's plan, or None if it is not ready and `wait` is false."""
        if not self._ahead:
            return self._plan() if wait else None
        if not wait and self._planned.empty():
            return None
        try:
            planned = self._planned.get(wait)
        except Empty:
            return None
        self._requests.put(None)
        return planned

    def stop(self) -> None:
        """Let the thread's work return, also from a read that it is waiting for."""
        self._closed = True
        self._requests.put(None)
        self._planned.put(ShardfeedError("The loader was closed."))
        self._reader.close()

    def _plan(self) -> Planned:
        try:
            chunk, located = self._chunks.take()
            return located.plan(self._reader.stage(located.extents)), chunk
        except StopIteration:  # never raised, and its traceback would keep this planner alive
            return ShardfeedError("The pipeline has passed its end.")
        except BaseException as error:
            return error

    def _work(self) -> None:
        planning = forks.new_lock()
        failed = False
        while not failed and self._requests.get() is None and not self._closed:
            with planning:
                planned = self._plan()
            failed = isinstance(planned, BaseException)
            # An error's traceback refers to this frame and planner. Kept in either, as when closing
            # interrupts a read, it would hold them until the next garbage collection.
            if not self._closed:
                self._planned.put(planned)
            del planned


class _LocatedChunks:
    """Locates each chunk once, for both the planner and a reader that fetches ahead of it."""

    def __init__(self, chunks: Iterator[Chunk], batcher: Batcher) -> None:
        self._located = ((chunk, batcher.locate(chunk.rows)) for chunk in chunks)
        self._ahead: deque[tuple[Chunk, Located]] = deque()
        self._error: Exception | None = None  # what comes after those ahead
        self._taken = 0
        self._latest: Extents

    def take(self) -> tuple[Chunk, Located]:
        if not self._ahead and self._error:
            raise self._error
        chunk, located = self._ahead.popleft() if self._ahead else next(self._located)
        self._taken, self._latest = self._taken + 1, located.extents
        return chunk, located

    def upcoming(self) -> Iterator[Extents]:
        """Every chunk's extents. The reader asks for each no later than when it stages them."""
        given = 0
        while True:
            given += 1
            if given <= self._taken:
                yield self._latest
                continue
            try:
                self._ahead.append(next(self._located))
            except StopIteration:
                return
            except Exception as error:
                self._error = error
                return
            yield self._ahead[-1][1].extents
