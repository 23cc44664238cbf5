"""Tokenizers and texts on which the fast engine is compared with `tokenizers`."""

import itertools
import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from shardfeed.formats.engines import TESTED_PATTERNS, TESTED_STEPS, fast_engine

BYTE_KINDS = ["gpt2", "gpt2 with a space first", "smollm2", *TESTED_PATTERNS]
KINDS = [*BYTE_KINDS, *TESTED_STEPS]
PIECES = [
    *"aAzZ019!.,/-_'\" \t\n\r\x00\x0b\x1c\x7f\x85\xa0\u2028\u3000\u200b\ufeff",
    *"é\u0301\u0316\u017fǅʰ数٣²🙂",
    *["'s", "'S", "'ll", "'LL", "'re", "'t", "  ", "\r\n", "\n\n", "1234", "the", "The", "\u088f"],
    *["<|end|>", "<|", "|>", "<mask>", "[x]", "[x]y", "\U00011935\U00011930"],
    *["\x04", "\u2581", "\u2581\u2581", "<0x41>", "<|2|>", "\t\t"],
]


def of_kind(tokenizer, kind):
    """A copy of a byte-level tokenizer that works as that family does, or one of SentencePiece."""
    if kind in TESTED_STEPS:
        return of_steps(sentencepiece_tokenizer(), kind)
    copy = Tokenizer.from_str(tokenizer.to_str())
    if kind == "smollm2":
        copy.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
        config = json.loads(copy.to_str())  # its vocabulary lacks some bytes, such as 4
        model = config["model"]
        model["merges"] = [merge for merge in model["merges"] if "\u0104" not in "".join(merge)]
        model["vocab"]["<unused>"] = model["vocab"].pop("\u0104")
        return Tokenizer.from_str(json.dumps(config))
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


def of_steps(tokenizer, kind):
    steps = dict(zip(("normalizer", "pre_tokenizer"), TESTED_STEPS[kind], strict=True))
    return Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | steps))


def sentencepiece_tokenizer(seed=0):
    """Merges any two of its letters, across spaces too. Other characters fall back on bytes."""
    draw, alphabet = random.Random(seed), [*"aAzZ01!.,'sthel\u2581\n\té数"]
    merges = list(itertools.product(alphabet, alphabet))
    merges += [(a + b, c) for a, b, c in itertools.product("ae\u2581!", repeat=3)]
    draw.shuffle(merges)
    tokens = ["<unk>", *(f"<0x{n:02X}>" for n in range(256)), *alphabet, *map("".join, merges)]
    numbered = {token: n for n, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(numbered, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<|end|>", AddedToken("<mask>", lstrip=True, normalized=False)])
    runs = ["[x]", "[x]y", "\n", "\n\n", "\t\t", "\u2581\u2581"]
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    return tokenizer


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
    tokenizer.add_special_tokens(["<|end|>", "<|2|>", AddedToken("<mask>", lstrip=True)])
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
