"""Loads a tokenizer, finds its end token, and encodes parts of the input in the workers."""

import functools
import json
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardfeed._checks import import_extra, integer
from shardfeed._errors import ConfigError, warn
from shardfeed.prepare._documents import Records
from shardfeed.prepare._pipeline import Result

LARGEST_ID = 2**31 - 1

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]")
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
_LONG = 1 << 19  # characters; the library needs some hundred bytes of memory for each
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


class Encoded(NamedTuple):
    tokens: np.ndarray
    ends: np.ndarray  # the offsets in `tokens` at which documents end
    empty: int  # documents that gave no token, and were left out
    inner_ends: int  # end tokens that the text itself spelt out


@dataclass(frozen=True)
class Encoder:
    name: str
    definition: str  # the content of a tokenizer.json
    eos: int
    bos: int | None
    vocab_size: int

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_tokenizer"}

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return _parsed(self.definition)

    def __call__(self, parts: list[Records | Passage | str]) -> list[Result]:
        """The workers' function. A string is a bad record that is already known."""
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        results = []
        for part in parts:
            if isinstance(part, Records):
                texts, bad = part.texts()
                passages = [one for text in texts for one in self.passages([text], _LONG)]
                results.append(Result(self._encode(passages), bad))
            else:
                results.append(
                    Result(None, [part]) if isinstance(part, str) else Result(self._encode([part]))
                )
        return results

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

    def _cut(self, text: str, start: int, at: int, before: str) -> int | None:
        """A place from `at` on where the tokenizer, seeing both sides, ends a token anyway."""
        for match, _ in zip(_CUTS.finditer(text, at, at + _CONTEXT), range(16), strict=False):
            cut = match.start()
            left = _context(text, start, cut, before)
            ids = self._ids(left)
            if ids and self._ids(left + text[cut : cut + _CONTEXT])[: len(ids)] == ids:
                return cut
        return None

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _encode(self, passages: Sequence[Passage]) -> Encoded:
        # The fast variant, from tokenizers 0.20, leaves out the offsets of the characters.
        encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)
        try:
            encodings = encode([p.before + p.text for p in passages], add_special_tokens=False)
        except Exception as error:  # the library raises no narrower class
            raise ConfigError(
                f"The tokenizer {self.name} cannot encode the text: {error}"
            ) from None
        tokens = array("I")  # takes lists of ints faster than NumPy does
        ends, empty, added = [], 0, 0
        for passage, encoding in zip(passages, encodings, strict=True):
            ids = encoding.ids
            if passage.before:
                del ids[: len(self._ids(passage.before))]
            elif not ids:
                empty += 1
                continue
            elif self.bos is not None:
                tokens.append(self.bos)
                added += self.bos == self.eos
            tokens.fromlist(ids)
            if passage.ends:
                tokens.append(self.eos)
                ends.append(len(tokens))
        dtype = np.uint16 if self.vocab_size <= 1 << 16 else np.uint32
        stored = np.frombuffer(tokens, np.uintc).astype(dtype)
        inner_ends = int(np.count_nonzero(stored == self.eos)) - len(ends) - added
        return Encoded(stored, np.array(ends, np.int64), empty, inner_ends)


def _context(text: str, start: int, cut: int, before: str) -> str:
    return (before + text[max(start, cut - _CONTEXT) : cut])[-_CONTEXT:]


