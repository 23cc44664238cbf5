"""What is fuzzed. Each target takes bytes through the public API, as far as reading a batch."""

import contextlib
import gzip
import hashlib
import json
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

import shardfeed as sf
from shardfeed.datasets.tokens.opening import write_listing
from shardfeed.storage.local import LocalStore
from support import containers, speech, tokens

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
            mock.patch("shardfeed.config.maps.imported", refuse),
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
        for view in (corpus.windows, corpus.rows, corpus.pack):
            with refusal:
                for batch in read_batches(view(4), batch_size=3, fields="packed"):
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
            sf.tokens(self.data).where("score > 1").rows(4)[0]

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
            path = write_listing(sf.tokens(paths), self.data / "a.listing")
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
        read_batches(corpus.rows(4), batch_size=2)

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
            {"tokens": "web", "view": "rows", "eos": 9, "stored_pad": 0, "dtype": "u4"} | text,
            {"tokens": "code", "splits": {"train": 2, "val": 1}, "split": "val"} | text,
            spoken | {"by": "language", "frame_budget": 40, "pad_multiple": 4, "drop_last": False},
            spoken | {"columns": {"transcript": "language"}, "batch_size": 2, "splits": [1, 1]},
        ):
            yield json.dumps(config).encode()


TARGETS = {
    target.__name__.lower(): target
    for target in (
        *(Npy, Llmc, Megatron, Datatrove, Dolma, Arrow, Parquet, Mds, LitData, Listing),
        *(Tar, Mel, Metadata, State, Config),
    )
}
