"""What is fuzzed. Each target takes bytes through the public API, as far as reading a batch."""

import bz2
import contextlib
import gzip
import hashlib
import io
import json
import lzma
import os
import shutil
import tarfile
import time
import tracemalloc
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
from prepare.conftest import InProcess
from pyarrow import parquet

import shardfeed as sf
from shardfeed.datasets.tokens.opening import write_listing
from shardfeed.storage.local import LOCAL, LocalStore
from shardfeed.tables import Column, open_table
from support import audio, chats, containers, speech, tokens
from support.audio_corpora import audio_table, json_lines
from support.prepare import byte_level_tokenizer, write_files

MOST_BYTES = 32 << 20
MOST_SECONDS = 2

CUT = b"\n--cut--\n"  # between the files of one input
DOCUMENTS = [[5, 6, 7, 9], [9], [8, 7, 6, 5, 4, 5, 6, 9], [4, 4, 9]]
COLUMNS = {
    "input_ids": DOCUMENTS,
    "attention_mask": [[1, 1, 1, 0], [1], [0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1]],
    "labels": [[-100, *one[1:]] for one in DOCUMENTS],
    "seq_lengths": [[1, 2], [1], [7], [3]],
    "score": [1, 2, 3, 4],
}
CLIPS = speech.clips([3, 5, 2], bands=2, languages=("en", "de"))
VIEWS = {"windows": {"drop_tails": True}, "rows": {"too_long": "truncate"}, "pack": {}}
refusal = contextlib.suppress(sf.ShardfeedError)


