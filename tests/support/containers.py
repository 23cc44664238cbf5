"""Token containers, written by the libraries that own their formats."""

import sys
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def table_of(columns, type=None):
    """`type` is that of `input_ids`."""
    if isinstance(columns, pa.Table):
        return columns
    return pa.table(
        {n: pa.array(v, type if n == "input_ids" else None) for n, v in columns.items()}
    )


def write_arrow(path, columns, type=None, *, rows=3, file=False, **options):
    table, options = table_of(columns, type), pa.ipc.IpcWriteOptions(**options)
    new = pa.ipc.new_file if file else pa.ipc.new_stream
    with new(str(path), table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=rows)
    return Path(path)


def write_parquet(path, columns, type=None, *, rows=3, **options):
    pq.write_table(table_of(columns, type), path, row_group_size=rows, **options)
    return Path(path)


def mosaic():
    # Its image datasets import torchvision, which nothing here needs.
    sys.modules.setdefault("streaming.vision", types.ModuleType("streaming.vision"))
    return pytest.importorskip("streaming")


def write_mds(folder, samples, columns, **options):
    with mosaic().MDSWriter(out=str(folder), columns=columns, max_workers=1, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return Path(folder)


def write_litdata(folder, items, *, tokens=False, chunk_size=5, **options):
    litdata = pytest.importorskip("litdata.streaming.writer")
    if tokens:
        options["item_loader"] = pytest.importorskip("litdata.streaming").TokensLoader()
    writer = litdata.BinaryWriter(str(folder), chunk_size=chunk_size, **options)
    for number, item in enumerate(items):
        writer.add_item(number, item)
    writer.done()
    writer.merge()
    return Path(folder)


def arrays(documents, dtype="int32"):
    return [np.array(document, dtype) for document in documents]
