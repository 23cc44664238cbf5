"""Tells training data from held-out data, by the words in names and in a `split` column."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

from shardfeed._errors import ConfigError, some, warn
from shardfeed.discovery.layouts import Source
from shardfeed.storage.paths import digits_as_zeros

ALL = "all"
TRAIN = "train"
_SPELLINGS = {
    TRAIN: ("train", "training", "trainset"),
    "val": ("val", "valid", "validation", "valset"),
    "test": ("test", "testing", "testset"),
    "dev": ("dev", "devset", "devtest"),
    "eval": ("eval", "evaluation", "evalset", "heldout", "holdout"),
}
SPLITS = tuple(_SPELLINGS)
_USUAL = {word: split for split, words in _SPELLINGS.items() for word in words}
_WORD = re.compile("[a-z]+")

Label = tuple[str, ...]  # the splits that a source is named for: nearly always one, or none


class MissingSplit(ConfigError):
    """The data has no split of the name that was asked for."""


def checked_split(split: object) -> str | None:
    if split is not None and not (isinstance(split, str) and split.strip()):
        raise ConfigError(f'split must be a word such as "train", not {split!r}.')
    return split


def split_name(word: str) -> str:
    """One spelling for each split: "val" for "Validation"."""
    word = word.strip().lower()
    return _USUAL.get(word, word)


def is_held_out(name: str) -> bool:
    """Whether a split's name, such as "test" or "dev-clean", marks data not to be trained on."""
    return any(word != TRAIN for word in splits_named(name))


@functools.lru_cache(maxsize=4096)
def splits_named(name: str) -> Label:
    """Those of `SPLITS` that are words of one name."""
    words = set(map(_USUAL.get, _WORD.findall(name.lower())))
    return tuple(split for split in SPLITS if split in words)


def has_word(name: str, word: str) -> bool:
    """Whether `word` stands whole in `name`, in any letter case or usual spelling."""
    word = split_name(word)
    if word in SPLITS:
        return word in splits_named(name)
    before, after = ("[0-9]" if edge.isdigit() else "[a-z]" for edge in (word[0], word[-1]))
    return re.search(f"(?<!{before}){re.escape(word)}(?!{after})", name.lower()) is not None


def relative_paths(paths: Sequence[str]) -> list[str]:
    """Each path without the folders that all of them share, whose names tell none apart."""
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071 - URLs too
    return [path[shared:] for path in paths]


def splits_of(paths: Sequence[str]) -> list[Label]:
    """The splits that each path is named for.

    A folder that is called just `val`, or the like, decides. Otherwise the file's name does, and
    then the nearest folder that has such a word. Of several words in a name, those that all the
    paths share do not count, and neither does "train".
    """
    shapes = digits_as_zeros(relative_paths(paths)) if paths else []  # shards differ in numbers
    words = {shape: _deciding_words(shape.decode(errors="replace")) for shape in set(shapes)}
    shared = set(SPLITS).intersection(*words.values())

    def label(own: Label) -> Label:
        own = tuple(word for word in own if word not in shared) or own
        return tuple(word for word in own if word != TRAIN) or own

    labels = {shape: label(own) for shape, own in words.items()}
    return [labels[shape] for shape in shapes]


def in_split(paths: Sequence[str], split: str) -> list[bool]:
    """Which of the paths are named for `split`, which may be any word."""
    return _in_split(paths, splits_of(paths), split)


def labels_of(sources: Sequence[Source]) -> list[Label]:
    """`splits_of`, with what is known of the sources besides their paths."""
    paths = [source.path for source in sources]
    for place in _titled(sources):
        paths[place] = paths[place].rpartition("/")[0] + "/"
    labels = splits_of(paths)
    for place, source in enumerate(sources):
        if name := source.declared_split:
            labels[place] = splits_of([name, ""])[0] or (name,)
    return labels


def training_part(sources: Sequence[Source]) -> Sequence[Source]:
    """Of sources that are all named by split, those for training. Any others, as they are."""
    labels = labels_of(sources)
    named = {label for label, one in zip(labels, sources, strict=True) if not one.fault}
    if () in named or (TRAIN,) not in named or len(named) == 1:
        return sources
    return _declared(sources, TRAIN) or [
        one for one, label in zip(sources, labels, strict=True) if label in ((), (TRAIN,))
    ]