class Target:
    """By default, an input is the contents of the files `names`, in a new folder."""

    names = ()
    is_json = False

    def __init__(self, folder):
        self.folder = Path(folder)
        self.data = self.folder / "data"

    def check(self, data):
        """Raises unless `data` is read or refused, quickly and in little memory."""
        started = time.process_time()
        tracemalloc.start()
        try:
            with self.confined(), refusal:
                self.feed(data)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < MOST_BYTES, f"it took {peak:,} bytes"
        assert time.process_time() - started < MOST_SECONDS, "it took too long"

    def feed(self, data):
        self._clear()
        for name, content in zip(self.names, data.split(CUT), strict=False):
            (self.data / name).write_bytes(self.stored(name, content))
        self.read()

    def stored(self, name, content):
        return content

    def seeds(self):
        """Good inputs, to start from."""
        self._clear()
        for _ in self.write_examples():
            yield CUT.join((self.data / name).read_bytes() for name in self.names)

    def _clear(self):
        for name in ("data", "cache"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        self.data.mkdir()

    @contextlib.contextmanager
    def confined(self):
        """An input may name any path, URL or tokenizer. It is shown only the target's folder."""

        def inside(look):
            own = f"{self.folder}/"
            return lambda store, path: look(store, path) if f"{path}/".startswith(own) else None

        def refuse(*_):
            raise sf.ConfigError("The fuzzer uses no network.")

        with (
            mock.patch.dict(os.environ, SHARDFEED_CACHE=str(self.folder / "cache")),
            mock.patch.object(LocalStore, "stat", inside(LocalStore.stat)),
            mock.patch.object(LocalStore, "listdir", inside(LocalStore.listdir)),
            mock.patch("shardfeed.storage.remote.store.RemoteStore.at", refuse),
            mock.patch("shardfeed.config.building.load_tokenizer", refuse),
            mock.patch("shardfeed.config.building.imported", refuse),
            mock.patch("shardfeed.prepare._pipeline.start_workers", InProcess),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", RuntimeWarning)  # NumPy's overflows
            yield


def read_batches(data, **settings):
    stream = sf.Loader(data, prefetch=0, **settings).stream()
    return next(stream), next(stream)


class Tokens(Target):
    eos = 9

    def read(self, path=None):
        corpus = sf.tokens(path or self.data, eos=self.eos)
        for view, options in VIEWS.items():
            with refusal:
                samples = getattr(corpus, view)(4, **options)
                for batch in read_batches(samples, batch_size=3, fields="packed"):
                    assert (np.diff(batch["cu_seqlens"]) > 0).all()
        with refusal:
            parts = corpus.split(train=2, val=1).values()
            assert sum(part.num_tokens for part in parts) == corpus.num_tokens
        if corpus.num_documents <= 16:
            documents = map(corpus.document, range(corpus.num_documents))
            assert sum(map(len, documents)) == corpus.num_tokens


class Npy(Tokens):
    names = ("a.npy",)

    def write_examples(self):
        for dtype in ("u1", "u2", "i4", "u8"):
            yield np.save(self.data / "a.npy", tokens.joined(DOCUMENTS, dtype))
            yield np.save(self.data / "a.npy", tokens.joined(DOCUMENTS, dtype).reshape(2, 8))


class Llmc(Tokens):
    names = ("a.bin",)

    def write_examples(self):
        for dtype in ("uint16", "uint32"):
            yield tokens.write_llmc(self.data / "a.bin", tokens.joined(DOCUMENTS), dtype)


class Megatron(Tokens):
    names = ("a.bin", "a.idx")

    def write_examples(self):
        for options in ({}, {"dtype": "i4"}, {"sequence_length": 3}, {"fairseq": True}):
            yield tokens.write_megatron(self.data / "a", [[], *DOCUMENTS], **options)


class Datatrove(Tokens):
    names = ("a.ds", "a.ds.index", "a.ds.metadata")

    def write_examples(self):
        for dtype in ("uint16", "uint32"):
            yield tokens.write_datatrove(self.data / "a.ds", DOCUMENTS, dtype)


class Dolma(Tokens):
    names = ("a.npy", "a.csv.gz")

    def stored(self, name, content):
        """Hardly any change to packed rows gets past gzip, so bare ones are packed here."""
        bare = name.endswith(".gz") and not content.startswith(b"\x1f")
        return gzip.compress(content) if bare else content

    def write_examples(self):
        side_file = self.data / "a.csv.gz"
        for dtype in ("uint16", "uint32"):
            yield tokens.write_dolma(self.data / "a.npy", DOCUMENTS, dtype)
            yield side_file.write_bytes(gzip.decompress(side_file.read_bytes()))


class Table(Tokens):
    def read(self):
        super().read()
        with refusal:
            sf.tokens(self.data).where("score > 1").rows(4, too_long="truncate")[0]

    def samples(self):
        rows = zip(containers.arrays(DOCUMENTS), COLUMNS["score"], strict=True)
        return [{"tokens": ids, "completion_mask": ids % 2, "score": x} for ids, x in rows]


class Arrow(Table):
    names = ("a.arrow",)

    def write_examples(self):
        for options in ({}, {"file": True}, {"compression": "zstd"}):
            for columns in (COLUMNS, {"input_ids": DOCUMENTS}):
                yield containers.write_arrow(self.data / "a.arrow", columns, **options)


class Parquet(Table):
    names = ("a.parquet",)

    def write_examples(self):
        options = {"compression": "none", "store_schema": False}
        for columns in (COLUMNS, {"input_ids": DOCUMENTS}):
            yield containers.write_parquet(self.data / "a.parquet", columns, **options)


class ParquetPages(Parquet):
    """Row groups that are decoded in parts, as large ones are."""

    def write_examples(self):
        pages = {"compression": "none", "data_page_size": 32, "write_batch_size": 5}
        for options in ({"use_dictionary": False}, {"data_page_version": "2.0"}, {}):
            columns = {key: COLUMNS[key] for key in ("input_ids", "labels")}
            yield containers.write_parquet(self.data / "a.parquet", columns, **pages | options)

    def feed(self, data):
        sizes = {"_PART_SIZE": 4, "_LARGEST_WHOLE": 8}
        with mock.patch.multiple("shardfeed.formats.tokens.parquet", **sizes):
            super().feed(data)


class Mds(Table):
    names = ("shard.00000.mds", "index.json")

    def write_examples(self):
        for encoding in ("ndarray", "ndarray:int32"):
            self._clear()
            columns = {"tokens": encoding, "completion_mask": encoding, "score": "int"}
            yield containers.write_mds(self.data, self.samples(), columns)


class LitData(Table):
    names = ("chunk-0-0.bin", "index.json")

    def write_examples(self):
        lists = [{"tokens": one, "score": 2} for one in DOCUMENTS]
        for items, options in (
            (containers.arrays(DOCUMENTS), {"tokens": True}),
            (self.samples(), {}),
            (self.samples(), {"compression": "zstd", "compression_level": "batch"}),
            (self.samples(), {"compression": "zstd", "compression_level": "sample"}),
            (lists, {}),
        ):
            self._clear()
            yield containers.write_litdata(self.data, items, chunk_size=99, **options)


class Listing(Tokens):
    """An input is the members of a listing, as hardly any change gets past a zip's checksums."""

    def feed(self, data):
        members = self._written()
        with zipfile.ZipFile(self.data / "a.listing", "w") as archive:
            for name, content in zip(members, data.split(CUT), strict=False):
                archive.writestr(name, content)
        self.read(self.data / "a.listing")

    def seeds(self):
        members = self._written()
        yield CUT.join(members.values())
        yield CUT.join(members.values()).replace(b'"eos": null', b'"eos": 9')

    def _written(self):
        self._clear()
        paths = [
            tokens.write_megatron(self.data / "a", DOCUMENTS),
            containers.write_arrow(self.data / "b.arrow", COLUMNS),
            containers.write_parquet(self.data / "c.parquet", COLUMNS),
        ]
        with self.confined():
            path = write_listing(sf.tokens(paths, mask=True), self.data / "a.listing")
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}


class Speech(Target):
    def read(self, path=None):
        data = sf.utterances(path or self.data, tokenizer=speech.byte_tokenizer, max_frames=64)
        for batch in read_batches(data, frame_budget=128, fields=("speech", "utterance_ids")):
            assert np.isfinite(batch["mel"]).all()
        data.by("language")


class Tar(Speech):
    names = ("a.tar",)

    def read(self):
        rows = speech.manifest_rows(CLIPS[:1], "a.tar")
        with refusal:
            super().read(speech.write_manifest(self.data / "manifest.parquet", rows))
        super().read(self.data / "a.tar")

    def stored(self, name, content):
        """With each header's checksum mended, so that the fields behind it are reached."""
        tar = bytearray(content)
        for at in range(0, len(tar) - 511, 512):
            if tar[at + 257 : at + 262] == b"ustar":
                tar[at + 148 : at + 156] = b" " * 8
                tar[at + 148 : at + 156] = b"%06o\0 " % sum(tar[at : at + 512])
        return bytes(tar)

    def write_examples(self):
        path = self.data / "a.tar"
        for format in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT):
            speech.write_members(path, speech.members(CLIPS[0], "folder/" * 15), format)
            yield path.write_bytes(path.read_bytes().rstrip(b"\0") + bytes(1024))


