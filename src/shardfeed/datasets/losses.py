"""The rule for data that a view or a speech dataset skips or cuts."""

from shardfeed._errors import ConfigError, warn


def check_loss(what: str, lost: float, total: float, remedy: str, *, accepted: bool) -> None:
    """Report a loss of over 1%, and refuse one of over 10% unless the user has `accepted` it.

    `what` is a sentence, without its full stop, that says what is lost. `remedy` ends the refusal,
    and names the argument that accepts the loss.
    """
    if lost * 10 > total and not accepted:
        raise ConfigError(f"{what} ({lost / total:.1%}). {remedy}")
    if lost * 100 > total:
        warn(f"{what} ({lost / total:.1%}).")
