"""From transcripts to token ids, with whichever tokenizer the user has."""

import array
import inspect
from collections.abc import Sequence
from typing import Any

from shardfeed._errors import ConfigError, warn


class Labeler:
    """Tokenizes, and keeps count of the transcripts that are too long to be scored."""

    def __init__(self, tokenizer: Any, max_tokens: int, truncate: bool) -> None:
        _check(tokenizer)
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._truncate = truncate
        self.unscored: set[int] = set()  # rows of the corpus

    def encode(self, texts: list[str], languages: Sequence[str]) -> list[array.array | None]:
        """Each transcript's labels, or None if it has too many."""
        labels = []
        for ids in self._outputs(texts, languages):
            ids = getattr(ids, "ids", ids)
            try:
                if isinstance(ids, str):
                    raise TypeError
                labels.append(array.array("q", ids.tolist() if hasattr(ids, "tolist") else [*ids]))
            except (TypeError, OverflowError):
                raise ConfigError(
                    f"The tokenizer gave {repr(ids)[:80]}. It must give a flat list of token ids."
                ) from None
        if self._truncate:
            return [ids[: self._max_tokens] for ids in labels]
        return [ids if len(ids) <= self._max_tokens else None for ids in labels]

    def count_unscored(self, row: int, name: str) -> None:
        if not self.unscored:
            warn(
                f"The transcript of {name!r} has more than max_tokens={self._max_tokens} tokens, "
                "so its labels are all -100. Others like it are counted in the dataset's "
                "`unscored`. Raise max_tokens if the model allows."
            )
        self.unscored.add(row)

    def _outputs(self, texts: list[str], languages: Sequence[str]) -> Any:
        tokenizer = self._tokenizer
        if not hasattr(tokenizer, "encode"):
            return map(tokenizer, texts, languages)
        # These two encode a list without the GIL. An `encode` of the user's own is respected.
        owner = next((kind for kind in type(tokenizer).__mro__ if "encode" in vars(kind)), object)
        library = owner.__module__.partition(".")[0]
        if "encode" not in getattr(tokenizer, "__dict__", ()):
            if library == "transformers" and getattr(tokenizer, "is_fast", False):
                return tokenizer(texts, return_attention_mask=False)["input_ids"]
            if library == "tokenizers" and tokenizer.padding is None:  # else to the longest
                return getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)(texts)
        return map(tokenizer.encode, texts)


def _check(tokenizer: Any) -> None:
    wanted = "tokenizer must have encode(text), or be a function of (text, language)"
    if isinstance(tokenizer, str):
        raise ConfigError(
            f"{wanted}, not a name. Load it first, as with "
            f"tokenizers.Tokenizer.from_pretrained({tokenizer!r})."
        )
    if hasattr(tokenizer, "encode"):
        return
    if hasattr(tokenizer, "tokenizer"):
        raise ConfigError(f"{wanted}. Of a processor, pass processor.tokenizer.")
    try:
        inspect.signature(tokenizer).bind("text", "language")
    except TypeError:
        raise ConfigError(f"{wanted}, which {tokenizer!r} is not.") from None
    except ValueError:  # a built-in that tells no signature
        pass
