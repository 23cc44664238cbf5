"""Gives each source a colour of the style sheet."""

from functools import cached_property

from shardfeed.inspection.survey import Survey

_COLOURS = 8  # the last is for all sources that have none of their own


class ColouredSurvey(Survey):
    """A survey in which the sources with the largest shares each have a colour."""

    def colour(self, name: str) -> str:
        return self._colours.get(name, "other")

    def legend(self) -> dict[str, str]:
        """What each colour stands for."""
        others = len(self.datasets) - len(self._colours)
        named = {colour: name for name, colour in self._colours.items()}
        return named | ({"other": f"{others:,} other sources"} if others else {})

    @cached_property
    def _colours(self) -> dict[str, str]:
        own = self.by_share[: _COLOURS - (len(self.by_share) > _COLOURS)]
        return {name: f"c{number}" for number, name in enumerate(own)}
