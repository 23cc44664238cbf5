"""Utterances: mel spectrograms with their transcripts."""
