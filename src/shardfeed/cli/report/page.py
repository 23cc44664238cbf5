"""The report's sections."""

from importlib import resources
from itertools import pairwise
from typing import Any

import numpy as np

from shardfeed._display import amount, byte_size, counted, duration, percent
from shardfeed.cli.report.batches import sample_batch
from shardfeed.cli.report.charts import HALF, THIRD, WIDE, Plot, as_percent, doubling, linear
from shardfeed.cli.report.colours import ColouredSurvey
from shardfeed.cli.report.markup import Html, joined, table, tag
from shardfeed.cli.tables import length_text, mix_table, phase_name, run_sentences, source_table
from shardfeed.inspection.lengths import FRAMES_A_SECOND, doubling_edges, even_edges

SIGNATURE = '<meta name="generator" content="shardfeed">'  # by which a report may be overwritten

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_HISTOGRAMS = 12
_OPEN_ROWS = 7  # of a long table; the rest are folded away
_BATCHES = 3


def page(survey: ColouredSurvey, step: int, tokenizer: Any) -> str:
    path = survey.facts["path"]
    name = path.rpartition("/")[2]
    head = [
        tag("meta", charset="utf-8"),
        Html(SIGNATURE),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name} · shardfeed report"),
        tag("style", Html(resources.files(__package__).joinpath("style.css").read_text("utf-8"))),
    ]
    body = [
        tag("header", tag("p.brand", "shardfeed report"), tag("h1", name), tag("p.note", path)),
        _figures(survey),
        _sources(survey),
        _mix(survey) if survey.is_mix else None,
        _labels(survey) if survey.target.is_speech else None,
        _lengths(survey),
        _padding(survey),
        _shuffle(survey),
        _batches(survey, step, tokenizer),
    ]
    document = tag("html", tag("head", head), tag("body", tag("main", body)), lang="en")
    return f"<!doctype html>\n{document}\n"


def _section(title: str, lead: str, *content: object) -> Html:
    return tag("section", tag("h2", title), tag("p.lead", lead), content)


def _legend(survey: ColouredSurvey, *more: tuple[str, str]) -> Html:
    keys = [*(survey.legend().items() if survey.is_mix else ()), *more]
    return tag("p.legend", [tag("span", tag(f"span.key.{c}"), tag("bdi", n)) for c, n in keys])


def _table(survey: ColouredSurvey, columns: list[str], rows: list[list[object]]) -> Html:
    """A table whose rows each begin with a source's name. Without groups, the largest is first."""
    if not survey.is_mix:
        return table(columns[1:], [rows[0][1:]])
    cells = {str(name): rest for name, *rest in rows}

    def label(name: str) -> Html:
        if name not in survey.datasets:
            return tag("b", tag("bdi", name))
        return joined([tag(f"span.key.{survey.colour(name)}"), tag("bdi", name)])

    has_groups = len(cells) > len(survey.datasets)
    keyed = [[label(name), *cells[name]] for name in (cells if has_groups else survey.by_share)]
    return _folded(columns, keyed, "sources")


def _folded(columns: list[str], rows: list[list[object]], what: str) -> Html:
    if len(rows) <= 2 * _OPEN_ROWS:
        return table(columns, rows)
    title = tag("summary", f"{len(rows) - _OPEN_ROWS:,} more {what}")
    rest = tag("details.more", title, table(columns, rows[_OPEN_ROWS:]))
    return joined([table(columns, rows[:_OPEN_ROWS]), rest])


def _figures(survey: ColouredSurvey) -> Html:
    facts = survey.facts
    if survey.target.is_speech:
        figures = {
            "of audio": duration(facts["hours"] * 3600),
            "utterances": amount(facts["utterances"]),
            "languages" if len(facts["languages"]) > 1 else "language": len(facts["languages"]),
        }
    else:
        figures = {"tokens": amount(facts["num_tokens"])}
        if facts["num_documents"] is not None:
            figures["documents"] = amount(facts["num_documents"])
    if facts["shards"]:
        figures[f"in {counted(facts['shards'], 'shard')}"] = byte_size(facts["bytes"])
    figures["steps an epoch"] = facts["run"]["epoch_steps"]
    figures["padding"] = percent(facts["measured"]["padding"])
    return tag("dl", [tag("div", tag("dt", k), tag("dd", value)) for k, value in figures.items()])


