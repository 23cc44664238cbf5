"""Reads all of a target's data, and goes on past each fault."""

from time import perf_counter
from typing import Any

from shardfeed.inspection.target import Target
from shardfeed.inspection.verify.audit import Audit
from shardfeed.inspection.verify.tokens import token_checks


def verify_target(target: Target) -> dict[str, Any]:
    began = perf_counter()
    with Audit() as audit:
        for source in target.whole_sources():
            if source.kind == "tokens":
                token_checks(audit, source)
            else:
                from shardfeed.inspection.verify.speech import speech_checks  # it imports PyArrow

                speech_checks(audit, source)
        audit.run()
    unit = "utterances" if target.is_speech else "tokens"
    return {
        "path": target.name,
        "ok": not audit.problems,
        **{key: audit.counts[key] for key in ("files", "bytes", "checksums", unit)},
        "largest_id": audit.largest_id,
        "files_without_vocab_size": audit.counts["files_without_vocab_size"],
        "seconds": perf_counter() - began,
        "problems": [problem._asdict() for problem in audit.problems],
    }
