"""The shape and the fields of token batches, and the native format that holds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import BatchOptions, Fields, field_names, listed_fields
from shardfeed.datasets.tokens.columns import document_columns, token_columns
from shardfeed.datasets.tokens.pieces import RowRules
from shardfeed.datasets.tokens.shards import Stream

LARGEST_BATCH = 2**31 - 1  # tokens; cu_seqlens is int32
NUMBERS = "document_numbers"

_PRESETS = {
    "lm": ("input_ids", "targets"),
    "packed": ("input_ids", "targets", "position_ids", "cu_seqlens", "max_seqlen"),
    "hf": (
        "input_ids",
        "labels",
        "position_ids",
        "cu_seq_lens_q",
        "cu_seq_lens_k",
        "max_length_q",
        "max_length_k",
        "use_cache",
    ),
    "dpo": ("input_ids", "attention_mask", "completion_mask"),
}
_OTHER_FIELDS = (
    "document_ids",
    "seq_lengths",
    "pair_ids",
    "branch_ids",
    "source_ids",
    "sample_ids",
    "seeds",
    "scored",
    "num_targets",
    "segment_targets",
)
# The kernel's own. They hide any stored column of the same name.
COMPUTED = frozenset([*_OTHER_FIELDS, *(key for keys in _PRESETS.values() for key in keys)])
_SYNONYMS = {
    "cu_seq_lens_q": "cu_seqlens",
    "cu_seq_lens_k": "cu_seqlens",
    "max_length_q": "max_seqlen",
    "max_length_k": "max_seqlen",
}
_SEQUENCE_FIELDS = ("cu_seqlens", "max_seqlen", "seq_lengths", "document_ids")


class BatchShape(NamedTuple):
    """How a loader's samples lie in its batches."""

    seq_len: int
    row_length: int  # a sample is cut into rows of this length
    segments: tuple[int, ...]
    unpacked: bool  # whether every sample is one document or pair, as under `rows`
    paired: bool
    share_prompt: bool
    multiple: int | None  # if set, a batch is as wide as its longest row, rounded up to this
    pads_left: bool

    @classmethod
    def of(cls, views: Mapping[str, RowRules], options: BatchOptions) -> "BatchShape":
        if options.pad_to is not None:
            raise ConfigError("pad_to is for speech. A token view's seq_len sets the width.")
        multiple = options.pad_multiple or (1 if options.budgeted else None)
        pads_left = options.pad_side == "left"
        packed = [name for name, rules in views.items() if not rules.unpacked]
        if packed and (multiple or pads_left):
            raise ConfigError(
                f"token_budget, pad_multiple and pad_side are for rows(), but the source "
                f"{packed[0]!r} fills its rows to seq_len. Leave them out, or use rows()."
            )
        seq_len, segments, paired, share_prompt = (
            _shared(views, setting) for setting in ("seq_len", "segments", "paired", "share_prompt")
        )
        if paired and 0 < len(packed) < len(views):
            raise ConfigError(
                f"The pairs of {packed[0]!r} are packed, and those of another source are not. Use "
                "pack() for all sources, or rows() for all."
            )
        row_length = options.fold_to or seq_len
        return cls(
            seq_len, row_length, segments, not packed, paired, share_prompt, multiple, pads_left
        )

    @property
    def halves(self) -> bool:
        """Whether a sample takes two rows: all the chosen come first, and then all the rejected."""
        return self.paired and self.unpacked

    def keys(self, fields: Fields, streams: Mapping[str, Stream]) -> tuple[str, ...]:
        """The keys that the loader's `fields` ask for."""
        presets, others = dict(_PRESETS), [*sorted(COMPUTED), NUMBERS]
        if self.multiple or self.pads_left:
            presets["hf"] = ("input_ids", "attention_mask", "labels")
            presets["hf"] += ("position_ids",) * self.pads_left
        if self.paired and not self.unpacked:
            presets["dpo"] += ("position_ids", "pair_ids", "branch_ids")
        asked, known = listed_fields(fields or "lm"), [*presets, *others]
        # Listing the columns reads a shard, so it is done only if one may be meant.
        if unknown := [name for name in asked if name not in known]:
            stored = {source: stored_columns(stream) for source, stream in streams.items()}
            others += [name for names in stored.values() for name in names]
            for name in (name for name in unknown if name in others):
                for source in (source for source in stored if name not in stored[source]):
                    raise ConfigError(
                        f"The field {name!r} is a column that the source {source!r} lacks. Add it "
                        "to that data, or leave it out of fields=."
                    )
        keys = field_names(fields, presets, others)
        self._check_pair_fields(asked, keys)
        if "segment_targets" in keys:
            if not self.segments:
                raise ConfigError("The field segment_targets needs a view of blocks(segments=...).")
        elif self.segments and "targets" in keys:  # "hf" holds nothing but the model's arguments
            return (*keys, "segment_targets")
        return keys

    def _check_pair_fields(self, asked: tuple[str, ...], keys: tuple[str, ...]) -> None:
        for name in {"dpo", "pair_ids", "branch_ids"} & {*asked} if not self.paired else ():
            raise ConfigError(f"fields={name!r} is for pairs. Open the data with sf.pairs.")
        for key in keys if self.share_prompt else ():
            if _SYNONYMS.get(key, key) in _SEQUENCE_FIELDS:
                raise ConfigError(
                    f"The field {key} cannot say that both answers attend to one prompt, as they "
                    f"do under share_prompt=True. Make a mask from pair_ids and branch_ids, or "
                    "leave share_prompt out."
                )


class TokenFields:
    """What a kernel writes: fields by their keys, and stored columns with an entry a token.

    A key that begins with a space is the field of that name, for the library's own use.
    """

    def __init__(
        self, shape: BatchShape, keys: tuple[str, ...], columns: Mapping[str, np.dtype]
    ) -> None:
        names = {key: _SYNONYMS.get(key, key.strip()) for key in keys}
        self.format = _native.BatchFormat(
            shape.seq_len,
            shape.row_length,
            shape.segments,
            names,
            dict(columns),
            has_pairs=shape.paired,
            pair_halves=shape.halves,
            pads_left=shape.pads_left,
        )

    def buffer_size(self, rows: int, width: int) -> int:
        if rows * width > LARGEST_BATCH:
            raise ConfigError(
                f"{rows:,} rows of {width:,} tokens are too many for one batch, which holds up to "
                f"{LARGEST_BATCH:,}. Lower batch_size."
            )
        return self.format.size(rows, width)


def needs_documents(key: str) -> bool:
    """Whether a computed field depends on where documents start."""
    return _SYNONYMS.get(key, key) in (*_SEQUENCE_FIELDS, "position_ids")


def stored_columns(stream: Stream) -> tuple[str, ...]:
    """Those that can be fields."""
    names = (*token_columns(stream), *document_columns(stream))
    return tuple(name for name in names if name not in COMPUTED and name != NUMBERS)


def _shared(views: Mapping[str, RowRules], setting: str) -> Any:
    (first, value), *others = ((name, getattr(rules, setting)) for name, rules in views.items())
    for name, other in others:
        if other != value and setting == "paired":
            raise ConfigError(
                f"Only one of the sources {first!r} and {name!r} holds pairs, so they cannot share "
                "a batch. Give each a Loader of its own."
            )
        if other != value:
            raise ConfigError(
                f"Sources that share a batch need the same {setting}, but {first!r} has "
                f"{None if value == () else value} and {name!r} has "
                f"{None if other == () else other}."
            )
    return value
