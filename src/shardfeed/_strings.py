"""What the standard library lacks for strings."""

from collections.abc import Collection


def common_prefix(texts: Collection[str]) -> str:
    """As `os.path.commonprefix`, which is deprecated from Python 3.15."""
    first, last = min(texts, default=""), max(texts, default="")
    differing = (at for at, char in enumerate(first) if char != last[at])
    return first[: next(differing, None)]
