"""Reads any tabular file, as Arrow batches or as records. `open_table` is the way in.

Importing this package does not import PyArrow, and neither does reading the records of JSON or of
plain text: each worker process would pay for the import.
"""

from shardfeed.tables.opening import open_table
from shardfeed.tables.splits import SPLIT, RowSplit
from shardfeed.tables.table import LINE, Column, Slice, Table, find_name, plain_spelling
from shardfeed.tables.text import COMPRESSED, decode_text, read_blocks, read_lines, suffix_of

__all__ = [
    "COMPRESSED",
    "LINE",
    "SPLIT",
    "Column",
    "RowSplit",
    "Slice",
    "Table",
    "decode_text",
    "find_name",
    "open_table",
    "plain_spelling",
    "read_blocks",
    "read_lines",
    "suffix_of",
]
