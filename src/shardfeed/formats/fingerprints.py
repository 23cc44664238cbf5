"""Tells whether two tokenizers give the same ids, whatever they are called."""

import hashlib
import json
import re
from typing import Any, NamedTuple

# Fingerprints are stored, so neither of these may change. The text has each class of character
# beside the others, and only characters that every version of Unicode in use classes alike.
_RESERVED = re.compile(r"<.+>|\[.+\]")
_PROBE = (
    "The cat's hat, WE'LL see; don't camelCaseWords or snake_case.  Two   spaces\tand\t\ttabs \n"
    "x = [\n    10,\n    2048.5]  7 1234567890 a1b22 $3,000/km... (yes!?) a/b//\n\r\n\n\n"
    " na\u00efve nai\u0308ve \u00c9COLE \ufb01n \uff21\uff11 x\u00b2 \u00a0\u200b\u3000\x07 "
    "\u03a9\u03bc\u03ad\u03b3\u03b1 \u041c\u0438\u0440 \u6570\u636e\u3002\u304b\u306aabc "
    "\ud55c\uae00 \u0939\u093f\u0928\u094d\u0926\u0940 \u0639\u0631\u0628\u064a \u0663\u0664 "
    "\u201cquoted\u201d\u2014\U0001f642 ``end''  "
)


class RecordedTokenizer(NamedTuple):
    """What shards, listings and states record of a tokenizer. Compare two with `differs`.

    Added tokens, padding and truncation do not count, so a base model's tokenizer agrees with its
    chat model's, and with itself after it has been given a pad token.
    """

    name: str | None
    vocabulary: str | None  # a hash of which token each id stands for
    vocab_size: int | None
    fingerprint: str | None = None  # a hash of that and of how text is split into those tokens

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed tokenizer'} ({self.vocab_size} ids)"

    def differs(self, other: "RecordedTokenizer") -> str | None:
        """How the two are known to differ, as a clause for a message, or None.

        Older records lack one hash or both, and are compared by what both sides have.
        """
        if self.fingerprint and self.fingerprint == other.fingerprint:
            return None
        if self.vocabulary and other.vocabulary:
            if self.vocabulary != other.vocabulary:
                return "the same id stands for different tokens"
            if self.fingerprint and other.fingerprint:
                return (
                    "they have one vocabulary but split text differently, as a bare "
                    "tokenizer.json and the same model's tokenizer in transformers may"
                )
        elif self.vocab_size and other.vocab_size:
            fewer, more = sorted((self.vocab_size, other.vocab_size))
            if more > fewer * 1.01 + 8:  # more than added tokens account for
                return "their vocabularies differ in size"
        return None


def identify(tokenizer: Any) -> RecordedTokenizer | None:
    """The record of a tokenizer of transformers or `tokenizers`, or of a processor's.

    It is None for anything else, such as a function. A tokenizer that transformers implements in
    Python has no `fingerprint`. This reads the whole vocabulary, so keep the result.
    """
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    name = getattr(tokenizer, "name_or_path", None) or None
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    is_native = hasattr(backend, "get_added_tokens_decoder") and hasattr(backend, "model")
    if is_native:
        added, ids = backend.get_added_tokens_decoder(), backend.get_vocab(with_added_tokens=False)
    elif hasattr(backend, "added_tokens_decoder"):
        added, ids = backend.added_tokens_decoder, backend.get_vocab()
    else:
        return None
    entries = sorted(zip(ids.values(), ids, strict=True))
    contents = {token.content for token in added.values()}
    vocabulary = _hash([entry for entry in entries if entry[1] not in contents])
    size = max([0, *ids.values(), *added]) + 1
    fingerprint = _fingerprint(backend, entries) if is_native else None
    return RecordedTokenizer(name, vocabulary, size, fingerprint)


def _fingerprint(tokenizer: Any, entries: list[tuple[int, str]]) -> str:
    """Hashes what the steps do to a text, as each library and release writes them differently."""
    text = tokenizer.normalizer.normalize_str(_PROBE) if tokenizer.normalizer else _PROBE
    splitter = tokenizer.pre_tokenizer
    words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
    model = json.loads(tokenizer.model.__getstate__())
    merges = [one if isinstance(one, str) else " ".join(one) for one in model.get("merges", ())]
    # Chat models rename reserved tokens. Any token can be made an added one, as a pad token is.
    vocabulary = [entry for entry in entries if not _RESERVED.fullmatch(entry[1])]
    return _hash([model["type"], words, merges, vocabulary])


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
