"""Feeds training jobs from sharded data. Every batch is a function of data, seed and position."""

from shardfeed._errors import ConfigError, DataError, ShardfeedError, StateError
from shardfeed.datasets.tokens.opening import tokens

__all__ = ["ConfigError", "DataError", "ShardfeedError", "StateError", "tokens"]
