"""Compares the fast engine's ids with those of `tokenizers`, for every kind that may use it.

    python benchmarks/engines.py [DOCUMENTS.jsonl.gz ...] [--step N] [--kind KIND] [--also FILE]

Every Unicode code point (or every Nth) is put between letters, digits, signs and spaces, and
encoded with a vocabulary that shows each word boundary. So are random texts. The documents are
encoded with real vocabularies. Run it before adding a version or a pattern to formats/engines.py.
"""

import argparse
import gzip
import json
import sys
from pathlib import Path

from harness import figure
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.engines import (
    KINDS,
    differences,
    of_kind,
    random_texts,
    revealing_tokenizer,
    texts_around,
)

REAL = [
    "openai-community/gpt2",
    "openai/whisper-tiny",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def documents(paths):
    for path in paths:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
            yield from (json.loads(line)["text"] for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("documents", nargs="*", type=Path)
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--kind", choices=KINDS, action="append", help="by default, all")
    parser.add_argument("--also", action="append", default=[], help="another tokenizer.json")
    args = parser.parse_args()
    revealing, real = (
        revealing_tokenizer(),
        {name: Tokenizer.from_pretrained(name) for name in REAL},
    )
    real |= {path: Tokenizer.from_file(path) for path in args.also}
    checks = [(f"{name}, documents", one, documents(args.documents)) for name, one in real.items()]
    checks += [
        (f"{name}, random texts", one, random_texts(50_000 // args.step))
        for name, one in real.items()
    ]
    for kind in args.kind or KINDS:
        checks += [
            (
                f"{kind}, code points",
                of_kind(revealing, kind),
                texts_around(range(0, 0x110000, args.step)),
            ),
            (f"{kind}, random texts", of_kind(revealing, kind), random_texts(50_000 // args.step)),
            (f"{kind}, documents", of_kind(real[REAL[0]], kind), documents(args.documents)),
        ]
    failed = False
    for name, tokenizer, texts in checks:
        found = differences(tokenizer, texts)
        figure(f"{name}: texts that differ", len(found), at_most=0)
        failed |= bool(found)
    sys.exit(failed)
