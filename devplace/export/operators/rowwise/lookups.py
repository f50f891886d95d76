"""Embedding look-ups. The table stays quantised, and only the rows that are asked for are restored."""

from collections.abc import Iterator

from devplace.export.context import OpContext
from devplace.export.operators.common.lists import places_where
from devplace.export.operators.common.segments import combine_segments, per_row, reduce_by_lengths, segment_ids
from devplace.export.operators.rowwise.layouts import RowLayout, scaled
from devplace.export.rules import rule
from devplace.graph import Value


def _names(form: str, *reductions: str) -> Iterator[str]:
    return (f"SparseLengths{reduction}{form.format(bits)}" for reduction in reductions for bits in (2, 4, 8))


@rule("GatherFused8BitRowwise")
def fused_rows(op: OpContext, table: Value, indices: Value) -> Value:
    return RowLayout.of(op.type).restore(table.gather(indices))


@rule(*_names("Fused{}BitRowwise", "Sum", "Mean"))
def fused_bags(op: OpContext, table: Value, indices: Value, lengths: Value) -> Value:
    return reduce_by_lengths(fused_rows(op, table, indices), lengths, mean="Mean" in op.type)


@rule(*_names("Fused{}BitRowwise", "WeightedSum"))
def weighted_fused_bags(op: OpContext, table: Value, weights: Value, indices: Value, lengths: Value) -> Value:
    return reduce_by_lengths(fused_rows(op, table, indices), lengths, weights)


@rule("SparseLengthsSum8BitsRowwise", "SparseLengthsMean8BitsRowwise")
def bags(op: OpContext, codes: Value, indices: Value, lengths: Value, scale_bias: Value) -> Value:
    return reduce_by_lengths(scaled(codes.gather(indices), scale_bias.gather(indices)), lengths, mean="Mean" in op.type)


@rule("SparseLengthsWeightedSum8BitsRowwise", "SparseLengthsWeightedMean8BitsRowwise")
def weighted_bags(
    op: OpContext, codes: Value, weights: Value, indices: Value, lengths: Value, scale_bias: Value
) -> Value:
    rows = scaled(codes.gather(indices), scale_bias.gather(indices))
    return reduce_by_lengths(rows, lengths, weights, mean="Mean" in op.type)


@rule(*_names("{}BitRowwiseSparse", "Sum", "Mean"))
def pruned_bags(op: OpContext, table: Value, indices: Value, lengths: Value, mapping: Value) -> Value:
    sums = weighted_pruned_bags(op, table, None, indices, lengths, mapping)
    return per_row(sums, lengths) if "Mean" in op.type else sums


@rule(*_names("{}BitRowwiseSparse", "WeightedSum"))
def weighted_pruned_bags(
    op: OpContext, table: Value, weights: Value | None, indices: Value, lengths: Value, mapping: Value
) -> Value:
    mapped = _table_rows(indices, mapping)
    kept = places_where(mapped >= 0)
    rows = fused_rows(op, table, mapped.gather(kept))
    rows = rows if weights is None else rows * weights.gather(kept).unsqueeze(1)
    return combine_segments(rows, segment_ids(lengths, indices.dim(0)).gather(kept), lengths.dim(0))


def _table_rows(indices: Value, mapping: Value) -> Value:
    """The row of each index, or -1 if it was pruned. The mapping [0] says that the table is whole."""
    g, size = indices.g, mapping.dim(0)
    if isinstance(size, int) and size != 1:
        return mapping.gather(indices)
    is_whole = g.sizes([size]).equal(1) & mapping.slice(0, 0, 1).sum().equal(0)
    return g.where(is_whole, indices, mapping.gather(g.where(is_whole, 0, indices)).cast(indices.dtype))
