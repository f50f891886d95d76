"""Sums and means over bags of rows."""

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.segments import reduce_by_lengths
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
