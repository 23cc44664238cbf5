import json
import subprocess
import sys

import pytest

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "tokenizers", "soundfile", "obstore", "matplotlib"]))
from shardfeed.cli import main
main()
"""


def demo(*args):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "demo", *args]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_demo_needs_no_extra_and_leaves_nothing_in_the_cache(cache):
    assert demo().count("the same samples as an unbroken run") == 2
    assert not any(cache.iterdir())


def test_the_demo_reports_what_it_measured():
    tokens, speech = json.loads(demo("--json")).values()
    assert tokens["batch"]["input_ids"] == [32, 2048]
    assert tokens["stats"]["share/email"] == pytest.approx(0.2, abs=0.01)
    assert speech["stats"]["share/en"] == pytest.approx(0.451, abs=0.01)
