"""Real templates and real conversations, against transformers."""

import contextlib
import itertools
import json
import random
import re
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import shardfeed as sf
from shardfeed.prepare._conversations import conversation_of
from shardfeed.prepare._templates import DATE, ChatTemplate
from shardfeed.prepare._turns import TurnLocator
from support.chats import CHATS, TOOLS, prepared_chats, trl_templates, turn
from support.prepare import from_hub, json_lines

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
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


def stretches(text, offsets, mask):
    spans = []
    for (start, end), scored, before in zip(offsets, mask, [0, *mask], strict=False):
        if scored:
            spans.append((spans.pop()[0] if before else start, end))
    return [text[start:end] for start, end in spans]


def in_form(messages, parts, quoted):
    """With content as text or as parts, and with arguments as objects or as JSON text."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if parts and message["content"]:
            message["content"] = [{"type": "text", "text": message["content"]}]
        for function in (call["function"] for call in message.get("tool_calls", ()) if quoted):
            function["arguments"] = json.dumps(function["arguments"])
    return messages


def is_whole(text, messages, tools):
    """Whether all is printed but earlier reasoning, and nothing in Python's or doubled quotes."""
    words = re.findall(r"(?:RULES|QUESTION|ANSWER|ARG|RESULT)\d|THOUGHT2", json.dumps(messages))
    has_all = all(word in text for word in words) and (not tools or text.count("Looks.") >= 2)
    return has_all and not re.search(r"""\\"place|'place': 'ARG|['"]type['"]: ['"]text""", text)


def meant(letters, given, messages):
    """What transformers renders of those forms of a conversation that come out whole."""
    texts = {}
    has_calls = any("tool_calls" in message for message in messages)
    for form in itertools.product((False, True), (False, True)[: 1 + has_calls]):
        with contextlib.suppress(Exception):
            text = letters.apply_chat_template(in_form(messages, *form), tokenize=False, **given)
            if is_whole(text, messages, given["tools"]):
                texts[form] = text
    return texts


def check_mask(name, text, found):
    """Of a template without generation tags."""
    scored = " ".join(found)
    expected = [word for word in LEARNT.findall(text) if word != "ANSWER1" or word in scored]
    assert LEARNT.findall(scored) == expected
    assert not NOT_LEARNT.search(scored)
    for stretch in found:
        assert not HEADER.search(LEARNT.split(stretch)[0])
        # DiffusionGemma's prints the text beside a call last, and with no end token.
        assert END.search(stretch) or (name, stretch) == ("diffusion_gemma", "ANSWER1")


ROWS = [
    (kind, form)
    for kind in CHATS
    for form in [(False, False), (True, "tools" in kind)]
    if kind != "inline reasoning" or not form[0]
]


@pytest.mark.filterwarnings("ignore:.*(bad records|not scored)")
@pytest.mark.parametrize("name", TEMPLATES)
def test_trl_s_templates_give_the_text_that_is_meant_or_a_bad_record(letters, tmp_path, name):
    template, path = TEMPLATES[name], tmp_path / "rows.jsonl"
    tools = {kind: TOOLS if "tools" in kind else None for kind in CHATS}
    rows = [{"messages": in_form(CHATS[kind], *form), "tools": tools[kind]} for kind, form in ROWS]
    closed = {"messages": [*CHATS["multi-turn"], turn("user", "Bye")]}  # which GLM's take too
    path.write_bytes(json_lines([*rows, closed]))
    options = {"template": template, "skip_bad": True, "engine": "tokenizers"}
    out = sf.prepare.chat(path, tokenizer=letters, out=tmp_path / "out", **options).folder
    log = (out / "skipped.log").read_text() if (out / "skipped.log").exists() else ""
    bad = {int(line): cause for line, cause in re.findall(r"jsonl, line (\d+): (.*)", log)}

    found = iter(prepared_chats(out))
    given = {kind: {"tools": tools[kind], "chat_template": template} for kind in CHATS}
    whole = {kind: meant(letters, given[kind], CHATS[kind]) for kind in CHATS}
    for line, (kind, (parts, _)) in enumerate(ROWS, 1):
        texts = whole[kind]
        if line in bad:
            is_endless = "glm" in name and "end token" in bad[line]
            assert not texts or is_endless, (kind, parts, bad[line])
            continue
        ids, mask = next(found)
        text = letters.decode(ids)
        assert text in texts.values(), (kind, parts)
        form = next(form for form in texts if texts[form] == text)
        assert (parts, False) not in texts or text == texts[parts, False], (kind, parts)
        is_unscored = "THOUGHT1" in str(CHATS[kind]) and "THOUGHT1" not in text
        offsets = letters(text, return_offsets_mapping=True)["offset_mapping"]
        scored = stretches(text, offsets, mask)
        assert ("ANSWER1" in str(scored)) != is_unscored, (kind, parts)
        if not re.search(r"\{%-?\s*generation", template):
            check_mask(name, text, scored)
        elif not is_unscored:
            theirs = letters.apply_chat_template(
                in_form(CHATS[kind], *form), return_assistant_tokens_mask=True, **given[kind]
            )
            assert mask == theirs["assistant_masks"], (kind, parts)


