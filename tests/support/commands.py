"""Runs the `shardfeed` command in this process, and makes a tokenizer for it."""

import contextlib
import io
import json
import sys
import warnings
from typing import NamedTuple
from unittest import mock

from shardfeed.cli import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def run(*args, code=0):
    """Any exception but an exit fails the test, as a user would have seen its traceback."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["shardfeed", *map(str, args)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", UserWarning)
        try:
            main()
        except SystemExit as stop:
            ran = Ran(stop.code or 0, out.getvalue(), err.getvalue())
    assert ran.code == code, ran
    return ran


def run_json(*args, code=0):
    return json.loads(run(*args, "--json", code=code).out)


def error_of(*args):
    ran = run(*args, code=1)
    assert ran.out == ""
    assert "error: " in ran.err
    return ran.err


def write_tokenizer(path, words):
    """Word number i has the id i, and decoding joins words with spaces."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path))
    return path
