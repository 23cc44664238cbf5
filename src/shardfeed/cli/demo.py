"""`shardfeed demo`: the whole way of a batch, on data that every machine has."""

import os
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import typer

import shardfeed as sf
from shardfeed import _native
from shardfeed._display import amount
from shardfeed.cli.output import AsJson, say, show_facts, show_json
from shardfeed.formats.tokens.megatron import MegatronWriter

_END = 256  # tokens are bytes, and this one ends a document
_IDS = ("source_ids", "sample_ids")
_LANGUAGES = {"en": 1700, "de": 200, "sw": 100}

MakeLoader = Callable[..., sf.Loader]


def demo(as_json: AsJson = False) -> None:
    """Write small shards, load them, and resume at another world size.

    The text is the source of Python's standard library, a byte a token. The spectrograms are
    made-up noise. It downloads nothing, needs no PyTorch, and leaves no file behind.
    """
    with tempfile.TemporaryDirectory(prefix="shardfeed-demo-") as name:
        folder, cache = Path(name), os.environ.get("SHARDFEED_CACHE")
        os.environ["SHARDFEED_CACHE"] = str(folder / "cache")
        try:
            results = {"tokens": _tokens(folder), "speech": _speech(folder)}
        finally:
            os.environ["SHARDFEED_CACHE"] = cache or ""
    if as_json:
        show_json(results)
    else:
        _show(**results)
    if not all(result["resumed_exactly"] for result in results.values()):
        raise typer.Exit(1)


def _tokens(folder: Path) -> dict[str, Any]:
    library = Path(sysconfig.get_path("stdlib"))
    files = {"modules": sorted(library.glob("*.py")), "email": sorted(library.glob("email/*.py"))}
    corpora = {name: sf.tokens(_write_text(folder / name, paths)) for name, paths in files.items()}
    views = {"modules": corpora["modules"].windows(2048), "email": corpora["email"].pack(2048)}
    data = sf.mix(views, {"modules": 0.8, "email": 0.2})

    loader = sf.Loader(data, 32, fields="packed")
    batch, piece = loader.batch(41_337), loader.explain(41_337)[0]
    return {
        "tokens": sum(corpus.num_tokens for corpus in corpora.values()),
        "documents": sum(corpus.num_documents for corpus in corpora.values()),
        "shards": sum(len(corpus.shards) for corpus in corpora.values()),
        "batch": _shapes(batch),
        "step_41337": f"{Path(piece.path).name}, token {piece.offset:,}",
        "text": bytes(int(i) for i in batch["input_ids"][0, :48] if i < _END).decode("latin-1"),
        **_measure(loader),
        "resumed_exactly": _resumes_exactly(
            lambda world_size, **rest: sf.Loader(
                data, 24 // world_size, world_size=world_size, **rest
            )
        ),
    }


def _speech(folder: Path) -> dict[str, Any]:
    def spell(text: str, language: str) -> list[int]:
        return list(text.encode())

    speech = sf.utterances(_write_speech(folder / "mel"), tokenizer=spell)
    data = sf.mix(speech.by("language"), temperature=5)
    make_loader = partial(sf.Loader, data, frame_budget=4000)
    return {
        "utterances": len(speech),
        "hours": speech.hours,
        "batch": _shapes(make_loader().batch(0)),
        **_measure(make_loader()),
        "resumed_exactly": _resumes_exactly(make_loader),
    }


def _write_text(folder: Path, paths: list[Path]) -> Path:
    """Megatron shards, in which each top-level definition is a document."""
    folder.mkdir()
    for number in range(0, len(paths), 50):
        texts = [path.read_bytes().split(b"\n\n\n") for path in paths[number : number + 50]]
        documents = [np.append(np.frombuffer(t, np.uint8), _END) for text in texts for t in text]
        writer = MegatronWriter(folder / f"{folder.name}_{number // 50}", _END + 1)
        writer.write(np.concatenate(documents))
        writer.close(np.cumsum([len(document) for document in documents]))
    return folder


def _write_speech(folder: Path) -> Path:
    from shardfeed.formats.mel_writer import MelWriter, write_manifest

    folder.mkdir()
    random = np.random.default_rng(0)
    noise, rows = random.normal(-5, 2, (80, 1000)).astype(np.float16), []
    for language, count in _LANGUAGES.items():
        writer = MelWriter(folder / language)
        for number, frames in enumerate(random.lognormal(5.3, 0.5, count).clip(50, 1000)):
            mel, name = noise[:, : int(frames)].copy(), f"{language}{number}"
            writer.write(name, mel, f"noise number {number}", language, frames / 100, "noise")
        rows.append(writer.close())
    write_manifest(rows, folder / "manifest.parquet")
    return folder / "manifest.parquet"


def _shapes(batch: dict[str, Any]) -> dict[str, list[int]]:
    return {key: list(value.shape) for key, value in batch.items() if hasattr(value, "shape")}


def _measure(loader: sf.Loader) -> dict[str, Any]:
    with loader:
        stream, start = loader.stream(), perf_counter()
        while perf_counter() - start < 0.5:
            next(stream)
        return {"stats": loader.stats()}


def _resumes_exactly(make_loader: MakeLoader) -> bool:
    """Whether 4 ranks that stop, and 3 that go on from their state, see what 1 sees unbroken."""

    def run(world_size: int, steps: int, state: Any = None) -> tuple[list[Any], Any]:
        loaders = [
            make_loader(world_size=world_size, rank=rank, fields=_IDS) for rank in range(world_size)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        streams = [loader.stream() for loader in loaders]
        batches: Iterator[Any] = (next(stream) for _ in range(steps) for stream in streams)
        rows = [row for batch in batches for row in zip(*batch.values(), strict=True)]
        return rows, loaders[0].state_dict()

    before, state = run(4, 30)
    seen = before + run(3, 100, state)[0]
    return seen == run(1, 420)[0][: len(seen)]


def _show(tokens: dict[str, Any], speech: dict[str, Any]) -> None:
    def common(result: dict[str, Any], unit: str) -> dict[str, str]:
        stats = result["stats"]
        shares = {key[6:]: share for key, share in stats.items() if key.startswith("share/")}
        verdict = "the same samples as" if result["resumed_exactly"] else "OTHER SAMPLES THAN"
        return {
            "a batch": ", ".join(f"{key} {shape}" for key, shape in result["batch"].items()),
            "shares": ", ".join(f"{name} {share:.1%}" for name, share in shares.items()),
            "speed": f"{amount(stats[f'{unit}_per_second'])} {unit}/s, "
            f"{stats['padding']:.1%} padding",
            "resume": f"saved on 4 ranks, loaded on 3: {verdict} an unbroken run",
        }

    text = {
        "data": f"{tokens['tokens']:,} tokens, {tokens['documents']:,} documents, "
        f"{tokens['shards']} Megatron shards",
        **common(tokens, "tokens"),
        "step 41,337": f"starts at {tokens['step_41337']}: {tokens['text']!r}",
    }
    show_facts("Tokens: Python's standard library, as windows and packed documents, 80:20", text)
    say()
    counts = ", ".join(f"{count:,} {language}" for language, count in _LANGUAGES.items())
    audio = {"data": f"{counts}; {speech['hours']:.1f} hours", **common(speech, "frames")}
    show_facts("Speech: made-up spectrograms, at temperature 5 and 4,000 frames a batch", audio)
    say()
    say(f"Native path: {_native.available_isas()[0]}. Now try your own data: shardfeed bench PATH")
