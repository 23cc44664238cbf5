"""The report's sample batches: a map of each, and then some rows as text or as spectrograms."""

from collections import Counter
from itertools import groupby
from typing import Any

import numpy as np

from shardfeed._display import counted, percent
from shardfeed._errors import DataError
from shardfeed.cli.report.charts import Axis, Plot, heat_map, linear
from shardfeed.cli.report.colours import ColouredSurvey
from shardfeed.cli.report.markup import Html, tag
from shardfeed.inspection.contents import Entry, RowTokens, text_of
from shardfeed.inspection.lengths import FRAMES_A_SECOND

_MAPPED_ROWS = 64
_QUOTED_ROWS = 4
_QUOTED_DOCUMENTS = 8  # of a row
_QUOTED_STRETCHES = 8  # of a document, between changes of its loss mask
_LONGEST = 2000  # characters of a text that is quoted whole
_HEAD, _TAIL = 56, 16  # tokens that are quoted of each


def sample_batch(survey: ColouredSurvey, step: int, tokenizer: Any, opened: bool) -> Html:
    entries = survey.entries(step, tokenizer)
    rows = [[*own] for _, own in groupby(entries, lambda entry: entry["row"])]
    if survey.target.is_speech:
        width = survey.width(np.array([entry["length"] for entry in entries]))
        shape = f"{counted(len(rows), 'utterance')} of up to {width / FRAMES_A_SECOND:,.1f} s"
        shown = [_utterance(survey, row[0], width) for row in _spread(rows, _QUOTED_ROWS)]
    else:
        width = survey.target.seq_len
        shape = f"{counted(len(rows), 'row')} of {width:,} tokens"
        shown = [_row(survey, row, width, tokenizer) for row in _varied(rows)]
    padding = 1 - sum(entry["length"] for entry in entries) / (width * len(rows))
    title = tag(
        "summary", f"Step {step:,} ", tag("span.note", f"{shape}, {percent(padding)} padding")
    )
    return tag("details", title, _map(survey, rows, width), shown, open="" if opened else None)


def _spread(rows: list[list[Entry]], most: int) -> list[list[Entry]]:
    return [rows[i] for i in np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]


def _varied(rows: list[list[Entry]]) -> list[list[Entry]]:
    """Rows from as many sources as possible, preferring those that hold several documents."""
    turns: Counter[str] = Counter()
    ranked = []
    for row in sorted(rows, key=lambda row: len(row) == 1):
        turns[row[0]["source"]] += 1
        ranked.append((turns[row[0]["source"]], len(row) == 1, row[0]["row"]))
    return [rows[number] for number in sorted(n for *_, n in sorted(ranked)[:_QUOTED_ROWS])]


