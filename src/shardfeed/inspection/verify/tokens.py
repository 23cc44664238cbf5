"""Checks the token files of a config's source."""

from contextlib import suppress

from shardfeed.config.settings import located
from shardfeed.config.sources import SourceConfig
from shardfeed.datasets.audit import Audit
from shardfeed.datasets.tokens.verifying import check_files
from shardfeed.discovery import MissingSplit


def token_checks(audit: Audit, source: SourceConfig) -> None:
    split = None if "splits" in source.settings else source.settings.get("split")
    with located(source.place), suppress(*[MissingSplit] * bool(source.held_out)):
        check_files(audit, source.paths, {**source.settings, "split": split})
