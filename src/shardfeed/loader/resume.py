"""Compares a saved state with a loader's settings, and works out how the run goes on.

What has been planned stays as it is: up to the position, or to the end of an open sort window.
Whatever is new, be it weights, caps or samples, takes effect from there.
"""

import json
from collections.abc import Collection
from dataclasses import replace

from shardfeed._errors import StateError, warn
from shardfeed.datasets.mix_settings import unfillable
from shardfeed.loader.feed import Feed
from shardfeed.loader.route import without_oldest
from shardfeed.loader.run import History, Mark, Run
from shardfeed.loader.sources import compare
from shardfeed.loader.state import Saved, damaged
from shardfeed.order.caps import UnfillableError
from shardfeed.order.passes import Extension
from shardfeed.order.shuffle import Shuffle
from shardfeed.order.timeline import Phase, Standing, Timeline
from shardfeed.order.weighting import Steering
from shardfeed.order.weights import shares

_REMIX = "To go on with the new mix, pass remix=True."


def resume(
    saved: Saved, feed: Feed, remix: bool, changed: Collection[str]
) -> tuple[Run, Mark, History]:
    """How the run goes on. The mark is past the saved one if a sort window cannot be finished."""
    try:
        return _Resumption(saved, feed, remix, changed).result()
    except ValueError as error:  # some contradictions show only beside the data
        raise damaged(error) from error


