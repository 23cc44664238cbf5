"""Makes a command's options from its function's signature and docstring, and from config keys."""

import argparse
import inspect
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

from shardfeed._errors import ConfigError, ShardfeedError
from shardfeed.config import keys, values
from shardfeed.config.keys import Key, Keys, keys_of
from shardfeed.config.settings import located
from shardfeed.inspection.target import Target

_PATH_HELP = "A YAML config; or tokens or speech, as files, folders, patterns or URLs."
_SET_HELP = (
    "Any key of a config, such as augment.speeds=0.9,1.1. Each key is also an option, as in "
    "--shuffle local, although only the usual ones are listed here."
)
_USUAL = (
    *("split", "dtype", "eos", "bos", "vocab_size", "column", "mask", "where", "features", "root"),
    *("view", "seq_len", "batch_size", "global_batch_size", "frame_budget", "token_budget"),
    *("world_size", "seed"),
)
_MAPPINGS = (values.names, values.storage_options)
_FLAGS = {"out": ["-o", "--out"], "only_list": ["--list"]}


class Options(argparse.ArgumentParser):
    """The command line of one command, which its function's docstring describes."""

    def __init__(self, name: str, function: Callable[..., Any], operands: str) -> None:
        super().__init__(
            f"shardfeed {name}",
            f"%(prog)s {operands}[options]",
            str(inspect.getdoc(function)).partition("\nArgs:")[0],
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._keys: Keys = {}
        self.add_argument("--json", action="store_true", help="Print one JSON object instead.")

    def add_keys(self, known: Keys, listed: Container[str]) -> None:
        """An option for each key. `--help` shows those that are `listed`."""
        self._keys |= known
        for name, key in known.items():
            flags = _FLAGS.get(name, [_flag(name)])
            if name == "columns" and "column" not in known:
                flags = ["--column", *flags]  # each gives one
            text = key.help[:1].upper() + key.help[1:].replace("%", "%%")
            if key.default and isinstance(key.default, int | float | str):
                text += f" [default: {key.default}]"
            form: dict[str, Any] = {"action": "store_true"}
            if key.types != (bool,):
                form = {
                    "metavar": _metavar(key),
                    "required": key.default is inspect.Parameter.empty,
                }
                form["action"] = "append" if key.read in (*_MAPPINGS, values.words) else "store"
            shown = text if name in listed else argparse.SUPPRESS
            if not any(one is bool or one is False for one in key.types):
                self.add_argument(*flags, dest=name, help=shown, **form)
                continue
            either = self.add_mutually_exclusive_group()
            either.add_argument(*flags, dest=name, help=shown, **form)
            matters = name in listed and key.default is not False
            shown = f"The same as {name}=False." if matters else argparse.SUPPRESS
            either.add_argument(_flag(f"no_{name}"), dest=name, action="store_false", help=shown)

    def given(self, words: list[str]) -> dict[str, Any]:
        """What the words give, as a config would hold it."""
        given = vars(self.parse_intermixed_args(words))
        for name in given.keys() & self._keys.keys():
            if self._keys[name].read in _MAPPINGS:
                given[name] = _assigned({}, given[name], _flag(name))
            elif self._keys[name].read is values.words:
                given[name] = [word.strip() for word in ",".join(given[name]).split(",")]
        return given

    @contextmanager
    def advising(self) -> Iterator[None]:
        """The library's errors name Python's keywords. This adds how they are typed here."""
        try:
            yield
        except ShardfeedError as error:
            named = re.findall(r"\b(\w+(?==)|\w+_\w+|dtype)(=False)?", str(error))
            flags = (_flag("no_" * bool(off) + key) for key, off in named if key in self._keys)
            if missing := [flag for flag in dict.fromkeys(flags) if flag not in str(error)]:
                raise type(error)(f"{error}\nOn the command line: {', '.join(missing)}") from error
            raise


def take_arguments(given: dict[str, Any], known: Keys) -> dict[str, Any]:
    """Remove a function's arguments from `given`, and return them with their types."""
    arguments = {}
    for name in known.keys() & given.keys():
        with located(_flag(name)):
            arguments[name] = known[name].read(given.pop(name), values.ValueOrigin())
    return arguments


def run_command(name: str, command: Callable[..., None], words: list[str]) -> None:
    """Call a command. Its parameter `target` is made from PATH and an option for each config key.

    If that has a default, PATH may be left out. Other parameters hide keys of the same name, which
    `--set` still gives.
    """
    own, of_target = keys_of(command, 0), keys_of(Target, 2)
    target, _ = own.pop("target", None), own.pop("as_json")
    options = Options(name, command, "PATH... " * bool(target))
    options.add_keys(own, own)
    if target:
        count = "*" if target.default is None else "+"
        options.add_argument("paths", nargs=count, default=[], metavar="PATH", help=_PATH_HELP)
        options.add_argument("--set", action="append", metavar="KEY=VALUE", help=_SET_HELP)
        options.add_keys(of_target, of_target)
        taken = {"sources", *keys.KINDS, *own}
        known = {name: key for name, key in keys.AT_TOP.items() if name not in taken}
        known["world_size"] = known["world_size"]._replace(help="The number of ranks.", default=1)
        options.add_keys(known, _USUAL)
    with options.advising():
        given = options.given(words)
        arguments = take_arguments(given, own) | {"as_json": given.pop("json", False)}
        if paths := given.pop("paths", None):
            settings, assignments = take_arguments(given, of_target), given.pop("set", [])
            overrides = {name: _or_none(value) for name, value in given.items()}
            overrides = _assigned(overrides, assignments, "--set")
            arguments["target"] = Target(paths, overrides, **settings)
        command(**arguments)


def _assigned(settings: dict[str, Any], assignments: list[str], option: str) -> dict[str, Any]:
    """`settings` after each KEY=VALUE, in which dots lead into mappings."""
    for key, equals, value in (one.partition("=") for one in assignments):
        if not equals:
            raise ConfigError(f"{option} takes KEY=VALUE, not only a key.")
        mapping, (*outer, last) = settings, key.split(".")
        for name in outer:
            if not isinstance(mapping := mapping.setdefault(name, {}), dict):
                raise ConfigError(f"{option} gives {name} both a value and keys. Keep one.")
        mapping[last] = _or_none(value)
    return settings


def _or_none(value: Any) -> Any:
    return None if value in ("", "null") else value


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _metavar(key: Key) -> str:
    if key.types and all(isinstance(one, str) for one in key.types):
        return "|".join(key.types)
    if key.read in _MAPPINGS:
        return "KEY=VALUE"
    if key.read in (values.path, values.paths):
        return "PATH"
    return "N" if {int, float} & {*key.types} and str not in key.types else "TEXT"
