"""PyArrow, which takes longer to import than all of shardfeed, and so is imported on first use."""

import importlib
from typing import TYPE_CHECKING


class _OnFirstUse:
    """Stands for a module, except in annotations, which must not be evaluated."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.compute as pc
else:
    pa, pc = _OnFirstUse("pyarrow"), _OnFirstUse("pyarrow.compute")

__all__ = ["pa", "pc"]
