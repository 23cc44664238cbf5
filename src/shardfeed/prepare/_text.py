"""Text, or a column of ids -> token shards."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from shardfeed._checks import flag, integer, one_of, optional_integer
from shardfeed._errors import ConfigError
from shardfeed.discovery import Inputs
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
from shardfeed.storage.files import File
from shardfeed.storage.paths import Path as PathLike
from shardfeed.storage.paths import StorageOptions


def text(
    inputs: Inputs,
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
            In Python, also a `datasets.Dataset`, a `DatasetDict`, a table or a list of dicts.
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
    lines = flag("lines", lines)
    expected = [column] if column else TEXT_NAMES
    source = TextInput.open(inputs, split, storage_options, run.folder, expected, lines)
    tables = [table for table in source.tables if table.format != "text"]
    choices = choose_column(tables, column, can_tokenize=tokenizer is not None)
    kept = ColumnKeeper.of(keep, [choice.table for choice in choices])
    if plain := [one.file for one in source.tables if one.format == "text" and one.file.size]:
        _check_plain_text(plain[0], choices, column, kept.names)
    ids = IdColumns.of(choices, mask, stored_pad) if choices and choices[0].holds_ids else None
    if mask and not ids:
        raise ConfigError("mask is for a column of ids. For chats, use `shardfeed prepare chat`.")
    if tokenizer is None and not ids:
        raise ConfigError("Text needs a tokenizer. Name one with tokenizer=.")
    loaded = None if tokenizer is None else open_tokenizer(tokenizer)
    end, begin = _separators(loaded, eos, bos, by_default=not ids)

    size = part_bytes(shard_tokens)
    options = {"keep": kept.entries or None, "mask": mask, "stored_pad": stored_pad}
    options |= {"engine": None if engine == "auto" else engine, "split": split}
    settings: list = [loaded and loaded.digest, end, begin, column, lines, format, shard_tokens]
    settings += [[name, value] for name, value in options.items() if value is not None]
    command = Metadata(
        kind="text",
        finished=False,
        job=digest([settings, size]),
        eos=end,
        bos=begin,
        columns=kept.names,
        masked=bool(ids and ids.masked),
        **(loaded.described(end, begin) if loaded else {}),
    )
    _check_format(format, command)
    layout = ShardLayout(format, command.vocab_size or LARGEST_ID + 1, shard_tokens, command.masked)
    names = ids.names if ids else [choices[0].name if choices else column or "text"]
    reader = RecordReader([*names, *kept.sources], size)
    counted = ["empty", "inner_ends", *(["scored"] if command.masked else [])]

    def conversion(fast: bool) -> TokenConversion:
        if ids:
            copier = IdEncoder(reader, kept, ids, layout.vocab_size, end, begin)
            return TokenConversion(command, source, copier, layout, counted)
        assert loaded is not None
        assert end is not None
        chosen = WorkerTokenizer.of(loaded, fast)
        encoder = TextEncoder(reader, kept, chosen, lines, end, begin, format == "megatron")
        named = replace(command, engine=chosen.engine_name)
        return TokenConversion(named, source, encoder, layout, counted)

    summary = tokenize(run, conversion, fast=engine == "auto")
    return replace(summary, column=choices[0].name if choices else None)


def _separators(
    loaded: LoadedTokenizer | None, eos: int | str | None, bos: int | str | None, by_default: bool
) -> tuple[int | None, int | None]:
    """The ids that end and begin each document. `by_default`, they are the tokenizer's own."""

    def id_of(role: str, token: int | str | None) -> int | None:
        if token is None or loaded is None:
            return optional_integer(role, token, 0, LARGEST_ID)
        return loaded.id_of(role, token)

    if loaded and by_default:
        eos = loaded.end_token() if eos is None else eos
        bos = loaded.begin_id() if bos is None else bos
    return id_of("eos", eos), id_of("bos", None if bos is False else bos)


def _check_plain_text(
    plain: File, choices: Sequence[ColumnChoice], column: str | None, keep: Sequence[str]
) -> None:
    """Plain text may be read beside tables of text, but it has no columns of its own."""
    needed = [*keep, *(choice.name for choice in choices if choice.holds_ids)]
    if needed or (column and not choices):
        raise ConfigError(
            f"{plain} is plain text, and has no column {[*needed, column][0]!r}. Leave out the "
            "file or the column, or name the file .csv, .tsv or .jsonl if it is a table."
        )


def _check_format(format: str, command: Metadata) -> None:
    if format != "megatron" and (command.masked or command.columns or command.eos is None):
        raise ConfigError(
            f"{format} shards have no index of documents, so they need eos= and can have no loss "
            "mask or kept columns. Use the megatron format."
        )
    if format != "megatron" and command.bos == command.eos:
        raise ConfigError(
            f"bos and eos are both {command.eos}, so {format} shards would not show where "
            "documents end. Pass bos=False, or use the megatron format."
        )
