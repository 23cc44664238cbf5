"""Tokenizers and texts on which the fast engine is compared with `tokenizers`."""

import itertools
import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from shardfeed.formats.engines import TESTED_PATTERNS, fast_engine

KINDS = ["gpt2", "gpt2 with a space first", *TESTED_PATTERNS]
PIECES = [
    *"aAzZ019!.,/-_'\" \t\n\r\x00\x0b\x1c\x7f\x85\xa0\u2028\u3000\u200b\ufeff",
    *"é\u0301\u0316\u017fǅʰ数٣²🙂",
    *["'s", "'S", "'ll", "'LL", "'re", "'t", "  ", "\r\n", "\n\n", "1234", "the", "The", "\u088f"],
    *["<|end|>", "<|", "|>", "<mask>", "[x]", "[x]y", "\U00011935\U00011930"],
]


def of_kind(tokenizer, kind):
    """A copy of a byte-level tokenizer that normalises and splits words as that family does."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    if kind == "gpt2 with a space first":
        copy.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind != "gpt2":
        copy.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(TESTED_PATTERNS[kind]), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    copy.normalizer = normalizers.NFC() if kind == "qwen2" else None
    copy.model.ignore_merges = kind in ("llama3", "o200k")
    return copy


def revealing_tokenizer(seed=0):
    """Merges any two bytes, in a random order, so that a wrong word boundary changes the ids."""
    draw, alphabet = random.Random(seed), sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product(alphabet, alphabet))
    draw.shuffle(merges)
    merges += [(a + b, c) for a, b, c in itertools.product("aA1Ġ!", repeat=3) if a != c]
    tokens = [*alphabet, *map("".join, merges), "the", "Ġthe"]  # no merge leads to the last two
    draw.shuffle(tokens)
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<|end|>", AddedToken("<mask>", lstrip=True)])
    tokenizer.add_tokens(["[x]", "[x]y"])
    return tokenizer


def random_texts(count, seed=0):
    draw = random.Random(seed)
    for _ in range(count):
        pieces = draw.sample(PIECES, 6)  # few at a time, so that runs and repeats are common
        yield "".join(draw.choices(pieces, k=draw.choice([3, 12, 90])))


def texts_around(points):
    for point in points:
        if not 0xD800 <= point < 0xE000:
            yield "a{0}A1{0}{0}! {0} \n{0}'s".format(chr(point))


def differences(tokenizer, texts):
    """The texts for which the fast engine, with its guards, gives other ids."""
    engine = fast_engine(tokenizer.to_str(), tokenizer)
    assert engine is not None, json.loads(tokenizer.to_str())["pre_tokenizer"]
    found, texts = [], iter(texts)
    while some := list(itertools.islice(texts, 4096)):
        expected = tokenizer.encode_batch_fast(some, add_special_tokens=False)
        compared = zip(some, engine.encode(some), expected, strict=True)
        found += [text for text, ids, right in compared if ids.tolist() != right.ids]
    return found
