import json
import re

import numpy as np
import pytest
from pyarrow import parquet
from tokenizers import Tokenizer, decoders

import shardfeed as sf
from support.chats import CHATML, turn
from support.prepare import from_hub, json_lines, parquet_bytes, write_files

pytestmark = pytest.mark.usefixtures("in_process")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Q, GOOD, BAD = turn("user", "q"), turn("assistant", "good"), turn("assistant", "bad")
EARLIER = [turn("user", "p"), turn("assistant", "a")]
ROW = {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}


def stored_pairs(folder):
    """Each pair's three parts, as ids and mask, read with NumPy and PyArrow alone."""
    [path] = folder.glob("*.bin")
    ids, mask = np.fromfile(path, "<u2"), np.fromfile(path.with_suffix(".mask"), np.uint8)
    index = path.with_suffix(".idx").read_bytes()
    columns = parquet.read_table(path.with_suffix(".columns.parquet")).to_pydict()
    sizes = np.frombuffer(index, "<i4", len(columns["prompt_length"]), offset=34)
    parts = np.column_stack([columns["prompt_length"], columns["chosen_length"], sizes])
    parts[:, 2] -= parts[:, :2].sum(axis=1)
    cuts = parts.cumsum()[:-1]
    found = [*zip(map(list, np.split(ids, cuts)), np.split(mask, cuts), strict=True)]
    return [found[n : n + 3] for n in range(0, len(found), 3)], columns


@pytest.fixture(scope="module")
def chat_tokenizer(tokenizer):
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    copy.decoder = decoders.ByteLevel()
    return copy


@pytest.fixture
def pairs(tmp_path, chat_tokenizer):
    """Prepares rows or files. Each pair is `prompt|chosen|rejected`, with scored tokens in [ ]."""
    config = {"chat_template": CHATML, "eos_token": "<|im_end|>"}
    files = {"tokenizer.json": chat_tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}
    write_files(tmp_path / "model", files)

    def shown(ids, mask):
        tokens = [chat_tokenizer.decode([one], skip_special_tokens=False) for one in ids]
        text = "".join(f"[{t}]" if m else t for t, m in zip(tokens, mask, strict=True))
        return re.sub(r"\]\[|<\|im_start\|>", "", text).replace("<|im_end|>", ".")

    def run(rows, **options):
        files = rows if isinstance(rows, dict) else {"a.jsonl": json_lines(rows)}
        options = {"tokenizer": tmp_path / "model", "out": tmp_path / "out"} | options
        out = sf.prepare.pairs(write_files(tmp_path / "in", files), **options).folder
        return ["|".join(shown(*part) for part in pair) for pair in stored_pairs(out)[0]]

    return run


def sharegpt(one):
    return {"from": {"user": "human", "assistant": "gpt"}[one["role"]], "value": one["content"]}


WHOLE = {"chosen": [*EARLIER, Q, GOOD], "rejected": [*EARLIER, Q, BAD]}
LAYOUTS = {
    "TRL": ROW | {"prompt": [*EARLIER, Q]},
    "TRL without a prompt, torchtune": WHOLE,
    "UltraFeedback": WHOLE | {"prompt": "q", "messages": WHOLE["chosen"]},
    "JSON text": {k: json.dumps(v) for k, v in (ROW | {"prompt": [*EARLIER, Q]}).items()},
    "LLaMA-Factory's ShareGPT": {
        "conversations": [*map(sharegpt, [*EARLIER, Q])],
        "chosen": sharegpt(GOOD),
        "rejected": sharegpt(BAD),
    },
    "LLaMA-Factory's Alpaca": {
        **{"instruction": "q", "input": "", "history": [["p", "a"]]},
        **{"chosen": "good", "rejected": "bad"},
    },
}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair(pairs, layout, suffix):
    row = LAYOUTS[layout]
    saved = json.dumps(row) if suffix == "jsonl" else parquet_bytes(**{k: [row[k]] for k in row})
    assert pairs({f"a.{suffix}": saved}) == [
        "user\np.\nassistant\na.\nuser\nq.\nassistant\n|[good.]\n|[bad.]\n"
    ]


@pytest.mark.parametrize(
    ("name", "options"), [("prompt", {}), ("Question", {}), ("input", {}), ("x", {"column": "x"})]
)
def test_texts_are_turns_and_what_both_answers_begin_with_is_scored(pairs, name, options):
    row = {name: "q", "chosen": "it is [1]", "rejected": "it is not"}
    assert pairs([row], **options) == ["user\nq.\nassistant\n|[it is [1].]\n|[it is not.]\n"]


