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

import shardfeed as sf
from shardfeed import _native
from shardfeed._display import amount
from shardfeed.cli.output import say, show_facts, show_json

_IDS = ("source_ids", "sample_ids")
_LANGUAGES = {"en": 1700, "de": 200, "sw": 100}

MakeLoader = Callable[..., sf.Loader]


def demo(as_json: bool = False) -> None:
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
        text, speech = results.values()
        _show("Tokens: Python's standard library, as windows and packed documents", "tokens", text)
        _show("Speech: made-up spectrograms, at temperature 5", "frames", speech)
        say(f"Native path: {_native.available_isas()[0]}. Try your own data: shardfeed bench PATH")
    if not all(result["resumed_exactly"] for result in results.values()):
        raise SystemExit(1)


def _tokens(folder: Path) -> dict[str, Any]:
    library, corpora = Path(sysconfig.get_path("stdlib")), {}
    for name, pattern in {"modules": "*.py", "email": "email/*.py"}.items():
        text = b"".join(path.read_bytes() for path in sorted(library.glob(pattern)))
        ids = np.frombuffer(text.replace(b"\n\n\n", b"\0"), np.uint8)  # a definition a document
        np.save(folder / f"{name}.npy", ids.astype(np.uint16))
        corpora[name] = sf.tokens(folder / f"{name}.npy", eos=0)
    views = {"modules": corpora["modules"].windows(2048), "email": corpora["email"].pack(2048)}
    data = sf.mix(views, {"modules": 0.8, "email": 0.2})

    def make_loader(world_size: int, **settings: Any) -> sf.Loader:
        return sf.Loader(data, 24 // world_size, world_size=world_size, **settings)

    loader = sf.Loader(data, 32, fields="packed")
    ids, piece = loader.batch(41_337)["input_ids"][0, :48], loader.explain(41_337)[0]
    return {
        "data": f"{sum(corpus.num_tokens for corpus in corpora.values()):,} tokens",
        "step 41,337": f"starts at token {piece.offset:,} of {Path(piece.path).name}: "
        + repr("".join(map(chr, ids))),
        **_measure(loader, make_loader),
    }


def _speech(folder: Path) -> dict[str, Any]:
    manifest = _write_speech(folder / "mel")
    speech = sf.utterances(manifest, tokenizer=lambda text, language: list(text.encode()))
    make_loader = partial(
        sf.Loader, sf.mix(speech.by("language"), temperature=5), frame_budget=4000
    )
    counts = ", ".join(f"{count:,} {language}" for language, count in _LANGUAGES.items())
    return {"data": f"{counts}; {speech.hours:.1f} hours", **_measure(make_loader(), make_loader)}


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


def _measure(loader: sf.Loader, make_loader: MakeLoader) -> dict[str, Any]:
    with loader:
        stream, start = loader.stream(), perf_counter()
        shapes = {key: one.shape for key, one in next(stream).items() if hasattr(one, "shape")}
        for count, _ in enumerate(stream):
            if count >= 200 and perf_counter() - start > 0.5:  # fewer would not show the shares
                break
        stats = loader.stats()
    return {"batch": shapes, "stats": stats, "resumed_exactly": _resumes_exactly(make_loader)}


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


def _show(title: str, unit: str, result: dict[str, Any]) -> None:
    stats = result["stats"]
    shares = {key[6:]: share for key, share in stats.items() if key.startswith("share/")}
    verdict = "the same samples as" if result["resumed_exactly"] else "OTHER SAMPLES THAN"
    facts = {
        "data": result["data"],
        "a batch": ", ".join(f"{key} {[*shape]}" for key, shape in result["batch"].items()),
        "shares": ", ".join(f"{name} {share:.1%}" for name, share in shares.items()),
        "speed": f"{amount(stats[f'{unit}_per_second'])} {unit}/s, {stats['padding']:.1%} padding",
        "resume": f"saved on 4 ranks, loaded on 3: {verdict} an unbroken run",
        "step 41,337": result.get("step 41,337"),
    }
    show_facts(title, facts)
    say()
