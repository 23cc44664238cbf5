"""Mel shards and their manifests: from a path to where each utterance lies."""
