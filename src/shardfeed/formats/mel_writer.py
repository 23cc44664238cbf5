"""Writes mel tars and their manifest. The same utterances always give the same bytes."""

import contextlib
import io
import json
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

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


class MelWriter:
    """One tar, and beside it a Parquet file with the tar's rows of the manifest."""

    def __init__(self, stem: Path) -> None:
        self.path = stem.with_suffix(".tar")
        self._rows: dict[str, dict[str, Any]] = {}
        self._repeats: dict[str, int] = {}
        self._file = open(self.path, "wb")  # noqa: SIM115 - until `close` or `discard`

    def write(
        self,
        name: str,
        mel: np.ndarray,
        transcript: str,
        language: str,
        seconds: float,
        source: str,
    ) -> None:
        """Add an utterance. Its id is `name`, with a number after it if the tar has that id."""
        key = name
        while key in self._rows:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            key = f"{name}_{self._repeats[name]}"
        facts = {
            "segment_id": key,
            "language": language,
            "duration_s": seconds,
            "n_mel_frames": mel.shape[1],
        }
        array = io.BytesIO()
        np.lib.format.write_array(array, mel, allow_pickle=False)
        self._member(f"{key}.mel.npy", array.getvalue())
        self._member(f"{key}.txt", transcript.encode())
        self._member(f"{key}.json", json.dumps(facts).encode())
        row = {"transcript": transcript, "shard_path": self.path.name, "source": source}
        self._rows[key] = facts | row

    def close(self) -> Path:
        """Complete the tar, and return the file of its rows."""
        self._file.write(bytes(2 * tarfile.BLOCKSIZE))
        self._file.close()
        rows = self.path.with_suffix(".parquet")
        with open(rows, "wb") as file:
            parquet.write_table(pa.Table.from_pylist(list(self._rows.values()), _SCHEMA), file)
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


def write_manifest(pieces: Iterable[Path], path: Path) -> None:
    """Join the files of rows that `MelWriter.close` returned."""
    with open(path, "wb") as file, parquet.ParquetWriter(file, _SCHEMA) as manifest:
        for piece in pieces:
            manifest.write_table(parquet.ParquetFile(piece).read(use_threads=False))