def refuse_mixture(sources: Sequence[Source], split: str | None) -> None:
    """Held-out files that slip into training spoil every evaluation, and nothing would show it."""
    examples = dict(zip(labels_of(sources)[::-1], sources[::-1], strict=True))
    held_out = [label for label in examples if label not in ((), (TRAIN,))]
    if not held_out or len(examples) == 1:
        return
    held = examples[held_out[-1]]
    other = next(one for one in reversed(examples.values()) if one is not held)
    word = TRAIN if len(held_out) < len(examples) else held_out[-1][0]
    remedy = (
        f"Both are of split={split!r}, so name the files that you mean."
        if split
        else f'Choose one split, as with split="{word}", or pass split="all" to read everything.'
    )
    raise ConfigError(f"{held} is named as held-out data, but would be read with {other}. {remedy}")


def choose(sources: Sequence[Source], split: str) -> tuple[Sequence[Source], bool]:
    """The sources of `split`, and whether their names say so. If not, a column must."""
    if declared := _declared(sources, split):
        return declared, True
    paths, labels = [source.path for source in sources], labels_of(sources)
    chosen = list(compress(sources, _in_split(paths, labels, split)))
    unnamed = [one for one, label in zip(sources, labels, strict=True) if not label]
    wanted = split_name(split)
    if chosen:
        if wanted == TRAIN and unnamed and len(chosen) < len(sources):
            warn(
                f'split="{split}" leaves out {len(unnamed):,} files or folders that are named for '
                f"no split: {some([one.path for one in unnamed])}. Name the files to read them."
            )
        return chosen, True
    if wanted == TRAIN and 0 < len(unnamed) < len(sources):  # all that is not held out
        return unnamed, True
    if unnamed and all(one.is_table or one.fault for one in unnamed):
        return unnamed, False
    raise missing_split(paths, split)


def missing_split(paths: Sequence[str], split: str) -> MissingSplit:
    """The error for data in which neither names nor a column have `split`."""
    shown = relative_paths(paths)
    return MissingSplit(
        f"{paths[0].removesuffix(shown[0]).rstrip('/')} has no split {split!r}: it holds "
        f"{some(shown)}. Name another split, or leave split= out and divide the data with "
        ".split(train=98, val=2)."
    )


def _deciding_words(path: str) -> Label:
    *folders, name = path.split("/")
    names = [*filter(_is_split, reversed(folders)), name, *reversed(folders)]
    return next(filter(None, map(splits_named, names)), ())


def _is_split(folder: str) -> bool:
    return folder.lower().removeprefix("split=") in _USUAL


def _declared(sources: Sequence[Source], split: str) -> list[Source]:
    """The sources of a DatasetDict's split of just this name, if only DatasetDicts are read."""
    if not all(one.declared_split for one in sources):
        return []
    return [one for one in sources if one.declared_split == split]


def _titled(sources: Sequence[Source]) -> list[int]:
    """The places of the documents whose names are no split.

    `the_test.txt` is a title, but `wiki.test.txt` beside `wiki.train.txt` is a split.
    """
    documents = [place for place, source in enumerate(sources) if source.is_document]
    alike: dict[str, list[tuple[int, Label]]] = defaultdict(list)
    for place in documents:
        folder, _, name = sources[place].path.rpartition("/")
        if words := splits_named(name):
            rest = [word for word in _WORD.findall(name.lower()) if word not in _USUAL]
            alike["/".join([folder, *rest])].append((place, words))
    divided = [group for group in alike.values() if len({words for _, words in group}) > 1]
    splits = {place for group in divided for place, _ in group}
    return [place for place in documents if place not in splits]


def _in_split(paths: Sequence[str], labels: Sequence[Label], split: str) -> list[bool]:
    relative, wanted = relative_paths(paths), split_name(split)
    if wanted in SPLITS and any(labels):
        return [wanted in label for label in labels]
    words = set(splits_named(split))  # those of "dev-clean" must agree with a path's own
    chosen = [
        has_word(path, split) and not (words and label and words.isdisjoint(label))
        for path, label in zip(relative, labels, strict=True)
    ]
    if any(chosen) or not paths:
        return chosen
    shared = paths[0].removesuffix(relative[0]).split("/")[:-1]
    named = [folder for folder in shared if _is_split(folder) or folder == split]
    if shared and has_word(shared[-1], split) and not any(labels):
        named.append(shared[-1])
    return [bool(named) and has_word(named[-1], split)] * len(paths)
