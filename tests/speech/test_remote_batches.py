"""Speech batches from an object store."""

import time

import numpy as np
import pytest

import shardfeed as sf
from support.audio import encoded, read_by_soundfile, speechlike, write_audio_corpus, write_rows
from support.proxy import Proxy
from support.speech import clips, write_corpus, write_folder


@pytest.fixture
def proxy(s3):
    with Proxy(s3.port) as server:
        yield server


def assert_same_epoch(near, far, **options):
    for one, other in zip(*(sf.Loader(data, 2, **options) for data in (near, far)), strict=True):
        for name in one:
            assert np.array_equal(one[name], other[name])


def test_audio_and_noise_give_the_batches_that_they_give_on_disk(s3, tmp_path):
    corpus = write_audio_corpus(tmp_path, [0.5, 0.3, 1, 0.2], rate=22_050, durations=True)
    url, options = f"{s3.upload(tmp_path)}/manifest.jsonl", {"storage_options": s3.options()}
    near = sf.utterances(corpus.manifest, features="whisper")
    far = sf.utterances(url, features="whisper", **options)
    assert_same_epoch(
        near.augment(speeds=(0.9, 1.1), noise=corpus.manifest),
        far.augment(speeds=(0.9, 1.1), noise=url, **options),
    )


def test_a_segment_is_fetched_without_its_recording(s3, proxy, tmp_path):
    content = encoded(np.tile(speechlike(20), 15), "FLAC")
    (tmp_path / "long.flac").write_bytes(content)
    row = {"audio_filepath": "long.flac", "text": "words", "offset": 290, "duration": 2}
    write_rows(tmp_path / "m.jsonl", [row])
    speech = sf.utterances(f"{s3.upload(tmp_path)}/m.jsonl", storage_options=s3.options(proxy.port))
    expected = read_by_soundfile(content, start=290 * 16_000, frames=32_000)
    assert np.array_equal(speech[0]["audio"], expected)
    assert proxy.bytes_read < len(content) / 10


@pytest.mark.parametrize("times", [{}, {"offset": 0.1}])
def test_a_missing_file_is_a_bad_row_as_on_disk(s3, tmp_path, times):
    corpus = write_audio_corpus(tmp_path / "audio", [0.5])
    folder = s3.upload(tmp_path / "audio")
    rows = [
        corpus.rows[0] | {"audio_filepath": f"{folder}/{name}", "duration": 0.45, **times}
        for name in ("u0.flac", "gone.flac")
    ]
    speech = sf.utterances(write_rows(tmp_path / "m.jsonl", rows), storage_options=s3.options())
    loader = sf.Loader(speech, 2, shuffle=False, fields=("audio", "scored"), skip_bad=True)
    with pytest.warns(UserWarning, match="there is no audio file .*gone.flac"):
        assert loader.batch(0)["scored"].tolist() == [True, False]


def test_remote_tars_are_fetched_ahead_beside_loose_files(s3, proxy, tmp_path):
    some = clips([40] * 1500, bands=64)
    manifest = write_corpus(tmp_path / "tars", some, 100)
    far = sf.utterances(
        f"{s3.upload(manifest.parent)}/{manifest.name}", storage_options=s3.options(proxy.port)
    )
    loose = sf.utterances(write_folder(tmp_path / "loose", some[:20]))
    options = {"shuffle": False, "fields": ("mel", "source_ids", "sample_ids")}
    before, size = proxy.bytes_read, sum(clip.mel.nbytes for clip in some)
    with sf.Loader(sf.mix({"far": far, "loose": loose}), 4, prefetch=0, **options) as loader:
        batch = next(iter(loader))
        deadline = time.monotonic() + 30
        while proxy.bytes_read - before < size / 2:  # far more than the first batch needs
            assert time.monotonic() < deadline
            time.sleep(0.01)
    expected = sf.Loader(sf.mix({"far": sf.utterances(manifest), "loose": loose}), 4, **options)
    assert np.array_equal(batch["mel"], expected.batch(0)["mel"])
