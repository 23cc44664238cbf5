"""The words in files' names that tell training data from held-out data."""

import re

SPLITS = ("train", "val", "test", "dev", "eval")
VALIDATION = ("val", "valid", "validation")  # one word


def has_word(name: str, word: str) -> bool:
    """Whether `word` stands whole in `name`, in any letter case."""
    word = word.lower()
    if word not in name.lower() and word not in VALIDATION:
        return False
    choices = "|".join(VALIDATION) if word in VALIDATION else re.escape(word)
    before, after = ("[0-9]" if edge.isdigit() else "[a-z]" for edge in (word[0], word[-1]))
    return re.search(f"(?<!{before})({choices})(?!{after})", name.lower()) is not None


def splits_named(name: str) -> tuple[str, ...]:
    return tuple(word for word in SPLITS if has_word(name, word))
