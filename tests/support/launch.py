"""Runs a script as a real job of several CPU processes, which meet on 127.0.0.1."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]


@contextlib.contextmanager
def started(script, *args, processes=2, cwd=None, env=None):
    """Yields torchrun's `Popen`, with all output on `stdout`. Leaving the block kills the job."""
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *map(str, (script, *args)),
    ]
    variables = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
        **(env or {}),
    }
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=variables, **output) as job:
        try:
            yield job
        finally:
            kill(job)


def kill(job):
    """Ends torchrun and its workers without warning, as a lost machine does."""
    if job.poll() is None:
        # Workers have sessions of their own, so a signal to torchrun's group would miss them.
        launcher = psutil.Process(job.pid)
        for process in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def torchrun(script, *args, processes=2, cwd=None, env=None, timeout=480):
    """Runs the script to its end, and returns all that it printed. It may import `support`."""
    with started(script, *args, processes=processes, cwd=cwd, env=env) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            kill(job)
            output = f"{job.communicate()[0]}\nStill running after {timeout} s."
    assert job.returncode == 0, f"{script} failed:\n{output}"
    return output
