"""A table of ids gives the same samples in place and through `prepare`."""

import json

import numpy as np
import pytest

import shardfeed as sf
from support.containers import write_mds, write_parquet
from support.token_reference import documents_of, read

IDS = [5, 6, 7, 8, 9, 4]
LABELS = [-100, -100, 7, -100, 9, 4]
FLAGS = [0, 1, 1, 0, 0, 1]


def saved(folder, kind, rows):
    if kind == "mds":
        arrays = [{name: np.int32(values) for name, values in row.items()} for row in rows]
        return write_mds(folder / "mds", arrays, dict.fromkeys(rows[0], "ndarray:int32"))
    if kind == "parquet":
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return write_parquet(folder / "a.parquet", columns)
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "a.jsonl"


def prepared(path, **options):
    sf.prepare.text(path, out=path.parent / "out", workers=1, **options)
    return sf.tokens(path.parent / "out")


def samples(corpus, **options):
    batch = read(corpus.rows(8, **options))
    return batch["input_ids"].tolist(), batch["targets"].tolist()


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize(
    ("beside", "options"),
    [
        ({"labels": IDS, "assistant_masks": FLAGS}, {}),
        ({"labels": LABELS, "position_ids": [0, 1, 2, 0, 1, 2]}, {}),
        ({"labels": LABELS, "attention_mask": [1, 1, 2, 2, 2, 0]}, {}),
        ({"loss_mask": FLAGS, "seq_start_id": [0, 3]}, {}),
        ({"labels": LABELS, "keep": FLAGS}, {"mask": "keep"}),
        ({"labels": LABELS, "keep": FLAGS}, {"mask": True}),
        ({"b_input_ids": IDS, "b_labels": LABELS, "labels": IDS}, {"column": "b_input_ids"}),
    ],
)
def test_masks_and_documents_agree(tmp_path, kind, beside, options):
    rows = [{"input_ids": IDS, **beside}] * 4
    direct = samples(sf.tokens(saved(tmp_path, "parquet", rows), **options))
    assert samples(prepared(saved(tmp_path, kind, rows), **options)) == direct


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "mds"])
def test_an_unknown_mask_stops_the_run_wherever_it_first_leaves_out_a_token(tmp_path, kind):
    rows = [{"input_ids": IDS, "learn": flags} for flags in [[1] * 6] * 70 + [FLAGS]]
    path = saved(tmp_path, kind, rows)
    with pytest.raises(sf.ConfigError, match='mask="learn"'):
        sf.prepare.text(path, out=tmp_path / "refused", workers=1, skip_bad=True)
    assert samples(prepared(path, mask="learn"))[1][-1][:5] == [6, 7, -100, -100, 4]


def test_a_mask_that_only_later_rows_have_is_not_lost(tmp_path):
    rows = [{"input_ids": IDS}] * 70 + [{"input_ids": IDS, "labels": LABELS}]
    with pytest.raises(sf.DataError, match=r"line 71.*mask=False"):
        prepared(saved(tmp_path, "jsonl", rows))


def test_stored_padding_must_be_named_both_ways(tmp_path):
    rows = [{"input_ids": IDS[:count] + [0] * (8 - count)} for count in (2, 3, 4, 6)]
    path = saved(tmp_path, "parquet", rows)
    with pytest.raises(sf.ConfigError, match="stored_pad=0"):
        prepared(path)
    with pytest.raises(sf.ConfigError, match="stored_pad=0"):
        sf.tokens(path).rows(8)
    corpus = prepared(path, stored_pad=0)
    assert documents_of(corpus) == [IDS[:count] for count in (2, 3, 4, 6)]
    assert samples(corpus) == samples(sf.tokens(path), stored_pad=0)
