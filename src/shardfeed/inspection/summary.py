"""The facts about some data and its run that `inspect` prints and `report` draws."""

from collections.abc import Mapping

from shardfeed._checks import integer
from shardfeed._errors import some, warn
from shardfeed.datasets.amounts import by_position
from shardfeed.datasets.inspector import Facts, LengthCounts
from shardfeed.datasets.mix import Mix, tally
from shardfeed.inspection.target import Target
from shardfeed.loader.loader import cursor_of
from shardfeed.loader.route import Route
from shardfeed.loader.run import Mark
from shardfeed.order.weights import shares

_MANY_PASSES = 10  # over a source, beyond which there is a warning


def summarize(
    target: Target, steps: int | None, tokenizer: str | None, scan: bool = True
) -> tuple[Facts, dict[str, LengthCounts]]:
    """The facts of each source, their totals, and those of the run; and each source's lengths."""
    sources, lengths, together = [], {}, LengthCounts()
    for name, inspector in target.inspectors.items():
        facts, lengths[name] = inspector.facts(scan, tokenizer)
        if "token_budget" in target.config.loader and "padding" in facts:
            facts["padding"] = None  # it depends on the batches, which `report` measures
        sources.append({"name": name, **facts, "lengths": lengths[name].summary(inspector.units)})
        together.update(lengths[name])
    return {
        "path": target.name,
        **target.kind.totals([*target.inspectors.values()], sources),
        "lengths": together.summary(target.kind.units),
        "sources": sources,
        **(_run_facts(target, steps) if target.has_samples else {"run": None, "mix": None}),
    }, lengths


def _run_facts(target: Target, steps: int | None) -> Facts:
    """The "run", of one epoch or `steps` steps, and what each source of the "mix" gives to it."""
    data = target.data
    run: Facts = {"epoch_samples": len(data), "samples": len(data), "steps": steps}
    if steps is not None:
        integer("--steps", steps)
        target.require_batches("--steps")
    if target.splits_apart:
        return {"run": run, "mix": None}
    route = None
    if target.has_batches:
        loader = target.loader(fields="sample_ids")
        cursor = cursor_of(loader)
        route = cursor.route(True)
        run |= {
            "world_size": loader.world_size,
            "batch_size": loader.batch_size,
            "global_batch_size": loader.global_batch_size,
            "token_budget": target.config.loader.get("token_budget"),
            "frame_budget": target.config.loader.get("frame_budget"),
            "fold_to": target.config.loader.get("fold_to"),
            "seed": cursor.run.shuffle.seed,
            "shuffle": cursor.run.shuffle.kind,
            "epoch_steps": cursor.steps().by_update().count_from(Mark(0), len(data)),
        }
        run["samples"] = len(data) if steps is None else route.step(route.first_of(steps)).position
        run["ramp"] = _ramp(target, route, run["samples"])

    mix = _mix(target, data, run, route) if isinstance(data, Mix) else None
    unit = target.kind.units.amount
    if mix:
        run[unit] = sum(one[unit] for one in mix["recipe"] if not one["is_group"])
    elif not isinstance(data, Mix):
        run[unit] = (data._amount(unit) or 0) * run["samples"] / len(data)
    passes = {"the data": run["samples"] / len(data)}
    run["warning"] = _repeats({s["name"]: s["passes"] for s in mix["sources"]} if mix else passes)
    if run["warning"]:
        warn(run["warning"])
    return {"run": run, "mix": mix}


def _first_step_from(route: Route | None, position: int, end: int) -> int | None:
    """The number of the first update that begins at or after `position`, if it is before `end`."""
    if route is None or position >= end:
        return None
    number = route.update_of(*route.numbers_at(position))
    return number + (route.step(route.first_of(number)).position < position)


def _ramp(target: Target, route: Route, end: int) -> list[Facts]:
    """Each batch size, with the step from which it holds."""
    sizes = target.config.loader.get("global_batch_size") or target.config.loader.get("batch_size")
    if not isinstance(sizes, Mapping):
        return []
    return [
        {"start": start, "step": _first_step_from(route, start, end), "batch_size": size}
        for start, size in by_position("batch_size", sizes, target.seq_len)
    ]


def _mix(target: Target, mix: Mix, run: Facts, route: Route | None) -> Facts:
    steps = run["steps"] or run.get("epoch_steps")
    recipe = [
        one._asdict() | {"steps": steps and one.share * steps} for one in tally(mix, run["samples"])
    ]
    return {
        "sources": [
            {key: one[key] for key in ("name", "share", "drawn", "passes")}
            for one in recipe
            if not one["is_group"]
        ],
        "recipe": recipe,
        "phases": [
            {
                "start": phase.start,
                "step": _first_step_from(route, phase.start, run["samples"]),
                "tokens": target.seq_len and phase.start * target.seq_len,
                "shares": shares(phase.weights),
            }
            for phase in mix._timeline.phases
        ],
    }


def _repeats(passes: Mapping[str, float]) -> str | None:
    """A warning, if some source is repeated very often."""
    often = [
        name for name in sorted(passes, key=lambda n: -passes[n]) if passes[name] > _MANY_PASSES
    ]
    if not often:
        return None
    listed = some([f"{name} {passes[name]:,.1f} times" for name in often])
    return (
        f"The run repeats {listed}, so a model may learn it by heart. Lower the weight or the "
        "run's length, or set max_passes."
    )