def load_encoder(tokenizer: Any, eos: int | str | None, bos: int | str | None) -> Encoder:
    import_extra("tokenizers", "text")
    configs: Iterator[Path] = iter(())
    if isinstance(tokenizer, str | os.PathLike):
        name, path, configs = _locate(os.fspath(tokenizer))
        definition, parsed = _read(path)
    elif hasattr(backend := getattr(tokenizer, "backend_tokenizer", tokenizer), "to_str"):
        name = getattr(tokenizer, "name_or_path", "") or "unnamed"
        parsed = _parsed(definition := backend.to_str())
        eos = getattr(tokenizer, "eos_token", None) if eos is None else eos
    else:
        raise ConfigError(
            "tokenizer must be a hub name, the path of a tokenizer.json, or a tokenizer of the "
            f"tokenizers or transformers library, not {type(tokenizer).__name__}."
        )
    size = max(parsed.get_vocab().values(), default=0) + 1  # ids may have gaps
    end = _id("eos", _end_token(name, parsed, configs) if eos is None else eos, parsed, size)
    begin = None if bos is None else _id("bos", bos, parsed, size)
    size = integer("The vocabulary's size", max(size, end + 1, (begin or 0) + 1), 1, LARGEST_ID + 1)
    encoder = Encoder(name, definition, end, begin, size)
    vars(encoder)["_tokenizer"] = parsed
    return encoder


def load_tokenizer(given: str) -> Any:
    """The tokenizer of a hub name, of a tokenizer.json, or of a folder that holds one."""
    import_extra("tokenizers", "text")
    return _read(_locate(given)[1])[1]


def _read(path: Path) -> tuple[str, Any]:
    try:
        definition = path.read_text(encoding="utf-8-sig")
        return definition, _parsed(definition)
    except Exception as error:
        raise ConfigError(
            f"{path} is not a tokenizer.json of the tokenizers library ({error}). A "
            "transformers tokenizer's save_pretrained() writes one."
        ) from None


def _parsed(definition: str) -> Any:
    tokenizer = import_extra("tokenizers", "text").Tokenizer.from_str(definition)
    # A tokenizer.json may be set up for fine-tuning: it would cut documents, or draw at random.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def _locate(given: str) -> tuple[str, Path, Iterator[Path]]:
    """The name to record, the tokenizer.json, and the files that may name its end token."""
    path = Path(given).expanduser()
    if path.exists():
        name = Path(os.path.abspath(path)).name
        path = path / "tokenizer.json" if path.is_dir() else path
        return name, path, (path.with_name(n) for n in _CONFIGS if path.with_name(n).is_file())
    if given.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given):
        raise ConfigError(f"The tokenizer {given} does not exist. Check the path.")
    hub = import_extra("huggingface_hub", "text")

    def configs() -> Iterator[Path]:
        for name in _CONFIGS:
            try:
                yield Path(hub.hf_hub_download(given, name))
            except hub.utils.EntryNotFoundError:
                continue

    try:
        return given, Path(hub.hf_hub_download(given, "tokenizer.json")), configs()
    except Exception as error:  # which classes depends on the hub's HTTP client
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{given!r} is no file here, and its tokenizer.json cannot be fetched from the Hugging "
            f"Face Hub ({cause}). Check the name, set HF_TOKEN for a gated model, or give a path."
        ) from error


def _end_token(name: str, tokenizer: Any, configs: Iterable[Path]) -> str:
    for path in configs:
        try:
            token = json.loads(path.read_bytes()).get("eos_token")
        except (ValueError, AttributeError) as error:
            raise ConfigError(f"{path} is damaged. Restore it, or pass --eos.") from error
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and tokenizer.token_to_id(token) is not None:
            return token
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    usual = [token for token in _END_TOKENS if token in added]
    usual = usual or [token for token in _END_TOKENS if tokenizer.token_to_id(token) is not None]
    if len(usual) != 1:
        listed = ", ".join(map(repr, (usual or added)[:12])) or "none"
        raise ConfigError(
            f"Cannot tell which token of {name} ends a document. Name it, or its id, with --eos "
            f"(eos=). Its special tokens are {listed}."
        )
    return usual[0]


def _id(role: str, token: int | str, tokenizer: Any, size: int) -> int:
    if not isinstance(token, str):
        number = integer(role, token, 0, LARGEST_ID)
        if number >= size:
            warn(f"{role} {number} lies beyond the tokenizer's {size:,} ids. The model needs room.")
        return number
    found = tokenizer.token_to_id(token)
    if found is None:
        raise ConfigError(f"{role} {token!r} is not one token of the vocabulary. Give its id.")
    return int(found)
