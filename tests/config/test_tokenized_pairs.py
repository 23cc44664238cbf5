"""`pairs:` may name files that are tokenized already, which the commands read where they lie."""

import pyarrow as pa
from pyarrow import parquet

from support.commands import run_json


def test_verify_reads_the_files_that_the_config_names(tmp_path):
    for name, last in [("a/first", 9), ("a/unnamed", 999), ("b/second", 90)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pair = {"prompt_ids": [[1, 2]], "chosen_ids": [[3, last]], "rejected_ids": [[4]]}
        parquet.write_table(pa.table(pair), tmp_path / f"{name}.parquet")
    (tmp_path / "data.yaml").write_text("pairs: [a/first.parquet, b/second.parquet]")
    facts = run_json("verify", tmp_path / "data.yaml")
    assert (facts["tokens"], facts["largest_id"]) == (10, 90)
