"""Helper processes."""

import signal
import subprocess
import sys

import psutil

STUCK = """
import os, re, shardfeed as sf

def stuck(sample, rng):
    os.write(2, b"%d\\n" % os.getpid())
    re.match("(a*)*b", "a" * 60)

next(iter(sf.Loader(sf.dataset([{"x": 1}]).map(stuck), 1, workers=1)))
"""


def test_a_worker_that_holds_the_gil_ends_with_its_killed_parent():
    with subprocess.Popen([sys.executable, "-c", STUCK], stderr=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stderr.readline()))
        parent.kill()
        try:
            parent.communicate(timeout=30)  # the worker holds the pipe open while it lives
        except subprocess.TimeoutExpired:
            worker.kill()
            raise
    assert parent.returncode == -signal.SIGKILL
