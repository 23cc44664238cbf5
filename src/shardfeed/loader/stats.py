"""Counts of what a loader has handed over."""

import time
from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """Totals for this rank, since its loader was made."""

    batches: int = 0
    samples: int = 0
    used: int = 0  # tokens or frames
    capacity: int = 0  # those and the padding
    dropped: int = 0
    bad_samples: int = 0
    waited: float = 0.0
    since: float = 0.0  # when the first batch was asked for

    def summary(self, unit: str) -> dict[str, float]:
        seconds = time.perf_counter() - self.since if self.batches else float("inf")
        return {
            "batches": self.batches,
            "samples": self.samples,
            unit: self.used,
            "batches_per_second": self.batches / seconds,
            f"{unit}_per_second": self.used / seconds,
            "padding": 1 - self.used / self.capacity if self.capacity else 0.0,
            "wait_seconds": self.waited,
            "wait_share": self.waited / seconds,
            "dropped_samples": self.dropped,
            "bad_samples": self.bad_samples,
        }
