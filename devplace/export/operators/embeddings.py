"""Sums, means and maxima over bags of rows."""

import math
from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.lists import places_where
from devplace.export.operators.common.segments import (
    combine_segments,
    lengths_of,
    positions_of,
    reduce_by_lengths,
    segment_ids,
)
from devplace.export.rules import rule
from devplace.graph import Value


@rule("LengthsSum", "LengthsMean")
def bags(op: OpContext, rows: Value, lengths: Value) -> Value:
    return reduce_by_lengths(rows, lengths, mean=op.type == "LengthsMean")


@rule("SparseLengthsSum", "SparseLengthsMean")
def embedding_bags(op: OpContext, table: Value, indices: Value, lengths: Value) -> Value:
    return reduce_by_lengths(table.gather(indices).cast(np.float32), lengths, mean=op.type == "SparseLengthsMean")


@rule("SparseLengthsWeightedSum", ignores=["grad_on_weights"])
def weighted_embedding_bags(op: OpContext, table: Value, weights: Value, indices: Value, lengths: Value) -> Value:
    return reduce_by_lengths(table.gather(indices).cast(np.float32), lengths, weights)


@rule("LengthsWeightedSum", ignores=["grad_on_weights"])
def weighted_bags(op: OpContext, rows: Value, weights: Value, lengths: Value) -> Value:
    return reduce_by_lengths(rows, lengths, weights)


@rule("SparseLengthsPositionalWeightedSum")
def bags_weighted_by_position(op: OpContext, table: Value, weights: Value, indices: Value, lengths: Value) -> Value:
    positions = positions_of(lengths, segment_ids(lengths, indices.dim(0)))
    return weighted_embedding_bags(op, table, weights.gather(positions), indices, lengths)


@rule("LengthsMax")
def bag_maxima(op: OpContext, rows: Value, lengths: Value) -> Value:
    maxima = combine_segments(rows, segment_ids(lengths, rows.dim(0)), lengths.dim(0), "max", -math.inf)
    return op.g.where((lengths > 0).with_rank(rows.rank), maxima, 0)


@rule("SparseLengthsSumSparseLookup")
def drop_pruned_rows(
    op: OpContext, indices: Value, lengths: Value, mapping: Value, weights: Value | None = None
) -> tuple[Value, Value, Value | None]:
    mapped = mapping.gather(indices)
    kept = places_where(~mapped.equal(-1))
    kept_lengths = lengths_of(segment_ids(lengths, indices.dim(0)).gather(kept), lengths.dim(0))
    return mapped.gather(kept).cast(indices.dtype), kept_lengths, None if weights is None else weights.gather(kept)


@rule("TTSparseLengthsSum")
def tensor_train_bags(
    op: OpContext,
    first: Value,
    second: Value,
    third: Value,
    indices: Value,
    lengths: Value,
    *,
    factor_i: Sequence[int] = (1, 1, 1),
    factor_j: Sequence[int] = (1, 1, 1),
    ranks: Sequence[int] = (1, 1, 1, 1),
    emb_size: int = 64,
) -> Sequence[Value]:
    """A row is the product of one slice from each of three cores, which the digits of its index choose."""
    if (len(factor_i), len(factor_j), len(ranks)) != (3, 3, 4) or min(*factor_i, *factor_j, *ranks) < 1:
        raise op.error("it needs three positive 'factor_i' and 'factor_j', and four 'ranks'. Correct the net.")
    if ranks[0] != 1 or ranks[3] != 1 or emb_size != math.prod(factor_j):
        raise op.error("its outer 'ranks' must be 1, and 'emb_size' the product of 'factor_j'. Correct the net.")
    digits = [indices % factor_i[0], indices // factor_i[0] % factor_i[1], indices // math.prod(factor_i[:2])]
    products: list[Value] = []
    for step, (core, digit) in enumerate(zip((first, second, third), digits, strict=True)):
        slices = core.reshape([-1, ranks[step], factor_j[step] * ranks[step + 1]]).gather(digit)
        product = products[-1] @ slices if products else slices
        products.append(product.reshape([indices.dim(0), math.prod(factor_j[: step + 1]), ranks[step + 1]]))
    sums = reduce_by_lengths(products[2].flatten(), lengths)
    return sums, products[0], products[1], op.g.concat([digit.unsqueeze(1) for digit in digits], 1)
