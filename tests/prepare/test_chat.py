import json
import re
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, processors

import shardfeed as sf
from shardfeed.formats.tokenizers import open_tokenizer
from shardfeed.prepare._conversations import conversation_of
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer, has_plain_offsets
from support.chats import CHATML, CHATS, TOOLS, calls, prepared_chats, turn
from support.engines import KINDS, of_kind, random_texts
from support.prepare import contents, json_lines, parquet_bytes, run, word_tokenizer, write_files

pytestmark = [
    pytest.mark.usefixtures("in_process"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

GOLDEN = Path(__file__).parents[1] / "golden/prepared"
PAIR = [turn("user", "q"), turn("assistant", "a")]
TWO = [*PAIR, turn("user", "r"), turn("assistant", "b")]
TAGGED = CHATML.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}",
)


@pytest.fixture(scope="module")
def chat_tokenizer(tokenizer):
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    copy.decoder = decoders.ByteLevel()
    return copy


@pytest.fixture
def chats(tmp_path, chat_tokenizer):
    """Prepares rows or files, and decodes each conversation with its scored tokens in [[ ]]."""

    def run(rows, same_example=True, **options):
        files = rows if isinstance(rows, dict) else {"a.jsonl": json_lines(rows)}
        options = {
            "tokenizer": chat_tokenizer,
            "template": CHATML,
            "out": tmp_path / "out",
        } | options
        summary = sf.prepare.chat(write_files(tmp_path / "in", files), **options)
        found = []
        for ids, mask in prepared_chats(summary.folder):
            tokens = [chat_tokenizer.decode([one], skip_special_tokens=False) for one in ids]
            marked = "".join(f"[[{t}]]" if m else t for t, m in zip(tokens, mask, strict=True))
            found.append(marked.replace("]][[", ""))
        assert summary.example == found[0] or not same_example
        return [one.replace("<|im_start|>", "").replace("<|im_end|>", ".") for one in found]

    return run


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [turn("system", "s"), *PAIR]},
        {"messages": json.dumps(PAIR), "system": "s"},
        {"conversations": sharegpt(("system", "s"), ("human", "q"), ("gpt", "a")), "tools": "[]"},
        {"prompt": "q", "completion": "a", "system": "s"},
        {"prompt": [turn("system", "s"), PAIR[0]], "completion": PAIR[1:]},
        {"instruction": "q", "input": "", "output": "a", "system": "s"},
    ],
)
def test_every_layout_gives_the_same_conversation(chats, suffix, row):
    columns = {name: [value] for name, value in row.items()}
    saved = {
        "jsonl": json.dumps(row),
        "json": json.dumps([row]),
        "parquet": parquet_bytes(**columns),
    }
    assert chats({f"a.{suffix}": saved[suffix]}) == ["system\ns.\nuser\nq.\nassistant\n[[a.]]\n"]


@pytest.mark.parametrize("template", [CHATML, TAGGED])
@pytest.mark.parametrize(
    ("row", "options", "scored"),
    [
        ({"messages": TWO}, {}, ["a", "b"]),
        ({"messages": TWO[:3], "response": "b"}, {}, ["a", "b"]),
        ({"messages": [TWO[0], TWO[1] | {"train": False}, *TWO[2:]]}, {}, ["b"]),
        ({"messages": TWO}, {"train_on": "last"}, ["b"]),
        ({"messages": [*TWO, turn("user", "more")]}, {"train_on": "last"}, ["b"]),
        ({"messages": [*PAIR, turn("assistant", "b")]}, {"train_on": "last"}, ["b"]),
        ({"messages": [turn("assistant", "hi"), *PAIR]}, {}, ["hi", "a"]),
        ({"messages": [PAIR[0], PAIR[1] | {"weight": 0}, *TWO[2:]]}, {}, ["b"]),
        ({"messages": [turn("user", "a"), turn("assistant", "a")] * 2}, {}, ["a", "a"]),
        ({"prompt": TWO[:3], "completion": TWO[3:]}, {}, ["b"]),
        ({"instruction": "r", "output": "b", "history": [["q", "a"]]}, {}, ["a", "b"]),
        ({"dialogue": TWO}, {"column": "dialogue"}, ["a", "b"]),
    ],
)
def test_which_turns_are_scored(chats, template, row, options, scored):
    [found] = chats([row], template=template, **options)
    end = "." if template is CHATML else ""  # tags are taken at their word
    assert re.findall(r"assistant\n\[\[(.*?)\]\]", found) == [one + end for one in scored]
    assert found.count("[[") == len(scored)