class Mel(Speech):
    names = ("a.mel.npy", "a.txt", "a.json")

    def write_examples(self):
        clip = speech.Clip("a", CLIPS[1].mel)
        for mel in (clip.mel, clip.mel.astype("f4").T, clip.mel.astype("f8")[None]):
            clip.mel = mel
            yield speech.write_folder(self.data, [clip])


class Metadata(Target):
    is_json = True

    def __init__(self, folder):
        super().__init__(folder)
        self.data.mkdir()
        np.save(self.data / "a.npy", tokens.joined(DOCUMENTS))
        speech.write_tar(self.data / "a.tar", CLIPS)

    def feed(self, data):
        (self.data / "shardfeed.json").write_bytes(data)
        with refusal:
            read_batches(sf.utterances(self.data / "a.tar"), batch_size=2)
        corpus = sf.tokens(self.data)
        read_batches(corpus.windows(4), batch_size=2, fields="packed")
        read_batches(corpus.rows(4, too_long="truncate"), batch_size=2)

    def seeds(self):
        entry = {"size": 160, "sha256": hashlib.sha256().hexdigest()}
        common = {"version": 1, "finished": True, "job": "0", "counts": {"tokens": 16}}
        common["files"] = {"a.npy": entry, "a.tar": entry}
        for own in (
            {"kind": "text", "tokenizer": "bytes", "eos": 9, "vocab_size": 10},
            {"kind": "text", "bos": 9},
            {"kind": "speech", "eos": 9, "features": "whisper", "bands": 2, "normalize": "whisper"},
        ):
            yield json.dumps(common | own).encode()


