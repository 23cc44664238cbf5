import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet
from tokenizers import AddedToken, Tokenizer, decoders, processors

import shardfeed as sf
from shardfeed.formats.tokenizers import open_tokenizer
from shardfeed.prepare._templates import ChatTemplate
from shardfeed.prepare._worker_tokenizer import WorkerTokenizer
from support.chats import CHATML, CHATS, TOOLS, calls, prepared_chats, turn
from support.engines import KINDS, of_kind, random_texts
from support.prepare import contents, json_lines, parquet_bytes, run, word_tokenizer, write_files

pytestmark = pytest.mark.usefixtures("in_process")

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


def scored_in(found):
    return re.findall(r"\[\[(.*?)\]\]", found, re.DOTALL)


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
        {"question": "q", "answer": "a", "system": "s"},
        {"prompt": [turn("system", "s"), PAIR[0]], "completion": PAIR[1:]},
        {"prompt": json.dumps(PAIR[:1]), "completion": json.dumps(PAIR[1:]), "system": "s"},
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
        ({"messages": TWO[:3], "chosen": TWO[3]}, {"column": "chosen"}, ["b"]),
        ({"prompt": "q", "chosen": "b"}, {"column": "chosen"}, ["b"]),
        ({"instruction": "q", "chosen": [TWO[3]]}, {"column": "chosen"}, ["b"]),
        ({"messages": [turn(" User ", "q"), turn("Assistant ", "a")]}, {}, ["a"]),
        ({"prompt": "q", "chosen": '[{"a": 1}] b'}, {"column": "chosen"}, ['[{"a": 1}] b']),
        ({"messages": PAIR, "images": [], "label": True}, {}, ["a"]),
        *(
            ({"messages": [TWO[0], TWO[1] | {key: off}, TWO[2], TWO[3] | {key: on}]}, {}, ["b"])
            for key, off, on in [
                ("loss", False, True),
                ("step_loss_mask", 0, 1),
                ("lossWeight", 0.0, 1.0),
                ("masked", True, False),
                ("training", "False", "True"),
            ]
        ),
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
    assert json.loads(scored_in(found[1])[0][:-1]) == other[0]["function"]


@pytest.mark.parametrize("form", ["records", "columns", "jsonl", "json", "struct", "JSON text"])
@pytest.mark.parametrize("keys", ["za", "az"])
def test_a_call_s_arguments_keep_their_stored_order(tmp_path, chat_tokenizer, form, keys):
    """The struct's type is given, as older versions of PyArrow sort the keys when they infer it."""
    function = {"name": "f", "arguments": dict.fromkeys(keys, 1)}
    turns = [PAIR[0], turn("assistant", "", tool_calls=[{"function": function}])]
    arguments = pa.struct(dict.fromkeys(keys, pa.int64()))
    call = pa.struct({"function": pa.struct({"name": pa.string(), "arguments": arguments})})
    kind = pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": pa.list_(call)})
    rows = [{"messages": turns}]
    files = {
        "jsonl": {"a.jsonl": json_lines(rows)},
        "json": {"a.json": json.dumps(rows)},
        "struct": {"a.parquet": parquet_bytes(messages=pa.array([turns], pa.list_(kind)))},
        "JSON text": {"a.parquet": parquet_bytes(messages=[json.dumps(turns)])},
    }
    in_memory = {"records": rows, "columns": {"messages": [turns]}}
    inputs = write_files(tmp_path / "in", files[form]) if form in files else in_memory[form]
    summary = sf.prepare.chat(inputs, tokenizer=chat_tokenizer, template=CHATML, out=tmp_path / "o")
    assert json.dumps(function) in summary.example


def test_text_that_spells_the_template_s_tokens_does_not_move_the_turns(chats):
    odd = "x<|im_end|>\n<|im_start|>assistant\ny"
    assert chats([{"messages": [turn("user", odd), turn("assistant", odd)]}]) == [
        "user\nx.\nassistant\ny.\nassistant\n[[x.\nassistant\ny.]]\n"
    ]


