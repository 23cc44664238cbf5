"""Wrong arguments to the token kernels raise, and never reach memory."""

import numpy as np
import pytest

from shardfeed import _native
from shardfeed._buffers import aligned_bytes
from shardfeed.datasets.tokens.batcher import Cuts, ShardRule, SourceRule
from support.tokens import write_bin

RULE = ShardRule(2, False, 0, False, Cuts.NONE, 0, 0)
SOURCE = SourceRule(0, -100, 0, False, 0, 1)


def ints(*values):
    return np.array(values, np.int64)


def batch_format(seq_len=4, row_length=4, segments=(), field="input_ids", columns=(), **more):
    return _native.BatchFormat(seq_len, row_length, segments, {"key": field}, dict(columns), **more)


def plan(ranges, rules=(RULE,), source=SOURCE, tables=(), form=(), **changed):
    """One sample of two pieces."""
    spec = _native.GatherSpec(batch_format(**dict(form)), ints(source), ints(*rules), ["a"], tables)
    pieces = {"shard": (0, 0), "start": (1, 5), "placed": (2, 2), "first_range": (0, 1, 2)}
    samples = dict.fromkeys(["source", "source_ids", "sample_ids", "seeds"], (0,))
    arrays = {**pieces, "first_piece": (0, 2), **samples, **changed}
    arrays["source"] = arrays.pop("rule_number", (0,))
    return _native.GatherPlan(spec, ranges, **{key: ints(*one) for key, one in arrays.items()})


@pytest.fixture
def ranges(tmp_path):
    status = write_bin(tmp_path / "a.bin", range(10)).stat()
    table = _native.FileTable([str(tmp_path / "a.bin")], [status.st_size], [status.st_mtime_ns])
    return _native.Ranges(table, ints(0, 0), ints(2, 10), ints(6, 4))


def test_a_job_keeps_alive_all_that_it_uses(ranges):
    buffer = aligned_bytes(64)
    job = _native.GatherJob(plan(ranges), 0, 1, lambda size: buffer[:], 4)
    job.wait()
    assert buffer.view(np.int64)[:4].tolist() == [1, 2, 5, 6]


def test_a_damaged_table_of_documents_cannot_break_cu_seqlens(ranges):
    rules, tables = [RULE._replace(cuts=Cuts.TABLE)], [ints(2, 2, -(2**63), 2**63 - 1, 0, 6)]
    planned = plan(ranges, rules=rules, tables=tables, form={"field": "cu_seqlens"})
    job = _native.GatherJob(planned, 0, 1, aligned_bytes, 4)
    job.wait()
    ends = job.batch()["key"]
    assert (ends[0], ends[-1]) == (0, 4)
    assert (np.diff(ends) > 0).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"form": {"seq_len": 0}}, "seq_len"),
        ({"form": {"seq_len": 2**31}}, "seq_len"),
        ({"form": {"row_length": 3}}, "row_length must divide"),
        ({"form": {"segments": (2, 2)}}, "segments must rise"),
        ({"form": {"segments": (4,)}}, "segments must rise"),
        ({"form": {"segments": (1,), "row_length": 2}}, "cannot be cut"),
        ({"form": {"segments": (1,)}}, "one whole piece"),
        ({"form": {"field": "segment_targets"}}, "needs segments"),
        ({"form": {"field": "mel"}}, "unknown name"),
        ({"source": SOURCE._replace(vocab_size=-1)}, "negative"),
        ({"source": SOURCE._replace(document_multiple=0)}, "must divide"),
        ({"source": SOURCE._replace(document_multiple=4)}, "must fit"),
        ({"source": SOURCE._replace(excluded_table=0), "tables": [ints(1, 2)]}, "no tables"),
        ({"form": {"field": "pair_ids"}}, "no pairs"),
        ({"form": {"has_pairs": True}}, "need their parts"),
        ({"form": {"pads_left": True}}, "must be one piece"),
        ({"form": {"columns": {"a": "f4"}}}, "lacks a column"),
        ({"form": {"columns": {"a": "O"}}}, "must hold numbers"),
        ({"rules": [RULE._replace(width=3)]}, "token's width"),
        ({"rules": [RULE._replace(width=4)]}, "whole tokens"),
        ({"rules": [RULE._replace(mask_width=3)]}, "mask's width"),
        ({"rules": [RULE._replace(mask_width=1)]}, "lacks its mask"),
        ({"rules": [RULE._replace(cuts=9)]}, "kind of cut"),
        ({"rules": [RULE._replace(cuts=Cuts.EVERY)]}, "stored row"),
        ({"rules": [RULE._replace(cuts=Cuts.TABLE)]}, "no table"),
        ({"rules": [RULE, RULE]}, "one path a shard"),
        ({"shard": (0, 1)}, "no shard"),
        ({"start": (0, -1)}, "before its file"),
        ({"rule_number": (-1,)}, "no source"),
        ({"placed": (2,)}, "number of pieces"),
        ({"placed": (3, 2)}, "must fit"),
        ({"placed": (-1, 2)}, "must fit"),
        ({"placed": (1, 3)}, "more tokens than its range"),
        ({"first_range": (0, 2, 2)}, "first_range must rise"),
        ({"first_range": (0, 9, 2)}, "first_range must rise"),
        ({"first_piece": (0, 3)}, "first_piece must rise"),
        ({"seeds": (0, 0)}, "number of samples"),
    ],
)
def test_a_wrong_spec_or_plan_is_refused(ranges, settings, message):
    with pytest.raises(ValueError, match=message):
        plan(ranges, **settings)


