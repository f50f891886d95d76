"""Reductions over rows that carry the id of their segment."""

import math

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.segments import combine_segments, largest_of, lengths_of, per_row
from devplace.export.rules import rule
from devplace.graph import Size, Value

_KINDS = ("Sorted", "Unsorted")


@rule(
    *(f"{kind}Segment{how}" for kind in _KINDS for how in ("Sum", "Mean")),
    "SortedSegmentRangeSum",
    "SortedSegmentRangeMean",
)
def sums(op: OpContext, rows: Value, ids: Value) -> Value:
    count = _count(op, ids)
    totals = combine_segments(rows, ids, count)
    return per_row(totals, lengths_of(ids, count)) if op.type.endswith("Mean") else totals


@rule(*(f"{kind}SegmentWeightedSum" for kind in _KINDS), ignores=["grad_on_weights"])
def weighted_sums(op: OpContext, rows: Value, weights: Value, ids: Value) -> Value:
    return sums(op, rows * weights.with_rank(rows.rank), ids)


@rule(*(f"Sparse{kind}Segment{how}" for kind in _KINDS for how in ("Sum", "Mean")))
def gathered_sums(op: OpContext, table: Value, indices: Value, ids: Value) -> Value:
    return sums(op, table.gather(indices), ids)


@rule(*(f"Sparse{kind}SegmentWeightedSum" for kind in _KINDS), ignores=["grad_on_weights"])
def gathered_weighted_sums(op: OpContext, table: Value, weights: Value, indices: Value, ids: Value) -> Value:
    return weighted_sums(op, table.gather(indices), weights, ids)


@rule("SortedSegmentRangeMax")
def maxima(op: OpContext, rows: Value, ids: Value) -> Value:
    return combine_segments(rows, ids, _count(op, ids), "max", -math.inf)


@rule("SortedSegmentRangeLogSumExp", "SortedSegmentRangeLogMeanExp")
def soft_maxima(op: OpContext, rows: Value, ids: Value) -> Value:
    g, count = op.g, _count(op, ids)
    peaks = combine_segments(rows, ids, count, "max", float(np.finfo(rows.dtype).min))
    totals = combine_segments(g.op("Exp", rows - peaks.gather(ids)), ids, count)
    return g.op("Log", per_row(totals, lengths_of(ids, count)) if "Mean" in op.type else totals) + peaks


def _count(op: OpContext, ids: Value) -> Size:
    given = op.arg("num_segments", int, -1) if "Unsorted" in op.type else -1
    return largest_of(ids + 1) if given == -1 else given
