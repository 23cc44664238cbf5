"""The `shardfeed` command. Each subcommand is a module, and none is a Python API."""

import argparse
import functools
import importlib
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from inspect import getdoc
from typing import Any

from shardfeed._errors import ShardfeedError
from shardfeed.cli.options import run_command
from shardfeed.cli.output import complain

_COMMANDS = (
    "demo",
    "prepare",
    "inspect",
    "verify",
    "explain",
    "index",
    "report",
    "bench",
    "check-gpu",
)
_PREPARED = ("text", "chat", "pairs", "speech")


def main() -> None:
    """Run a command. An error that the user can fix is a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warn_once = functools.cache(functools.partial(complain, "warning"))
        warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
        try:
            _run(sys.argv[1:])
        except (ShardfeedError, OSError) as error:
            complain("error", error)
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(130)
    sys.exit(0)


def _run(words: list[str]) -> None:
    name = _chosen("shardfeed", _COMMANDS, _command, words)
    if name == "prepare":
        from shardfeed import prepare

        function_of = functools.partial(getattr, prepare)
        kind = _chosen("shardfeed prepare", _PREPARED, function_of, words[1:])
        _command(name)(kind, words[2:])
    else:
        run_command(name, _command(name), words[1:])


def _command(name: str) -> Any:
    """Imported only when it is needed, for a quick start."""
    name = name.replace("-", "_")
    return getattr(importlib.import_module(f"{__name__}.{name}"), name)


def _chosen(
    program: str, names: Sequence[str], function_of: Callable[[str], Any], words: list[str]
) -> str:
    """The command that the first word names. Otherwise it lists them all, and exits."""
    if not (words and words[0] in names):
        parser = argparse.ArgumentParser(program)
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for name in names:
            commands.add_parser(name, help=str(getdoc(function_of(name))).split("\n")[0])
        parser.parse_args(words[:1] or ["--help"])
    return words[0]