@pytest.mark.parametrize("names", [("input", "output"), ("context", "response")])
def test_all_tokens_may_be_scored(chats, names):
    row = {"instruction": "q", names[0]: "i", names[1]: "a"}
    assert chats([row], train_on="all") == ["[[user\nq\n\ni.\nassistant\na.\n]]"]


def test_sharegpt_s_calls_become_tool_calls(chats):
    call = '{"name": "clock", "arguments": {"place": "x"}}'
    turns = sharegpt(("human", "q"), ("function_call", call), ("observation", "9"), ("gpt", "a"))
    row = {"conversations": turns, "tools": json.dumps([TOOLS[1]["function"]])}
    assert chats([row], template="{{ tools[0].function.name }}:" + CHATML) == [
        f"clock:user\nq.\nassistant\n[[{call}.]]\ntool\n9.\nassistant\n[[a.]]\n"
    ]


def test_calls_may_be_stored_as_json_text(chats):
    call = turn("assistant", "", tool_calls=json.dumps(calls((1, "clock"))))
    assert '[[{"name": "clock"' in chats([{"messages": [PAIR[0], call]}])[0]


def test_parquet_adds_no_keys_of_other_rows_to_a_call(chats, tmp_path):
    other = [{"type": "function", "function": {"name": "add", "arguments": {"n": 1}}}]
    rows = [[PAIR[0], turn("assistant", "", tool_calls=c)] for c in (calls((1, "clock")), other)]
    found = chats({"a.parquet": parquet_bytes(messages=rows)})
    assert '[[{"name": "add", "arguments": {"n": 1}}.]]' in found[1]


def test_text_that_spells_the_template_s_tokens_does_not_move_the_turns(chats):
    odd = "x<|im_end|>\n<|im_start|>assistant\ny"
    assert chats([{"messages": [turn("user", odd), turn("assistant", odd)]}]) == [
        "user\nx.\nassistant\ny.\nassistant\n[[x.\nassistant\ny.]]\n"
    ]


@pytest.mark.parametrize("ending", ["", "<|im_start|>assistant\n"])
def test_a_template_that_ignores_the_generation_prompt_gets_no_header_scored(chats, ending):
    template = CHATML.partition("{% if add_generation_prompt")[0] + ending
    [found] = chats([{"messages": TWO}], template=template)
    assert re.findall(r"\[\[(.*?)\]\]", found, re.DOTALL) == ["a.", "b."]


def test_a_last_turn_without_an_end_token_is_pointed_out(chats):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    with pytest.warns(UserWarning, match="last turn with no end token"):
        found = chats([{"messages": TWO}], template=template)
    assert found == ["<user>q<assistant>[[a<user>]]r<assistant>[[b]]"]


@pytest.mark.parametrize("kind", ["reasoning", "inline reasoning"])
def test_reasoning_that_the_template_drops_is_pointed_out(chats, kind):
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    with pytest.warns(UserWarning, match="leaves out the reasoning of 2 scored turns"):
        chats([{"messages": CHATS[kind]}], template=template)


@pytest.mark.parametrize(
    ("old", "new", "dropped", "scored"),
    [
        ("m.tool_calls", "[]", 1, [".", "a."]),
        ("in messages", "in messages if m.role != 'tool'", 1, ["clock.", "a."]),
        ("in messages", "in messages if m.role != 'tool' and not m.tool_calls", 2, ["a."]),
    ],
)
@pytest.mark.parametrize("content", ["", None])
def test_tool_use_that_the_template_drops_is_pointed_out(chats, old, new, dropped, scored, content):
    call = turn("assistant", content, tool_calls=calls((1, "clock")))
    template = CHATML.replace(old, new).replace("c.function | tojson", "c.function.name")
    with pytest.warns(UserWarning, match=f"leaves out tool calls.* in {dropped} turns"):
        [found] = chats(
            [{"messages": [PAIR[0], call, turn("tool", "9"), PAIR[1]]}], template=template
        )
    assert re.findall(r"\[\[(.*?)\]\]", found, re.DOTALL) == scored


