"""Real templates and real conversations, against transformers."""

import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import shardfeed as sf
from shardfeed.prepare._chat_encoder import ChatEncoder
from shardfeed.prepare._records import Records
from shardfeed.prepare._templates import DATE
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer
from support.chats import CHATS, TOOLS, prepared_chats, trl_templates
from support.prepare import from_hub

transformers = pytest.importorskip("transformers")
TEMPLATES = trl_templates()
pytestmark = [
    pytest.mark.usefixtures("in_process"),
    pytest.mark.skipif(not TEMPLATES, reason="TRL is not installed"),
]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNT = re.compile(r"ANSWER\d|THOUGHT\d|ARG\d")
NOT_LEARNT = re.compile(r"QUESTION\d|RESULT\d|RULES\d|Looks\.")
HEADER = re.compile(r"assistant|model\n|<.Assistant.>|CHATBOT|\[/INST\]", re.IGNORECASE)
# The tokens at which the models stop, by their generation configs and model cards.
END = re.compile(
    r"(</s>|<\|(im_end|eot_id|eot|end|return|call|END_OF_TURN_TOKEN|content_model_end_sampling)\|>"
    r"|<.end▁of▁sentence.>|<end_of_(turn|utterance)>|<turn\|>|<\|tool_response>"
    r"|<\|(user|observation)\|>)\Z"
)


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    from transformers.utils import chat_template_utils

    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: DATE))


@pytest.fixture(scope="module")
def letters():
    """One token a byte, so that a mask shows each character."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


def stretches(text, offsets, mask):
    spans = []
    for (start, end), scored, before in zip(offsets, mask, [0, *mask], strict=False):
        if scored:
            spans.append((spans.pop()[0] if before else start, end))
    return [(text[start:end], end == len(text.rstrip())) for start, end in spans]


def check_without_tags(name, text, found, is_whole):
    scored = " ".join(stretch for stretch, _ in found)
    assert LEARNT.findall(scored) == LEARNT.findall(text)
    assert not NOT_LEARNT.search(scored)
    for stretch, ends_the_text in found:
        assert not HEADER.search(LEARNT.split(stretch)[0])
        # GLM prints no end token last, and Gemma 4 runs two answers after a call together.
        assert END.search(stretch) or (ends_the_text and "glm" in name) or "gemma" in name
        assert LEARNT.search(stretch) or not is_whole


def test_trl_s_templates_give_right_masks_or_are_refused(letters):
    tokenizer, outcomes = WorkerTokenizer("", letters.backend_tokenizer.to_str()), Counter()
    for name, template in TEMPLATES.items():
        tagged = re.search(r"\{%-?\s*generation", template) is not None
        specials = letters.special_tokens_map
        encoder = ChatEncoder(None, tokenizer, {"default": template}, specials, "assistant", None)
        for kind, messages in CHATS.items():
            if re.match(
                "idefics|llava|smolvlm(_training)?$", name
            ):  # these take only lists of parts
                messages = [
                    m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages
                ]
            given = {"tools": TOOLS if "tools" in kind else None, "chat_template": template}
            try:
                text = letters.apply_chat_template(messages, tokenize=False, **given)
            except Exception:
                continue
            row = {"messages": messages, "tools": given["tools"]}
            encoded, bad = encoder.encode(Records(name, "json", [(1, row)], 0))
            outcomes[kind, "refused" if bad else "right"] += 1
            if bad:
                continue
            needed = re.findall(r"ARG\d|RESULT\d", json.dumps(messages))
            is_whole = all(word in text for word in needed)
            assert is_whole or encoded.counts["dropped_tool_use"], (name, kind)
            expected = letters(text, add_special_tokens=False, return_offsets_mapping=True)
            assert encoded.tokens.tolist() == expected["input_ids"], (name, kind)
            if tagged:
                theirs = letters.apply_chat_template(
                    messages, return_assistant_tokens_mask=True, **given
                )
                assert encoded.mask.tolist() == theirs["assistant_masks"], (name, kind)
            else:
                found = stretches(text, expected["offset_mapping"], encoded.mask.tolist())
                check_without_tags(name, text, found, is_whole)
    for kind in CHATS:
        assert outcomes[kind, "right"] >= max(19 * outcomes[kind, "refused"], 1), kind


def as_transformers_takes(row):
    if "instruction" in row:
        turns = [("user", row["instruction"]), ("assistant", row["output"])]
        return [{"role": role, "content": text} for role, text in turns], None
    if "messages" in row:
        return row["messages"], None
    roles = {"human": "user", "gpt": "assistant", "observation": "tool"}
    messages = [
        {"role": roles[turn["from"]], "content": turn["value"]}
        if turn["from"] in roles
        else {
            "role": "assistant",
            "content": "",
            "tool_calls": [wrapped(json.loads(turn["value"]))],
        }
        for turn in row["conversations"]
    ]
    return messages, [*map(wrapped, json.loads(row["tools"]))] or None


def wrapped(function):
    return {"type": "function", "function": function}


@pytest.mark.parametrize(
    ("name", "family"),
    [("messages", "smollm2"), ("alpaca", "smollm2"), ("sharegpt_tools", "qwen2_5")],
)
def test_real_conversations_give_transformers_ids(real_data, tmp_path, name, family):
    """TRL's copy of each template has tags, which also take in the newline after the end token."""
    folder = from_hub(SMOL, "special_tokens_map.json", "tokenizer_config.json", "tokenizer.json")
    theirs, path = (
        transformers.AutoTokenizer.from_pretrained(folder),
        real_data / f"chat/{name}.json",
    )
    plain, tagged = (
        None if family == "smollm2" else TEMPLATES[family],
        TEMPLATES[f"{family}_training"],
    )
    found = [
        prepared_chats(
            sf.prepare.chat(path, tokenizer=SMOL, out=tmp_path / out, template=one).folder
        )
        for out, one in (("plain", plain), ("tagged", tagged))
    ]
    newline = theirs.convert_tokens_to_ids("Ċ")
    for row, (ids, mask), with_tags in zip(json.loads(path.read_bytes()), *found, strict=True):
        messages, tools = as_transformers_takes(row)
        assert ids == theirs.apply_chat_template(messages, tools, chat_template=plain)["input_ids"]
        expected = theirs.apply_chat_template(
            messages, tools, chat_template=tagged, return_assistant_tokens_mask=True
        )
        assert with_tags == (expected["input_ids"], expected["assistant_masks"])
        differing = {one for one, a, b in zip(ids, mask, with_tags[1], strict=True) if a != b}
        assert differing <= {newline}