class OverSamples(Target):
    """A target whose input speaks of data that stays as it is."""

    is_json = True

    def __init__(self, folder):
        super().__init__(folder)
        tokens.write_counting(self.data / "web", [200, 120])
        tokens.write_megatron(self.data / "code", DOCUMENTS * 5)
        speech.write_corpus(self.data / "mel", speech.clips([3, 5, 9] * 8, 2, ("en", "de")))


class State(OverSamples):
    def __init__(self, folder):
        super().__init__(folder)
        with self.confined():
            text = {name: sf.tokens(self.data / name).blocks(4) for name in ("web", "code")}
            languages = sf.utterances(self.data / "mel").by("language")
        self._runs = [
            (sf.mix(text, [3, 1], schedule={10: [1, 1]}), {"batch_size": 3}),
            (sf.mix(text, [3, 1], method="megatron"), {"batch_size": 3}),
            (sf.mix(languages, [2, 1]), {"frame_budget": 20}),
            (sf.mix({"en": languages["en"]}), {"frame_budget": 30, "rank": 1, "world_size": 2}),
        ]

    def feed(self, data):
        try:
            state = json.loads(data)
        except (ValueError, RecursionError):
            return
        with contextlib.suppress(Exception):  # a wide window is no fault, but takes its time
            if 10_000 < state["window"][1] - state["window"][0] <= 1 << 21:
                return
        for remix in (False, True):
            for loader in self._loaders():
                with refusal:
                    loader.load_state_dict(state, remix=remix)
                    next(loader.stream(), None)  # positions end at 2**62
                    next(iter(loader), None)
                    json.dumps(loader.state_dict())
                    loader.stats()
                    loader.position_of(0)
                    if len(loader) < 1000:
                        loader.find(0, 0)

    def seeds(self):
        for first in self._loaders():
            for _ in zip(range(4), first.stream(), strict=False):
                yield json.dumps(first.state_dict()).encode()
            for second in self._loaders():
                with self.confined(), refusal:
                    second.load_state_dict(first.state_dict(), remix=True)
                    next(second.stream())
                yield json.dumps(second.state_dict()).encode()

    def _loaders(self):
        return [sf.Loader(data, prefetch=0, **settings) for data, settings in self._runs]


class Config(OverSamples):
    def feed(self, data):
        (self.data / "config.yaml").write_bytes(data)
        loader = sf.load(self.data / "config.yaml", device=None)
        json.dumps(loader.state_dict())
        feed = loader._feed  # a config may ask for huge batches, which is no fault
        sizes = [loader.batch_size, feed.batcher.row_bytes, loader.world_size]
        if max(filter(None, [*sizes, *(feed.first_run.budget or ())])) <= 256:
            loader.batch(0)

    def seeds(self):
        yield b"tokens: web\nseq_len: 4\nbatch_size: 2\nshuffle: local\nsplit: 98,2,0\n"
        yield b"sources: 30 web 70 code\nseq_len: 4\nbatch_size: 2\nmethod: megatron\n"
        yield b"sources:\n a: &a {tokens: web, eos: 9}\n b: {<<: *a}\nseq_len: 4\nbatch_size: 2\n"
        sources = {
            "a": {"tokens": ["web/shard_{0..1}.npy"], "view": "blocks", "segments": [1, 2]},
            "b": {"tokens": {"train": "c*.bin"}, "view": "blocks", "segments": "1,2", "align": 2},
        }
        mixed = {"weights": {"a": 1, "b": 2}, "schedule": {"8": [1, 1]}, "temperature": 2}
        text = {"seq_len": 4, "batch_size": 2, "seed": 1, "rank": 0, "world_size": 2}
        spoken = {"utterances": "mel", "max_frames": 9, "too_long": "truncate", "root": "mel"}
        for config in (
            {"sources": sources, "size": 50, "end_token": 1, "threads": 1} | mixed | text,
            {"tokens": "code", "view": "pack", "pad_id": 1, "fields": ["hf"], "bos": 9} | text,
            {
                "tokens": "web",
                "view": "rows",
                "too_long": "truncate",
                "eos": 9,
                "stored_pad": 0,
                "dtype": "u4",
            }
            | text,
            {"tokens": "code", "splits": {"train": 2, "val": 1}, "split": "val"} | text,
            spoken | {"by": "language", "frame_budget": 40, "pad_multiple": 4, "drop_last": False},
            spoken | {"columns": {"transcript": "language"}, "batch_size": 2, "splits": [1, 1]},
        ):
            yield json.dumps(config).encode()


