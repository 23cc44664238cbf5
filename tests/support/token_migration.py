"""The data beside which shardfeed 0.1 published the indexes in tests/golden/published_tokens."""

import os

import shardfeed as sf
from support.tokens import EOS, joined, write_bin, write_megatron


def views(folder):
    """The indexes' names hold the files' sizes and times, so those are fixed."""
    documents = [[*range(4, 4 + i * 7 % 23), EOS] for i in range(40)]
    write_megatron(folder / "0", [[], *documents[:9], [], [], *documents[9:20], []])
    write_bin(folder / "1.bin", joined(documents[20:]))
    for path in folder.glob("[01].*"):
        os.utime(path, ns=(10**18, 10**18))
    corpus = sf.tokens(folder / "[01].bin", eos=EOS)
    return [
        corpus.pack(16),
        corpus.pack(22, too_long="skip", document_multiple=2),
        corpus.where("length != 8").pack(32),
        corpus.split(a=1, b=1)["b"].pack(32),
    ]


def filtered(folder):
    """A corpus that a stored column filters. `table.arrow` is among the golden files."""
    os.utime(folder / "table.arrow", ns=(10**18, 10**18))
    return sf.tokens(folder / "table.arrow").where("score > 1")
