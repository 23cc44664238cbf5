import json
from dataclasses import replace

import pytest

import shardfeed as sf
from shardfeed.formats.metadata import NAME, Checksum, Metadata, read_metadata
from shardfeed.storage.local import LOCAL

TEXT = Metadata(
    kind="text",
    finished=True,
    job="0" * 32,
    tokenizer="gpt2",
    eos=0,
    vocab_size=50257,
    counts={"documents": 1, "tokens": 1},
    files={"a.bin": Checksum(2, "ab" * 32)},
)


def read(folder, content, name="a.bin"):
    (folder / name).write_bytes(b"\0\0")
    if content is not None:
        (folder / NAME).write_bytes(content)
    return read_metadata(LOCAL.stat(str(folder / name)))


def edited(**changes):
    return json.dumps({**json.loads(TEXT.encode()), **changes}).encode()


def test_what_is_written_is_read(tmp_path):
    assert read(tmp_path, TEXT.encode()) == TEXT


def test_it_says_nothing_of_files_that_prepare_did_not_write(tmp_path):
    assert read(tmp_path, None) is None
    assert read(tmp_path, TEXT.encode(), "other.bin") is None


def test_keys_of_later_releases_are_passed_over(tmp_path):
    assert read(tmp_path, edited(colour="red")) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (replace(TEXT, finished=False, files={}).encode(), "unfinished.*same command again"),
        (b'{"version": 3}', "version 3.*upgrade"),
        (TEXT.encode()[:50], "damaged"),
        (b"\xff\xfe\xfd", "damaged"),
        (b"[]", "'version' is missing"),
        (edited(eos="0"), "'eos' is missing or not of type int"),
        (edited(files={"a.bin": 2}), "'size' is missing"),
    ],
)
def test_refusals_give_the_cause(tmp_path, content, message):
    with pytest.raises(sf.DataError, match=message) as caught:
        read(tmp_path, content)
    assert str(tmp_path) in str(caught.value)


def test_only_masks_raise_the_version(tmp_path):
    kept = replace(TEXT, columns=("score",), engine="tokenizers 0.22", vocabulary="ab" * 8)
    masked = replace(TEXT, masked=True)
    assert [json.loads(one.encode())["version"] for one in (kept, masked)] == [1, 2]
    assert [read(tmp_path, one.encode()) for one in (kept, masked)] == [kept, masked]
