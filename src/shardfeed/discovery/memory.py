"""Data in memory: a `datasets.Dataset` or `DatasetDict`, an Arrow table, or a list of dicts."""

import io
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from shardfeed._errors import ConfigError, DataError, spelt
from shardfeed._lazy import pa
from shardfeed._progress import progress
from shardfeed.discovery.splits import ALL, TRAIN, MissingSplit, checked_split, has_word, split_name
from shardfeed.storage.cache import digest
from shardfeed.storage.entries import cache_entry, require_room
from shardfeed.storage.local import LOCAL
from shardfeed.storage.paths import Paths

_BATCH_BYTES = 16 << 20


class HasColumns(Protocol):
    """A `datasets.Dataset` or an Arrow table."""

    @property
    def column_names(self) -> Any: ...


Inputs = Paths | HasColumns | Sequence[Mapping[str, Any]] | Mapping[str, Any]


class MemoryRows(NamedTuple):
    """The rows of one dataset, in the order in which the user sees them."""

    title: str  # for messages
    names: list[str]  # of the columns
    length: int
    size: int  # roughly, in bytes
    version: str  # a hash that differs if the rows do
    take: Callable[[slice], Any]  # gives an Arrow table, or a list of dicts
    files: Sequence[str] = ()  # Arrow files that hold just these rows, if there are any

    def spans(self, size: int) -> list[range]:
        """Stretches of rows of about `size` bytes."""
        step = max(size * self.length // max(self.size, 1), 1)
        return [range(at, min(at + step, self.length)) for at in range(0, self.length, step)]


def in_memory(inputs: object) -> bool:
    """Whether `inputs` are the data itself, and not paths."""
    if isinstance(inputs, list | tuple):
        return bool(inputs) and isinstance(inputs[0], Mapping)
    is_frame = hasattr(inputs, "__arrow_c_stream__") and hasattr(inputs, "columns")
    return is_frame or isinstance(inputs, Mapping) or hasattr(inputs, "column_names")


def memory_rows(inputs: Any, split: str | None) -> tuple[list[MemoryRows], bool]:
    """The datasets of `split`, and whether their names say so. If not, a `split` column must."""
    checked_split(split)
    if isinstance(inputs, Mapping) and inputs and all(map(in_memory, inputs.values())):
        kind = type(inputs).__name__
        # A column of dicts looks the same as a split, but is named for none.
        if not any(isinstance(one, list) for one in inputs.values()) or TRAIN in inputs:
            names = _chosen([*inputs], split, kind)
            return [_rows(inputs[name], f"the {kind}'s {name!r}") for name in names], True
    rows = _rows(inputs, f"the {type(inputs).__name__}")
    if split is None or split == ALL:
        return [rows], True
    if any(name.strip().lower() == "split" for name in rows.names):
        return [rows], False
    if split_name(str(getattr(inputs, "split", ""))) != split_name(split):
        raise MissingSplit(
            f"There is no split {split!r} in {rows.title}, which has no column 'split'. Leave "
            "split= out, or pass a DatasetDict."
        )
    return [rows], True


def on_disk(inputs: Inputs, split: str | None = None) -> Paths:
    """Paths as they are; for data in memory, Arrow files in the cache that hold its `split`."""
    if not in_memory(inputs):
        return inputs  # type: ignore[return-value]
    datasets, is_chosen = memory_rows(inputs, split)
    name = split.replace("/", "-") if split and is_chosen else "rows"
    return [path for rows in datasets for path in _stored(rows, name)]


def _chosen(names: list[str], split: str | None, kind: str) -> list[str]:
    if split == ALL or (split is None and len(names) == 1):
        return names
    wanted = split or TRAIN
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if has_word(str(name), wanted)]
    if len(found) != 1:
        error = MissingSplit if split and not found else ConfigError
        raise error(f'The {kind} has the splits {spelt(names)}. Name one with split=, or "all".')
    return found


