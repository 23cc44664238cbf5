"""Mosaic Streaming's MDS. A shard describes its columns in JSON, between offsets and samples."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed._errors import ConfigError, DataError
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.containers import Cells
from shardfeed.formats.tokens.headerless import wrong_width
from shardfeed.formats.tokens.items import ItemContainer, ItemField, decompressed
from shardfeed.formats.tokens.look import Look, Manifest, TokenFormat
from shardfeed.formats.tokens.rows import read_rows
from shardfeed.formats.tokens.runs import concatenated
from shardfeed.storage.files import File

_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}
_NUMBERS = {  # by the code that an array's header gives
    bits + code: f"{kind}{bits}"
    for bits in (8, 16, 32, 64)
    for code, kind in enumerate(("uint", "int", "float")[: 2 + (bits > 8)])
}
_SCALARS = {"int": "int64", "str": "str"} | {name: name for name in _NUMBERS.values()}
_LONGEST_HEADER = 18  # of an array with two axes: its dtype, its number of axes, and their lengths


class MdsContainer(ItemContainer):
    """An MDS shard, compressed as a whole or not at all."""

    format, title = "mds", "MDS"

    def __init__(self, file: File, dtype: np.dtype | None) -> None:
        super().__init__(file, dtype)
        if codec := _CODECS.get(file.name.rpartition(".")[2]):
            self._unpacked = decompressed(file.read(), codec)
        start = 4 + 4 * len(self._edges)
        config = json.loads(self._read_one(start, int(self._edges[0]) - start))
        columns = (config[f"column_{key}"] for key in ("names", "encodings", "sizes"))
        self._describe(
            [
                ItemField(
                    str(name), str(kind), size and int(size), size is None, _SCALARS.get(kind)
                )
                for name, kind, size in zip(*columns, strict=True)
            ]
        )

    def _lists(self, field: ItemField, begin: np.ndarray, size: np.ndarray) -> Cells:
        encoding, *arguments = field.type.split(":")
        if encoding == "bytes":
            return self._bytes(field, begin, size)
        if encoding == "json":
            return self._json(field, self._read(begin, size))
        if encoding != "ndarray" or (arguments and arguments[0] not in _NUMBERS.values()):
            raise self.unreadable(field.name)
        if len(arguments) < 2:
            return self._arrays(field, begin, size, arguments[0] if arguments else None)
        if len(axes := [int(axis) for axis in arguments[1].split(",") if axis != "1"]) > 2:
            raise self.unreadable(field.name)
        return self._plain(np.dtype((arguments[0], tuple(axes[1:]))), begin, size)

    def _bytes(self, field: ItemField, begin: np.ndarray, size: np.ndarray) -> Cells:
        if self.dtype is None:
            raise ConfigError(
                f"{self.file}: the column {field.name!r} holds bytes, with no record of their "
                'type. Give the dtype that they were written with: llm-foundry\'s is dtype="int64".'
            )
        if (size % self.dtype.itemsize).any():
            raise ConfigError(
                f"{self.file}: a row of {field.name!r} holds no whole number of {self.dtype} "
                "values. Give the dtype that they were written with."
            )
        sample = b"".join(self._read(begin[:4], np.minimum(size[:4], 1024) // 8 * 8))
        if sample.strip(b"\0\1") and (fault := wrong_width(sample, self.dtype)):  # not a mask
            raise ConfigError(f"{self.file}: the column {field.name!r} {fault}")
        return self._plain(self.dtype, begin, size)

    def _json(self, field: ItemField, texts: Sequence[bytes | memoryview]) -> Cells:
        rows = [json.loads(bytes(text)) for text in texts]
        if not all(isinstance(row, list) and {*map(type, row)} <= {int, bool} for row in rows):
            raise self.unreadable(field.name)
        values = concatenated([np.array(row, np.int64) for row in rows])
        return Cells.of(values, np.array([*map(len, rows)], np.int64))

    def _arrays(
        self, field: ItemField, begin: np.ndarray, size: np.ndarray, dtype: str | None
    ) -> Cells:
        """Arrays that start with their shape and, if `dtype` is None, with their dtype before."""
        if len(begin) == 0:
            return self._plain(np.dtype(dtype or "int32"), begin, size)
        # Rows of one size and dtype have one header, and looking at two spares reading the shard.
        alike = dtype is not None and (size == size[0]).all()
        rows = np.array([0, -1]) if alike else np.arange(len(begin))
        heads = self._read(begin[rows], np.minimum(size[rows], _LONGEST_HEADER))
        padded = b"".join(bytes(head).ljust(_LONGEST_HEADER, b"\0") for head in heads)
        headers, skipped = np.frombuffer(padded, np.uint8).reshape(len(rows), -1), 0
        if dtype is None:
            codes, headers, skipped = set(headers[:, 0].tolist()), headers[:, 1:], 1
            if len(codes) > 1:
                raise DataError(
                    f"{self.file}: the arrays in the column {field.name!r} have more than one "
                    'dtype. Write them with one, by an encoding such as "ndarray:int32".'
                )
            if (dtype := _NUMBERS.get(codes.pop())) is None:
                raise self.unreadable(field.name)
        if (axes := set((headers[:, 0] >> 2).tolist())) not in ({1}, {2}):
            raise self.unreadable(field.name)
        digits = 1 << (headers[:, :1].astype(np.int64) & 3)
        shape = [
            np.where(np.arange(8) < digits, np.take_along_axis(headers, places, 1), 0).view("<i8")
            for places in (1 + axis * digits + np.arange(8) for axis in range(axes.pop()))
        ]
        header = skipped + 1 + digits[:, 0] * len(shape)
        if (header + np.prod(shape, 0)[:, 0] * np.dtype(dtype).itemsize != size[rows]).any():
            raise ValueError("the shape of an array does not match its size")
        if len(vector := np.unique(shape[1:]).tolist()) > 1:
            raise self.uneven(field.name)
        header = np.resize(header, len(begin))
        return self._plain(np.dtype((dtype, tuple(vector))), begin + header, size - header)


def read(look: Look) -> TokenFile | None:
    return read_rows(MdsContainer, look) if look.name.endswith(FORMAT.suffixes) else None


def _indexed_files(index: File, values: Mapping[str, Any]) -> list[str]:
    """The shards that `index.json` lists, which may lie in folders below.

    Mosaic's own reader leaves an unpacked copy beside a compressed shard. That one is preferred.
    """
    names = []
    for shard in values["shards"]:
        if shard["format"] != "mds":
            raise DataError(
                f"{index} lists shards in Mosaic's {shard['format']!r} format. Write them with "
                "MDSWriter, or tokenize text with `shardfeed prepare text`."
            )
        name, packed = str(shard["raw_data"]["basename"]), shard["zip_data"]
        names.append(name if not packed or index.sibling(name) else str(packed["basename"]))
    return names


def _packed_twins(names: Collection[str]) -> list[str]:
    return [name for name in names if ".mds." in name and name.rpartition(".")[0] in names]


FORMAT: TokenFormat = TokenFormat(
    "mds",
    read,
    (".mds", *(f".mds.{suffix}" for suffix in _CODECS)),
    container=MdsContainer,
    manifest=Manifest("index.json", ("version", "shards"), _indexed_files),
    copies=_packed_twins,
)
