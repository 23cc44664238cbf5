"""Turns a conversation into ids and a loss mask, with a chat template or with none."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.formats.tokenizers import LoadedTokenizer
from shardfeed.prepare._conversations import Conversation, text_of
from shardfeed.prepare._records import as_text
from shardfeed.prepare._templates import ChatTemplate, Span, find_templates
from shardfeed.prepare._turns import TurnLocator
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer
from shardfeed.storage.paths import Path as PathLike

_OPEN, _CLOSE = "\U0010fff0", "\U0010fff1"  # around a control token that is to be encoded as text


class ChatTokens(NamedTuple):
    """A conversation, or a pair of them, with its tokens."""

    text: str
    ids: np.ndarray
    offsets: np.ndarray  # a row for each id, with its first character and the one after its last
    mask: np.ndarray
    dropped_reasoning: int = 0
    lengths: tuple[int, ...] = ()  # of a pair's prompt and its chosen answer

    def with_brackets(self) -> str:
        """The text, with its scored stretches marked."""
        text, (starts, ends) = self.text, self.offsets.T
        edges = np.flatnonzero(np.diff(self.mask, prepend=False, append=False))
        for first, after in edges.reshape(-1, 2)[::-1]:
            start, end = starts[first], ends[after - 1]
            text = f"{text[:start]}[[{text[start:end]}]]{text[end:]}"
        return text.replace(_OPEN, "").replace(_CLOSE, "")


class PlainStyle(NamedTuple):
    """Joins a prompt and its completion, between the tokenizer's own begin and end tokens."""

    name: str
    begin: list[int]
    end: int

    @classmethod
    def of(cls, loaded: LoadedTokenizer) -> "PlainStyle":
        try:
            begin, end = loaded.begin_id(), loaded.id_of("eos", loaded.end_token())
        except ConfigError as error:
            raise ConfigError(
                f"Cannot tell which tokens of {loaded.name} begin and end a text. Pass the "
                "model's name or folder as tokenizer=, or a template= that prints them."
            ) from error
        return cls("none", [] if begin is None else [begin], end)

    def encode(self, chat: Conversation, train_on: str, tokenizer: WorkerTokenizer) -> ChatTokens:
        if not chat.is_plain or not all(isinstance(one["content"], str) for one in chat.messages):
            raise ValueError(
                'template="none" joins the texts of a prompt and a completion, and the row holds '
                "more, or turns. Leave it out, or pass another template=."
            )
        _wanted(chat, train_on)
        prompt, completion = map(text_of, chat.messages)
        spell = tokenizer.reference.id_to_token
        before, after = "".join(map(spell, self.begin)), spell(self.end)
        text = (prompt.removeprefix(before) + completion).removesuffix(after)
        ids, offsets = tokenizer.encode_with_offsets(text)
        whole, end = before + text + after, len(before) + len(text)
        first = np.full((len(self.begin), 2), (0, len(before)))
        offsets = np.concatenate([first, offsets + len(before), [(end, len(whole))]])
        answer = len(before + prompt.removeprefix(before)), len(whole)
        mask = _overlapping(offsets, [answer]) | (train_on == "all")
        return ChatTokens(whole, np.array([*self.begin, *ids, self.end], np.uint32), offsets, mask)


