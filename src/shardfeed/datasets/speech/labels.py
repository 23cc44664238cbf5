"""From transcripts to token ids, with whichever tokenizer the user has."""

import contextlib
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
        self, texts: list[str], languages: list[str], id_of: Callable[[int], str], fast: bool
    ) -> tuple[list[bytes | None], dict[int, Failure]]:
        """Each text's labels, or None if it has too many or failed; and the failures, by number.

        `fast` allows the fast engine, which takes some memory.
        """
        labels, errors = self._encode(texts, languages, fast)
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
            kept = [None if n in errors else self.limited(ids) for n, ids in enumerate(labels)]
            return kept, failures
        return labels, failures  # type: ignore[return-value]

    def counts(self, texts: list[str], languages: list[str]) -> np.ndarray:
        """How many labels each text has, whatever `max_tokens`; -1 where the tokenizer fails."""
        labels, errors = self._encode(texts, languages, fast=True)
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
        self, texts: list[str], languages: Sequence[str], fast: bool
    ) -> tuple[list[bytes], dict[int, Exception]]:
        with self._turn:
            with contextlib.suppress(Exception):
                return self._labels(texts, languages, fast), {}
            labels, errors = [], {}  # once more, one at a time, to learn which it was
            for number, (text, language) in enumerate(zip(texts, languages, strict=True)):
                try:
                    labels += self._labels([text], [language], fast=False)
                except ConfigError:  # the tokenizer is at fault, and not the row
                    raise
                except Exception as error:
                    errors[number] = error
                    labels.append(b"")
            return labels, errors

    def _labels(self, texts: list[str], languages: Sequence[str], fast: bool) -> list[bytes]:
        labels = self._encoder.encode(texts, languages, fast)
        return [*map(self._prompt.added, labels, languages)] if self._prompt else labels
