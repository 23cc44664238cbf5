"""`sf.tokens`: from paths to a corpus."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from shardfeed._checks import optional_integer
from shardfeed._errors import ConfigError, DataError, some, warn
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.shards import RecordedTokenizer, Stream, check_storable
from shardfeed.formats.metadata import NAME, Metadata, folder_metadata, read_all_metadata
from shardfeed.formats.splits import has_word, splits_named
from shardfeed.formats.tokens import SHARD_OF_SIDE, SIDE_SUFFIXES, SUFFIXES, open_tokens
from shardfeed.formats.tokens.base import TokenFile
from shardfeed.formats.tokens.catalog import Catalog
from shardfeed.formats.tokens.datatrove import UNSHUFFLED
from shardfeed.storage.files import File, for_each
from shardfeed.storage.paths import Found, Paths, StorageOptions, find


def tokens(
    paths: Paths,
    *,
    split: str | None = None,
    dtype: DTypeLike | None = None,
    eos: int | None = None,
    bos: int | None = None,
    vocab_size: int | None = None,
    storage_options: StorageOptions | None = None,
) -> Corpus:
    """Open token shards where they lie. It takes one look at each, and scans none.

    Args:
        paths: A file, folder, glob, brace range, Megatron prefix or URL, or a list of them.
            Matches sort naturally; a list keeps its order.
        split: Keep only files with this word in their name, such as "train" or "val".
        dtype: Of files that do not record theirs; by default uint16.
        eos: The id that ends each document, in files without an index of documents.
        bos: The id that begins each. In `rows` and `pack` it is also a document's last target.
        vocab_size: Makes an id outside `range(vocab_size)` an error when it is read.
        storage_options: Settings for an object store.
    """
    if split is not None and not (isinstance(split, str) and split):
        raise ConfigError(f'split must be a word such as "train", not {split!r}.')
    eos, bos = optional_integer("eos", eos, 0), optional_integer("bos", bos, 0)
    vocab_size = optional_integer("vocab_size", vocab_size)
    bare_dtype = None if dtype is None else integer_dtype(dtype)

    found = find(paths, SUFFIXES, storage_options, prefix_of=".bin")
    files = [file for one in _without_side_files(found) for file in _token_files(one, split)]
    if split is not None:
        files = of_split(files, split)

    recorded = read_all_metadata(files)
    if eos is None and bos is None:
        eos = _agreed("eos", files, recorded)
        bos = _agreed("bos", files, recorded)
    if vocab_size is None:
        vocab_size = _agreed("vocab_size", files, recorded)

    stored = _without_empty(for_each(lambda file: open_tokens(file, bare_dtype), files))
    tokenizers = [
        RecordedTokenizer(one.tokenizer, one.vocabulary, one.vocab_size) for one in recorded if one
    ]
    stream = Stream(Catalog(stored), eos, bos, vocab_size, tokenizers[0] if tokenizers else None)
    _check_ids(stream)
    common = np.result_type(*{one.dtype for one in stored})  # float for uint64 with signed
    return Corpus(stream, common if common.kind in "iu" else np.dtype(np.int64))


def integer_dtype(value: DTypeLike) -> np.dtype:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "iu" or dtype.byteorder == ">":
        raise ConfigError(
            f'dtype must be a little-endian integer type such as "uint32", not {value!r}.'
        )
    return dtype


def _without_side_files(found: list[Found]) -> list[Found]:
    """A list of all that a folder holds names each shard once, not once more by its index."""
    listed = {one.path for one in found}

    def beside_its_shard(path: str) -> bool:
        return any(
            path.endswith(side) and path.removesuffix(side) + shard in listed
            for side, shard in SHARD_OF_SIDE.items()
        )

    return [one for one in found if not (one.kind == "file" and beside_its_shard(one.path))]


def _token_files(found: Found, split: str | None) -> list[File]:
    if found.kind == "file":
        file = found.files[0]
        if not file.name.endswith(".idx"):
            return [file]
        if data := file.sibling(file.name[:-4] + ".bin"):
            return [data]
        raise DataError(f"{file} is an index, and its .bin is missing. Put the two side by side.")

    files = [file for file in found.files if not file.name.endswith(SIDE_SUFFIXES)]
    if found.kind == "folder" and (metadata := folder_metadata(found.store, found.path)):
        written = {name for name in metadata.files if name.endswith(SUFFIXES)}
        if missing := sorted(written - {file.name for file in files}):
            warn(f"{found.path} lacks {some(missing)}, which its {NAME} lists. Copy it again.")
    if not files:
        raise DataError(
            f"{found.path} holds no token files ({', '.join(SUFFIXES)}). For those in folders "
            "below, use a pattern such as folder/**/*.bin."
        )
    if split is None:
        _check_one_split(found, files)
    return _without_repeats(found, files)


def of_split(files: Sequence[File], split: str) -> list[File]:
    if kept := [file for file in files if has_word(file.name, split)]:
        return kept
    raise ConfigError(
        f"No file in {files[0].folder} has the word {split!r} in its name; there is "
        f"{some([file.name for file in files])}. Name another split, or leave split= out and "
        "divide the corpus with .split(train=98, val=2)."
    )


def _check_one_split(found: Found, files: Sequence[File]) -> None:
    """Held-out files that slip into training spoil every evaluation, and nothing would show it."""
    examples: dict[tuple[str, ...], str] = {}
    for name in {re.sub("[0-9]+", "0", file.name): file.name for file in files}.values():
        examples.setdefault(splits_named(name), name)
    if len(examples.keys() - {(), ("train",)}) == 0 or len(examples) == 1:
        return
    message = (
        f"{found.path} holds several splits ({', '.join(examples.values())}). "
        'Choose one, with split="train" or a narrower pattern.'
    )
    if found.kind == "folder" and len(examples.keys() - {()}) > 1:
        raise ConfigError(message)
    warn(message)


def _without_repeats(found: Found, files: list[File]) -> list[File]:
    """datatrove leaves its unshuffled files beside the shuffled ones, with the same tokens."""
    shuffled = {f.folder for f in files if f.name.endswith(".ds") and UNSHUFFLED not in f.name}
    repeats = {f for f in files if f.name.endswith(UNSHUFFLED) and f.folder in shuffled}
    if not repeats:
        return files
    warn(
        f"Leaving out {some(sorted(file.name for file in repeats))} in {found.path}: the shuffled "
        "files there hold the same tokens. To read them all the same, list them by name."
    )
    return [file for file in files if file not in repeats]


def _without_empty(stored: list[TokenFile]) -> list[TokenFile]:
    empty = [one.file.path for one in stored if not one.num_tokens]
    if len(empty) == len(stored):
        raise DataError(f"No tokens: {some(empty)} is empty. Copy or write the data again.")
    if empty:
        warn(f"Leaving out what is empty: {some(empty)}.")
    return [one for one in stored if one.num_tokens]


def _agreed(name: str, files: Sequence[File], recorded: Sequence[Metadata | None]) -> int | None:
    """The value that `prepare` recorded for all the files, if it did."""
    values: list[int | None] = [getattr(metadata, name, None) for metadata in recorded]
    where = dict(zip(values, files, strict=True))
    known = [(value, file) for value, file in where.items() if value is not None]
    if len(known) > 1:
        both = " but ".join(f"{value} in {file.folder}" for value, file in known[:2])
        raise ConfigError(
            f"The recorded {name} is {both}. Open them apart and mix them, or give {name}=."
        )
    return values[0] if len(where) == 1 else None


def _check_ids(stream: Stream) -> None:
    for name, value in (("eos", stream.eos), ("bos", stream.bos)):
        if value is not None and stream.vocab_size is not None and value >= stream.vocab_size:
            raise ConfigError(f"{name}={value} is not below vocab_size={stream.vocab_size}.")
    if stream.separator:
        unindexed = (shard for shard in stream.shards if not shard._stored.bounds)
        check_storable("bos" if stream.eos is None else "eos", stream.separator[0], unindexed)
