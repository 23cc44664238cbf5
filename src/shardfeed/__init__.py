"""Feeds training jobs from sharded data. Every batch is a function of data, seed and position."""

from shardfeed._errors import ConfigError, DataError, ShardfeedError, StateError
from shardfeed.config import load
from shardfeed.datasets.mix import mix
from shardfeed.datasets.speech.dataset import utterances
from shardfeed.datasets.tokens.opening import tokens
from shardfeed.loader.loader import Loader

__all__ = [
    "ConfigError",
    "DataError",
    "Loader",
    "ShardfeedError",
    "StateError",
    "load",
    "mix",
    "tokens",
    "utterances",
]
