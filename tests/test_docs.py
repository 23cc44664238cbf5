"""Runs each page's ```python blocks in order, in a folder with the files that the docs speak of.

A block marked ```py needs a GPU, a cloud account or a long time, and is only compiled.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfeed as sf
from support.commands import run
from support.prepare import byte_level_tokenizer, loose_corpus, sentences, write_texts
from support.speech import clips, log_normal_lengths, write_corpus
from support.tokens import EOS, joined, random_documents, write_bin, write_llmc, write_megatron

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for name in ("fineweb", "stack", "openwebtext", "rows"):
        (folder / name).mkdir()

    def documents(seed):
        return random_documents(400, 3000, seed=seed)

    for seed, name in enumerate(["val_000000", "train_000001", "train_000002"]):
        opening_on_eos = np.roll(joined(documents(seed)), 1)
        write_llmc(folder / f"fineweb/fineweb_{name}.bin", opening_on_eos)
    write_megatron(folder / "stack/python_text_document", documents(3))
    write_megatron(folder / "stack/math_text_document", documents(4))
    write_bin(folder / "openwebtext/train.bin", joined(documents(5)))
    write_bin(folder / "openwebtext/val.bin", joined(documents(6)))
    np.save(folder / "rows/shard_0.npy", np.arange(64 * 512, dtype=np.uint16).reshape(64, -1) % EOS)
    languages = ["en"] * 6 + ["de", "de", "sw"]
    write_corpus(folder / "mel", clips(log_normal_lengths(360) // 4, 80, languages), per_shard=90)
    write_texts(folder / "corpus/part_0.jsonl", sentences(200))
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    chats = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in map(list, documents(7))]
    (folder / "tokenized-chats").mkdir()
    pq.write_table(pa.Table.from_pylist(chats), folder / "tokenized-chats/chats.parquet")
    loose_corpus(folder / "recordings", 8)
    return folder


def blocks(page, language):
    """Each block's code, padded so that tracebacks give the page's line numbers."""
    text = page.read_text()
    for match in re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield compile("\n" * text.count("\n", 0, match.start(1)) + match[1], str(page), "exec")


def write_configs(page):
    """A ```yaml block that begins with a comment is the file which that names."""
    for text, name in re.findall(r"^```yaml\n(# (\S+)\n.*?)^```", page.read_text(), re.S | re.M):
        Path(name).write_text(text)


@each_page
def test_the_examples_run(page, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "work"))
    write_configs(page)
    list(blocks(page, "py"))
    names = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(code, names)


def test_the_commands_run(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "work"))
    write_configs(ROOT / "docs/reference/config.md")
    with sf.load("data.yaml") as loader:
        next(loader.stream())
        Path("ckpt").mkdir()
        Path("ckpt/loader_state.json").write_text(json.dumps(loader.state_dict()))
    lines = re.findall(
        r"^shardfeed (.*)", (ROOT / "docs/reference/commands.md").read_text(), re.MULTILINE
    )
    assert lines
    for line in lines:
        assert run(*shlex.split(line)).out


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings
            ]
