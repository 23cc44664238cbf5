"""The rule that no data is read from a folder in which `shardfeed prepare` has not finished."""

import contextlib
import json

from shardfeed._errors import DataError
from shardfeed.storage.files import Store

NAME = "shardfeed.json"  # `formats/metadata.py` reads all of it


def unfinished(folder: str, kind: str) -> DataError:
    return DataError(
        f"{folder} is unfinished: `shardfeed prepare {kind}` is still writing it, or was stopped. "
        "Run the same command again to finish the rest."
    )


def why_absent(store: Store, path: str, otherwise: str) -> DataError:
    """The error for a path or a pattern that names nothing, perhaps as it is not yet written."""
    folder = path.rpartition("/")[0]
    with contextlib.suppress(DataError, ValueError, LookupError, TypeError, RecursionError):
        file = store.stat(f"{folder}/{NAME}")
        if file and (recorded := json.loads(file.read()))["finished"] is False:
            return unfinished(folder, recorded["kind"])
    return DataError(otherwise)
