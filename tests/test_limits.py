"""Input past each limit of docs/limits.md is refused, under a cap on memory and on CPU time."""

import json
import os
import resource
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import shardfeed as sf
from support import speech, tokens

# All refusals together get this much, so none of them can be reading what it refuses.
MOST_BYTES = 1 << 30
MOST_SECONDS = 20
HUGE = 1 << 31  # bytes


def corpus():
    return sf.tokens("documents")


def mels():
    return sf.utterances("mels", tokenizer=speech.byte_tokenizer)


def first_batch(data, batch_size=2, **settings):
    return next(sf.Loader(data, batch_size, **settings).stream())


def loader(**settings):
    return sf.Loader(corpus().pack(64), **{"batch_size": 2, **settings})


def huge_file(name, start):
    """A file that begins with these bytes, and goes on with zeros that take no space."""
    Path(name).write_bytes(start)
    os.truncate(name, len(start) + HUGE)
    return name


def huge_member(name, kind, before=b""):
    member = tarfile.TarInfo(name)
    member.size, member.type = HUGE, kind
    return huge_file(f"{name}.tar", before + member.tobuf(tarfile.USTAR_FORMAT))


def huge_transcript():
    mel = speech.members(speech.clips([3])[0])[0]
    before = speech.tar_bytes([mel])[:1024]
    return huge_member(mel[0].replace(".mel.npy", ".txt"), tarfile.REGTYPE, before)


def endless_record(name, start):
    with open(name, "w") as file:
        file.writelines([start, *["a" * 2**20] * 70])
    return name


def nested_aliases():
    lists = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(20)]
    Path("aliases.yaml").write_text("\n".join(["a0: &a0 1", *lists, "tokens: *a20"]))
    return "aliases.yaml"


# What is past a limit: a part of the message, and the call.
CASES = {
    "position": ("at most", lambda: loader().seek(position=2**62 + 1)),
    "size": ("size", lambda: sf.mix({"a": corpus().pack(64)}, size=2**62 + 1)),
    "tokens of a batch": ("2,147,483,647", lambda: first_batch(corpus().pack(2**20), 2**11)),
    "memory of a batch": ("prefetch", lambda: first_batch(corpus().pack(2**20), 2**10)),
    "seed": ("seed must be at most", lambda: loader(seed=2**64)),
    "batch_size": ("batch_size must be at most", lambda: loader(batch_size=2**24 + 1)),
    "global_batch_size": ("must be at most", lambda: loader(global_batch_size=2**40)),
    "world_size": ("world_size must be at most", lambda: loader(rank=0, world_size=2**24 + 1)),
    "a local step": (
        "268,435,456",
        lambda: first_batch(corpus().pack(64), 2**10, rank=0, world_size=2**20, shuffle="local"),
    ),
    "pad_to": ("pad_to must be at most", lambda: first_batch(mels(), pad_to=2**62)),
    "pad_multiple": ("must be at most", lambda: first_batch(mels(), pad_multiple=(1, 2**40))),
    "threads": ("threads must be at most", lambda: loader(threads=1025)),
    "prefetch": ("prefetch must be at most", lambda: loader(prefetch=2**16 + 1)),
    "workers": ("workers must be at most", lambda: loader(workers=513)),
    "passes to find": ("until", lambda: loader().find("default", 0, until=2**50)),
    "condition": ("characters", lambda: corpus().where("length > 1 and " * 2**17 + "length > 1")),
    "lengths": ("lengths", lambda: sf.dataset([[1]], lengths=[2**31 + 1])),
    "groups": ("100,000", lambda: sf.tokens(numbered_rows(100_001)).by("number")),
    "braces": ("braces", lambda: sf.tokens("{a,b}" * 13)),
    "patterns": ("65,536", lambda: sf.tokens("a{0..99999}*")),
    "names": ("4,194,304", lambda: sf.tokens("a{0..99999999999}")),
    "npy header": (
        "header",
        lambda: sf.tokens(huge_file("a.npy", b"\x93NUMPY\2\0" + struct.pack("<I", 2**32 - 1))),
    ),
    "PAX header": ("pax.tar", lambda: sf.utterances(huge_member("pax", tarfile.XHDTYPE))),
    "long name": ("name.tar", lambda: sf.utterances(huge_member("name", tarfile.GNUTYPE_LONGNAME))),
    "transcript": (".txt", lambda: sf.utterances(huge_transcript())),
    "JSON record": ("MiB", lambda: sf.utterances(endless_record("a.jsonl", '{"audio": "'))),
    "CSV record": ("MiB", lambda: sf.utterances(endless_record("a.csv", "audio,text\na.wav,"))),
    "config": (
        "for a config",
        lambda: sf.load(huge_file("a.yaml", b"tokens: documents\n")),
    ),
    "aliases": ("aliases", lambda: sf.load(nested_aliases())),
}


def numbered_rows(count):
    return [{"input_ids": [1, 2], "number": number} for number in range(count)]


def refuse_all():
    """Runs in a process of its own, and prints each case's error."""
    tokens.write_megatron(Path("documents"), tokens.random_documents(400))
    Path("mels").mkdir()
    speech.write_corpus(Path("mels"), speech.clips([20] * 4))
    first_batch(mels())  # the threads' stacks count as data, and their number is the machine's
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    memory = (int(status["VmData"].split()[0]) << 10) + MOST_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    for name, (_, call) in CASES.items():
        try:
            call()
        except Exception as error:
            print(json.dumps([name, [type(error).__name__, str(error)]]), flush=True)


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces RLIMIT_DATA")
    printed = subprocess.check_output(
        [sys.executable, "-c", "import test_limits; test_limits.refuse_all()"],
        cwd=tmp_path_factory.mktemp("limits"),
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parent)},
    )
    return dict(map(json.loads, printed.splitlines()))


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused(errors, name):
    kind, message = errors[name]
    assert kind in ("ConfigError", "DataError", "StateError"), message
    assert CASES[name][0] in message
    assert len(message) < 1000
