"""Tells which kind of data a command's paths hold. Each kind's inspector judges the files."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from shardfeed._errors import ConfigError, DataError
from shardfeed.config import keys
from shardfeed.config.settings import Settings, present
from shardfeed.datasets.inspector import Inspector, Sign
from shardfeed.discovery import Folder, Kind, Source, first_source
from shardfeed.storage.paths import StorageOptions, resolve
from shardfeed.tables import open_table

Kinds = Mapping[str, type[Inspector]]

_TABLES = (".parquet", ".arrow")
_NAMES = 1024  # that are looked at in a folder


class _AnyKind(Kind):
    """Ends a search at the first folder whose files clearly are of some kind.

    The kinds' own layouts would search a whole tree of the other kind before they gave up.
    """

    def __init__(self, kinds: Kinds) -> None:
        self.layouts, self._kinds = [self._claim], kinds
        self.signs = dict.fromkeys(kinds, (Sign.NONE, ""))  # the strongest, and its file

    def weigh(self, paths: Iterable[str], schema: object = None) -> bool:
        """Take note of some files, and say whether a kind is now clear."""
        for path in paths:
            for name, kind in self._kinds.items():
                if (sign := kind.sign(path.rpartition("/")[2], schema)) > self.signs[name][0]:
                    self.signs[name] = sign, path
        return max(self.signs.values())[0] >= Sign.STRONG

    def _claim(self, folder: Folder) -> Sequence[Source]:
        tables = [name for name in folder.names if name.endswith(_TABLES)]
        others = (f"{folder.path}/{name}" for name in folder.names if not name.endswith(_TABLES))
        is_clear = self.weigh(islice(others, _NAMES))
        for table in () if is_clear else folder.take(tables[:1]):
            schema = None
            with suppress(DataError):  # opening says why
                schema = getattr(open_table(table), "schema", None)
            is_clear = self.weigh([table.path], schema)
        folder.pass_over(folder.names if is_clear else tables)
        return [Source("", folder.path, folder.store)] * is_clear


def kind_of(path: str, kinds: Kinds, settings: Settings, options: StorageOptions) -> str:
    """Files are the evidence. Where they leave a doubt, settings that suit only one kind decide."""
    search = _AnyKind(kinds)
    try:
        first_source(path, search, options)
    except DataError:  # some file is missing, which opening or `verify` will say
        search.weigh([resolve(path, options)[1]])
    strongest, told = max(search.signs.values())[0], _told_by(settings, kinds)
    if told and (search.signs[told][0] or strongest < Sign.STRONG):
        return told
    found = {kind: file for kind, (sign, file) in search.signs.items() if sign == strongest}
    if strongest and len(found) > 1:
        held = " and ".join(f"{file} holds {kind}" for kind, file in found.items())
        choices = " or ".join(f"--kind {kind}" for kind in found)
        raise ConfigError(f"{held}. Give paths of one kind, or choose with {choices}.")
    return next(iter(found))


def _told_by(settings: Settings, kinds: Kinds) -> str | None:
    """The kind that alone takes some of the settings."""
    suitable = {name: {*keys.OF_KIND[name], *kind.own_loader_keys} for name, kind in kinds.items()}
    suitable["tokens"].update(*keys.VIEWS.values())
    takers = ({kind for kind in kinds if key in suitable[kind]} for key in present(settings))
    told = {kind for own in takers if len(own) == 1 for kind in own}
    return told.pop() if len(told) == 1 else None
