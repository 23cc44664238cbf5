"""See `shardfeed._workers`."""

from shardfeed._processes import WorkerLost
from shardfeed._workers import Pending, WorkerGroup, start_workers

__all__ = ["Pending", "WorkerGroup", "WorkerLost", "start_workers"]
