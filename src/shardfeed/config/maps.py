"""Imports the functions that a config's `map` names."""

import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from shardfeed._errors import ConfigError
from shardfeed.config.values import FunctionName


def imported(function: FunctionName | Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(function, FunctionName):
        return function
    module_name, _, attribute = function.name.partition(":")
    try:
        _make_importable(module_name.partition(".")[0], function.folder)
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError(
            f"The map {function.name} cannot be imported ({error}). Install its package, or put "
            "the module beside the config."
        ) from error
    found: Any = module
    for name in attribute.split("."):
        found = getattr(found, name, None)
    if not callable(found):
        where = getattr(module, "__file__", None) or module_name
        raise ConfigError(f"{where} has no function {attribute!r}. Check the name in map.")
    return found


def _make_importable(package: str, config_folder: str) -> None:
    """The folder stays on `sys.path`, because worker processes import the function again."""
    if package in sys.modules or find_spec(package):
        return
    importlib.invalidate_caches()
    for folder in filter(None, [config_folder, os.getcwd()]):
        if PathFinder.find_spec(package, [folder]):
            sys.path.append(folder)
            return
