import json
import shutil

import pytest

import shardfeed as sf
from shardfeed.storage import entries, indexes
from support.commands import error_of, run, run_json, write_tokenizer
from support.speech import clips, write_corpus
from support.tokens import joined, random_documents, write_bin

pytestmark = pytest.mark.filterwarnings("ignore")

CONFIGS = {
    "text": "tokens: web/\neos: 99\nview: pack\nseq_len: 32\nsplits: 8,2,0\nbatch_size: 2\n",
    "speech": "utterances: mel/manifest.parquet\nby: language\nsplits: 8,2\nframe_budget: 99\n",
}


@pytest.fixture
def folder(tmp_path):
    for name in ("web", "web2"):
        (tmp_path / name).mkdir()
        write_bin(tmp_path / name / "a.bin", joined(random_documents(99, eos=99)))
    write_corpus(tmp_path / "mel", clips([20] * 40, languages="ab"), 20)
    for name, text in CONFIGS.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    return tmp_path


def assert_needs_no_building(config, **overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexes, "IndexWriter", lambda *_: pytest.fail("an index is being built"))
        for split in ("train", "val"):
            assert sf.load(config, split=split, **overrides).batch(0)


def covered(result):
    return {info["covers"].split("/")[-2] for info in result["cached"]}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_job_builds_nothing_afterwards(folder, kind):
    built = run_json("index", folder / f"{kind}.yaml")
    assert built["cached"] == run_json("index", "--list")["cached"] != []
    assert_needs_no_building(folder / f"{kind}.yaml")


def test_listing_and_clearing_keep_to_the_path(folder):
    for path in ("text.yaml", "speech.yaml"):
        run("index", folder / path)
    assert "None is needed" in run("index", folder / "web2").out
    assert "documents-" in run("index", folder / "web2", "--eos", 99).out
    for path in ("web", "web/a", "web/*.bin", "text.yaml"):
        assert covered(run_json("index", folder / path, "--list")) == {"web"}

    shutil.rmtree(folder / "web")
    assert covered(run_json("index", folder / "web", "--clear")) == {"web"}
    assert covered(run_json("index", "--list")) == {"web2", "mel"}
    assert "Deleted from the cache" in run("index", "--clear").out
    assert run_json("index", "--list")["cached"] == []


def test_raw_data_is_prepared_verified_listed_and_cleared(folder, cache):
    write_tokenizer(folder / "tokenizer.json", ["?", "a", "</s>"])
    (folder / "raw.jsonl").write_text('{"text": "a a a"}\n' * 20)
    config = folder / "raw.yaml"
    config.write_text(
        "text: raw.jsonl\ntokenizer: tokenizer.json\nview: pack\nseq_len: 8\nbatch_size: 2"
    )
    assert "without PATH" in error_of("index", config, "--list")
    assert run_json("index", config)["cached"]
    assert run_json("verify", config)["tokens"] == 80
    assert "80" in run("inspect", config).out
    assert "a a a" in run("explain", config, "--step", 0).out
    size = run_json("index", "--list")["prepared_bytes"]
    assert (size > 160, run_json("index", "--clear")["prepared_bytes"]) == (True, 0)  # in use
    entries._in_use.pop(next(cache.glob("prepared/*/shardfeed.json")).parent).close()
    assert run_json("index", "--clear")["prepared_bytes"] == size
    assert run_json("index", "--list")["prepared_bytes"] == 0


def test_what_makes_no_sense_is_refused():
    assert "Give the PATH" in error_of("index")
    assert "Give the PATH" in error_of("index", "--clear", "--unpublish")
    assert "at a time" in error_of("index", "--list", "--clear")


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("remote", [False, True])
def test_published_indexes_serve_another_node(folder, kind, remote, request):
    config, overrides, options = folder / f"{kind}.yaml", {}, []
    if remote:
        s3 = request.getfixturevalue("s3")
        overrides = {"storage_options": s3.options()}
        config.write_text(f"{CONFIGS[kind]}storage_options: {json.dumps(s3.options())}")
        config = f"{s3.upload(folder)}/{kind}.yaml"
        options = [f"--set=storage_options.{key}={value}" for key, value in s3.options().items()]
    published = run_json("index", config, "--publish", *options)["published"]
    listed = run_json("index", config, "--list", *options)["published"]
    assert {one["path"] for one in published} == {one["path"] for one in listed} != set()

    run("index", "--clear")
    assert_needs_no_building(config, **overrides)
    assert run_json("index", config, "--unpublish", *options)["published"] == listed
    assert run_json("index", config, "--list", *options)["published"] == []


@pytest.mark.parametrize("path", ["web", "mel", "mel/shard_000.tar"])
def test_every_command_takes_a_url(folder, s3, path):
    url = s3.upload(folder)
    options = [f"--set=storage_options.{key}={value}" for key, value in s3.options().items()]
    options += ["--batch-size", 2, *["--eos", 99, "--seq-len", 8] * (path == "web")]
    for command in (
        ["inspect"],
        ["verify"],
        ["explain", "--step", 1],
        ["report", "-o", folder / "r"],
    ):
        there, here = (
            run_json(*command, f"{home}/{path}", *options) | {"seconds": 0}
            for home in (url, folder)
        )
        assert json.dumps(there).replace(url, str(folder)) == json.dumps(here)
    assert run_json("bench", f"{url}/{path}", "--seconds", 0.05, *options)["batches"]


def test_a_listing_opens_as_its_shards_do_after_both_have_moved(folder, tmp_path_factory):
    config = folder / "text.yaml"
    expected = sf.load(config).state_dict()
    written = run_json("index", config, "--listing", folder / "web.listing")
    assert (written["shards"], written["tokens"]) == (1, sf.tokens(folder / "web").num_tokens)
    moved = shutil.move(folder, tmp_path_factory.mktemp("elsewhere"))
    listing = f"{moved}/web.listing"
    assert sf.load(f"{moved}/text.yaml", tokens=listing, eos=None).state_dict() == expected
    assert run_json("inspect", listing)["num_documents"] == 99


def test_what_no_listing_can_describe(folder):
    (folder / "two.yaml").write_text("sources: web web2")
    out = "--listing", folder / "a.listing"
    assert "has several" in error_of("index", folder / "two.yaml", *out)
    assert "is of token files" in error_of("index", folder / "mel", *out)
    assert "is no listing" in error_of("index", folder / "web", "--listing", folder / "two.yaml")
    assert "Give the PATH" in error_of("index", *out)


def test_filters_additions_and_a_split_of_one_source_are_built_too(folder):
    config = folder / "more.yaml"
    config.write_text(
        "sources:\n  a: {tokens: web, extended: web2, splits: [8, 2], where: length > 3}\n"
        "  b: {tokens: {train: web2}}\neos: 99\nview: pack\nseq_len: 32\nbatch_size: 2"
    )
    run("index", config)
    assert_needs_no_building(config)
