"""Reads a conversation from a row of `messages`, ShareGPT, prompt and completion, or Alpaca.

All that a row says is put into the conversation, or is a `ValueError` that makes it a bad record.
"""

import contextlib
import functools
import json
import re
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import spelt
from shardfeed.prepare._records import MISSING, as_text, field, shown

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")  # the first is transformers' own name

_TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", *_TURNS)  # where a column of answers has its questions
_ANSWERS = ("completion", "response", "output")
_MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios")
COLUMNS = (
    *_TURNS,
    *_ANSWERS,
    *("prompt", "instruction", "input", "context", "history", "chosen"),
    *("question", "answer", "choices", "options"),
    *("system", "system_prompt", "tools", "functions", "documents", "chat_template_kwargs"),
    *_MEDIA,
)

_CALLERS = ("function_call", "tool_call", "tool_calls")  # roles whose content is a call
_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLERS], "assistant"),
    **dict.fromkeys(["tool", "observation", "function_response", "tool_response"], "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython", "environment")},
}
_PART_TYPE = re.compile(r"(\w+_)?(text|image|audio|video)(_url)?")
_TRUTHS = {"true": True, "false": False, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
# Keys of a turn, and the value with which each says that the turn is learnt.
_SWITCHES = {
    **dict.fromkeys(["weight", "train", "training", "trainable", "learn", "loss"], 1),
    **dict.fromkeys(["loss_mask", "step_loss_mask", "loss_weight", "loss_scale"], 1),
    "masked": 0,
}


class Conversation(NamedTuple):
    """What a chat template is given, and which of it may be learnt."""

    messages: list[Message]
    variables: dict[str, Any]  # `tools`, `documents` and the row's `chat_template_kwargs`
    prompt: int  # how many of the first messages are a prompt, whose answers are not learnt
    switches: dict[int, bool]  # whether a message is learnt, for those that say so
    is_plain: bool  # whether the row is a prompt and a completion, each of them one text

    @property
    def answers(self) -> list[int]:
        return [n for n, message in enumerate(self.messages) if message["role"] == "assistant"]


def layout_of(row: dict, column: str | None) -> tuple[str, ...]:
    """The columns that hold the row's turns."""
    layouts = [[column]] if column else [[name] for name in _TURNS]
    if not column:
        layouts += [["prompt", "completion"], ["instruction", "output"]]
        layouts += [["prompt", "response"], ["instruction", "response"], ["question", "answer"]]
    for names in layouts:
        if all(value_of(row, name) is not None for name in names):
            return tuple(names)
    usual = "messages, conversations, prompt and completion, or instruction and output"
    raise ValueError(
        f"the row has no {repr(column) if column else usual}; it has {spelt([*row])}. Name the "
        "column that lists the turns, or holds the answer, with --column (column=)."
        + " Preference pairs are read by `prepare pairs` (sf.pairs)."
        * ("rejected" in row)
    )


def conversation_of(row: dict, column: str | None) -> Conversation:
    first, *second = layout_of(row, column)
    _refuse_media(row, "the row")
    if second:
        messages = _prompt(row, first)
        prompt = len(messages) if first == "prompt" else 0
        messages += _turns_or_text(row, second[0], "assistant")
    else:
        messages, prompt = _listed_turns(row, first)
    system = _system_turn(row, messages)
    messages = [*system, *messages]
    if not messages:
        raise ValueError("the conversation has no turns. Remove the row.")

    name = "tools" if json_of(row, "tools", list) else "functions"
    tools = json_of(row, name, list)
    if tools and (name == "functions" or _is_sharegpt(row)):  # these list bare functions
        tools = list(map(as_call, tools))
    variables = {"tools": tools or None, "documents": json_of(row, "documents", list) or None}
    variables |= json_of(row, "chat_template_kwargs", dict) or {}
    switches = {n: on for n, one in enumerate(messages) if (on := _switch(one)) is not None}
    is_plain = len(messages) == 2 and is_text(value_of(row, first))
    is_plain &= messages[-1]["role"] == "assistant" and not any(variables.values())
    is_plain &= messages[-1].keys() == {"role", "content"}
    return Conversation(messages, variables, prompt + len(system), switches, is_plain)


def lower_case(row: dict) -> dict:
    """The row as this module takes it, whatever the letter case and outer spaces of its names."""
    return {name.strip().lower(): value for name, value in row.items()}


def value_of(row: dict, name: str) -> Any:
    """A column's value in a `lower_case` row, or None."""
    value = row.get(name.strip().lower())
    if value is None and "." not in name:
        return None
    value = field(row, name) if value is None else value
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if value is MISSING else as_text(value, name) if isinstance(value, bytes) else value


def truth(value: Any) -> Any:
    """A CSV file holds true, false, 0 and 1 as text."""
    return _TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value


def is_text(value: Any) -> bool:
    """Whether a column's value is text, and not turns, which a table may hold as JSON text."""
    if not isinstance(value, str):
        return False
    if value.lstrip()[:1] in ("[", "{") and re.search('"(role|from)"', value):
        with contextlib.suppress(ValueError, IndexError):
            keys = json_of({"turns": value}, "turns", list)[0].keys()
            return not (keys >= {"role", "content"} or keys >= {"from", "value"})
    return True


def is_parts(content: Any) -> bool:
    """Whether content is a list of text parts, and not a tool's result that is another list."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" for part in content
    )


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return "".join(part["text"] for part in content) if is_parts(content) else content


def as_call(function: dict) -> dict:
    """A call or a tool as OpenAI writes them, with the function under a key of its own."""
    return function if "function" in function else {"type": "function", "function": function}


def _listed_turns(row: dict, name: str) -> tuple[list[Message], int]:
    """A column's turns, and how many of the first are a prompt.

    If they lack the question or the last answer, those are taken from the columns beside them.
    """
    others = (other for other in PROMPTS if other != name.lower())
    asked = (other for other in others if value_of(row, other))
    value, prompt = value_of(row, name), []
    if name not in _TURNS and is_text(value) and (question := next(asked, None)):
        prompt = _prompt(row, question)
        return [*prompt, {"role": "assistant", "content": as_text(value, name)}], len(prompt)
    messages = _turns(row, name)
    roles = [message["role"] for message in messages]
    if roles and (question := next(asked, None)):
        has_turns = question == "prompt" and not is_text(value_of(row, question))
        if "user" not in roles:
            prompt = _prompt(row, question)
        elif name not in _TURNS and (has_turns or roles[0] == "assistant"):
            prompt = _unrepeated(_prompt(row, question), messages)
    if roles[-1:] == ["user"]:
        for other in _ANSWERS:
            if (answer := value_of(row, other)) and isinstance(answer, str | list | dict):
                return messages + _turns_or_text(row, other, "assistant"), 0
        if value_of(row, "chosen") and name.lower() != "chosen":
            raise ValueError(
                f"{name!r} ends with a question, which 'chosen' answers. To learn the preferred "
                'answers, pass --column chosen (column="chosen").'
            )
    return prompt + messages, len(prompt)


def _unrepeated(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """The turns of a prompt that an answer of several turns does not hold already."""
    if all(turn in answer for turn in prompt):
        return []
    ends = (n for n in range(len(prompt) + 1) if prompt[n:] == answer[: len(prompt) - n])
    return prompt[: next(ends)]


def _prompt(row: dict, name: str) -> list[Message]:
    if name in _TURNS:
        return _turns(row, name)
    messages = _turns_or_text(row, name, "user")
    for other in ("input", "context", *("choices", "options") * (name == "question")):
        if not (more := value_of(row, other)) and more != 0:
            continue
        if name == "instruction":
            messages[-1]["content"] += "\n\n" + as_text(more, other)
        elif isinstance(prompt := value_of(row, name), str) and str(more).strip() not in prompt:
            raise ValueError(
                f"the row has {other!r} beside {name!r}, which does not contain it. Put it in, or "
                f"rename {name!r} to 'instruction' to have an 'input' or 'context' joined to it."
            )
    pairs = json_of(row, "history", list, of=list) or []
    if not all(len(pair) == 2 for pair in pairs):
        raise ValueError("'history' is not a list of pairs of question and answer. Fix the row.")
    history = [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return history + messages


def _system_turn(row: dict, messages: list[Message]) -> list[Message]:
    """That of the row's `system` column, unless the turns begin with it already."""
    if not (system := value_of(row, "system") or value_of(row, "system_prompt")):
        return []
    system = as_text(system, "system")
    if not (messages and messages[0]["role"] == "system"):
        return [{"role": "system", "content": system}]
    if system.strip() not in text_of(messages[0]):
        raise ValueError("the row has a system turn, and another in a column. Remove one.")
    return []


def _turns_or_text(row: dict, name: str, role: str) -> list[Message]:
    value = value_of(row, name)
    if (
        isinstance(value, list | dict | str)
        and value
        and not is_text(value)
        and name != "instruction"
    ):
        return _turns(row, name)
    return [{"role": role, "content": as_text(value, name)}]


def _turns(row: dict, name: str) -> list[Message]:
    messages: list[Message] = []
    for turn in json_of(row, name, list) or []:
        message, speaker = _message(turn)
        # ms-swift writes an answer's text and each of its calls as turns of their own.
        last: Message = messages[-1] if messages else {"role": None}
        continues = speaker == "tool_call" and last["role"] == "assistant" and not text_of(message)
        if continues and _switch(last) == _switch(message):
            calls = [*last.get("tool_calls", []), *message["tool_calls"]]
            message = message | messages.pop() | {"tool_calls": calls}
        messages.append(message)
    return messages


def _is_sharegpt(row: dict) -> bool:
    """Whether the turns have `from`. They may be stored as JSON text."""
    turns = value_of(row, "conversations") or value_of(row, "conversation")
    return re.search(r"""["']from["']:""", str(turns)) is not None


def _message(turn: dict) -> tuple[Message, str]:
    """The turn as templates take it, with no nulls, and its role as it was written."""
    message = {key: value for key, value in turn.items() if value is not None}
    given = message.pop("role" if "role" in message else "from", MISSING)
    speaker = "_".join(given.lower().replace("-", " ").split()) if isinstance(given, str) else ""
    if speaker not in _ROLES:
        raise ValueError(
            f"a turn's role is {shown(given, 'a known one')}. Use system, user, assistant and tool."
        )
    role = message["role"] = _ROLES[speaker]
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    if len(message) == 2 and speaker not in _CALLERS and isinstance(message.get("content"), str):
        as_text(message["content"], "content")
        return message, speaker  # as most turns are
    _refuse_media(message, "a turn")
    if speaker in _CALLERS and not message.get("tool_calls"):
        message["tool_calls"], message["content"] = _calls(message.get("content")), ""
    calls = json_of(message, "tool_calls", list) or []
    if called := message.pop("function_call", None):  # OpenAI's older form
        calls = _calls(called) + calls
    message.pop("tool_calls", None)  # some templates take an empty list for a call
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    thoughts = {key: as_text(text, key) for key in REASONING if (text := message.pop(key, None))}
    if thoughts:  # each template reads one of the names
        message |= dict.fromkeys(REASONING, next(iter(thoughts.values()))) | thoughts
    if "content" in message or not calls:
        message["content"] = _content(message.get("content", MISSING), role)
    return message, speaker


def _content(content: Any, role: str) -> Any:
    """Text, a list of text parts, or any JSON value that a tool has returned."""
    is_result = role not in ("user", "assistant", "system", "developer") and content is not MISSING
    if isinstance(content, list):
        kinds = [part.get("type") for part in content if isinstance(part, dict)]
        if not is_result or any(_PART_TYPE.fullmatch(str(kind)) for kind in kinds):
            return list(map(_part, content)) or ""
    if is_result and not isinstance(content, str | bytes):
        return content if content and isinstance(content, dict | list) else json.dumps(content)
    return as_text(content, "content")


def _part(part: Any) -> dict:
    part = part if isinstance(part, dict) else {"text": part}
    text = next((part[key] for key in ("text", "value", "content") if key in part), None)
    if part.get("type", "text") not in ("text", "input_text", "output_text") or text is None:
        raise ValueError("a turn holds something other than text, such as an image. Remove it.")
    if _switch(part) is False:
        raise ValueError(
            "a part of a turn is switched off, and only whole turns can be. Divide the turn."
        )
    return {"type": "text", "text": as_text(text, "text")}


def _calls(value: Any) -> list[dict]:
    with contextlib.suppress(ValueError):
        if calls := json_of({"calls": value}, "calls", list):
            return list(map(as_call, calls))
    raise ValueError(f"a call is {shown(value, 'JSON with a name and arguments')}. Fix the row.")


def _call(call: dict) -> dict:
    function = call.get("function", call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"a tool call is {shown(call, 'a function with a name')}. Fix the row.")
    if function.get("arguments") in (None, ""):
        function = dict(function)
        function["arguments"] = function.pop("parameters", None) or {}  # as Llama 3 calls them
    return call | {"function": function} if "function" in call else function


def _switch(turn: dict) -> bool | None:
    """Whether the turn is learnt, if any of its keys says."""
    found = None
    for key, value in turn.items():
        if not (name := _switch_name(key)) or value in (None, "", []):
            continue
        if name not in _SWITCHES or truth(value) not in (0, 1):
            raise ValueError(
                f"a turn's {key!r} is {shown(value, 'a known switch')}: a turn is learnt in full "
                'or not at all. Write "train": true or false in its place, or remove it.'
            )
        found = found is not False and truth(value) == _SWITCHES[name]
    return found


@functools.lru_cache(maxsize=256)
def _switch_name(key: str) -> str | None:
    """The key in snake case, if it speaks of training."""
    name = "_".join(re.findall("[A-Z]?[a-z]+|[A-Z]+", key)).lower()
    return name if re.search("(^|_)(un|no)?(train|learn|loss|mask|weight)", name) else None


def _refuse_media(holder: dict, what: str) -> None:
    for name, value in holder.items():
        if name.lower() in _MEDIA and value is not None and str(value) not in ("", "[]"):
            raise ValueError(
                f"{what} has {name!r}, which is not read, so the model would learn to answer "
                f"without it. Remove the row, or {name!r} if the text stands alone."
            )


def json_of(row: dict, name: str, kind: Any, of: type = dict) -> Any:
    """A dict, or a list of dicts. Tables often hold them, or the list's items, as JSON text."""
    value = given = value_of(row, name)
    if value is None or value == "":
        return None
    try:
        value = json.loads(value) if isinstance(value, str) else value
        if isinstance(value, list):
            value = [json.loads(item) if isinstance(item, str) else item for item in value]
        elif kind is list and isinstance(value, dict):
            value = [value]
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind) or (kind is list and not all(isinstance(v, of) for v in value)):
        items = "objects" if of is dict else "lists"
        wanted = "a JSON object" if kind is dict else f"a list of {items}"
        raise ValueError(f"{name!r} is {shown(given, wanted)}. Fix or remove the row.")
    return value
