"""Whisper's labels: the prompt before a transcript, and the timestamps in it."""

import re
import sys
from collections.abc import Sequence
from typing import Any

from shardfeed.datasets.speech.encoding import TranscriptEncoder, packed, unpacked
from shardfeed.formats.speech.table import UNKNOWN

MOST_LABELS = 448  # the positions of its decoder

_ENDS = (50256, 50257)  # of its two vocabularies; the start token is the next id
_MARKS = ("endoftext", "startoftranscript", "transcribe", "notimestamps", "translate")
_OTHER_CODES = {"nb": "no", "jv": "jw", "iw": "he", "fil": "tl", "cmn": "zh"}  # Whisper's are older
_TIMESTAMP = re.compile(r"<\|(\d+\.\d+)\|>")


class WhisperPrompt:
    """Makes the tokens before a transcript agree with its row: language, task and timestamps.

    With `always`, each row gets a language and a task. Otherwise it gets those of the two that the
    tokenizer puts there. The start token is left out, as the model adds it when it shifts labels.
    """

    def __init__(self, encoder: TranscriptEncoder, always: bool, marks: Sequence[Any]) -> None:
        """`marks` are the ids of `_MARKS`."""
        self._id_of, self._always = encoder.special_id, always
        self._end, self._start, self._transcribe, self._no_timestamps, self._translate = marks
        # Corpora such as FLEURS say "English". Whisper's tokenizers have a table of such names.
        module = sys.modules.get(type(encoder.owner).__module__)
        self._codes: dict[str, str] = getattr(module, "TO_LANGUAGE_CODE", {})
        self._prompts: dict[tuple[bytes, str, str, bool], bytes] = {}

    @classmethod
    def of(cls, encoder: TranscriptEncoder, always: bool) -> "WhisperPrompt | None":
        """None unless the tokenizer is Whisper's."""
        marks = [encoder.special_id(f"<|{name}|>") for name in _MARKS]
        return None if None in marks[:-1] else cls(encoder, always, marks)

    @classmethod
    def behind(cls, encoder: TranscriptEncoder, empty: bytes) -> "WhisperPrompt | None":
        """For a function whose labels for an empty text are `empty`: a prompt, and the end."""
        *_, last, end = unpacked(empty)
        # Between those two lie the start token, 99 or 100 languages and 5 other marks.
        marks = end, end + 1, last - 4, last, last - 5
        return cls(encoder, False, marks) if last - end in (106, 107) else None

    def completed(self, labels: bytes, text: str, language: str, task: str) -> bytes:
        """The tokenizer's labels for `text`, with the row's prompt in place of their own."""
        ids, start, last = unpacked(labels), self._start, self._no_timestamps
        first = 0
        while first < len(ids) and start <= ids[first] <= last:  # as all a prompt's tokens are
            first += 1
        if not first and not self._always:
            return labels
        times = _TIMESTAMP.findall(text) if "<|" in text else []
        if len(times) and len(times) > sum(token > last for token in ids):
            raise LookupError("a timestamp is none of its tokens, <|0.00|> to <|30.00|> by 0.02 s")
        key = labels[: 8 * first], language, task, bool(times)
        if (prompt := self._prompts.get(key)) is None:
            prompt = self._prompts[key] = self._prompt([*ids[:first]], *key[1:])
        lacks_end = self._always and (first == len(ids) or ids[-1] != self._end)
        return prompt + labels[8 * first :] + (packed([self._end]) if lacks_end else b"")

    def lacks(self, language: str) -> bool:
        """Whether rows in this language may have no prompt."""
        return self._always and self._language_token(language) is None

    def _prompt(self, own: list[int], language: str, task: str, timed: bool) -> bytes:
        """`own` is what the tokenizer put before the text."""
        if task not in ("", "transcribe", "translate"):
            raise LookupError(f"Whisper translates only into English, and its task is {task!r}")
        translates = task == "translate" if task else self._translate in own
        tasks = {self._transcribe, self._translate}
        languages = [one for one in own if one not in {self._start, self._no_timestamps, *tasks}]
        prompt = []
        if self._always or languages or translates:
            token = self._language_token(language)
            # The English of a translation is the text's language, and Whisper takes the speech's.
            unsaid = language == UNKNOWN or (translates and token == self._id_of("<|en|>"))
            if languages and (unsaid or (token is None and not self._always)):
                token = languages[-1]
            if token is None:
                raise LookupError(f"Whisper has no token for the language {language!r}")
            prompt.append(token)
        if self._always or tasks & {*own} or translates:
            prompt.append(self._translate if translates else self._transcribe)
        return packed(prompt if timed else [*prompt, self._no_timestamps])

    def _language_token(self, language: str) -> Any:
        name = self._codes.get(language.lower(), language.lower())
        found = re.fullmatch(r"([a-z]{2,3})([-_].*)?", name)  # as in "pt-BR"
        return found and self._id_of(f"<|{_OTHER_CODES.get(found[1], found[1])}|>")


def at_speed(text: str, speed: float) -> str:
    """A transcript with its timestamps where they lie when the audio is played at `speed`."""

    def moved(found: re.Match[str]) -> str:
        return f"<|{round(float(found[1]) / speed * 50) / 50:.2f}|>"

    return _TIMESTAMP.sub(moved, text) if speed != 1 else text


def are_whispers(labels: bytes) -> bool:
    """Whether labels have the form of Whisper's: a function does not name its tokenizer."""
    ids = unpacked(labels)
    return len(ids) > 1 and ids[-1] in _ENDS and ids[-1] < ids[0]


def without_start(labels: bytes) -> bytes:
    """The labels without Whisper's start token, if they begin with it and a prompt."""
    ids = unpacked(labels)
    if len(ids) < 3 or ids[0] - 1 not in _ENDS:
        return labels
    has_prompt = ids[0] < ids[1] and max(ids[1:4]) >= ids[0] + 100  # a task, or what follows those
    return labels[8:] if has_prompt else labels
