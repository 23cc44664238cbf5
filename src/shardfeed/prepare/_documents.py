"""Finds the files that hold text or chats, and tells their formats."""

import codecs
import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence

from shardfeed._errors import DataError, some, warn
from shardfeed.formats import compression
from shardfeed.formats.folders import files_named, listing, subfolders, training_split
from shardfeed.formats.json_documents import is_json_document
from shardfeed.formats.lines import Lines, not_utf8
from shardfeed.formats.splits import relative_paths, splits_of
from shardfeed.prepare._container_rows import listed_shards
from shardfeed.prepare._records import InputKind
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import Found

_KINDS: dict[str, InputKind] = {
    ".jsonl": "json",
    ".json": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
}
_MAGICS: dict[bytes, InputKind] = {b"PAR1": "parquet", b"ARRO": "arrow", b"\xff" * 4: "arrow"}
# What the hub's tools leave beside the data.
_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|(readme|licen[sc]e)(\..*)?", re.I
)
_CONTAINER = re.compile(r".*\.mds(\.\w+)?|chunk-[-\d]+(\.\w+)?\.bin")
_CACHED_MAP = re.compile(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")  # the rows again, after a `map`


def text_files(inputs: Sequence[Found], out: str) -> list[File]:
    files, named = [], []
    for found in inputs:
        if found.kind != "folder":
            files += found.files
            named += [file.path for file in found.files]
            continue
        store, folder = found.store, found.path
        others: list[str] = []
        inside = list(_walk(store, folder, listing(store, folder) or [], out, others))
        if not inside:
            raise DataError(
                f"{folder} holds no {', '.join(_KINDS)} file, plain or compressed. Name other "
                "text files by a pattern, such as '**/*.md'."
            )
        if others:
            warn(
                f"Passing over {len(others):,} files of other kinds in {folder}, such as "
                f"{others[0]}. Name them by a pattern to read them as text."
            )
        files += training_split(folder, inside, str)
        named.append(folder)
    _warn_of_held_out(named)
    return files


def _warn_of_held_out(paths: Sequence[str]) -> None:
    """The shell may have expanded a pattern, so a list of paths is checked as a pattern is."""
    splits = splits_of(paths)
    named = zip(relative_paths(paths), splits, strict=True)
    held_out = [path for path, words in named if words not in ((), ("train",))]
    if held_out and len(set(splits)) > 1:
        warn(
            f"The input holds several splits, and all are prepared together: {some(held_out)} "
            "too. To hold a split out, name only the others."
        )


def _walk(
    store: Store, folder: str, names: list[str], out: str, others: list[str]
) -> Iterator[File]:
    files = {file.name: file for file in files_named(store, folder, names)}
    listed = _saved_dataset(files["state.json"]) if "state.json" in files else None
    if listed := listed or (listed_shards(store, folder) if "index.json" in files else None):
        found = {name: files.get(name) or store.stat(f"{folder}/{name}") for name in listed}
        if missing := [name for name, file in found.items() if file is None]:
            raise DataError(
                f"{folder} lacks {some(missing)}, which its index lists. Copy it again."
            )
        yield from filter(None, found.values())
        return
    for name in names:
        if name not in files:
            for path, inside in subfolders(store, folder, [name], out):
                yield from _walk(store, path, inside, out, others)
        elif not _NOT_DATA.fullmatch(name):
            if _suffix(name) in _KINDS and not _CACHED_MAP.fullmatch(name):
                yield files[name]
            else:
                others.append(name)


def _saved_dataset(state: File) -> list[str] | None:
    """The files of a folder that `save_to_disk` wrote, in their order."""
    try:
        return [str(entry["filename"]) for entry in json.loads(state.read())["_data_files"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _suffix(name: str) -> str:
    plain = compression.SUFFIX.sub("", name.lower())
    return plain[plain.rfind(".") :] if "." in plain else ""


def kind_of(file: File, has_columns: bool) -> InputKind:
    """A `.txt` file is taken at its word, unless the run `has_columns` and it holds JSON."""
    suffix = _suffix(file.name)
    if _CONTAINER.fullmatch(file.name):
        return "container"
    if suffix in (".lz4", ".zip", ".tar", ".tgz", ".7z"):
        raise DataError(f"{file} is packed as {suffix}. Unpack it, or use gzip, zstd, xz or bzip2.")
    kind = _KINDS.get(suffix) or _MAGICS.get(file.read(0, min(file.size, 4)))
    if kind is not None and kind != "json" and not (kind == "text" and has_columns):
        return kind
    head = next(Lines(file, 1 << 12).pieces(), b"") if kind == "json" or has_columns else b""
    if is_json_document(head):
        return "json document"
    return "json" if kind == "json" or holds_json_lines(file) else "text"


def holds_json_lines(file: File) -> bool:
    head = next(Lines(file).pieces(), b"").removeprefix(codecs.BOM_UTF8)
    line = head.lstrip().partition(b"\n")[0].decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(line, strict=False), dict)
    return False


def whole_text(file: File, size: int) -> Iterator[str]:
    """A text file in pieces, with its line ends made bare newlines.

    Raises:
        ValueError: with a message that names the line, if the file is not UTF-8.
    """
    lines, decoder = Lines(file, size), codecs.getincrementaldecoder("utf-8-sig")()
    line, held = 1, ""
    for piece in itertools.chain(lines.pieces(), [None]):
        try:
            text = held + decoder.decode(piece or b"", final=piece is None)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise ValueError(f"{file}, line {line}: {not_utf8(error)}") from None
        held = "\r" if piece is not None and text.endswith("\r") else ""  # may be half of a pair
        text = text.removesuffix(held).replace("\r\n", "\n").replace("\r", "\n")
        line += text.count("\n")
        yield text