class _Resumption:
    """The steps of one resume. Making it checks the settings and the sources."""

    def __init__(self, saved: Saved, feed: Feed, remix: bool, changed: Collection[str]) -> None:
        self._saved, self._feed, self._remix, self._changed = saved, feed, remix, changed
        self._check_settings()
        changes = {
            name: compare(name, source, feed.records[name], saved.sources[name], name in changed)
            for name, source in feed.sources.items()
            if name in saved.sources
        }
        self._new_lengths = {name for name, change in changes.items() if change.new_lengths}
        self._old_sizes = {name: change.old_size for name, change in changes.items()}
        self._grown = [n for n, size in self._old_sizes.items() if size < len(feed.sources[n])]
        self._planned_to = saved.mark.planned.stop
        self._counts, self._lags = saved.timeline.standing(self._planned_to)
        self._check_names()
        self._steering = self._kept_steering()
        self._one_pass = feed.mix_plan.one_pass_epochs and not self._steering
        self._shuffle = self._extended_shuffle()
        self._wanted = self._own_phases_so_far()
        self._phases = self._saved_phases()

    def result(self) -> tuple[Run, Mark, History]:
        saved, fresh = self._saved, self._feed.first_run
        remixed = self._check_weights()
        mark = self._finish_or_drop_window()
        timeline, remixed_at = self._timeline()
        timeline.remember(mark.planned.start, saved.timeline.counts(mark.planned.start))

        size = fresh.epochs.size
        epochs = saved.epochs._replace(
            size=size, end=max(saved.epochs.start + size, self._planned_to)
        )
        run = replace(
            fresh,
            shuffle=self._shuffle,
            timeline=timeline,
            epochs=epochs,
            remixed_at=remixed_at,
            steering=self._steering,
            origin=mark if remixed or self._past_is_out_of_reach(timeline) else saved.origin,
            retired=tuple(
                pair for pair in saved.sources.items() if pair[0] not in self._feed.sources
            ),
        )
        history = saved.history
        if self._new_lengths or not self._feed.ragged:
            history = without_oldest(history, history.budgeted_legs, run)
        if mark != saved.mark:
            history = history.moved(saved.mark, mark, "drop")
        return run, mark, history

    def _check_settings(self) -> None:
        saved, fresh = self._saved, self._feed.first_run
        for name, then, now in (
            ("seed", saved.seed, fresh.shuffle.seed),
            ("shuffle", saved.shuffle, fresh.shuffle.kind),
        ):
            if then != now:
                raise StateError(
                    f"The state was saved with {name}={then!r}, but this loader has "
                    f"{name}={now!r}, which is another order. Pass {name}={then!r}."
                )
        if saved.mark.window and not fresh.budget:
            kind = saved.mark.window.taken[-1][0].kind
            raise StateError(
                f"The state was saved in the middle of batches planned for a {kind} budget, and "
                f"this loader has none. Pass {kind}_budget; batch_size can still cap the rows."
            )

    def _check_names(self) -> None:
        """Refuse a source that has only been renamed, as by moving it into a group."""
        saved, records = self._saved.sources, self._feed.records
        gone = {saved[n].identity: n for n in saved if n not in records and self._counts.get(n)}
        for name in sorted(records.keys() - saved.keys() - {*self._changed}):
            # Of an `sf.dataset` without a version, only the length is known.
            identity = records[name].identity
            if identity in gone and json.loads(identity).get("version") != "":
                raise StateError(
                    f"The new source {name!r} is the data of {gone[identity]!r}. Sources are "
                    "matched by name, so it would begin again and repeat samples. Keep the old "
                    f"name, or to begin again, pass changed=[{name!r}] with remix=True."
                )

    def _kept_steering(self) -> Steering | None:
        """The latest `set_weights`, if the loader's mix is the one that it was called on."""
        saved, plan = self._saved, self._feed.mix_plan
        if saved.steering is None or saved.written != plan.written_before(saved.mark.position):
            return None
        given, members = saved.steering.weights, plan.weighting.members
        if any(weight and name not in members for name, weight in given.items()):
            return None
        return saved.steering._replace(weights={name: given.get(name, 0) for name in members})

    def _extended_shuffle(self) -> Shuffle:
        """The sources' orders, with their earlier extensions and any new one."""
        saved, fresh, sizes = self._saved, self._feed.first_run.shuffle, dict(self._old_sizes)
        extensions = {name: list(saved.sources[name].extensions) for name in sizes}
        if not self._grown:
            return fresh.extended(extensions) if any(extensions.values()) else fresh
        for name in self._grown:  # after a seek back, those not yet reached join the new one
            while extensions[name] and extensions[name][-1].drawn > self._counts.get(name, 0):
                sizes[name] = extensions[name].pop().old_size
        old = Shuffle(fresh.seed, fresh.kind, sizes, {}, extensions)
        open_pass = old.earliest_pass(saved.timeline.counts(saved.mark.planned.start))
        for name in self._grown:
            order, drawn = old.order(old.names.index(name)), self._counts.get(name, 0)
            number = order.pass_number(drawn)
            # A source may finish its pass before the epoch ends, which still owes its new samples.
            finished = number == open_pass + 1 and order.pass_end(open_pass) == drawn
            unextended = all(earlier.pass_number <= open_pass for earlier in extensions[name])
            if self._one_pass and finished and unextended:
                number = open_pass
            extensions[name].append(Extension(self._planned_to, drawn, sizes[name], number))
        return fresh.extended(extensions)

    def _own_phases(self, start: int, standing: Standing) -> tuple[list[Phase], Standing]:
        """The phases and opening of the loader's mix, for a run that changes to it at `start`."""
        plan, shuffle = self._feed.mix_plan, self._shuffle
        extended = any(one.position == start for own in shuffle.extensions.values() for one in own)
        if extended and self._one_pass and (rest := shuffle.rest_of_pass(standing.counts)):
            return plan.phases_after_extension(start, rest), standing._replace(lags={})
        if start or self._steering:
            return plan.phases(start, standing, self._steering), standing
        return self._feed.first_run.timeline.phases, standing

    def _own_phases_so_far(self) -> list[Phase]:
        """What the saved phases are since the last remix, if the loader's mix is the same."""
        start = self._saved.remixed_at
        try:
            return self._own_phases(start, self._saved.openings[start])[0]
        except UnfillableError:
            return []

    def _saved_phases(self) -> list[Phase]:
        """The state's phases, with those that a hash stands for if they are the loader's own."""
        timeline, hashed = self._saved.timeline, self._saved.hashed
        own = [phase for phase in self._wanted if phase.start < timeline.start]
        if hashed and own and Timeline([], own).fingerprint(range(len(own))) == hashed:
            return own + timeline.phases
        return timeline.phases

    def _same_before(self, position: int, phases: list[Phase]) -> bool:
        """Whether `phases` are the saved ones, from the last remix up to `position`."""
        start = self._saved.remixed_at
        span = range(start, max(position, start + 1))
        had, wanted = ([p for p in one if p.start in span] for one in (self._phases, phases))
        return had == wanted and self._phases[0].start <= start

    def _check_weights(self) -> bool:
        """Whether the weights of the past differ, which only `remix` allows.

        They do not if they were written the same, and only came out otherwise: through a cap, a
        source's size, or a schedule that changes inside the open sort window.
        """
        saved = self._saved
        if self._same_before(saved.mark.position, self._wanted):
            return False
        written = self._feed.mix_plan.written_before(saved.mark.position)
        if saved.written == written and bool(saved.steering) == bool(self._steering):
            return False
        if saved.written is None and self._version_1_was_written_the_same():
            return False
        if not self._remix:
            raise StateError(f"{self._describe_change()} {_REMIX}")
        return True

    def _version_1_was_written_the_same(self) -> bool:
        """Such a state has no hash of what was written, so its phases are worked out again."""
        saved, plan = self._saved, self._feed.mix_plan
        start = saved.remixed_at
        if plan.weighting.members.keys() <= self._old_sizes.keys():
            then = plan.as_written(self._old_sizes).phases(start)
            if self._same_before(saved.mark.position, then):
                return True
        had = [phase for phase in self._phases if phase.start >= start]
        timeline = self._feed.first_run.timeline
        present = timeline.phases[timeline.index(saved.mark.position)]
        return saved.mark.position < start and had == [present._replace(start=start)]

    def _finish_or_drop_window(self) -> Mark:
        """The saved mark, or the end of its sort window if that cannot be planned as it was."""
        mark = self._saved.mark
        inside = _names_in(self._saved.timeline, mark.planned)
        left = f"Skipping the {self._planned_to - mark.position:,} samples left in this sort window"
        if removed := sorted(inside - self._feed.sources.keys()):
            if not self._remix:
                raise StateError(f"The state's sort window still holds {removed[0]!r}. {_REMIX}")
            warn(
                f"{left}, which holds {removed[0]!r}. To lose none, keep that source with a weight "
                "of 0."
            )
        elif altered := sorted(inside & self._new_lengths):
            if unnamed := [name for name in altered if name not in self._changed]:
                raise StateError(
                    f"The samples of {unnamed[0]!r} have other lengths than when the state was "
                    f"saved. Restore them, or pass changed={unnamed!r} to skip the rest of the "
                    "batches that were planned from the old ones."
                )
            warn(f"{left}, as lengths in {altered[0]!r} have changed.")
        else:
            return mark
        return Mark(self._planned_to)

    def _timeline(self) -> tuple[Timeline, int]:
        """The past phases and the loader's own, and the position from which its own hold."""
        saved, plan, start = self._saved, self._feed.mix_plan, self._planned_to
        catches_up = self._grown and self._one_pass and len(self._feed.sources) > 1
        openings, lags_from = dict(saved.openings), saved.timeline.lags_from
        if self._same_before(start, self._wanted) and not catches_up:
            start, own = saved.remixed_at, self._wanted
        else:
            openings = {at: opening for at, opening in openings.items() if at < start}
            lags_from = min(lags_from, start)
            try:
                own, openings[start] = self._own_phases(start, Standing(self._counts, self._lags))
            except UnfillableError:
                raise unfillable(plan, start, self._counts) from None
        past = [phase for phase in self._phases if phase.start < start]
        return Timeline(list(self._feed.sources), past + own, openings, lags_from), start

    def _past_is_out_of_reach(self, timeline: Timeline) -> bool:
        """Whether the present settings cannot give some of the batches since the saved origin."""
        saved, fresh = self._saved, self._feed.first_run
        start = saved.origin.planned.start
        if start < timeline.start:
            return True
        removed = saved.sources.keys() - self._feed.sources.keys()
        if removed and removed & _names_in(timeline, range(start, self._planned_to)):
            return True
        cut_otherwise = (fresh.budget, fresh.epochs.size) != (saved.budget, saved.epochs.size)
        return bool(fresh.budget and (cut_otherwise or self._new_lengths))

    def _describe_change(self) -> str:
        """The first difference between the saved weights and the loader's."""
        first = max(self._saved.remixed_at, self._phases[0].start)
        had, wanted = self._phases, self._wanted or self._feed.first_run.timeline.phases

        def at(phases: list[Phase], position: int) -> Phase:
            return [p for p in phases if p.start <= position][-1]._replace(
                start=position, quotas=()
            )

        limit = max(self._saved.mark.position, first + 1)
        starts = sorted({first, *(p.start for p in had + wanted if first < p.start < limit)})
        start = next((start for start in starts if at(had, start) != at(wanted, start)), None)
        if start is None:
            return f"The state was saved with another schedule before sample {first:,}."
        return _describe_phases(at(had, start), at(wanted, start))


def _names_in(timeline: Timeline, positions: range) -> set[str]:
    """The sources that have a weight at any of these positions."""
    if not positions:
        return set()
    phases = timeline.phases[timeline.index(positions[0]) : timeline.index(positions[-1]) + 1]
    return {name for phase in phases for name, _ in phase.weights}


def _describe_phases(then: Phase, now: Phase) -> str:
    if then.method != now.method:
        return f"The state was saved with method={then.method!r}, not {now.method!r}."
    old, new = shares(then.weights), shares(now.weights)
    changes = [
        f"{name!r} had {old.get(name, 0):.6g} and has {new.get(name, 0):.6g}"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]
    listed = "; ".join(changes[:5]) + ("; and more" if len(changes) > 5 else "")
    return (
        f"The state was saved with other sources or weights from sample {then.start:,} on: "
        f"{listed or 'their order differs'}."
    )
