import json
import unicodedata

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from shardfeed.formats import engines
from support.engines import (
    KINDS,
    differences,
    of_kind,
    random_texts,
    revealing_tokenizer,
    texts_around,
)
from support.prepare import word_tokenizer

pytest.importorskip("gigatoken")


@pytest.fixture(scope="module")
def revealing():
    return revealing_tokenizer()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer_gives_the_same_ids(revealing, real_data, kind):
    """`benchmarks/engines.py` does this for every code point."""
    with open(real_data / "text/xquad_11lang.jsonl", "rb") as lines:
        texts = [json.loads(line)["text"][:400] for line in lines][::4]
    new_letters = [0x88F, 0xC5C, 0xA7CE, 0x10940, 0x323B0]
    texts += [*random_texts(1500), *texts_around([*range(0, 0x33000, 211), *new_letters])]
    assert differences(of_kind(revealing, kind), texts) == []


def test_text_is_composed_as_tokenizers_composes_it(revealing):
    decomposed = [unicodedata.normalize("NFD", word) for word in ("é", "한글", "\U00011938")]
    assert differences(of_kind(revealing, "qwen2"), decomposed) == []


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("normalizer", normalizers.Lowercase()),
        (
            "pre_tokenizer",
            pre_tokenizers.Sequence(
                [
                    pre_tokenizers.Split(Regex(engines.TESTED_PATTERNS["qwen2"]), "isolated"),
                    pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False),
                ]
            ),
        ),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
        ("model", word_tokenizer({"a": 0}).model),
    ],
)
def test_other_kinds_are_left_to_tokenizers(tokenizer, part, value):
    other = Tokenizer.from_str(tokenizer.to_str())
    setattr(other, part, value)
    assert engines.fast_engine(other.to_str(), other) is None


def test_a_tokenizer_that_repeats_a_merge_is_left_to_tokenizers(tokenizer):
    config = json.loads(tokenizer.to_str())
    config["model"]["merges"].append(config["model"]["merges"][0])
    definition = json.dumps(config)
    assert engines.fast_engine(definition, Tokenizer.from_str(definition)) is None


def test_other_versions_are_left_to_tokenizers(tokenizer, monkeypatch):
    assert engines.fast_engine(tokenizer.to_str(), tokenizer)
    monkeypatch.setattr(engines, "TESTED_VERSIONS", ())
    assert engines.fast_engine(tokenizer.to_str(), tokenizer) is None


def test_the_engine_is_reloaded_as_memory_grows(tokenizer, monkeypatch):
    engine = engines.fast_engine(tokenizer.to_str(), tokenizer)
    first, text = engine._engine, "the river " * 100
    monkeypatch.setattr(engines, "_GROWTH", 1000)
    monkeypatch.setattr(engines, "_private_bytes", lambda: 1 << 50)
    assert [engine.encode([text])[0].tolist() for _ in range(2)] == [tokenizer.encode(text).ids] * 2
    assert engine._engine is not first


def test_mapped_files_do_not_count_as_growth(tmp_path):
    (tmp_path / "shard").write_bytes(bytes(32 << 20))
    before = engines._private_bytes()
    mapped = np.memmap(tmp_path / "shard", mode="r")
    assert not mapped.any()
    assert engines._private_bytes() - before < 16 << 20
