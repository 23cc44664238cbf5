"""The former place of `SourceConfig`."""

from shardfeed.config.settings import SourceConfig

__all__ = ["SourceConfig"]
