"""Where `Corpus.split` cuts. The cuts are part of stored states, so they never change."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from shardfeed._checks import share
from shardfeed._errors import ConfigError
from shardfeed.datasets.tokens.documents import documents
from shardfeed.datasets.tokens.filtering import KeptDocuments
from shardfeed.datasets.tokens.shards import Shard, Stream, read_tokens

_REACH = 1 << 16  # tokens that are searched for a separator at a time


def split_stream(
    stream: Stream, shares: Mapping[str, float], by: str, kept: KeptDocuments | None
) -> dict[str, Stream]:
    """The parts of a stream. Where a filter has `kept` some documents, shares count only those."""
    exact = {name: share(f"The share of {name!r}", value) for name, value in shares.items()}
    total = sum(exact.values())
    if not total:
        raise ConfigError("split needs a share above 0, as in split(train=98, val=2).")

    num_tokens = (kept or stream).num_tokens
    if by == "megatron":
        cuts = _megatron_cuts(stream, np.array([*exact.values()], float))
    else:
        find = partial(_cut_among, kept) if kept else _cut_near
        wanted = (round(num_tokens * so_far / total) for so_far in accumulate(exact.values()))
        cuts = [find(stream, tokens, by == "shard") for tokens in wanted]

    parts = {}
    for (name, value), span in zip(exact.items(), pairwise([0, *cuts]), strict=True):
        first, last = kept.tokens_until(span) if kept else span
        if value and first == last:
            unit, other = ("shards", 'leave by="shard" out') if by == "shard" else ("documents", "")
            raise ConfigError(
                f"The split {name!r} would be empty: its share is "
                f"{float(num_tokens * value / total):,.0f} of the {num_tokens:,} tokens in "
                f"{stream}, and cuts fall between {unit}. Raise its share, or "
                f"{other or 'set it to 0'}."
            )
        parts[name] = stream.between(*span)
    return parts


def _megatron_cuts(stream: Stream, weights: np.ndarray) -> list[int]:
    """Megatron's --split, with its floating-point arithmetic, which decides ties."""
    if len(stream.paths) != 1 or stream.num_tokens != stream.records["num_tokens"][0]:
        raise ConfigError(
            f'by="megatron" cuts one whole file, as Megatron cuts each prefix by itself, and '
            f"{stream} is not one. Open and split each prefix as a source of its own, and mix them."
        )
    return [_megatron_cut(stream, upto) for upto in np.cumsum(weights / weights.sum()).tolist()]


def _megatron_cut(stream: Stream, share: float) -> int:
    """The position after this share of the sequences, or of the documents in another format."""
    bounds = stream.shard(0)._stored.bounds
    if bounds and (token := bounds.sequence_start(share)) is not None:
        # A document of several sequences stays whole, in the part in which it begins.
        later = (starts[starts >= token] for starts in bounds.starts(near=token))
        return next((int(starts[0]) for starts in later if len(starts)), stream.num_tokens)
    every = documents(stream, 'split(by="megatron")')
    number = round(share * every.count)
    return every.span(number)[0] if number < every.count else stream.num_tokens


def _cut_among(kept: KeptDocuments, stream: Stream, wanted: int, by_shard: bool) -> int:
    """The allowed cut that has nearest to `wanted` kept tokens before it."""
    before = kept.tokens_until(stream.edges) if by_shard else kept.tokens_before
    after = int(np.searchsorted(before, wanted))
    nearest = min(max(after - 1, 0), after, key=lambda cut: abs(before[cut] - wanted))
    if before[nearest] in (0, kept.num_tokens):
        return stream.num_tokens if before[nearest] else 0
    if by_shard:
        return int(stream.edges[nearest])
    return kept.span(int(np.searchsorted(before, before[nearest], "right")) - 1)[0]  # no empty one


def _cut_near(stream: Stream, position: int, by_shard: bool) -> int:
    """The allowed cut that is nearest to `position`; of two, the earlier."""
    number = int(np.searchsorted(stream.edges, position, "right")) - 1
    edge = int(stream.edges[number])
    if position == edge:
        return position
    shard = stream.shard(number)
    token = shard.start + position - edge
    cuts = [shard.start, shard.start + shard.num_tokens]
    if by_shard:
        pass
    elif shard._stored.bounds:
        for starts in shard._stored.bounds.starts(near=token):
            after = int(np.searchsorted(starts, token))
            cuts += starts[max(after - 1, 0) : after + 1].tolist()
            if after < len(starts):
                break
    elif stream.separator:
        cuts += _starts_around(shard, token, *stream.separator)
    else:
        return position
    return position - token + min(cuts, key=lambda cut: (abs(cut - token), cut))


def _starts_around(shard: Shard, token: int, separator: int, shift: int) -> list[int]:
    """Some documents' starts, among them the nearest unless an edge of the shard is nearer."""
    centre, low, high = token - shift, shard.start, shard.start + shard.num_tokens
    for reach in range(0, min(token - low, high - token) + 1, _REACH):
        stretches = [
            (max(centre - reach - _REACH, low), centre - reach),
            (centre + reach, min(centre + reach + _REACH, high)),
        ]
        found = [
            first + shift + place
            for first, last in stretches
            if low <= first < last
            for place in np.flatnonzero(read_tokens(shard, first, last) == separator).tolist()
        ]
        if found:
            return found
    return []
