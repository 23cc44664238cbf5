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
from shardfeed.formats.speech.audio.clips import AUDIO_SUFFIXES
from shardfeed.formats.speech.corpus import OR_SKIP_MISSING
from shardfeed.formats.speech.sources import MEL_SUFFIX, Folder, MelShard
from shardfeed.formats.speech.tars import scanned
from shardfeed.storage.files import File, for_each

T = TypeVar("T")
R = TypeVar("R")

_SHARDS_AT_ONCE = 8
_MOST_FOLDERS = 64  # that an id may leave out of its member's name
_AUDIO_SUFFIX = r"(?i)\.(wav|flac|mp3|ogg|oga|opus|m4a|mp4|aac|webm|wma|aiff?|sph|au|amr)$"


class MelMembers(NamedTuple):
    """What a mel tar holds."""

    keys: pa.Array  # the spectrograms' names, without their suffix
    headers: np.ndarray  # [n, 4]: the offset of the values, bands, frames and layout
    faults: pa.Array  # why a member is unusable; empty for a good one
    side_names: pa.Array  # of the .txt and .json members
    side_contents: pa.Array


def scan_tar(tar: File, with_sides: bool = False) -> MelMembers:
    scans = _native.scan_mel_tar, _native.scan_mel_tar_through
    keys, headers, *others = scanned(tar, *scans, with_sides)
    return MelMembers(
        arrow_strings(*keys), headers.reshape(-1, 4), *(arrow_strings(*o) for o in others)
    )


def in_tar(tar: File, ids: pa.Array, skip_missing: bool) -> np.ndarray:
    """The header of each id's spectrogram. With `skip_missing`, zeros where there is none."""
    try:
        members = scan_tar(tar)
    except _native.BrokenTar as error:
        if skip_missing:
            return np.zeros((len(ids), 4), np.int64)
        raise DataError(f"{error} {OR_SKIP_MISSING}") from None
    chosen = _match(tar, ids, members.keys, skip_missing)
    headers = np.pad(members.headers, ((0, 1), (0, 0)))[chosen]  # -1 picks the added zeros
    if len(faulty := chosen[headers[:, 3] == 0]) and not skip_missing:
        key, fault = _shown(members.keys[faulty[0]]), _shown(members.faults[faulty[0]])
        raise DataError(
            f"{tar}: {key}{MEL_SUFFIX} {fault}. Write it again, or remove its row. "
            f"{OR_SKIP_MISSING}"
        )
    return headers


def names_in_folder(folder: Folder, ids: pa.Array, skip_missing: bool) -> pa.Array:
    """The name of each id's file. With `skip_missing`, an empty one where there is none."""
    names = [os.fsencode(name) for name in mel_files(folder)]
    keys = pa.array([name[: -len(MEL_SUFFIX)] for name in names], pa.large_binary())
    chosen = _match(folder, ids, keys, skip_missing)
    return pa.array([b"", *names], pa.large_binary()).take(chosen + 1)


def in_folder(folder: Folder, names: pa.Array, skip_missing: bool) -> np.ndarray:
    """The header of each file. With `skip_missing`, zeros where there is none."""

    def look(name: bytes) -> tuple[int, int, int, int]:
        header, fault = (0, 0, 0, 0), "is missing. Restore it"
        if name and (file := folder.file(os.fsdecode(name))):
            head = file.read(0, min(file.size, _native.LONGEST_MEL_HEADER))
            header, cause = _native.mel_header(head, file.size)
            fault = f"{cause.decode(errors='replace')}. Write it again" if cause else ""
        if fault and not skip_missing:
            raise DataError(
                f"{folder}/{os.fsdecode(name)} {fault}, or remove its row. {OR_SKIP_MISSING}"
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
        elif (
            not name.endswith((".txt", ".json", *AUDIO_SUFFIXES))
            and name[0] != "."
            and prefix.count("/") < 16
        ):
            yield from mel_files(folder, f"{prefix}{name}/")


def find_members(shard: MelShard, ids: pa.Array, keys: pa.Array) -> np.ndarray:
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


def _match(shard: MelShard, ids: pa.Array, keys: pa.Array, skip_missing: bool) -> np.ndarray:
    chosen = find_members(shard, ids, keys)
    missing = np.flatnonzero(chosen < 0)
    if skip_missing or not len(missing):
        return chosen
    raise DataError(
        f"{shard} has no {_shown(ids[missing[0]])}{MEL_SUFFIX}"
        + (f", nor {len(missing) - 1:,} more" if len(missing) > 1 else "")
        + ", which the manifest lists"
        + (f" (it holds {_shown(keys[0])}{MEL_SUFFIX}, for one)" if len(keys) else "")
        + f". Restore the shard, or remove those rows. {OR_SKIP_MISSING}"
    )


def _only_place(shard: MelShard, wanted: pa.Array, keys: pa.Array) -> np.ndarray:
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
