"""Finds where a template prints each message, by rendering it with markers in the text.

A marker is one private-use character. The positions count only if the template prints the same
text as without the markers, once those are taken out.
"""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from shardfeed.prepare._conversations import REASONING, Message

Role = Literal["reasoning", "begin", "end", "call"]

_PRIVATE = range(0xF0000, 0xFFFFE)
_MARKER = re.compile("[\U000f0000-\U000ffffd]")
# Templates trim white space, and look for tags and switches at the ends of a message.
_LEADING = re.compile(r"(\s|</?\w+>)*")
_TRAILING = re.compile(r"(\s|>\w+/?<|kniht_?on/|kniht/)*")  # for the text reversed


class Marker(NamedTuple):
    """What a marker stands for: the start of a reasoning, an end of a text, or a call's name."""

    message: int
    role: Role
    number: int = 0  # of a call


class MarkedChat:
    """A copy of a conversation's messages, with markers that `text` does not hold.

    An empty text beside tool calls is marked only in the messages that `callers` numbers, as most
    templates print such a turn differently once it has text.
    """

    def __init__(
        self, messages: Sequence[Message], text: str, callers: Container[int] = ()
    ) -> None:
        self._callers = callers
        taken = set(_MARKER.findall(text))
        self._free: Iterator[str] = (c for c in map(chr, _PRIVATE) if c not in taken)
        self.markers: dict[str, Marker] = {}
        roles = [message["role"] for message in messages]
        self.messages = [
            # Templates move and rewrite system messages, so mark one only if an answer follows it.
            message
            if roles[number] in ("system", "developer") and roles[number + 1 :][:1] != ["assistant"]
            else self._marked(number, message)
            for number, message in enumerate(messages)
        ]

    def split(self, rendered: str) -> tuple[str, dict[Marker, int]]:
        """The text without markers, and where in it each marker that is printed first stands."""
        places: dict[Marker, int] = {}
        removed = 0

        def remove(match: re.Match) -> str:
            nonlocal removed
            if match[0] not in self.markers:
                return match[0]
            places.setdefault(self.markers[match[0]], match.start() - removed)
            removed += 1
            return ""

        return _MARKER.sub(remove, rendered), places

    def _new(self, *marker: Any) -> str:
        character = next(self._free, None)
        if character is None:
            raise ValueError("the conversation has too many turns. Divide it.")
        self.markers[character] = Marker(*marker)
        return character

    def _marked(self, number: int, message: Message) -> Message:
        marked, is_answer = dict(message), message["role"] == "assistant"
        content, calls = message.get("content"), message.get("tool_calls") if is_answer else None
        keep_empty = bool(calls) and number not in self._callers
        if isinstance(content, str) or (content is None and number in self._callers):
            marked["content"] = self._around(number, content or "", is_answer, keep_empty)
        elif isinstance(content, list) and content:
            texts = [part["text"] for part in content]
            last = max((n for n, text in enumerate(texts) if text.strip()), default=0)
            text = self._around(number, texts[last], is_answer, keep_empty)
            marked["content"] = [
                *content[:last],
                content[last] | {"text": text},
                *content[last + 1 :],
            ]
        if is_answer and message.get(REASONING[0], "").strip():
            marker = self._new(number, "reasoning")
            for key in filter(message.__contains__, REASONING):
                at = _LEADING.match(message[key]).end()  # type: ignore[union-attr]
                marked[key] = message[key][:at] + marker + message[key][at:]
        if calls:
            marked["tool_calls"] = [self._call(number, n, call) for n, call in enumerate(calls)]
        return marked

    def _around(self, number: int, text: str, is_answer: bool, keep_empty: bool) -> str:
        """Templates drop an answer's text up to its last `</think>`."""
        start = text.rfind("</think>") + len("</think>") if is_answer and "</think>" in text else 0
        if keep_empty and not text[start:].strip():
            return text
        end = max(len(text.rstrip()), start)
        if not is_answer:
            end = len(text) - _TRAILING.match(text[::-1]).end()  # type: ignore[union-attr]
        begin = min(_LEADING.match(text, start).end(), end)  # type: ignore[union-attr]
        first, last = self._new(number, "begin"), self._new(number, "end")
        return text[:begin] + first + text[begin:end] + last + text[end:]

    def _call(self, message: int, number: int, call: dict) -> dict:
        function = call.get("function", call)
        marked = function | {"name": function["name"] + self._new(message, "call", number)}
        return call | {"function": marked} if "function" in call else marked
