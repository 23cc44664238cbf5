import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib import image

import shardfeed as sf
from shardfeed.cli.report.charts import heat_map
from support.commands import error_of, run, run_json, write_tokenizer
from support.speech import clips, write_corpus
from support.tokens import joined, random_documents, write_bin, write_megatron

MARKUP = "\"'></title></svg><script>alert(1)</script><img src=x onerror=y>&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text("utf-8"))
        self.text = "".join(self.texts)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, name):
        return [attributes for found, attributes in self.elements if found == name]


@pytest.fixture
def report(tmp_path):
    def report(*args):
        facts = run_json("report", *args, "--out", tmp_path / "report.html")
        page = Page(tmp_path / "report.html")
        for name, attributes in page.elements:  # it needs nothing else, and runs nothing
            assert name not in ("script", "link", "iframe", "a")
            assert attributes.get("src", "data:").startswith("data:")
            assert not any(key.startswith("on") for key in attributes)
            assert not {"nan", "inf"} & set(attributes.values())
        return facts, page

    return report


def test_a_mix_of_tokens(tmp_path, report):
    for seed, name in enumerate("ab"):
        write_megatron(tmp_path / name, random_documents(900, 50, seed=seed, eos=9))
    tokenizer = write_tokenizer(tmp_path / "words.json", [f"{i}{MARKUP}" for i in range(10)])
    config = tmp_path / "a.yaml"
    config.write_text(
        f"sources:\n  x{MARKUP}: a\n  code: b\nweights: 3,1\nschedule: {{100: [1, 1]}}\n"
        "view: pack\nseq_len: 64\nbatch_size: 8"
    )
    facts, page = report(config, "--steps", 25, "--step", 4, "--tokenizer", tokenizer)
    for text in ["Mix", "Lengths", "Padding", "Shuffle", f"x{MARKUP}", "62.5%", "Step 6 "]:
        assert text in page.texts
    charts = [base64.b64decode(one["src"].partition(",")[2]) for one in page.all("img")]
    assert all(colour in charts[0] for colour in (b"#3b76d1", b"#e58a2b"))

    loader = sf.load(config, fields=("lm", "attention_mask"))
    masks = [loader.batch(step)["attention_mask"] for step in range(25)]
    assert facts["measured"]["padding"] == pytest.approx(1 - np.mean(masks))
    assert abs(facts["measured"]["correlation_with_file_order"]) < 0.2
    assert f"{MARKUP} 9{MARKUP}" in page.text  # a document's end, decoded
    quoted = {
        p.row for p in loader.explain(4) if f"{p.path[-5:]} · offset {p.offset:,} " in page.text
    }
    assert len(quoted) >= 4


def test_speech(tmp_path, report):
    some = clips(np.arange(60) * 7 % 90 + 1, languages=(MARKUP, "de"))
    for clip in some:
        clip.transcript = f"{MARKUP}\u202e\0"
    manifest = write_corpus(tmp_path, some)
    facts, page = report(manifest, "--frame-budget", 400, "--set", "pad_multiple=16")
    assert f"{MARKUP}\\u202e\\x00" in page.texts
    assert MARKUP in page.texts
    assert sum("image/png" in one["src"] for one in page.all("img")) == 12
    loader = sf.Loader(sf.utterances(manifest), frame_budget=400, pad_multiple=16)
    assert facts["measured"]["steps"] == len(list(loader))
    assert facts["measured"]["padding"] == pytest.approx(loader.stats()["padding"])


def test_a_spectrogram_is_a_png_with_the_low_bands_at_the_bottom():
    mel = np.zeros((8, 2000), np.float16)
    mel[:2, :1000] = 1
    picture = image.imread(io.BytesIO(base64.b64decode(heat_map(mel, 100).partition(",")[2])))
    bright = picture[..., :3].mean(axis=2) > 0.5
    np.testing.assert_array_equal(bright, mel[::-1, ::20] == 1)


