"""Reads all of a target's data, goes on past each fault, and audits its labels."""

from time import perf_counter
from typing import Any

from shardfeed._errors import ConfigError, DataError, warn
from shardfeed.config import building
from shardfeed.config.settings import SourceConfig, located
from shardfeed.datasets.audit import Audit
from shardfeed.datasets.inspector import Facts
from shardfeed.datasets.speech.verifying import check_files
from shardfeed.discovery.splits import MissingSplit
from shardfeed.inspection.speech_splits import named_splits
from shardfeed.inspection.target import Target
from shardfeed.inspection.verify.tokens import token_checks


def verify_target(target: Target) -> Facts:
    began, unit = perf_counter(), f"{target.kind.units.verified}s"
    with Audit() as audit:
        for source in target.whole_sources():
            try:
                _queue_checks(audit, source)
            except MissingSplit:
                if not source.held_out:
                    raise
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
    if (audit_labels := target.kind.audit_labels) is None:
        return None
    findings: list[Facts] = []
    tokenizers: dict[str, Any] = {}
    for source in target.config.sources.values():
        with located(source.place):
            splits = _open_splits(source, tokenizers)
            found = audit_labels(splits, source.settings) if splits else []
        findings += [{"source": source.name, **finding._asdict()} for finding in found]
    return findings


def _queue_checks(audit: Audit, source: SourceConfig) -> None:
    if source.missing:
        raise source.missing
    if source.splits:
        source = source.without("split")
    if source.kind == "tokens":
        token_checks(audit, source)
    else:
        with located(source.place):
            check_files(audit, source.paths, source.settings)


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


def _open_splits(source: SourceConfig, tokenizers: dict[str, Any]) -> dict[str, Any]:
    added = [path for paths in source.additions for path in paths]
    if "splits" in source.settings and source.splits:
        whole = building.open_whole(
            source, [*next(iter(source.splits.values())), *added], tokenizers
        )
        parts = building.split_shares(source, whole)
        return {name: parts[name] for name in source.splits}
    splits = {}
    for name, paths in (source.splits or named_splits(source, [*source.paths, *added])).items():
        try:
            splits[name] = building.open_whole(
                source.in_split(name) if source.splits else source, paths, tokenizers
            )
        except DataError as error:  # a split may be a header alone
            warn(f"The labels of the split {name!r} were not audited. {error}")
    return splits
