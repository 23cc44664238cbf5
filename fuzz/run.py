"""Fuzzes some of `targets.py` with atheris, each for a minute or as libFuzzer's flags say.

    python fuzz/run.py megatron tables -max_total_time=600
    python fuzz/run.py all

The corpus grows in build/fuzz/TARGET/corpus, beside libFuzzer's log. Fuzzing goes on after a fault,
and the first input for each place of failure is kept in build/fuzz/TARGET/found.
"""

import hashlib
import importlib
import json
import multiprocessing
import os
import pkgutil
import random
import re
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

with atheris.instrument_imports(include=["shardfeed"]):
    from targets import TARGETS

    # What is imported later is not instrumented.
    for package in ("tables", "formats", "prepare"):
        path = importlib.import_module(f"shardfeed.{package}").__path__
        for module in pkgutil.walk_packages(path, f"shardfeed.{package}."):
            importlib.import_module(module.name)

EDGES = [0, 1, 2, -1, 255, 10**6, 10**9, 10**12, 10**400]
EDGES += [2**bits + step for bits in (16, 31, 32, 61, 62, 63, 64) for step in (-1, 0)]
ODDITIES = [None, True, False, "", "\0", "\ud800", "x" * 5000, [], {}, 0.5, 1e308, float("nan")]


def mutate(data, most, seed):
    """libFuzzer's own changes, and ones that it is slow to find: to numbers and to JSON values."""
    rng = random.Random(seed)
    kind = rng.random()
    if target.is_json and kind < 0.7:
        try:
            return json.dumps(changed_tree(json.loads(data), rng)).encode()[:most]
        except (ValueError, RecursionError):
            pass
    if kind < 0.15 and len(data) > 8:
        width, at = rng.choice([4, 8]), rng.randrange(len(data) - 8)
        edge = (rng.choice(EDGES) % 256**width).to_bytes(width, "little")
        return data[:at] + edge + data[at + width :]
    if kind < 0.3 and (numbers := list(re.finditer(rb"\d+", data))):
        number = rng.choice(numbers)
        edge = str(rng.choice(EDGES)).encode()
        # Spaces that pad a header make the room, so that what follows it stays in place.
        rest = data[number.end() :].replace(b" " * (len(edge) - len(number[0])), b"", 1)
        return (data[: number.start()] + edge + rest)[:most]
    return atheris.Mutate(data, most)


def changed_tree(tree, rng):
    def places(node):
        if isinstance(node, dict | list):
            for key in list(node) if isinstance(node, dict) else range(len(node)):
                yield node, key
                yield from places(node[key])

    root = [tree]
    everywhere = list(places(root))
    (node, key), (other, other_key) = rng.choice(everywhere), rng.choice(everywhere)
    old, kind = node[key], rng.random()
    if kind < 0.1 and node is not root:
        del node[key]
    elif kind < 0.3:
        node[key] = json.loads(json.dumps(other[other_key]))
    elif kind < 0.45:
        node[key] = rng.choice(ODDITIES)
    elif type(old) is not int:
        node[key] = atheris.Mutate(old.encode(), 99).decode() if isinstance(old, str) else [old] * 2
    elif kind < 0.7:
        node[key] = rng.choice([*EDGES, old - 1, old + 1])
    else:  # numbers that must agree with each other move together
        step = rng.choice(EDGES)
        for node, key in everywhere:
            if type(node[key]) is int and node[key] >= old and rng.random() < 0.7:
                node[key] += step
    return root[0]


def test_one(data):
    try:
        target.check(data)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        path = work / "found" / f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if not path.exists():
            path.write_bytes(data)
            print(f"Found {path}\n{traceback.format_exc(limit=-4)}", flush=True)


def fuzz(name, flags):
    """Runs in a process of its own, which libFuzzer ends."""
    global target
    scratch = Path(tempfile.gettempdir(), f"shardfeed-fuzz-{name}").resolve()
    shutil.rmtree(scratch, ignore_errors=True)  # libFuzzer's exit runs no clean-up
    shutil.rmtree(work / "found", ignore_errors=True)
    for folder in (scratch, work / "found", work / "corpus"):
        folder.mkdir(parents=True, exist_ok=True)
    target = TARGETS[name](scratch)
    for seed in list(target.seeds()):
        (work / "corpus" / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
        with target.confined():
            target.feed(seed)  # so that imports count towards no input
    defaults = ["-max_total_time=60", "-max_len=8192", "-timeout=30"]
    # Runs are slow, so few should be spent far from a good input.
    defaults += ["-mutate_depth=2", "-keep_seed=1", "-reduce_inputs=0"]
    arguments = [*defaults, f"-artifact_prefix={work}/found/", *flags, str(work / "corpus")]
    with open(work / "log", "w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    atheris.Setup([name, *arguments], test_one, custom_mutator=mutate)
    atheris.Fuzz()


flags = [argument for argument in sys.argv[1:] if argument.startswith("-")]
names = [argument for argument in sys.argv[1:] if argument not in flags]
names = [*TARGETS] if names == ["all"] else names
if not names or not set(names) <= set(TARGETS):
    sys.exit(f"Usage: {sys.argv[0]} all|{'|'.join(TARGETS)}... [libFuzzer's flags]")
failed = False
for name in names:
    work = ROOT / "build" / "fuzz" / name
    process = multiprocessing.get_context("fork").Process(target=fuzz, args=(name, flags))
    process.start()
    process.join()
    faults = len([*(work / "found").iterdir()])
    done = re.search(
        r"Done \d+ runs", (work / "log").read_text(errors="replace") if not process.exitcode else ""
    )
    print(f"{name}: {done[0] if done else f'stopped, see {work}/log'}, {faults} faults", flush=True)
    failed |= bool(faults or process.exitcode)
sys.exit(failed)
