"""Whisper's labels: the prompt before a transcript, and the timestamps in it."""

import contextlib
import functools
import importlib
import itertools
import re
import sys
from collections.abc import Sequence
from typing import Any, Literal

from shardfeed.datasets.speech.encoding import TranscriptEncoder, packed, unpacked
from shardfeed.formats.speech.table import UNKNOWN

MOST_LABELS = 448  # the positions of its decoder
MOST_FRAMES = 3000  # that its timestamps reach

_ENDS = (50256, 50257)  # of its two vocabularies; the start token is the next id
_MARKS = ("endoftext", "startoftranscript", "transcribe", "notimestamps", "translate")
_OTHER_CODES = {"nb": "no", "jv": "jw", "iw": "he", "fil": "tl", "cmn": "zh"}  # Whisper's are older
_UNSPACED = {  # the languages that put no space between words
    *("zh", "yue", "ja", "th", "lo", "my", "km", "bo"),
    *("chinese", "mandarin", "cantonese", "japanese", "thai", "lao", "burmese", "khmer", "tibetan"),
}
_TIMESTAMP = re.compile(r"<\|(\d+\.\d+)\|>")

PromptRule = Literal["always", "known"] | None


class WhisperPrompt:
    """Makes the tokens before a transcript agree with its row: language, task and timestamps.

    A row gets those of the language and the task that the tokenizer puts there. It gets both under
    the `rule` "always", and under "known" if its language has a token. The start token is left out,
    as the model adds it when it shifts labels.
    """

    def __init__(self, encoder: TranscriptEncoder, rule: PromptRule, marks: Sequence[Any]) -> None:
        """`marks` are the ids of `_MARKS`."""
        self._id_of, self._rule = encoder.special_id, rule
        self._end, self._start, self._transcribe, self._no_timestamps, self._translate = marks
        self._prompts: dict[tuple[bytes, str, str, bool], bytes] = {}

    @classmethod
    def of(cls, encoder: TranscriptEncoder, rule: PromptRule) -> "WhisperPrompt | None":
        """None unless the tokenizer is Whisper's."""
        marks = [encoder.special_id(f"<|{name}|>") for name in _MARKS]
        if rule == "known" and marks[0] == _ENDS[0]:  # the English models take neither token
            rule = None
        return None if None in marks[:-1] else cls(encoder, rule, marks)

    @classmethod
    def behind(cls, encoder: TranscriptEncoder, empty: bytes) -> "WhisperPrompt | None":
        """For a function whose labels for an empty text are `empty`: a prompt, and the end."""
        *_, last, end = unpacked(empty)
        # Between those two lie the start token, 99 or 100 languages and 5 other marks.
        marks = end, end + 1, last - 4, last, last - 5
        return cls(encoder, None, marks) if last - end in (106, 107) else None

    def completed(self, labels: bytes, text: str, language: str, task: str) -> bytes:
        """The tokenizer's labels for `text`, with the row's prompt in place of their own."""
        ids, start, last = unpacked(labels), self._start, self._no_timestamps
        first = 0
        while first < len(ids) and start <= ids[first] <= last:  # as all a prompt's tokens are
            first += 1
        if not first and not self._rule:
            return labels
        times = _TIMESTAMP.findall(text) if "<|" in text else []
        if len(times) and len(times) > sum(token > last for token in ids):
            raise LookupError("a timestamp is none of its tokens, <|0.00|> to <|30.00|> by 0.02 s")
        key = labels[: 8 * first], language, task, bool(times)
        if (prompt := self._prompts.get(key)) is None:
            prompt = self._prompts[key] = self._prompt([*ids[:first]], *key[1:])
        lacks_end = self._rule and (first == len(ids) or ids[-1] != self._end)
        return prompt + labels[8 * first :] + (packed([self._end]) if lacks_end else b"")

    def lacks(self, language: str) -> bool:
        """Whether rows in this language may have no prompt."""
        return self._rule == "always" and self._language_token(language) is None

    def _prompt(self, own: list[int], language: str, task: str, timed: bool) -> bytes:
        """`own` is what the tokenizer put before the text."""
        if task not in ("", "transcribe", "translate"):
            raise LookupError(f"Whisper translates only into English, and its task is {task!r}")
        translates = task == "translate" if task else self._translate in own
        tasks = {self._transcribe, self._translate}
        languages = [one for one in own if one not in {self._start, self._no_timestamps, *tasks}]
        prompt, complete = [], self._is_complete(language)
        if complete or languages or translates:
            token = self._language_token(language)
            # The English of a translation is the text's language, and Whisper takes the speech's.
            unsaid = language == UNKNOWN or (translates and token == self._id_of("<|en|>"))
            if languages and (unsaid or (token is None and not complete)):
                token = languages[-1]
            if token is None:
                raise LookupError(f"Whisper has no token for the language {language!r}")
            prompt.append(token)
        if complete or tasks & {*own} or translates:
            prompt.append(self._translate if translates else self._transcribe)
        return packed(prompt if timed else [*prompt, self._no_timestamps])

    def _is_complete(self, language: str) -> bool:
        return self._rule == "always" or bool(self._rule and self._language_token(language))

    def _language_token(self, language: str) -> Any:
        code = language_code(language)
        return self._id_of(f"<|{_OTHER_CODES.get(code, code)}|>") if len(code) in (2, 3) else None


def language_code(language: str) -> str:
    """As in "pt" for "pt-BR". Names such as FLEURS's "Portuguese" need Whisper's table of them."""
    name = language.lower()
    if found := re.fullmatch(r"([a-z]{2,3})([-_].*)?", name):
        return found[1] if name != "lao" else "lo"
    for module in "transformers.models.whisper.tokenization_whisper", "whisper.tokenizer":
        if name != UNKNOWN and module.partition(".")[0] in sys.modules:
            with contextlib.suppress(ImportError):
                return str(importlib.import_module(module).TO_LANGUAGE_CODE.get(name, name))
    return name


@functools.cache
def space_of(language: str) -> str:
    """What stands between two sentences. The plan of `pack` depends on it."""
    code = re.split("[-_ ]", language.lower())[0]
    return "" if _OTHER_CODES.get(code, code) in _UNSPACED else " "


def moved(text: str, start: float = 0, speed: float = 1) -> str:
    """A transcript with its timestamps as they are when it is played at `speed` from `start` on."""
    return _TIMESTAMP.sub(lambda found: _timestamp(start + float(found[1]) / speed), text)


def timed(texts: Sequence[str], space: str, edges: Sequence[float]) -> str:
    """Transcripts that lie between `edges`, each between timestamps unless it has its own."""
    return "".join(
        moved(text, start)
        if _TIMESTAMP.search(text)
        else _timestamp(start) + space + text + _timestamp(end)
        for text, (start, end) in zip(texts, itertools.pairwise(edges), strict=True)
    )


def spoils_timestamps(before: str, after: str, are_needed: bool) -> bool:
    """Whether a change to a transcript loses timestamps that are needed, or leaves their digits."""
    (old, had), (new, has) = (_TIMESTAMP.subn("", text) for text in (before, after))
    return has < had and (are_needed or sum(map(str.isdigit, new)) > sum(map(str.isdigit, old)))


def _timestamp(seconds: float) -> str:
    return f"<|{round(seconds * 50) / 50:.2f}|>"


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
