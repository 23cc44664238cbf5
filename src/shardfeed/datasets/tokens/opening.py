"""`sf.tokens`: from paths, or from a listing, to a corpus."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardfeed._checks import flag, optional_integer
from shardfeed._errors import ConfigError, DataError, some, warn
from shardfeed.datasets.tokens.corpus import Corpus
from shardfeed.datasets.tokens.pairs import check_pairs
from shardfeed.datasets.tokens.shards import Stream, check_storable
from shardfeed.discovery import Inputs, discover
from shardfeed.discovery.splits import ALL, MissingSplit, in_split, split_name
from shardfeed.formats.fingerprints import RecordedTokenizer
from shardfeed.formats.metadata import Metadata, read_all_metadata
from shardfeed.formats.tokens.base import Note, corrupt
from shardfeed.formats.tokens.catalog import Catalog
from shardfeed.formats.tokens.layouts import LISTING, TOKENS
from shardfeed.formats.tokens.listing import TokenListing, is_listing, load_listing, save_listing
from shardfeed.formats.tokens.look import ReadOptions
from shardfeed.formats.tokens.surveying import survey, survey_again
from shardfeed.storage.files import File
from shardfeed.storage.paths import Path, StorageOptions, digits_as_zeros, resolve


class _Vocabulary(NamedTuple):
    """What a corpus's ids mean."""

    eos: int | None
    bos: int | None
    vocab_size: int | None
    tokenizer: RecordedTokenizer | None = None


def tokens(
    paths: Inputs,
    *,
    split: str | None = None,
    dtype: DTypeLike | None = None,
    column: str | None = None,
    mask: bool | str | None = None,
    eos: int | None = None,
    bos: int | None = None,
    vocab_size: int | None = None,
    skip_bad: bool = False,
    storage_options: StorageOptions | None = None,
) -> Corpus:
    """Open token shards where they lie.

    It takes one look at each. Arrow, Parquet, MDS and LitData files are surveyed once, and what
    that finds is cached.

    Args:
        paths: A file, folder, glob, brace range, Megatron prefix or URL, or a list of them; or one
            listing. Matches sort naturally; a list keeps its order. Or data in memory: a
            `datasets.Dataset` or `DatasetDict`, a PyArrow table or a list of dicts.
        split: The split to read, such as "train" or "val", by the names of files and folders or
            by a table's `split` column. "all" reads everything.
        dtype: Of files that do not record theirs; by default uint16.
        column: The column of a table that holds the ids; by default `input_ids`, else `tokens`.
        mask: The loss mask. By default it is that of a known writer, and any other that is found is
            an error. A name chooses a column or a side file, True takes each shard's mask where it
            has one, and False ignores every mask.
        eos: The id that ends each document, in files without an index of documents.
        bos: The id that begins each. In `rows` and `pack` it is also a document's last target.
        vocab_size: Makes an id outside `range(vocab_size)` an error when it is read.
        skip_bad: Count and skip preference pairs that lack an answer or have two equal ones.
        storage_options: Settings for an object store.
    """
    options, skip_bad = read_options(dtype, column, mask), flag("skip_bad", skip_bad)
    given = _Vocabulary(
        optional_integer("eos", eos, 0),
        optional_integer("bos", bos, 0),
        optional_integer("vocab_size", vocab_size),
    )

    with _collector_paused():
        found = discover(paths, TOKENS, split, storage_options)
    files = found.files
    if listing := next((one.files[0] for one in found.sources if one.layout == LISTING), None):
        if len(files) > 1:
            raise ConfigError(
                f"The listing {listing} cannot be joined to others. Open it alone, and mix."
            )
        catalog, vocabulary = _listed(listing, split, options, given, storage_options)
    else:
        vocabulary = _recorded(files, given)
        catalog = survey(files, options._replace(split=split, by_name=found.is_chosen))
    _check_shards(catalog)

    stream = Stream(catalog, *vocabulary)
    _check_ids(stream)
    if stream.paired:
        check_pairs(stream, skip_bad)
    return Corpus(stream, catalog.dtype)


