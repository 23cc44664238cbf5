"""Conversations -> token shards with loss masks."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from shardfeed._checks import integer, one_of
from shardfeed._errors import ConfigError, warn
from shardfeed.formats.engines import reference_name
from shardfeed.formats.metadata import Metadata
from shardfeed.prepare._conversations import (
    OTHER_COLUMNS,
    TURN_COLUMNS,
    Conversation,
    conversation_of,
    layout_of,
)
from shardfeed.prepare._documents import kind_of, text_files
from shardfeed.prepare._pipeline import Preparation, Result, Summary
from shardfeed.prepare._records import (
    BadRecord,
    InputKind,
    RecordReader,
    Records,
    as_text,
    slices_of,
)
from shardfeed.prepare._templates import ChatTemplate, Span, find_templates
from shardfeed.prepare._text_encoder import WorkerTokenizer
from shardfeed.prepare._token_conversion import PartEncoder, TokenConversion, part_bytes
from shardfeed.prepare._token_shards import ShardLayout, TokenizedPart
from shardfeed.prepare._tokenizer import LoadedTokenizer, open_as_transformers_does
from shardfeed.prepare._turns import LocatedChat, TurnLocator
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
        inputs: files, folders, patterns or URLs of JSON, Parquet or Arrow, whose rows are
            `messages`, ShareGPT, prompt and completion, or Alpaca.
        tokenizer: a name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer
            of the tokenizers or transformers library.
        out: a new or empty folder, on a disk or in a bucket.
        template: a Jinja chat template or its path; by default the tokenizer's.
        train_on: "assistant" scores all of the assistant's turns, "last" only the last, and "all"
            every token.
        column: the column that lists the turns, if it has an unusual name.
        shard_tokens: a shard ends between conversations, soon after this many tokens.
        engine: as for `text`. Masks need each token's offsets, so "auto" means "tokenizers" here.
        skip_bad: count bad records and list them in `skipped.log`, instead of stopping.
        workers: how many processes; by default one a core.
        ray: the address of a Ray cluster to work on, or "auto".
        storage_options: for inputs and output in an object store.
    """
    run = Preparation(out, workers, ray, skip_bad, storage_options)
    train_on = one_of("train_on", train_on, ("assistant", "last", "all"))
    shard_tokens = integer("shard_tokens", shard_tokens)
    one_of("engine", engine, ("auto", "tokenizers"))
    if not (column is None or (isinstance(column, str) and column)):
        raise ConfigError(f"column must be a column's name, not {column!r}.")
    found = find(inputs, (), storage_options)
    kinds = [(file, kind_of(file, True)) for file in text_files(found, str(run.folder))]
    columns = [*([column] if column else TURN_COLUMNS), *OTHER_COLUMNS]
    reader = RecordReader(columns, part_bytes(shard_tokens), measured=len(columns))
    sample = _sample(kinds, reader, column)

    loaded = open_as_transformers_does(tokenizer)
    templates, special_tokens = find_templates(loaded, template), loaded.special_tokens()
    worker_tokenizer = WorkerTokenizer(loaded.name, loaded.definition)
    worker_tokenizer.reference = loaded.parsed
    encoder = ChatEncoder(reader, worker_tokenizer, templates, special_tokens, train_on, column)
    encoder.warn_of_endless_turns()

    definition = hashlib.sha256(loaded.definition.encode()).hexdigest()
    settings = [definition, templates, special_tokens, train_on, column, shard_tokens]
    command = Metadata(
        kind="chat",
        finished=False,
        job=digest(settings),
        tokenizer=loaded.name,
        eos=_end_id(loaded),
        vocab_size=loaded.size_with(None),
        vocabulary=loaded.fingerprint,
        engine=reference_name(),
    )
    slices = [one for file, kind in kinds for one in slices_of(file, kind, lines=False)]
    layout = ShardLayout("megatron", loaded.size, shard_tokens, masked=True)
    counted = ["scored", "dropped_reasoning", "dropped_tool_use"]
    summary = run.complete(TokenConversion(command, slices, encoder, layout, counted), found)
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


class _TokenizedChat(NamedTuple):
    """A conversation with its tokens."""

    located: LocatedChat
    encoding: Any  # of `tokenizers`
    mask: np.ndarray


