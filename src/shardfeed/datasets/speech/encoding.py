"""How to call the user's tokenizer, which may be an object, one of its methods, or a function."""

import functools
import inspect
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.formats.engines import EngineMismatch, FastEngine, fast_engine

_WANTED = "tokenizer must have encode(text), or be a function of (text, language)"
_TEXTS_BEFORE_ENGINE = 2000  # loading it takes as long as several thousand transcripts
_FEW_TEXTS = 16
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def packed(output: Any, what: str = "The tokenizer's output") -> bytes:
    """Token ids as int64 bytes. They may be a list, an array, a tensor or an `Encoding`."""
    ids = output if type(output) is list else getattr(output, "ids", output)
    try:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        return struct.pack(f"{len(ids)}q", *ids)  # faster than NumPy or array
    except (TypeError, struct.error):
        raise ConfigError(
            f"{what} must be a flat list of token ids, not {repr(output)[:80]}."
        ) from None


def unpacked(labels: bytes) -> Sequence[int]:
    return memoryview(labels).cast("q")


class TranscriptEncoder:
    """Encodes many transcripts, exactly as `tokenizer` encodes each."""

    def __init__(self, tokenizer: Any, behind: Any = None) -> None:
        """`behind` is the tokenizer that a plain function is known to call."""
        if isinstance(tokenizer, str):
            raise ConfigError(
                f"{_WANTED}, not a name. Load it first, as with "
                f"tokenizers.Tokenizer.from_pretrained({tokenizer!r})."
            )
        self._takes_language = not hasattr(tokenizer, "encode") and _takes_language(tokenizer)
        owner = getattr(tokenizer, "__self__", None)
        if not self._takes_language and getattr(owner, "encode", None) == tokenizer:
            tokenizer = owner
        self.tokenizer = tokenizer
        self.owner = _owner(tokenizer)  # the tokenizer object, or None behind a plain function
        self.owner = behind if self.owner is None else self.owner
        self.unknown_id = self._find_unknown_id()
        self._engine: _CheckedEngine | None = None
        self._texts_seen = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_texts_seen": 0}

    def encode(self, texts: list[str], languages: Sequence[str], fast: bool) -> list[bytes]:
        """Each text's ids, `packed`. With `fast`, the fast engine takes over in time if it can."""
        if self._takes_language:
            return [*map(packed, map(self.tokenizer, texts, languages))]
        if not fast or len(texts) < _FEW_TEXTS:
            return self._plainly(texts)
        if self._engine:
            if (encoded := self._engine.encode(texts, self._plainly(texts[:1])[0])) is not None:
                return encoded
            self._engine = None
        outputs = self._plainly(texts)
        if self._texts_seen < _TEXTS_BEFORE_ENGINE <= self._texts_seen + len(texts):
            self._engine = _CheckedEngine.matching(self.tokenizer, texts, outputs)
        self._texts_seen += len(texts)
        return outputs

    def special_id(self, token: str) -> Any:
        """None if the tokenizer has no such token, or cannot say."""
        owner = self.owner
        if hasattr(owner, "get_added_vocab"):  # transformers
            return owner.get_added_vocab().get(token)
        if hasattr(owner, "token_to_id"):  # tokenizers
            return owner.token_to_id(token)
        if token in getattr(owner, "special_tokens_set", ()):  # tiktoken
            return owner.encode_single_token(token)
        special = getattr(owner, "special_tokens", None)  # openai-whisper
        return special.get(token) if isinstance(special, Mapping) else None

    def _find_unknown_id(self) -> int | None:
        owner = self.owner
        if hasattr(owner, "unk_token_id"):  # transformers; byte-level ones name their end token
            found = owner.unk_token_id
            return None if found == getattr(owner, "eos_token_id", None) else found
        if hasattr(owner, "unk_id"):  # SentencePiece
            return owner.unk_id() if callable(owner.unk_id) else owner.unk_id
        if _library(owner) == "tokenizers":
            return owner.token_to_id(
                getattr(getattr(owner, "model", None), "unk_token", "") or "<unk>"
            )
        return None

    def _plainly(self, texts: list[str]) -> list[bytes]:
        return [*map(packed, self._outputs(texts))]

    def _outputs(self, texts: list[str]) -> Iterable[Any]:
        tokenizer = self.tokenizer
        # These two libraries encode a list without the GIL.
        library = _library(tokenizer)
        if library == "transformers" and getattr(tokenizer, "is_fast", False):
            return tokenizer(texts, return_attention_mask=False)["input_ids"]
        if library == "tokenizers" and tokenizer.padding is None:  # else to the list's longest
            return getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)(texts)
        return map(getattr(tokenizer, "encode", tokenizer), texts)