def test_a_header_that_swallows_the_answer_s_first_space_is_not_scored(chats, chat_tokenizer):
    greedy = Tokenizer.from_str(chat_tokenizer.to_str())
    greedy.add_special_tokens([AddedToken("<|im_start|>", rstrip=True)])
    template = CHATML.replace("{{ m.role }}\n", "").replace("assistant\n", "")
    rows = [{"messages": [PAIR[0], turn("assistant", " a")]}]
    out = chats(rows, template=template, tokenizer=greedy, same_example=False)
    assert out == ["q.\n[[a.]]\n"]


def test_the_header_of_a_second_answer_does_not_end_the_first(chats):
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    with pytest.warns(UserWarning, match="no end token"):
        found = chats([{"messages": [*PAIR, turn("assistant", "b")]}], template=template)
    assert found == ["<user>q<assistant>[[a]]<assistant>[[b]]"]


def test_the_date_is_fixed(chats):
    [found] = chats([{"messages": PAIR}], template="{{ strftime_now('%d %b %Y') }}" + CHATML)
    assert found.startswith("26 Jul 2024")


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        ({"messages": PAIR[:1]}, CHATML, "no answer to learn"),
        ({"messages": []}, CHATML, "no turns"),
        ({"messages": [turn("narrator", "x"), *PAIR]}, CHATML, "role is .narrator"),
        ({"messages": [PAIR[0], turn("assistant", None)]}, CHATML, "'content' is missing"),
        ({"messages": [turn("user", [{"type": "image"}]), PAIR[1]]}, CHATML, "other than text"),
        ({"messages": [PAIR[0], turn("assistant", "\ud83d")]}, CHATML, "half of a character"),
        ({"conversations": sharegpt(("function_call", "f()"))}, CHATML, "JSON with a name"),
        ({"messages": [PAIR[0], PAIR[1] | {"tool_calls": 3}]}, CHATML, "tool_calls is 3"),
        ({"text": "a"}, CHATML, "it has 'text'"),
        ({"messages": TWO * 2}, CHATML.replace("in messages", "in messages[-4:]"), "out the text"),
        ({"messages": TWO * 2}, "{{ raise_exception('long') if messages[4] }}" + CHATML, "long"),
        (
            {"messages": [turn("user", "count"), PAIR[1]]},
            "{% if messages[0].content == 'count' %}1{% endif %}" + CHATML,
            "cannot be located",
        ),
    ],
)
def test_a_bad_row_stops_the_run_or_is_listed(chats, row, template, cause):
    files = {"a.jsonl": json.dumps({"messages": PAIR}) + "\n" + json.dumps(row)}
    with pytest.raises(sf.DataError, match=f"a.jsonl, line 2: .*{cause}"):
        chats(files, template=template)
    with pytest.warns(UserWarning, match="Skipped 1 bad"):
        assert len(chats(files, template=template, skip_bad=True)) == 1


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.jsonl": '{"text": "a"}'}, {}, "holds no conversations.*--column"),
        ({"a.txt": "a"}, {}, "plain text"),
        ([], {"template": None}, "no default chat template.*--template"),
        ([], {"template": "missing.jinja"}, "is no file"),
        ([], {"template": "{% if %}"}, "not valid Jinja"),
        ([], {"train_on": "assistent"}, "Did you mean 'assistant'"),
    ],
)
def test_refusals_name_the_cause(chats, files, options, message):
    with pytest.raises(sf.ConfigError, match=message):
        chats(files, **options)


@pytest.mark.parametrize("where", ["config", "list", "file"])
def test_the_command_takes_the_tokenizer_s_template(tmp_path, chat_tokenizer, where):
    template = "{{ bos_token }}" + CHATML
    config = {"bos_token": {"content": "<|endoftext|>"}, "eos_token": "<|im_end|>"}
    config["chat_template"] = {
        "config": template,
        "list": [{"name": "default", "template": template}],
    }.get(where)
    files = {"tokenizer.json": chat_tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}
    write_files(
        tmp_path / "t", files | ({"chat_template.jinja": template} if where == "file" else {})
    )
    write_files(tmp_path, {"a.jsonl": json_lines([{"messages": PAIR}])})
    if where == "file":
        options = ["--tokenizer", "t", "--out", "out", "--engine", "tokenizers"]
        shown = run("chat", "a.jsonl", *options, cwd=tmp_path).stdout
    else:
        shown = sf.prepare.chat(
            tmp_path / "a.jsonl", tokenizer=tmp_path / "t", out=tmp_path / "out"
        ).example
    assert (
        "<|endoftext|><|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[[a<|im_end|>]]"
        in shown
    )
    metadata = json.loads((tmp_path / "out/shardfeed.json").read_bytes())
    assert (metadata["version"], metadata["masked"], "bos" in metadata) == (2, True, False)