def _sources(survey: ColouredSurvey) -> Html:
    facts, run = survey.facts, survey.facts["run"]
    if run["frame_budget"]:
        batch = f"up to {run['frame_budget']:,} frames"
    elif survey.target.is_speech:
        batch = counted(run["batch_size"], "utterance")
    else:
        batch = f"{counted(run['batch_size'], 'row')} of {facts['sources'][0]['seq_len']:,} tokens"
    first = "The first" if run["ramp"] else "A"
    lead = " ".join([f"{first} batch holds {batch}.", *run_sentences(run, facts["mix"])])
    if skipped := facts.get("skipped"):
        lead += f" Left out: {counted(sum(skipped.values()), 'utterance')}."
    languages = facts.get("languages", {})
    spoken = None
    if len(languages) > 1 and languages.keys() != survey.datasets.keys():
        rows = [[k, v["utterances"], duration(v["hours"] * 3600)] for k, v in languages.items()]
        spoken = _folded(["language", "utterances", "audio"], rows, "languages")
    repeats = tag("p.warning", run["warning"]) if run["warning"] else None
    sources = _table(survey, *source_table(facts["sources"]))
    return _section("Data", lead, repeats, sources, spoken)


def _mix(survey: ColouredSurvey) -> Html:
    end, phases = survey.samples, survey.facts["mix"]["phases"]
    phases = [phase for phase in phases if phase["start"] < end]
    edges = [*(phase["start"] for phase in phases), end]
    plot = Plot(linear(end, "samples", most_ticks=8), linear(1, "share", as_percent, whole=False))
    floor = np.zeros(len(phases))
    for colour, label in survey.legend().items():
        own = [sum(s for n, s in p["shares"].items() if survey.colour(n) == colour) for p in phases]
        outline = [
            [(x, y) for span, y in zip(pairwise(edges), level, strict=True) for x in span]
            for level in (floor + own, floor)
        ]
        hint = f"{label}: {', then '.join(map(percent, own))}"
        plot.area(colour, outline[0] + outline[1][::-1], hint)
        floor = floor + own
    for phase in phases[1:] if len(phases) < 6 else ():
        plot.rule(phase["start"], phase_name(phase))
    lead = (
        f"Each source's share of the samples through {_span(survey)}. A source that makes more "
        "than one pass repeats its samples."
    )
    chart = plot.svg("The sources' shares over the run")
    recipe = _table(survey, *mix_table(survey.facts["mix"]))
    return _section("Mix", lead, _legend(survey), chart, recipe)


def _labels(survey: ColouredSurvey) -> Html:
    findings = survey.facts["labels"]
    if not findings:
        return _section("Labels", "No speaking rate, label length, id or speaker looks wrong.")
    notes = [
        tag("p.warning", tag("b", one["kind"].capitalize()), " ", one["message"])
        for one in findings
    ]
    return _section("Labels", "What looks wrong, over all splits.", notes)


def _span(survey: ColouredSurvey) -> str:
    return "the run" if survey.facts["run"]["steps"] else "the first epoch"


