"""From transcripts to token ids, with whichever tokenizer the user has."""

import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.speech.encoding import TranscriptEncoder
from shardfeed.datasets.speech.prompts import WhisperPrompt
from shardfeed.datasets.speech.selection import Selection
from shardfeed.datasets.user_code import Failure, failure


class Labeler:
    """Makes labels, as int64 bytes, and keeps count of those that are too long to be scored."""

    def __init__(self, tokenizer: Any, prompt: str | None, max_tokens: int, truncate: bool) -> None:
        self._encoder = TranscriptEncoder(tokenizer)
        self._prompt = WhisperPrompt(self._encoder.tokenizer) if prompt else None
        self.max_tokens = max_tokens
        self._truncate = truncate
        self._turn = threading.Lock()  # so that a tokenizer need not be thread-safe
        self.unscored: set[int] = set()  # rows of the corpus

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_turn"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turn=threading.Lock())

    def encode(
        self, texts: list[str], languages: list[str], id_of: Callable[[int], str], hurry: bool
    ) -> tuple[list[bytes | None], dict[int, Failure]]:
        """Each text's labels, or None if it has too many or failed; and the failures, by number.

        `hurry` allows the fast engine, which takes some memory.
        """
        labels, errors = self._encode(texts, languages, hurry)
        failures = {
            number: failure(
                error,
                f"The tokenizer, on the utterance {id_of(number)!r} in language "
                f"{languages[number]!r},",
            )
            for number, error in errors.items()
        }
        most = 8 * self.max_tokens
        if errors or max(map(len, labels)) > most:
            return [
                None if n in errors else self.limited(x) for n, x in enumerate(labels)
            ], failures
        return labels, failures  # type: ignore[return-value]

    def counts(self, texts: list[str], languages: list[str]) -> np.ndarray:
        """How many labels each text has, whatever `max_tokens`; -1 where the tokenizer fails."""
        labels, errors = self._encode(texts, languages, hurry=True)
        counts = np.array([*map(len, labels)], np.int64) // 8
        counts[[*errors]] = -1
        return counts

    def limited(self, labels: bytes) -> bytes | None:
        """The labels under `max_tokens`: as they are, cut, or None."""
        most = 8 * self.max_tokens
        return labels[:most] if self._truncate or len(labels) <= most else None

    def check_languages(self, selection: Selection) -> None:
        """Raise now for a language that the prompt lacks, and not when its first row is read."""
        if self._prompt:
            self._prompt.check_languages(selection)

    def count_unscored(self, row: int, name: str) -> None:
        if not self.unscored:
            warn(
                f"The transcript of {name!r} has more than max_tokens={self.max_tokens} tokens, "
                "so its labels are all -100. A CTC loss takes that for silence: leave such rows "
                "out by the field `scored`. Others like it are counted in the dataset's "
                "`unscored`. Raise max_tokens if the model allows."
            )
        self.unscored.add(row)

    def _encode(
        self, texts: list[str], languages: Sequence[str], hurry: bool
    ) -> tuple[list[bytes], dict[int, Exception]]:
        errors: dict[int, Exception] = {}
        with self._turn:
            try:
                outputs = self._outputs(texts, languages, hurry)
            except Exception:  # once more, one at a time, to learn which it was
                outputs = []
                for number, (text, language) in enumerate(zip(texts, languages, strict=True)):
                    try:
                        outputs += self._outputs([text], [language], hurry=False)
                    except Exception as error:
                        errors[number] = error
                        outputs.append([])
        labels = [packed(ids, "The tokenizer's output") for ids in outputs]
        return labels, errors

    def _outputs(self, texts: list[str], languages: Sequence[str], hurry: bool) -> list[Any]:
        outputs = self._encoder.encode(texts, languages, hurry)
        return [*map(self._prompt.added, outputs, languages)] if self._prompt else outputs


def packed(output: Any, what: str) -> bytes:
    """Token ids as int64 bytes. They may be a list, an array, a tensor or an `Encoding`."""
    ids = output if type(output) is list else getattr(output, "ids", output)
    try:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        return struct.pack(f"{len(ids)}q", *ids)  # faster than NumPy or array
    except (TypeError, struct.error):
        raise ConfigError(
            f"{what} must be a flat list of token ids, not {repr(output)[:80]}."
        ) from None