def _rows(data: Any, title: str) -> MemoryRows:
    if isinstance(data, Sized) and not len(data):
        raise DataError(f"There are no rows in {title}.")
    if isinstance(data, list | tuple):
        return _list_rows(data, title)
    if isinstance(data, Mapping) and _holds_turns([*data.values()]):
        rows = zip(*data.values(), strict=True)
        return _list_rows([dict(zip(data, row, strict=True)) for row in rows], title)
    datasets = sys.modules.get("datasets")  # which may be the user's own module of that name
    if isinstance(data, getattr(datasets, "Dataset", ())):
        return _dataset_rows(data, title)
    if isinstance(data, getattr(datasets, "IterableDataset", ())):
        raise ConfigError(
            "An IterableDataset has no fixed order to resume in. Load it without streaming=True, "
            "or name its files, as in hf://datasets/owner/name."
        )
    try:
        table = pa.table(_storable(data) if isinstance(data, Mapping) else data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot read {title} as a table: {error}") from error
    names, version = table.column_names, _content(table)
    return MemoryRows(title, names, len(table), table.nbytes, version, table.__getitem__)


def _holds_turns(columns: list[Any]) -> bool:
    """Whether any lists dicts. Arrow would give their keys one order, which varies by version."""
    if not all(isinstance(one, list) and len(one) == len(columns[0]) for one in columns):
        return False
    return any(isinstance(cell, list) and in_memory(cell) for one in columns for cell in one[:1])


def _storable(value: Any) -> Any:
    """Arrow takes NumPy arrays of one dimension, but no others and no tensors."""
    if isinstance(value, Mapping):
        return {key: _storable(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        has_arrays = any(hasattr(one, "ndim") for one in value[:1])
        return [*map(_storable, value)] if has_arrays else value
    if not hasattr(value, "ndim"):
        return value
    array = np.asarray(value)
    return [*map(_storable, array)] if array.ndim > 1 else array[()]


def _list_rows(records: Sequence[Any], title: str) -> MemoryRows:
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping) or not all(isinstance(key, str) for key in record):
            raise DataError(f"Row {number} of {title} is no dict of named values. Remove it.")
    pickler = pickle.Pickler(content := _Hash(), 5)
    pickler.fast = True  # so that it does not matter which equal values are one object
    try:
        pickler.dump(records)
    except Exception as error:
        raise DataError(f"A value in {title} cannot be pickled ({error}). Remove it.") from error
    names = [*dict.fromkeys(key for record in records for key in record)]

    def take(span: slice) -> list[dict]:
        return [*map(dict, records[span])]

    return MemoryRows(title, names, len(records), content.size, content.state.hexdigest(), take)


def _dataset_rows(dataset: Any, title: str) -> MemoryRows:
    """A dataset is a table, whose blocks may be mapped files, and perhaps the rows' new order."""
    form, table, order = dataset.format, dataset.data, dataset._indices
    if form["type"] == "custom":
        raise ConfigError(
            "The Dataset has a transform, which would not be applied. Apply it with .map(), or "
            "drop it with .with_format(None)."
        )
    names = [n for n in dataset.column_names if form["output_all_columns"] or n in form["columns"]]
    blocks = [block for row in getattr(table, "blocks", [[table]]) for block in row]
    files = [LOCAL.stat(block.path) if hasattr(block, "path") else None for block in blocks]
    stored = [(file.path, file.size, file.version) for file in files if file]
    # Mapped files may be far too large to hash on each start.
    content = [dataset._fingerprint, stored] if all(files) else _content(table.table)
    version = digest([content, order and _content(order.table), names, repr(dataset.features)])
    size = table.nbytes * len(dataset) // max(len(table), 1)
    arrow, metadata = dataset.with_format("arrow"), dataset.features.arrow_schema.metadata

    def take(span: slice) -> Any:
        return arrow[span].select(names).combine_chunks().replace_schema_metadata(metadata)

    is_as_stored = all(files) and order is None and _is_as_stored(dataset, blocks, names)
    paths = [path for path, *_ in stored] if is_as_stored else []
    return MemoryRows(title, names, len(dataset), size, version, take, paths)


def _is_as_stored(dataset: Any, blocks: Sequence[Any], names: Sequence[str]) -> bool:
    """Whether the files' columns are the dataset's. `cast_column` may only have set a rate."""
    changes = {change for block in blocks for change, *_ in block.replays}
    if changes - {"replace_schema_metadata", "cast"} or [*names] != dataset.column_names:
        return False

    def meaning(schema: "pa.Schema") -> Any:
        features = type(dataset.features).from_arrow_schema(schema)
        return schema.types, [one for one in features.values() if "ClassLabel" in repr(one)]

    own = meaning(dataset.features.arrow_schema)
    schemas = (pa.ipc.open_stream(pa.memory_map(block.path)).schema for block in blocks)
    return all(meaning(schema) == own for schema in schemas)


class _Hash(io.RawIOBase):
    """A stream that hashes and counts what is written to it."""

    def __init__(self) -> None:
        self.state, self.size = xxhash.xxh3_128(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self.state.update(view if view.c_contiguous else view.tobytes())
        self.size += view.nbytes
        return view.nbytes


def _content(table: Any) -> str:
    with pa.ipc.new_stream(content := _Hash(), table.schema) as writer:
        writer.write_table(table)
    return content.state.hexdigest()


def _stored(rows: MemoryRows, name: str) -> list[Path]:
    """Links to the dataset's own files where they serve, and otherwise a copy."""
    title = f"a copy of {rows.title}"
    with cache_entry("memory", digest([rows.version, name]), title) as folder:
        paths = [folder / f"{name}-{number}.arrow" for number in range(len(rows.files) or 1)]
        if all(path.exists() for path in paths):
            return paths
        shutil.rmtree(folder, ignore_errors=True)
        require_room(folder, 0 if rows.files else rows.size, title)
        try:
            folder.mkdir()
            for path, own in zip(paths, rows.files, strict=False):
                path.symlink_to(os.path.abspath(own))
            if not rows.files:
                _write(rows, folder / "draft")
                (folder / "draft").rename(paths[0])
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise ConfigError(
                f"Cannot write {title} to {folder}: {error}. Set SHARDFEED_CACHE to a writable "
                "folder with room."
            ) from error
    return paths


def _write(rows: MemoryRows, path: Path) -> None:
    take = rows.take
    if isinstance(take(slice(0, 1)), list):  # all at once, as any row may settle a column's type
        try:
            records = pa.array([*map(_storable, take(slice(None)))])
            take = pa.Table.from_struct_array(records).__getitem__
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise DataError(
                f"Cannot make a table of {rows.title}: {error}. Give each key one type of value."
            ) from error
    with (
        open(path, "wb") as file,
        progress(f"Copying {rows.title}", rows.length, "rows") as advance,
    ):
        with pa.ipc.new_stream(file, take(slice(0, 1)).schema) as writer:
            for span in rows.spans(_BATCH_BYTES):
                writer.write_table(take(slice(span.start, span.stop)))
                advance(len(span))
        file.flush()
        os.fsync(file.fileno())