def test_no_shuffle_shows_and_unknown_documents_are_said(tmp_path, report):
    path = write_bin(tmp_path / "a.bin", range(4001))
    facts, page = report(path, "--seq-len", 4, "--set", "shuffle=false")
    assert facts["measured"]["correlation_with_file_order"] == pytest.approx(1)
    assert "0 1 2 3" in page.texts
    assert "Give --eos or --bos" in page.text


def test_stored_padding_counts_as_padding(tmp_path, report):
    np.save(tmp_path / "a.npy", np.array([[5, 6, 7, 1], [5, 1, 1, 1], [1] * 4], np.uint16))
    options = "--view", "rows", "--seq-len", 4, "--batch-size", 3, "--set", "stored_pad=1"
    facts, page = report(tmp_path / "a.npy", *options)
    assert facts["measured"]["padding"] == pytest.approx(2 / 3)
    assert "3 rows of 4 tokens, 66.7% padding" in page.texts


def test_many_sources_and_tiny_ones(tmp_path, report):
    for number in range(40):
        write_bin(tmp_path / f"{number}.bin", joined(random_documents(9, seed=number, eos=9)))
    (tmp_path / "a.yaml").write_text(f"sources: {[f'{n}.bin' for n in range(40)]}\neos: 9")
    assert "33 other sources" in report(tmp_path / "a.yaml")[1].texts
    assert report(write_bin(tmp_path / "two.bin", [5, 9]), "--eos", 9)[0]["num_tokens"] == 2
    assert (
        report(write_corpus(tmp_path / "mel", clips([1])), "--batch-size", 1)[0]["utterances"] == 1
    )


def test_only_a_report_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_bin(tmp_path / "a.bin", range(999)).read_bytes()
    for _ in range(2):
        assert "Wrote report.html" in run("report", "a.bin").out
    assert "is no report" in error_of("report", "a.bin", "-o", "a.bin")
    assert "Cannot write" in error_of("report", "a.bin", "-o", "none/a.html")
    assert (tmp_path / "a.bin").read_bytes() == data


def test_the_ranks_balance_is_that_of_their_batches(tmp_path, report):
    path = write_bin(tmp_path / "a.bin", joined(random_documents(300, 60, eos=99)))
    sizes = {"batch_size": 1, "global_batch_size": 8, "world_size": 4}
    options = [word for key, n in sizes.items() for word in ("--" + key.replace("_", "-"), n)]
    options += ["--eos", 99, "--view", "pack", "--seq-len", 64, "--steps", 5]
    facts, page = report(path, *options)

    view = sf.tokens(path, eos=99).pack(64)
    loaders = [sf.Loader(view, rank=rank, fields="seq_lengths", **sizes) for rank in range(4)]
    lengths = [[one.batch(step)["seq_lengths"] for one in loaders] for step in range(10)]
    costs = np.array([[one @ one for one in step] for step in lengths]).reshape(5, 2, 4)
    balance = facts["measured"]["balance"]
    assert balance["busy"] == pytest.approx(costs.sum() / 4 / costs.sum(1).max(1).sum(), abs=0.01)
    assert balance["busy_in_step"] == pytest.approx(costs.sum() / 4 / costs.max(2).sum(), abs=0.01)
    assert "the 4 ranks are busy" in page.text
    assert (
        report(path, *options, "--no-balance")[0]["measured"]["balance"]["busy"] < balance["busy"]
    )


def test_a_token_budget_pads_to_the_longest_row(tmp_path, report):
    path = write_bin(tmp_path / "a.bin", joined(random_documents(300, 60, eos=99)))
    options = ("--eos", 99, "--view", "rows", "--seq-len", 512, "--token-budget", 512)
    facts, page = report(path, *options)
    view = sf.tokens(path, eos=99).rows(512)
    masks = [one["attention_mask"] for one in sf.Loader(view, token_budget=512, fields="hf")]
    padding = 1 - sum(map(np.sum, masks)) / sum(map(np.size, masks))
    assert facts["measured"]["padding"] == pytest.approx(padding)
    assert "up to 512 tokens" in page.text
    assert "up to 512 tokens" in run("bench", path, *options, "--seconds", 0.01).out
