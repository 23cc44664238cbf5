"""Text, or a column of ids -> token shards."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from shardfeed._checks import flag, integer, one_of, optional_integer
from shardfeed._errors import ConfigError
from shardfeed.formats.metadata import Metadata
from shardfeed.formats.tokenizers import LARGEST_ID, LoadedTokenizer, open_tokenizer
from shardfeed.formats.tokens import WRITERS
from shardfeed.prepare._columns import TEXT_NAMES, ColumnChoice, choose_column
from shardfeed.prepare._ids import IdColumns, IdEncoder
from shardfeed.prepare._kept_columns import ColumnKeeper
from shardfeed.prepare._pipeline import Preparation, Summary
from shardfeed.prepare._records import RecordReader, TextInput, check_column_name
from shardfeed.prepare._text_encoder import TextEncoder
from shardfeed.prepare._token_conversion import ENGINES, TokenConversion, part_bytes, tokenize
from shardfeed.prepare._token_shards import ShardLayout
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer
from shardfeed.storage.cache import digest
from shardfeed.storage.paths import Path as PathLike
from shardfeed.storage.paths import Paths, StorageOptions
from shardfeed.tables import Table


def text(
    inputs: Paths,
    *,
    tokenizer: Any = None,
    out: PathLike,
    split: str | None = None,
    column: str | None = None,
    keep: str | Sequence[str] = (),
    mask: str | bool | None = None,
    stored_pad: int | Literal[False] | None = None,
    lines: bool = False,
    eos: int | str | None = None,
    bos: int | str | Literal[False] | None = None,
    format: str = "megatron",
    shard_tokens: int = 100_000_000,
    engine: str = "auto",
    skip_bad: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: StorageOptions | None = None,
) -> Summary:
    """Tokenize documents into shards, in input order. A rerun finishes what is left.

    Args:
        inputs: files, folders, patterns or URLs of JSON, Parquet, Arrow, CSV or plain text,
            compressed with gzip, zstd, xz or bzip2 or not. A text file is one document.
        tokenizer: a name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer
            of the tokenizers or transformers library. A column of ids needs none.
        out: a new or empty folder, on a disk or in a bucket.
        split: the split to read, by the files' names or by a `split` column, or "all".
        column: the column that holds the text or the ids, where that is not plain to see. It may
            be nested, as `data.text` is. `#2` is the second column of a CSV with no header.
        keep: columns to store beside the shards, for `corpus.where`. `new=old` renames one, and
            `name:text` keeps one as text although it looks like numbers.
        mask: for a column of ids, the column of its loss mask, or False to ignore the usual ones.
        stored_pad: for a column of ids, the id that pads its rows, or False if none does.
        lines: make each line of a text file a document.
        eos: the token or id that follows each document; by default the tokenizer's, and none for
            a column of ids.
        bos: the token or id to put before each document, or False for none. By default it is
            the one that the tokenizer itself adds, and none for a column of ids.
        format: "megatron" (`.bin` and `.idx`), "llmc" or "npy".
        shard_tokens: a shard ends between documents, soon after this many tokens.
        engine: "auto" uses a faster engine where it gives the same ids; "tokenizers" never does.
        skip_bad: count bad records and list them in `skipped.log`, instead of stopping.
        workers: how many processes; by default one a core.
        ray: the address of a Ray cluster to work on, or "auto".
        storage_options: for inputs and output in an object store.
    """
    run = Preparation(out, workers, ray, skip_bad, storage_options)
    format = one_of("format", format, WRITERS)
    shard_tokens = integer("shard_tokens", shard_tokens)
    engine = one_of("engine", engine, ENGINES)
    check_column_name(column)
    keep, lines = _names(keep), flag("lines", lines)
    expected = [column] if column else TEXT_NAMES
    source = TextInput.open(inputs, split, storage_options, run.folder, expected, lines)
    tables = [table for table in source.tables if table.format != "text"]
    choices = choose_column(tables, column, can_tokenize=tokenizer is not None)
    _check_plain_text(source.tables, choices, column, keep)
    with run.starting_workers(sum(table.file.size for table in source.tables)):
        plan = _TextPlan(
            source,
            choices,
            ColumnKeeper.of(keep, [choice.table for choice in choices]),
            None if tokenizer is None else open_tokenizer(tokenizer),
            _TextSettings(column, lines, format, shard_tokens),
            {
                "keep": keep or None,
                "mask": mask,
                "stored_pad": stored_pad,
                "engine": None if engine == "auto" else engine,
                "split": split,
            },
        )

        if choices and choices[0].holds_ids:
            columns = IdColumns.of(choices, mask, stored_pad)
            of_ids = plan.of_ids(eos, None if bos is False else bos, columns)
            summary = tokenize(run, lambda fast: of_ids, fast=False)
        elif isinstance(mask, str) or mask:
            raise ConfigError(
                "mask is for a column of ids. For chats, use `shardfeed prepare chat`."
            )
        else:
            of_text = functools.partial(plan.of_text, eos, bos)
            summary = tokenize(run, of_text, fast=engine == "auto")
    return replace(summary, column=choices[0].name if choices else None)


def _names(keep: str | Sequence[str] | None) -> list[str]:
    names = keep.split(",") if isinstance(keep, str) else keep or []
    if not isinstance(names, Sequence) or not all(isinstance(n, str) and n.strip() for n in names):
        raise ConfigError(f'keep must name columns, as ["score", "url"] does, not {keep!r}.')
    return [*dict.fromkeys(name.strip() for name in names)]


def _check_plain_text(
    tables: Sequence[Table],
    choices: Sequence[ColumnChoice],
    column: str | None,
    keep: Sequence[str],
) -> None:
    """Plain text may be read beside tables of text, but it has no columns of its own."""
    plain = [table.file for table in tables if table.format == "text" and table.file.size]
    needed = [*keep, *(choice.name for choice in choices if choice.holds_ids)]
    if plain and needed:
        raise ConfigError(
            f"{plain[0]} is plain text, and has no column {needed[0]!r}. Leave it out of the input."
        )
    if plain and column and not choices:
        raise ConfigError(
            f"{plain[0]} is plain text, and has no column {column!r}. Leave column= out, or name "
            "the file .csv, .tsv or .jsonl if it is a table."
        )


class _TextSettings(NamedTuple):
    """Arguments of `text` that the job's hash always covers, in its order."""

    column: str | None
    lines: bool
    format: str
    shard_tokens: int


