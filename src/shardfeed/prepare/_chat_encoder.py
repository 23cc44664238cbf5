"""Encodes conversations, and marks the tokens that are learnt."""

import contextlib
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import warn
from shardfeed.prepare._conversations import Conversation, conversation_of
from shardfeed.prepare._pipeline import Result
from shardfeed.prepare._records import RecordReader, Records, as_text
from shardfeed.prepare._templates import ChatTemplate, Span
from shardfeed.prepare._token_conversion import PartEncoder
from shardfeed.prepare._token_shards import TokenizedPart
from shardfeed.prepare._turns import LocatedChat, TurnLocator
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer


class _TokenizedChat(NamedTuple):
    """A conversation with its tokens."""

    located: LocatedChat
    ids: np.ndarray
    offsets: np.ndarray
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
        tokens = np.concatenate([np.empty(0, np.uint32), *(row.ids for row in rows)])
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
                located, _, offsets, mask = self._tokenized(row)
                return _with_brackets(located.text, offsets.tolist(), mask)
        return None

    def _tokenized(self, row: dict) -> _TokenizedChat:
        located = self._located(conversation_of(row, self.column))
        ids, offsets = self.tokenizer.encode_with_offsets(as_text(located.text, ""))
        mask = _overlapping(offsets, located.scored) | (self.train_on == "all")
        if not mask.any():
            raise ValueError("the conversation has no answer to learn. Remove the row.")
        return _TokenizedChat(located, ids, offsets, mask)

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


def _overlapping(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    starts, ends = offsets.T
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
