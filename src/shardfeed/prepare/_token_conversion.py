"""What `prepare text`, `chat` and `pairs` share: from slices of files to token shards."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardfeed._errors import DataError, warn
from shardfeed.formats.engines import EngineMismatch, reference_name
from shardfeed.formats.metadata import Metadata
from shardfeed.prepare._output import StoreFolder
from shardfeed.prepare._pipeline import (
    Conversion,
    InputPart,
    OpenShard,
    Preparation,
    Result,
    Summary,
    Unreachable,
    Workplace,
)
from shardfeed.prepare._records import BadRecord, RecordReader, Records, TextInput
from shardfeed.prepare._token_shards import OpenTokenShard, PieceWriter, ShardLayout, require_folder
from shardfeed.storage.cache import digest
from shardfeed.storage.files import File
from shardfeed.tables import COMPRESSED, RowSplit, Slice

ENGINES = ("auto", "tokenizers")
PART_BYTES = 1 << 18

_TASK_BYTES = 4 << 20
_LARGEST_SLICE = 8 << 30  # that one worker reads: no shard of it appears before its end


def part_bytes(shard_tokens: int) -> int:
    return min(PART_BYTES, max(shard_tokens // 4, 1))


class PartEncoder(ABC):
    """Cuts slices into parts, and encodes those. It is pickled for the workers."""

    reader: RecordReader

    def parts(self, source: Slice) -> Iterator[tuple[Any, int, int]]:
        """Each part, its weight, and how many of the slice's bytes have been passed."""
        for records, passed in self.reader.read(source):
            yield records, records.size, passed

    @abstractmethod
    def encode(self, part: Records) -> Result:
        """The result's value is a `TokenizedPart`."""


@dataclass(frozen=True)
class _TokenWork:
    """The workers' function. Without a folder for `staging`, the tokens are sent back."""

    encoder: PartEncoder
    layout: ShardLayout
    staging: StoreFolder | None
    rule: RowSplit

    def __call__(self, parts: list) -> list:
        if self.staging is None:
            return list(map(self._encoded, parts))
        require_folder(self.staging)
        writer = PieceWriter(self.staging, self.layout)

        def staged(part: Any) -> Result | list:
            if isinstance(part, Slice):
                if part.table.format != "memory":
                    _require_file(part.table.file)
                return [staged(one) for one, _, _ in self.encoder.parts(part)]
            value, bad = self._encoded(part)
            return Result(value and writer.add(value), bad)

        try:
            results = list(map(staged, parts))
            writer.close()
        except BaseException:
            writer.discard()
            raise
        return results

    def _encoded(self, part: Any) -> Result:
        before = self.rule.left_out
        result = self.encoder.encode(
            part.selected(self.rule) if isinstance(part, Records) else part
        )
        if result.value:
            if self.rule.left_out > before:
                result.value.counts["other_splits"] = self.rule.left_out - before
            _require_whole_documents(self.layout, result.value.counts, part)
        return result


def _require_whole_documents(layout: ShardLayout, counts: Mapping[str, int], place: object) -> None:
    if layout.format != "megatron" and counts.get("inner_ends"):
        raise DataError(
            f"{place} has the end token inside documents, and readers of {layout.format} shards "
            'end a document at each. Prepare into a new folder, with format="megatron".'
        )


def _require_file(file: File) -> None:
    if "://" not in file.path and file.store.stat(file.path) != file:
        raise Unreachable(f"A worker does not see {file} as it was when the run began.")