def _map(survey: ColouredSurvey, rows: list[list[Entry]], width: int) -> Html:
    """A bar for each row, cut where a document ends."""
    shown = _spread(rows, _MAPPED_ROWS)
    speech = survey.target.is_speech
    scale = FRAMES_A_SECOND if speech else 1
    x = linear(width / scale, "seconds" if speech else "tokens", "{:,g}".format, 9, not speech)
    ticks = [(i + 0.5, str(shown[i][0]["row"])) for i in range(0, len(shown), len(shown) // 5 + 1)]
    height = 60 + max(len(shown) * min(14, max(4, 230 // len(shown))), 28)
    plot = Plot(x, Axis(len(shown), 0, ticks, "row"), height=height)
    for place, row in enumerate(shown):
        column, ys = 0, (place + 0.08, place + 0.92)
        for number, entry in enumerate(row):
            kind = survey.colour(entry["source"]) + ".odd" * (number % 2)
            ends = (column / scale, (column + entry["length"]) / scale)
            plot.box(kind, ends, ys, _describe(entry) if len(row) < 50 else "")
            column += entry["length"]
        if column < width:
            plot.box("pad", (column / scale, width / scale), ys, f"{width - column:,} of padding")
    return plot.svg("The rows of the batch")


def _describe(entry: Entry) -> str:
    name = entry["path"].rpartition("/")[2]
    if "utterance_id" in entry:
        seconds = entry["length"] / FRAMES_A_SECOND
        return f"{entry['utterance_id']} · {entry['language']} · {seconds:.1f} s · {name}"
    document = "" if entry["document"] is None else f"document {entry['document']:,} · "
    if entry["offset_in_document"]:
        document = f"{document[:-3]}, from its token {entry['offset_in_document']:,} · "
    scored = f", {entry['scored_tokens']:,} scored" if "scored_tokens" in entry else ""
    return f"{document}{counted(entry['length'], 'token')}{scored} · {name} at {entry['offset']:,}"


def _heading(survey: ColouredSurvey, entry: Entry) -> Html:
    source = [tag(f"span.key.{survey.colour(entry['source'])}"), tag("bdi", entry["source"])]
    return tag("h4", f"Row {entry['row']:,}", source if survey.is_mix else None)


def _row(survey: ColouredSurvey, row: list[Entry], width: int, tokenizer: Any) -> Html:
    parts = []
    for number, entry in enumerate(row[:_QUOTED_DOCUMENTS]):
        stretches = survey.contents.tokens(entry).by_mask()
        quote = [_quote(stretch, tokenizer) for stretch in stretches[:_QUOTED_STRETCHES]]
        if rest := sum(len(stretch.ids) for stretch in stretches[_QUOTED_STRETCHES:]):
            quote.append(tag("span.gap", counted(rest, "token")))
        kind = survey.colour(entry["source"]) + ".odd" * (number % 2)
        body = tag("p.quote" + ("" if tokenizer else ".ids"), quote, dir="auto")
        parts.append(tag(f"div.document.{kind}", tag("p.note", _describe(entry)), body))
    notes = [counted(len(row) - len(parts), "more document")] * (len(row) > len(parts))
    if padding := width - sum(entry["length"] for entry in row):
        notes.append(f"{counted(padding, 'token')} of padding")
    ending = tag("div.document.pad", tag("p.note", " · ".join(notes))) if notes else None
    return tag("div.row", _heading(survey, row[0]), parts, ending, _mapped(row[-1]))


def _quote(stretch: RowTokens, tokenizer: Any) -> Html:
    """Both ends of some tokens, marked if the loss mask scores them."""
    ids = stretch.ids.tolist()
    quote: object = text_of(tokenizer, ids)
    if (left_out := len(ids) - _HEAD - _TAIL) > _TAIL:
        head, tail = text_of(tokenizer, ids[:_HEAD]), text_of(tokenizer, ids[-_TAIL:])
        gap = tag("span.gap", counted(left_out, "token"))
        quote = [head.rstrip("\ufffd"), gap, tail.lstrip("\ufffd")]  # it may cut a character
    return tag("mark" if stretch.is_scored else "span", quote)


def _mapped(entry: Entry) -> Html | None:
    if "mapped" not in entry:
        return None
    spans = [tag("mark" if s["scored"] else "span", s["text"][:_LONGEST]) for s in entry["mapped"]]
    quote = tag("p.quote", spans[:_QUOTED_STRETCHES], dir="auto")
    return tag("div.document.pad", tag("p.note", "After the map"), quote)


def _utterance(survey: ColouredSurvey, entry: Entry, width: int) -> Html:
    share = f"width:{entry['length'] / width:.1%}"
    try:
        picture = tag(
            "img", src=heat_map(survey.spectrogram(entry)), alt="A spectrogram", style=share
        )
    except DataError as error:
        picture = tag("p.note", str(error))
    return tag(
        "div.row",
        _heading(survey, entry),
        tag("p.note", _describe(entry)),
        tag("div.mel", picture),
        tag("p.quote", entry["text"][:_LONGEST], dir="auto"),
        _mapped(entry),
    )
