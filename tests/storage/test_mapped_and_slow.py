"""The reader's two other ways: from a mapping when all is cached, and ahead when calls are slow."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's /proc")

# A new process for each, as signal handlers and preloaded libraries belong to a whole process.
PRELUDE = """
import faulthandler, mmap, os, resource, signal, sys, time
from pathlib import Path
import numpy as np
import shardfeed as sf

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
SIZE = 1 << 14
paths = [Path(f"{number}.bin").absolute() for number in range(40)]
for number, path in enumerate(paths):
    np.arange(number * SIZE, (number + 1) * SIZE, dtype="<u4").tofile(path)
    os.utime(path, ns=(10**18, 10**18))
data = sf.tokens(paths, dtype="uint32").blocks(256)
loader = sf.Loader(data, 8, fields=["input_ids", "sample_ids"])

def read(count):
    for _, batch in zip(range(count), loader.stream()):
        right = batch["sample_ids"][:, None] * 256 + np.arange(256)
        assert np.array_equal(batch["input_ids"], right)

def read_until_mapped(paths=paths):
    for _ in range(200):
        read(100)
        if all(str(path) in Path("/proc/self/maps").read_text() for path in paths):
            return
    raise AssertionError("never mapped")

def expect(words):
    try:
        read(2000)
    except sf.DataError as error:
        assert words in str(error), error
    else:
        raise AssertionError("no error")
"""


def run(folder, script, before="", status=0, **variables):
    command = [sys.executable, "-c", f"{before}\n{PRELUDE}\n{script}"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(autouse=True)
def on_a_local_disk(tmp_path):
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "btrfs", "tmpfs", "overlayfs"):
        pytest.skip(f"files on {kind} are not mapped")


FAULTHANDLER = "import faulthandler; faulthandler.enable()"
FEW_DESCRIPTORS = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"


@pytest.mark.parametrize("before", ["", FAULTHANDLER, FEW_DESCRIPTORS])
def test_a_mapped_file_that_changes_is_an_error_until_it_is_restored(tmp_path, before):
    script = """
def cut(path): os.truncate(path, 5000)
def overwrite(path): np.memmap(path, "u4", "r+")[:] = 7
def replace(path): Path("new").write_bytes(bytes(4 * SIZE)); os.replace("new", path)

damages = {cut: "cut short", overwrite: "changed", replace: "was", os.remove: ""}
for path, (damage, words) in zip(paths, damages.items()):
    read_until_mapped([path])
    saved = path.read_bytes()
    damage(path)
    expect(words or path.name)
    Path("restored").write_bytes(saved)
    os.utime("restored", ns=(10**18, 10**18))
    os.replace("restored", path)
    loader.close()
    read(700)
"""
    assert run(tmp_path, script, before).stderr == ""


@pytest.mark.parametrize(
    ("before", "later"),
    [
        ("", FAULTHANDLER),
        (FAULTHANDLER, "faulthandler.disable()"),
        ("", "signal.signal(signal.SIGBUS, lambda *_: os._exit(9))"),
    ],
)
def test_a_handler_that_comes_or_goes_later_does_not_get_our_faults(tmp_path, before, later):
    script = (
        f"read_until_mapped()\n{later}\nread(50)\nos.truncate(paths[0], 0)\nexpect('cut short')"
    )
    assert run(tmp_path, script, before).stderr == ""


@pytest.mark.parametrize(("before", "later"), [("", ""), (FAULTHANDLER, ""), ("", FAULTHANDLER)])
def test_another_mapping_s_fault_ends_the_process_as_it_would_have(tmp_path, before, later):
    script = f"""
read_until_mapped()
{later}
theirs = np.memmap("theirs", "u1", "w+", shape=1 << 16)
os.truncate("theirs", 0)
print(theirs[-1])
"""
    done = run(tmp_path, script, before, -signal.SIGBUS)
    assert done.stderr.count("Bus error") == bool(before or later)


def test_a_torch_worker_with_its_own_handler_gets_a_data_error(tmp_path):
    pytest.importorskip("torch")
    script = """
import torch

class Cut(torch.utils.data.IterableDataset):
    def __iter__(self):
        read(200)
        os.truncate(paths[0], 0)
        expect("cut short")
        yield "reported"

read_until_mapped()
print(*torch.utils.data.DataLoader(Cut(), None, num_workers=1, multiprocessing_context="fork"))
"""
    assert run(tmp_path, script).stdout == "reported\n"


@pytest.mark.skipif(not shutil.which("cc"), reason="it takes cc to build the slow file system")
@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="another library must be loaded first")
def test_slow_files_are_read_on_threads_which_end_when_they_are_quick_again(tmp_path):
    source, library = Path(__file__).parents[1] / "support" / "latency.c", tmp_path / "slow.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    script = """
def helpers():
    names = os.popen(f"cat /proc/{os.getpid()}/task/*/comm 2>/dev/null").read()
    return names.count("shardfeed-ahead")

os.environ["SLOW_MICROSECONDS"] = "5000"
read(200)
assert helpers() >= 16
os.truncate(paths[0], 0)
expect("cut short")
np.arange(SIZE, dtype="<u4").tofile(paths[0])
os.utime(paths[0], ns=(10**18, 10**18))
del os.environ["SLOW_MICROSECONDS"]
while helpers():
    read(100)
    time.sleep(0.2)
"""
    run(tmp_path, script, LD_PRELOAD=str(library), SLOW_FOLDER=str(tmp_path))
