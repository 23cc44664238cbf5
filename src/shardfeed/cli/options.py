"""Makes commands' options from keys, and so from the signatures of the Python API."""

import functools
import inspect
import re
from collections.abc import Callable, Container
from inspect import Parameter
from typing import Annotated, Any

import typer

from shardfeed._errors import ConfigError, ShardfeedError
from shardfeed.config import keys, values
from shardfeed.config.keys import Key, Keys
from shardfeed.inspection.target import Target

_PATH_HELP = "A YAML config; or tokens or speech, as files, folders, patterns or URLs."
_SET_HELP = (
    "Any key of a config, such as augment.speeds=0.9,1.1. Each key is also an option, as in "
    "--shuffle local, although only the usual ones are listed here."
)
_KIND_HELP = "What PATH is, if its files do not tell: config, tokens or utterances."
_MAP_HELP = "Import and run the functions that the config's map names."
_USUAL = (
    *("split", "dtype", "eos", "bos", "vocab_size", "column", "mask", "where", "features", "root"),
    *("view", "seq_len", "batch_size", "frame_budget", "world_size", "seed"),
)
_MAPPINGS = (values.names, values.storage_options)

Tokenizer = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Decode tokens with this tokenizer.json or hub name. [default: the recorded one]",
    ),
]
RunSteps = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The run's length in steps. [default: one epoch]"),
]


class KeyOptions:
    """An option for each key, as parameters for typer."""

    def __init__(self, known: Keys, listed: Container[str]) -> None:
        """`--help` shows those that are `listed`."""
        self._keys = known
        self.parameters: list[Parameter] = []
        for name, key in known.items():
            self._add(name, key, hidden=name not in listed)

    def take(self, parsed: dict[str, Any]) -> dict[str, Any]:
        """Remove these options from `parsed`. Returns those given, as a config would hold them."""
        given: dict[str, Any] = {}
        for name, key in self._keys.items():
            value = parsed.pop(name)
            if parsed.pop(f"no_{name}", False):
                if value is not None:
                    raise ConfigError(f"Give only one of {_flag(name)} and {_flag(f'no_{name}')}.")
                given[name] = False
            elif key.read in _MAPPINGS:
                for assignment in value or ():
                    _assign(given.setdefault(name, {}), assignment, _flag(name))
            elif key.read is values.words and value:
                given[name] = [word.strip() for word in ",".join(value).split(",")]
            elif value not in (None, [], ()):
                given[name] = None if value in ("", "null") else value
        return given

    def advice(self, message: str) -> str:
        """The library's advice names Python's keywords. This adds how they are typed here."""
        typed: dict[str, None] = {}
        for name, is_false in re.findall(r"\b(\w+(?==)|\w+_\w+|dtype)(=False)?", message):
            if name in self._keys:
                typed[_flag(f"no_{name}" if is_false else name)] = None
        missing = [flag for flag in typed if flag not in message]
        return f"{message}\nOn the command line: {', '.join(missing)}" if missing else message

    def _add(self, name: str, key: Key, hidden: bool) -> None:
        flags, text = [_flag(name)], key.help[:1].upper() + key.help[1:]
        default = key.default if key.default is Parameter.empty else None
        if key.types == (bool,):
            option = typer.Option(f"{flags[0]}/{_flag(f'no_{name}')}", help=text, hidden=hidden)
            self.parameters.append(parameter(name, bool | None, option))
            return
        if name == "columns" and "column" not in self._keys:
            flags.insert(0, "--column")  # each gives one
        if key.default and isinstance(key.default, int | str):
            text += f" [default: {key.default}]"
        option = typer.Option(*flags, metavar=_metavar(key), help=text, hidden=hidden)
        repeats = key.read in (*_MAPPINGS, values.words)
        self.parameters.append(
            parameter(name, (list[str] if repeats else str) | None, option, default)
        )
        if any(one is bool or one is False for one in key.types):
            text = f"The same as {flags[0]} false."
            option = typer.Option(_flag(f"no_{name}"), help=text, hidden=hidden)
            self.parameters.append(parameter(f"no_{name}", bool, option, False))


def parameter(name: str, type_: Any, info: Any, default: Any = None) -> Parameter:
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[type_, info]
    )


def with_options(
    run: Callable[..., None], own: list[Parameter], options: KeyOptions
) -> Callable[..., None]:
    """A command for typer. `run` gets the `options` that were given, and then its `own` values."""

    @functools.wraps(run)
    def command(**parsed: Any) -> None:
        try:
            run(options.take(parsed), **parsed)
        except ShardfeedError as error:
            raise type(error)(options.advice(str(error))) from error

    parameters = [*own, *options.parameters]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {one.name: one.annotation for one in parameters}
    return command


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's first parameter, a `Target`, into PATH and an option for each config key.

    If that parameter has a default, PATH may be left out, and the command then gets None. Its other
    parameters hide keys of the same name, which `--set` still gives.
    """
    first, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(
        overrides: dict[str, Any],
        paths: list[str] | None,
        assignments: list[str] | None,
        kind: str | None,
        apply_map: bool,
        **given: Any,
    ) -> None:
        for assignment in assignments or ():
            _assign(overrides, assignment, "--set")
        command(Target(paths, overrides, kind, apply_map) if paths else None, **given)

    path = typer.Argument(metavar="PATH", help=_PATH_HELP, show_default=False)
    assignment = typer.Option("--set", metavar="KEY=VALUE", help=_SET_HELP)
    parameters = [
        parameter("paths", list[str] | None, path, first.default),
        *(one.replace(kind=Parameter.KEYWORD_ONLY) for one in own),
        parameter("assignments", list[str] | None, assignment),
        parameter("kind", str | None, typer.Option(metavar="KIND", help=_KIND_HELP)),
        parameter("apply_map", bool, typer.Option("--apply-map", help=_MAP_HELP), False),
    ]
    taken = {"sources", *keys.KINDS, *(one.name for one in own)}
    known = {name: key for name, key in keys.AT_TOP.items() if name not in taken}
    known["world_size"] = known["world_size"]._replace(help="The number of ranks.", default=1)
    return with_options(run, parameters, KeyOptions(known, _USUAL))


def _assign(settings: dict[str, Any], assignment: str, option: str) -> None:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise ConfigError(f"{option} takes KEY=VALUE, not only a key.")
    *outer, last = key.split(".")
    for name in outer:
        if not isinstance(settings.setdefault(name, {}), dict):
            raise ConfigError(f"{option} gives {name} both a value and keys. Keep one.")
        settings = settings[name]
    settings[last] = None if value in ("", "null") else value


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _metavar(key: Key) -> str:
    if key.types and all(isinstance(one, str) for one in key.types):
        return "|".join(key.types)
    if key.read in _MAPPINGS:
        return "KEY=VALUE"
    if key.read in (values.path, values.paths):
        return "PATH"
    return "N" if int in key.types and str not in key.types else "TEXT"