class TemplateStyle(NamedTuple):
    """Renders a conversation with a chat template.

    Attributes:
        templates: "default", and perhaps "tool_use" for rows with tools.
        control: a pattern of the tokens that are encoded as text where a row spells them, as
            transformers does for a tokenizer with `sanitize_control_tokens`.
    """

    name: str
    templates: Mapping[str, str]
    special_tokens: Mapping[str, str]
    control: str

    @classmethod
    def of(cls, loaded: LoadedTokenizer, given: PathLike | None) -> "TemplateStyle":
        (name, templates), control = find_templates(loaded, given), []
        compiled = [ChatTemplate(source, {}) for source in templates.values()]
        if loaded.config.get("sanitize_control_tokens"):
            added = loaded.parsed.get_added_tokens_decoder().values()
            if (listed := loaded.config.get("chat_control_tokens")) is None:
                written = "\0".join(one.literals for one in compiled)
                listed = [t.content for t in added if t.content.strip() and t.content in written]
            control = sorted(t.content for t in added if t.special or t.content in listed)
        pattern = "|".join(map(re.escape, reversed(control)))  # the longer first
        return cls(name, templates, loaded.special_tokens(), pattern)

    def encode(self, chat: Conversation, train_on: str, tokenizer: WorkerTokenizer) -> ChatTokens:
        """Scores the tokens that overlap the assistant's turns."""
        for_tools = chat.variables["tools"] is not None and "tool_use" in self.templates
        source = self.templates["tool_use" if for_tools else "default"]
        locator = _locator(source, tokenizer, **self.special_tokens)
        if chat.is_plain and locator.ends_with_header(text_of(chat.messages[0])):
            raise ValueError(
                "the prompt is formatted already, and the chat template would format it again. "
                'Pass template="none".'
            )
        messages, variables = list(map(locator.forms.adapted, chat.messages)), chat.variables
        if self.control:
            messages, variables = self._escaped([messages, variables])
        chat, whole = chat._replace(messages=messages, variables=variables), train_on == "all"
        text, spans, dropped = locator.locate(chat, _wanted(chat, train_on), others=whole)
        ids, offsets = self._tokens(as_text(text, ""), tokenizer)
        mask = _overlapping(offsets, spans)
        return ChatTokens(text, ids, offsets, ~mask if whole else mask, dropped)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            bare = value.replace(_OPEN, "").replace(_CLOSE, "")
            return re.sub(self.control, rf"{_OPEN}\g<0>{_CLOSE}", bare)
        if isinstance(value, dict):
            return {key: self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    def _tokens(self, text: str, tokenizer: WorkerTokenizer) -> tuple[np.ndarray, np.ndarray]:
        if not self.control:
            return tokenizer.encode_with_offsets(text)
        # A template that splits the text at a token leaves half of its pair of brackets.
        stretches = rf"{_OPEN}({self.control}){_CLOSE}|[^{_OPEN}{_CLOSE}]+"
        all_ids, all_offsets = [np.empty(0, np.uint32)], [np.empty((0, 2), int)]
        for match in re.finditer(stretches, text):
            if match[1] or match.start():
                ids, offsets = tokenizer.encode_inside(match[1] or match[0], bool(match[1]))
            else:
                ids, offsets = tokenizer.encode_with_offsets(match[0])
            if match[1] and tokenizer.reference.token_to_id(match[1]) in ids:
                raise ValueError(f"the row spells {match[1]}, which has no ids as text. Remove it.")
            all_ids.append(ids)
            all_offsets.append(offsets + match.start(1 if match[1] else 0))
        return np.concatenate(all_ids), np.concatenate(all_offsets)


@functools.lru_cache(maxsize=2)
def _locator(source: str, tokenizer: WorkerTokenizer, /, **special_tokens: str) -> TurnLocator:
    added = tokenizer.reference.get_added_tokens_decoder().values()
    return TurnLocator(ChatTemplate(source, special_tokens), added)


def _wanted(chat: Conversation, train_on: str) -> list[int]:
    """The assistant's turns that the row and `train_on` ask to be learnt."""
    whole = train_on == "all"
    for number, switch in chat.switches.items():
        if (role := chat.messages[number]["role"]) != "assistant" and switch != whole:
            raise ValueError(
                f"turn {number + 1} ({role}) is marked as {'not ' * whole}to be learnt. "
                f'Pass train_on="{"assistant" if whole else "all"}", or remove its mark.'
            )
    turns = [n for n in chat.answers if chat.switches.get(n, True) and (whole or n >= chat.prompt)]
    turns = turns[-1:] if train_on == "last" else turns
    for number in turns:
        answer = chat.messages[number]
        if not (text_of(answer).rpartition("</think>")[2].strip() or "tool_calls" in answer):
            raise ValueError(f"turn {number + 1} is an empty answer. Remove it, or the row.")
    return turns


def _overlapping(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    (starts, ends), mask = np.ascontiguousarray(offsets.T), np.zeros(len(offsets), bool)
    for start, end in spans:
        mask[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
    return mask
