"""The former place of `StoreFolder`."""

from shardfeed.prepare._output import StoreFolder

__all__ = ["StoreFolder"]
