"""`shardfeed prepare text`, `chat` and `speech`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from shardfeed._errors import ConfigError
from shardfeed.cli.output import AsJson, say, show_facts, show_json

if TYPE_CHECKING:
    from shardfeed.prepare import Summary

app = typer.Typer(help="Turn raw text, chats or audio into shards.", no_args_is_help=True)

Out = Annotated[
    str,
    typer.Option(metavar="DIR", help="A new or empty folder or bucket URL, or one to be finished."),
]
SkipBad = Annotated[
    bool,
    typer.Option("--skip-bad", help="Count bad records and list them in skipped.log; do not stop."),
]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="How many processes. [default: one a core]")
]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Work on a Ray cluster: HOST:PORT, or auto.")
]
ShardTokens = Annotated[
    int, typer.Option(metavar="N", help="End a shard soon after this many tokens.")
]
Engine = Annotated[
    str, typer.Option(metavar="auto|tokenizers", help="auto is faster where the ids are the same.")
]

_TOKENIZER_HELP = "A name on the Hugging Face Hub, or a tokenizer.json."
_LABELS = {
    "empty": "empty documents left out",
    "inner_ends": "end tokens inside documents",
    "dropped_reasoning": "turns without their reasoning",
    "dropped_tool_use": "turns without their tool calls or results",
    "skipped": "bad records skipped",
}


@app.command()
def text(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            help="Files, folders, patterns or URLs: JSON, Parquet, Arrow, CSV or text; plain, "
            "gzip, zstd, xz or bzip2.",
        ),
    ],
    out: Out,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{_TOKENIZER_HELP} Ids need none.")
    ] = None,
    column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The column of text or ids, if not plain to see: body, data.text, or #2 in a CSV "
            "with no header.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Columns to store beside the shards, for filters."),
    ] = None,
    mask: Annotated[
        str | None, typer.Option(metavar="NAME", help="The loss mask of a column of ids.")
    ] = None,
    no_mask: Annotated[
        bool, typer.Option("--no-mask", help="Ignore labels and masks beside a column of ids.")
    ] = False,
    lines: Annotated[
        bool, typer.Option("--lines", help="Make each line of a text file a document.")
    ] = False,
    eos: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="The token or id after each document. [default: found]"),
    ] = None,
    bos: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="A token or id before each document.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="megatron|llmc|npy")] = "megatron",
    shard_tokens: ShardTokens = 100_000_000,
    engine: Engine = "auto",
    skip_bad: SkipBad = False,
    workers: Workers = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize documents into shards, in input order.

    If it is stopped, the same command finishes the rest.
    """
    from shardfeed import prepare

    if mask and no_mask:
        raise ConfigError("--mask and --no-mask contradict each other. Give one.")
    summary = prepare.text(
        inputs,
        tokenizer=tokenizer,
        out=out,
        column=column,
        keep=",".join(keep) if keep else (),
        mask=False if no_mask else mask,
        lines=lines,
        eos=_token(eos),
        bos=_token(bos),
        format=format,
        shard_tokens=shard_tokens,
        engine=engine,
        skip_bad=skip_bad,
        workers=workers,
        ray=ray,
    )
    _report(summary, as_json, f"sf.tokens({str(summary.folder)!r})")