def test_an_answer_may_have_several_turns(pairs):
    assert pairs([ROW | {"chosen": [BAD, turn("user", "no"), GOOD], "rejected": [GOOD]}]) == [
        "user\nq.\nassistant\n|[bad.]\nuser\nno.\nassistant\n[good.]\n|[good.]\n"
    ]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "It is", "chosen": " blue", "rejected": " red"}, {"template": "none"}),
        ({"prompt": "<|im_start|>It is", "chosen": " blue", "rejected": " red<|im_end|>"}, {}),
        ({"chosen": "It is blue", "rejected": "It is red"}, {}),
    ],
)
def test_texts_that_need_no_template_are_joined_plainly(pairs, row, options):
    assert pairs([row], **options) == ["It is|[ blue.]|[ red.]"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROW | {"rejected": [GOOD]}, "are equal"),
        (ROW | {"rejected": [GOOD | {"id": 2}]}, "are equal"),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "are equal"),
        (ROW | {"rejected": None}, "no 'rejected'"),
        (ROW | {"chosen": []}, "no 'chosen'"),
        (ROW | {"rejected": [turn("assistant", " ")]}, "empty answer"),
        ({"chosen": [Q], "rejected": [Q, BAD]}, "no answer"),
        ({"x": "q", "chosen": "The good", "rejected": "The bad"}, "no prompt.*column="),
        (ROW | {"images": ["a.png"]}, "'images'"),
    ],
)
def test_a_bad_pair_stops_the_run_or_is_listed(pairs, row, cause):
    with pytest.raises(sf.DataError, match=f"a.jsonl, line 2: .*{cause}"):
        pairs([ROW, row])
    with pytest.warns(UserWarning, match="Skipped 1 bad"):
        assert len(pairs([ROW, row], skip_bad=True)) == 1


def test_a_prompt_in_an_unknown_column_is_not_passed_over(pairs):
    with pytest.raises(sf.DataError, match=r"no prompt.*column="):
        pairs([{"problem": "q", "chosen": "The sum is 1", "rejected": "The sum is 2"}])


@pytest.mark.parametrize("repeated", [[], [Q]])
def test_no_turn_of_a_prompt_is_lost_or_doubled(pairs, repeated):
    row = {"prompt": [turn("system", "s"), *repeated], "chosen": [Q, GOOD], "rejected": [Q, BAD]}
    assert pairs([row]) == ["system\ns.\nuser\nq.\nassistant\n|[good.]\n|[bad.]\n"]


def test_chats_are_no_pairs(pairs):
    with pytest.raises(sf.ConfigError, match=r"no pairs.*'chosen'"):
        pairs([{"messages": [Q, GOOD]}])


def test_kept_columns_stay_with_their_pairs(pairs, tmp_path):
    rows = [ROW | {"margin": n / 2, "chosen_length": n} for n in range(3)]
    rows[1]["rejected"] = rows[1]["chosen"]
    with pytest.raises(sf.ConfigError, match="own_chosen_length="):
        pairs(rows, keep="chosen_length")
    with pytest.warns(UserWarning, match="Skipped 1 bad"):
        pairs(rows, keep=["margin", "n=chosen_length"], skip_bad=True)
    columns = stored_pairs(tmp_path / "out")[1]
    assert (columns["margin"], columns["n"]) == ([0, 1], [0, 2])


@pytest.mark.parametrize("form", ["turns", "whole", "texts"])
def test_real_pairs_have_the_ids_of_trl(real_data, tmp_path, form):
    trl, datasets, transformers = map(pytest.importorskip, ("trl", "datasets", "transformers"))
    folder = from_hub(SMOL, "special_tokens_map.json", "tokenizer_config.json", "tokenizer.json")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    given = json.loads((real_data / "chat/preferences.json").read_bytes())[:40]
    roles, rows = {"human": "user", "gpt": "assistant", "system": "system"}, []
    for row in given:
        turns = [*row["conversations"], row["chosen"], row["rejected"]]
        *prompt, good, bad = (turn(roles[one["from"]], one["value"]) for one in turns)
        answers = {"chosen": "\n" + good["content"], "rejected": "\n" + bad["content"]}
        forms = {
            "turns": {"prompt": prompt, "chosen": [good], "rejected": [bad]},
            "whole": {"chosen": [*prompt, good], "rejected": [*prompt, bad]},
            "texts": {"prompt": prompt[-1]["content"].strip(), **answers},
        }
        rows.append(forms[form])
    trainer = object.__new__(trl.DPOTrainer)
    trainer._tokenizer = theirs
    settings = trl.DPOConfig(tmp_path, max_length=None, use_cpu=True, bf16=False)
    expected = trainer._prepare_dataset(datasets.Dataset.from_list(rows), theirs, settings, "train")

    (tmp_path / "a.jsonl").write_bytes(json_lines(given if form == "turns" else rows))
    options = {"template": "none" if form == "texts" else None, "out": tmp_path / "out"}
    out = sf.prepare.pairs(tmp_path / "a.jsonl", tokenizer=theirs, **options).folder
    for row, parts in zip(expected, stored_pairs(out)[0], strict=True):
        for name, (ids, _) in zip(("prompt", "chosen", "rejected"), parts, strict=True):
            assert ids == row[f"{name}_ids"]
        assert not parts[0][1].any()
        for ids, mask in parts[1:]:  # all but the newline after the end token
            assert mask.tolist() == [1] * (len(ids) - 1) + [form == "texts"]
