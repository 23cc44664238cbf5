"""PyArrow, which takes longer to import than all of shardfeed, and so is imported on first use."""

import importlib
from typing import TYPE_CHECKING


class _OnFirstUse:
    """Stands for the module, except in annotations, which must be quoted."""

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module("pyarrow"), name)


if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = _OnFirstUse()

__all__ = ["pa"]