class Where(OverSamples):
    is_json = False

    def feed(self, data):
        condition = data.decode(errors="surrogateescape")
        table = self.data / "a.parquet"
        if not table.exists():
            others = {"name": ["a", None, "é", ""], "share": [0.5, None, -1, 1e300]}
            containers.write_parquet(
                table, {"input_ids": DOCUMENTS, "score": [1, 2, 3, 4], **others}
            )
        with refusal:
            len(sf.utterances(self.data / "mel").where(condition))
        assert sf.tokens(table).where(condition).num_documents <= len(DOCUMENTS)

    def seeds(self):
        yield b"score > 1 and not name in ['a', 'b'] or share is None"
        yield b"1 < -share * 2 + length // 3 % 2 / score <= 4.5 or 'a' in name"


class Pattern(OverSamples):
    is_json = False

    def feed(self, data):
        sf.tokens(f"{self.data}/{data.decode(errors='surrogateescape')}")

    def seeds(self):
        yield from (b"web/shard_{0..1}.npy", b"w*/**/s*_[01].np?", b"w{eb/*_1,eb/*_{0..0}}.*")


class Layouts(Target):
    """An input is a byte that chooses one of the `examples`, and the contents of its files."""

    examples = ()
    beside = ()  # the names and contents of files that stay as they are

    def feed(self, data):
        self._clear()
        names = self.examples[sum(data[:1]) % len(self.examples)]
        files = dict(zip(names, data[1:].split(CUT), strict=False))
        write_files(self.data, {**dict(self.beside), **files})
        self.read(self.data / next(iter(names)))

    def seeds(self):
        for number, files in enumerate(self.examples):
            contents = (one.encode() if isinstance(one, str) else one for one in files.values())
            yield bytes([number]) + CUT.join(contents)


def saved(table, format):
    stream = io.BytesIO()
    if format == "parquet":
        parquet.write_table(table, stream, 1, compression="none", write_statistics=False)
    else:
        with getattr(pa.ipc, f"new_{format}")(stream, table.schema) as writer:
            writer.write_table(table, 1)
    return stream.getvalue()


def in_every_format(rows):
    label = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}
    table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(label)})
    return (
        {"a.jsonl": json_lines(rows)},
        {"a.json": json.dumps(rows, indent=1)},
        {"a.parquet": saved(table, "parquet")},
        *({"a.arrow": saved(table, format)} for format in ("stream", "file")),
    )


ROWS = [
    {"text": "a river", "score": 1.5, "label": 1, "split": "train", "meta": {"tags": ["é"]}},
    {"text": "the light", "score": 2, "label": 0, "split": "test", "meta": None},
]
CSV = 'A title\ntext;score;split\n"a ""river""\n";1,5;train\n\nthe light;2;test\n'
TABLES = (
    *in_every_format(ROWS),
    {"a.csv": CSV},
    {"a.tsv": CSV.replace(";", "\t").encode("utf-16")},
    {"a.txt": json_lines(ROWS)},
    *({"a.csv.gz": codec.compress(CSV.encode()) * 2} for codec in (gzip, bz2, lzma)),
    {"a.jsonl.zst": pa.compress(json_lines(ROWS).encode(), "zstd", asbytes=True)},
)


