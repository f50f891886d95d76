"""Activation functions that are more than a rename, and dropout."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import channel_axis, per_channel
from devplace.export.rules import rule
from devplace.graph import Value


@rule("ReluN")
def capped_relu(op: OpContext, x: Value, *, n: float = 6.0) -> Value:
    return op.g.op("Clip", x, 0, n)


@rule("PRelu")
def parametric_relu(op: OpContext, x: Value, slopes: Value) -> Value:
    return op.g.op("PRelu", x, per_channel(slopes, x, channel_axis(op, x)))


@rule("Gelu")
def gelu(op: OpContext, x: Value, *, fast_gelu: bool = False) -> Value:
    return op.g.op("Gelu", x, approximate="tanh" if fast_gelu else None)


@rule("Swish")
def swish(op: OpContext, x: Value) -> Value:
    return x * op.g.op("Sigmoid", x)


@rule("Mish")
def mish(op: OpContext, x: Value) -> Value:
    g = op.g
    # ONNX Runtime has neither Mish nor Softplus for float64.
    return x * g.op("Tanh", g.op("Log", g.op("Exp", x) + 1)) if x.dtype == np.float64 else g.op("Mish", x)


@rule("Glu")
def gated_linear_unit(op: OpContext, x: Value, *, dim: int = -1) -> Value:
    signal, gate = op.g.ops("Split", x, outputs=2, axis=dim, num_outputs=2)
    return signal * op.g.op("Sigmoid", gate)


@rule("Logit")
def logit(op: OpContext, x: Value, *, eps: float = 1e-6) -> Value:
    clipped = op.g.op("Clip", x, eps, 1 - eps)
    return op.g.op("Log", clipped / (1 - clipped))


@rule("Softmax")
def softmax(op: OpContext, x: Value, *, axis: int = 1) -> Value:
    wide = [later for later in range(x.axis(axis), x.rank) if x.shape[later] != 1]
    if len(wide) <= 1:
        return op.g.op("Softmax", x, axis=wide[0] if wide else x.axis(axis))
    return op.g.op("Softmax", x.flatten(axis), axis=1).reshape_like(x)


@rule("Dropout")
def dropout(op: OpContext, x: Value, *, ratio: float = 0.5, is_test: bool = False) -> Value | Sequence[Value]:
    if op.options.training:
        return op.g.op("Dropout", x, np.float32(ratio))
    if is_test:
        return x
    if ratio:
        op.warn("it is in training mode, so results are random. Use `devplace edit --strip-training` for inference.")
    return op.g.ops("Dropout", x, np.float32(ratio), True, outputs=1 + op.wants(1))
