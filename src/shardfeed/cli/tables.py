"""The tables and sentences that `inspect` prints and `report` draws."""

from shardfeed._display import amount, counted, duration, percent
from shardfeed.datasets.inspector import Facts, Inspector, Shown

_PHASES = 4  # that get a column each


def source_table(kind: type[Inspector], sources: list[Facts]) -> list[Shown]:
    return [
        {"source": one["name"], "format": format_text(one), "shards": one["shards"] or None}
        | kind.columns(one)
        for one in sources
    ]


def format_text(facts: Facts) -> str:
    return ", ".join(filter(None, [facts["format"], facts["dtype"]]))


def mix_table(mix: Facts) -> list[Shown]:
    """Each group, and then its sources. Of a long schedule, only both ends are shown."""
    phases = mix["phases"] if len(mix["phases"]) > 1 else []
    phases = phases if len(phases) <= _PHASES else [*phases[: _PHASES - 1], phases[-1]]
    return [
        {
            "source": one["name"],
            "share": percent(one["share"]),
            "drawn": one["drawn"],
            "passes": f"{one['passes']:,.2f}",
            **{phase_name(phase): percent(_share_in(phase, one)) for phase in phases},
            "audio" if one["tokens"] is None else "tokens": _volume(one, ""),
            "steps": one["steps"] and round(one["steps"]),
        }
        for one in mix["recipe"]
    ]


def phase_name(phase: Facts) -> str:
    return f"from {phase['start']:,}" if phase["step"] is None else f"from step {phase['step']:,}"


def run_sentences(run: Facts, mix: Facts | None) -> list[str]:
    """The run's length, and where its batch size and its weights change."""
    total = f" ({_volume(run, ' tokens')})" if run.keys() & {"tokens", "hours"} else ""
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


def _volume(facts: Facts, unit: str) -> str:
    """The tokens or the audio of a run, or of one source's part of it."""
    if facts.get("tokens") is None:
        return duration(facts["hours"] * 3600)
    return amount(facts["tokens"]) + unit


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
