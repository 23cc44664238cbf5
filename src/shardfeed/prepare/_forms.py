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

from shardfeed.prepare._conversations import Message, is_parts, text_of
from shardfeed.prepare._records import shown
from shardfeed.prepare._templates import ChatTemplate

TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}

_WORD, _HIDDEN = "Quokka", "Numbat"  # the second is printed only if a part is printed as a whole
_PART = {"type": "text", "text": _WORD, "note": _HIDDEN}
_ARGUMENTS = {"place": _WORD}
_CONTENTS = {"text": _WORD, "part": [_PART], "parts": [_PART, _PART], "object": _ARGUMENTS}
_CALL_ID = "abcdefghi"  # Mistral's templates take only ids of this length


class Forms:
    """What one template takes."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._takes = functools.cache(self._prints_content)

    def adapted(self, message: Message) -> Message:
        """Raises `ValueError` if it cannot be put into such a form."""
        content, calls = message.get("content"), message.get("tool_calls")
        if calls:
            message = message | {"tool_calls": list(map(self._adapted_call, calls))}
        if content is None:
            return message | {"content": ""} if self._needs_content else message
        takes = functools.partial(self._takes, message["role"], bool(calls))
        if isinstance(content, str):
            if takes("text"):
                return message
        elif is_parts(content):
            if takes("parts" if len(content) > 1 else "part"):
                return message
            content = text_of(message)
        elif takes("object"):
            return message
        else:
            content = json.dumps(content, ensure_ascii=False, default=str)
        as_part = not takes("text") and takes("part")
        return message | {"content": [{"type": "text", "text": content}] if as_part else content}

    def plain(self, role: str, text: str = "x") -> Message:
        """A message of this text, in the form that the template takes for a question."""
        return {"role": role, "content": [{"type": "text", "text": text}] if self._parts else text}

    def _adapted_call(self, call: dict) -> dict:
        function = call.get("function", call)
        arguments = function["arguments"]
        if self._arguments is str and not isinstance(arguments, str):
            function = function | {
                "arguments": json.dumps(arguments, ensure_ascii=False, default=str)
            }
        elif self._arguments is dict and not isinstance(arguments, dict):
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                function = function | {"arguments": json.loads(arguments)}
            if not isinstance(function["arguments"], dict):
                raise ValueError(
                    f"a call's arguments are {shown(arguments, 'a JSON object')}. Fix the row."
                )
        if "function" in call:
            return call | {"function": function}
        return function if self._takes_bare_calls else _wrapped(function)

    @functools.cached_property
    def _parts(self) -> bool:
        """Whether the template takes nothing but parts."""
        as_text, as_part = (
            self._render(
                [{"role": role, "content": _CONTENTS[form]} for role in ("user", "assistant")]
            )
            for form in ("text", "part")
        )
        return as_text.count(_WORD) < 2 <= as_part.count(_WORD)

    @functools.cached_property
    def _arguments(self) -> type | None:
        """The form of arguments that the template needs, or None if it prints both alike."""
        as_object, as_text = (
            self._render([self.plain("user"), self._caller(_call(one))])
            for one in (_ARGUMENTS, json.dumps(_ARGUMENTS))
        )
        if as_object == as_text:
            return None
        text_is_right = _WORD in as_text and '\\"place' not in as_text
        return str if text_is_right and not _shows_object(as_object) else dict

    @functools.cached_property
    def _takes_bare_calls(self) -> bool:
        """Whether it prints a call whose `name` and `arguments` are not under `function`."""
        call = _call(json.dumps(_ARGUMENTS) if self._arguments is str else _ARGUMENTS)
        bare, wrapped = (
            self._render([self.plain("user"), self._caller(one)])
            for one in ({"id": _CALL_ID, **call["function"]}, call)
        )
        return _WORD in bare or _WORD not in wrapped

    @functools.cached_property
    def _needs_content(self) -> bool:
        """Whether it fails on a turn of calls that has no content, or prints it otherwise."""
        caller = self._caller()
        bare = {key: value for key, value in caller.items() if key != "content"}
        empty, absent = (self._render([self.plain("user"), one]) for one in (caller, bare))
        return bool(empty) and empty != absent

    def _prints_content(self, role: str, has_calls: bool, form: str) -> bool:
        probed = {"role": role, "content": _CONTENTS[form]}
        question, answer = self.plain("user"), self.plain("assistant")
        if role == "assistant":
            messages = [question, self._caller() | probed if has_calls else probed]
        elif role == "user":
            messages = [probed, answer]
        elif role in ("system", "developer"):
            messages = [probed, question, answer]
        else:
            result = probed | {"name": "f", "tool_call_id": _CALL_ID}
            messages = [question, self._caller(), result, answer]
        text = self._render(messages)
        return text.count(_WORD) > (form == "parts") and _HIDDEN not in text and _shows_object(text)

    def _caller(self, call: dict | None = None) -> Message:
        call = call or _call("{}" if self._arguments is str else {})
        return self.plain("assistant", "") | {"tool_calls": [call]}

    def _render(self, messages: Sequence[Message]) -> str:
        """The text, or "" if the template fails. Some need a list of tools."""
        for tools in (None, [TOOL]):
            with contextlib.suppress(ValueError):
                return self._template.render(messages, {"tools": tools, "documents": None})
        return ""


def _shows_object(text: str) -> bool:
    return _WORD in text and repr(_ARGUMENTS) not in text


def _call(arguments: Any) -> dict:
    return _wrapped({"id": _CALL_ID, "name": "f", "arguments": arguments})


def _wrapped(bare: dict) -> dict:
    function = {key: bare[key] for key in ("name", "arguments")}
    others = {key: value for key, value in bare.items() if key not in function}
    return others | {"type": "function", "function": function}
