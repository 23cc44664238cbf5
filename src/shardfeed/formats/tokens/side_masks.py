"""Loss masks that lie beside a token file, with one byte a token."""

from shardfeed.formats.tokens.base import Mask, TokenFile, check_size
from shardfeed.formats.tokens.look import Look
from shardfeed.storage.files import File

_STEP = 1 << 16
_SEARCHED = 1 << 23  # of a mask that is not used, in search of a token that it would leave out


def with_side_mask(
    stored: TokenFile, look: Look, kind: str, side_file: File | None, by_default: bool = False
) -> TokenFile:
    """`stored` with the mask in `side_file` if that is to be used, or else with a warning.

    The first release ignored other libraries' masks, so they are used only if the user asks.
    """
    wanted = by_default if look.options.mask is None else look.options.mask is True
    if side_file is None or not stored.num_tokens:
        return stored
    if wanted:
        check_size(side_file, stored.num_tokens, stored.file)
        return stored._replace(mask=Mask(kind, 1, False, side_file))
    if look.options.mask is None and _may_mask_any(side_file):
        doubt = (
            f"a loss mask ({kind}) lies beside the tokens and is not used, so every token is "
            "learnt. Pass mask=True to use it, or mask=False to ignore it."
        )
        return stored._replace(doubts=(*stored.doubts, doubt))
    return stored


def _may_mask_any(side_file: File) -> bool:
    done = 0
    while done < min(side_file.size, _SEARCHED):
        data = side_file.read(done, min(done + _STEP, side_file.size - done))
        if b"\0" in data:
            return True
        done += len(data)
    return done < side_file.size