@dataclass(frozen=True)
class _TextPlan:
    """What is read, and the settings that the job's hash covers.

    Attributes:
        options: the settings that the hash covers only if they are not None.
    """

    source: TextInput
    choices: Sequence[ColumnChoice]
    kept: ColumnKeeper
    tokenizer: LoadedTokenizer | None
    settings: _TextSettings
    options: dict[str, Any]

    def of_text(
        self, eos: int | str | None, bos: int | str | Literal[False] | None, fast: bool
    ) -> TokenConversion:
        if (loaded := self.tokenizer) is None:
            raise ConfigError("Text needs a tokenizer. Name one with tokenizer=.")
        end = loaded.id_of("eos", loaded.end_token() if eos is None else eos)
        begin = loaded.begin_id() if bos is None else None if bos is False else self._id("bos", bos)
        indexed = self.settings.format == "megatron"
        tokenizer = WorkerTokenizer.of(loaded, fast)
        encoder = TextEncoder(
            self._reader(), self.kept, tokenizer, self.settings.lines, end, begin, indexed
        )
        command = replace(self._command(end, begin), engine=tokenizer.engine_name)
        layout = self._layout(command, masked=False)
        return TokenConversion(command, self.source, encoder, layout, ["empty", "inner_ends"])

    def of_ids(
        self, eos: int | str | None, bos: int | str | None, columns: IdColumns
    ) -> TokenConversion:
        end, begin = (self._id(role, token) for role, token in (("eos", eos), ("bos", bos)))
        command = self._command(end, begin)
        layout, reader = self._layout(command, columns.masked), self._reader(*columns.names[1:])
        encoder = IdEncoder(reader, self.kept, columns, layout.vocab_size, end, begin)
        counted = ["empty", "inner_ends", *(["scored"] if columns.masked else [])]
        return TokenConversion(command, self.source, encoder, layout, counted)

    def _id(self, role: str, token: int | str | None) -> int | None:
        if token is None or self.tokenizer is None:
            return optional_integer(role, token, 0, LARGEST_ID)
        return self.tokenizer.id_of(role, token)

    def _reader(self, *others: str) -> RecordReader:
        column = self.choices[0].name if self.choices else self.settings.column or "text"
        return RecordReader(
            [column, *others, *self.kept.sources], part_bytes(self.settings.shard_tokens)
        )

    def _command(self, eos: int | None, bos: int | None) -> Metadata:
        loaded = self.tokenizer
        options = [[name, value] for name, value in self.options.items() if value is not None]
        settings = [loaded and loaded.digest, eos, bos, *self.settings, *options]
        return Metadata(
            kind="text",
            finished=False,
            job=digest([settings, part_bytes(self.settings.shard_tokens)]),
            eos=eos,
            bos=bos,
            columns=self.kept.names,
            **(loaded.described(eos, bos) if loaded else {}),
        )

    def _layout(self, command: Metadata, masked: bool) -> ShardLayout:
        _, _, format, shard_tokens = self.settings
        if format != "megatron" and (masked or command.columns or command.eos is None):
            raise ConfigError(
                f"{format} shards have no index of documents, so they need eos= and can have no "
                "loss mask or kept columns. Use the megatron format."
            )
        if format != "megatron" and command.bos == command.eos:
            raise ConfigError(
                f"bos and eos are both {command.eos}, so {format} shards would not show where "
                "documents end. Pass bos=False, or use the megatron format."
            )
        return ShardLayout(format, command.vocab_size or LARGEST_ID + 1, shard_tokens, masked)
