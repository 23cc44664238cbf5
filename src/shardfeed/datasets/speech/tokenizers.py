"""How to call the user's tokenizer, which may be an object, one of its methods, or a function."""

import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

from shardfeed._errors import ConfigError

_WANTED = "tokenizer must have encode(text), or be a function of (text, language)"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class TranscriptEncoder:
    """Encodes many transcripts, exactly as `tokenizer` encodes each."""

    def __init__(self, tokenizer: Any) -> None:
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

    def encode(self, texts: list[str], languages: Sequence[str]) -> list[Any]:
        tokenizer = self.tokenizer
        if self._takes_language:
            return [*map(tokenizer, texts, languages)]
        # These two libraries encode a list without the GIL.
        library = _library(tokenizer)
        if library == "transformers" and getattr(tokenizer, "is_fast", False):
            return tokenizer(texts, return_attention_mask=False)["input_ids"]
        if library == "tokenizers" and tokenizer.padding is None:  # else to the list's longest
            return getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)(texts)
        return [*map(getattr(tokenizer, "encode", tokenizer), texts)]


def _library(tokenizer: Any) -> str | None:
    """The package whose `encode` this is. One of the user's own must be called as it is."""
    if "encode" in getattr(tokenizer, "__dict__", ()):
        return None
    owner = next((kind for kind in type(tokenizer).__mro__ if "encode" in vars(kind)), None)
    return owner and owner.__module__.partition(".")[0]


def _takes_language(function: Any) -> bool:
    """Whether a callable's second argument is the language, and not a second text or an option."""
    if hasattr(function, "tokenizer"):
        raise ConfigError(f"{_WANTED}. Of a processor, pass processor.tokenizer.")
    inner = inspect.unwrap(function) if callable(function) else function
    while isinstance(inner, functools.partial):
        inner = inner.func
    of_tokenizer = hasattr(getattr(inner, "__self__", inner), "encode")
    try:
        signature = inspect.signature(function)
        second = [one for one in signature.parameters.values() if one.kind in _POSITIONAL][1:2]
        if second and (second[0].default is second[0].empty or "lang" in second[0].name.lower()):
            takes = True
        else:  # a tokenizer's own methods take a second text, or options
            takes = not of_tokenizer and not (second and re.search("pair|special", second[0].name))
        signature.bind("text", *["language"] * takes)
    except TypeError:
        raise ConfigError(f"{_WANTED}, which {function!r} is not.") from None
    except ValueError:  # a built-in that has no signature
        return not of_tokenizer
    return takes
