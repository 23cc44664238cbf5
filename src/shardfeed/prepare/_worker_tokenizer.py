"""The tokenizer as workers use it: with the fast engine where there is one, on text of any size."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.formats.engines import EngineSetup, FastEngine, engine_setup, reference_name
from shardfeed.formats.tokenizers import LoadedTokenizer, parse_tokenizer

_CONTEXT = 1024  # characters that are looked at on each side of a cut
_CUTS = re.compile(r"(?<=\S)\s|(?<=\n)\S|(?<=\w)[^\w\s]")


class Passage(NamedTuple):
    """A document, or a stretch of one that is too long to encode at once."""

    text: str
    before: str  # the text that precedes it, whose last token ends exactly there
    ends: bool
    path: str = ""

    def __str__(self) -> str:
        return self.path


@dataclass(eq=False)
class WorkerTokenizer:
    """A tokenizer that is pickled as its definition, and loaded when it is first used."""

    name: str
    definition: bytes  # the content of a tokenizer.json
    setup: EngineSetup | None = None

    @classmethod
    def of(cls, loaded: LoadedTokenizer, fast: bool, offsets: bool = False) -> "WorkerTokenizer":
        """With the fast engine if `fast` allows it, and it can give what is asked of it."""
        setup = engine_setup(loaded.definition, loaded.parsed) if fast else None
        is_enough = setup and (setup.has_offsets or not offsets)
        tokenizer = cls(loaded.name, loaded.definition, setup if is_enough else None)
        tokenizer.reference = loaded.parsed
        return tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (self.name, self.definition, self.setup)

    @functools.cached_property
    def reference(self) -> Any:
        return parse_tokenizer(self.definition)

    @functools.cached_property
    def engine(self) -> FastEngine | None:
        return FastEngine(self.setup, self.reference) if self.setup else None

    @property
    def engine_name(self) -> str:
        return self.setup.name if self.setup else reference_name()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self.engine:
            return self.engine.encode(texts)
        return [np.array(one.ids, np.uint32) for one in self._encodings(texts, offsets=False)]

    def encode_inside(self, text: str, as_text: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """`encode_with_offsets` for a stretch of a text. `as_text` finds no added token."""
        tokenizer = self._bare if as_text else self.reference
        # After a newline, as some tokenizers put a space before a text's first word.
        lead, both, alone = (
            tokenizer.encode(one, add_special_tokens=False) for one in ("\n", "\n" + text, text)
        )
        start = len(lead.ids)
        encoding, start, shift = (both, start, 1) if both.ids[:start] == lead.ids else (alone, 0, 0)
        offsets = np.array(encoding.offsets[start:], int).reshape(-1, 2) - shift
        return np.array(encoding.ids[start:], np.uint32), offsets

    @functools.cached_property
    def _bare(self) -> Any:
        bare = type(self.reference)(self.reference.model)
        for step in ("normalizer", "pre_tokenizer"):
            if (given := getattr(self.reference, step)) is not None:
                setattr(bare, step, given)
        return bare

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and a row for each with its first character and the one after its last."""
        if self.engine and (found := self.engine.encode_with_offsets(text)):
            return found
        [encoding] = self._encodings([text], offsets=True)
        return np.array(encoding.ids, np.uint32), np.array(encoding.offsets, int).reshape(-1, 2)

    def _encodings(self, texts: Sequence[str], offsets: bool) -> list[Any]:
        encode = self.reference.encode_batch if offsets else self.reference.encode_batch_fast
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:  # the library raises no narrower class
            raise ConfigError(
                f"The tokenizer {self.name} cannot encode the text: {error}"
            ) from None

    def passages(self, pieces: Iterable[str], size: int) -> Iterator[Passage]:
        """One document in passages of about `size` characters, which give the same tokens."""
        before, text, start, at = "", "", 0, size
        for piece in pieces:
            text, at, start = text[start:] + piece, at - start, 0
            while len(text) >= at + 2 * _CONTEXT:
                cut = self._cut(text, start, at, before)
                if cut is None:
                    at += size
                    continue
                yield Passage(text[start:cut], before, ends=False)
                before, start, at = _context(text, start, cut, before), cut, cut + size
        yield Passage(text[start:], before, ends=True)

    def encode_passage(self, passage: Passage) -> np.ndarray:
        ids, context = self.encode([passage.before + passage.text, passage.before])
        return ids[len(context) :] if passage.before else ids

    def _cut(self, text: str, start: int, at: int, before: str) -> int | None:
        """A place from `at` on where the tokenizer, seeing both sides, ends a token anyway."""
        for match, _ in zip(_CUTS.finditer(text, at, at + _CONTEXT), range(16), strict=False):
            cut = match.start()
            left = _context(text, start, cut, before)
            ids, both = self.encode([left, left + text[cut : cut + _CONTEXT]])
            if len(ids) and np.array_equal(both[: len(ids)], ids):
                return cut
        return None


def _in_worker(name: str, definition: bytes, setup: EngineSetup | None) -> WorkerTokenizer:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each worker has one core
    return WorkerTokenizer(name, definition, setup)


def _context(text: str, start: int, cut: int, before: str) -> str:
    return (before + text[max(start, cut - _CONTEXT) : cut])[-_CONTEXT:]