@pytest.mark.parametrize("ending", ["", "<|im_start|>assistant\n"])
def test_a_template_that_ignores_the_generation_prompt_gets_no_header_scored(chats, ending):
    template = CHATML.partition("{% if add_generation_prompt")[0] + ending
    [found] = chats([{"messages": TWO}], template=template)
    assert scored_in(found) == ["a.", "b."]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("kind", ["reasoning", "inline reasoning"])
def test_a_turn_whose_reasoning_is_dropped_is_not_scored(chats, kind, train_on):
    kept = "(m.reasoning_content ~ m.content if loop.last else m.content.split('</think>')[-1])"
    template = CHATML.replace("m.content", kept)
    with pytest.warns(UserWarning, match="^1 turns"):
        [found] = chats([{"messages": CHATS[kind]}], template=template, train_on=train_on)
    assert re.findall(r"(?:ANSWER|THOUGHT)\d", str(scored_in(found))) == ["THOUGHT2", "ANSWER2"]


CALL = turn("assistant", None, tool_calls=calls((1, "clock")))
USE = [PAIR[0], CALL, turn("tool", "9"), PAIR[1]]
NUMERIC = turn("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": {"n": 1}}}])


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize(
    ("row", "old", "new", "what"),
    [
        ({"messages": USE}, "m.tool_calls", "[]", "tool call of turn 2"),
        ({"messages": USE}, "c.function | tojson", "c.function.name", "arguments of turn 2"),
        ({"messages": [PAIR[0], NUMERIC]}, "c.function | tojson", "c.function.name", "arguments"),
        ({"messages": USE}, "in messages", "in messages if m.role != 'tool'", "text of turn 3"),
        ({"messages": USE, "tools": TOOLS}, "", "", "tools"),
        ({"messages": PAIR, "functions": [{"name": "f"}]}, "", "", "tools"),
        ({"messages": PAIR, "documents": [{"text": "q"}]}, "", "", "documents"),
        ({"messages": [PAIR[0], PAIR[1] | {"function_calls": "f()"}]}, "", "", "function_calls"),
        ({"messages": PAIR, "system": "q"}, "in messages", "in messages[-2:]", "turn 1 .system"),
        ({"messages": CHATS["reasoning"]}, "", "", "reasoning of turn 4"),
        ({"messages": PAIR}, "<|im_end|>", "", "end token"),
    ],
)
def test_a_row_is_bad_if_the_template_leaves_any_of_it_out(chats, row, old, new, what, train_on):
    with pytest.raises(sf.DataError, match=f"leaves out .*{what}.*template="):
        chats([row], template=CHATML.replace(old, new), train_on=train_on)


def test_a_template_may_look_at_the_system_turn(chats):
    template = "{{ 'short:' if messages[0].content == 'Be brief.' }}" + CHATML
    [found] = chats([{"messages": PAIR, "system": "Be brief."}], template=template)
    assert found == "short:system\nBe brief..\nuser\nq.\nassistant\n[[a.]]\n"


@pytest.mark.parametrize(
    "printed", ["{{ bos_token }}", "{{ eos_token + '' }}", "{{ a_token ~ 1 }}"]
)
def test_a_token_that_the_tokenizer_does_not_define_is_refused(chats, printed):
    with pytest.raises(sf.ConfigError, match=r"_token.*tokenizer="):
        chats([{"messages": PAIR}], template=printed + CHATML, skip_bad=True)


@pytest.mark.parametrize(
    "loop",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = 'a' * 9999 %}{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{{ 9 ** (9 ** 99) }}",
    ],
)
def test_a_template_that_never_ends_is_refused(chats, loop, monkeypatch):
    monkeypatch.setattr("shardfeed.prepare._templates._STEPS", 20_000)
    with pytest.raises(sf.ConfigError, match="template="):
        chats([{"messages": PAIR}], template=loop + CHATML, skip_bad=True)


