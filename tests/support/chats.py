"""Conversations in which every text is a word of its own, and readers of prepared chats."""

import importlib.util
import itertools
from pathlib import Path

import numpy as np

import shardfeed as sf

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PLACE = {"type": "string", "description": "Where."}
_PARAMETERS = {"type": "object", "properties": {"place": _PLACE}, "required": ["place"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": n, "description": "Looks.", "parameters": _PARAMETERS},
    }
    for n in ("weather", "clock")
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*numbered):
    return [
        {
            "id": f"abcdefgh{n}",
            "type": "function",
            "function": {"name": name, "arguments": {"place": f"ARG{n}"}},
        }
        for n, name in numbered
    ]


def result(number, name):
    return turn("tool", f"RESULT{number}", name=name, tool_call_id=f"abcdefgh{number}")


_ASKED = [turn("user", "QUESTION1"), turn("user", "QUESTION2")]
CHATS = {
    "multi-turn": [
        _ASKED[0],
        turn("assistant", "ANSWER1"),
        turn("user", " QUESTION2\n"),
        turn("assistant", "\nANSWER2 "),
        turn("user", "QUESTION3"),
        turn("assistant", "ANSWER3"),
    ],
    "system": [turn("system", "RULES1"), _ASKED[0], turn("assistant", "ANSWER1")],
    "reasoning": [
        _ASKED[0],
        turn("assistant", "ANSWER1", reasoning_content="THOUGHT1"),
        _ASKED[1],
        turn("assistant", "ANSWER2", reasoning_content="THOUGHT2"),
    ],
    "inline reasoning": [
        _ASKED[0],
        turn("assistant", "<think>\nTHOUGHT1\n</think>\n\nANSWER1"),
        _ASKED[1],
        turn("assistant", "<think>\nTHOUGHT2\n</think>\n\nANSWER2"),
    ],
    "tools": [
        _ASKED[0],
        turn("assistant", "", tool_calls=calls((1, "weather"))),
        result(1, "weather"),
        turn("assistant", "ANSWER1"),
        _ASKED[1],
        turn("assistant", "", tool_calls=calls((2, "clock")), reasoning_content="THOUGHT2"),
    ],
    "parallel tools": [
        _ASKED[0],
        turn("assistant", "ANSWER1", tool_calls=calls((1, "weather"), (2, "clock"))),
        result(1, "weather"),
        result(2, "clock"),
        turn("assistant", "ANSWER2"),
    ],
}


def trl_templates():
    """The chat templates in TRL's wheel, by name. TRL itself is not imported."""
    spec = importlib.util.find_spec("trl")
    paths = sorted(Path(spec.origin).parent.glob("chat_templates/*.jinja")) if spec else []
    return {path.stem: path.read_text("utf-8") for path in paths}


def prepared_chats(folder):
    """Each conversation's ids and mask. The masks are read with NumPy alone."""
    corpus = sf.tokens(folder)
    masks = iter(np.concatenate([np.fromfile(p, np.uint8) for p in sorted(folder.glob("*.mask"))]))
    documents = [corpus.document(n).tolist() for n in range(corpus.num_documents)]
    found = [(ids, [int(one) for one in itertools.islice(masks, len(ids))]) for ids in documents]
    assert next(masks, None) is None
    return found
