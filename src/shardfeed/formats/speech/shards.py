"""What a mel tar or an extracted folder holds. Only the building of an index imports this."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfeed import _native
from shardfeed._errors import DataError
from shardfeed.formats.speech.arrays import arrow_strings
from shardfeed.formats.speech.sources import MEL_SUFFIX, Folder, Shard
from shardfeed.storage.files import File, for_each, refuse_lfs_pointer
from shardfeed.storage.local import LocalStore

T = TypeVar("T")
R = TypeVar("R")

_SHARDS_AT_ONCE = 8
_MOST_FOLDERS = 64  # that an id may leave out of its member's name
_REMOTE_WINDOW = 8 << 20  # a request costs as much as megabytes do
_AUDIO_SUFFIX = r"(?i)\.(wav|flac|mp3|ogg|oga|opus|m4a|mp4|aac|webm|wma|aiff?|sph|au|amr)$"
_PACKED = {
    b"\x1f\x8b": "gunzip",
    b"\x28\xb5\x2f\xfd": "unzstd",
    b"\xfd7zXZ\0": "unxz",
    b"BZh91AY": "bunzip2",
    b"\x04\x22\x4d\x18": "unlz4",
}


class Members(NamedTuple):
    keys: pa.Array  # the spectrograms' names, without their suffix
    headers: np.ndarray  # [n, 4]: the offset of the values, bands, frames and layout
    faults: pa.Array  # why a member is unusable; empty for a good one
    side_names: pa.Array  # of the .txt and .json members
    side_contents: pa.Array


def scan_tar(tar: File, with_sides: bool = False) -> Members:
    head = tar.read(0, min(tar.size, 32))
    for start, command in _PACKED.items():
        if head.startswith(start):
            raise DataError(
                f"{tar} is compressed, so it cannot be read at random. Unpack it to a plain .tar "
                f"with {command}."
            )
    refuse_lfs_pointer(tar, head)

    def window(offset: int, size: int) -> bytes:
        return tar.read(offset, min(max(size, _REMOTE_WINDOW), tar.size - offset))

    if isinstance(tar.store, LocalStore):
        table = _native.FileTable([tar.path], [tar.size], [int(tar.version)])
        found = _native.scan_mel_tar(table, with_sides)
    else:
        found = _native.scan_mel_tar_through(window, tar.path, tar.size, with_sides)
    keys, headers, *others = found
    return Members(
        arrow_strings(*keys), headers.reshape(-1, 4), *(arrow_strings(*o) for o in others)
    )


def in_tar(tar: File, ids: pa.Array) -> np.ndarray:
    """The header of each id's spectrogram."""
    members = scan_tar(tar)
    chosen = _match(tar, ids, members.keys)
    headers: np.ndarray = members.headers[chosen]
    if len(faulty := chosen[headers[:, 3] == 0]):
        key, fault = _shown(members.keys[faulty[0]]), _shown(members.faults[faulty[0]])
        raise DataError(f"{tar}: {key}{MEL_SUFFIX} {fault}. Write it again, or remove its row.")
    return headers


def names_in_folder(folder: Folder, ids: pa.Array) -> pa.Array:
    """The name of each id's file."""
    names = [os.fsencode(name) for name in mel_files(folder)]
    keys = pa.array([name[: -len(MEL_SUFFIX)] for name in names], pa.large_binary())
    return pa.array(names, pa.large_binary()).take(_match(folder, ids, keys))


def in_folder(folder: Folder, names: pa.Array) -> np.ndarray:
    """The header of each file."""

    def look(name: bytes) -> tuple[int, int, int, int]:
        file = folder.file(os.fsdecode(name))
        if file is None:
            raise DataError(
                f"{folder}/{os.fsdecode(name)} is missing. Restore it, or remove its row."
            )
        head = file.read(0, min(file.size, _native.LONGEST_MEL_HEADER))
        header: tuple[int, int, int, int]
        header, fault = _native.mel_header(head, file.size)
        if fault:
            raise DataError(
                f"{file} {fault.decode(errors='replace')}. Write it again, or remove its row."
            )
        return header

    pieces = (names[start : start + 4096].to_pylist() for start in range(0, len(names), 4096))
    return np.concatenate([np.array(for_each(look, piece), np.int64) for piece in pieces])


def in_threads(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` over a few shards at once: each tar's headers can only be read one after another."""
    pool = ThreadPoolExecutor(_SHARDS_AT_ONCE, thread_name_prefix="shardfeed-index")
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > _SHARDS_AT_ONCE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def mel_files(folder: Folder, prefix: str = "") -> Iterator[str]:
    names: Sequence[str] = folder.store.listdir(f"{folder.path}/{prefix}".rstrip("/")) or ()
    for name in names:
        if name.endswith(MEL_SUFFIX) and not name.startswith("._"):
            yield prefix + name
        elif not name.endswith((".txt", ".json")) and name[0] != "." and prefix.count("/") < 16:
            yield from mel_files(folder, f"{prefix}{name}/")


def find_members(shard: Shard, ids: pa.Array, keys: pa.Array) -> np.ndarray:
    """Each id's member, or -1. An id may add an audio suffix, and leave out leading folders."""
    chosen = np.full(len(ids), -1)
    for _ in range(_MOST_FOLDERS + 1):
        for without_suffix in (False, True):
            rows = np.flatnonzero(chosen < 0)
            wanted = ids.take(rows)
            if without_suffix:
                wanted = pc.replace_substring_regex(wanted, _AUDIO_SUFFIX, "")
            chosen[rows] = _only_place(shard, wanted, keys)
            if chosen.min() >= 0:
                return chosen
        shorter = pc.replace_substring_regex(keys, "^[^/]*/", "", max_replacements=1)
        if shorter.equals(keys):
            break
        keys = shorter
    return chosen


def _match(shard: Shard, ids: pa.Array, keys: pa.Array) -> np.ndarray:
    chosen = find_members(shard, ids, keys)
    missing = np.flatnonzero(chosen < 0)
    if not len(missing):
        return chosen
    raise DataError(
        f"{shard} has no {_shown(ids[missing[0]])}{MEL_SUFFIX}"
        + (f", nor {len(missing) - 1:,} more" if len(missing) > 1 else "")
        + ", which the manifest lists"
        + (f" (it holds {_shown(keys[0])}{MEL_SUFFIX}, for one)" if len(keys) else "")
        + ". Restore the shard, or remove those rows."
    )


def _only_place(shard: Shard, wanted: pa.Array, keys: pa.Array) -> np.ndarray:
    """Where each of `wanted` is among `keys`, or -1."""
    first: np.ndarray = pc.index_in(wanted, keys).fill_null(-1).to_numpy()
    if len(keys.unique()) < len(keys):
        last = len(keys) - 1 - pc.index_in(wanted, keys[::-1]).fill_null(len(keys)).to_numpy()
        if len(twice := np.flatnonzero(first != last)):
            raise DataError(
                f"{shard} holds {_shown(wanted[twice[0]])}{MEL_SUFFIX} more than once. Keep one, "
                "or tell them apart by folders that the manifest's ids name too."
            )
    return first


def _shown(value: pa.Scalar) -> str:
    return str(value.as_py().decode(errors="replace"))
