"""PyArrow, imported on first use: it takes longer to import than a cached corpus does to open."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["pa", "pc"]


class _LazyModule:
    """Stands for a module. Annotations that name its types must not be evaluated."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.compute as pc
else:
    pa, pc = _LazyModule("pyarrow"), _LazyModule("pyarrow.compute")
