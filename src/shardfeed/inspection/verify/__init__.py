"""Reads all of a target's data, and goes on past each fault."""

from time import perf_counter
from typing import Any

from shardfeed._errors import ConfigError, warn
from shardfeed.config import building
from shardfeed.datasets.audit import Audit
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.formats.splits import MissingSplit
from shardfeed.inspection.labels import LabelFinding, audit_labels
from shardfeed.inspection.target import Target
from shardfeed.inspection.verify.tokens import token_checks


def verify_target(target: Target) -> dict[str, Any]:
    began = perf_counter()
    with Audit() as audit:
        for source in target.whole_sources():
            if source.missing:
                warn(f"The source {source.name!r} has no split {source.held_out!r} to verify.")
            elif source.kind == "tokens":
                token_checks(audit, source)
            else:
                from shardfeed.inspection.verify.speech import speech_checks  # imports PyArrow

                speech_checks(audit, source)
        audit.run()
        if not (audit.problems or audit.counts["tokens"] or audit.counts["utterances"]):
            building.open_sources(target.config)  # says why no source has the split
        labels = _check_as_a_whole(audit, target)
    unit = "utterances" if target.is_speech else "tokens"
    counts = ("files", "bytes", "checksums", unit, "masked_tokens", "scored_tokens")
    return {
        "path": target.name,
        "ok": not audit.problems,
        **{key: audit.counts[key] for key in counts},
        "largest_id": audit.largest_id,
        "files_without_vocab_size": audit.counts["files_without_vocab_size"],
        "seconds": perf_counter() - began,
        "problems": [problem._asdict() for problem in audit.problems],
        "labels": None if labels is None else [finding._asdict() for finding in labels],
    }


def _check_as_a_whole(audit: Audit, target: Target) -> list[LabelFinding] | None:
    """Open the data as a loader does, which compares files with each other; and audit its labels.

    Returns None if no labels were audited.
    """
    if any(problem.kind != "bad audio" for problem in audit.problems):
        return None  # opening would stop at one of them
    try:
        with audit.watching(target.name):
            if target.is_speech:
                return audit_labels(target)
            target.take_splits_apart()
            _compare_tokenizers(target)
    except ConfigError as error:
        warn(f"Each file is sound, but a loader would refuse these settings: {error}")
    return None


def _compare_tokenizers(target: Target) -> None:
    recorded = {}
    for name, source in target.config.sources.items():
        for paths in filter(None, [source.paths, *source.additions]):
            try:
                corpus = building.open_whole(source.without("where"), paths, {})
            except MissingSplit:
                if not source.held_out:
                    raise
                if paths is source.paths:
                    warn(f"The source {name!r} has no split {source.held_out!r} to verify.")
                continue
            if isinstance(corpus, Corpus) and corpus._stream.tokenizer:
                recorded[corpus._stream.tokenizer] = name
    first = next(iter(recorded), None)
    if first and (other := next(filter(first.differs, recorded), None)):
        warn(
            f"The source {recorded[first]!r} was prepared with {first}, but {recorded[other]!r} "
            f"with {other}. The same id then means different tokens. Use one tokenizer."
        )
