"""`shardfeed verify`: reads everything, and goes on past each fault."""

from collections import Counter
from typing import Any

from shardfeed._display import byte_size, counted, duration, percent
from shardfeed.cli.output import say, show_json
from shardfeed.datasets.inspector import Inspector
from shardfeed.inspection.target import Target
from shardfeed.inspection.verify import verify_target

_SHOWN = 10  # problems of one kind in one file; --json has all


def verify(target: Target, strict: bool = False, as_json: bool = False) -> None:
    """Read all the data and list every fault. Exits with 1 if there is any.

    It finds files that are missing, cut short or corrupt, ids out of range or of the wrong width,
    wrong loss masks, audio that does not decode, spectrograms that are not finite, and files that
    differ from the checksums that `prepare` recorded. For speech it also audits the labels.

      shardfeed verify fineweb/ --vocab-size 50257
      shardfeed verify data.yaml --json

    Args:
        strict: Exit with 1 on doubtful labels too.
    """
    result = verify_target(target)
    if as_json:
        show_json(result)
    else:
        _show(result, target.kind)
    if not result["ok"] or (strict and result["labels"]):
        raise SystemExit(1)


def _show(result: dict[str, Any], kind: type[Inspector]) -> None:
    seen: Counter[tuple[str, str]] = Counter()
    for problem in result["problems"]:
        seen[key := (problem["kind"], problem["path"])] += 1
        if seen[key] <= _SHOWN:
            say(f"{problem['kind']}: {problem['message']}")
    for (fault, path), count in seen.items():
        if count > _SHOWN:
            say(f"{fault}: {count - _SHOWN:,} more in {path}, which --json lists.")
    findings = result["labels"] or []
    for finding in findings:
        source = "" if finding["source"] == "default" else f" in {finding['source']}"
        say(f"{finding['kind']}{source}: {finding['message']}")
    if seen or findings:
        say()

    unit = kind.units.verified
    read = counted(result[unit + "s"], unit)
    if result["bytes"] or not result[unit + "s"]:  # audio is counted by the clip
        read = f"{counted(result['files'], 'file')} ({byte_size(result['bytes'])}) with {read}"
    say(f"Read {read} in {duration(result['seconds'])}.")
    if result["checksums"]:
        say(f"Compared {counted(result['checksums'], 'checksum')}.")
    else:
        say("No checksums are recorded, so a change that leaves a file well-formed would not show.")
    if result["largest_id"] is not None:
        advice = (
            " To check all ids, give --vocab-size." if result["files_without_vocab_size"] else ""
        )
        say(f"The largest id is {result['largest_id']:,}.{advice}")
    if result["masked_tokens"]:
        share = percent(result["scored_tokens"] / result["masked_tokens"])
        say(f"Loss masks score {share} of their {result['masked_tokens']:,} tokens.")
    if findings:
        say(f"{counted(len(findings), 'warning')} about labels.")
    elif kind.has_labels and result["labels"] is None:
        say("The labels were not audited, as the data does not open.")
    files = counted(len({path for _, path in seen}), "file")
    say(f"{counted(seen.total(), 'problem')} in {files}." if seen else "No problems found.")
