"""`sf.text`, `sf.chats` and `sf.pairs`: `prepare` into the cache, and the corpus that it makes."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shardfeed import prepare
from shardfeed._errors import ConfigError, ShardfeedError
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.opening import tokens
from shardfeed.discovery import Inputs
from shardfeed.formats.metadata import NAME
from shardfeed.formats.tokenizers import open_tokenizer
from shardfeed.prepare._pipeline import CACHE, Summary
from shardfeed.storage.paths import StorageOptions, resolve

_PROSE = re.compile(r"(?=.*\s)[^/*{]+")  # no folder, URL or pattern


def text(inputs: Inputs, *, tokenizer: Any = None, **options: Any) -> Corpus:
    """Tokenize documents into the cache, unless that is done already, and open them.

    One process of a node does the work while the others wait. If it is stopped, the next call goes
    on from there.

    Args:
        inputs: Files, folders, patterns or URLs; or a `datasets.Dataset`, a `DatasetDict`, an Arrow
            table or a list of dicts.
        tokenizer: A name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer.
        options: Those of `sf.prepare.text`, such as `split`, `column` and `keep`.
    """
    first = next(iter(inputs), None) if isinstance(inputs, Sequence) else None
    if isinstance(first, str) and _PROSE.fullmatch(first) and not os.path.exists(first):
        raise ConfigError('A string is read as a path. Pass texts as a column: {"text": texts}.')
    return tokens(_prepared(prepare.text, inputs, tokenizer, options))


def chats(inputs: Inputs, *, tokenizer: Any, **options: Any) -> Corpus:
    """As `sf.text`, for conversations. Only the assistant's turns are scored.

    Args:
        options: Those of `sf.prepare.chat`, such as `split`, `template` and `train_on`.
    """
    return tokens(_prepared(prepare.chat, inputs, tokenizer, options))


def pairs(
    inputs: Inputs, *, tokenizer: Any = None, vocab_size: int | None = None, **options: Any
) -> Corpus:
    """As `sf.text`, for preference pairs. Each is one sample of `rows` or `pack`.

    It also opens a folder from `sf.prepare.pairs` and, without a tokenizer, tables with TRL's
    tokenized columns. Those take the options of `sf.tokens`.

    Args:
        vocab_size: Makes an id outside `range(vocab_size)` an error when it is read.
        options: Those of `sf.prepare.pairs`, such as `split`, `template` and `keep`.
    """
    if are_raw_pairs(inputs, tokenizer, options.get("storage_options")):
        return tokens(_prepared(prepare.pairs, inputs, tokenizer, options), vocab_size=vocab_size)
    remedy = "To tokenize pairs, pass tokenizer= and the raw data."
    for name in sorted(options.keys() - inspect.signature(tokens).parameters.keys()):
        raise ConfigError(f"{name}= has no effect on pairs that are tokenized already. {remedy}")
    try:
        corpus = tokens(inputs, vocab_size=vocab_size, **options)
    except ShardfeedError as error:
        error.args = (f"{error} If these pairs are text, pass tokenizer=.",)
        raise
    if not corpus._stream.paired:
        raise ConfigError(f"{corpus._stream} holds tokens, but no pairs. {remedy}")
    own = None if tokenizer is None else corpus._stream.tokenizer
    if own and (difference := own.differs(given := open_tokenizer(tokenizer).record)):
        raise ConfigError(f"The pairs were prepared with {own}, not {given}: {difference}.")
    return corpus


def are_raw_pairs(inputs: Any, tokenizer: Any, storage_options: StorageOptions | None) -> bool:
    """Whether `sf.pairs` prepares them, and does not open them where they lie."""
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    if tokenizer is None or not isinstance(first, str | os.PathLike):
        return tokenizer is not None
    store, path = resolve(first, storage_options)
    return store.stat(f"{path}/{NAME}") is None


def _prepared(
    convert: Callable[..., Summary], inputs: Inputs, tokenizer: Any, options: dict[str, Any]
) -> Path | str:
    if "out" in options:
        raise ConfigError(f"To write shards into a folder, use sf.prepare.{convert.__name__}.")
    return convert(inputs, tokenizer=tokenizer, out=CACHE, **options).folder
