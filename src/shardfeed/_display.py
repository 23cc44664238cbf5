"""Numbers and users' text as they are shown to a person."""

import re
from collections.abc import Sequence

# Control codes but for the line feed, the marks that reorder text, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """A value as text that a terminal shows and does not obey."""
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def one_line(value: object, most: int | None = None) -> str:
    """Text with its line breaks spelt out, cut to about `most` characters."""
    text = value[:most] + "..." * bool(most and value[most:]) if isinstance(value, str) else value
    return printable(text).replace("\n", "\\n")


def shortened(example: str) -> str:
    """Cut the middle out of long stretches of marked text. A wrong mask shows at their ends."""
    stretches = re.split(r"(\[\[|\]\])", example)
    return "".join(s if len(s) <= 700 else f"{s[:300]} [...] {s[-300:]}" for s in stretches)


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def percent(share: float) -> str:
    """Never 0% for what is merely small."""
    return "<0.01%" if 0 < share < 1e-4 else f"{share:.{2 if 0 < share < 0.01 else 1}%}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def amount(value: float) -> str:
    """A large number to three digits, as in 1.20 M."""
    return _scaled(value, 1000, ("", " k", " M", " B", " T"))


def byte_size(size: float) -> str:
    return _scaled(size, 1024, (" bytes", " KiB", " MiB", " GiB", " TiB", " PiB"))


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    decimals = 0 if value >= 99.95 or not power else 1 if value >= 9.995 else 2
    return f"{value:.{decimals}f}{units[power]}"