def write_listing(corpus: Corpus, path: Path, storage_options: StorageOptions | None = None) -> str:
    """Describe all of a corpus's shards in one file, which `sf.tokens` opens. Returns its path."""
    stream = corpus._stream
    if stream.num_tokens != stream.catalog.edges[-1]:
        raise ConfigError("A listing describes a whole corpus. Write it before split().")
    store, whole = resolve(path, storage_options)
    if (existing := store.stat(whole)) and not is_listing(existing):
        raise ConfigError(f"{whole} exists and is no listing. Choose a name that ends in .listing.")
    vocabulary = _Vocabulary(stream.eos, stream.bos, stream.vocab_size, stream.tokenizer)
    save_listing(
        TokenListing(stream.catalog, vocabulary._asdict()), stream.identity["content"], store, whole
    )
    return whole


def read_options(dtype: DTypeLike | None, column: object, mask: object) -> ReadOptions:
    """The arguments of `sf.tokens` that say how to read a file, checked."""
    if column is not None and not (isinstance(column, str) and column):
        raise ConfigError(f'column must be a name such as "input_ids", not {column!r}.')
    if mask is not None and not isinstance(mask, bool) and not (isinstance(mask, str) and mask):
        raise ConfigError(f"mask must be True, False or a name, not {mask!r}.")
    return ReadOptions(None if dtype is None else integer_dtype(dtype), column, mask)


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


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The objects of 10,000 shards would start full collections: a quarter of a start's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _listed(
    file: File,
    split: str | None,
    options: ReadOptions,
    given: _Vocabulary,
    storage_options: StorageOptions | None,
) -> tuple[Catalog, _Vocabulary]:
    """A listing has settled which files are read, and how. What the ids mean may be overridden."""
    listing = load_listing(file, storage_options)
    catalog = listing.catalog
    if catalog.facts["doubts"]:  # it was written with a warning, which is now a matter of arguments
        warn(f"{file} is out of date, so each shard is looked at. Write the listing again.")
        stated = {name: value for name, value in options._asdict().items() if value is not None}
        catalog = survey_again(catalog, catalog.options._replace(**stated))
    for name, value, listed in zip(options._fields[:3], options, catalog.options, strict=False):
        if value is not None and (listed is None or value != listed):
            raise ConfigError(
                f"{file} was written with {name}={listed}, not {value}. Leave {name}= out, or "
                "write the listing again with it."
            )
    splits = {ALL, split_name(catalog.options.split or ALL)}
    if split and split_name(split) not in splits and not _all_in_split(catalog.paths, split):
        raise MissingSplit(
            f"Not all files in {file} are of the split {split!r}. Write a listing for each split, "
            "or divide the corpus with .split(train=98, val=2)."
        )
    listing.check_folders(file)
    return catalog, _overridden(_listed_vocabulary(file, listing.settings), given)


def _all_in_split(paths: Sequence[str], split: str) -> bool:
    if not any(map(str.isdigit, split)):  # so one path can stand for all that differ in digits
        examples = dict(zip(digits_as_zeros(paths), paths, strict=True)).values()
        paths = [*examples, min(paths), max(paths)]  # those two keep the shared folder the same
    return all(in_split(paths, split))


def _listed_vocabulary(file: File, settings: Mapping[str, Any]) -> _Vocabulary:
    try:
        eos, bos = (optional_integer(name, settings[name], 0) for name in ("eos", "bos"))
        tokenizer = RecordedTokenizer(*settings["tokenizer"]) if settings["tokenizer"] else None
        return _Vocabulary(
            eos, bos, optional_integer("vocab_size", settings["vocab_size"]), tokenizer
        )
    except (ConfigError, KeyError, TypeError) as error:
        raise corrupt(file, "its settings cannot be read") from error