@app.command()
def chat(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            help="Files, folders, patterns or URLs of JSON, Parquet, Arrow or CSV: messages, "
            "ShareGPT, prompt and completion, or Alpaca.",
        ),
    ],
    tokenizer: Annotated[str, typer.Option(metavar="NAME", help=_TOKENIZER_HELP)],
    out: Out,
    template: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A Jinja chat template. [default: the tokenizer's]"),
    ] = None,
    train_on: Annotated[
        str, typer.Option(metavar="assistant|last|all", help="Which turns are scored.")
    ] = "assistant",
    column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The turns' column, if its name is unusual.")
    ] = None,
    shard_tokens: ShardTokens = 100_000_000,
    engine: Engine = "auto",
    skip_bad: SkipBad = False,
    workers: Workers = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize conversations into shards with loss masks, and show what is scored in one.

    If it is stopped, the same command finishes the rest.
    """
    from shardfeed import prepare

    summary = prepare.chat(
        inputs,
        tokenizer=tokenizer,
        out=out,
        template=template,
        train_on=train_on,
        column=column,
        shard_tokens=shard_tokens,
        engine=engine,
        skip_bad=skip_bad,
        workers=workers,
        ray=ray,
    )
    if summary.example and not as_json:
        say("One conversation, with its scored tokens marked [[like this]]:\n")
        say(_shortened(summary.example) + "\n")
    _report(summary, as_json, f"sf.tokens({str(summary.folder)!r}).pack(seq_len)")


@app.command()
def speech(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            help="Folders or manifests: NeMo, Common Voice, audiofolder, LJSpeech, LibriSpeech, "
            "Lhotse, Kaldi, Hugging Face; or audio with .txt or .lab files, loose or in tars.",
        ),
    ],
    features: Annotated[
        str, typer.Option(metavar="whisper|nemo|cohere|kaldi", help="The log-mel recipe.")
    ],
    out: Out,
    bands: Annotated[
        int | None,
        typer.Option(metavar="N", help="128 for Whisper large-v3. [default: 80; cohere: 128]"),
    ] = None,
    mel_dtype: Annotated[str, typer.Option(metavar="float16|float32")] = "float16",
    language: Annotated[
        str | None, typer.Option(metavar="CODE", help="For clips that have none. [default: und]")
    ] = None,
    language_pattern: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="Finds the language in a path, as 'fleurs-(..)-' does."),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OURS=THEIRS",
            help="A manifest's name for audio, transcript, language, segment_id, offset, end, "
            "duration or channel.",
        ),
    ] = None,
    root: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Where a manifest's audio is, if it has moved."),
    ] = None,
    shard_utterances: Annotated[int, typer.Option(metavar="N", help="Utterances a tar.")] = 5000,
    skip_bad: SkipBad = False,
    workers: Workers = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Turn audio into mel tars and manifest.parquet, in input order.

    If it is stopped, the same command finishes the rest.
    """
    from shardfeed import prepare

    pairs = [pair.partition("=") for pair in column or ()]
    if not all(theirs for _, _, theirs in pairs):
        raise ConfigError("--column takes OURS=THEIRS, as in --column transcript=sentence.")
    summary = prepare.speech(
        inputs,
        features=features,
        out=out,
        bands=bands,
        mel_dtype=mel_dtype,
        language=language,
        language_pattern=language_pattern,
        columns={ours: theirs for ours, _, theirs in pairs},
        root=root,
        shard_utterances=shard_utterances,
        skip_bad=skip_bad,
        workers=workers,
        ray=ray,
    )
    _report(summary, as_json, f"sf.utterances({f'{summary.folder}/manifest.parquet'!r})")


def _token(typed: str | None) -> int | str | None:
    return int(typed) if typed and typed.isdecimal() else typed


def _shortened(example: str) -> str:
    """Cut the middle out of long stretches, as their ends show whether the mask is right."""
    stretches = re.split(r"(\[\[|\]\])", example)
    return "".join(s if len(s) <= 700 else f"{s[:300]} [...] {s[-300:]}" for s in stretches)


def _report(summary: "Summary", as_json: bool, opening: str) -> None:
    if as_json:
        show_json({**vars(summary), "folder": str(summary.folder)})
        return
    facts: dict[str, object] = {}
    for name, count in summary.counts.items():
        if name == "samples":
            seconds = count / 16_000
            facts["audio"] = (
                f"{seconds / 3600:,.2f} hours" if seconds > 3600 else f"{seconds:.1f} s"
            )
        elif name == "shards" and summary.reused:
            facts[name] = f"{count:,} ({summary.reused:,} from an earlier run)"
        elif count or name not in _LABELS:
            facts[_LABELS.get(name, name)] = count
    facts |= {name: value for name in ("column", "engine") if (value := getattr(summary, name))}
    show_facts(f"Prepared {summary.folder} in {summary.seconds:,.1f} s", facts)
    if summary.counts["shards"]:
        say(f"Open it with {opening}")
