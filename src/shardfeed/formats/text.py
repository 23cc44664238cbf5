"""Which files under a path hold the text or the chats that `prepare` reads."""

import re

from shardfeed._errors import DataError
from shardfeed.discovery import Folder, Kind, Source
from shardfeed.formats.metadata import NAME
from shardfeed.formats.tokens.arrow import CACHED_MAP
from shardfeed.formats.tokens.layouts import indexed_tables

_PACKED = r"(\.(gz|zst|zstd|xz|bz2))?"
_TABLE = re.compile(rf".*\.(jsonl?|ndjson|parquet|arrow|csv|tsv){_PACKED}", re.IGNORECASE)
_TEXT = re.compile(rf".*\.txt{_PACKED}", re.IGNORECASE)
# What people and tools leave beside a corpus.
_NO_DATA = re.compile(
    r"(dataset_infos?|state)\.json|_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|thumbs\.db"
    r"|(readme|licen[sc]e)([-_.][-\w]*)?\.md|licen[sc]e-\w+|makefile|dockerfile"
    r"|(readme|licen[sc]e|copying|notice|changelog|citation|requirements|contributing"
    r"|data(sheet|set_card)|checksums?|(\w+[-_.])?(md5|sha\d+)(sums?)?)(\.(txt|md|rst|cff|bib))?"
    r"|.*\.(md5|sha\d*|crc|lock|log|ya?ml|toml|ini|cfg|png|jpe?g|gif|svg|py|pyc|sh|ipynb)",
    re.IGNORECASE,
)


class TextFiles(Kind):
    """Tables of records, and files of plain text. The folder `out` is not searched."""

    described = (
        ".jsonl, .json, .ndjson, .parquet, .arrow, .csv, .tsv or .txt file, plain or compressed. "
        "Name other text files by a pattern, such as '**/*.md'"
    )

    def __init__(self, out: str = "", lines: bool = False) -> None:
        self.layouts = (self._prepared, indexed_tables, self._files)
        self._out, self._lines = out, lines

    def is_data(self, name: str) -> bool:
        return not _NO_DATA.fullmatch(name)

    def _prepared(self, folder: Folder) -> list[Source]:
        """Shards are no input, so that the output may lie inside the input."""
        if folder.path != folder.top and (folder.path == self._out or NAME in folder.names):
            folder.pass_over(folder.names)
        elif NAME in folder.names and folder.is_whole:
            raise DataError(f"{folder.path} is prepared already. Open it with sf.tokens.")
        return []

    def _files(self, folder: Folder) -> list[Source]:
        names = list(folder.names)
        has_tables = any(_TABLE.fullmatch(name) and self.is_data(name) for name in names)
        if folder.is_whole or (has_tables and len(names) > 1):
            names = [name for name in names if self.is_data(name)]
            folder.pass_over(filter(CACHED_MAP.fullmatch, names if folder.is_whole else ()))
        # Beside tables, a text file is more likely a note or a list than a part of the corpus.
        takes_text = not has_tables or folder.is_named
        wanted = [
            name
            for name in names
            if name in folder.names
            and (
                _TABLE.fullmatch(name)
                or (takes_text and (not folder.is_whole or _TEXT.fullmatch(name)))
            )
        ]
        sources = folder.sources("text", wanted)
        for source in sources:
            source.is_table = bool(_TABLE.fullmatch(source.path))
            source.is_document = not source.is_table and not self._lines
        return sources