class _CheckedEngine:
    """The fast engine, with the tokens that the tokenizer puts before and after each text."""

    def __init__(
        self, engine: FastEngine, backend: Any, before: list[int], after: list[int]
    ) -> None:
        self._engine, self._backend = engine, backend
        self._before, self._after = packed(before), packed(after)
        self._next_id = backend.get_vocab_size()

    @classmethod
    def matching(
        cls, tokenizer: Any, texts: list[str], outputs: list[bytes]
    ) -> "_CheckedEngine | None":
        """An engine that gives the tokenizer's `outputs` for `texts`, if there is one."""
        if (backend := _backend(tokenizer)) is None or not _is_plain(backend):
            return None
        try:
            definition, probe = backend.to_str(), backend.encode("a")
        except Exception:  # it has parts that are written in Python
            return None
        own = [n for n, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        if not own or (engine := fast_engine(definition, backend)) is None:
            return None
        checked = cls(engine, backend, probe.ids[: own[0]], probe.ids[own[-1] + 1 :])
        return checked if checked.encode(texts, outputs[0]) == outputs else None

    def encode(self, texts: list[str], first: bytes) -> list[bytes] | None:
        """None if the tokenizer has been changed. `first` is its own output for the first text."""
        if self._backend.id_to_token(self._next_id) is not None or not _is_plain(self._backend):
            return None
        try:
            encoded = [ids.astype(np.int64).tobytes() for ids in self._engine.encode(texts)]
        except EngineMismatch as error:
            raise ConfigError(
                f"{error} Earlier labels may be wrong too. To do without that engine, pass "
                "tokenizer=lambda text, language: tokenizer.encode(text)."
            ) from None
        if self._before or self._after:
            encoded = [self._before + ids + self._after for ids in encoded]
        return encoded if encoded[0] == first else None


def _backend(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` that does all of this tokenizer's work, or None."""
    library = _library(tokenizer)
    if library == "tokenizers":
        return tokenizer if hasattr(tokenizer, "pre_tokenizer") else None
    if library != "transformers" or not getattr(tokenizer, "is_fast", False):
        return None
    steps = ("__call__", "_encode_plus", "_batch_encode_plus")
    owners = [kind for kind in type(tokenizer).__mro__ if any(step in vars(kind) for step in steps)]
    plain = all(kind.__module__.startswith("transformers.tokenization_utils") for kind in owners)
    return tokenizer.backend_tokenizer if plain else None


def _is_plain(backend: Any) -> bool:
    """Whether it has none of the settings that the engine lacks."""
    return not (backend.truncation or backend.padding or backend.encode_special_tokens)


def _library(tokenizer: Any) -> str | None:
    """The package whose `encode` this is. One of the user's own must be called as it is."""
    if "encode" in getattr(tokenizer, "__dict__", ()):
        return None
    owner = next((kind for kind in type(tokenizer).__mro__ if "encode" in vars(kind)), None)
    return owner.__module__.partition(".")[0] if owner else None


def _owner(tokenizer: Any) -> Any:
    """The object whose method this is, through any decorators and `functools.partial`."""
    inner = _unwrapped(tokenizer)
    found = (one for one in (inner, getattr(inner, "__self__", None)) if hasattr(one, "encode"))
    return next(found, None)


def _unwrapped(function: Any) -> Any:
    inner = inspect.unwrap(function) if callable(function) else function
    while isinstance(inner, functools.partial):
        inner = inner.func
    return inner


def _is_option(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, bool) or bool(re.search("pair|special", parameter.name))


def _takes_language(function: Any) -> bool:
    """Whether a callable's second argument is the language, and not a second text or an option."""
    if hasattr(function, "tokenizer"):
        raise ConfigError(f"{_WANTED}. Pass a processor as processor=.")
    of_tokenizer = _owner(function) is not None
    if of_tokenizer and inspect.isbuiltin(_unwrapped(function)):  # its signature cannot be trusted
        return False
    try:
        signature = inspect.signature(function)
        second = [one for one in signature.parameters.values() if one.kind in _POSITIONAL][1:2]
        if second and (second[0].default is second[0].empty or "lang" in second[0].name.lower()):
            takes = True
        else:  # a tokenizer's own methods take a second text, or options
            takes = not of_tokenizer and not any(map(_is_option, second))
        signature.bind("text", *["language"] * takes)
    except TypeError:
        raise ConfigError(f"{_WANTED}, which {function!r} is not.") from None
    except ValueError:  # a built-in that has no signature
        return True
    return takes
