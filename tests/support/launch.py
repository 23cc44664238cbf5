"""Runs a script as a real job of several CPU processes, which meet on 127.0.0.1.

Importing torch takes longer than most jobs do. So torchrun is forked from a server that has
imported it once, and forks its workers in turn.
"""

import contextlib
import gc
import multiprocessing
import os
import sys
import threading
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["torch._dynamo", "torch.distributed.run"])


@contextlib.contextmanager
def started(script, *args, processes=2, cwd=None, env=None, forked=True):
    """Yields torchrun's process, with all output on `stdout`. Leaving the block kills the job.

    Unless `forked`, each worker is a new interpreter, which also ends as a user's would.
    """
    arguments = [
        f"--nproc-per-node={processes}",
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(("--run-path", "--start-method=fork") if forked else ()),
        *map(str, (script, *args)),
    ]
    variables = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
        **(env or {}),
    }
    reading, writing = _server.Pipe(duplex=False)
    job = _server.Process(target=_launch, args=(arguments, cwd or os.getcwd(), variables, writing))
    with writing:
        job.start()
    with reading, open(reading.fileno(), closefd=False) as job.stdout:
        try:
            yield job
        finally:
            kill(job)
            job.join()


def _launch(arguments, cwd, variables, output):
    from torch.distributed.run import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    for stream in sys.stdout, sys.stderr:
        os.dup2(output.fileno(), stream.fileno())
    gc.freeze()
    gc.set_threshold(100_000)  # or importing a trainer is a third slower
    main(arguments)


def kill(job):
    """Ends torchrun and its workers without warning, as a lost machine does."""
    if job.is_alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(job.pid)
            # Workers may have sessions of their own, which a signal to torchrun's group would miss.
            for process in [launcher, *launcher.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def torchrun(script, *args, timeout=480, **options):
    """Runs the script to its end, and returns all that it printed. It may import `support`."""
    with started(script, *args, **options) as job:
        watchdog = threading.Timer(timeout, kill, [job])
        watchdog.start()
        try:
            output = job.stdout.read()
            job.join()
        finally:
            watchdog.cancel()
    assert job.exitcode == 0, f"{script} ended with {job.exitcode}:\n{output}"
    return output
