"""Every key of a config, by the call that it is an argument of, with the reader of its value."""

from shardfeed.config import values
from shardfeed.config.values import Reader, number, truth, whole_number, word

Keys = dict[str, Reader]

KINDS: Keys = {"tokens": values.paths, "utterances": values.paths}

# The arguments of `sf.tokens` and `sf.utterances`.
OPENING: dict[str, Keys] = {
    "tokens": {
        "dtype": word,
        "eos": whole_number,
        "bos": whole_number,
        "vocab_size": whole_number,
        "storage_options": values.storage_options,
    },
    "utterances": {
        "tokenizer": values.tokenizer,
        "normalize": word,
        "max_frames": whole_number,
        "max_tokens": whole_number,
        "too_long": word,
        "mel_dtype": word,
        "columns": values.names,
        "root": values.path,
        "storage_options": values.storage_options,
    },
}

VIEWS: dict[str, Keys] = {
    "windows": {},
    "blocks": {"align": whole_number, "end_token": whole_number, "segments": values.whole_numbers},
    "rows": {"pad_id": whole_number, "stored_pad": whole_number},
    "pack": {"pad_id": whole_number},
}

_PARTS: Keys = {"split": word, "splits": values.shares, "weight": number}

# All that a source of each kind takes, but for its view's own keys.
OF_KIND: dict[str, Keys] = {
    "tokens": {
        **OPENING["tokens"],
        **_PARTS,
        "split_by": word,
        "view": word,
        "seq_len": whole_number,
    },
    "utterances": {**OPENING["utterances"], **_PARTS, "by": word},
}

SOURCE: Keys = {
    key: reader
    for keys in (KINDS, *OF_KIND.values(), *VIEWS.values())
    for key, reader in keys.items()
}

MIX: Keys = {
    "weights": values.weights,
    "temperature": number,
    "schedule": values.schedule,
    "size": whole_number,
    "method": word,
}

LOADER: Keys = {
    "batch_size": whole_number,
    "frame_budget": whole_number,
    "pad_to": whole_number,
    "pad_multiple": whole_number,
    "fields": values.words,
    "seed": whole_number,
    "shuffle": truth,
    "drop_last": truth,
    "rank": whole_number,
    "world_size": whole_number,
    "device": word,
    "prefetch": whole_number,
    "threads": whole_number,
}

# A source's keys may stand at the top too, for all sources.
TOP: Keys = {
    "sources": lambda value, origin: value,  # read source by source
    **{key: reader for key, reader in SOURCE.items() if key != "weight"},
    **MIX,
    **LOADER,
}
