"""PATH, and the options that all commands which take data share."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shardfeed._errors import ConfigError, ShardfeedError
from shardfeed.config import keys
from shardfeed.config.sources import Settings
from shardfeed.inspection.target import Target

_PATH_HELP = "A YAML config; or tokens or speech, as files, folders, patterns or URLs."
_OPTIONS = {
    "split": ("NAME", "The split to read, such as train or val."),
    "dtype": ("TYPE", "Of token files that record none. [default: uint16]"),
    "eos": ("ID", "The id that ends each document."),
    "bos": ("ID", "The id that begins each document."),
    "vocab_size": ("N", "Ids from this one up are errors."),
    "column": ("NAME", "A table's column of ids. [default: input_ids or tokens]"),
    "mask": ("NAME", "The loss mask: a column, true for side files, or false."),
    "where": ("TEXT", "Keep the documents or utterances that meet a condition."),
    "features": ("NAME", "From audio: whisper, nemo, cohere or kaldi. [default: waveforms]"),
    "view": ("NAME", "How tokens become samples: windows (default), blocks, rows or pack."),
    "seq_len": ("N", "The tokens of a sample."),
    "batch_size": ("N", "The rows of one rank's batch, or a ramp: '0: 2, 10B tokens: 8'."),
    "frame_budget": ("N", "For speech, the most padded frames in a batch."),
    "world_size": ("N", "The number of data-parallel ranks. [default: 1]"),
    "seed": ("N", "Decides the order. [default: 0]"),
    "root": ("DIR", "Where a speech manifest's shards are, if they have moved."),
}
_SET_HELP = "Any other key of a config, such as shuffle=local or columns.transcript=sentence."
_KIND_HELP = "What PATH is, if its files do not tell: config, tokens or utterances."
_MAP_HELP = "Import and run the functions that the config's map names."

Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Decode tokens with this tokenizer.json or hub name."),
]
RunSteps = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The run's length in steps. [default: one epoch]"),
]


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's first parameter, a `Target`, into PATH and the shared options.

    If that parameter has a default, PATH may be left out, and the command then gets None.
    """
    first, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(
        paths: list[str] | None,
        assignments: list[str] | None,
        kind: str | None,
        apply_map: bool,
        **given: Any,
    ) -> None:
        overrides = {key: value for key in _OPTIONS if (value := given.pop(key)) is not None}
        for assignment in assignments or ():
            _assign(overrides, assignment)
        try:
            command(Target(paths, overrides, kind, apply_map) if paths else None, **given)
        except ShardfeedError as error:
            raise type(error)(f"{error}{_as_options(str(error))}") from error

    def parameter(name: str, type_: Any, info: Any, default: Any = None) -> inspect.Parameter:
        annotation = Annotated[type_, info]
        return inspect.Parameter(name, first.KEYWORD_ONLY, default=default, annotation=annotation)

    argument = typer.Argument(metavar="PATH", help=_PATH_HELP, show_default=False)
    parameters = [
        parameter("paths", list[str] | None, argument, first.default),
        *(one.replace(kind=first.KEYWORD_ONLY) for one in own),
        *(
            parameter(key, str | None, typer.Option(_flag(key), metavar=metavar, help=text))
            for key, (metavar, text) in _OPTIONS.items()
        ),
        parameter(
            "assignments",
            list[str] | None,
            typer.Option("--set", metavar="KEY=VALUE", help=_SET_HELP),
        ),
        parameter("kind", str | None, typer.Option(metavar="KIND", help=_KIND_HELP)),
        parameter("apply_map", bool, typer.Option("--apply-map", help=_MAP_HELP), False),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run


def _assign(overrides: Settings, assignment: str) -> None:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise ConfigError("--set takes KEY=VALUE, as in --set shuffle=local.")
    *outer, last = key.split(".")
    for name in outer:
        if not isinstance(overrides.setdefault(name, {}), dict):
            raise ConfigError(f"--set gives {name} both a value and keys. Keep one.")
        overrides = overrides[name]
    overrides[last] = None if value in ("", "null") else value


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _as_options(message: str) -> str:
    """The library's advice names Python's keywords. This tells how they are typed here."""
    found = re.findall(r"\b(\w+)=|(seq_len|batch_size|frame_budget|dtype)", message)
    named = [key for key in dict.fromkeys(map("".join, found)) if key in keys.AT_TOP]
    typed = [_flag(key) if key in _OPTIONS else f"--set {key}=..." for key in named]
    typed = [flag for flag in typed if flag.partition("=")[0] not in message]
    return f"\nOn the command line: {', '.join(typed)}" if typed else ""