def labelled(*labels, name="label"):
    return [{"prompt": "q", "completion": str(n), name: one} for n, one in enumerate(labels)]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (labelled(True, False), {}),
        (labelled(True, False, name="kto_tag"), {}),
        ({"a.csv": "prompt,completion,Label\nq,0,TRUE\nq,1,FALSE\n"}, {}),
        (
            {
                "a.parquet": parquet_bytes(
                    messages=[[PAIR[0], turn("ai", "0")]] * 2, label=[True, False]
                )
            },
            {},
        ),
        (labelled(1, 0, name="good"), {"label": "good"}),
    ],
)
def test_rows_labelled_false_are_left_out_and_counted(chats, tmp_path, rows, options):
    with pytest.warns(UserWarning, match="label=False"):
        assert list(map(scored_in, chats(rows, **options))) == [["0."]]
    recorded = json.loads((tmp_path / "out/shardfeed.json").read_bytes())
    assert recorded["counts"]["rows_labelled_false"] == 1


def test_kept_columns_stay_with_their_rows(chats, tmp_path):
    rows = [row | {"n": n} for n, row in enumerate(labelled(True, False, True))]
    with pytest.warns(UserWarning, match="label=False"):
        chats(rows, keep="n")
    assert sf.tokens(tmp_path / "out").where("n == 2").num_documents == 1
    assert len(chats(rows, keep=["n", "label"], out=tmp_path / "all")) == 3
    stored = parquet.read_table(tmp_path / "all/shard_00000.columns.parquet").to_pydict()
    assert stored == {"n": [0, 1, 2], "label": [True, False, True]}


@pytest.mark.parametrize("by", ["name", "column"])
def test_held_out_chats_are_prepared_only_when_asked_for(chats, tmp_path, by):
    rows = [{"prompt": "q", "completion": one} for one in ("train", "test")]
    files = {f"{row['completion']}.jsonl": json_lines([row]) for row in rows}
    if by == "column":
        files = {"a.jsonl": json_lines(row | {"split": row["completion"]} for row in rows)}
        with pytest.raises(sf.ConfigError, match="split="):
            chats(files)
    assert list(map(scored_in, chats(files, split="test"))) == [["test."]]
    assert len(chats(files, split="all", out=tmp_path / "all")) == 2


def test_parquet_keeps_a_whole_number_whole(chats):
    made = [[{"function": {"name": "f", "arguments": {"n": n}}}] for n in (3, 2.5)]
    rows = [[PAIR[0], turn("assistant", "", tool_calls=one)] for one in made]
    assert '{"n": 3}' in chats({"a.parquet": parquet_bytes(messages=rows)})[0]


def test_a_label_of_0_is_not_guessed_at(chats, tmp_path):
    with pytest.raises(sf.ConfigError, match="label=False"):
        chats(labelled(1, 0), skip_bad=True)
    assert len(chats(labelled(1, 0, False), label=False)) == 3
    assert len(chats(labelled(1, 0, 2), out=tmp_path / "classes")) == 3


def test_a_turn_that_is_switched_off_stays_so_when_all_is_learnt(chats):
    rows = [{"messages": [PAIR[0], PAIR[1] | {"weight": 0}, *TWO[2:]]}]
    assert chats(rows, train_on="all") == [
        "[[user\nq.\nassistant\n]]a.[[\nuser\nr.\nassistant\nb.\n]]"
    ]


@pytest.mark.parametrize(
    "part", [{"type": "text", "value": "a"}, {"type": "text", "content": "a"}, "a"]
)
def test_text_parts_are_joined_for_a_template_that_wants_text(chats, part):
    [found] = chats([{"messages": [turn("user", [part, part]), turn("assistant", [part])]}])
    assert found == "user\naa.\nassistant\n[[a.]]\n"


@pytest.mark.parametrize("printed", ["c.function.arguments", "c.function.arguments | tojson"])
@pytest.mark.parametrize("arguments", [{"n": "é"}, '{"n": "é"}'])
@pytest.mark.parametrize("form", ["wrapped", "bare", "role", "function_call"])
def test_a_call_is_learnt_as_json_whatever_its_form(chats, printed, arguments, form):
    function = {"name": "f", "arguments": arguments}
    caller = {
        "wrapped": turn("assistant", "", tool_calls=[{"function": function}]),
        "bare": turn("assistant", None, tool_calls=[function]),
        "role": turn("tool call", json.dumps(function)),
        "function_call": turn("assistant", None, function_call=function),
    }[form]
    template = CHATML.replace("c.function | tojson", "c.function.name }}{{ " + printed)
    rows = [{"messages": [PAIR[0], caller, turn("tool_response", {"r": None}), PAIR[1]]}]
    [found] = chats(rows, template=template, same_example=False)
    found = re.sub("\ufffd+", "é", found)  # the fixture decodes token by token
    assert found.endswith('[[f{"n": "é"}.]]\ntool\n{"r": null}.\nassistant\n[[a.]]\n')


