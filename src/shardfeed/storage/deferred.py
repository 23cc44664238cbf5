"""Files known from a description, such as a listing, and looked at only when first read."""

from collections.abc import Callable, Sequence

from shardfeed._errors import DataError
from shardfeed.storage.files import File, Overlay, Store

Check = Callable[[File, File | None], None]


class DeferredStore(Overlay):
    """Holds files whose `version` is a fingerprint of their content, not a time or an ETag.

    On a file's first use in a process, `check(described, found)` must raise a `DataError` unless
    `found`, which is None for a missing file, is the file described. From then on `found` is read.
    """

    def __init__(self, beneath: Store, check: Check) -> None:
        super().__init__(beneath)
        self._check = check
        self._found: dict[File, File] = {}

    def __reduce__(self) -> tuple[type, tuple[Store, Check]]:
        return DeferredStore, (self.beneath, self._check)

    def actual(self, file: File) -> File:
        found = self._found.get(file)
        if found is None:
            found = self.beneath.stat(file.path)
            self._check(file, found)
            if found is None or found.size != file.size:
                raise DataError(f"{file} is missing or has changed. Restore it, or list it again.")
            self._found[file] = found
        return found

    def read(self, file: File, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return self.actual(file).read_ranges(ranges)
