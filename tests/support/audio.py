"""Audio files of many formats, and NumPy references for the log-mel recipes."""

import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile


def speechlike(seconds, rate=16_000, seed=0):
    """A swelling chirp with some noise, so that no two stretches are alike."""
    time = np.arange(round(seconds * rate)) / rate
    chirp = np.sin(2 * np.pi * (200 + 40 * (time % 20)) * time) * (1.2 + np.sin(5 * time))
    return (chirp / 6 + np.random.default_rng(seed).normal(0, 0.01, len(time))).astype(np.float32)


def encoded(samples, format="WAV", rate=16_000, **options):
    stream = io.BytesIO()
    soundfile.write(stream, samples, rate, format=format, **options)
    return stream.getvalue()


def encoded_by_ffmpeg(samples, path, codec, rate=16_000, gap=(0, 0), **options):
    """The packets between the two times of `gap` are left out."""
    import av

    channels = np.ascontiguousarray(np.atleast_2d(samples.T))
    layout = ("mono", "stereo")[len(channels) - 1]
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        stream.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        for packet in [*stream.encode(frame), *stream.encode()]:
            if not gap[0] <= packet.pts * packet.time_base < gap[1]:
                container.mux(packet)
    return path.read_bytes()


def read_by_soundfile(content, **options):
    return soundfile.read(io.BytesIO(content), dtype="float32", **options)[0]


class AudioCorpus(NamedTuple):
    manifest: Path
    rows: list[dict]
    samples: list[np.ndarray]  # as soundfile reads them


def write_audio_corpus(folder, lengths, format="FLAC", rate=16_000, durations=False):
    """Loose files of these many seconds, and a manifest like NeMo's."""
    folder.mkdir(parents=True, exist_ok=True)
    rows, samples = [], []
    for n, seconds in enumerate(lengths):
        name, content = (
            f"u{n}.{format.lower()}",
            encoded(speechlike(seconds, rate, n), format, rate),
        )
        (folder / name).write_bytes(content)
        samples.append(read_by_soundfile(content))
        row = {"audio_filepath": name, "text": f"clip {n}", "lang": "en", "speaker": f"s{n % 2}"}
        rows.append(row | ({"duration": seconds} if durations else {}))
    return AudioCorpus(write_rows(folder / "manifest.jsonl", rows), rows, samples)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def without_xing_frame(mp3):
    """As an encoder writes to a pipe."""
    return mp3[mp3.index(mp3[:2], mp3.index(b"Xing")) :]


def of_unknown_length(flac):
    content = bytearray(flac)
    content[21] &= 0xF0
    content[22:42] = bytes(20)
    return bytes(content)


def reference_log_mel(samples, features, bands):
    """Whisper's or NeMo's recipe, in float64."""
    samples, frames = samples.astype(np.float64), len(samples) // 160
    if features == "whisper":
        padded = np.pad(np.pad(samples, (0, max(0, 480_000 - len(samples)))), 200, "reflect")
        window = np.hanning(401)[:400]
    else:
        padded = np.pad(np.r_[samples[0], samples[1:] - 0.97 * samples[:-1]], 256)
        window = np.pad(np.hanning(400), 56)
    cut = np.lib.stride_tricks.sliding_window_view(padded, len(window))[::160][:frames]
    power = np.abs(np.fft.rfft(cut * window)) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(len(window), 1 / 16_000)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = np.array([np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners])
    energy = filters @ power.T
    return np.log10(np.maximum(energy, 1e-10)) if features == "whisper" else np.log(energy + 2**-24)
