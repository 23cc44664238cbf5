"""Moved to `base`."""

from shardfeed.datasets.base import extended, locate, part_number, parts_of, split_addition

__all__ = ["extended", "locate", "part_number", "parts_of", "split_addition"]
