"""Turns raw text, chats and audio into shards that `sf.tokens` and `sf.utterances` open.

The output depends on the inputs and settings alone, not on the workers or on interruptions.
"""

from shardfeed.prepare._chat import chat
from shardfeed.prepare._pipeline import Summary
from shardfeed.prepare._speech import speech
from shardfeed.prepare._text import text

__all__ = ["Summary", "chat", "speech", "text"]
