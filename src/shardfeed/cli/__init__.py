"""The `shardfeed` command. Each subcommand is a module, and none is a Python API."""

import functools
import importlib
import io
import sys
import warnings
from collections.abc import Collection

import typer

from shardfeed._errors import ShardfeedError
from shardfeed.cli.output import complain

_COMMANDS = ("demo", "inspect", "verify", "explain", "index", "report", "bench")


def main() -> None:
    """Run a command. An error that the user can fix is a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warn_once = functools.cache(functools.partial(complain, "warning"))
        warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
        try:
            _app(sys.argv[1:])(prog_name="shardfeed")
        except (ShardfeedError, OSError) as error:
            complain("error", error)
            sys.exit(1)


def _app(arguments: list[str]) -> typer.Typer:
    """Only the subcommand that the arguments name is imported and built, for a quick start."""
    app = _group("Prepare, check and look into the shards that feed a training job.")
    preparing = _group("Turn raw text, chats or audio into shards.")
    app.add_typer(preparing, name="prepare")
    if arguments[:1] == ["prepare"]:
        module = importlib.import_module(f"{__name__}.prepare")
        for name in _named(module.OPENINGS, arguments[1:2]):
            preparing.command(name)(module.command(name))
    else:
        for name in _named(_COMMANDS, arguments[:1]):
            app.command()(getattr(importlib.import_module(f"{__name__}.{name}"), name))
    return app


def _named(commands: Collection[str], words: list[str]) -> Collection[str]:
    return [word for word in words if word in commands] or commands


def _group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        callback=lambda: None,  # or a group of one command would be that command
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
