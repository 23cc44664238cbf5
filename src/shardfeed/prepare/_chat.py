"""Conversations -> token shards with loss masks."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from shardfeed._checks import one_of
from shardfeed._errors import ConfigError, warn
from shardfeed.discovery import Inputs
from shardfeed.formats.tokenizers import open_tokenizer
from shardfeed.prepare._chat_job import ChatJob, first_rows
from shardfeed.prepare._chat_styles import ChatTokens
from shardfeed.prepare._conversations import (
    COLUMNS,
    Conversation,
    conversation_of,
    layout_of,
    truth,
    value_of,
)
from shardfeed.prepare._kept_columns import ColumnKeeper
from shardfeed.prepare._pipeline import Preparation, Summary
from shardfeed.prepare._records import TextInput, check_column_name, shown
from shardfeed.storage.paths import Path as PathLike
from shardfeed.storage.paths import StorageOptions

_LABELS = ("label", "kto_tag")  # as TRL and LLaMA-Factory call them


def chat(
    inputs: Inputs,
    *,
    tokenizer: Any,
    out: PathLike,
    template: PathLike | None = None,
    train_on: Literal["assistant", "last", "all"] = "assistant",
    split: str | None = None,
    column: str | None = None,
    label: str | Literal[False] | None = None,
    keep: str | Sequence[str] = (),
    shard_tokens: int = 100_000_000,
    engine: Literal["auto", "tokenizers"] = "auto",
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
            In Python, also a `datasets.Dataset`, a `DatasetDict`, a table or a list of dicts.
        tokenizer: a name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer
            of the tokenizers or transformers library.
        out: a new or empty folder, on a disk or in a bucket.
        template: a Jinja chat template or its path; by default the tokenizer's. "none" joins a
            prompt and its completion with nothing between.
        train_on: "assistant" scores all of the assistant's turns, "last" only the last, and "all"
            every token.
        split: which split to read, by the names of files or by a `split` column; "all" for all.
        column: the column that lists the turns or holds the answer, such as `chosen`.
        label: the column in which false or 0 marks a row to leave out, or False to keep all rows.
            By default, rows are left out whose `label` or `kto_tag` is false, unless it is kept.
        keep: columns to store beside the shards, as fields and for `corpus.where`. `new=old`
            renames one, and `name:text` keeps one as text although it looks like numbers.
        shard_tokens: a shard ends between conversations, soon after this many tokens.
        engine: "auto" uses a faster engine where it gives the same ids and masks; "tokenizers"
            never does.
        skip_bad: count bad records and list them in `skipped.log`, instead of stopping.
        workers: how many processes; by default one a core.
        ray: the address of a Ray cluster to work on, or "auto".
        storage_options: for inputs and output in an object store.
    """
    run = Preparation(out, workers, ray, skip_bad, storage_options)
    one_of("train_on", train_on, ("assistant", "last", "all"))
    check_column_name(column)
    if not (label is None or label is False or (isinstance(label, str) and label)):
        raise ConfigError(f"label must be a column's name or False, not {label!r}.")
    labels: tuple[str, ...] = _LABELS if label is None else (label,) if label else ()
    columns = [*dict.fromkeys([*([column] if column else ()), *COLUMNS, *labels])]
    source = TextInput.open(inputs, split, storage_options, run.folder, columns)
    sample = first_rows(source, columns, "conversations", lambda row: layout_of(row, column))
    kept = ColumnKeeper.of(keep, source.tables)
    zero = "bad"
    if label is None:
        labels = tuple(name for name in labels if name not in map(str.lower, kept.sources))
        values = [truth(value_of(row, name)) for row in sample for name in labels]
        zero = "class" if any(value not in (None, "", 0, 1) for value in values) else "unknown"
    job = ChatJob("chat", source, columns, sample, _Chats(train_on, column, labels, zero), kept)
    summary = job.complete(run, open_tokenizer(tokenizer), template, shard_tokens, engine)
    if count := summary.counts["rows_labelled_false"]:
        warn(f"Left out {count:,} rows that are labelled false. To keep them, pass label=False.")
    return summary


class _Chats(NamedTuple):
    """Reads a conversation from each row that is not marked as a bad answer, as for KTO."""

    train_on: str
    column: str | None
    labels: Sequence[str]
    zero: str  # what a label of 0 is: "bad" in a column that is named, a "class", or "unknown"

    def document(
        self, row: dict, encode: Callable[[Conversation], ChatTokens]
    ) -> ChatTokens | None:
        for name in self.labels:
            value = truth(value_of(row, name))
            if self.zero == "bad" and value not in (0, 1):
                raise ValueError(f"{name!r} is {shown(value, 'true or false')}. Fix the row.")
            if value is False or (value == 0 and self.zero == "bad"):
                return None
            if value == 0 and self.zero == "unknown":
                raise ConfigError(
                    f"The column {name!r} has 0, which may mark a bad answer or be a class. Pass "
                    f'label="{name}" to leave those rows out, or label=False to keep them.'
                )
        return encode(conversation_of(row, self.column))
