"""Tells whether a command's paths hold tokens or speech.

Files are the evidence: their names, and for tables their columns. Where that is not conclusive,
settings that suit only one kind decide. Otherwise the choice is shown or refused.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shardfeed._errors import ConfigError, DataError, warn
from shardfeed.config import keys
from shardfeed.config.settings import Settings, present
from shardfeed.datasets.tokens.finding import find_paths, shards_in, splits_held
from shardfeed.formats.splits import SPLITS, splits_of
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import StorageOptions, find, resolver

Evidence = dict[str, str]  # for each kind, a file that looks like it

_TOKENS = re.compile(r"((?<!\.mel)\.npy|\.(bin|ds|listing|mds(\.\w+)?))$")
_SPEECH = re.compile(
    r"\.(mel\.npy|tar(\.\w{1,4})?|tgz|scp|wav|flac|mp3|ogg|oga|opus|m4a|aac|webm|sph|au|aiff?)$",
    re.IGNORECASE,
)
_MANIFEST = re.compile(r"\.(jsonl?|csv|tsv)(\.\w{2,4})?$", re.IGNORECASE)
_TABLES = (".parquet", ".arrow")
_AUDIO_COLUMNS = {"audio", "audio_filepath", "file_name", "wav"}
_MEL_COLUMNS = {"mel_path", "shard_path"}
_MOST_FOLDERS, _FOLDERS = 64, 8  # that are looked into: in all, and below each
_PATHS = 16  # that are looked at, spread over all that are given
_CHOICES = "--kind tokens or --kind utterances"


def kind_of(paths: Sequence[str], settings: Settings, options: StorageOptions) -> str:
    """Either "tokens" or "utterances"."""
    told = _told_by(settings)
    decided: Evidence = {}
    resolve = resolver(options)
    for typed in paths[:: -(-len(paths) // _PATHS)]:
        store, path = resolve(typed)
        table = _first_table(typed, options) if path.endswith(_TABLES) else None
        evidence = _in_table(table) if table else _by_names(store, path)
        if kind := _decided(path, evidence, told):
            decided.setdefault(kind, path)
    if len(decided) > 1:
        raise ConfigError(
            f"{decided['tokens']} holds tokens and {decided['utterances']} holds speech. Give "
            f"paths of one kind; or if that is mistaken, {_CHOICES}."
        )
    return next(iter(decided), told or "tokens")


def token_splits(paths: list[str], options: StorageOptions) -> list[str]:
    """The splits of some token files, if there are several and each file is of exactly one."""
    found = find_paths(paths, options)
    if files := [file.path for one in found for file in shards_in(one)]:
        names = set(splits_of(files))
        is_divided = len(names) > 1 and all(len(words) == 1 for words in names)
        return [word for word in SPLITS if (word,) in names and is_divided]
    return splits_held(found[0]) if len(found) == 1 else []


def _told_by(settings: Settings) -> str | None:
    """The kind that alone takes some of the settings."""
    of_tokens = {*keys.OF_KIND["tokens"], *(key for own in keys.VIEWS.values() for key in own)}
    of_speech = {*keys.OF_KIND["utterances"], "frame_budget", "pad_to", "pad_multiple"}
    given = present(settings).keys()
    own = {"tokens": given & (of_tokens - of_speech), "utterances": given & (of_speech - of_tokens)}
    kinds = [kind for kind in own if own[kind]]
    return kinds[0] if len(kinds) == 1 else None


def _decided(path: str, evidence: Evidence, told: str | None) -> str | None:
    if told == "tokens" and evidence.get("utterances", "").endswith(_TABLES):
        return told  # a table without ids is taken for speech on weak signs
    if len(evidence) < 2:
        return next(iter(evidence), None)
    if told:
        return told
    if evidence["tokens"].endswith(_TABLES):
        raise ConfigError(f"{path} has columns of ids and of audio. Choose, with {_CHOICES}.")
    warn(
        f"Reading {path} as tokens, such as {evidence['tokens']}. It also holds "
        f"{evidence['utterances']}: to read it as speech, give --kind utterances."
    )
    return "tokens"


def _by_names(store: Store, path: str) -> Evidence:
    if store.listdir(path) is not None:
        return _in_tree(store, path)
    if _TOKENS.search(path) or path.endswith(".idx"):
        return {"tokens": path}
    if _SPEECH.search(path) or _MANIFEST.search(path) or path.endswith(".parquet"):
        return {"utterances": path}
    return _in_tree(store, re.sub(r"/[^/]*[*?[{].*", "", path))


def _first_table(typed: str, options: StorageOptions) -> File | None:
    with suppress(DataError):  # opening says what is missing
        return next(iter(find(typed, _TABLES, options)[0].files), None)
    return None


def _in_tree(store: Store, top: str) -> Evidence:
    """The evidence of the first folder that has any, depth first."""
    pending, looked = [top], 0
    while pending and looked < _MOST_FOLDERS:
        folder = pending.pop()
        names = sorted(name for name in store.listdir(folder) or () if not name.startswith("."))
        if evidence := _in_folder(store, folder, names):
            return evidence
        likely_folders = sorted(names, key=lambda name: "." in name)[:_FOLDERS]
        pending += [f"{folder}/{name}" for name in reversed(likely_folders)]
        looked += bool(names)
    return {}


def _in_folder(store: Store, folder: str, names: list[str]) -> Evidence:
    found = {"tokens": filter(_TOKENS.search, names), "utterances": filter(_SPEECH.search, names)}
    if evidence := {kind: name for kind, own in found.items() if (name := next(own, None))}:
        return evidence
    tables = (store.stat(f"{folder}/{name}") for name in names if name.endswith(_TABLES))
    if table := next(filter(None, tables), None):
        return _in_table(table)
    # A `.json` is too common to be evidence.
    manifests = [name for name in names if _MANIFEST.search(name) and not name.endswith(".json")]
    return {"utterances": manifests[0]} if manifests else {}


def _in_table(file: File) -> Evidence:
    import pyarrow as pa

    from shardfeed.formats.speech.layouts.columns import USUAL_NAMES
    from shardfeed.tables import find_name

    schema = _schema(file)
    if schema is None:
        return dict.fromkeys(["utterances"] if file.name.endswith(".parquet") else [], file.path)
    if _MEL_COLUMNS & set(schema.names):
        return {"utterances": file.path}
    types = [field.type for field in schema]
    has_ids = any(pa.types.is_integer(getattr(one, "value_type", pa.null())) for one in types)
    structs = [one for one in types if pa.types.is_struct(one)]
    has_audio = _AUDIO_COLUMNS & set(schema.names) or any(
        s.get_field_index("bytes") >= 0 for s in structs
    )
    # With no ids, weaker signs will do. A table of text has none, and the tokens' error says why.
    may_be_speech = find_name(schema.names, *USUAL_NAMES["audio"], *_MEL_COLUMNS, "segment_id")
    is_binary = any(pa.types.is_binary(one) or pa.types.is_large_binary(one) for one in types)
    found = {
        "tokens": has_ids,
        "utterances": has_audio or (not has_ids and (may_be_speech or is_binary)),
    }
    return {kind: file.path for kind in found if found[kind]}


def _schema(file: File) -> Any:
    """None if it cannot be read. Opening will say why."""
    from pyarrow import ArrowException, ipc, parquet

    for read in (parquet.ParquetFile, ipc.open_stream, ipc.open_file):
        with suppress(ArrowException, OSError), file.open(1 << 16) as stream:
            reader = read(stream)
            return getattr(reader, "schema_arrow", None) or reader.schema
    return None