class Tables(Layouts):
    """Records, slices and batches must agree on which rows a table has."""

    examples = TABLES

    def read(self, path):
        table = open_table(LOCAL.stat(str(path)), ["text"])
        skipped = []
        numbers = [number for number, _ in table.records(skip=skipped.append)]
        rows = [row for one in table.slices(40) for row in table.rows(None, one.span)]
        assert len(rows) == len(numbers) + len(skipped)
        columns = {f".{name}": Column([name], "value") for name in table.names}
        batches = table.read({"text": Column(["text"]), **columns}, skip=skipped.append)
        assert [line for batch in batches for line in batch["line"].to_pylist()] == numbers


class Preparing(Layouts):
    def __init__(self, folder):
        super().__init__(folder)
        self.tokenizer = byte_level_tokenizer()

    def prepare(self, command, path, **options):
        shutil.rmtree(out := self.folder / "out", ignore_errors=True)
        options |= {"tokenizer": self.tokenizer, "engine": "tokenizers", "skip_bad": True}
        if documents := command(path, out=out, **options).counts["documents"]:
            assert sf.tokens(out).num_documents == documents


class Text(Preparing):
    examples = (*TABLES, {"a.txt": "A river.\r\n\r\nThe light.\n"})

    def read(self, path):
        with refusal:
            self.prepare(sf.prepare.text, path, split="train", keep=["score"])
        self.prepare(sf.prepare.text, path, split="all")


class Ids(Preparing):
    examples = in_every_format(pa.table(COLUMNS).to_pylist())

    def read(self, path):
        self.prepare(sf.prepare.text, path)


class Chat(Preparing):
    asked = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"})
    call = json.dumps({"name": "f", "arguments": {"x": 3}})
    shared = (("human", "Hi"), ("function_call", call), ("observation", "4"), ("gpt", "Yes"))
    rows = (
        {"messages": asked, "tools": chats.TOOLS},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, asked[1]]},
        {"conversations": [{"from": role, "value": value} for role, value in shared]},
        {"prompt": asked[:1], "completion": asked[1:], "label": True},
        {"instruction": "Add", "input": "1, 2", "output": "3", "history": [["Hi", "Yes"]]},
    )
    examples = (
        *({"a.jsonl": json_lines([row])} for row in rows),
        *in_every_format([{"messages": list(asked)}] * 2),
    )

    def read(self, path):
        template = (
            "{{ tools | tojson }}{% for turn in messages %}<{{ turn.role }}>"
            "{{ turn.content if turn.content is string "
            "else (turn.content or []) | join(attribute='text') }}"
            "{{ turn.tool_calls | default([]) | tojson }}<|endoftext|>{% endfor %}"
            "{% if add_generation_prompt %}<assistant>{% endif %}"
        )
        self.prepare(sf.prepare.chat, path, template=template)


class Pairs(Preparing):
    asked, (question, answer) = Chat.asked, Chat.asked
    other = {"role": "assistant", "content": "No"}  # noqa: RUF012
    rows = (
        {"prompt": [question], "chosen": [answer], "rejected": [other]},
        {"chosen": asked, "rejected": [question, other]},
        {"instruction": "Add", "input": "1, 2", "chosen": "3", "rejected": "4"},
    )
    examples = tuple({"a.jsonl": json_lines([row])} for row in rows)

    def read(self, path):
        template = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<|endoftext|>"
        template += "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
        self.prepare(sf.prepare.pairs, path, template=template)


SOUND = audio.speechlike(0.05)
WAV = audio.encoded(SOUND)


class Audio(Layouts):
    """The first file of an example is opened, unless `whole` says to open their folder."""

    beside = (("a.wav", WAV), ("b.wav", WAV))
    whole = False

    def read(self, path):
        data = sf.utterances(self.data if self.whole else path)
        read_batches(data, batch_size=1)