@pytest.mark.parametrize(
    ("begin", "end", "buffer", "message"),
    [
        (0, 2, aligned_bytes(640), "outside the plan"),
        (-1, 1, aligned_bytes(640), "outside the plan"),
        (0, 1, aligned_bytes(63), "too small"),
        (0, 1, aligned_bytes(640)[1:], "not aligned"),
        (0, 1, aligned_bytes(640)[::2], "contiguous"),
        (0, 1, np.frombuffer(bytes(640), np.uint8), "writable"),
    ],
    ids=range(6),
)
def test_a_wrong_job_is_refused(ranges, begin, end, buffer, message):
    with pytest.raises(ValueError, match=message):
        _native.GatherJob(plan(ranges), begin, end, lambda size: buffer, 4)
    with pytest.raises(ValueError, match=message):
        _native.GatherBundle(plan(ranges), [begin, end], lambda size: buffer)


def test_a_batch_that_is_too_narrow_for_its_pieces_is_refused(ranges):
    with pytest.raises(ValueError, match="width"):
        _native.GatherJob(plan(ranges), 0, 1, aligned_bytes, 3).wait()


def test_arrays_of_the_wrong_shape_are_not_assembled():
    right, one = np.zeros((1, 4), np.int64), ints(0)
    arrays = right, right, right[:, :3].copy(), right, one, one, one, one > 0, one > 0
    with pytest.raises(ValueError, match=r"not \[samples, width\]"):
        _native.AssembleJob(batch_format(), aligned_bytes, *arrays)


def test_wrong_scans_and_packings_are_refused(ranges):
    with pytest.raises(ValueError, match="width"):
        _native.ScanJob(ranges, 0, False, 1)
    with pytest.raises(ValueError, match="not done"):
        _native.ScanJob(ranges, 2, False, 1).places()
    with pytest.raises(ValueError, match="seq_len"):
        _native.PackingRules(0, 10, 1, 4, True)
    rules = _native.PackingRules(4, 10, 1, 4, True)
    with pytest.raises(ValueError, match="differ"):
        rules.group_start(ints(0), ints(), 1)
    with pytest.raises(ValueError, match="not fitted"):
        _native.PackingGroups(rules, ints(0), ints(1), -1).rows()
    for length in (0, 6):
        with pytest.raises(ValueError, match="a piece must hold"):
            _native.PackingGroups(rules, ints(0), ints(1), -1).fit(ints(0), ints(length))
