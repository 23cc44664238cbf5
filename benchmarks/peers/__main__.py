"""Measures shardfeed beside other loaders, and writes the table and the plot."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from token_data import write_shards

from peers import Contender, Job, contest, report, speech, tokens
from peers.contest import Effort
from peers.trials import Host

ROOT = Path(__file__).parents[2]
SHAPES = [(32, 2048), (4, 1024), (1, 131072)]
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # as torchrun sets it
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "PYTHONWARNINGS": "ignore",
}


@contextlib.contextmanager
def hosting(contenders: list[Contender]) -> Iterator[list[Host]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Host(one))) for one in contenders]


def run_tokens(folder: Path, hosts: list[Host], quick: bool, runs: int) -> report.Results:
    write_shards(folder / "shards", 8, (1 << 20) + 1 if quick else 1 << 25)  # with a last target
    effort = Effort(0.1, 0.1, 3, 1, runs) if quick else Effort(0.25, 0.4, 8, 3, runs)
    results = {}
    for rows, seq_len in SHAPES:
        print(label := f"{rows} x {seq_len:,}", flush=True)
        main = (rows, seq_len) == SHAPES[0]
        own = [h for h in hosts if main or h.contender not in tokens.ON_THEIR_FILES.values()]
        job = Job(folder / "shards", folder / "converted", rows, seq_len)
        results[label] = contest.run(own, job, effort, thorough=main)
    return results


def run_speech(folder: Path, hosts: list[Host], quick: bool, runs: int) -> report.Results:
    job = Job(speech.write_tars(folder / "tars", 800 if quick else None), folder / "converted")
    effort = Effort(0.2, 0.2, 1, 1, runs) if quick else Effort(0.8, 1.0, 1, 3, runs)
    print(report.SPEECH, flush=True)
    return {report.SPEECH: contest.run(hosts, job, effort, thorough=True)}


def chosen(contenders: list[Contender], words: list[str] | None) -> list[Contender]:
    """Those with one of the words in their module's name, if their files get written."""
    named = [one for one in contenders if any(word in one.module for word in words or [""])]
    return [one for one in named if one.files_of in (None, *(other.module for other in named))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small corpus, to try the code out")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="modules, as in: speech grain")
    parser.add_argument("--runs", type=int, default=1, help="for the median and range of several")
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)

    results: report.Results = {}
    for kind, run in (tokens, run_tokens), (speech, run_speech):
        if contenders := chosen(kind.CONTENDERS, arguments.only):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["SHARDFEED_CACHE"] = f"{scratch}/cache"
                with hosting(contenders) as hosts:
                    results |= run(Path(scratch), hosts, arguments.quick, arguments.runs)
            print(report.table(results), report.their_files(results), sep="\n\n", flush=True)
    if not arguments.only:
        report.print_targets(results)
        page = ROOT / "docs" / "performance" / "peers.md"
        report.write(results, page, ROOT / "build/bench" if arguments.quick else page.parent)


if __name__ == "__main__":
    main()
