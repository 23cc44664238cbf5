"""A shard of MDS or LitData as a table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from shardfeed._errors import ShardfeedError
from shardfeed.formats.tokens.containers import Container, parsing
from shardfeed.formats.tokens.litdata import LitDataContainer, may_be_chunk
from shardfeed.formats.tokens.look import ReadOptions
from shardfeed.formats.tokens.mds import MdsContainer
from shardfeed.formats.tokens.roles import named_roles
from shardfeed.storage.files import File
from shardfeed.tables import Table, find_name
from shardfeed.tables.table import Rows
from shardfeed.tables.text import Advance, ignore


class ContainerTable(Table):
    """Its first column is that of the ids."""

    format = "container"
    unit = "row"

    def __init__(self, file: File, column: str | None) -> None:
        super().__init__(file)
        with self._opened() as container:
            ids = named_roles(container, ReadOptions(column=column)).ids
            self._names = [*dict.fromkeys([ids, *container.types])]
            self.unstored = container.unstored

    @property
    def first_names(self) -> list[str]:
        return self._names

    def rows(
        self, columns: Sequence[str] | None, span: range | None = None, advance: Advance = ignore
    ) -> Rows:
        found = {find_name(self._names, name) for name in columns or self._names}
        with self._opened() as container:
            values = {self._names[0]: _lists(container, self._names[0])}
            for name in filter(found.__contains__, self._names[1:]):
                if name in container.scalar_names:
                    values[name] = container.scalars(0, [name])[name].to_pylist()
                    continue
                with suppress(ShardfeedError):  # it holds something else than numbers
                    values[name] = _lists(container, name)
        count = len(values[self._names[0]])
        for number, row in enumerate(zip(*values.values(), strict=True)):
            advance(self.file.size * (number + 1) // count - self.file.size * number // count)
            yield number + 1, dict(zip(values, row, strict=True))

    @contextmanager
    def _opened(self) -> Iterator[Container]:
        kind = LitDataContainer if may_be_chunk(self.file.name) else MdsContainer
        with parsing(self.file, kind.title):
            yield kind(self.file, None)


def _lists(container: Container, name: str) -> list[Any]:
    cells = container.cells(0, [name])[name]
    return np.split(cells.values(), np.cumsum(cells.lengths))[:-1]