def _lengths(survey: ColouredSurvey) -> Html:
    facts = {source["name"]: source for source in survey.facts["sources"]}
    known = [name for name in survey.by_share if facts[name]["lengths"]]
    if not known:
        return _section("Lengths", "Where documents end is not known. Give --eos or --bos.")
    names, speech = known[:_MOST_HISTOGRAMS], survey.target.is_speech
    width, grid = {1: (WIDE, "one"), 2: (HALF, "two"), 4: (HALF, "two")}.get(
        len(names), (THIRD, "three")
    )
    low = min(facts[name]["lengths"]["min"] for name in names)
    high = max(facts[name]["lengths"]["max"] for name in names)
    if speech:
        edges, scale = even_edges(high, width // 11), FRAMES_A_SECOND
        x = linear(edges[-1] / scale, "seconds", most_ticks=width // 60, whole=False)
    else:
        seq_len = facts[names[0]]["seq_len"]
        low, high = min(low, seq_len), max(high, seq_len)
        edges, scale = doubling_edges(low, high, 4 if width == WIDE else 2), 1
        x = doubling(edges[0], edges[-1], "tokens", width // 50)

    figures = []
    for name in names:
        counts, own = survey.summary.lengths[name].histogram(edges), facts[name]["lengths"]
        y = linear(max(counts), "utterances" if speech else "documents", most_ticks=4)
        plot = Plot(x, y, width, 220 if width == WIDE else 180)
        for (start, stop), count in zip(pairwise(edges), counts, strict=True):
            if count:
                ends = [length_text(length, own["unit"]) for length in (start, stop - (not speech))]
                hint = f"{count:,} from {ends[0]} to {ends[1]}"
                plot.box(survey.colour(name), (start / scale, stop / scale), (0, count), hint)
        if not speech:
            plot.rule(seq_len, "seq_len")
        numbers = [f"{key} {length_text(own[key], own['unit'])}" for key in ("median", "max")]
        title = tag("b", tag("bdi", name), " ") if survey.is_mix else None
        caption = tag("figcaption", title, tag("span.note", " · ".join(numbers)))
        figures.append(tag("figure", caption, plot.svg(f"Lengths in {name}")))
    lead = "How long the utterances are, as batches hold them."
    if not speech:
        lead = "How long the documents are. Those to the right of seq_len do not fit in one row."
    if len(known) > len(names):
        lead += f" These are the {len(names)} sources with the largest shares."
    return _section("Lengths", lead, tag(f"div.columns.{grid}", figures))


def _padding(survey: ColouredSurvey) -> Html:
    shares = [1 - used / capacity for used, capacity in survey.padding]
    unit, steps = (
        survey.target.unit,
        f"first {counted(len(shares), 'batch', 'batches')}",
    )
    if not any(shares):
        return _section("Padding", f"None: every row of rank 0's {steps} is full.")
    y = linear(max(shares), "padding", as_percent, 4, whole=False)
    plot = Plot(linear(len(shares), "step", most_ticks=8), y, height=190)
    for step, share in enumerate(shares):
        if share:
            plot.box("bar", (step, step + 1), (0, share), f"Step {step}: {percent(share)}")
    total = percent(survey.facts["measured"]["padding"])
    lead = f"In rank 0's {steps}, {total} of the {unit} are padding."
    return _section("Padding", lead, plot.svg("Padding in each step"))


def _shuffle(survey: ColouredSurvey) -> Html:
    run, measured = survey.facts["run"], survey.facts["measured"]
    colours = np.array([survey.colour(name) for name in survey.datasets])
    opening = min(survey.samples // 10, 1000)
    spans = {_span(survey).capitalize(): survey.samples}
    spans |= {f"The first {opening:,} samples": opening} if opening >= 100 else {}
    figures = []
    for title, end in spans.items():
        dots, y = survey.scatter(end), linear(1, "place in its source", as_percent, whole=False)
        plot = Plot(linear(end, "samples"), y, HALF if len(spans) > 1 else WIDE, 290)
        for colour in survey.legend():
            own = colours[dots.source] == colour
            plot.dots(
                colour + ".few" * (end < 500), zip(dots.position[own], dots.place[own], strict=True)
            )
        figures.append(tag("figure", tag("figcaption", tag("b", title)), plot.svg(title)))
    expected = {
        True: f"With a full shuffle (seed {run['seed']}), expect an even cloud.",
        "local": f"A local shuffle (seed {run['seed']}) reads a few blocks at a time.",
        False: "Without a shuffle, each pass is a rising line.",
    }
    lead = (
        "Each dot is a sample: when it is drawn, and where it is stored. "
        f"{expected[run['shuffle']]} A batch reads {measured['files_in_a_batch']:,.1f} files on "
        "average."
    )
    if (correlation := measured["correlation_with_file_order"]) is not None:
        main = f"In {survey.by_share[0]}, the" if survey.is_mix else "The"
        lead += f" {main} correlation with the files' own order is {correlation:+.3f}."
    grid = tag(f"div.columns.{'two' if len(spans) > 1 else 'one'}", figures)
    return _section("Shuffle", lead, _legend(survey), grid)


def _batches(survey: ColouredSurvey, first: int, tokenizer: Any) -> Html:
    lead = "What rank 0 gets. Each bar is a row, and the shade changes where a document ends."
    if any(source.get("mask") for source in survey.facts["sources"]):
        lead += " Scored tokens are highlighted."
    if survey.target.is_speech:
        lead = "What rank 0 gets. Each bar is a row; spectrograms are shown as they are normalised."
    elif tokenizer is None:
        lead += " Give --tokenizer to read the ids as text."
    steps = range(first, first + _BATCHES)
    batches = [sample_batch(survey, step, tokenizer, step == first) for step in steps]
    return _section("Sample batches", lead, _legend(survey, ("pad", "padding")), batches)
