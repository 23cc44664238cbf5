"""A real job of two processes meets two bad samples and an outage, and resumes after the repair.

OUTAGE_SECONDS=90 makes the outage a long one.
"""

import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

from support import speech
from support.launch import torchrun

SECONDS = float(os.environ.get("OUTAGE_SECONDS", "2"))


def test_a_job_outlasts_bad_samples_and_an_outage_and_goes_on_after_the_repair(s3, proxy, tmp_path):
    pytest.importorskip("torch")
    good, bad = (speech.clips([20 + n % 7 for n in range(64)], bands=80) for _ in range(2))
    bad[5].mel[3, 3], bad[40].transcript = np.nan, "unspeakable"
    url = s3.upload(speech.write_corpus(tmp_path / "bad", bad, 16).parent)
    marker, faults, refused = tmp_path / "outage", itertools.cycle(["drop", 503]), []

    def outage(seen):
        if marker.exists() and time.monotonic() < (refused or [np.inf])[0] + SECONDS:
            refused.append(time.monotonic())
            return next(faults)
        return None

    def run(mode):
        script, options = Path(__file__).with_name("outage_job.py"), s3.options(proxy.port)
        no_cache = {"SHARDFEED_CACHE_LIMIT": "0"}  # so that each epoch needs the store
        torchrun(script, url, json.dumps(options), mode, cwd=tmp_path, env=no_cache)
        ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
        epochs = [one + other for one, other in zip(*(r["epochs"] for r in ranks), strict=True)]
        return epochs, sum(rank["bad"] for rank in ranks)

    proxy.fault = outage
    (first, second, begun), counted = run("start")
    everything, broken = [clip.id for clip in good], {good[5].id, good[40].id}
    assert len(refused) >= 4
    for epoch in (first, second):
        assert sorted(name for name, _ in epoch) == everything
        assert {name for name, scored in epoch if not scored} == broken
    assert counted == 4 + sum(name in broken for name, _ in begun)

    s3.upload(speech.write_corpus(tmp_path / "good", good, 16).parent, url)
    [rest], counted = run("resume")
    assert sorted(name for name, _ in begun + rest) == everything
    assert (all(scored for _, scored in rest), counted) == (True, 0)
