"""Reads a conversation from a row of `messages`, ShareGPT, prompt and completion, or Alpaca."""

import json
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import spelt
from shardfeed.prepare._records import MISSING, as_text, field, shown

Message = dict[str, Any]

TURN_COLUMNS = ("messages", "conversations", "conversation")
OTHER_COLUMNS = (
    *("prompt", "completion", "instruction", "input", "context", "output", "response", "history"),
    *("system", "system_prompt", "tools", "documents", "chat_template_kwargs"),
)
REASONING = ("reasoning_content", "thinking", "reasoning")  # the first is transformers' own name
RESULT_ROLES = ("tool", "function", "ipython", "environment")

_ANSWER_COLUMNS = ("completion", "response", "output")
_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function_response"], "tool"),
    **{role: role for role in ("system", "developer", *RESULT_ROLES)},
}


class Conversation(NamedTuple):
    """What a chat template is given."""

    messages: list[Message]
    variables: dict[str, Any]  # `tools`, `documents` and the row's `chat_template_kwargs`
    answers: list[int]  # the numbers of the assistant's messages that may be learnt


def layout_of(row: dict, column: str | None) -> tuple[str, ...]:
    """The columns that hold the row's turns."""
    has = lambda name: _value(row, name) is not None  # noqa: E731
    layouts = [[column]] if column else [[name] for name in TURN_COLUMNS]
    if not column:
        layouts += [["prompt", "completion"], ["instruction", "output"]]
        layouts += [["prompt", "response"], ["instruction", "response"]]
    for names in layouts:
        if all(map(has, names)):
            return tuple(names)
    wanted = (
        f"no {column!r}" if column else "no messages, conversations, prompt and completion, or "
    )
    raise ValueError(
        f"the row has {wanted}{'' if column else 'instruction and output'}; it has "
        f"{spelt([*row])}. Name the column that lists the turns with --column."
    )


def conversation_of(row: dict, column: str | None) -> Conversation:
    """Raises `ValueError` for a row that is no conversation."""
    first, *second = layout_of(row, column)
    if not second:
        messages, unlearnt = _listed_turns(row, first)
    else:
        messages = [*_history(row), *_prompt(row, first)]
        unlearnt = len(messages) if first == "prompt" else 0
        messages += _turns_or_text(row, second[0], "assistant")
    system = _value(row, "system") or _value(row, "system_prompt")
    if system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": as_text(system, "system")})
        unlearnt += 1
    if not messages:
        raise ValueError("the conversation has no turns. Remove the row.")

    tools = _json(row, "tools", list)
    if tools and _is_sharegpt(row, first):  # it lists bare functions
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    variables = {"tools": tools or None, "documents": _json(row, "documents", list) or None}
    answers = [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and number >= unlearnt and _is_learnt(message)
    ]
    return Conversation(
        messages, variables | (_json(row, "chat_template_kwargs", dict) or {}), answers
    )


def _listed_turns(row: dict, name: str) -> tuple[list[Message], int]:
    """A column's turns, and how many of the first are a prompt that is not learnt.

    If they lack the question or the last answer, those are taken from the columns beside them.
    """
    messages = _turns(row, name)
    roles, prompt = [message["role"] for message in messages], []
    if roles and "user" not in roles and name != "prompt" and _value(row, "prompt"):
        prompt = _prompt(row, "prompt")
    if roles[-1:] == ["user"]:
        for other in _ANSWER_COLUMNS:
            if (answer := _value(row, other)) and isinstance(answer, str | list):
                messages += _turns_or_text(row, other, "assistant")
                break
    return prompt + messages, len(prompt)


def _is_learnt(message: Message) -> bool:
    """OpenAI's files switch a turn off with `weight`, and Axolotl's with `train` or `training`."""
    return all(message.get(key) != 0 for key in ("weight", "train", "training"))


