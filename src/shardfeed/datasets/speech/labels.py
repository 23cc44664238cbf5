"""From transcripts to labels: Whisper's prompt, the limit on their length, and their checks."""

import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.batches import IGNORED
from shardfeed.datasets.speech.encoding import TranscriptEncoder, packed
from shardfeed.datasets.user_code import Failure, failure
from shardfeed.formats.speech.arrays import spread
from shardfeed.formats.speech.table import UNKNOWN, UtteranceTable
from shardfeed.storage.cache import digest

WHISPER_TOKENS = 448  # the positions of its decoder
SAMPLE = 256  # transcripts by which a tokenizer is known and checked

_WHISPER_MARKS = ("endoftext", "startoftranscript", "transcribe", "notimestamps")
_WHISPER_ENDS = (50256, 50257)  # of its two vocabularies; the start token is the next id
_WHISPER_STARTS = {packed([end + 1], "A token") for end in _WHISPER_ENDS}
_OTHER_CODES = {"nb": "no", "jv": "jw", "iw": "he", "fil": "tl", "cmn": "zh"}  # Whisper's are older
_SPELT_UNKNOWN = re.compile(r"<unk>|\[unk\]", re.IGNORECASE)
_PROBES = ["", "THE the", "\U0001d011", "\U00013012\U00013013"]  # the last two are in no vocabulary
_TIMESTAMP = re.compile(r"<\|(\d+\.\d+)\|>")


class Transcripts(NamedTuple):
    """What labels are made from. Each list has one entry per utterance."""

    texts: list[str]
    languages: list[str]
    tasks: list[str]  # as `UtteranceTable.tasks` gives them

    @classmethod
    def of(cls, table: UtteranceTable, rows: np.ndarray) -> "Transcripts":
        return cls(table.transcripts.take(rows), table.languages_of(rows), table.tasks(rows))


