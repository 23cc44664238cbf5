"""Tells training data from held-out data, by the words in names and in a `split` column."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

from shardfeed._errors import ConfigError, some, warn
from shardfeed._strings import common_prefix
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
# Of whole words only, as random ids have capitals too.
_CAMEL_CASE = re.compile("(?<![A-Za-z])[A-Za-z][a-z]{2,}([A-Z][a-z]{2,})+(?![a-z])")

Label = tuple[str, ...]  # the splits that a source is named for: nearly always one, or none
_FOR_TRAINING = ((), (TRAIN,))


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
    words = set(map(_USUAL.get, _words(name)))
    return tuple(split for split in SPLITS if split in words)


def _words(name: str) -> list[str]:
    """In lower case. `valData` is two words, and `held_out` is one."""
    name = _CAMEL_CASE.sub(lambda words: re.sub("(?=[A-Z])", " ", words[0]), name).lower()
    return _WORD.findall(re.sub("(?<=h[eo]ld)[ _-](?=out)", "", name))


def has_word(name: str, word: str) -> bool:
    """Whether `word` stands whole in `name`, in any letter case or usual spelling."""
    word = split_name(word)
    if word in SPLITS:
        return word in splits_named(name)
    before, after = ("[0-9]" if edge.isdigit() else "[a-z]" for edge in (word[0], word[-1]))
    return re.search(f"(?<!{before}){re.escape(word)}(?!{after})", name.lower()) is not None


def relative_paths(paths: Sequence[str]) -> list[str]:
    """Each path without the folders that all of them share, whose names tell none apart."""
    shared = common_prefix(paths).rfind("/") + 1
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
        one for one, label in zip(sources, labels, strict=True) if label in _FOR_TRAINING
    ]


def refuse_mixture(sources: Sequence[Source], split: str | None) -> None:
    """Held-out files that slip into training spoil every evaluation, and nothing would show it."""
    examples = dict(zip(labels_of(sources)[::-1], sources[::-1], strict=True))
    labels = sorted(examples, key=lambda label: (label in _FOR_TRAINING, label))
    if len(labels) < 2 or labels[0] in _FOR_TRAINING:
        return
    held, other = examples[labels[0]], examples[labels[-1]]
    word = (*labels[-1], TRAIN)[0]
    remedy = (
        f"Both are of split={split!r}, so name the files that you mean."
        if split
        else f'Choose one split, as with split="{word}", or pass split="all" to read everything.'
    )
    raise ConfigError(f"{held} is named as held-out data, but would be read with {other}. {remedy}")


def choose(
    sources: Sequence[Source], split: str, folders: Sequence[str]
) -> tuple[Sequence[Source], bool]:
    """The sources of `split`, and whether their names say so. If not, a column must.

    `folders` are those of the user's paths that are folders.
    """
    if declared := _declared(sources, split):
        return declared, True
    paths, labels = [source.path for source in sources], labels_of(sources)
    chosen = list(compress(sources, _in_split(paths, labels, split)))
    unnamed = [one for one, label in zip(sources, labels, strict=True) if not label]
    is_train = split_name(split) == TRAIN
    if chosen:
        left_out = unnamed if is_train and len(chosen) < len(sources) else []
        for folder in folders:  # beside `train/`, a `train_small/` is a split of its own
            own = f"{folder}/{split}/"
            if any(one.path.startswith(own) for one in chosen):
                inside = [one for one in chosen if one.path.startswith(f"{folder}/")]
                apart = {one.path: one for one in inside if not one.path.startswith(own)}
                left_out += apart.values()
                chosen = [one for one in chosen if one.path not in apart]
        if left_out:
            warn(
                f'split="{split}" leaves out {len(left_out):,} files or folders that are named for '
                f"no other split: {some([*map(str, left_out)])}. Name the files to read them."
            )
        return chosen, True
    if is_train and 0 < len(unnamed) < len(sources):  # all that is not held out
        return unnamed, True
    if len(folders) == 1 and not any(labels) and has_word(os.path.basename(folders[0]), split):
        return sources, True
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

    `the_test.txt` is a title. But `wiki.test.txt` beside `wiki.train.txt` is a split, and so are
    all of a folder's documents if each is named for one, and one's name ends in "train".
    """
    folders: dict[str, dict[int, list[str]]] = defaultdict(dict)
    for place, source in enumerate(sources):
        if source.is_document:
            folder, _, name = source.path.rpartition("/")
            folders[folder][place] = _words(name) if splits_named(name) else []
    titled: list[int] = []
    for names in folders.values():
        if all(names.values()) and any(words[-2:] == [TRAIN, "txt"] for words in names.values()):
            continue
        rests = {place: " ".join(w for w in names[place] if w not in _USUAL) for place in names}
        alike: dict[str, set[Label]] = defaultdict(set)
        for place in filter(names.get, names):
            alike[rests[place]].add(splits_named(" ".join(names[place])))
        titled += [place for place in names if not names[place] or len(alike[rests[place]]) < 2]
    return titled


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
