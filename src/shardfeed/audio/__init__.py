"""Decodes audio files, and computes log-mel features. It knows nothing of corpora or batches."""

from shardfeed.audio.decoding import (
    ALL_CHANNELS,
    AudioError,
    AudioInfo,
    channel_code,
    decode,
    probe,
)
from shardfeed.audio.encoded import Encoded
from shardfeed.audio.features import FEATURES, RATE, log_mel, planned_frames

__all__ = [
    "ALL_CHANNELS",
    "FEATURES",
    "RATE",
    "AudioError",
    "AudioInfo",
    "Encoded",
    "channel_code",
    "decode",
    "log_mel",
    "planned_frames",
    "probe",
]
