"""Decodes audio files, and computes log-mel features. It knows nothing of corpora or batches."""

from shardfeed.audio.decoding import AudioError, AudioInfo, decode, probe
from shardfeed.audio.encoded import Encoded
from shardfeed.audio.features import FEATURES, RATE, log_mel, planned_frames

__all__ = [
    "FEATURES",
    "RATE",
    "AudioError",
    "AudioInfo",
    "Encoded",
    "decode",
    "log_mel",
    "planned_frames",
    "probe",
]
