"""Users keep their configs, so those in golden/configs give the same batches in every release.

Add to them; never change one, or its digest.
"""

import hashlib
import re
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

import shardfeed as sf
from shardfeed.config import keys

GOLDEN = Path(__file__).parents[1] / "golden" / "configs"

# The keys of the first release. Stored configs use them, so none may be renamed or removed.
RELEASED_KEYS = """
    align batch_size bos by columns device drop_last dtype end_token eos fields frame_budget
    max_frames max_tokens mel_dtype method normalize pad_id pad_multiple pad_to prefetch rank root
    schedule seed segments seq_len shuffle size sources split split_by splits storage_options
    stored_pad temperature threads tokenizer tokens too_long utterances view vocab_size weight
    weights world_size
""".split()  # noqa: SIM905

pytestmark = pytest.mark.filterwarnings("ignore:.*drops", "ignore:.*loses")


def one_corpus():
    corpus = sf.tokens("web", split="train", bos=99, vocab_size=100)
    return sf.Loader(corpus.windows(16), 4, fields="packed", seed=7)


def megatron():
    names = ["books/text_document", "code/text_document"]
    views = {n: sf.tokens(n).split(train=98, val=2, test=0)["train"].windows(8) for n in names}
    return sf.Loader(sf.mix(views, [30, 70], method="megatron", size=10_000), 6)


def mix():
    books, code = (sf.tokens(f"{name}/text_document") for name in ("books", "code"))
    views = {
        "web": sf.tokens("web", split="train", eos=99).pack(32, pad_id=1),
        "books": books.split(train=9, val=1)["train"].rows(32, pad_id=1, stored_pad=0),
        "code": code.split(train=9, val=1)["train"].windows(32),
    }
    data = sf.mix(views, [2, 1, 1], schedule={10: [1, 0, 3]})
    settings = {"shuffle": "local", "drop_last": False, "rank": 1, "world_size": 2}
    return sf.Loader(data, 3, fields=("hf", "source_ids"), **settings)


def records():
    view = sf.tokens("web", split="train").blocks(12, end_token=98, segments=(4, 8))
    return sf.Loader(view, 2, shuffle=False)


def speech():
    whole = sf.utterances(
        "mel/manifest.parquet",
        tokenizer=Tokenizer.from_file("tokenizer.json"),
        normalize="none",
        max_frames=60,
        max_tokens=3,
        too_long="truncate",
        mel_dtype="float32",
    )
    languages = whole.split(train=80, val=20)["train"].by("language")
    data = sf.mix(languages, {"en": 8, "no": 1, "de": 1}, temperature=2)
    return sf.Loader(data, 6, frame_budget=256, pad_multiple=8)


def speech_sources():
    read, talk = (sf.utterances(f"mel/shard_00{i}.tar", normalize="none") for i in (0, 1))
    sources = {f"read/{name}": part for name, part in read.by("language").items()}
    return sf.Loader(sf.mix({**sources, "talk": talk}, [1, 2, 3, 4]), 4, pad_to=100)


DIGESTS = {
    one_corpus: "8cc2714417deb8af",
    megatron: "7cc062d24bdcd594",
    mix: "7b069adb182d9d23",
    records: "725042b609b5307b",
    speech: "c1da7abd373ba017",
    speech_sources: "e551e11e1859f5d6",
}


def digest(loader):
    """Without `scored`, which the preset "speech" has gained since."""

    def listed(value):
        if isinstance(value, list):
            return [*map(listed, value)]
        return value.tolist() if isinstance(value, np.ndarray) else value

    with loader:
        batches = [
            sorted((k, listed(v)) for k, v in b.items() if k != "scored")
            for b in islice(loader.stream(), 12)
        ]
    return hashlib.sha256(repr(batches).encode()).hexdigest()[:16]


@pytest.mark.parametrize("by_hand", DIGESTS, ids=lambda function: function.__name__)
def test_a_stored_config_gives_its_batches(by_hand, data, monkeypatch):
    cut = {"split_by": "document"} if by_hand is megatron else {}  # which it must now name
    loader = sf.load(shutil.copy(GOLDEN / f"{by_hand.__name__}.yaml", data), **cut)
    monkeypatch.chdir(data)
    expected = by_hand()
    assert loader.state_dict() == expected.state_dict()
    assert digest(loader) == digest(expected) == DIGESTS[by_hand]


def test_the_stored_configs_use_every_key():
    assert {path.stem for path in GOLDEN.iterdir()} == {one.__name__ for one in DIGESTS}
    used = {key for path in GOLDEN.iterdir() for key in re.findall(r"(\w+):", path.read_text())}
    assert set(RELEASED_KEYS) - used == {"device", "storage_options"}
    assert set(RELEASED_KEYS) - keys.AT_TOP.keys() == {"weight"}
    assert "weight" in keys.IN_SOURCE