def _prompt(row: dict, name: str) -> list[Message]:
    messages = _turns_or_text(row, name, "user")
    for other in ("input", "context"):
        if not (more := _value(row, other)) and more != 0:
            continue
        if name == "instruction":
            messages[-1]["content"] += "\n\n" + as_text(more, other)
        elif isinstance(prompt := _value(row, name), str) and str(more).strip() not in prompt:
            raise ValueError(
                f"the row has {other!r} beside 'prompt', which does not contain it. Rename "
                f"'prompt' to 'instruction' to have the two joined, or remove {other!r}."
            )
    return messages


def _history(row: dict) -> list[Message]:
    pairs = _json(row, "history", list, of=list) or []
    if not all(len(pair) == 2 for pair in pairs):
        raise ValueError("'history' is not a list of pairs of question and answer. Fix the row.")
    return [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _turns_or_text(row: dict, name: str, role: str) -> list[Message]:
    if isinstance(value := _value(row, name), list) and value and name != "instruction":
        return _turns(row, name)
    return [{"role": role, "content": as_text(value, name)}]


def _turns(row: dict, name: str) -> list[Message]:
    return [_message(turn) for turn in _json(row, name, list) or []]


def _is_sharegpt(row: dict, name: str) -> bool:
    return name.startswith("conversation") and any("from" in t for t in _json(row, name, list))


def _message(turn: dict) -> Message:
    """As transformers does, this drops nulls and gives the reasoning both of its usual names."""
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = message.pop("role" if "role" in message else "from", None)
    if not isinstance(speaker, str) or speaker.lower() not in _ROLES:
        raise ValueError(
            f"a turn's role is {shown(MISSING if speaker is None else speaker, 'a known one')}. "
            "Use system, user, assistant and tool."
        )
    message["role"] = _ROLES[speaker.lower()]
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    if speaker.lower() == "function_call":
        message["tool_calls"], message["content"] = _calls(message.get("content")), ""
    elif isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = _json(message, "tool_calls", list) or []
    if reasoning := [as_text(message[key], key) for key in REASONING if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    _check(message)
    return message


def _calls(value: Any) -> list[dict]:
    try:
        calls = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        calls = None
    calls = calls if isinstance(calls, list) else [calls]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise ValueError(
            f"a function_call is {shown(value, 'JSON with a name and arguments')}. Fix the row."
        )
    return [{"type": "function", "function": call} for call in calls]


def _check(message: Message) -> None:
    calls, content = message.get("tool_calls", []), message.get("content", MISSING)
    listed = calls if isinstance(calls, list) else [None]
    functions = [c.get("function", c) if isinstance(c, dict) else None for c in listed]
    if not all(isinstance(one, dict) and isinstance(one.get("name"), str) for one in functions):
        raise ValueError(f"tool_calls is {shown(calls, 'a list of named functions')}. Fix the row.")
    if "function_call" in message:
        raise ValueError("a turn has a function_call, which templates ignore. Use tool_calls.")
    if isinstance(content, list):
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("a turn holds something other than text, such as an image. Remove it.")
    elif not (content is MISSING and calls) and not (
        isinstance(content, dict) and message["role"] == "tool"
    ):
        as_text(content, "content")


def _value(row: dict, name: str) -> Any:
    value = field(row, name)
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if value is MISSING else as_text(value, name) if isinstance(value, bytes) else value


def _json(row: dict, name: str, kind: Any, of: type = dict) -> Any:
    """A dict, or a list of dicts. Tables often hold them, or the list's items, as JSON text."""
    value: Any = _value(row, name)
    given = value
    if value is None or value == "":
        return None
    try:
        value = json.loads(value) if isinstance(value, str) else value
        if isinstance(value, list):
            value = [json.loads(item) if isinstance(item, str) else item for item in value]
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind) or (kind is list and not all(isinstance(v, of) for v in value)):
        wanted = (
            "a JSON object" if kind is dict else f"a list of {'objects' if of is dict else 'lists'}"
        )
        raise ValueError(f"{name!r} is {shown(given, wanted)}. Fix or remove the row.")
    return value
