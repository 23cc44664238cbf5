"""The `shardfeed` command. Each subcommand is a module, and none is a Python API."""

import functools
import io
import sys
import warnings

import typer

from shardfeed._errors import ShardfeedError
from shardfeed.cli import bench, demo, explain, index, inspect, prepare, report, verify
from shardfeed.cli.output import complain

app = typer.Typer(
    name="shardfeed",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(prepare.app, name="prepare")


@app.callback()
def _describe() -> None:
    """Prepare, check and look into the shards that feed a training job."""


app.command()(demo.demo)
app.command()(inspect.inspect)
app.command()(verify.verify)
app.command()(explain.explain)
app.command()(index.index)
app.command()(report.report)
app.command()(bench.bench)


def main() -> None:
    """Run a command. An error that the user can fix is a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warn_once = functools.cache(functools.partial(complain, "warning"))
        warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
        try:
            app(prog_name="shardfeed")
        except (ShardfeedError, OSError) as error:
            complain("error", error)
            sys.exit(1)
