"""Preference pairs -> token shards, with a document a pair: prompt, chosen and rejected answer."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError, spelt
from shardfeed.discovery import Inputs
from shardfeed.formats.tokenizers import LoadedTokenizer, open_tokenizer
from shardfeed.formats.tokens.pairs import LENGTHS
from shardfeed.prepare._chat_job import ChatJob, first_rows
from shardfeed.prepare._chat_styles import ChatTokens
from shardfeed.prepare._conversations import (
    COLUMNS,
    PROMPTS,
    Conversation,
    conversation_of,
    is_text,
    lower_case,
    value_of,
)
from shardfeed.prepare._kept_columns import ColumnKeeper
from shardfeed.prepare._pipeline import Preparation, Summary
from shardfeed.prepare._records import TextInput, check_column_name
from shardfeed.storage.paths import Path as PathLike
from shardfeed.storage.paths import StorageOptions
from shardfeed.tables import SPLIT

_SIDES = ("chosen", "rejected")
_QUESTIONS = ("question", "query", "input")  # are the prompt of a row that has no other
_EQUAL = "'chosen' and 'rejected' are equal, so there is no preference to learn. Remove the row."


def pairs(
    inputs: Inputs,
    *,
    tokenizer: Any,
    out: PathLike,
    template: PathLike | None = None,
    split: str | None = None,
    column: str | None = None,
    keep: str | Sequence[str] = (),
    shard_tokens: int = 100_000_000,
    engine: Literal["auto", "tokenizers"] = "auto",
    skip_bad: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: StorageOptions | None = None,
) -> Summary:
    """Tokenize preference pairs into shards with loss masks. A rerun finishes what is left.

    The ids are those of TRL's trainers, and only the answers are scored. The summary's `example`
    shows one pair.

    Args:
        inputs: files, folders, patterns or URLs of JSON, Parquet, Arrow or CSV, whose rows have
            `chosen` and `rejected`: whole conversations, or answers beside a prompt.
            In Python, also a `datasets.Dataset`, a `DatasetDict`, a table or a list of dicts.
        tokenizer: a name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer
            of the tokenizers or transformers library.
        out: a new or empty folder, on a disk or in a bucket.
        template: a Jinja chat template or its path; by default the tokenizer's. "none" joins a
            prompt and an answer that are texts with nothing between, as TRL does.
        split: which split to read, by the names of files or by a `split` column; "all" for all.
        column: the column that holds the prompt, if it has an unusual name.
        keep: columns to store beside the shards, as fields and for `corpus.where`, such as
            `margin`. `new=old` renames one.
        shard_tokens: a shard ends between pairs, soon after this many tokens.
        engine: "auto" uses a faster engine where it gives the same ids and masks; "tokenizers"
            never does.
        skip_bad: count bad records and list them in `skipped.log`, instead of stopping.
        workers: how many processes; by default one a core.
        ray: the address of a Ray cluster to work on, or "auto".
        storage_options: for inputs and output in an object store.
    """
    run = Preparation(out, workers, ray, skip_bad, storage_options)
    check_column_name(column)
    columns = [*dict.fromkeys([*_SIDES, *([column] if column else ()), *COLUMNS, *_QUESTIONS])]
    source = TextInput.open(inputs, split, storage_options, run.folder, columns)
    rows = _Pairs(column)
    sample = first_rows(source, columns, "pairs", rows.with_prompt)
    kept = ColumnKeeper.of(keep, source.tables)
    if name := next((name for name in kept.names if name in LENGTHS), None):
        raise ConfigError(f'The name {name!r} is taken. Pass keep=["own_{name}={name}"].')
    loaded = open_tokenizer(tokenizer)
    texts = []
    for row in next(filter(None, (table.sample() for table in source.tables)), []):
        with contextlib.suppress(ValueError):
            texts.append(_needs_no_template(rows.with_prompt(lower_case(row)), loaded))
    template = "none" if template is None and texts and all(texts) else template
    rows = rows._replace(plain=template == "none")
    job = ChatJob("pairs", source, columns, sample, rows, kept, LENGTHS)
    return job.complete(run, loaded, template, shard_tokens, engine)


def _needs_no_template(row: dict, tokenizer: LoadedTokenizer) -> bool:
    """Whether it holds texts that are formatted already, or for which there is no template."""
    chosen, rejected, prompt = map(row.get, (*_SIDES, "prompt"))
    if not (isinstance(chosen, str) and isinstance(rejected, str) and is_text(chosen)):
        return False
    if not _has_prompt(row):  # then both begin with it, unless it is in another column
        others = [text for name, text in row.items() if name not in (*_SIDES, SPLIT)]
        is_whole = all(text in chosen for text in others if isinstance(text, str))
        return is_whole and len(chosen[: _alike(chosen, rejected)].split()) > 1
    if not (isinstance(prompt, str) and is_text(prompt)):
        return False
    added = tokenizer.parsed.get_added_tokens_decoder().values()
    is_formatted = any(token.special and token.content in prompt for token in added)
    return is_formatted or not tokenizer.config.get("chat_template")


class _Pairs(NamedTuple):
    """Reads two conversations from each row."""

    column: str | None
    plain: bool = False  # whether there is no template
    train_on: str = "assistant"

    def with_prompt(self, row: dict) -> dict:
        """The row with its prompt under a usual name. Raises `ValueError` if it lacks a column."""
        for name in filter(None, (*_SIDES, self.column)):
            if value_of(row, name) in (None, "", []):
                raise ValueError(
                    f"the row has no {name!r}; it has {spelt([*row])}. Fix or remove the row."
                )
        if self.column:
            others = {k: v for k, v in row.items() if k not in (*PROMPTS, self.column.lower())}
            return others | {"prompt": value_of(row, self.column)}
        questions = [name for name in _QUESTIONS if value_of(row, name)]
        if questions and not _has_prompt(row):
            return self._replace(column=questions[0]).with_prompt(row)
        return row

    def document(self, row: dict, encode: Callable[[Conversation], ChatTokens]) -> ChatTokens:
        row = self.with_prompt(row)
        if is_text(row["chosen"]) and is_text(row["rejected"]) and not _has_prompt(row):
            row = row | self._divided(row["chosen"], row["rejected"])
        chosen, rejected = (conversation_of(row, side) for side in _SIDES)
        if chosen.messages == rejected.messages:
            raise ValueError(_EQUAL)
        prompt = _alike(chosen.messages, rejected.messages)
        return _joined(*(encode(one._replace(prompt=prompt)) for one in (chosen, rejected)))

    def _divided(self, chosen: str, rejected: str) -> dict[str, str]:
        """As in TRL, what two texts begin with is their prompt, but for a last space."""
        at = min(_alike(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        at -= chosen[:at].endswith(" ")
        if not (at and self.plain):
            raise ValueError(
                "the row has no prompt. Name its column with column=, or pass "
                'template="none" if both texts begin with it.'
            )
        return {"prompt": chosen[:at], "chosen": chosen[at:], "rejected": rejected[at:]}


def _joined(chosen: ChatTokens, rejected: ChatTokens) -> ChatTokens:
    """The unscored tokens that both begin with are the prompt, which is stored once."""
    if np.array_equal(chosen.ids, rejected.ids):
        raise ValueError(_EQUAL)
    unscored = min(chosen.mask.argmax(), rejected.mask.argmax())
    at = _alike(chosen.ids[:unscored].tolist(), rejected.ids[:unscored].tolist())
    start = rejected.offsets[at, 0]
    return ChatTokens(
        chosen.text + rejected.text[start:],
        np.concatenate([chosen.ids, rejected.ids[at:]]),
        np.concatenate([chosen.offsets, rejected.offsets[at:] + len(chosen.text) - start]),
        np.concatenate([chosen.mask, rejected.mask[at:]]),
        chosen.dropped_reasoning + rejected.dropped_reasoning,
        (at, len(chosen.ids) - at),
    )


def _has_prompt(row: dict) -> bool:
    return any(value_of(row, name) for name in PROMPTS)


def _alike(one: Sequence, other: Sequence) -> int:
    """How many items the two begin with alike."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return len(one) if one == other else next(differing, min(len(one), len(other)))
