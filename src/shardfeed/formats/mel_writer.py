"""Writes mel tars and their manifest. The same utterances always give the same bytes."""

import contextlib
import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from shardfeed.formats.speech.values import parsed, typed

_SCHEMA = pa.schema(
    [
        ("segment_id", pa.string()),
        ("language", pa.string()),
        ("transcript", pa.string()),
        ("duration_s", pa.float64()),
        ("n_mel_frames", pa.int32()),
        ("shard_path", pa.string()),  # from the manifest's folder
        ("source", pa.string()),  # the audio, as the corpus names it
    ]
)

Kinds = Mapping[str, str]  # of the corpus's other columns, as `TableColumn` has them


class MelWriter:
    """One tar, and beside it a Parquet file with the tar's rows of the manifest."""

    def __init__(self, stem: Path, kinds: Kinds | None = None) -> None:
        self.path = stem.with_suffix(".tar")
        self._kinds = kinds or {}
        self._rows: list[dict[str, Any]] = []
        self._file = open(self.path, "wb")  # noqa: SIM115 - until `close` or `discard`

    def write(
        self,
        name: str,
        mel: np.ndarray,
        transcript: str,
        language: str,
        seconds: float,
        source: str,
        others: Mapping[str, str] | None = None,
    ) -> None:
        """Add an utterance, whose id is `name`. `others` has its other columns, as text."""
        others = others or {}
        facts = {
            "segment_id": name,
            "language": language,
            "duration_s": seconds,
            "n_mel_frames": mel.shape[1],
        }
        values = {_stored_name(key): parsed(text, self._kinds[key]) for key, text in others.items()}
        array = io.BytesIO()
        np.lib.format.write_array(array, mel, allow_pickle=False)
        self._member(f"{name}.mel.npy", array.getvalue())
        self._member(f"{name}.txt", transcript.encode())
        self._member(f"{name}.json", json.dumps(facts | values).encode())
        row = {"transcript": transcript, "shard_path": self.path.name, "source": source}
        self._rows.append(facts | row | {_stored_name(key): text for key, text in others.items()})

    def close(self) -> Path:
        """Complete the tar, and return the file of its rows."""
        self._file.write(bytes(2 * tarfile.BLOCKSIZE))
        self._file.close()
        rows = self.path.with_suffix(".parquet")
        schema = pa.schema([*_SCHEMA, *((_stored_name(key), pa.string()) for key in self._kinds)])
        with open(rows, "wb") as file:
            parquet.write_table(pa.Table.from_pylist(self._rows, schema), file)
        return rows

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)

    def _member(self, name: str, content: bytes) -> None:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        header = member.tobuf(tarfile.PAX_FORMAT, "utf-8")
        self._file.writelines([header, content, bytes(-len(content) % tarfile.BLOCKSIZE)])


def write_manifest(pieces: Sequence[Path], path: Path, kinds: Kinds | None = None) -> None:
    """Join the files of rows that `MelWriter.close` returned.

    The other columns get their types only here, as a rerun may keep pieces from before the input
    was corrected.
    """
    lists = [key for key, kind in (kinds or {}).items() if kind == "list"]
    types = {key: _list_type(pieces, _stored_name(key)) for key in lists}

    def completed(piece: pa.Table) -> pa.Table:
        table = piece.select(_SCHEMA.names)
        for key, kind in (kinds or {}).items():
            name = _stored_name(key)
            texts = piece[name] if name in piece.schema.names else pa.nulls(len(piece), pa.string())
            values = _lists(texts, types[key]) if types.get(key) else typed(texts, kind)
            table = table.append_column(name, values)
        return table

    schema = completed(_SCHEMA.empty_table()).schema
    with open(path, "wb") as file, parquet.ParquetWriter(file, schema) as manifest:
        for piece in pieces:
            manifest.write_table(completed(parquet.ParquetFile(piece).read(use_threads=False)))


def _lists(texts: pa.Array, type: pa.DataType | None = None) -> pa.Array:
    return pa.array([text and json.loads(text) for text in texts.to_pylist()], type)


def _list_type(pieces: Sequence[Path], name: str) -> pa.DataType | None:
    """The type that holds a column's lists in all the pieces. Without one they stay JSON."""
    try:
        columns = (parquet.ParquetFile(piece).read([name]).columns for piece in pieces)
        schemas = [pa.schema({name: _lists(own[0]).type}) for own in columns if own]
        return pa.unify_schemas(schemas, promote_options="permissive").field(name).type
    except (pa.ArrowException, ValueError, OverflowError):
        return None


def _stored_name(column: str) -> str:
    """A corpus's column may not pass for one of ours."""
    is_ours = column.lower().replace(" ", "_") in (*_SCHEMA.names, "mel_path")
    return f"original_{column}" if is_ours else column
