"""Reads all of a target's data, goes on past each fault, and audits its labels."""

from contextlib import nullcontext, suppress
from time import perf_counter
from typing import Any

from shardfeed._errors import ConfigError, DataError, warn
from shardfeed.config import building
from shardfeed.config.settings import SourceConfig, located
from shardfeed.datasets.audit import Audit
from shardfeed.datasets.inspector import Facts
from shardfeed.discovery.splits import TRAIN, MissingSplit
from shardfeed.inspection.target import Target


def verify_target(target: Target) -> Facts:
    audit, began, unit = Audit(), perf_counter(), f"{target.kind.units.verified}s"
    for source, paths in target.all_paths():
        with located(source.place), suppress(MissingSplit) if source.held_out else nullcontext():
            target.kind.check_files(audit, paths, source.opening)
    audit.run()
    if not (audit.problems or audit.counts[unit]):
        building.open_sources(target.config)  # says why no source has the split
    labels = _check_as_a_whole(audit, target)
    counts = ("files", "bytes", "checksums", unit, "masked_tokens", "scored_tokens")
    return {
        "path": target.name,
        "ok": not audit.problems,
        **{key: audit.counts[key] for key in counts},
        "largest_id": audit.largest_id,
        "files_without_vocab_size": audit.counts["files_without_vocab_size"],
        "seconds": perf_counter() - began,
        "problems": [problem._asdict() for problem in audit.problems],
        "labels": labels,
    }


def label_findings(target: Target) -> list[Facts] | None:
    """Over all splits of each source. None if this kind of data has no audit of labels."""
    if not target.kind.has_labels:
        return None
    findings: list[Facts] = []
    tokenizers: dict[str, Any] = {}
    for source in target.config.sources.values():
        with located(source.place):
            splits = _open_splits(target, source, tokenizers)
            found = target.kind.audit_labels(splits, source.settings) if splits else []
        findings += [{"source": source.name, **finding._asdict()} for finding in found]
    return findings


def _check_as_a_whole(audit: Audit, target: Target) -> list[Facts] | None:
    """Open the data as a loader does, which compares files and sources; and audit its labels."""
    if any(problem.kind != "bad audio" for problem in audit.problems):
        return None  # opening would stop at one of them
    labels = None
    try:
        with audit.watching(target.name):
            labels = label_findings(target)
            target.take_splits_apart()
            if len(target.sources) > 1 or target.has_batches:
                target.assume_sizes()
                target.loader()
    except ConfigError as error:
        warn(f"Each file is sound, but a loader would refuse these settings: {error}")
    return labels


def _open_splits(target: Target, source: SourceConfig, tokenizers: dict[str, Any]) -> Facts:
    source = source._replace(settings={**target.kind.lenient_opening, **source.settings})
    added = [path for paths in source.additions for path in paths]
    if "splits" in source.settings and source.splits:
        paths = [*next(iter(source.splits.values())), *added]
        parts = building.open_whole(source, paths, tokenizers).split(**source.shares)
        return {name: parts[name] for name in source.splits}
    paths = [*source.paths, *added]
    names = [*source.splits] or [name or TRAIN for name in target.splits_at(source, paths)]
    splits = {}
    for name in dict.fromkeys(names):
        own = source.in_split(name) if len(names) > 1 or source.splits else source
        try:
            splits[name] = building.open_whole(own, source.splits.get(name, paths), tokenizers)
        except DataError as error:  # a split may be a header alone
            warn(f"The labels of the split {name!r} were not audited. {error}")
    return splits
