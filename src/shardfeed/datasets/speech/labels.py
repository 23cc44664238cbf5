"""From transcripts to token ids, with whichever tokenizer the user has."""

import inspect
import struct
from collections.abc import Callable, Sequence
from typing import Any

from shardfeed._errors import ConfigError, DataError, warn


class Labeler:
    """Tokenizes, and keeps count of the transcripts that are too long to be scored."""

    def __init__(self, tokenizer: Any, max_tokens: int, truncate: bool) -> None:
        _check(tokenizer)
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._truncate = truncate
        self.unscored: set[int] = set()  # rows of the corpus

    def encode(
        self, texts: list[str], languages: list[str], name_of: Callable[[int], str]
    ) -> list[bytes | None]:
        """Each transcript's labels as int64 bytes, or None if it has too many."""
        try:
            outputs = list(self._outputs(texts, languages))
        except Exception:
            for place, text in enumerate(texts):  # once more, to learn which it was
                try:
                    list(self._outputs([text], [languages[place]]))
                except Exception as error:
                    raise DataError(
                        f"The tokenizer failed on the utterance {name_of(place)!r} in language "
                        f"{languages[place]!r}: {error!r}. Mend the tokenizer or the row."
                    ) from error
            raise
        labels, most = map(_packed, outputs), 8 * self._max_tokens
        return [ids[:most] if self._truncate or len(ids) <= most else None for ids in labels]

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


def _packed(output: Any) -> bytes:
    ids = output if type(output) is list else getattr(output, "ids", output)
    try:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        return struct.pack(f"{len(ids)}q", *ids)  # faster than NumPy or array
    except (TypeError, struct.error):
        raise ConfigError(
            f"The tokenizer gave {repr(output)[:80]}. It must give a flat list of token ids."
        ) from None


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
