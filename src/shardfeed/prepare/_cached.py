"""`sf.text`, `sf.chats` and `sf.pairs`: `prepare` into the cache, and the corpus that it makes."""

from collections.abc import Callable
from typing import Any

from shardfeed import prepare
from shardfeed._errors import ConfigError
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.opening import tokens
from shardfeed.discovery import Inputs
from shardfeed.prepare._pipeline import CACHE, Summary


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
    return _prepared(prepare.text, inputs, tokenizer, options)


def chats(inputs: Inputs, *, tokenizer: Any, **options: Any) -> Corpus:
    """As `sf.text`, for conversations. Only the assistant's turns are scored.

    Args:
        options: Those of `sf.prepare.chat`, such as `split`, `template` and `train_on`.
    """
    return _prepared(prepare.chat, inputs, tokenizer, options)


def _prepared(
    convert: Callable[..., Summary], inputs: Inputs, tokenizer: Any, options: dict[str, Any]
) -> Corpus:
    if "out" in options:
        raise ConfigError(f"To write shards into a folder, use sf.prepare.{convert.__name__}.")
    return tokens(convert(inputs, tokenizer=tokenizer, out=CACHE, **options).folder)
