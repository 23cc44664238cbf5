"""Every way in gives the same data or the same refusal.

A corpus is some numbered shards, each of a split or of none. It is written as tokens, as text and
as audio, and read as a folder, a pattern and a list; in place and through `prepare`; from a disk
and from a bucket. A plain model of the rules says which shards should come.
"""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardfeed as sf
from support.prepare import audio_bytes, json_lines, tone, word_tokenizer, write_files

pytestmark = pytest.mark.filterwarnings("ignore:.*leaves out")

REFUSED = "refused"
SPELLINGS = {
    "train": ["train", "Train"],
    "val": ["val", "validation"],
    "test": ["test"],
    None: ["part"],
}
STYLES = ["{word}_{n}", "{word}/shard_{n}", "s{n}/data.{word}"]
MOST = 4
TOKENIZER = word_tokenizer({"</s>": 0, "<unk>": 1, **{f"w{n}": 10 + n for n in range(MOST)}})


@st.composite
def corpora(draw):
    """Each shard's split and its path without the suffix, in the order of the paths."""
    style = draw(st.sampled_from(STYLES))
    splits = draw(st.lists(st.sampled_from(["train", *SPELLINGS]), min_size=2, max_size=MOST))
    words = {split: draw(st.sampled_from(SPELLINGS[split])) for split in SPELLINGS}
    names = [style.format(word=words[split], n=n) for n, split in enumerate(splits)]
    return sorted(zip(names, splits, strict=True))


def expected(shards, split, is_folder):
    def of(wanted):
        return [n for n, (_, own) in enumerate(shards) if own == wanted]

    held = {own for _, own in shards}
    if split == "all" or (split is None and (len(held) == 1 or held == {"train", None})):
        return list(range(len(shards)))
    if split is None:
        return of("train") if is_folder and "train" in held and None not in held else REFUSED
    return of(split) or (split == "train" and held != {None} and of(None)) or REFUSED


class Tokens:
    suffix = ".parquet"

    def write(self, root, name, n):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        table = {"input_ids": [[5, 10 + n, 0]], "labels": [[-100, 10 + n, 0]]}
        pq.write_table(pa.table(table), f"{root}/{name}.parquet")

    def in_place(self, paths, **options):
        rows = sf.tokens(paths, **options).rows(3)
        assert all(rows[n]["targets"][0] == rows[n]["input_ids"][1] for n in range(len(rows)))
        return [int(rows[n]["input_ids"][1]) - 10 for n in range(len(rows))]

    def prepared(self, paths, out, **options):
        return self.in_place(sf.prepare.text(paths, out=out, workers=1, **options).folder)


class Text:
    suffix, in_place = ".jsonl", None

    def write(self, root, name, n):
        write_files(root, {f"{name}.jsonl": json_lines([{"text": f"w{n}"}])})

    def prepared(self, paths, out, **options):
        sf.prepare.text(paths, tokenizer=TOKENIZER, eos=0, out=out, workers=1, **options)
        corpus = sf.tokens(out)
        return [int(corpus.document(n)[0]) - 10 for n in range(corpus.num_documents)]


class Audio:
    suffix = ".csv"

    def write(self, root, name, n):
        clip = f"{Path(name).parent}/clips/{n}.wav"
        manifest = f"id,audio,text\nu{n},clips/{n}.wav,number {n}\n".encode()
        write_files(root, {f"{name}.csv": manifest, clip: audio_bytes(tone(seconds=0.1))})

    def in_place(self, paths, **options):
        speech = sf.utterances(paths, **options)
        return [int(speech[n]["transcript"][-1]) for n in range(len(speech))]

    def prepared(self, paths, out, **options):
        sf.prepare.speech(paths, features="whisper", out=out, workers=1, **options)
        return self.in_place(out)


def outcome(read, *arguments, **options):
    try:
        return read(*arguments, **options)
    except sf.ConfigError as error:
        assert "split" in str(error)  # noqa: PT017
        return REFUSED


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("kind", [Tokens(), Text(), Audio()], ids=["tokens", "text", "audio"])
@settings(max_examples=15)
@given(shards=corpora(), split=st.sampled_from([None, None, "train", "val", "all"]))
def test_every_way_in_agrees(kind, s3, tmp_path, shards, split):
    beside_others = "/" not in shards[0][0] and len({own is None for _, own in shards}) > 1
    assume(not (isinstance(kind, Audio) and beside_others))  # such manifests may share clips
    work = Path(tempfile.mkdtemp(dir=tmp_path))
    for n, (name, _) in enumerate(shards):
        kind.write(work / "data", name, n)
    for root, options in ((work / "data", None), (s3.upload(work / "data"), s3.options())):
        listed = [f"{root}/{name}{kind.suffix}" for name, _ in shards]
        for paths in (root, f"{root}/**/*{kind.suffix}", listed):
            right = expected(shards, split, is_folder=paths is root)
            arguments = {"split": split, "storage_options": options}
            if kind.in_place:
                assert outcome(kind.in_place, paths, **arguments) == right, paths
            out = tempfile.mkdtemp(dir=work)
            assert outcome(kind.prepared, paths, out, **arguments) == right, paths
