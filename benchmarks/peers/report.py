"""The results as Markdown, and the verdict on each target."""

import os
import platform
import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from statistics import median

from harness import figure

from peers import Contender, speech, tokens
from peers.contest import Result
from peers.plot import plot

Results = dict[str, dict[str, Result]]  # by job, then by contender
SPEECH = "speech"

_ON_THEIR_FILES = {one.name for one in tokens.ON_THEIR_FILES.values()}
_LEAD_ON_THEIR_FILES = {tokens.DATASETS: 2, tokens.LITDATA: 4, tokens.STREAMING: 4}


def write(results: Results, page: Path, folder: Path) -> None:
    """Write the plot to `folder`, and a copy of `page` with its marked parts replaced."""
    parts = {
        "results": f"{table(results)}\n\n{_machine(results)}",
        "theirs": their_files(results),
        "ratios": _markdown(
            ["Ratio", "Measured"], ([what, _spread(ratios)] for what, ratios, _ in _ratios(results))
        ),
        "settings": _settings(results),
    }
    text = page.read_text()
    for name, part in parts.items():
        before, _, after = re.split(f"<!-- /?{name} -->", text)
        text = f"{before}<!-- {name} -->\n{part}\n<!-- /{name} -->{after}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / page.name).write_text(text)
    panels = {
        "Speech, M frames/s" if job == SPEECH else f"{_times(job)}, M tokens/s": {
            name: [rate / 1e6 for rate in result.rates]
            for name, result in own.items()
            if name not in _ON_THEIR_FILES
        }
        for job, own in results.items()
    }
    plot(panels, folder / "peers.svg")
    print(f"Wrote {folder / page.name} and {folder / 'peers.svg'}.")


def print_targets(results: Results) -> None:
    for what, ratios, target in _ratios(results):
        figure(f"{what}, lowest", min(ratios), "x", at_least=target)
    own = next(iter(results.values()))
    for peer, target in _LEAD_ON_THEIR_FILES.items():
        ours = tokens.ON_THEIR_FILES[peer]
        figure(
            f"{ours.name} / {peer.name}", median(_leads(own, ours, [peer])), "x", at_least=target
        )


def their_files(results: Results) -> str:
    own = next(iter(results.values()))
    rows = [
        [
            ours.name.removeprefix("shardfeed on "),
            peer.name,
            *(_spread([rate / 1e6 for rate in own[one.name].rates]) for one in (peer, ours)),
            _spread(_leads(own, ours, [peer])),
        ]
        for peer, ours in tokens.ON_THEIR_FILES.items()
        if peer.name in own and ours.name in own
    ]
    return _markdown(["Files", "Peer", "The peer", "shardfeed", "Ratio"], rows)


def table(results: Results) -> str:
    shapes = [job for job in results if job != SPEECH]
    header = ["Loader", "Version", *map(_times, shapes), "Speech"]
    header += ["Conversion", "Start-up", "Late resume", "Memory", "Shuffle"]
    rows = []
    for contender, own in _by_contender(results):
        if contender.name in _ON_THEIR_FILES:
            continue
        first = next(iter(own.values()))
        rates = [
            _spread([rate / 1e6 for rate in own[job].rates]) if job in own else ""
            for job in [*shapes, SPEECH]
        ]
        if contender.package:
            rows.append([contender.name, version(contender.package), *rates, *_costs(first)])
        else:
            rows.append([contender.name, "", *rates, *[""] * 5])
    return _markdown(header, rows)


def _costs(result: Result) -> list[str]:
    seconds, size = result.conversion or (0, 0)
    return [
        f"{seconds:.1f} s, {_number(size)} MiB" if result.conversion else "none",
        f"{_number(1000 * result.start_up)} ms",
        f"{_number(1000 * result.resume)} ms" + ("" if result.resumes_exactly else ", inexact"),
        f"{median(result.memory):,.0f} MiB",
        f"{result.spread:.0%}",
    ]


def _leads(own: dict[str, Result], ours: Contender, others: list[Contender]) -> list[float]:
    """In each run, our rate over the fastest of the others'."""
    runs = zip(*(own[one.name].rates for one in (ours, *others)), strict=True)
    return [rate / max(theirs) for rate, *theirs in runs]


def _ratios(results: Results) -> Iterator[tuple[str, list[float], float]]:
    def lead(job: str, ours: Contender, others: list[Contender]) -> list[float]:
        return _leads(results[job], ours, others)

    main, *others = (job for job in results if job != SPEECH)
    yield f'"lm" / the fastest peer, {_times(main)}', lead(main, tokens.OURS, tokens.PEERS), 2.5
    packed = lead(main, tokens.OURS_PACKED, [tokens.MEGATRON_PACKED])
    yield f'"packed" / Megatron-Core with position ids, {_times(main)}', packed, 30
    for job in others:
        yield f'"lm" / the fastest peer, {_times(job)}', lead(job, tokens.OURS, tokens.PEERS), 1.5
    for job in main, *others:
        yield f'"packed" / "lm", {_times(job)}', lead(job, tokens.OURS_PACKED, [tokens.OURS]), 0.75
    yield "Speech / the faster peer", lead(SPEECH, speech.OURS, speech.PEERS), 10
    yield "Speech / reading the bytes", lead(SPEECH, speech.OURS, [speech.BARE_READ]), 0.5


def _settings(results: Results) -> str:
    rows = []
    for contender, own in _by_contender(results):
        for job, result in own.items():
            if len(result.tried) > 1:
                shown = result.settings.items() - set(contender.options)
                best = ", ".join(f"{name}={value}" for name, value in sorted(shown))
                slowest = min(rate for _, rate in result.tried)
                rows.append([contender.name, _times(job), f"`{best}`", _number(slowest / 1e6)])
    return _markdown(["Loader", "Batch", "Fastest settings", "Rate of the slowest tried"], rows)


def _by_contender(results: Results) -> Iterator[tuple[Contender, dict[str, Result]]]:
    for contender in [*tokens.CONTENDERS, *speech.CONTENDERS]:
        name = contender.name
        if own := {job: all_[name] for job, all_ in results.items() if name in all_}:
            yield contender, own


def _machine(results: Results) -> str:
    runs = len(next(iter(next(iter(results.values())).values())).rates)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "numpy", "pyarrow"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{platform.system()}, Python {platform.python_version()}, {libraries}. "
        + ("One run." if runs == 1 else f"The median of {runs} runs, and their range.")
    )


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _spread(values: list[float]) -> str:
    """The median and, of several, the range."""
    ends = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return _number(median(values)) + ends


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _times(job: str) -> str:
    return job.replace(" x ", " \N{MULTIPLICATION SIGN} ")