def _overridden(recorded: _Vocabulary, given: _Vocabulary) -> _Vocabulary:
    separators = recorded if given.eos is None and given.bos is None else given
    return _Vocabulary(*separators[:2], given.vocab_size or recorded.vocab_size, recorded.tokenizer)


def _recorded(files: Sequence[File], given: _Vocabulary) -> _Vocabulary:
    """What is not given, as `prepare` recorded it for all the files, if it did."""
    found = read_all_metadata(files)
    last = dict(zip(map(id, found), range(len(files)), strict=True))
    folders = [(found[place], files[place]) for place in last.values()]
    eos, bos, vocab_size, _ = given
    if eos is None and bos is None:
        eos, bos = _agreed("eos", folders), _agreed("bos", folders)
    return _Vocabulary(eos, bos, vocab_size or _agreed("vocab_size", folders), _tokenizer(folders))


def _agreed(name: str, folders: Sequence[tuple[Metadata | None, File]]) -> int | None:
    where: dict[int | None, File] = {getattr(one, name, None): file for one, file in folders}
    known = [(value, file) for value, file in where.items() if value is not None]
    if len(known) > 1:
        both = " but ".join(f"{value} in {file.folder}" for value, file in known[:2])
        raise ConfigError(
            f"The recorded {name} is {both}. Open them apart and mix them, or give {name}=."
        )
    return next(iter(where)) if len(where) == 1 else None


def _tokenizer(folders: Sequence[tuple[Metadata | None, File]]) -> RecordedTokenizer | None:
    known = {
        record: file.folder for one, file in folders if one and (record := one.recorded_tokenizer)
    }
    for one, other in combinations(known, 2):
        if difference := one.differs(other):
            raise ConfigError(
                f"{known[one]} was prepared with {one}, but {known[other]} with {other}: "
                f"{difference}. Prepare them with one tokenizer."
            )
    return next(iter(known), None)


def _named(catalog: Catalog, places: Sequence[int]) -> str:
    return some(catalog.files.paths[list(places)].tolist())


def _check_shards(catalog: Catalog) -> None:
    """What no single shard shows to be wrong."""
    empty = catalog.facts["empty"]
    if not catalog.paths:
        raise DataError(f"No tokens: {_named(catalog, empty)} is empty. Copy or write it again.")
    if empty:
        warn(f"{len(empty):,} of the files were written with no tokens: {_named(catalog, empty)}.")

    if (pairs := catalog.noted(Note.PAIRS)) and (single := {*catalog.shards["file"]} - {*pairs}):
        raise ConfigError(
            f"{_named(catalog, pairs[:1])} holds pairs, but {_named(catalog, sorted(single))} does "
            "not. Open them apart."
        )

    column, mask = catalog.options.column, catalog.options.mask
    if column and not any(one.column for one in catalog.encodings):
        raise ConfigError(
            f"column={column!r} names a column, but {catalog.paths[0]} is no table. Leave it out."
        )
    masked = catalog.shards["mask_width"] > 0
    if mask and not masked.any():
        what = "has no loss mask" if mask is True else f"is no table, and has no side file {mask!r}"
        raise ConfigError(f"{catalog.paths[0]} {what}. Leave mask= out.")
    if mask is None and masked.any():
        plain = np.setdiff1d(catalog.shards["file"][~masked], catalog.noted(Note.ALL_LEARNT))
        if len(plain):
            raise ConfigError(
                f"{catalog.paths[int(masked.argmax())]} has a loss mask, but "
                f"{_named(catalog, plain.tolist())} has none. Restore the missing masks, or pass "
                "mask=True to learn every token of the shards without one."
            )


def _check_ids(stream: Stream) -> None:
    for name, value in (("eos", stream.eos), ("bos", stream.bos)):
        if value is not None and stream.vocab_size is not None and value >= stream.vocab_size:
            raise ConfigError(f"{name}={value} is not below vocab_size={stream.vocab_size}.")
    if stream.separator:
        name = "bos" if stream.eos is None else "eos"
        check_storable(name, stream.separator[0], stream, ~stream.records["indexed"])
