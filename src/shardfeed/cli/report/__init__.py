"""`shardfeed report`: one HTML page that needs no network and runs no script."""

from pathlib import Path
from typing import Annotated

import typer

from shardfeed._display import byte_size
from shardfeed._errors import ConfigError
from shardfeed.cli.options import RunSteps, Tokenizer, with_target
from shardfeed.cli.output import AsJson, say, show_json
from shardfeed.inspection.measuring import Survey
from shardfeed.inspection.target import Target

_SIGNATURE = b'<meta name="generator" content="shardfeed">'  # by which a report may be overwritten


@with_target
def report(
    target: Target,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")
    ] = Path("report.html"),
    steps: RunSteps = None,
    step: Annotated[
        int, typer.Option(min=0, metavar="N", help="The first step whose batch is shown.")
    ] = 0,
    tokenizer: Tokenizer = None,
    as_json: AsJson = False,
) -> None:
    """Draw the mix, lengths, padding, shuffle and batches as HTML.

    Unless told otherwise, it supposes batches of 32 x 2,048 tokens or 120,000 frames. The page
    quotes some of your data, so share it as you would the data.

    \b
      shardfeed report data.yaml --steps 100000 --world-size 64 --tokenizer gpt2
      shardfeed report mel/manifest.parquet --out speech.html
    """
    from shardfeed.cli.report.page import Page  # matplotlib is slow to import

    _check_writable(out)
    target.assume_sizes()
    survey = Survey(target, steps, tokenizer)
    size = out.write_bytes(Page(survey).render(step).encode())
    if as_json:
        show_json({"report": str(out.absolute()), **survey.facts})
    else:
        say(f"Wrote {out} ({byte_size(size)}). Open {out.absolute().as_uri()}")


def _check_writable(out: Path) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise ConfigError(f"Cannot write {out}. Give --out a file in a folder that exists.")
    if out.is_file():
        with open(out, "rb") as file:
            head = file.read(1024)
        if head and _SIGNATURE not in head:
            raise ConfigError(f"{out} exists, and is no report. Choose another --out.")
