"""The fields of token batches: their names, and the native format that holds them."""

from collections.abc import Iterable, Sequence

from shardfeed import _native
from shardfeed._errors import ConfigError
from shardfeed.datasets.batches import Fields, field_names

LARGEST_BATCH = 2**31 - 1  # tokens; cu_seqlens is int32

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
}
_OTHER_FIELDS = (
    "document_ids",
    "attention_mask",
    "seq_lengths",
    "source_ids",
    "sample_ids",
    "seeds",
    "scored",
    "num_targets",
    "segment_targets",
)
_SYNONYMS = {
    "cu_seq_lens_q": "cu_seqlens",
    "cu_seq_lens_k": "cu_seqlens",
    "max_length_q": "max_seqlen",
    "max_length_k": "max_seqlen",
}
_DOCUMENT_FIELDS = ("position_ids", "document_ids", "cu_seqlens", "max_seqlen", "seq_lengths")


class TokenFields:
    """The keys of a batch, and its shape: samples of `seq_len`, cut into rows of `row_length`."""

    def __init__(
        self, keys: Iterable[str], seq_len: int, row_length: int, segments: Sequence[int]
    ) -> None:
        self.keys = tuple(keys)
        self.seq_len, self.row_length = seq_len, row_length
        names = {key: _SYNONYMS.get(key, key) for key in self.keys}
        self.format = _native.BatchFormat(seq_len, row_length, segments, names)
        # One of the keys that need to know where documents start, if there is any.
        self.document_key = next((key for key in names if names[key] in _DOCUMENT_FIELDS), None)

    def buffer_size(self, samples: int) -> int:
        if samples * self.seq_len > LARGEST_BATCH:
            raise ConfigError(
                f"{samples:,} rows of {self.seq_len:,} tokens are too many for one batch, which "
                f"holds up to {LARGEST_BATCH:,}. Lower batch_size."
            )
        return self.format.size(samples)


def batch_keys(fields: Fields, segments: Sequence[int]) -> tuple[str, ...]:
    """The keys that the loader's `fields` ask for."""
    keys = field_names(fields, _PRESETS, _OTHER_FIELDS)
    if "segment_targets" in keys:
        if not segments:
            raise ConfigError("The field segment_targets needs a view of blocks(segments=...).")
    elif segments and "targets" in keys:  # "hf" must hold nothing but the model's arguments
        return (*keys, "segment_targets")
    return keys