class TokenConversion(Conversion):
    """Each slice of a file is an input."""

    unit = "bytes"

    def __init__(
        self,
        command: Metadata,
        source: TextInput,
        encoder: PartEncoder,
        layout: ShardLayout,
        counted: Sequence[str],
    ) -> None:
        self.command = replace(command, masked=layout.masked)
        self.counted = ["documents", "tokens", *counted, *["other_splits"] * bool(source.split)]
        self.source, self.layout, self._encoder = source, layout, encoder
        self.sizes = [one.size for one in source.slices]
        self.marks = list(_marks(source.slices))

    def begin(self, workplace: Workplace) -> None:
        staging = workplace.staging if workplace.shared else None
        self.work = _TokenWork(self._encoder, self.layout, staging, self.source.rule)
        share = sum(self.sizes) // (16 * workplace.workers)
        self.task_weight = min(max(share, PART_BYTES * 3 // 4), _TASK_BYTES)
        self._workplace = workplace
        self._staged: dict[str, None] = {}

    def parts(self, start: int) -> Iterator[Iterable[InputPart]]:
        """A worker reads a slice, unless that would leave others idle: then its parts are dealt."""
        largest = min(sum(self.sizes[start:]) // self._workplace.workers, _LARGEST_SLICE)
        for source in self.source.slices[start:]:
            if self._workplace.shared and source.size <= largest:
                yield [InputPart(source, source.size + 4096, source.size, whole=True)]
            else:
                yield self._parts(source)

    def _parts(self, source: Slice) -> Iterator[InputPart]:
        done = 0
        for content, weight, passed in self._encoder.parts(source):
            yield InputPart(content, weight + 256, passed - done)
            done = passed

    def open_shard(self, stem: Path) -> OpenShard:
        return OpenTokenShard(stem, self.layout, self._workplace, self._staged)

    def describe(self, number: int, bad: BadRecord | str) -> str:
        if isinstance(bad, str):
            return bad
        table, _, span = self.source.slices[number]
        return str(bad._replace(number=table.rows_before(span) + bad.number))

    def conclude(self, stems: Sequence[Path], scratch: Path) -> list[str]:
        if not stems:
            self.source.rule.check()
        return []


def tokenize(
    run: Preparation, conversion: Callable[[bool], TokenConversion], fast: bool
) -> Summary:
    """Complete `conversion(fast)`. If the fast engine proves wrong, redo all of it without."""
    job = conversion(False)  # which is quick to make, and enough to see that the work is done
    files, inputs = [table.file for table in job.source.tables], job.source.found.inputs
    versions = [(file.path, file.change) for file in files]
    with run.in_cache(job, versions, _room(job)) if run.is_cached else nullcontext():
        earlier = run.output.metadata()
        # A run that has given up the fast engine stays so.
        is_settled = earlier and (earlier.finished or earlier.engine == reference_name())
        try:
            summary = run.complete(conversion(True) if fast and not is_settled else job, inputs)
        except EngineMismatch as mismatch:
            warn(f"{mismatch} Starting again with tokenizers alone.")
            summary = run.complete(job, inputs)
    _require_whole_documents(job.layout, summary.counts, summary.folder)  # of an earlier release
    if others := len(job.source.found.others):
        summary = replace(summary, counts={**summary.counts, "other_split_files": others})
    return summary


def _room(job: TokenConversion) -> int:
    """About how many bytes a job writes, at 4 bytes of text a token, and a packing of 3 to 1."""
    count = 0
    for table in job.source.tables:
        is_packed = table.format == "parquet" or COMPRESSED.search(table.file.name)
        count += table.file.size * (3 if is_packed else 1) // 4
    staged = min(count, 2 * job.layout.tokens)  # tokens that are on the disk twice for a while
    return (count + staged) * (np.dtype(job.layout.staged_dtype).itemsize + job.layout.masked)


def _marks(slices: Sequence[Slice]) -> Iterator[str]:
    """A file's last slice has the mark of the whole file, however that is sliced."""
    mark = ""
    for source, following in itertools.zip_longest(slices, slices[1:]):
        file = source.table.file
        whole = digest([mark, file.name, file.size, file.version])
        if following and following.span and following.span.start:
            yield digest([whole, following.span.start])
        else:
            yield (mark := whole)