class Manifest(Audio):
    nemo = (
        {"audio_filepath": "a.wav", "duration": 0.05, "text": "one", "lang": "en", "tags": [1]},
        {"audio_filepath": "b.wav", "offset": 0.01, "duration": 0.03, "text": "two", "channel": 0},
    )
    examples = (
        {"m.json": json_lines(nemo)},
        {"m.json": json.dumps(nemo, indent=1)},
        {"m.csv": "audio;start;end;text\na.wav;0:00.01;0,03;one\na.wav;0,03;00:00:00,05;two\n"},
        {"m.tsv": "client_id\tpath\tsentence\tlocale\nx\ta.wav\tone\ten\ny\tb.wav\ttwo\tde\n"},
        {"metadata.csv": "a|Take 1|Take one\nb|Take 2|Take two\n"},
    )


class Kaldi(Audio):
    whole = True
    plain = (("wav.scp", "a a.wav\nb b.wav\n"), ("text", "a one\nb two\n"))
    examples = (
        dict(plain),
        dict(plain)
        | {
            "wav.scp": f"a wav.ark:2\nb wav.ark:{len(WAV) + 4}\n",
            "wav.ark": b"a " + WAV + b"b AUDIO\2" + len(WAV).to_bytes(2, "little") + WAV,
        },
        dict(plain)
        | {"segments": "a a 0 0.03\nb b 0.01 -1 0\n", "utt2spk": "a s\nb s\n", "spk2gender": "s f"},
    )


def cut(name, kind="file"):
    supervision = {"id": name, "start": 0, "duration": 0.05, "channel": 0, "text": "one"}
    sources = [{"type": kind, "channels": [0], "source": f"{name}.wav"}]
    recording = {"id": name, "sources": sources, "duration": 0.05}
    own = {"id": name, "start": 0, "duration": 0.05, "channel": 0, "type": "MonoCut"}
    return {**own, "supervisions": [supervision], "recording": recording}


def tar(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue().rstrip(b"\0") + bytes(1536)


class Lhotse(Audio):
    beside = (*Audio.beside, ("recording.000000.tar", tar({"a.wav": WAV, "a.json": b"{}"})))
    examples = (
        {"cuts.jsonl": json_lines([cut("a"), cut("b")])},
        {"cuts.000000.jsonl": json_lines([cut("a", "shar")])},
    )


class Transcripts(Audio):
    whole = True
    beside = (("1-2-0.wav", WAV),)
    examples = (
        {"1-2-0.txt": "one two\n"},
        {"1-2-0.json": json.dumps({"text": "one", "language": "en", "score": 1})},
        {"1-2.trans.txt": "1-2-0 ONE\n"},
    )


class Embedded(Audio):
    table = audio_table({"a.wav": WAV, "b.wav": WAV}, ["one", "two"], language=["en", "de"])
    examples = (
        {"a.parquet": saved(table, "parquet")},
        {"a.arrow": saved(table, "stream")},
        {"a.tar": tar({"a.wav": WAV, "a.txt": b"one", "a.json": b'{"language": "en"}'})},
    )


class Containers(Audio):
    whole = True
    beside = (("a.txt", "one"),)
    examples = tuple(
        {f"a.{format.lower()}": audio.encoded(SOUND, format)}
        for format in ("WAV", "FLAC", "OGG", "MP3", "AIFF")
    )


class MelManifest(Layouts):
    beside = (("a.tar", tar(dict(speech.members(CLIPS[0])))),)
    examples = in_every_format(speech.manifest_rows(CLIPS[:1], "a.tar"))[:3]
    read = Speech.read


TARGETS = {
    target.__name__.lower(): target
    for target in (
        *(Npy, Llmc, Megatron, Datatrove, Dolma, Arrow, Parquet, Mds, LitData, Listing),
        *(Tar, Mel, MelManifest, Metadata, State, Config, Where, Pattern, Tables, Text, Ids, Chat),
        *(Manifest, Kaldi, Lhotse, Transcripts, Embedded, Containers, ParquetPages, Pairs),
    )
}