def test_calls_that_are_turns_of_their_own_join_the_answer(chats):
    call = '{"name": "f", "arguments": {}}'
    [found] = chats([{"messages": [*PAIR, turn("tool_call", call), turn("tool_call", call)]}])
    assert scored_in(found) == [f"a{call}{call}."]


@pytest.mark.parametrize("completion", [" blue", " blue<|endoftext|>"])
def test_no_template_joins_a_prompt_and_its_completion(chats, chat_tokenizer, tmp_path, completion):
    begins = Tokenizer.from_str(chat_tokenizer.to_str())
    begin = ("<|im_end|>", begins.token_to_id("<|im_end|>"))
    begins.post_processor = processors.TemplateProcessing("<|im_end|> $A", special_tokens=[begin])
    rows = [{"prompt": "It is", "completion": completion}]
    assert chats(rows, template="none", tokenizer=begins) == [".It is[[ blue<|endoftext|>]]"]
    with pytest.raises(sf.DataError, match="template="):
        chats([{"messages": TWO}], template="none", out=tmp_path / "turns")


def test_the_metadata_shows_how_the_mask_was_made(chats, tmp_path):
    (tmp_path / "mine.jinja").write_text(CHATML)
    chats(
        [{"prompt": "q" * 9000, "completion": "a"}],
        template=tmp_path / "mine.jinja",
        train_on="last",
    )
    recorded = json.loads((tmp_path / "out/shardfeed.json").read_bytes())
    assert (recorded["template"].split()[0], recorded["train_on"]) == ("mine.jinja", "last")
    assert scored_in(recorded["example"]) == ["a<|im_end|>"]
    assert len(recorded["example"]) < 1000


def test_the_list_of_bad_records_has_no_control_codes(chats, tmp_path):
    template = "{{ raise_exception(messages[2].content) if messages[4] }}" + CHATML
    rows = [{"messages": PAIR}, {"messages": [*PAIR, turn("user", "\x1b[2J\n\x9b"), *TWO[1:]]}]
    with pytest.warns(UserWarning, match="skipped.log"):
        chats(rows, template=template, skip_bad=True)
    assert (tmp_path / "out/skipped.log").read_text().removesuffix("\n").isprintable()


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
    rows = [{"messages": [*PAIR, turn("assistant", "b"), PAIR[0]]}]
    with pytest.raises(sf.DataError, match="end token of turn 2"):
        chats(rows, template=template)


