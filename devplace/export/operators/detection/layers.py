"""The small layers that detection nets add to the core ones."""

from devplace.export.context import OpContext
from devplace.export.operators.layout import channel_axis, per_channel
from devplace.export.rules import rule
from devplace.graph import Value


@rule("AffineChannel", ignores=["is_learnable"])
def affine_channel(op: OpContext, x: Value, scale: Value, bias: Value) -> Value:
    axis = channel_axis(op, x)
    return x * per_channel(scale, x, axis) + per_channel(bias, x, axis)


@rule("AliasWithName", ignores=["name", "is_backward"])
def alias(op: OpContext, x: Value) -> Value:
    return x


@rule("BatchPermutation")
def permute_batch(op: OpContext, x: Value, indices: Value) -> Value:
    return x.gather(indices)
