"""What a loader does about a sample that cannot be made: raise, or warn and count."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardfeed._errors import BadSampleError, warn
from shardfeed.datasets.base import Dataset
from shardfeed.datasets.batches import BadRow, Batch, Batcher, Call, Rows
from shardfeed.datasets.user_code import stand_ins

# A run stops once bad samples exceed both of these, as something larger than a sample is wrong.
_MOST_SAMPLES = 100
_MOST_SHARE = 0.01


class BadSamplePolicy:
    """Applies `skip_bad` to the bad rows of a step."""

    def __init__(self, skip: bool, sources: Mapping[str, Dataset]) -> None:
        self._skip = skip
        self._names = list(sources)
        self._sizes = [*map(len, sources.values())]

    def admit(
        self, bad_rows: Sequence[BadRow], rows: Rows, counts: tuple[int, int] | None = None
    ) -> int:
        """Warn of each bad sample of one step and return their number, or else raise.

        `counts` are the samples that were bad before this step, and those read up to its end.
        Without them, as for a batch that is only looked at, there is no limit.
        A filler row only repeats a sample, which is reported in the row where it is real.
        """
        bad_rows = [bad for bad in bad_rows if rows.sample_ids[bad.row] >= 0]
        earlier, read = counts or (0, 0)
        total = earlier + len(bad_rows)
        for bad in bad_rows:
            name = self._names[rows.source_ids[bad.row]]
            sample = f"sample {rows.sample_ids[bad.row]} of the source {name!r}"
            repair = f"After repairing the data, resume with load_state_dict(changed=[{name!r}])."
            if not self._skip:
                raise BadSampleError(
                    f"{bad.message} To go on with {sample} as an unscored row, pass skip_bad=True "
                    f"to the Loader. {repair}"
                ) from bad.cause
            if counts and total > max(_MOST_SAMPLES, _MOST_SHARE * read):
                raise BadSampleError(
                    f"{total:,} of the {read:,} samples that this rank has read are bad, and "
                    f"skip_bad stops past {_MOST_SAMPLES} and {_MOST_SHARE:.0%}. The latest is "
                    f"{sample}: {bad.message} {repair}"
                ) from bad.cause
            warn(f"Skipping {sample}, whose row is not scored. {bad.message}")
        return len(bad_rows)

    def missing_fields(self, batch: Batch, batcher: Batcher, rows: Rows, call: Call) -> Batch:
        """Blank values for the keys that `batch` lacks, and that a good sample's batch has."""
        count = len(rows.sample)
        for row in stand_ins(rows, self._sizes[rows.source[0]]):
            started = batcher.run(row, call)
            if not started.bad_rows():
                return {
                    key: np.zeros((count, *value.shape[1:]), value.dtype)
                    if isinstance(value, np.ndarray)
                    else [None] * count
                    for key, value in started.finish().items()
                    if key not in batch
                }
        return {}
