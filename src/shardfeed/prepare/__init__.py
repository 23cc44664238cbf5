"""Turns raw text and audio into shards that `sf.tokens` and `sf.utterances` open as they are.

The output hangs on the inputs and settings alone, not on the workers or on interruptions.
"""

from shardfeed.prepare._pipeline import Summary
from shardfeed.prepare._speech import speech
from shardfeed.prepare._text import text

__all__ = ["Summary", "speech", "text"]
