"""Gives a config's values their types. Text is parsed; what Python passed is left to the API."""

import os
import re
from collections.abc import Callable, Container, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from shardfeed._errors import ConfigError

_NUMBER = re.compile(r"[+-]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SPLITS = ("train", "val", "test")
_FUNCTION = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")


class ValueOrigin(NamedTuple):
    """Where values were written: in the config at `path`, or without one in a call or a command."""

    path: str = ""

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    def absolute(self, path: str) -> str:
        """A path as it is meant here: relative to the config's folder, variables filled in."""
        path = self.expanded(path)
        if not self.path or not path or path.startswith(("/", "~")) or "://" in path:
            return path
        if not self.is_remote:
            return os.path.join(os.path.dirname(self.path), path)
        address, mark, query = self.path.partition("?")
        return f"{address.rpartition('/')[0]}/{path}{mark}{query}"

    def expanded(self, value: str) -> str:
        def variable(match: re.Match[str]) -> str:
            if self.is_remote:  # it could send this machine's secrets to any server
                raise ConfigError(f"{match[0]} works only in a local config. Download this one")
            if not os.environ.get(match[1]):
                raise ConfigError(f"the variable {match[1]} is not set")
            return os.environ[match[1]]

        return _VARIABLE.sub(variable, value) if self.path else value


Reader = Callable[[Any, ValueOrigin], Any]


def expected(what: str, value: object) -> ConfigError:
    found = "a mapping" if isinstance(value, Mapping) else "nothing" if value is None else None
    found = "a list" if isinstance(value, list) else found
    return ConfigError(f"expected {what}, not {found or repr(value)[:60]}")


def is_number(value: object) -> bool:
    if isinstance(value, str):
        return len(value) < 100 and _NUMBER.fullmatch(value.strip()) is not None
    return isinstance(value, int | float)


def word(value: Any, origin: ValueOrigin) -> Any:
    if isinstance(value, list | dict):
        raise expected("one word", value)
    return value


def choice(value: Any, origin: ValueOrigin) -> Any:
    """One of the API's own words, in any letter case."""
    return value.lower() if isinstance(value, str) else word(value, origin)


def number(value: Any, origin: ValueOrigin) -> Any:
    if not isinstance(value, str | list | dict | None):
        return value
    if not isinstance(value, str) or not is_number(value):
        raise expected("a number such as 0.25, 2048, 1_000_000 or 1e6", value)
    exact = Decimal(value)
    return int(exact) if exact == int(exact) else float(exact)


def whole_number(value: Any, origin: ValueOrigin) -> Any:
    # 120.000 is a hundred and twenty thousand to some, so it is not taken for 120.
    if isinstance(value, str) and not (is_number(value) and not re.search(r"\.\d{3}$", value)):
        raise expected("a whole number such as 2048, 1_000_000 or 1e6", value)
    return number(value, origin)


def amount(value: Any, origin: ValueOrigin) -> Any:
    """A number of samples, or text such as "10B tokens", which the API converts."""
    if isinstance(value, str) and re.search(r"[a-df-z]", value, re.IGNORECASE):
        return value
    return whole_number(value, origin)


def batch_size(value: Any, origin: ValueOrigin) -> Any:
    """One size, or sizes by position. A command line gives those as text: "0: 2, 1e6: 8"."""
    if isinstance(value, str) and ":" in value:
        pairs = (pair.partition(":") for pair in value.strip("{ }").split(","))
        value = {at.strip(): size.strip() for at, _, size in pairs}
    if isinstance(value, Mapping):
        return _by_position(value, whole_number, origin)
    return whole_number(value, origin)


def _by_position(changes: Mapping[Any, Any], read: Reader, origin: ValueOrigin) -> dict[Any, Any]:
    typed = {amount(at, origin): read(given, origin) for at, given in changes.items()}
    if len(typed) < len(changes):
        raise ConfigError("two of its keys are the same number")
    return typed


def scalar(types: Container[type], text: Reader, value: Any, origin: ValueOrigin) -> Any:
    """True, false or a number, as `types` allow. Other text, such as "local", is for the API."""
    if isinstance(value, str) and bool in types and value.lower() in _TRUTH:
        return _TRUTH[value.lower()]
    if (int in types or float in types) and (str not in types or is_number(value)):
        return (number if float in types else whole_number)(value, origin)
    return text(value, origin)


def _items(value: Any) -> Any:
    return re.split(r"\s*[,\s]\s*", value.strip()) if isinstance(value, str) else value


def words(value: Any, origin: ValueOrigin) -> Any:
    value = _items(value)
    if isinstance(value, dict):
        raise expected("a word or a list of words", value)
    return [word(one, origin) for one in value] if isinstance(value, list) else value


def listed(read: Reader, value: Any, origin: ValueOrigin) -> Any:
    value = words(value, origin)
    return tuple(read(one, origin) for one in value) if isinstance(value, list) else value


def multiples(value: Any, origin: ValueOrigin) -> Any:
    """One whole number, or one for frames and one for labels."""
    given = listed(whole_number, value, origin)
    return given[0] if isinstance(given, tuple) and len(given) == 1 else given


class ListFile(NamedTuple):
    """A `.npy` file, or text with a value on each line. It is not read until the data is open."""

    path: str


def exclusions(value: Any, origin: ValueOrigin) -> Any:
    """A condition, a list of numbers or ids, or a file that lists them; or one for each part."""
    if isinstance(value, Mapping):
        if any(isinstance(one, Mapping | None) for one in value.values()):
            raise expected("a condition, a list or a file for each part of by", value)
        return {str(part): exclusions(one, origin) for part, one in value.items()}
    is_path = isinstance(value, str) and re.search(r"\.(npy|txt)$", value, re.IGNORECASE)
    if is_path or isinstance(value, os.PathLike):
        return ListFile(path(value, origin))
    is_listed = isinstance(value, str) and all(map(is_number, _items(value)))
    return words(value, origin) if is_listed or isinstance(value, list) else value


def names(value: Any, origin: ValueOrigin) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise expected("a mapping such as {transcript: sentence}", value)
    return {str(key): word(name or "", origin) for key, name in value.items()}


def path(value: Any, origin: ValueOrigin) -> str:
    if not isinstance(value, str | os.PathLike):
        hint = '. Put "quotes" around one that begins with {' if isinstance(value, dict) else ""
        raise ConfigError(f"{expected('a path', value)}{hint}")
    if "\0" in (text := os.fspath(value)):
        raise ConfigError("a path cannot hold a null character")
    return origin.absolute(text)


def paths(value: Any, origin: ValueOrigin) -> list[str] | dict[str, list[str]]:
    """One path, a list, or either for each split."""
    if isinstance(value, Mapping) and value and None not in value.values():
        return {str(k): [path(one, origin) for one in _one_or_more(v)] for k, v in value.items()}
    return [path(one, origin) for one in _one_or_more(value)]


def _one_or_more(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def tokenizer(value: Any, origin: ValueOrigin) -> Any:
    """Or a processor: a path where there is one, and else a name on the hub."""
    if not isinstance(value, str):
        return word(value, origin)
    beside = origin.absolute(value)
    is_path = value.endswith(".json") or value.startswith(".") or os.path.exists(beside)
    return beside if is_path else origin.expanded(value)


def template(value: Any, origin: ValueOrigin) -> Any:
    """A chat template's text, "none", or its path."""
    is_text = isinstance(value, str) and (value == "none" or "{{" in value or "{%" in value)
    return value if is_text else path(value, origin)


def normalize(value: Any, origin: ValueOrigin) -> Any:
    """A method's name, or a mean and a standard deviation: each a number, or one for each band."""
    if isinstance(value, str) and "," in value:
        value = _items(value)
    if isinstance(value, dict) and value.keys() == {"mean", "std"}:
        value = [value["mean"], value["std"]]
    if isinstance(value, dict) or (isinstance(value, list) and len(value) != 2):
        raise expected("a name such as per_bin, or [mean, std]", value)
    if not isinstance(value, list):
        return value
    return tuple(number(n, origin) if is_number(n) else listed(number, n, origin) for n in value)


def additions(value: Any, origin: ValueOrigin) -> list[Any]:
    """The data that extends a source, in the order in which it was added."""
    return [paths(one, origin) for one in _one_or_more(value)]


class FunctionName(NamedTuple):
    """A function that a config names. Nothing is imported until the dataset is built."""

    name: str  # package.module:function
    folder: str  # the config's, or empty


def functions(value: Any, origin: ValueOrigin) -> list[Any]:
    if origin.is_remote:
        raise ConfigError(
            "a config at a URL may not name code to run. Download it and read it first, or pass "
            "map= yourself"
        )
    given = _one_or_more(value)
    for one in given:
        if not (callable(one) or (isinstance(one, str) and _FUNCTION.fullmatch(one))):
            raise expected("package.module:function, or a list of them", one)
    folder = os.path.dirname(origin.path)
    return [one if callable(one) else FunctionName(one, folder) for one in given]


def weights(value: Any, origin: ValueOrigin) -> Any:
    value = _items(value)
    if isinstance(value, Mapping):
        return {str(name): number(weight, origin) for name, weight in value.items()}
    return [number(weight, origin) for weight in value] if isinstance(value, list) else value


def passes(value: Any, origin: ValueOrigin) -> Any:
    """One number, or one for each of some sources. None exempts a source from its group's."""
    if isinstance(value, Mapping):
        return {str(name): None if n is None else number(n, origin) for name, n in value.items()}
    return number(value, origin)


def schedule(value: Any, origin: ValueOrigin) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise expected("weights by position, such as {1e6: {web: 1, code: 1}}", value)
    return _by_position(value, weights, origin)


def is_shares(value: object) -> bool:
    """Whether a value of `split` is Megatron's 98,2,0 and not a split's name."""
    parts = re.split("[,/]", value) if isinstance(value, str) else []
    return isinstance(value, list | Mapping) or (len(parts) > 1 and all(map(is_number, parts)))


def shares(value: Any, origin: ValueOrigin) -> dict[str, Any]:
    """The arguments of `split`: a share for each part, and perhaps `by`."""
    if isinstance(value, Mapping):
        return {
            str(name): (word if name == "by" else number)(share, origin)
            for name, share in value.items()
        }
    given = _items(value.replace("/", ",")) if isinstance(value, str) else value
    if not isinstance(given, list | tuple) or not 1 < len(given) <= len(_SPLITS):
        raise expected("shares such as 98,2,0 or {train: 98, val: 2}", value)
    return {name: number(share, origin) for name, share in zip(_SPLITS, given, strict=False)}


def storage_options(value: Any, origin: ValueOrigin, depth: int = 0, numeric: bool = False) -> Any:
    """No message shows a value. Only retries take numbers: a key of digits must stay text."""
    if isinstance(value, Mapping) and depth < 4:
        return {
            str(key): storage_options(one, origin, depth + 1, numeric or key == "retry_config")
            for key, one in value.items()
        }
    if depth == 0 or isinstance(value, list | Mapping):
        raise ConfigError("expected a mapping of settings, such as {region: eu-west-1}")
    if not isinstance(value, str):
        return value
    value = origin.expanded(value)
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    return number(value, origin) if numeric and is_number(value) else value
