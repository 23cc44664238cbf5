"""The config file: one YAML mapping whose keys are the arguments of the Python API.

Users store these files, so a key keeps its meaning in every later release. Private but for `load`.
"""

from typing import Any

from shardfeed.loader.loader import Loader
from shardfeed.storage.paths import Path


def load(config: Path, /, **overrides: Any) -> Loader:
    """Build the loader that a YAML file describes.

    A held-out split is read whole, in order and without augmentation.

    Args:
        config: The file's path or URL. The paths in it are relative to its folder.
        overrides: Any of the file's keys. Each replaces that key wherever it stands, also in a
            source, and None takes it away: `load("data.yaml", split="val", batch_size=8)`.
    """
    from shardfeed.config import building, settings  # a job without a config need not wait

    read = settings.read_config(config, overrides)
    return building.loader_of(read, building.blend(read, building.open_sources(read)))
