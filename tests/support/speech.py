"""Builds mel shards with the standard library's tarfile, and normalises in plain NumPy."""

import csv
import io
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardfeed as sf


@dataclass
class Clip:
    id: str
    mel: np.ndarray
    transcript: str = "some words"
    language: str = "en"


def clips(lengths, bands=8, languages=("en",), seed=0, dtype=np.float16):
    """One clip a length. Languages take turns. Values come from a formula, so they never change."""
    made = []
    for number, frames in enumerate(lengths):
        cell = np.arange(bands * int(frames)).reshape(bands, -1) + 7919 * number + 104729 * seed
        mel = (cell % 1021) ** 2 * 31 % 1021 / 128 - 9 + np.arange(bands)[:, None] % 4
        language = languages[number % len(languages)]
        text = f"{language} clip {number}" + " é" * (number % 3)
        made.append(Clip(f"u{number:06d}", mel.astype(dtype), text, language))
    return made


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def members(clip, prefix=""):
    """A clip's three files, as (name, bytes)."""
    frames = clip.mel.shape[-1]
    facts = {
        "segment_id": clip.id,
        "language": clip.language,
        "duration_s": frames / 100,
        "n_mel_frames": frames,
    }
    return [
        (f"{prefix}{clip.id}.mel.npy", npy(clip.mel)),
        (f"{prefix}{clip.id}.txt", clip.transcript.encode()),
        (f"{prefix}{clip.id}.json", json.dumps(facts).encode()),
    ]


def tar_bytes(files, format=tarfile.PAX_FORMAT):
    """From a dict of names to bytes, or from such pairs, in which a name may come twice."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as tar:
        for name, data in files.items() if isinstance(files, dict) else files:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def write_members(path, files, format=tarfile.PAX_FORMAT):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(tar_bytes(files, format))
    return path


def write_tar(path, some, prefix=""):
    return write_members(path, [file for clip in some for file in members(clip, prefix)])


def write_folder(path, some):
    """What extracting the clips' tar gives."""
    for name, data in (file for clip in some for file in members(clip)):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def manifest_rows(some, shard_path):
    return [
        {
            "segment_id": clip.id,
            "language": clip.language,
            "transcript": clip.transcript,
            "duration_s": clip.mel.shape[-1] / 100,
            "shard_path": str(shard_path),
        }
        for clip in some
    ]


def write_manifest(path, rows):
    """In the format that the suffix names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with open(path, "w", newline="", encoding="utf-8") as out:
            writer = csv.DictWriter(out, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


def write_corpus(folder, some, per_shard=50, name="manifest.parquet"):
    """Tars and their manifest, whose path it returns. `per_shard` is a size, or a list of them."""
    sizes = [per_shard] * -(-len(some) // per_shard) if isinstance(per_shard, int) else per_shard
    rows = []
    for number, size in enumerate(sizes):
        own, shard = some[len(rows) : len(rows) + size], f"shard_{number:03d}.tar"
        write_tar(folder / shard, own)
        rows += manifest_rows(own, shard)
    return write_manifest(folder / name, rows)


def byte_tokenizer(text, language):
    return list(text.encode())


def reference(mel, normalize, width=None):
    """A normalised, padded spectrogram in float64."""
    x, padding = mel.astype(np.float64), 0.0
    centred = x - x.mean(1, keepdims=True)
    if normalize == "per_bin":
        x = centred / np.maximum(x.std(1, keepdims=True), 1e-5)
    elif normalize == "nemo":
        x = centred / (x.std(1, ddof=min(1, x.shape[1] - 1), keepdims=True) + 1e-5)
    elif normalize == "whisper":
        padding = (max(x.max() - 8, -10) + 4) / 4  # what silence becomes
        x = (np.maximum(x, x.max() - 8) + 4) / 4
    width = width or x.shape[1]
    return np.pad(x[:, :width], [(0, 0), (0, max(0, width - x.shape[1]))], constant_values=padding)


def assert_close(actual, expected):
    """To the precision of `actual`'s type: half a unit in the last place, and a little."""
    rtol, atol = (2**-11, 4e-6) if actual.dtype == np.float16 else (2e-6, 4e-6)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=rtol, atol=atol)


def assert_holds(path, expected, **options):
    """`path` opens as exactly these clips."""
    items = list(sf.utterances(path, normalize="none", **options))
    assert [(i["utterance_id"], i["transcript"], i["language"]) for i in items] == [
        (clip.id, clip.transcript, clip.language) for clip in expected
    ]
    for item, clip in zip(items, expected, strict=True):
        np.testing.assert_array_equal(item["mel"], clip.mel)


def log_normal_lengths(count, seed=0):
    """Frames, with a median of 6 s and a sigma of 0.7, from 0.5 to 35 s."""
    seconds = np.random.default_rng(seed).lognormal(np.log(6), 0.7, count).clip(0.5, 35)
    return (100 * seconds).astype(np.int64)


def with_lengths(folder, lengths, languages=("en",)):
    """A manifest of many utterances, quickly: those of one length share a one-band member."""
    files = [(f"{n}.mel.npy", npy(np.zeros((1, n), "f2"))) for n in np.unique(lengths)]
    write_members(folder / "a.tar", files)
    columns = {
        "segment_id": pa.array(lengths),
        "language": np.resize(languages, len(lengths)),
        "transcript": pa.repeat("words", len(lengths)),
        "shard_path": pa.repeat("a.tar", len(lengths)),
    }
    pq.write_table(pa.table(columns), folder / "manifest.parquet")
    return folder / "manifest.parquet"
