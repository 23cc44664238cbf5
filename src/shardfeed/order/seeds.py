"""Each row's random seed. The arithmetic is part of the order, so it never changes."""

import hashlib
import json

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def key_of(seed: int, name: object) -> int:
    """A 64-bit hash of the loader's seed and a name, which may be any JSON value."""
    text = json.dumps([seed, name], separators=(",", ":"))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def row_seeds(keys: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """The uint64 seed of each row, from its source's key and how many samples that gave before."""
    return _scrambled(keys ^ _scrambled(drawn.astype(np.uint64) + _GOLDEN))


def stream_seeds(seeds: np.ndarray, stream: str) -> np.ndarray:
    """Seeds for one use of randomness, independent of other streams. Non-negative int64."""
    return (_scrambled(seeds ^ np.uint64(key_of(0, stream))) >> np.uint64(1)).astype(np.int64)


def _scrambled(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: one-to-one, and each input bit affects every output bit."""
    values = values ^ (values >> np.uint64(30))
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
