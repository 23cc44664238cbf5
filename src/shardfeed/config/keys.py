"""Every key of a config, by the call that it is an argument of, with the reader of its value."""

from collections.abc import Mapping
from typing import Any

from shardfeed._checks import one_of
from shardfeed.config import values
from shardfeed.config.values import Reader, ValueOrigin, number, truth, whole_number, word

Keys = dict[str, Reader]

KINDS: Keys = {"tokens": values.paths, "utterances": values.paths}

# The arguments of `sf.tokens` and `sf.utterances`.
OPENING: dict[str, Keys] = {
    "tokens": {
        "column": word,
        "mask": truth,
        "dtype": word,
        "eos": whole_number,
        "bos": whole_number,
        "vocab_size": whole_number,
        "storage_options": values.storage_options,
    },
    "utterances": {
        "features": word,
        "bands": whole_number,
        "sample_rate": whole_number,
        "language": word,
        "tokenizer": values.tokenizer,
        "prompt": word,
        "normalize": values.normalize,
        "max_frames": whole_number,
        "max_tokens": whole_number,
        "too_long": word,
        "mel_dtype": word,
        "columns": values.names,
        "root": values.path,
        "skip_missing": truth,
        "storage_options": values.storage_options,
    },
}

VIEWS: dict[str, Keys] = {
    "windows": {},
    "blocks": {"align": whole_number, "end_token": whole_number, "segments": values.whole_numbers},
    "rows": {"pad_id": whole_number, "stored_pad": whole_number},
    "pack": {"pad_id": whole_number, "too_long": word, "document_multiple": whole_number},
}

AUGMENT: Keys = {
    "speeds": values.numbers,
    "noise": values.paths,
    "snr": values.numbers,
    "noise_share": number,
    "time_masks": whole_number,
    "time_mask_share": number,
    "band_masks": whole_number,
    "band_mask_width": whole_number,
    "storage_options": values.storage_options,
}


def _augment(value: Any, origin: ValueOrigin) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise values.expected("a mapping such as {speeds: [0.9, 1, 1.1], time_masks: 2}", value)
    given = {one_of("key", key, AUGMENT): one for key, one in value.items()}
    return {key: AUGMENT[key](one, origin) for key, one in given.items() if one is not None}


_OF_ANY_KIND: Keys = {
    "where": word,
    "split": word,
    "splits": values.shares,
    "split_by": word,
    "map": values.functions,
    "extended": values.additions,
    "weight": number,
}

# All that a source of each kind takes, apart from its view's own keys.
OF_KIND: dict[str, Keys] = {
    "tokens": {**OPENING["tokens"], **_OF_ANY_KIND, "view": word, "seq_len": whole_number},
    "utterances": {**OPENING["utterances"], **_OF_ANY_KIND, "by": word, "augment": _augment},
}

IN_SOURCE: Keys = {
    key: reader
    for keys in (KINDS, *OF_KIND.values(), *VIEWS.values())
    for key, reader in keys.items()
}

# The arguments of `sf.mix` that a group takes too.
WEIGHING: Keys = {"weights": values.weights, "temperature": number, "unit": word}

MIX: Keys = {
    **WEIGHING,
    "schedule": values.schedule,
    "size": values.amount,
    "max_passes": values.passes,
    "method": word,
}

LOADER: Keys = {
    "batch_size": values.batch_size,
    "frame_budget": whole_number,
    "pad_to": whole_number,
    "pad_multiple": whole_number,
    "fold_to": whole_number,
    "fields": values.words,
    "seed": whole_number,
    "shuffle": truth,
    "drop_last": truth,
    "skip_bad": truth,
    "rank": whole_number,
    "world_size": whole_number,
    "device": word,
    "prefetch": whole_number,
    "threads": whole_number,
    "workers": whole_number,
}

_SOURCES: Keys = {"sources": lambda value, origin: value}  # read source by source

# A source's keys may also stand in a group or at the top, for all sources below.
IN_GROUP: Keys = {
    **_SOURCES,
    **{k: read for k, read in IN_SOURCE.items() if k not in KINDS},
    **WEIGHING,
}
AT_TOP: Keys = {
    **_SOURCES,
    **{k: read for k, read in IN_SOURCE.items() if k != "weight"},
    **MIX,
    **LOADER,
}