@dataclass(frozen=True)
class ChatEncoder(PartEncoder):
    """Tokenizes each row's whole text, and scores the tokens that overlap the assistant's turns."""

    reader: RecordReader
    tokenizer: WorkerTokenizer
    templates: Mapping[str, str]
    special_tokens: Mapping[str, Any]
    train_on: str
    column: str | None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_locators"}

    @functools.cached_property
    def _locators(self) -> dict[str, TurnLocator]:
        added = self.tokenizer.reference.get_added_tokens_decoder().values()
        return {
            name: TurnLocator(ChatTemplate(source, self.special_tokens), added)
            for name, source in self.templates.items()
        }

    def warn_of_endless_turns(self) -> None:
        locator = self._locators["default"]
        with contextlib.suppress(ValueError):  # each row will report it
            if locator.frame.last is None:
                warn(
                    "The chat template ends a conversation's last turn with no end token, so that "
                    "turn does not teach the model to stop. Pass a --template that prints one."
                )

    def encode(self, part: Records) -> Result:
        rows, bad = part.convert(self._tokenized)
        tokens = np.array([n for row in rows for n in row.encoding.ids], np.uint32)
        mask = np.concatenate([np.empty(0, bool), *(row.mask for row in rows)])
        ends = np.cumsum([len(row.mask) for row in rows], dtype=np.int64)
        counts = {
            "scored": int(mask.sum()),
            "dropped_reasoning": sum(row.located.dropped_reasoning for row in rows),
            "dropped_tool_use": sum(row.located.dropped_tool_use for row in rows),
        }
        return Result(TokenizedPart(tokens, ends, counts, mask), bad)

    def example(self, rows: Sequence[dict]) -> str | None:
        """The first row that can be used, with its scored tokens marked."""
        for row in rows:
            with contextlib.suppress(ValueError):
                located, encoding, mask = self._tokenized(row)
                return _with_brackets(located.text, encoding.offsets, mask)
        return None

    def _tokenized(self, row: dict) -> _TokenizedChat:
        located = self._located(conversation_of(row, self.column))
        [encoding] = self.tokenizer.encodings([as_text(located.text, "")], offsets=True)
        mask = _overlapping(encoding.offsets, located.scored) | (self.train_on == "all")
        if not mask.any():
            raise ValueError("the conversation has no answer to learn. Remove the row.")
        return _TokenizedChat(located, encoding, mask)

    def _located(self, chat: Conversation) -> LocatedChat:
        for_tools = chat.variables["tools"] is not None and "tool_use" in self.templates
        locator = self._locators["tool_use" if for_tools else "default"]
        turns = {"assistant": chat.answers, "last": chat.answers[-1:], "all": []}[self.train_on]
        try:
            return locator.locate(chat, turns)
        except ValueError:
            # Some templates take a call's arguments only as an object, and others only as text.
            with contextlib.suppress(ValueError, RecursionError):
                if (messages := list(map(_other_arguments, chat.messages))) != chat.messages:
                    return locator.locate(chat._replace(messages=messages), turns)
            raise


def _other_arguments(message: dict) -> dict:
    def converted(call: dict) -> dict:
        if "function" in call:
            return call | {"function": converted(call["function"])}
        given = call.get("arguments", {})
        is_text = isinstance(given, str)
        return call | {
            "arguments": json.loads(given) if is_text else json.dumps(given, ensure_ascii=False)
        }

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(converted, calls))} if calls else message


def _overlapping(offsets: Sequence[Span], spans: Sequence[Span]) -> np.ndarray:
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    mask = np.zeros(len(starts), bool)
    for start, end in spans:
        mask |= (ends > start) & (starts < end)
    return mask


def _with_brackets(text: str, offsets: Sequence[Span], mask: np.ndarray) -> str:
    pieces, at = [], 0
    for scored, run in itertools.groupby(zip(offsets, mask, strict=True), lambda token: token[1]):
        if scored:
            spans = [span for span, _ in run]
            start, end = max(spans[0][0], at), spans[-1][1]
            pieces += [text[at:start], "[[", text[start:end], "]]"]
            at = end
    return "".join([*pieces, text[at:]])
