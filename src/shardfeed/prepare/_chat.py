"""Conversations -> token shards with loss masks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from shardfeed._checks import integer, one_of
from shardfeed._errors import ConfigError, warn
from shardfeed.formats.metadata import Metadata
from shardfeed.formats.tokenizers import LoadedTokenizer, open_tokenizer
from shardfeed.prepare._chat_encoder import ChatEncoder
from shardfeed.prepare._conversations import (
    OTHER_COLUMNS,
    TURN_COLUMNS,
    layout_of,
)
from shardfeed.prepare._documents import kind_of, text_files
from shardfeed.prepare._pipeline import Preparation, Summary
from shardfeed.prepare._records import (
    BadRecord,
    InputKind,
    RecordReader,
    Records,
    check_column_name,
    slices_of,
)
from shardfeed.prepare._templates import find_templates
from shardfeed.prepare._token_conversion import ENGINES, TokenConversion, part_bytes, tokenize
from shardfeed.prepare._token_shards import ShardLayout
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer, has_plain_offsets
from shardfeed.storage.cache import digest
from shardfeed.storage.files import File
from shardfeed.storage.paths import Path as PathLike
from shardfeed.storage.paths import Paths, StorageOptions, find


def chat(
    inputs: Paths,
    *,
    tokenizer: Any,
    out: PathLike,
    template: PathLike | None = None,
    train_on: str = "assistant",
    column: str | None = None,
    shard_tokens: int = 100_000_000,
    engine: str = "auto",
    skip_bad: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: StorageOptions | None = None,
) -> Summary:
    """Tokenize conversations into shards with loss masks. A rerun finishes what is left.

    The ids are those of transformers' `apply_chat_template`. The summary's `example` shows which
    tokens of one conversation are scored.

    Args:
        inputs: files, folders, patterns or URLs of JSON, Parquet, Arrow or CSV, whose rows are
            `messages`, ShareGPT, prompt and completion, or Alpaca.
        tokenizer: a name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer
            of the tokenizers or transformers library.
        out: a new or empty folder, on a disk or in a bucket.
        template: a Jinja chat template or its path; by default the tokenizer's.
        train_on: "assistant" scores all of the assistant's turns, "last" only the last, and "all"
            every token.
        column: the column that lists the turns, if it has an unusual name.
        shard_tokens: a shard ends between conversations, soon after this many tokens.
        engine: "auto" uses a faster engine where it gives the same ids and masks; "tokenizers"
            never does.
        skip_bad: count bad records and list them in `skipped.log`, instead of stopping.
        workers: how many processes; by default one a core.
        ray: the address of a Ray cluster to work on, or "auto".
        storage_options: for inputs and output in an object store.
    """
    run = Preparation(out, workers, ray, skip_bad, storage_options)
    train_on = one_of("train_on", train_on, ("assistant", "last", "all"))
    shard_tokens = integer("shard_tokens", shard_tokens)
    engine = one_of("engine", engine, ENGINES)
    check_column_name(column)
    found = find(inputs, (), storage_options)
    kinds = [(file, kind_of(file, True)) for file in text_files(found, str(run.folder))]
    columns = [*([column] if column else TURN_COLUMNS), *OTHER_COLUMNS]
    reader = RecordReader(columns, part_bytes(shard_tokens), measured=len(columns))
    sample = _sample(kinds, reader, column)

    loaded = open_tokenizer(tokenizer)
    templates, special_tokens = find_templates(loaded, template), loaded.special_tokens()
    reference = WorkerTokenizer.of(loaded, fast=False)
    encoder = ChatEncoder(reader, reference, templates, special_tokens, train_on, column)
    encoder.warn_of_endless_turns()

    settings = [loaded.digest, templates, special_tokens, train_on, column, shard_tokens]
    command = Metadata(
        kind="chat",
        finished=False,
        job=digest(settings),
        eos=_end_id(loaded),
        train_on=train_on,
        **loaded.described(),
    )
    slices = [one for file, kind in kinds for one in slices_of(file, kind, lines=False)]
    layout = ShardLayout("megatron", loaded.size, shard_tokens, masked=True)
    counted = ["scored", "dropped_reasoning", "dropped_tool_use"]

    def conversion(fast: bool) -> TokenConversion:
        chosen = WorkerTokenizer.of(loaded, fast)
        named = replace(command, engine=chosen.engine_name)
        return TokenConversion(named, slices, replace(encoder, tokenizer=chosen), layout, counted)

    fast = engine == "auto" and has_plain_offsets(loaded.definition)
    summary = tokenize(run, conversion, found, fast)
    _warn_of_omissions(summary.counts)
    return replace(summary, example=encoder.example(sample))


def _warn_of_omissions(counts: Mapping[str, int]) -> None:
    if dropped := counts.get("dropped_tool_use"):
        warn(
            f"The chat template leaves out tool calls, the text beside them or their results in "
            f"{dropped:,} turns. The model would learn to end a turn where it should call a tool, "
            "or to answer from results that it has not seen. Pass a --template that prints them."
        )
    if dropped := counts.get("dropped_reasoning"):
        warn(
            f"The chat template leaves out the reasoning of {dropped:,} scored turns, as many do "
            "for all but the last. To learn it, make a row for each turn, with --train-on last, or "
            "pass a --template that keeps it."
        )


def _sample(
    kinds: Sequence[tuple[File, InputKind]], reader: RecordReader, column: str | None
) -> list[dict]:
    """The first rows. Refuses input that holds no conversations at all."""
    for file, kind in kinds:
        if kind == "text" and file.size:
            raise ConfigError(
                f"{file} is plain text. Conversations are read from JSON, Parquet, Arrow and CSV: "
                "leave it out of the input."
            )
    for file, kind in kinds:
        if sample := reader.sample(file, kind):
            first = Records(file.path, kind, list(enumerate(sample)), 0)
            layouts, bad = first.convert(lambda row: layout_of(row, column))
            if not layouts:
                raise ConfigError(f"{file} holds no conversations: {cast(BadRecord, bad[0]).cause}")
            return sample
    return []


def _end_id(tokenizer: LoadedTokenizer) -> int | None:
    token = tokenizer.special_tokens().get("eos_token")
    return tokenizer.parsed.token_to_id(token) if token else None
