"""Where `Corpus.split` cuts. The cuts are part of stored states, so they never change."""

from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from shardfeed._checks import share
from shardfeed._errors import ConfigError
from shardfeed.datasets.tokens.shards import Shard, Stream, read_tokens

_REACH = 1 << 16  # tokens that are searched for a separator at a time


def split_stream(stream: Stream, shares: Mapping[str, float], by_shard: bool) -> dict[str, Stream]:
    exact = {name: share(f"The share of {name!r}", value) for name, value in shares.items()}
    total = sum(exact.values())
    if not total:
        raise ConfigError("split needs a share above 0, as in split(train=98, val=2).")

    parts, begin, so_far = {}, 0, Fraction(0)
    for name, value in exact.items():
        so_far += value
        end = _cut_near(stream, round(stream.num_tokens * so_far / total), by_shard)
        if value and end == begin:
            unit, other = ("shards", 'leave by="shard" out') if by_shard else ("documents", None)
            raise ConfigError(
                f"The split {name!r} would be empty: its share is "
                f"{float(stream.num_tokens * value / total):,.0f} of the {stream.num_tokens:,} "
                f"tokens in {stream}, and cuts fall between {unit}. Raise its share, or "
                f"{other or 'set it to 0'}."
            )
        parts[name], begin = stream.between(begin, end), end
    return parts


def _cut_near(stream: Stream, position: int, by_shard: bool) -> int:
    """The allowed cut that is nearest to `position`; of two, the earlier."""
    number = int(np.searchsorted(stream.edges, position, "right")) - 1
    edge = int(stream.edges[number])
    if position == edge:
        return position
    shard = stream.shards[number]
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
