"""The tables and sentences that `inspect` prints and `report` draws."""

from shardfeed._display import amount, counted, duration, percent
from shardfeed.inspection.lengths import FRAMES_A_SECOND
from shardfeed.inspection.source_facts import Facts

ShownTable = tuple[list[str], list[list[object]]]  # columns and rows

_PHASES = 4  # that get a column each


def source_table(sources: list[Facts]) -> ShownTable:
    if sources[0]["kind"] == "utterances":
        return ["source", "shards", "utterances", "audio", "left out"], [
            [s["name"], s["shards"], s["utterances"], duration(s["hours"] * 3600), left_out(s)]
            for s in sources
        ]
    columns = {"source": "name", "format": "format", "dtype": "dtype", "shards": "shards"}
    columns |= {"tokens": "num_tokens", "documents": "num_documents"}
    if any(source["mask"] for source in sources):
        columns |= {"loss mask": "mask"}
    if sources[0]["view"]:
        columns |= {"view": "view", "samples": "samples", "tokens dropped": "dropped_tokens"}
    return [*columns], [
        ["-" if s[key] is None else s[key] for key in columns.values()] for s in sources
    ]


def mix_table(mix: Facts) -> ShownTable:
    """Each group, and then its sources. Of a long schedule, only both ends are shown."""
    phases = mix["phases"] if len(mix["phases"]) > 1 else []
    phases = phases if len(phases) <= _PHASES else [*phases[: _PHASES - 1], phases[-1]]
    first = mix["recipe"][0]
    columns = ["source", "share", "drawn", "passes", *map(phase_name, phases)]
    columns += ["audio" if first["tokens"] is None else "tokens"]
    columns += ["steps"] * (first["steps"] is not None)
    return columns, [
        [
            *(one["name"], percent(one["share"]), one["drawn"], f"{one['passes']:,.2f}"),
            *(percent(_share_in(phase, one)) for phase in phases),
            volume(one, ""),
            *([] if one["steps"] is None else [round(one["steps"])]),
        ]
        for one in mix["recipe"]
    ]


def phase_name(phase: Facts) -> str:
    return f"from {phase['start']:,}" if phase["step"] is None else f"from step {phase['step']:,}"


def run_sentences(run: Facts, mix: Facts | None) -> list[str]:
    """The run's length, and where its batch size and its weights change."""
    total = f" ({volume(run, ' tokens')})" if run.keys() & {"tokens", "hours"} else ""
    epoch = f"An epoch has {counted(run['epoch_samples'], 'sample')}{total * (not run['steps'])}"
    if "epoch_steps" in run:
        epoch += f": {counted(run['epoch_steps'], 'step')} at a world size of {run['world_size']:,}"
    sentences = [f"{epoch}."]
    if run["steps"]:
        epochs = run["samples"] / run["epoch_samples"]
        taken = f"{run['samples']:,} samples{total}"
        sentences.append(f"{run['steps']:,} steps take {taken}, or {epochs:,.2f} epochs.")
    if ramp := run.get("ramp"):
        sizes = [f"{one['batch_size']:,} {phase_name(one)}" for one in ramp]
        sentences.append(f"The batch size is {_listed(sizes)}.")
    if mix and (changes := mix["phases"][1:]):
        sentences.append(f"Other weights hold {_listed([*map(_change, changes)])}.")
    return sentences


def volume(facts: Facts, unit: str) -> str:
    """The tokens or the audio of a run, or of one source's part of it."""
    if facts.get("tokens") is None:
        return duration(facts["hours"] * 3600)
    return amount(facts["tokens"]) + unit


def length_text(length: float, unit: str) -> str:
    return f"{length:,.0f}" if unit == "tokens" else f"{length / FRAMES_A_SECOND:,.1f} s"


def left_out(facts: Facts) -> str:
    counts = facts["skipped"].items()
    return ", ".join(f"{n:,} {reason.replace('_', ' ')}" for reason, n in counts) or "none"


def _share_in(phase: Facts, member: Facts) -> float:
    shares, name = phase["shares"], member["name"]
    if member["is_group"]:
        return sum(share for leaf, share in shares.items() if leaf.startswith(f"{name}/"))
    return shares.get(name, 0)


def _change(phase: Facts) -> str:
    return phase_name(phase) + (
        "" if phase["tokens"] is None else f" ({amount(phase['tokens'])} tokens)"
    )


def _listed(items: list[str]) -> str:
    if len(items) > _PHASES:
        items = [*items[: _PHASES - 1], "...", items[-1]]
    return ", ".join(items)
