"""What a loader's sources must agree on with each other, and with the model that they feed."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

from shardfeed._errors import ConfigError
from shardfeed.datasets.base import Dataset, parts_of
from shardfeed.datasets.foreign import ForeignDataset
from shardfeed.datasets.tokens.pieces import RowRules
from shardfeed.formats.fingerprints import RecordedTokenizer, identify


def check_tokenizers(sources: Mapping[str, Dataset], trainers: object = None) -> None:
    """Raise if the sources' tokenizers are known to differ from each other, or from `trainers`."""
    owners = {id(trainers): (trainers, "the trainer's processing_class=")}
    for name, part in _parts(sources):
        tokenizer = getattr(part, "_tokenizer", None)
        owners.setdefault(id(tokenizer), (tokenizer, f"the source {name!r}"))
    records: dict[RecordedTokenizer, str] = {}
    for tokenizer, owner in owners.values():
        record = tokenizer if isinstance(tokenizer, RecordedTokenizer) else identify(tokenizer)
        if record:
            records.setdefault(record, owner)
    for one, other in combinations(records, 2):
        if difference := one.differs(other):
            raise ConfigError(
                f"The tokenizer of {records[one]} is {one}, but that of {records[other]} is "
                f"{other}: {difference}. Tokenize all data with the model's tokenizer=."
            )


def pad_ids(sources: Mapping[str, Dataset]) -> set[tuple[int, bool]]:
    """The ids that pad `input_ids`, each with whether it was given to `sf.dataset`."""
    found = set()
    for _, part in _parts(sources):
        if isinstance(part, ForeignDataset):
            if part._collate is None:
                found.add((part._pad_id or 0, part._pad_id is not None))
        elif (pad_id := getattr(part, "_pad_id", None)) is not None:
            found.add((pad_id, False))
    return found


def row_rules(sources: Mapping[str, Dataset]) -> list[RowRules]:
    """Those of the sources that are views of tokens."""
    found = (getattr(part, "_rules", None) for _, part in _parts(sources))
    return [rules for rules in found if isinstance(rules, RowRules)]


def collates_with(sources: Mapping[str, Dataset], function: object) -> bool:
    """Whether `function` is the sources' `collate`."""
    return all(getattr(part, "_collate", None) == function for _, part in _parts(sources))


def _parts(sources: Mapping[str, Dataset]) -> Iterator[tuple[str, Any]]:
    return ((name, part) for name, source in sources.items() for part in parts_of(source))
