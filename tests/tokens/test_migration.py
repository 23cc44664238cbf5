"""The indexes that the first release published still spare a scan."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import shardfeed as sf
from shardfeed.datasets.tokens import document_index, document_views, filtering
from support.token_migration import filtered, views
from support.token_reference import documents_of, read
from support.tokens import EOS, write_bin

GOLDEN = Path(__file__).parents[1] / "golden" / "published_tokens"


def results(folder):
    found = [(read(one, "packed"), sf.Loader(one, 1).state_dict()) for one in views(folder)]
    losses = [(one.dropped_tokens, one._amount("tokens")) for one in views(folder)]
    corpus = sf.tokens(folder / "[01].bin", eos=EOS)
    return (
        found,
        losses,
        documents_of(corpus),
        documents_of(filtered(folder)),
        documents_of(corpus.where("length != 8")),
    )


def test_they_give_what_a_scan_would_and_serve_a_grown_corpus(tmp_path, monkeypatch):
    fresh, old = (shutil.copytree(GOLDEN, tmp_path / name) for name in ("fresh", "old"))
    expected = results(fresh)
    (old / "indexes").rename(old / ".shardfeed")
    with monkeypatch.context() as patch:
        patch.setattr(document_index, "DocumentFinder", pytest.fail)
        patch.setattr(document_views, "Packer", pytest.fail)
        patch.setattr(filtering, "document_tables", pytest.fail)
        np.testing.assert_equal(results(old), expected)

    write_bin(old / "2.bin", [5, EOS])
    assert documents_of(sf.tokens(old / "[012].bin", eos=EOS)) == [*expected[2], [5, EOS]]