class Labeler:
    """Makes labels, as int64 bytes, and keeps count of those that are too long to be scored."""

    def __init__(
        self, tokenizer: Any, prompt: bool, max_tokens: int | None, truncate: bool
    ) -> None:
        self.encoder = TranscriptEncoder(tokenizer)
        self.whisper = WhisperPrompt.of(self.encoder, prompt)
        self.max_tokens = max_tokens or (WHISPER_TOKENS if self.whisper else None)
        self.unscored: set[int] = set()  # rows of the corpus
        self._truncate = truncate
        self._fingerprints: dict[str, str | None] = {}  # by the table's digest
        self._probed: dict[str, int | None] = {}  # the unknown token, by language
        self._turn = threading.Lock()  # so that a tokenizer need not be thread-safe

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_turn"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turn=threading.Lock())

    def encode(
        self, said: Transcripts, id_of: Callable[[int], str], fast: bool
    ) -> tuple[list[bytes | None], dict[int, Failure]]:
        """Each text's labels, or None if it has too many or failed; and the failures, by number.

        `fast` allows the fast engine, which takes some memory.
        """
        labels, errors = self.unlimited(said, fast)
        unknown = self.count_unknown(labels, said)
        for number in np.flatnonzero(unknown).tolist():
            if 2 * unknown[number] > len(labels[number]) // 8:
                errors[number] = LookupError(
                    f"its vocabulary lacks most of {said.texts[number][:60]!r}, whose labels would "
                    "be the unknown token"
                )
        failures = {
            number: failure(
                error,
                f"The tokenizer, on the utterance {id_of(number)!r} in language "
                f"{said.languages[number]!r},",
            )
            for number, error in errors.items()
        }
        if errors or max(map(len, labels)) > 8 * (self.max_tokens or WHISPER_TOKENS):
            kept = [None if n in errors else self.limited(ids) for n, ids in enumerate(labels)]
            return kept, failures
        return labels, failures  # type: ignore[return-value]

    def unlimited(
        self, said: Transcripts, fast: bool = False
    ) -> tuple[list[bytes], dict[int, Exception]]:
        """Each text's labels, whatever `max_tokens`; and the tokenizer's errors, by number."""
        with self._turn:
            return self._attempt(said, fast)

    def limited(self, labels: bytes) -> bytes | None:
        """The labels under `max_tokens`, which counts the scored ones: whole, cut, or None."""
        ids = np.frombuffer(labels, np.int64)
        most = self.max_tokens or (WHISPER_TOKENS if _are_whispers(ids) else len(ids))
        if len(ids) <= most or len(scored := np.flatnonzero(ids != IGNORED)) <= most:
            return labels
        return labels[: 8 * scored[most]] if self._truncate else None

    def counts(self, table: UtteranceTable, rows: np.ndarray) -> np.ndarray:
        """How many labels each row has, whatever `max_tokens`; -1 where the tokenizer fails."""
        labels, errors = self.unlimited(Transcripts.of(table, rows), fast=True)
        counts = np.array([*map(len, labels)], np.int64) // 8
        counts[[*errors]] = -1
        return counts

    def count_unknown(self, labels: Sequence[bytes], said: Transcripts) -> np.ndarray:
        """How often each text's labels hold the unknown token, unless the text spells it out.

        If the tokenizer does not name that token, only labels with long runs of one id are counted.
        """
        flat = np.frombuffer(b"".join(labels), np.int64)
        lengths = np.array([*map(len, labels)]) // 8
        rows, named = np.repeat(np.arange(len(labels)), lengths), self.encoder.unknown_id
        if named is None:
            repeats = rows[1:][(flat[1:] == flat[:-1]) & (rows[1:] == rows[:-1])]
            suspects = np.flatnonzero(3 * np.bincount(repeats, minlength=len(labels)) > lengths)
        else:
            suspects = np.unique(rows[flat == named])
        counts = np.zeros(len(labels), np.int64)
        for row in suspects.tolist():
            token = self._probe(said.languages[row]) if named is None else named
            found = memoryview(labels[row]).cast("q").tolist().count(token)  # type: ignore[arg-type]
            counts[row] = max(0, found - len(_SPELT_UNKNOWN.findall(said.texts[row])))
        return counts

    def fingerprint(self, table: UtteranceTable) -> str | None:
        """A digest of the labels of a sample of rows; None if they vary, as under BPE dropout."""
        if table.digest not in self._fingerprints:
            said = Transcripts.of(table, spread(len(table), SAMPLE))
            labels, again = (self.unlimited(said)[0] for _ in range(2))
            known = digest([ids.hex() for ids in labels])[:16] if labels == again else None
            self._fingerprints[table.digest] = known
        return self._fingerprints[table.digest]

    def count_unscored(self, row: int, name: str) -> None:
        if not self.unscored:
            warn(
                f"The transcript of {name!r} has more than max_tokens="
                f"{self.max_tokens or WHISPER_TOKENS} tokens, so its row is not scored: its labels "
                "are -100, and `scored` is false. The dataset's `unscored` counts such rows."
            )
        self.unscored.add(row)

    def _probe(self, language: str) -> int | None:
        """The id that characters of no vocabulary get, if it is the same for all of them."""
        if language not in self._probed:
            said = Transcripts(_PROBES, [language] * len(_PROBES), [""] * len(_PROBES))
            frame, *others = (memoryview(ids).cast("q") for ids in self.unlimited(said)[0])
            words, one, two = ([token for token in ids if token not in frame] for ids in others)
            is_unknown = one and {*one} == {*two} and {*words} - {one[-1]}
            self._probed[language] = one[-1] if is_unknown else None
        return self._probed[language]

    def _attempt(self, said: Transcripts, fast: bool) -> tuple[list[bytes], dict[int, Exception]]:
        try:
            labels = self.encoder.encode(said.texts, said.languages, fast)
            if self.whisper:
                return [*map(self.whisper.completed, labels, *said)], {}
            return [*map(without_start, labels)], {}
        except ConfigError:  # the tokenizer is at fault, and not a row
            raise
        except Exception as error:
            if len(said.texts) == 1:
                return [b""], {0: error}
        # Once more, one at a time, to learn which it was.
        alone = (
            Transcripts([text], [code], [task]) for text, code, task in zip(*said, strict=True)
        )
        results = [self._attempt(one, fast=False) for one in alone]
        errors = {number: failed[0] for number, (_, failed) in enumerate(results) if failed}
        return [ids for [ids], _ in results], errors


