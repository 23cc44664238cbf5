"""From the user's paths and `split` to the files that hold their data, for every kind of data."""

from shardfeed.discovery.finder import Discovered, discover, first_source
from shardfeed.discovery.layouts import Folder, Kind, Source
from shardfeed.discovery.memory import Inputs

__all__ = ["Discovered", "Folder", "Inputs", "Kind", "Source", "discover", "first_source"]
