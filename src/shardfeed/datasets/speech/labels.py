"""From transcripts to labels: the limit on their length, and their checks."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError, warn
from shardfeed.datasets.batches import IGNORED
from shardfeed.datasets.speech.encoding import TranscriptEncoder, unpacked
from shardfeed.datasets.speech.processors import Processor
from shardfeed.datasets.speech.whisper import (
    MOST_LABELS,
    PromptRule,
    WhisperPrompt,
    are_whispers,
    without_start,
)
from shardfeed.datasets.user_code import Failure, failure
from shardfeed.formats.fingerprints import identify
from shardfeed.formats.speech.arrays import spread
from shardfeed.formats.speech.table import UtteranceTable
from shardfeed.storage.cache import digest

SAMPLE = 256  # transcripts by which a tokenizer is known and checked
_REPEATED = 4000  # characters of them that are tokenized twice, to see whether the labels vary

_SPELT_UNKNOWN = re.compile(r"<unk>|\[unk\]", re.IGNORECASE)
_PROBES = ["", "THE the", "\U0001d011", "\U00013012\U00013013"]  # the last two are in no vocabulary
_TURN = threading.RLock()  # so that a tokenizer, which datasets may share, need not be thread-safe

Labels = bytes | Failure | None  # a row's ids as int64; None if they are too many to be scored


class Transcripts(NamedTuple):
    """What labels are made from. Each list has one entry per utterance."""

    texts: list[str]
    languages: list[str]
    tasks: list[str]  # as `UtteranceTable.tasks` gives them

    @classmethod
    def of(cls, table: UtteranceTable, rows: np.ndarray) -> "Transcripts":
        return cls(table.transcripts.take(rows), table.languages_of(rows), table.tasks(rows))


class Labeler:
    """Makes labels, and keeps count of those that are too long to be scored."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: bool,
        max_tokens: int | None,
        too_long: str | None,
        processor: Processor | None,
    ) -> None:
        """With a processor, `tokenizer` is its own, or a function that calls that."""
        own = processor and processor.tokenizer
        self.encoder = TranscriptEncoder(tokenizer, own)
        if processor and own is not None and self.encoder.owner is not own:
            ours, theirs = identify(self.encoder.owner), identify(own)
            if theirs and (not ours or ours.vocabulary != theirs.vocabulary):
                raise processor.contradiction(f"tokenizer={ours or tokenizer}", str(theirs))
        rule: PromptRule = "always" if prompt else "known" if processor else None
        whisper = WhisperPrompt.of(self.encoder, rule)
        if prompt and not whisper:
            raise ConfigError(
                'prompt="whisper" needs the tokenizer of Whisper itself, which has <|transcribe|>, '
                f"and not {repr(tokenizer)[:60]}. Pass that object, or leave prompt out."
            )
        framing = processor.framing if processor else None
        self.prompt, self.masks_prompt = whisper or framing, bool(framing and framing.prompt_of)
        self.max_tokens = max_tokens or (MOST_LABELS if whisper else None)
        self.too_long = too_long
        self.unscored: set[int] = set()  # rows of the corpus
        self._fingerprints: dict[str, str | None] = {}  # by the table's digest
        # What a function's output has shown of its tokenizer, by language.
        self._unknown_ids: dict[str, int | None] = {}
        self._whispers: dict[str, WhisperPrompt | None] = {}

    def encode(self, said: Transcripts, names: Sequence[str], fast: bool) -> list[Labels]:
        """Each text's labels. `fast` allows the fast engine, which takes some memory."""
        encoded, errors = self.unlimited(said, fast)
        for n in self._largely_one_id(encoded):
            if 2 * self.count_unknown(encoded[n], said, n) > len(encoded[n]) // 8:
                errors[n] = LookupError(
                    f"its vocabulary lacks most of {said.texts[n][:60]!r}, whose labels would be "
                    "the unknown token"
                )
        short = 8 * (self.max_tokens or MOST_LABELS)  # bytes
        labels: list[Labels] = [ids if len(ids) <= short else self.limited(ids) for ids in encoded]
        for n, error in errors.items():
            row = f"the utterance {names[n]!r} in language {said.languages[n]!r}"
            labels[n] = failure(error, f"The tokenizer, on {row},")
        return labels

    def unlimited(
        self, said: Transcripts, fast: bool = False
    ) -> tuple[list[bytes], dict[int, Exception]]:
        """Each text's labels, whatever `max_tokens`; and the tokenizer's errors, by number."""
        try:
            with _TURN:
                labels = self.encoder.encode(said.texts, said.languages, fast)
                complete = self.prompt.completed if self.prompt else self._completed
                return [*map(complete, labels, *said)], {}
        except ConfigError:  # the tokenizer is at fault, and not a row
            raise
        except Exception as error:
            if len(said.texts) == 1:
                return [b""], {0: error}
        # Once more, one at a time, to learn which it was.
        rows = zip(*said, strict=True)
        results = [self.unlimited(Transcripts([text], [code], [task])) for text, code, task in rows]
        errors = {number: failed[0] for number, (_, failed) in enumerate(results) if failed}
        return [ids for [ids], _ in results], errors

    def limited(self, labels: bytes) -> bytes | None:
        """The labels under `max_tokens`, which counts the scored ones: whole, cut, or None."""
        most = self.max_tokens or (MOST_LABELS if are_whispers(labels) else len(labels))
        scored = np.flatnonzero(np.frombuffer(labels, np.int64) != IGNORED)
        if len(scored) <= most:
            return labels
        return labels[: 8 * scored[most]] if self.too_long == "truncate" else None

    def is_whispers(self, table: UtteranceTable) -> bool:
        """Whether the labels are Whisper's. A function shows that only by its output."""
        if self.prompt:
            return isinstance(self.prompt, WhisperPrompt)
        labels = self.unlimited(Transcripts.of(table, spread(len(table), 4)))[0]
        return any(map(are_whispers, labels))

    def limit(self, table: UtteranceTable) -> int | None:
        """The most scored labels that a row may have."""
        return self.max_tokens or (MOST_LABELS if self.is_whispers(table) else None)

    def count_unknown(self, labels: bytes, said: Transcripts, number: int) -> int:
        """How often one text's labels hold the unknown token, unless the text spells it out.

        If the tokenizer does not name that token, it is sought only where one id is frequent.
        """
        counts, token = Counter(unpacked(labels)), self.encoder.unknown_id
        if token is None and max(counts.values(), default=0) > max(2, counts.total() / 3):
            token = self._probe(said.languages[number])
        spelt = _SPELT_UNKNOWN.findall(said.texts[number])
        return 0 if token is None else max(0, counts[token] - len(spelt))

    def fingerprint(self, table: UtteranceTable) -> str | None:
        """A digest of the labels of a sample of rows; None if they vary, as under BPE dropout."""
        if table.digest not in self._fingerprints:
            said = Transcripts.of(table, spread(len(table), SAMPLE))
            few = int(np.cumsum([*map(len, said.texts)]).searchsorted(_REPEATED)) + 1
            first = Transcripts._make(column[:few] for column in said)
            labels, again = self.unlimited(said)[0], self.unlimited(first)[0]
            known = digest([ids.hex() for ids in labels])[:16] if labels[:few] == again else None
            self._fingerprints[table.digest] = known
        return self._fingerprints[table.digest]

    def count_unscored(self, row: int, name: str) -> None:
        if not self.unscored:
            warn(
                f"The transcript of {name!r} has more than max_tokens="
                f"{self.max_tokens or MOST_LABELS} tokens, so its row is not scored: its labels "
                "are -100, and `scored` is false. The dataset's `unscored` counts such rows."
            )
        self.unscored.add(row)

    def _completed(self, labels: bytes, text: str, language: str, task: str) -> bytes:
        """The labels as they are, unless a function has taken them from Whisper's tokenizer."""
        if not are_whispers(labels):
            return labels
        if language not in self._whispers:
            self._whispers[language] = None  # which stays if the function refuses an empty text
            with contextlib.suppress(Exception):
                [empty] = self.encoder.encode([""], [language], fast=False)
                self._whispers[language] = WhisperPrompt.behind(self.encoder, empty)
        if whisper := self._whispers[language]:
            return whisper.completed(labels, text, language, task)
        return without_start(labels)

    def _largely_one_id(self, labels: Sequence[bytes]) -> list[int]:
        """The rows that may be mostly the unknown token, found for all at once."""
        flat, token = np.frombuffer(b"".join(labels), np.int64), self.encoder.unknown_id
        lengths = np.array([*map(len, labels)]) // 8
        found = np.flatnonzero(flat == (np.roll(flat, 1) if token is None else token))
        counts = np.diff(found.searchsorted(np.cumsum(lengths)), prepend=0)
        return np.flatnonzero(3 * counts > lengths).tolist()

    def _probe(self, language: str) -> int | None:
        """The id that characters of no vocabulary get, if it is the same for all of them."""
        if language not in self._unknown_ids:
            said = Transcripts(_PROBES, [language] * len(_PROBES), [""] * len(_PROBES))
            frame, *others = map(unpacked, self.unlimited(said)[0])
            words, one, two = ([token for token in ids if token not in frame] for ids in others)
            is_unknown = one and {*one} == {*two} and {*words} - {one[-1]}
            self._unknown_ids[language] = one[-1] if is_unknown else None
        return self._unknown_ids[language]