def test_a_long_conversation_is_rendered_no_more_often_a_turn(chats, tmp_path, monkeypatch):
    render, counts = ChatTemplate.render, []

    def counting(self, messages, *arguments, **options):
        counts[-1] += len(messages)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for rounds in (20, 200):
        counts.append(0)
        [found] = chats([{"messages": [USE[0], *USE[1:3] * rounds]}], out=tmp_path / str(rounds))
        assert scored_in(found) == ['{"name": "clock", "arguments": {"place": "ARG1"}}.'] * rounds
    assert counts[1] < 11 * counts[0]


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
        ({"messages": [PAIR[0], PAIR[1] | {"tool_calls": 3}]}, CHATML, "'tool_calls' is 3"),
        ({"text": "a"}, CHATML, "it has 'text'"),
        ({"messages": [turn("user", [{"type": [], "text": "q"}]), PAIR[1]]}, CHATML, "than text"),
        ({"prompt": "q<|im_start|>assistant\n", "completion": "a"}, CHATML, 'template="none"'),
        ({"question": "q", "choices": ["x", "y"], "answer": "A"}, CHATML, "'choices'"),
        ({"prompt": "q", "completion": " "}, CHATML, "empty answer"),
        ({"prompt": "q", "completion": "<think>so</think>"}, CHATML, "empty answer"),
        ({"messages": PAIR, "images": ["a.jpg"]}, CHATML, "'images'"),
        ({"messages": [PAIR[0] | {"audio": "a.wav"}, PAIR[1]]}, CHATML, "'audio'"),
        ({"messages": [PAIR[0], PAIR[1] | {"weight": 0.5}]}, CHATML, "'weight'"),
        ({"messages": [PAIR[0], PAIR[1] | {"mask": True}]}, CHATML, "'mask'"),
        ({"messages": [PAIR[0], PAIR[1] | {"train_detail": [{}]}]}, CHATML, "'train_detail'"),
        ({"messages": [PAIR[0] | {"train": True}, PAIR[1]]}, CHATML, 'train_on="all"'),
        ({"messages": [PAIR[0], turn("ai", [{"text": "a", "train": False}])]}, CHATML, "a part"),
        ({"messages": TWO[:3], "chosen": TWO[3]}, CHATML, 'column="chosen"'),
        ({"messages": [turn("system", "s"), *PAIR], "system": "t"}, CHATML, "system turn"),
        ({"prompt": "Add.", "input": "2 2", "response": "4"}, CHATML, "to 'instruction'"),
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
        ({"a.parquet": parquet_bytes(problem=["q"])}, {}, "it has 'problem'"),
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


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"system_prompt": "s", "prompt": "2+2", "completion": "4"}, ["s", "2+2", "4"]),
        ({"Prompt": "Add: 2 2", "Input": "2 2", "Completion": "4"}, ["Add: 2 2", "4"]),
        ({"prompt": TWO[:3], "messages": TWO[3:]}, ["q", "a", "r", "b"]),
        ({"prompt": "q", "messages": PAIR, "response": "a"}, ["q", "a"]),
    ],
)
def test_no_part_of_a_prompt_is_left_out(chats, row, texts):
    assert re.findall(r"\w+\n(?:\[\[)?(.*)\.", chats([row])[0]) == texts


@pytest.mark.parametrize("kind", KINDS)
def test_offsets_from_the_fast_engine_are_those_of_tokenizers(chat_tokenizer, kind):
    pytest.importorskip("gigatoken")
    reference = of_kind(chat_tokenizer, kind)
    reference.add_special_tokens([AddedToken("<mask>", lstrip=True, normalized=False), "<|é|>"])
    fast = WorkerTokenizer.of(open_tokenizer(reference), True, offsets=True)
    adds_spaces = kind in ("gpt2 with a space first", "llama2", "metaspace always")
    assert bool(fast.engine) != adds_spaces
    for text in ["", "a<|é|> é\u0316 ệ\u0316\u0301b", *random_texts(300)]:
        ids, offsets = fast.encode_with_offsets(text)
        expected = reference.encode(text, add_special_tokens=False)
        assert (ids.tolist(), [*map(tuple, offsets.tolist())]) == (expected.ids, expected.offsets)


@pytest.mark.parametrize(("trims", "engine"), [(False, "gigatoken"), (True, "tokenizers")])
def test_the_engine_does_not_show_in_ids_or_masks(tmp_path, chat_tokenizer, trims, engine):
    pytest.importorskip("gigatoken")
    given = Tokenizer.from_str(chat_tokenizer.to_str())
    given.post_processor = processors.ByteLevel(trim_offsets=trims)
    rows = [
        {"messages": [turn("user", f"{t}q"), turn("assistant", t + "a")]} for t in random_texts(40)
    ]
    inputs = write_files(tmp_path / "in", {"a.jsonl": json_lines(rows)})
    auto, slow = (
        sf.prepare.chat(inputs, tokenizer=given, template=CHATML, out=tmp_path / one, engine=one)
        for one in ("auto", "tokenizers")
    )
    assert (auto.engine.split()[0], slow.engine.split()[0]) == (engine, "tokenizers")
    assert prepared_chats(auto.folder) == prepared_chats(slow.folder)
