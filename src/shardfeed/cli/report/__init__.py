"""`shardfeed report`: one HTML page that needs no network and runs no script."""

from os import PathLike
from pathlib import Path

from shardfeed._checks import integer
from shardfeed._display import byte_size
from shardfeed._errors import ConfigError
from shardfeed.cli.output import say, show_json
from shardfeed.inspection.measuring import Survey
from shardfeed.inspection.target import Target

_SIGNATURE = b'<meta name="generator" content="shardfeed">'  # by which a report may be overwritten


def report(
    target: Target,
    out: str | PathLike[str] = "report.html",
    steps: int | None = None,
    step: int = 0,
    tokenizer: str | None = None,
    as_json: bool = False,
) -> None:
    """Draw the mix, lengths, padding, shuffle and batches as HTML.

    Unless told otherwise, it supposes batches of 32 x 2,048 tokens or 120,000 frames. The page
    quotes some of your data, so share it as you would the data.

      shardfeed report data.yaml --steps 100000 --world-size 64 --tokenizer gpt2
      shardfeed report mel/manifest.parquet --out speech.html

    Args:
        out: The page to write.
        steps: The run's length in steps; by default one epoch.
        step: The first step whose batch is shown.
        tokenizer: Decode with this tokenizer.json or hub name, and not with the recorded one.
    """
    from shardfeed.cli.report.page import ReportPage  # matplotlib is slow to import

    out, step = Path(out), integer("--step", step, 0)
    _check_writable(out)
    target.assume_sizes()
    survey = Survey(target, steps, tokenizer)
    size = out.write_bytes(ReportPage(survey).render(step).encode())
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
