"""Tells words from what else may stand where a transcript is expected."""

import difflib
import re
from collections.abc import Sequence

from shardfeed.formats.speech.paths import AUDIO_SUFFIXES, SIDE_SUFFIXES, stem

_SUFFIXES = (*AUDIO_SUFFIXES, *SIDE_SUFFIXES, ".textgrid", ".npy", ".srt", ".vtt", ".trn", ".phn")
_NUMBERS = re.compile(r"[-+\d.,:\s>\[\]]+( ?m?s)?")  # a duration, a count or time marks
_LABEL = re.compile(r"(?=.*[\d_])[\w.-]+", re.ASCII)  # speaker1, p225, LJ001-0001
_TWO_LETTERS = re.compile(r"[^\W\d]{2}")
_TIMIT = re.compile(r"0 \d{4,} (\S.*)")  # the first sample, the last, and the words
_TIMED_LINE = re.compile(r"\s*(\d+(?:\.\d+)?)\s+(\d+(?:\.\d+)?)\s+(\S.*)")
_CUE = re.compile(
    r"\d:\d\d[.,]\d+\s*-+>|^\s*\[\d+(:\d\d)*\.\d+(\s*[-,]\s*[\d:.]+)?\]", re.MULTILINE
)


def are_file_names(values: Sequence[str]) -> bool:
    given = [value for value in values if value]
    return bool(given) and all(value.lower().endswith(_SUFFIXES) for value in given)


def are_words(values: Sequence[str]) -> bool:
    """False if most of a column's first values are numbers, times, labels or names of files."""
    given = [value for value in values if value]
    others = sum(bool(_NUMBERS.fullmatch(value) or _LABEL.fullmatch(value)) for value in given)
    return not are_file_names(given) and 2 * others <= len(given)


def is_spoken_form(written: Sequence[str], spoken: Sequence[str]) -> bool:
    """Whether a third column without a header is the transcript, as it is in LJSpeech.

    It is if it resembles the second, or if it holds words and the second clearly does not.
    """
    pairs = [(one, other) for one, other in zip(written, spoken, strict=True) if other]
    if not pairs:
        return True
    written, spoken = zip(*pairs, strict=True)
    if not are_words(spoken):
        return False
    alike = sum(_likeness(one, other) >= 0.6 for one, other in pairs)
    if (
        2 * alike >= len(pairs)
        or not are_words(written)
        or not any(map(_TWO_LETTERS.search, written))
    ):
        return True
    names_first = all(one.isascii() and " " not in one for one in written)
    return names_first and 2 * sum(other.count(" ") > 1 for other in spoken) > len(pairs)


def words_of_side_file(text: str, audio_name: str) -> str:
    """The transcript in the .txt or .lab of an audio file, or a `ValueError` with the cause."""
    lines = text.strip().splitlines()
    timed = [match for line in lines if (match := _TIMED_LINE.fullmatch(line))]
    if timit := _TIMIT.fullmatch(text.strip()):
        return timit[1]
    all_timed = len(timed) == len([*filter(str.strip, lines)]) > 0
    if _CUE.search(text) or (all_timed and (len(timed) > 1 or "." in timed[0][2])):
        raise ValueError("it holds time marks")
    first, *rest = text.split(maxsplit=1) or [""]
    name = audio_name.rpartition("/")[2]
    is_id = first == stem(name) and _LABEL.fullmatch(first) and not first.isdigit() and rest
    if is_id or first.rpartition("/")[2] == name:
        raise ValueError("it begins with the audio's name")
    return "\n".join(lines)


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one[:200].lower(), other[:200].lower(), False).ratio()
