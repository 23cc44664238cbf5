"""Makes requests for a forked process, such as a DataLoader's worker.

obstore's threads do not survive a fork and cannot be started again, so a request in the child
would wait for ever. The child starts a fresh interpreter instead, which lives as long as it does.
"""

import functools
import os
import pickle
import sys
from typing import Any

from shardfeed._errors import ConfigError, DataError
from shardfeed._processes import ProcessPool, WorkerLost

_needed = False


def needed() -> bool:
    return _needed


def request(client: bytes, *arguments: object) -> Any:
    """Call `request` of a pickled client in the helper."""
    try:
        return _helper().call((client, arguments))
    except WorkerLost as error:
        raise DataError(
            "The helper that reads remote files for this forked process keeps ending "
            f'({error.args[1]}). Start workers with multiprocessing_context="spawn", which needs '
            "none."
        ) from error


@functools.cache
def _helper() -> ProcessPool:
    return ProcessPool(_answer, 1, concurrent=True)


def _answer(task: tuple[bytes, tuple[object, ...]]) -> Any:
    return _client(task[0]).request(*task[1])


@functools.cache  # so that its connections are used again
def _client(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        problem = type(error).__name__  # its message may hold a secret
    raise ConfigError(
        f"A forked process cannot use these storage_options ({problem}). Define the credential "
        "provider in a module that can be imported."
    )


def _after_fork() -> None:
    global _needed
    _needed = "obstore" in sys.modules
    _helper.cache_clear()


os.register_at_fork(after_in_child=_after_fork)