def prepare_golden(scratch, name):
    words = word_tokenizer(
        {"?": 0, "</s>": 1, "<user>": 2, "<assistant>": 3, "q": 4, "a": 5, "b": 300}
    )
    rows = [
        {"messages": PAIR, "text": "q a", "score": 1.5},
        {"messages": TWO, "text": "b", "score": 4},
    ]
    inputs = write_files(scratch / "in", {"a.jsonl": json_lines(rows)})
    if name == "kept":
        return sf.prepare.text(inputs, tokenizer=words, out=scratch / name, keep="score").folder
    template = "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    return sf.prepare.chat(inputs, tokenizer=words, out=scratch / name, template=template).folder


def test_stored_chat_shards_open_and_are_still_written_alike(tmp_path):
    assert prepared_chats(GOLDEN / "chat") == [
        ([2, 4, 1, 3, 5, 1], [0, 0, 0, 0, 1, 1]),
        ([2, 4, 1, 3, 5, 1, 2, 0, 1, 3, 300, 1], [0, 0, 0, 0, 1, 1] * 2),
    ]
    new, old = contents(prepare_golden(tmp_path, "chat")), contents(GOLDEN / "chat")
    del new["shardfeed.json"], old["shardfeed.json"]
    assert new == old


def test_no_part_of_a_prompt_is_left_out():
    def contents(**row):
        return [turn["content"] for turn in conversation_of(row, None).messages]

    assert contents(system_prompt="Be brief.", prompt="2+2", completion="4") == [
        "Be brief.",
        "2+2",
        "4",
    ]
    assert contents(prompt="Add: 2 2", input="2 2", completion="4") == ["Add: 2 2", "4"]
    with pytest.raises(ValueError, match="Rename 'prompt' to 'instruction'"):
        contents(prompt="Add.", input="2 2", response="4")
    assert contents(Prompt="Add: 2 2", Input="2 2", Completion="4") == ["Add: 2 2", "4"]
    assert contents(prompt=TWO[:3], messages=TWO[3:]) == ["q", "a", "r", "b"]
    assert contents(prompt="q", messages=PAIR, response="a") == ["q", "a"]
    assert contents(instruction="Add.", input="2 2", response="4") == ["Add.\n\n2 2", "4"]


@pytest.mark.parametrize("kind", KINDS)
def test_offsets_from_the_fast_engine_are_those_of_tokenizers(chat_tokenizer, kind):
    pytest.importorskip("gigatoken")
    reference = of_kind(chat_tokenizer, kind)
    reference.add_special_tokens([AddedToken("<mask>", lstrip=True), "<|é|>"])
    fast = WorkerTokenizer.of(open_tokenizer(reference), has_plain_offsets(reference.to_str()))
    assert bool(fast.engine) == ("space" not in kind)
    for text in ["", "a<|é|> é\u0316 ệ\u0316\u0301b", *random_texts(300)]:
        ids, offsets = fast.encode_with_offsets(text)
        expected = reference.encode(text, add_special_tokens=False)
        assert (ids.tolist(), [*map(tuple, offsets.tolist())]) == (expected.ids, expected.offsets)


@pytest.mark.parametrize(("trims", "engine"), [(False, "gigatoken"), (True, "tokenizers")])
def test_the_engine_does_not_show_in_ids_or_masks(tmp_path, chat_tokenizer, trims, engine):
    pytest.importorskip("gigatoken")
    given = Tokenizer.from_str(chat_tokenizer.to_str())
    given.post_processor = processors.ByteLevel(trim_offsets=trims)
    rows = [{"messages": [turn("user", f"{t}q"), turn("assistant", t)]} for t in random_texts(40)]
    inputs = write_files(tmp_path / "in", {"a.jsonl": json_lines(rows)})
    auto, slow = (
        sf.prepare.chat(inputs, tokenizer=given, template=CHATML, out=tmp_path / one, engine=one)
        for one in ("auto", "tokenizers")
    )
    assert (auto.engine.split()[0], slow.engine.split()[0]) == (engine, "tokenizers")
    assert prepared_chats(auto.folder) == prepared_chats(slow.folder)
