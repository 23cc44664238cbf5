"""`pairs:` may name files that are tokenized already, which the commands read where they lie."""

import pyarrow as pa
import pytest
from pyarrow import parquet

import shardfeed as sf
from support.commands import run_json


def test_verify_reads_the_files_that_the_config_names(tmp_path):
    for name, last in [("a/first", 9), ("a/unnamed", 999), ("b/second", 90)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pair = {"prompt_ids": [[1, 2]], "chosen_ids": [[3, last]], "rejected_ids": [[4]]}
        parquet.write_table(pa.table(pair), tmp_path / f"{name}.parquet")
    (tmp_path / "data.yaml").write_text("pairs: [a/first.parquet, b/second.parquet]")
    facts = run_json("verify", tmp_path / "data.yaml")
    assert (facts["tokens"], facts["largest_id"]) == (10, 90)


def test_pairs_take_a_vocab_size_and_skip_bad(tmp_path):
    pairs = {"chosen_ids": [[3], [5], [90]], "rejected_ids": [[4], [5], [6]]}
    parquet.write_table(pa.table(pairs), tmp_path / "a.parquet")
    config = "pairs: a.parquet\nvocab_size: 50\nskip_bad: true\nseq_len: 2\nbatch_size: 2"
    (tmp_path / "data.yaml").write_text(config)
    with pytest.warns(UserWarning, match="1 of 3 pairs"):
        loader = sf.load(tmp_path / "data.yaml")
    with loader, pytest.warns(UserWarning, match="the id 90"):
        assert len(list(loader)) == 1
