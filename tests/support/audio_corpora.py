"""Writes small corpora of audio, and reads them back with soundfile alone."""

import io
import json

import numpy as np
import pyarrow as pa
import soundfile

import shardfeed as sf

RATE = 16_000


def noise(seconds, seed, channels=None):
    """Samples that 16-bit files hold exactly, and that differ at every offset."""
    shape = (round(seconds * RATE), *([channels] if channels else []))
    return (np.random.default_rng(seed).integers(-8000, 8000, shape) / 32768).astype(np.float32)


def encoded(samples, format="WAV"):
    out = io.BytesIO()
    soundfile.write(out, samples, RATE, format=format, subtype="PCM_16")
    return out.getvalue()


def span(samples, start, end):
    return samples[round(start * RATE) : round(end * RATE)]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def audio_table(files, texts, **columns):
    """A table as Hugging Face stores one, from a dict of names to bytes."""
    cells = [{"bytes": content, "path": name} for name, content in files.items()]
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    return pa.table({"audio": pa.array(cells, kind), "text": texts, **columns})


def assert_gives(speech, expected):
    """Indexing and a loader both give `expected`, a list of (id, transcript, samples)."""
    items = list(speech)
    assert [(i["utterance_id"], i["transcript"]) for i in items] == [row[:2] for row in expected]
    with sf.Loader(speech, len(speech), shuffle=False) as loader:
        [batch] = loader
    for row, (item, (_, _, samples)) in enumerate(zip(items, expected, strict=True)):
        np.testing.assert_array_equal(item["audio"], samples)
        np.testing.assert_array_equal(batch["audio"][row, : batch["audio_lengths"][row]], samples)