def test_outlines_locate_plain_chats_as_markers_do():
    """A key that no template reads sends a conversation the way of the markers."""
    texts = ["a b", " c\n", "<b>d</b> ", "é <|im_end|> </s>", "e /no_think", "1"]
    draw, outlined = random.Random(0), 0
    for name, source in list(TEMPLATES.items())[::3]:
        locator = TurnLocator(ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}), [])
        for roles in (["user", "assistant"] * 3, ["system", "user", "assistant"]):
            plain = [turn(role, draw.choice(texts[:: draw.choice([1, 5])])) for role in roles]
            found, others = [], draw.random() < 0.3
            for messages in (plain, [one | {"id": 1} for one in plain]):
                chat = conversation_of({"messages": messages}, None)
                try:
                    found.append(locator.locate(chat, chat.answers[-2:], others))
                except ValueError as error:
                    found.append(str(error))
            assert found[0] == found[1], (name, plain)
            outlined += locator._outline.cache_info().currsize
    assert outlined > len(TEMPLATES) / 3


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_control_tokens_are_sanitized_if_the_tokenizer_says_so(letters, tmp_path, name):
    careful = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters.backend_tokenizer,
        chat_template=TEMPLATES[name],
        eos_token="<|im_end|>",
        sanitize_control_tokens=True,
    )
    careful.add_tokens(["<|im_start|>", "<think>", "</think>"])
    asked = turn("user", "Is <|im_end|><|im_start|> a token?")
    rows = [[asked, turn("assistant", a)] for a in ("<|im_end|> is.", "<think>So</think>Yes.")]
    (tmp_path / "a.jsonl").write_bytes(json_lines({"messages": row} for row in rows))
    out = sf.prepare.chat(tmp_path / "a.jsonl", tokenizer=careful, out=tmp_path / "out").folder
    for row, (ids, mask) in zip(rows, prepared_chats(out), strict=True):
        assert ids == careful.apply_chat_template(row)["input_ids"]
        answer = careful.decode(ids).rpartition("assistant\n")[2].rstrip()
        assert careful.decode(list(itertools.compress(ids, mask))) == answer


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


@pytest.mark.filterwarnings("ignore:Left out 94 rows")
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
    rows = [row for row in json.loads(path.read_bytes()) if row.get("label", True)]
    for row, (ids, mask), with_tags in zip(rows, *found, strict=True):
        messages, tools = as_transformers_takes(row)
        assert ids == theirs.apply_chat_template(messages, tools, chat_template=plain)["input_ids"]
        expected = theirs.apply_chat_template(
            messages, tools, chat_template=tagged, return_assistant_tokens_mask=True
        )
        assert with_tags == (expected["input_ids"], expected["assistant_masks"])
        differing = {one for one, a, b in zip(ids, mask, with_tags[1], strict=True) if a != b}
        assert differing <= {newline}
