"""Megatron's `--data-path` as sources with names and weights."""

import os
import re
import shlex
from collections import Counter
from typing import Any

from shardfeed._errors import ConfigError
from shardfeed.config import values


def read_blend(given: Any) -> dict[str, dict[str, Any]]:
    """Megatron's `30 a 70 b`, or its `a b`, as one string or a list."""
    try:
        items = shlex.split(given) if isinstance(given, str) else given
    except ValueError:
        raise ConfigError("a quote is not closed") from None
    if not isinstance(items, list | tuple) or any(isinstance(i, dict | list | None) for i in items):
        raise ConfigError(
            "expected sources by name, such as {web: {tokens: web/}}, or a blend such as "
            "`30 web 70 code`"
        )
    weights: list[Any] = [None] * len(items)
    if any(map(values.is_number, items)):
        weights, items = list(items[::2]), items[1::2]
        if len(weights) != len(items) or not all(map(values.is_number, weights)):
            raise ConfigError("a blend has a weight before every path, as in `30 web 70 code`")
    paths = [os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items]
    rows = zip(_names(paths), paths, weights, strict=True)
    return {name: {"tokens": path, "weight": weight} for name, path, weight in rows}


def _names(paths: list[str]) -> list[str]:
    """The shortest end of each path that no other has, so that names outlast a move of the data.

    A source's order depends on its name, so this never changes.
    """
    bare = [re.sub(r"^\w+://(.*@)?|\?[\w-]+=.*", "", path) for path in paths]  # without secrets
    bare = [re.sub(r"\.(bin|idx)$", "", path) for path in bare]
    parts = [[part for part in path.split("/") if part not in ("", ".")] or ["."] for path in bare]
    ends = [["/".join(own[-n:]) for n in range(1, len(own) + 1)] for own in parts]
    counts = Counter(end for own in ends for end in own)
    names = [next((end for end in own if counts[end] == 1), own[-1]) for own in ends]
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"{name} is listed twice. List it once, with both weights added")
    return names
