"""Decodes audio files, and computes log-mel features. It knows nothing of corpora or batches."""

from shardfeed.audio.decoding import ALL_CHANNELS as ALL_CHANNELS
from shardfeed.audio.decoding import AudioError as AudioError
from shardfeed.audio.decoding import AudioFile as AudioFile
from shardfeed.audio.decoding import channel_code as channel_code
from shardfeed.audio.decoding import decode as decode
from shardfeed.audio.decoding import probe as probe
from shardfeed.audio.features import FEATURES as FEATURES
from shardfeed.audio.features import RATE as RATE
from shardfeed.audio.features import log_mel as log_mel
from shardfeed.audio.features import planned_frames as planned_frames
