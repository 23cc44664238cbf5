"""Text -> token shards."""

import contextlib
import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardfeed._checks import integer, one_of
from shardfeed._errors import ConfigError, warn
from shardfeed.formats.metadata import Metadata
from shardfeed.formats.tokens import WRITERS
from shardfeed.formats.tokens.writing import Writer
from shardfeed.prepare import _documents
from shardfeed.prepare._pipeline import Conversion, InputPart, OpenShard, Preparation, Summary
from shardfeed.prepare._tokenizer import Encoded, Encoder, load_encoder
from shardfeed.storage.files import File
from shardfeed.storage.indexes import digest
from shardfeed.storage.paths import Path as PathLike
from shardfeed.storage.paths import Paths, StorageOptions, find

_PART_BYTES = 1 << 18


def text(
    inputs: Paths,
    *,
    tokenizer: Any,
    out: PathLike,
    column: str | None = None,
    lines: bool = False,
    eos: int | str | None = None,
    bos: int | str | None = None,
    format: str = "megatron",
    shard_tokens: int = 100_000_000,
    skip_bad: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: StorageOptions | None = None,
) -> Summary:
    """Tokenize documents into shards, in input order. A rerun finishes what is left.

    Args:
        inputs: files, folders, patterns or URLs of JSON lines, Parquet, CSV or plain text,
            compressed with gzip or zstd or not. A text file is one document.
        tokenizer: a name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer
            of the tokenizers or transformers library. It adds no special tokens of its own.
        out: a new or empty folder.
        column: the column that holds the text, where that is not plain to see.
        lines: make each line of a text file a document.
        eos: the token or id that follows each document; by default the tokenizer's.
        bos: a token or id to put before each document.
        format: "megatron" (`.bin` and `.idx`), "llmc" or "npy".
        shard_tokens: a shard ends between documents, soon after this many tokens.
        skip_bad: count bad records and list them in `skipped.log`, instead of stopping.
        workers: how many processes; by default one a core.
        ray: the address of a Ray cluster to work on, or "auto".
        storage_options: for inputs in an object store.
    """
    run = Preparation(out, workers, ray, skip_bad)
    format = one_of("format", format, WRITERS)
    shard_tokens = integer("shard_tokens", shard_tokens)
    found = find(inputs, (), storage_options)
    files = _documents.text_files(found, str(run.folder))
    encoder = load_encoder(tokenizer, eos, bos)
    if format != "megatron" and encoder.bos == encoder.eos:
        raise ConfigError(
            f"bos and eos are both {encoder.eos}, so {format} shards would not show where "
            "documents end. Leave bos out, or use the megatron format."
        )
    summary = run.complete(_TextJob(files, encoder, column, lines, format, shard_tokens), found)
    if summary.counts["inner_ends"] and format != "megatron":
        warn(
            f"The text itself spells the end token {summary.counts['inner_ends']:,} times, and "
            f"readers of {format} shards end a document at each. The megatron format keeps "
            "documents whole."
        )
    return summary


class _TextJob(Conversion):
    counted = ("documents", "tokens", "empty", "inner_ends")
    unit = "bytes"
    task_weight = _PART_BYTES * 3 // 4

    def __init__(
        self,
        files: list[File],
        encoder: Encoder,
        column: str | None,
        lines: bool,
        format: str,
        shard_tokens: int,
    ) -> None:
        self._files = files
        self._encoder = self.work = encoder
        self._column = column
        self._lines = lines
        self._format = format
        self._shard_tokens = shard_tokens
        self._part_bytes = min(_PART_BYTES, max(shard_tokens // 4, 1))
        self.total = sum(file.size for file in files)
        self.marks = list(
            itertools.accumulate(
                files,
                lambda mark, file: digest([mark, file.name, file.size, file.version]),
                initial="",
            )
        )[1:]
        vocabulary = hashlib.sha256(encoder.definition.encode()).hexdigest()
        settings = [vocabulary, encoder.eos, encoder.bos, column, lines, format, shard_tokens]
        self.command = Metadata(
            kind="text",
            finished=False,
            job=digest([settings, self._part_bytes]),
            tokenizer=encoder.name,
            eos=encoder.eos,
            bos=encoder.bos,
            vocab_size=encoder.vocab_size,
        )

    def done_before(self, start: int) -> int:
        return sum(file.size for file in self._files[:start])

    def parts(self, start: int) -> Iterator[Iterable[InputPart]]:
        return map(self._parts, self._files[start:])

    def _parts(self, file: File) -> Iterator[InputPart]:
        done = 0
        for content, weight, passed in self._contents(file):
            yield InputPart(content, weight + 256, passed - done)
            done = passed

    def _contents(self, file: File) -> Iterator[tuple[Any, int, int]]:
        """What the workers get, its weight, and how many of the file's bytes have been passed."""
        kind, size = _documents.kind_of(file), self._part_bytes
        if kind == "text" and not self._lines:
            yield from self._passages(file)
            return
        if kind == "parquet":
            found = _documents.parquet_records(file, self._column, size)
        elif kind == "table":
            found = _documents.table_records(file, self._column, size)
        else:
            found = _documents.line_records(file, self._column, kind == "json", size)
        for records, passed in found:
            yield records, sum(map(len, filter(None, records.values))), passed

    def _passages(self, file: File) -> Iterator[tuple[Any, int, int]]:
        try:  # all of it first, as half a document cannot be taken back
            length = sum(map(len, _documents.whole_text(file, _PART_BYTES)))
        except ValueError as error:
            yield str(error), 0, file.size
            return
        pieces = _documents.whole_text(file, _PART_BYTES)
        seen = 0
        for passage in self._encoder.passages(pieces, _PART_BYTES):
            seen += len(passage.text)
            passed = file.size * seen // max(length, 1)
            yield passage._replace(path=file.path), len(passage.text), passed

    def open_shard(self, stem: Path) -> OpenShard:
        writer = WRITERS[self._format](stem, self._encoder.vocab_size)
        return _TokenShard(writer, self._shard_tokens)


class _TokenShard(OpenShard):
    def __init__(self, writer: Writer, limit: int) -> None:
        self.counts = Counter()
        self._writer = writer
        self._limit = limit
        self._ends = array("q")

    def add(self, value: Encoded) -> bool:
        self._writer.write(value.tokens)
        self._ends.frombytes((value.ends + self.counts["tokens"]).tobytes())
        self.counts.update(
            documents=len(value.ends),
            tokens=len(value.tokens),
            empty=value.empty,
            inner_ends=value.inner_ends,
        )
        return bool(self._ends) and self._ends[-1] == self.counts["tokens"] >= self._limit

    def close(self) -> list[str]:
        return [path.name for path in self._writer.close(np.frombuffer(self._ends, np.int64))]

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.discard()
