"""Tells which kind of data a command's paths hold. Each kind's inspector judges the files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from shardfeed._errors import ConfigError, DataError
from shardfeed.config import keys
from shardfeed.config.settings import Settings, present
from shardfeed.datasets.inspector import Inspector, Sign
from shardfeed.discovery.patterns import find
from shardfeed.storage.files import File, Store
from shardfeed.storage.paths import StorageOptions, resolver

Kinds = Mapping[str, type[Inspector]]
Signs = dict[str, tuple[Sign, str]]  # for each kind, the strongest and the file that gives it

_TABLES = (".parquet", ".arrow")
# Discovery would search a whole tree before it gave up on the wrong kind, so this only samples.
_PATHS, _NAMES = 16, 1024  # that are looked at: of those given, and in a folder
_MOST_FOLDERS, _FOLDERS = 64, 8  # that are looked into: in all, and below each


def kind_of(paths: Sequence[str], kinds: Kinds, settings: Settings, options: StorageOptions) -> str:
    """Files are the evidence. Where they leave a doubt, settings that suit only one kind decide."""
    told, resolve = _told_by(settings, kinds), resolver(options)
    found: dict[str, str] = {}
    for typed in _spread(paths, _PATHS):
        signs = _signs_at(typed, *resolve(typed), kinds, options)
        strongest = max(sign for sign, _ in signs.values())
        if told and (signs[told][0] or strongest < Sign.STRONG):
            continue
        found |= {kind: file for kind, (sign, file) in signs.items() if sign and sign == strongest}
    if len(found) > 1:
        held = " and ".join(f"{file} holds {kind}" for kind, file in found.items())
        choices = " or ".join(f"--kind {kind}" for kind in found)
        raise ConfigError(f"{held}. Give paths of one kind, or choose with {choices}.")
    return next(iter(found), told or next(iter(kinds)))


def _told_by(settings: Settings, kinds: Kinds) -> str | None:
    """The kind that alone takes some of the settings."""
    suitable = {kind: {*keys.OF_KIND[kind], *kinds[kind].own_loader_keys} for kind in kinds}
    suitable["tokens"].update(*keys.VIEWS.values())
    takers = ({kind for kind in kinds if key in suitable[kind]} for key in present(settings))
    told = {kind for own in takers if len(own) == 1 for kind in own}
    return told.pop() if len(told) == 1 else None


def _signs_at(typed: str, store: Store, path: str, kinds: Kinds, options: StorageOptions) -> Signs:
    """Those of the path itself, or else of its folders up to the first that has a strong one."""
    signs = dict.fromkeys(kinds, (Sign.NONE, ""))

    def weigh(paths: Sequence[str], table: File | None = None) -> bool:
        schema = table and _schema(table)
        for kind, inspector in kinds.items():
            own = [(inspector.sign(one.rpartition("/")[2], schema), one) for one in paths]
            signs[kind] = max([signs[kind], *own], key=lambda pair: pair[0])
        return any(sign >= Sign.STRONG for sign, _ in signs.values())

    if path.endswith(_TABLES):
        with suppress(DataError):  # opening says what is missing
            for table in find(typed, options)[0].files[:1]:
                weigh([table.path], table)
    elif not weigh([] if store.is_folder(path) else [path]):
        for entries in _folders(store, re.sub(r"/[^/]*[*?[{].*", "", path)):
            tables = filter(None, (store.stat(one) for one in entries if one.endswith(_TABLES)))
            if weigh(_spread([one for one in entries if not one.endswith(_TABLES)], _NAMES)):
                break
            if (first := next(tables, None)) and weigh([first.path], first):
                break
    return signs


def _folders(store: Store, top: str) -> Iterator[list[str]]:
    """The entries of some folders, depth first."""
    pending, looked = [top], 0
    while pending and looked < _MOST_FOLDERS:
        folder = pending.pop()
        names = sorted(name for name in store.listdir(folder) or () if not name.startswith("."))
        yield [f"{folder}/{name}" for name in names]
        likely_folders = sorted(names, key=lambda name: "." in name)[:_FOLDERS]
        pending += [f"{folder}/{name}" for name in reversed(likely_folders)]
        looked += bool(names)


def _spread(items: Sequence[str], most: int) -> Sequence[str]:
    """An odd stride, as files often alternate with their side files."""
    return items[:: len(items) // most | 1]


def _schema(file: File) -> Any:
    """None if it cannot be read. Opening will say why."""
    from pyarrow import ArrowException, ipc, parquet

    for read in (parquet.read_schema, ipc.open_stream, ipc.open_file):
        with suppress(ArrowException, OSError), file.open(1 << 16) as stream:
            opened = read(stream)
            return getattr(opened, "schema", opened)
    return None
