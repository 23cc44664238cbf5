"""LitData: chunks called `chunk-*.bin`, whose fields the `index.json` beside them describes."""

import functools
import json
import re
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardfeed._errors import DataError
from shardfeed._lazy import pa
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.containers import Cells, decoded_cells, describe, parsing
from shardfeed.formats.tokens.items import ItemContainer, ItemField, decompressed, item_edges
from shardfeed.formats.tokens.look import Look, Manifest, TokenFormat
from shardfeed.formats.tokens.rows import read_rows
from shardfeed.formats.tokens.runs import offsets
from shardfeed.storage.files import File

INDEX = "index.json"
_TORCH = {11: "u1", 12: "i1", 13: "i2", 14: "i2", 15: "i4", 16: "i4", 17: "i8", 18: "i8", 20: "u2"}
_TORCH |= {0: "f4", 1: "f4", 2: "f8", 3: "f8", 8: "f2", 9: "f2", 19: "?"}
_NUMPY = dict(enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")))
_ARRAYS = {
    **{f"no_header_tensor:{code}": dtype for code, dtype in _TORCH.items()},
    **{f"no_header_numpy:{code}": dtype for code, dtype in {**_NUMPY, 13: "?"}.items()},
}
_SCALARS = {"int": (8, "<i8"), "float": (8, "<f8"), "bool": (1, "?"), "str": (None, "str")}

_COMPRESSED = re.compile(r"\.zstd(:[0-9]+)?\.bin$")
_ARROW_MAGIC = b"LDARW01\0"  # ends a chunk whose items are an Arrow file, after that file's size
_FRAMED = struct.Struct("<8sHHIII")  # magic, version, flags, items, items a frame, frames
_FRAME = struct.Struct("<IIQII")  # first item, items, offset, stored size, size


class _ChunkIndex(NamedTuple):
    """The content of `index.json`."""

    names: frozenset[str]  # of the chunks
    unpacked: frozenset[str]  # those that LitData's reader gives to chunks that it has unpacked
    config: Mapping[str, Any]


class LitDataContainer(ItemContainer):
    """A chunk of LitData, written for its `TokensLoader` or for its default loader."""

    format, title = "litdata", "LitData"

    def __init__(self, file: File, dtype: np.dtype | None) -> None:
        super().__init__(file, dtype)
        index = _index_of(file.sibling(INDEX))
        if index is None:
            raise DataError(f"{file} is a LitData chunk. Put its {INDEX} beside it.")
        _refuse_unknown(file, index.config)
        if file.name not in index.unpacked:
            self._unpacked = _unpacked(file, index.config)
        self._table: pa.Table | None = None
        size = file.size if self._unpacked is None else len(self._unpacked)
        if size > 12 and (tail := self._read_one(size - 12, 12)).endswith(_ARROW_MAGIC):
            length = int.from_bytes(tail[:4], "little")
            options = pa.ipc.IpcReadOptions(use_threads=False)
            reader = pa.ipc.open_file(self._read_one(size - 12 - length, length), options=options)
            self._table = reader.read_all()
            self._table.validate(full=True)
            describe(self, self._table.schema)
        else:
            self._describe(_fields(index.config))
            self.unstored = _unstored_fields(index.config)

    def cells(self, key: int, names: Sequence[str]) -> dict[str, Cells]:
        if self._table is None:
            return super().cells(key, names)
        return decoded_cells(self, self._table, names)

    def scalars(self, key: int, names: Sequence[str]) -> "pa.Table":
        return super().scalars(key, names) if self._table is None else self._table.select(names)

    def _lists(self, field: ItemField, begin: np.ndarray, size: np.ndarray) -> Cells:
        if field.type not in _ARRAYS:
            raise self.unreadable(field.name)
        return self._plain(np.dtype(_ARRAYS[field.type]), begin, size)


def _refuse_unknown(file: File, config: Mapping[str, Any]) -> None:
    unknown = None
    if config.get("encryption"):
        unknown = "encryption"
    elif (loader := config["item_loader"]) not in ("TokensLoader", "PyTreeLoader"):
        unknown = f"the item loader {loader!r}"
    elif not str(codec := config.get("compression") or "zstd").startswith("zstd"):
        unknown = f"the compression {codec!r}"
    elif (level := config.get("compression_level")) not in (None, "chunk", "batch", "sample"):
        unknown = f"the compression level {level!r}"
    if unknown:
        raise DataError(
            f"{file} is a LitData chunk with {unknown}, which shardfeed does not read. Write it "
            "again without that."
        )


def _unpacked(file: File, config: Mapping[str, Any]) -> bytes | None:
    """A compressed chunk as it would be without compression."""
    if not config.get("compression"):
        return None
    data, level = file.read(), config.get("compression_level")
    if data.endswith(_ARROW_MAGIC):
        return data
    if level == "batch":
        magic, version, _, count, _, frames = _FRAMED.unpack_from(data)
        if (magic, version) != (b"LDFZ01\0\0", 1):
            raise ValueError("its frames have an unknown version")
        sizes = np.diff(np.frombuffer(data, "<u4", count + 1, _FRAMED.size).astype(np.int64))
        table = data[_FRAMED.size + 4 * (count + 1) :][: frames * _FRAME.size]
        parts = [data[at : at + size] for _, _, at, size, _ in _FRAME.iter_unpack(table)]
        parts = [decompressed(part, "zstd") for part in parts]
    elif level == "sample":
        edges = item_edges(data, len(data)).tolist()
        parts = [decompressed(data[a:b], "zstd") for a, b in pairwise(edges)]
        sizes = np.array([*map(len, parts)], np.int64)
    else:
        return decompressed(data, "zstd")
    header = np.append(len(sizes), offsets(sizes) + 8 + 4 * len(sizes))
    return b"".join([header.astype("<u4").tobytes(), *parts])


def _fields(config: Mapping[str, Any]) -> list[ItemField]:
    types = [str(type) for type in config["data_format"]]
    if config["item_loader"] == "TokensLoader":
        return [ItemField("tokens", types[0], None, False, None)]
    names = _leaves(json.loads(config["data_spec"])[1], ())
    return [
        ItemField(name or "tokens", type, size, True, scalar)
        for name, type in zip(names, types, strict=True)
        for size, scalar in [_SCALARS.get(type, (None, None))]
    ]


def _unstored_fields(config: Mapping[str, Any]) -> tuple[str, ...]:
    """For `TokensLoader`, LitData writes an item's first field and silently drops the others."""
    if config["item_loader"] == "TokensLoader" and len(config["data_format"]) > 1:
        return tuple(_leaves(json.loads(config["data_spec"])[1], ()))
    return ()


def _leaves(spec: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[str]:
    """The names of a PyTree's leaves: keys and places, joined by dots."""
    if spec["type"] is None:
        yield ".".join(path)
        return
    children, keys = spec["children_spec"], json.loads(spec["context"] or "null")
    if not isinstance(keys, list) or len(keys) != len(children):
        keys = range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from _leaves(child, (*path, str(key)))


@functools.lru_cache(maxsize=8)  # all of a folder's chunks share it
def _index_of(file: File | None) -> _ChunkIndex | None:
    """None if the file is absent, or the index of something else."""
    if file is None:
        return None
    with parsing(file, "an index of chunks"):
        values = json.loads(file.read())
        if not isinstance(values, dict) or not {"chunks", "config"} <= values.keys():
            return None
        chunks = values["chunks"]
        config = dict(values["config"] or {})
        # Early versions record no loader, and give a chunk's number of tokens only for that one.
        counted = all(one.get("dim") for one in chunks)
        config.setdefault("item_loader", "TokensLoader" if counted else "PyTreeLoader")
        names = frozenset(str(one["filename"]) for one in chunks)
        return _ChunkIndex(names, frozenset(map(unpacked_name, names)).difference(names), config)


def may_be_chunk(name: str) -> bool:
    return name.startswith("chunk-") and name.endswith(".bin")


def unpacked_name(name: str) -> str:
    """The name of the file with which LitData's reader replaces a compressed chunk."""
    return _COMPRESSED.sub(".bin", name)


def read(look: Look) -> TokenFile | None:
    if not may_be_chunk(look.name):
        return None
    index = _index_of(look.sibling(INDEX))
    listed = index and (look.name in index.names or look.name in index.unpacked)
    return read_rows(LitDataContainer, look) if listed else None


def _indexed_files(index: File, values: Mapping[str, Any]) -> list[str]:
    """The chunks that `index.json` lists. An unpacked copy stands in for one that is gone."""
    present = set(index.store.listdir(index.folder) or ())
    names = (str(one["filename"]) for one in values["chunks"])
    return [
        unpacked_name(name) if name not in present and unpacked_name(name) in present else name
        for name in names
    ]


def _unpacked_twins(names: Collection[str]) -> set[str]:
    packed = [name for name in names if ".zstd" in name and may_be_chunk(name)]
    return set(map(unpacked_name, packed)).difference(packed)


FORMAT: TokenFormat = TokenFormat(
    "litdata",
    read,
    container=LitDataContainer,
    manifest=Manifest(INDEX, ("chunks", "config"), _indexed_files),
    copies=_unpacked_twins,
)
