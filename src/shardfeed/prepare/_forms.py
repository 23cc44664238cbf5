"""Gives a chat template its messages in the form that it prints rightly.

Templates disagree on whether content is text or a list of parts, and on whether a call's arguments
are an object or JSON text. Given the other form, few fail: most drop it, quote it again or print
Python's `repr` of it. So each form is tried once, on a small conversation.
"""

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import Any

from shardfeed.prepare._conversations import Message, as_call, is_parts, json_of, text_of
from shardfeed.prepare._templates import ChatTemplate

_WORD, _HIDDEN = "Quokka", "Numbat"  # the second is printed only if a part is printed as a whole
_PART = {"type": "text", "text": _WORD, "note": _HIDDEN}
_ARGUMENTS = {"place": _WORD}
_CONTENTS = {"text": _WORD, "part": [_PART], "parts": [_PART, _PART], "object": _ARGUMENTS}
_CALL_ID = "abcdefghi"  # Mistral's templates take only ids of this length
_FUNCTION = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}

_dumps = functools.partial(json.dumps, ensure_ascii=False, default=str)


class Forms:
    """What one template takes."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._takes = functools.cache(self._prints_content)
        self._arguments: type = object  # the form that it needs them in
        as_text, as_part = (
            self.render([{"role": role, "content": content} for role in ("user", "assistant")])
            for content in (_WORD, [_PART])
        )
        self._only_parts = as_text.count(_WORD) < 2 <= as_part.count(_WORD)

        as_object, as_text = (
            self._answered(self._caller(a)) for a in (_ARGUMENTS, _dumps(_ARGUMENTS))
        )
        text_is_right = _WORD in as_text and '\\"place' not in as_text
        if as_object != as_text:
            self._arguments = str if text_is_right and not _shows_object(as_object) else dict

        bare, wrapped = (self._answered(self._caller(_ARGUMENTS, bare)) for bare in (True, False))
        self._wraps_calls = _WORD in wrapped and _WORD not in bare

        # It may fail on a turn of calls that has no content, or print it otherwise.
        empty = self._answered(caller := self._caller({}))
        del caller["content"]
        self._needs_content = empty not in ("", self._answered(caller))

    def adapted(self, message: Message) -> Message:
        """Raises `ValueError` if it cannot be put into such a form."""
        role, content, calls = message["role"], message.get("content"), message.get("tool_calls")
        if calls:
            message = message | {"tool_calls": list(map(self._adapted_call, calls))}
        if content is None:
            return message | {"content": ""} if self._needs_content else message
        form = "text" if isinstance(content, str) else "object"
        if is_parts(content):
            form = "parts" if len(content) > 1 else "part"
        if self._takes(role, bool(calls), form):
            return message
        text = _dumps(content) if form == "object" else text_of(message)
        as_text, as_part = (self._takes(role, bool(calls), form) for form in ("text", "part"))
        return message | {"content": _content(text, as_part and not as_text)}

    def plain(self, role: str, text: str = "x") -> Message:
        """A message of this text, in the form that the template takes for a question."""
        return {"role": role, "content": _content(text, self._only_parts)}

    def render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        """The text, or "" if the template fails. Some need a list of tools."""
        for tools in (None, [as_call(_FUNCTION)]):
            with contextlib.suppress(ValueError):
                return self._template.render(messages, {"tools": tools, "documents": None}, prompt)
        return ""

    def _adapted_call(self, call: dict) -> dict:
        function = call.get("function", call)
        if not isinstance(arguments := function["arguments"], self._arguments):
            is_text = self._arguments is str
            arguments = _dumps(arguments) if is_text else json_of(function, "arguments", dict)
            function = function | {"arguments": arguments}
        if "function" in call:
            return call | {"function": function}
        return _wrapped(function) if self._wraps_calls else function

    def _prints_content(self, role: str, has_calls: bool, form: str) -> bool:
        probed = {"role": role, "content": _CONTENTS[form]}
        question, answer, caller = self.plain("user"), self.plain("assistant"), self._caller({})
        result = [question, caller, probed | {"name": "f", "tool_call_id": _CALL_ID}, answer]
        messages = {
            "assistant": [question, caller | probed if has_calls else probed],
            "user": [probed, answer],
            **dict.fromkeys(["system", "developer"], (probed, question, answer)),
        }
        text = self.render(list(messages.get(role, result)))
        return text.count(_WORD) > (form == "parts") and _HIDDEN not in text and _shows_object(text)

    def _caller(self, arguments: Any, bare: bool = False) -> Message:
        arguments = _dumps(arguments) if self._arguments is str else arguments
        call = {"id": _CALL_ID, "name": "f", "arguments": arguments}
        return self.plain("assistant", "") | {"tool_calls": [call if bare else _wrapped(call)]}

    def _answered(self, answer: Message) -> str:
        return self.render([self.plain("user"), answer])


def _content(text: str, as_part: bool) -> Any:
    return [{"type": "text", "text": text}] if as_part else text


def _shows_object(text: str) -> bool:
    return _WORD in text and repr(_ARGUMENTS) not in text


def _wrapped(bare: dict) -> dict:
    function = {key: bare[key] for key in ("name", "arguments")}
    return {key: value for key, value in bare.items() if key not in function} | as_call(function)
