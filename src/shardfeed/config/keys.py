"""Every key of a config, by the call that it is an argument of.

The API's signatures are the one definition: an argument's annotation says how its value is read,
and its docstring entry is its help. The commands make their options from the same keys.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import numpy as np

from shardfeed import prepare
from shardfeed._checks import one_of
from shardfeed.config import values
from shardfeed.config.values import Reader, ValueOrigin
from shardfeed.datasets.mix import mix
from shardfeed.datasets.speech.dataset import Utterances, utterances
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.opening import tokens
from shardfeed.loader.loader import Loader
from shardfeed.prepare import _cached


class Key(NamedTuple):
    """One key of a config, or one option of a command."""

    read: Reader
    help: str = ""
    types: tuple[Any, ...] = ()  # that its annotation allows, with each literal as its value
    default: Any = None


Keys = dict[str, Key]

# Arguments that are written in a form which their annotation does not tell.
_WRITTEN_FORMS: dict[str, Reader] = {
    **dict.fromkeys(["features", "method", "prompt", "unit"], values.choice),
    **dict.fromkeys(["eos", "bos"], partial(values.scalar, {int, str, bool}, values.word)),
    **dict.fromkeys(["batch_size", "global_batch_size"], values.batch_size),
    **dict.fromkeys(["processor", "tokenizer"], values.tokenizer),
    "max_passes": values.passes,
    "normalize": values.normalize,
    "pad_multiple": values.multiples,
    "schedule": values.schedule,
    "size": values.amount,
    "storage_options": values.storage_options,
    "template": values.template,
    "weights": values.weights,
}


def keys_of(function: Callable[..., Any], skipped: int = 1) -> Keys:
    """A key for each argument of `function` but the first few."""
    described = (inspect.getdoc(function) or "").partition("\nArgs:\n")[2]
    helps = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", described, re.MULTILINE))
    keys = {}
    for name, parameter in [*inspect.signature(function).parameters.items()][skipped:]:
        read = _WRITTEN_FORMS.get(name) or _reader(parameter.annotation)
        text = " ".join(helps.get(name, "").split())
        keys[name] = Key(read, text, _alternatives(parameter.annotation), parameter.default)
    return keys


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) in (Union, UnionType, Literal):
        return tuple(one for member in get_args(annotation) for one in _alternatives(member))
    return () if annotation is type(None) else (annotation,)


def _reader(annotation: Any) -> Reader:
    alternatives = _alternatives(annotation)
    by_type = {
        get_origin(one) or (type(one) if isinstance(one, str | int) else one): one
        for one in alternatives
    }
    lists = [by_type[kind] for kind in (Iterable, Sequence, list, tuple) if kind in by_type]
    if np.dtype in by_type:
        return values.choice
    if os.PathLike in by_type:
        return values.paths if lists else values.path
    if Mapping in by_type:
        return values.names
    if lists:
        item = _reader(next(iter(get_args(lists[0])), Any))
        return values.words if item is values.word else partial(values.listed, item)
    word = values.choice if isinstance(by_type.get(str), str) else values.word
    return (
        partial(values.scalar, by_type.keys(), word)
        if by_type.keys() & {bool, int, float}
        else word
    )


def _arguments(known: Keys, example: str, value: Any, origin: ValueOrigin) -> dict[str, Any]:
    """A mapping of a method's arguments. If the first is required, its value may stand alone."""
    first = next(iter(known))
    is_required = known[first].default is inspect.Parameter.empty
    value = {first: value} if is_required and not isinstance(value, Mapping) else value
    if not isinstance(value, Mapping) or (is_required and value.get(first) is None):
        raise values.expected(f"a mapping such as {example}", value)
    given = {one_of("key", key, known): one for key, one in value.items()}
    return {key: known[key].read(one, origin) for key, one in given.items() if one is not None}


def _options(function: Callable[..., Any]) -> Keys:
    """Those of a `prepare` function that a source takes. `workers` are the loader's."""
    return {n: key for n, key in keys_of(function).items() if n not in ("out", "ray", "workers")}


# The keys that name data. Those after `KINDS` name raw data, which gives tokens.
KINDS = ("tokens", "utterances")
OPENERS: dict[str, Callable[..., Any]] = {
    "tokens": tokens,
    "utterances": utterances,
    "text": _cached.text,
    "chats": _cached.chats,
    "pairs": _cached.pairs,
}
OPENING = {
    "text": _options(prepare.text),
    "chats": _options(prepare.chat),
    "pairs": _options(prepare.pairs) | {"vocab_size": keys_of(tokens)["vocab_size"]},
    "tokens": keys_of(tokens),
    "utterances": keys_of(utterances),
}
VIEWS = {view: keys_of(getattr(Corpus, view), 2) for view in ("windows", "blocks", "rows", "pack")}
AUGMENT = keys_of(Utterances.augment)
MIX: Keys = keys_of(mix)
WEIGHING = {key: MIX[key] for key in ("weights", "temperature", "unit")}  # a group takes these too
LOADER = keys_of(Loader)

# Keys that stand for a method, or for its first argument.
_OF_ANY_KIND: Keys = {
    "where": Key(values.word, "Keep the documents or utterances that meet a condition."),
    "split": Key(values.word, "The split to read, such as train or val."),
    "splits": Key(values.shares),
    "split_by": Key(values.word),
    "split_from": Key(values.word),
    "exclude": Key(values.exclusions),
    "by": Key(values.word),
    "map": Key(values.functions),
    "extended": Key(values.additions),
    "weight": Key(values.number),
}
_OF_TOKENS: Keys = {
    "view": Key(
        values.choice,
        "How tokens become samples. By default pack under a loss mask, and otherwise windows.",
        tuple(VIEWS),
    ),
    "seq_len": Key(values.whole_number, "The tokens of a sample.", (int,)),
}
_OF_UTTERANCES: Keys = {
    "crop": Key(values.number),
    "pack": Key(partial(_arguments, keys_of(Utterances.pack), "{seconds: 30, timestamps: 0.5}")),
    "augment": Key(partial(_arguments, AUGMENT, "{speeds: [0.9, 1, 1.1], time_masks: 2}")),
}

# All that a source of each kind takes, apart from its view's own keys.
OF_KIND: dict[str, Keys] = {
    name: own | _OF_ANY_KIND | (_OF_UTTERANCES if name == "utterances" else _OF_TOKENS)
    for name, own in OPENING.items()
}
IN_SOURCE: Keys = dict.fromkeys(OPENERS, Key(values.paths)) | {
    name: key for keys in (*OF_KIND.values(), *VIEWS.values()) for name, key in keys.items()
}

# A source's keys may also stand in a group or at the top, for all sources below.
_SOURCES: Keys = {"sources": Key(lambda value, origin: value)}  # read source by source
IN_GROUP = (
    _SOURCES | {name: key for name, key in IN_SOURCE.items() if name not in OPENERS} | WEIGHING
)
AT_TOP = (
    _SOURCES | {name: key for name, key in IN_SOURCE.items() if name != "weight"} | MIX | LOADER
)
AT_TOP["evaluate"] = Key(partial(values.scalar, {bool}, values.word), types=(bool,))
