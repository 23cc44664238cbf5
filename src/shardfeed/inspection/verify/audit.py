"""The former place of `datasets/audit.py`."""

from shardfeed.datasets.audit import CHUNK, Audit, FileReading

__all__ = ["CHUNK", "Audit", "FileReading"]
