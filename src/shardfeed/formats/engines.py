"""A faster engine than `tokenizers`, used only where it gives the same ids.

The engine is gigatoken. Three guards keep its ids equal to those of `tokenizers`:

1. Only tested versions of it are used, and only for tested kinds of tokenizer.
2. A text on which the two could differ is encoded by `tokenizers`: one with a character that their
   Unicode tables class differently, or with an added token that changes the text around it.
3. A sample of all text is encoded by both. A difference raises `EngineMismatch`.
"""

import functools
import importlib.metadata
import json
import mmap
import random
import re
import threading
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ShardfeedError

# Add a version or a pattern only once `benchmarks/engines.py` passes with it.
TESTED_VERSIONS = ("0.10.0",)
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
TESTED_PATTERNS = {
    "llama3": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",
}
_DIGITS = {"type": "Digits", "individual_digits": True}  # before GPT-2's pattern, as in SmolLM2
# SentencePiece's normalizer and pre-tokenizer, as Llama 2, Mistral and Gemma have them.
_SPACE = "\u2581"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_METASPACE = {"type": "Metaspace", "replacement": _SPACE, "split": False}
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
TESTED_STEPS = {
    "llama2": ({"type": "Sequence", "normalizers": [_PREPEND, _REPLACE]}, None),
    "gemma": (_REPLACE, _AT_SPACES | {"invert": False}),
    "gemma 1": (_REPLACE, None),
    **{
        f"metaspace {when}": (None, _METASPACE | {"prepend_scheme": when})
        for when in ("first", "always", "never")
    },
}

_SAMPLED = 1 / 400  # of the text, which takes about a tenth of the time
_SAMPLE = 2048  # characters that are compared at once, at most
_GROWTH = 256 << 20  # bytes of memory after which the engine is reloaded, to empty its word cache
_CACHED = 10  # bytes that the cache takes for a character of text in which no word repeats
_UNSEEN, _SAME, _DIFFERENT = range(3)
_ASCII = bytes(range(128))
_NEIGHBOURS = "aA1!\t"  # one of each class of character that the patterns tell apart


class EngineMismatch(ShardfeedError):
    """The fast engine fails, or gave other ids than `tokenizers`. Its ids cannot be trusted."""


def reference_name() -> str:
    return f"tokenizers {importlib.metadata.version('tokenizers')}"


class EngineSetup(NamedTuple):
    """All that the engine needs of a tokenizer. Workers get this, as making it may take seconds."""

    name: str
    definition: bytes  # the tokenizer.json that the engine loads
    probes: tuple[str, str] | None  # of `_CharacterCheck`, if the tokenizer is byte-level
    added: dict[str, int]  # the ids of the added tokens
    ruled: np.ndarray  # for each id, whether it sends a text to `tokenizers`
    composes: bool
    adds_space: bool
    has_offsets: bool


def engine_setup(definition: bytes, reference: Any) -> EngineSetup | None:
    """None if the fast engine is not installed, or is not safe for this `tokenizer.json`.

    `reference` is the `tokenizers.Tokenizer` of the same definition, with no truncation or padding.
    """
    try:
        name, config = _engine_name(), json.loads(definition)
        if not _is_tested(config):
            return None
    except (ImportError, LookupError):  # the second, for a definition that leaves out a part
        return None
    tokens, probes = config.get("added_tokens", []), None
    added = {token["content"]: reference.token_to_id(token["content"]) for token in tokens}
    unused = max([*config["model"]["vocab"].values(), *added.values()]) + 1
    if not config["model"].get("byte_fallback"):
        own = _for_the_engine(config, unused)
        definition, probes = json.dumps(own).encode(), (_probe(own), _probe(config))

    adds_space = bool(_splitters(config)[-1].get("add_prefix_space"))
    ruled = np.arange(unused + 256) >= unused
    for token in tokens:  # `tokenizers` also puts the space after each added token
        ruled[added[token["content"]]] = adds_space or _is_ruled(token)

    # Offsets follow from the tokens' lengths, unless spaces are trimmed or added in places.
    steps = json.dumps([config.get(step) for step in ("normalizer", "pre_tokenizer")])
    trims = '"trim_offsets": true' in json.dumps(config.get("post_processor"))
    has_offsets = not (adds_space or trims or re.search('"Prepend"|"always"', steps))
    composes = config["normalizer"] == {"type": "NFC"}
    return EngineSetup(name, definition, probes, added, ruled, composes, adds_space, has_offsets)


