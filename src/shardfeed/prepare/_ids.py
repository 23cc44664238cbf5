"""Rows that are already token ids, with their masks, padding and inner documents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError
from shardfeed.formats.tokens.base import NOT_LEARNT
from shardfeed.prepare._columns import ColumnChoice
from shardfeed.prepare._kept_columns import ColumnKeeper
from shardfeed.prepare._pipeline import Result
from shardfeed.prepare._records import RecordReader, Records, field, shown
from shardfeed.prepare._token_conversion import PartEncoder
from shardfeed.prepare._token_shards import TokenizedPart

STRUCTURE = ("attention_mask", "seq_lengths")

_FLAGS = ("assistant_masks", "completion_mask")


def mask_columns(choices: Sequence[ColumnChoice], mask: str | bool | None) -> tuple[str, ...]:
    """The columns that say which tokens are learnt, by the rule of `sf.tokens`."""
    found = {_mask_columns(choice, mask): choice.file for choice in choices}
    if len(found) > 1:
        both = " but ".join(f"{list(names)} in {file}" for names, file in [*found.items()][:2])
        raise ConfigError(f"The loss mask is {both}. Prepare them apart.")
    return next(iter(found))


def _mask_columns(choice: ColumnChoice, mask: str | bool | None) -> tuple[str, ...]:
    file, names = choice.file, choice.names
    if "seq_start_id" in names:
        raise ConfigError(
            f"{file} holds Megatron-Bridge's packed rows, which cannot be converted. Prepare the "
            "conversations with `shardfeed prepare chat`."
        )
    if mask is False:
        return ()
    if isinstance(mask, str):
        if mask not in names:
            raise ConfigError(f"{file} has no column {mask!r}. Name another with --mask (mask=).")
        return (mask,)
    found = ("labels",) if "labels" in names else tuple(n for n in _FLAGS if n in names)
    if not found and (mask or "loss_mask" in names):
        raise ConfigError(
            f"{file} has no labels, {' or '.join(_FLAGS)}. If entry i of a column such as "
            "loss_mask says whether token i itself is learnt, name it with --mask (mask=). "
            "To learn all tokens, pass --no-mask (mask=False)."
        )
    return found


@dataclass(frozen=True)
class IdEncoder(PartEncoder):
    """Copies ids. `bos` and `eos` are added only to documents that lack them."""

    reader: RecordReader
    kept: ColumnKeeper
    masks: tuple[str, ...]
    vocab_size: int
    eos: int | None
    bos: int | None

    def encode(self, part: Records) -> Result:
        rows, bad = part.convert(lambda row: (self._documents(row), self.kept.values(row)))
        documents = [(*one, values) for found, values in rows for one in found]
        filled = [self._framed(ids, mask) for ids, mask, _ in documents if len(ids)]
        tokens = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in filled)])
        mask = np.concatenate([np.empty(0, bool), *(mask for _, mask in filled)])
        ends = np.cumsum([len(ids) for ids, _ in filled], dtype=np.int64)
        counts = {"empty": len(documents) - len(filled), "scored": int(mask.sum())}
        if self.eos is not None:
            added = len(ends) * (2 if self.bos == self.eos else 1)
            counts["inner_ends"] = max(int(np.count_nonzero(tokens == self.eos)) - added, 0)
        columns = self.kept.table([values for ids, _, values in documents if len(ids)], part.path)
        return Result(
            TokenizedPart(tokens, ends, counts, mask if self.masks else None, columns), bad
        )

    def _documents(self, row: dict) -> list[tuple[np.ndarray, np.ndarray]]:
        ids = _integers(row, self.reader.columns[0])
        mask = np.ones(len(ids), bool)
        for name in self.masks:
            if isinstance(field(row, name), int | float | str):
                raise ValueError(
                    f"{name!r} is one value, so it is no loss mask. Pass --no-mask (mask=False)."
                )
            mask &= _learnt(name, _integers(row, name, len(ids)), ids)
        present = [name for name in STRUCTURE if row.get(name) is not None]
        if "attention_mask" in present:
            real = _integers(row, "attention_mask", len(ids)) != 0
            ids, mask = ids[real], mask[real]
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.vocab_size:
            raise ValueError(
                f"the ids run from {ids.min():,} to {ids.max():,}, outside a vocabulary of "
                f"{self.vocab_size:,}. Check the column and the tokenizer."
            )
        if "seq_lengths" not in present:
            return [(ids, mask)]
        lengths = _integers(row, "seq_lengths")
        if lengths.sum() != len(ids) or lengths.min(initial=0) < 0:
            raise ValueError(f"'seq_lengths' does not add up to its {len(ids):,} ids. Fix the row.")
        cuts = np.cumsum(lengths)[:-1]
        return list(zip(np.split(ids, cuts), np.split(mask, cuts), strict=True))

    def _framed(self, ids: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.eos is not None and ids[-1] != self.eos:
            ids, mask = np.append(ids, self.eos), np.append(mask, mask[-1])
        if self.bos is not None and ids[0] != self.bos:
            ids, mask = np.insert(ids, 0, self.bos), np.insert(mask, 0, False)
        return ids, mask


def _integers(row: dict, name: str, count: int | None = None) -> np.ndarray:
    value: Any = field(row, name)
    is_list = isinstance(value, list) and all(isinstance(n, int) and abs(n) < 2**63 for n in value)
    if not (is_list or isinstance(value, np.ndarray)):
        raise ValueError(
            f"{name!r} is {shown(value, 'a list of integers')}. Fix or remove the row."
        )
    if count not in (None, len(value)):
        raise ValueError(f"{name!r} has {len(value):,} entries for {count:,} ids. Fix the row.")
    return np.asarray(value).astype(np.int64)


def _learnt(name: str, values: np.ndarray, ids: np.ndarray) -> np.ndarray:
    if name != "labels" and np.isin(values, (0, 1)).all():
        return values == 1
    if not ((values == NOT_LEARNT) | (values == ids)).all():
        raise ValueError(
            f"{name!r} holds neither -100 nor the token itself, so it may be shifted already. "
            "Store it unshifted."
        )
    return values != NOT_LEARNT
