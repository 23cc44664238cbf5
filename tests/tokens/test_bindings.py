"""Wrong arguments to the token kernels raise, and never reach memory."""

import numpy as np
import pytest

from shardfeed import _native
from shardfeed._buffers import aligned_bytes
from shardfeed.datasets.tokens.batcher import Cuts, FileRule
from support.tokens import write_bin

RULE = FileRule(2, False, 0, Cuts.NONE, 0, 0, 0, -100, 0, False, 0)


def ints(*values):
    return np.array(values, np.int64)


def spec(seq_len=4, rules=(RULE,), segments=(), outputs=("input_ids",), tables=()):
    return _native.GatherSpec(seq_len, ints(*rules), tables, segments, outputs, False)


def plan(ranges, placed=(2, 2), first_piece=(0, 2), sources=(0,), samples=(0,), **settings):
    arrays = (ints(*values) for values in (placed, first_piece, sources, samples))
    return _native.GatherPlan(spec(**settings), ranges, *arrays)


@pytest.fixture
def ranges(tmp_path):
    status = write_bin(tmp_path / "a.bin", range(10)).stat()
    table = _native.FileTable([str(tmp_path / "a.bin")], [status.st_size], [status.st_mtime_ns])
    return _native.Ranges(table, ints(0, 0), ints(2, 10), ints(6, 4))


def test_a_job_keeps_alive_all_that_it_uses(ranges):
    buffer = aligned_bytes(64)
    job = _native.GatherJob(plan(ranges), 0, 1, buffer[:])
    job.wait()
    assert buffer.view(np.int64)[:4].tolist() == [1, 2, 5, 6]


def test_a_damaged_table_of_documents_cannot_break_cu_seqlens(ranges):
    rules, tables = [RULE._replace(cuts=Cuts.TABLE)], [ints(2, 2, -(2**63), 2**63 - 1, 0, 6)]
    buffer = aligned_bytes(64)
    job = _native.GatherJob(
        plan(ranges, rules=rules, tables=tables, outputs=["cu_seqlens"]), 0, 1, buffer
    )
    job.wait()
    ends = buffer.view(np.int32)[: job.num_sequences + 1]
    assert (ends[0], ends[-1]) == (0, 4)
    assert (np.diff(ends) > 0).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seq_len": 0}, "seq_len"),
        ({"seq_len": 2**31}, "seq_len"),
        ({"rules": [RULE._replace(width=3)]}, "width"),
        ({"rules": [RULE._replace(vocab_size=-1)]}, "negative"),
        ({"rules": [RULE._replace(cuts=9)]}, "kind of cut"),
        ({"rules": [RULE._replace(cuts=Cuts.EVERY)]}, "stored row"),
        ({"rules": [RULE._replace(cuts=Cuts.TABLE)]}, "no table"),
        ({"rules": [RULE, RULE]}, "one rule a file"),
        ({"segments": (2, 2)}, "segments must rise"),
        ({"segments": (4,)}, "segments must rise"),
        ({"outputs": ["segment_targets"]}, "needs segments"),
        ({"outputs": ["mel"]}, "unknown name"),
        ({"placed": (2,)}, "differ in length"),
        ({"placed": (3, 2)}, "must fit"),
        ({"placed": (-1, 2)}, "must fit"),
        ({"placed": (1, 3)}, "more tokens than its range"),
        ({"first_piece": (0, 3)}, "first_piece must rise"),
        ({"first_piece": (0, 9, 2), "sources": (0, 0), "samples": (0, 0)}, "first_piece must rise"),
        ({"first_piece": (0, 2, 2), "sources": (0, 0), "samples": (0, 0)}, "must have a piece"),
        ({"samples": (0, 0)}, "number of rows"),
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
        (0, 1, bytes(640), "writable"),
    ],
    ids=range(6),
)
def test_a_wrong_job_is_refused(ranges, begin, end, buffer, message):
    with pytest.raises(ValueError, match=message):
        _native.GatherJob(plan(ranges), begin, end, buffer)


def test_wrong_scans_and_packings_are_refused(ranges):
    with pytest.raises(ValueError, match="width"):
        _native.ScanJob(ranges, 0, False, 1)
    with pytest.raises(ValueError, match="not done"):
        _native.ScanJob(ranges, 2, False, 1).places()
    with pytest.raises(ValueError, match="seq_len"):
        _native.Packer(0, 10)
    for length in (0, 6):
        with pytest.raises(ValueError, match="a piece must hold"):
            _native.Packer(4, 10).add(ints(length))