def fast_engine(definition: str, reference: Any) -> "FastEngine | None":
    """The engine of `engine_setup`, or None if there is none or it refuses the tokenizer."""
    try:
        setup = engine_setup(definition.encode(), reference)
        return FastEngine(setup, reference) if setup else None
    except EngineMismatch:
        return None


def _engine_name() -> str:
    if (version := importlib.metadata.version("gigatoken")) not in TESTED_VERSIONS:
        raise ImportError(f"version {version} is not tested")
    return f"gigatoken {version}"


def _is_tested(config: dict[str, Any]) -> bool:
    """Whether this is BPE, of SentencePiece or of bytes, that splits words in a tested way."""
    model, normalizer = config["model"], config["normalizer"]
    if (
        model.get("type", "BPE") != "BPE"
        or any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")))
        # The libraries give a repeated merge different ranks.
        or len(set(map(" ".join, model["merges"]))) < len(model["merges"])
    ):
        return False
    if model.get("byte_fallback"):
        return (
            (normalizer, config["pre_tokenizer"]) in TESTED_STEPS.values()
            and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(128, 256))
            and not model.get("ignore_merges")
            and not (normalizer and any(token["normalized"] for token in config["added_tokens"]))
        )
    *splits, last = _splitters(config)
    tested_splits = [
        [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
        for pattern in TESTED_PATTERNS.values()
    ]
    return (
        normalizer in (None, {"type": "NFC"})
        and last.get("type") == "ByteLevel"
        and not (splits and last["add_prefix_space"])  # which would put one before each word
        and splits in (([], [_DIGITS]) if last.get("use_regex", True) else tested_splits)
    )


def _splitters(config: dict[str, Any]) -> list[dict[str, Any]]:
    splitter = config["pre_tokenizer"] or {}
    return splitter.get("pretokenizers") or [splitter]


def _for_the_engine(config: dict[str, Any], unused: int) -> dict[str, Any]:
    """A byte-level tokenizer without what the engine lacks. Ids from `unused` on stand for none.

    The engine is given text that has its first space, and that NFC leaves alone, as versions of
    Unicode compose differently. Added tokens divide a text at its digits.
    """
    *splits, last = _splitters(config)
    vocabulary, added = config["model"]["vocab"], config.get("added_tokens", [])
    absent = [letter for letter in _byte_alphabet() if letter not in vocabulary]
    vocabulary = vocabulary | {letter: n for n, letter in enumerate(absent, unused)}
    if splits == [_DIGITS]:
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
        added = added + [{"id": vocabulary[one], "content": one, **flags} for one in "0123456789"]
    if splits in ([], [_DIGITS]):
        config = config | {"pre_tokenizer": last | {"add_prefix_space": False}}
    model = config["model"] | {"vocab": vocabulary}
    return config | {"normalizer": None, "model": model, "added_tokens": added}


class FastEngine:
    """Encodes as `reference.encode(text, add_special_tokens=False)` does.

    Threads may share it. It cannot be pickled.
    """

    def __init__(self, setup: EngineSetup, reference: Any) -> None:
        self._setup, self._reference = setup, reference
        self._engine = _load(setup.definition)
        for token, number in setup.added.items():
            if self._engine.encode(token).tolist() != [number]:
                raise EngineMismatch(f"{setup.name} does not find the token {token!r}.")
        probes, self._of_bytes = setup.probes, setup.probes is not None
        self._characters = probes and _CharacterCheck(probes, setup.composes, type(reference))
        self._lock = threading.Lock()
        self._random = random.Random(0)
        self._owed = 4.0 * _SAMPLE  # characters to compare
        self._memory = _private_bytes()
        self._cached = 0  # a bound on the cache's growth since memory was last looked at

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's ids, as uint32."""
        with self._lock:
            self._limit_memory()
            encoded = self._encode(texts)
            size = sum(map(len, texts))
            self._cached += size * _CACHED
            self._owed += size * _SAMPLED
            if self._owed > 0:
                self._compare(texts, encoded)
        return encoded

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray] | None:
        """If the setup `has_offsets`. It is None if the tokens do not spell the text as it is."""
        [ids], stored = self.encode([text]), text.encode()
        bounds = np.zeros(len(ids) + 1, int)
        self._lengths.take(ids).cumsum(out=bounds[1:])
        is_changed = self._is_composed(text) if self._of_bytes else _SPACE in text
        if bounds[-1] != len(stored) or is_changed:
            return None
        starts, ends = bounds[:-1], bounds[1:]
        if len(stored) > len(text):  # a token that holds a part of a character covers all of it
            begun = np.cumsum(np.frombuffer(stored, np.uint8) & 0xC0 != 0x80)
            starts, ends = begun[starts] - 1, begun[ends - 1]
        return ids, np.array([starts, ends]).T

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        """How many bytes each id stands for; more than any text has, if that is uncertain."""
        lengths = np.zeros(len(self._setup.ruled), int)
        for token, number in self._reference.get_vocab(with_added_tokens=False).items():
            if not self._of_bytes:
                token = (
                    b"?" if re.fullmatch("<0x..>", token) else token.replace(_SPACE, " ").encode()
                )
            lengths[number] = len(token)
        for number, token in self._reference.get_added_tokens_decoder().items():
            if self._of_bytes or not lengths[number]:
                lengths[number] = len(token.content.encode())
        return np.where(self._setup.ruled, 1 << 40, lengths)

    def _is_composed(self, text: str) -> bool:
        return self._setup.composes and not unicodedata.is_normalized("NFC", text)

    def _limit_memory(self) -> None:
        if self._cached < (_GROWTH // 4 if self._memory else _GROWTH):
            return
        self._cached = 0
        if not self._memory or _private_bytes() - self._memory > _GROWTH:
            del self._engine
            self._engine = _load(self._setup.definition)
            self._memory = _private_bytes()

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        stored = [text.encode() for text in texts]
        if self._setup.adds_space:
            stored = [text if text[:1] in (b"", b" ") else b" " + text for text in stored]
        encoded = list(map(self._engine.encode, stored))
        wide = [n for n, text in enumerate(texts) if not text.isascii()]
        unsafe = {n for n in wide if self._is_composed(texts[n])}
        if self._characters and wide:
            disputed = self._characters.disputed(b"".join([stored[n] for n in wide]))
            unsafe.update(n for n in wide if disputed and not disputed.isdisjoint(texts[n]))
        if texts and (is_ruled := self._setup.ruled.take(np.concatenate(encoded))).any():
            ends = np.cumsum([len(ids) for ids in encoded])
            unsafe.update(np.searchsorted(ends, np.flatnonzero(is_ruled), "right").tolist())
        for n in unsafe:
            encoded[n] = np.array(_ids(self._reference, texts[n]), np.uint32)
        return encoded

    def _compare(self, texts: Sequence[str], encoded: Sequence[np.ndarray]) -> None:
        for n in self._random.sample(range(len(texts)), min(len(texts), 64)):
            if self._owed <= 0:
                return
            text, ids = texts[n], encoded[n]
            if len(text) > _SAMPLE:
                start = self._random.randrange(len(text) - _SAMPLE)
                text = text[start : start + _SAMPLE]
                [ids] = self._encode([text])
            if ids.tolist() != _ids(self._reference, text):
                raise EngineMismatch(f"{self._setup.name} and tokenizers differ on {text[:60]!r}.")
            self._owed -= len(text) + 16


def _is_ruled(token: dict[str, Any]) -> bool:
    """Whether an added token could swallow spaces, or overlap another but as Gemma's runs do."""
    is_tag = re.fullmatch(r"<[!-;=?-~]+>", token["content"])
    is_run = re.fullmatch("\n+|\t+|\u2581+", token["content"]) and not token["normalized"]
    return not (is_tag or is_run) or any(map(token.get, ("lstrip", "rstrip", "single_word")))


class _CharacterCheck:
    """Finds the characters that the two libraries class differently, as each is first seen.

    They follow different versions of Unicode, so a new letter may be a sign to one of them. Both
    encode the character between others, with a vocabulary whose merges show every word boundary.
    """

    def __init__(self, probes: tuple[str, str], composes: bool, reference_class: Any) -> None:
        self._fast = _load(probes[0].encode())
        self._reference = reference_class.from_str(probes[1])
        self._composes = composes
        self._verdicts = np.full(0x110000, _UNSEEN, np.uint8)

    def disputed(self, text: bytes) -> set[str]:
        """Those characters of UTF-8 text on which the libraries differ."""
        wide = text.translate(None, _ASCII).decode()
        points = np.frombuffer(wide.encode("utf-32-le"), "<u4")
        points = points[self._verdicts.take(points) != _SAME]
        if not len(points):
            return set()
        points = np.unique(points)
        for point in points[self._verdicts[points] == _UNSEEN].tolist():
            self._verdicts[point] = _SAME if self._agree(chr(point)) else _DIFFERENT
        return set(map(chr, points[self._verdicts[points] == _DIFFERENT].tolist()))

    def _agree(self, character: str) -> bool:
        if self._composes and unicodedata.category(character) == "Cn":
            return False  # Python cannot tell whether NFC would change it
        probe = "".join(one + character + one for one in _NEIGHBOURS) + f"\na'{character}a"
        return bool(self._fast.encode(probe).tolist() == _ids(self._reference, probe))


def _probe(config: dict[str, Any]) -> str:
    """A tokenizer that splits words as this one does, with the vocabulary of `_CharacterCheck`."""
    alphabet = _byte_alphabet()
    pairs = [
        (byte, neighbour) if byte < 192 else (neighbour, byte)
        for neighbour in _NEIGHBOURS.encode()
        for byte in range(128, 256)
    ]
    merges = [f"{alphabet[left]} {alphabet[right]}" for left, right in pairs]
    tokens = [*alphabet, *(merge.replace(" ", "") for merge in merges)]
    model = {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges}
    unset = dict.fromkeys(["normalizer", "post_processor", "truncation", "padding"])
    return json.dumps(config | unset | {"model": model, "added_tokens": []})


def _byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    return [chr(byte if byte in printable else next(others)) for byte in range(256)]


def _private_bytes() -> int:
    """This process's memory without its mapped files, or 0 where the system does not tell."""
    try:
        with open("/proc/self/statm") as pages:
            _, resident, mapped, *_ = map(int, pages.read().split())
        return (resident - mapped) * mmap.PAGESIZE
    except OSError:
        return 0


def _load(definition: bytes) -> Any:
    try:
        _engine_name()  # on another node, it may be another version
        import gigatoken

        return gigatoken.Tokenizer.from_json(definition)
    except Exception as error:  # it refuses a tokenizer with an error of any class
        raise EngineMismatch(f"gigatoken cannot load the tokenizer ({error}).") from None


def _ids(reference: Any, text: str) -> list[int]:
    return reference.encode(text, add_special_tokens=False).ids
