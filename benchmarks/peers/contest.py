"""Runs contenders against each other on one job: converts, tunes, times and checks."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from peers import Job, Settings, trials
from peers.trials import Host


class Effort(NamedTuple):
    tuning: float  # seconds for each of a contender's settings
    timing: float  # seconds for the best of them, in each round
    slices: int
    rounds: int  # of a run
    runs: int


@dataclass
class Result:
    """One contender on one job, over all runs. A figure that was not measured is None."""

    conversion: tuple[float, float] | None = None  # seconds, MiB
    tried: list[tuple[Settings, float]] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # one a run
    memory: list[float] = field(default_factory=list)
    start_up: float | None = None
    resume: float | None = None
    resumes_exactly: bool | None = None
    spread: float | None = None

    @property
    def settings(self) -> Settings:
        return max(self.tried, key=lambda tried: tried[1])[0]

    @property
    def rate(self) -> float:
        return median(self.rates)


def run(hosts: Sequence[Host], job: Job, effort: Effort, thorough: bool) -> dict[str, Result]:
    """Each contender's result. If `thorough`, it has their start-up, resume and shuffle too."""
    entries, conversions = [], {}
    for host in hosts:
        module = host.contender.files_of or host.contender.module
        own = job._replace(folder=job.folder / module)
        if module not in conversions:
            own.folder.mkdir(parents=True)
            conversions[module] = host.run(trials.convert, own)
        entries.append((host, own, Result(conversions[module])))

    for host, own, result in entries:
        _tune(host, own, result, effort)
        if host.contender.package and thorough:
            _examine(host, own, result, effort.rounds)
        elif host.contender.package:
            host.run(trials.check, own, result.settings)

    for _ in range(effort.runs):
        # In turns, so that a busy moment of the machine hits all alike.
        rounds = [
            [
                host.run(trials.speed, own, result.settings, effort.timing, effort.slices)
                for host, own, result in entries
            ]
            for _ in range(effort.rounds)
        ]
        for (_, _, result), measured in zip(entries, zip(*rounds, strict=True), strict=True):
            result.rates.append(median(rate for rate, _ in measured))
            result.memory += [memory for _, memory in measured]
    shutil.rmtree(job.folder)
    return {host.contender.name: result for host, _, result in entries}


def _tune(host: Host, job: Job, result: Result, effort: Effort) -> None:
    for settings in host.run(trials.candidates):
        rate, _ = host.run(trials.speed, job, settings, effort.tuning, effort.slices)
        result.tried.append((settings, rate))
        print(f"  {host.contender.name:<34}{rate / 1e6:9.1f} M/s  {settings}", flush=True)


def _examine(host: Host, job: Job, result: Result, rounds: int) -> None:
    def first_batch(state: object) -> tuple[float, object]:
        runs = [host.run(trials.first_batch, job, result.settings, state) for _ in range(rounds)]
        return median(seconds for seconds, _ in runs), runs[0][1]

    survey = host.run(trials.survey, job, result.settings)
    result.spread = survey.spread
    result.start_up, _ = first_batch(None)
    result.resume, resumed = first_batch(survey.state)
    result.resumes_exactly = resumed == survey.following