class WhisperPrompt:
    """Makes the tokens before a transcript agree with its row: language, task and timestamps.

    With `always`, each row gets a language and a task. Otherwise it gets those of the two that the
    tokenizer puts there. The start token is left out, as the model adds it when it shifts labels.
    """

    def __init__(self, encoder: TranscriptEncoder, marks: Sequence[int], always: bool) -> None:
        self._id_of, self._always = encoder.special_id, always
        self._end, self._start, self._transcribe, self._no_timestamps = marks
        self._translate = self._id_of("<|translate|>")
        self._packed_end = packed([self._end], "The end token")
        # Corpora such as FLEURS say "English". Whisper's tokenizers have a table of such names.
        module = sys.modules.get(type(encoder.owner).__module__)
        self._codes: dict[str, str] = getattr(module, "TO_LANGUAGE_CODE", {})
        self._prompts: dict[tuple[bytes, str, str, bool], bytes] = {}

    @classmethod
    def of(cls, encoder: TranscriptEncoder, always: bool) -> "WhisperPrompt | None":
        """None unless the tokenizer is Whisper's."""
        marks = [encoder.special_id(f"<|{name}|>") for name in _WHISPER_MARKS]
        if None not in marks:
            return cls(encoder, marks, always)
        if always:
            raise ConfigError(
                'prompt="whisper" needs the tokenizer of Whisper itself, which has <|transcribe|>, '
                f"and not {repr(encoder.tokenizer)[:60]}. Pass that object, or leave prompt out."
            )
        return None

    def completed(self, labels: bytes, text: str, language: str, task: str) -> bytes:
        """The tokenizer's labels for `text`, with the row's prompt in place of their own."""
        ids, start, last = memoryview(labels).cast("q"), self._start, self._no_timestamps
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
            prompt = self._prompts[key] = self._prompt(ids[:first].tolist(), *key[1:])
        lacks_end = self._always and (first == len(ids) or ids[-1] != self._end)
        return prompt + labels[8 * first :] + self._packed_end * lacks_end

    def _prompt(self, own: list[int], language: str, task: str, timed: bool) -> bytes:
        """`own` is what the tokenizer put before the text."""
        if task not in ("", "transcribe", "translate"):
            raise LookupError(f"Whisper translates only into English, and its task is {task!r}")
        translates = task == "translate" if task else self._translate in own
        tasks = {self._transcribe, self._translate}
        own_languages = [
            one for one in own if one not in {self._start, self._no_timestamps, *tasks}
        ]
        prompt = []
        if self._always or own_languages or translates:
            token = self._language_token(language)
            # The English of a translation is the text's language, and Whisper takes the speech's.
            unsaid = language == UNKNOWN or (translates and token == self._id_of("<|en|>"))
            if own_languages and (unsaid or (token is None and not self._always)):
                token = own_languages[-1]
            if token is None:
                raise LookupError(f"Whisper has no token for the language {language!r}")
            prompt.append(token)
        if self._always or tasks & {*own} or translates:
            prompt.append(self._translate if translates else self._transcribe)
        return packed(prompt if timed else [*prompt, self._no_timestamps], "The prompt")

    def lacks(self, language: str) -> bool:
        """Whether rows in this language may have no prompt."""
        return self._always and self._language_token(language) is None

    def _language_token(self, language: str) -> Any:
        name = self._codes.get(language.lower(), language.lower())
        found = re.fullmatch(r"([a-z]{2,3})([-_].*)?", name)  # as in "pt-BR"
        return found and self._id_of(f"<|{_OTHER_CODES.get(found[1], found[1])}|>")


def at_speed(text: str, speed: float) -> str:
    """A transcript with Whisper's timestamps where they lie when the audio is played at `speed`."""

    def moved(found: re.Match[str]) -> str:
        return f"<|{round(float(found[1]) / speed * 50) / 50:.2f}|>"

    return _TIMESTAMP.sub(moved, text) if speed != 1 else text


def _are_whispers(ids: Any) -> bool:
    """Whether labels have the form of Whisper's: a function does not name its tokenizer."""
    return len(ids) > 2 and ids[-1] in _WHISPER_ENDS and ids[-1] < ids[0]


def without_start(labels: bytes) -> bytes:
    """The labels without Whisper's start token, if they are Whisper's and begin with it."""
    if labels[:8] not in _WHISPER_STARTS:
        return labels
    ids = memoryview(labels).cast("q")
    return labels[8:] if _are_whispers(ids) and ids[-1] + 1 == ids[0] < ids[1] else labels
