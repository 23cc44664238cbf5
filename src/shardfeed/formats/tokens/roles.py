"""Which of a container's columns hold the ids, the padding, the documents and the loss mask."""

from typing import NamedTuple

from shardfeed._errors import ConfigError, DataError, spelt
from shardfeed.formats.tokens.containers import Container
from shardfeed.formats.tokens.look import ReadOptions

_IDS = ("input_ids", "tokens")
_FLAGS = ("assistant_masks", "completion_mask")


class Roles(NamedTuple):
    """The columns that are read, by what they mean."""

    ids: str
    padding: str | None  # 0 where a token is stored padding
    lengths: str | None  # of the documents in a row, as TRL packs them
    starts: str | None  # of the documents in a row, as Megatron-Bridge packs them
    masks: tuple[str, ...]  # a token is learnt if all of them say so
    labels: bool  # whether the mask is known by its name to hold labels
    shifted: bool  # whether the mask's entry i is about token i + 1
    unused_mask: str | None  # which the user may have meant
    unused_positions: str | None  # which may show that a row holds several documents

    @property
    def layout(self) -> list[str]:
        """The columns that say where documents lie."""
        return [name for name in (self.ids, self.padding, self.lengths, self.starts) if name]

    @property
    def all(self) -> list[str]:
        return list(dict.fromkeys([*self.layout, *self.masks]))


def choose_roles(container: Container, options: ReadOptions) -> Roles:
    ids = _ids(container, options.column)

    def companion(name: str) -> str | None:
        """`chosen_input_ids` goes with `chosen_labels`; plain `labels` go with `input_ids`."""
        if "input_ids" in ids:
            name = ids.replace("input_ids", name)
        elif "input_ids" in container.types:
            return None
        return name if name in container.types and name != ids else None

    def lists(name: str) -> str | None:
        return None if (found := companion(name)) in container.scalar_names else found

    labels, loss_mask, starts = companion("labels"), lists("loss_mask"), lists("seq_start_id")
    flags = tuple(filter(None, map(lists, _FLAGS)))
    masks = (labels,) if labels else flags
    if isinstance(options.mask, str):
        masks = (_existing(container, "mask", options.mask),)
    elif options.mask is False:
        masks = ()
    elif labels in container.scalar_names:
        raise DataError(
            f"{container.file}: the column {labels!r} has one value a row, not one a token. Pass "
            "mask=False to learn every token."
        )
    elif options.mask and not masks:
        raise ConfigError(
            f"{container.file} has no column that is a loss mask by default. Name one with mask=; "
            f"it has {spelt(list(container.types))}."
        )
    unused = next(filter(None, (*flags, loss_mask)), None) if labels or not masks else None
    lengths = lists("seq_lengths")
    return Roles(
        ids,
        padding=lists("attention_mask"),
        lengths=lengths,
        starts=starts,
        masks=masks,
        labels=masks == (labels,),
        shifted=starts is not None and masks == (loss_mask,),
        unused_mask=unused if options.mask is None else None,
        unused_positions=None if lengths or starts else lists("position_ids"),
    )


def _ids(container: Container, column: str | None) -> str:
    if column is not None:
        return _existing(container, "column", column)
    for name in _IDS:
        if name in container.types:
            return name
    raise ConfigError(
        f"{container.file} has no column 'input_ids' or 'tokens'; it has "
        f"{spelt(list(container.types))}. Name the one that holds token ids with column=, or "
        "tokenize text with `shardfeed prepare text`."
    )


def _existing(container: Container, argument: str, name: str) -> str:
    if name not in container.types:
        raise ConfigError(
            f"{container.file} has no column {name!r}. Give {argument}= one of "
            f"{spelt(list(container.types))}."
        )
    return name
