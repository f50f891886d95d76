"""Normalisation over batches, channels, layers and neighbours."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import channels_first, in_own_order, per_channel
from devplace.export.rules import rule
from devplace.graph import Value


@rule("SpatialBN")
def batch_norm(
    op: OpContext,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *sums: Value,
    is_test: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    num_batches: int = 1,
) -> Sequence[Value]:
    g, x = op.g, channels_first(op, x)
    if is_test or op.options.training:
        parameters = (parameter.ravel() for parameter in (scale, bias, mean, variance))
        y = g.op("BatchNormalization", x, *parameters, epsilon=epsilon, momentum=momentum)
        return in_own_order(op, y), mean, variance
    op.warn("it is in training mode, so it uses each batch's statistics. For inference, use `edit --strip-training`.")
    count = g.scalar(x.dim(0) * x.size(2) * num_batches, x.dtype)
    if num_batches > 1:
        batch_mean = sums[0] / count
        batch_variance = sums[1] / count - batch_mean * batch_mean
    else:
        batch_mean, batch_variance = (moment.ravel() for moment in moments(x, [0, *range(2, x.rank)]))
    inverse_deviation = _inverse_deviation(batch_variance, epsilon)
    y = (x - per_channel(batch_mean, x, 1)) * per_channel(scale * inverse_deviation, x, 1) + per_channel(bias, x, 1)
    running_mean = mean * momentum + batch_mean * (1 - momentum)
    running_variance = variance * momentum + batch_variance * (count / (count - 1) * (1 - momentum))
    statistics = [running_mean, running_variance, batch_mean, inverse_deviation]
    if not isinstance(batch := x.dim(0), int) or batch == 0:
        # An empty batch leaves the running statistics alone.
        is_empty = g.scalar(batch).equal(0)
        kept = [mean, variance, *[g.constant(0, x.dtype)] * 2]
        statistics = [g.where(is_empty, old, new) for old, new in zip(kept, statistics, strict=True)]
    return in_own_order(op, y), *statistics


@rule("InstanceNorm")
def instance_norm(op: OpContext, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Sequence[Value]:
    x = channels_first(op, x)
    y = op.g.op("InstanceNormalization", x, scale.ravel(), bias.ravel(), epsilon=epsilon)
    mean, variance = (moment.flatten() for moment in moments(x, range(2, x.rank)))
    return in_own_order(op, y), mean, _inverse_deviation(variance, epsilon)


@rule("GroupNorm", ignores=["is_test"])
def group_norm(
    op: OpContext, x: Value, scale: Value, bias: Value, *, group: int = 32, epsilon: float = 1e-5
) -> Sequence[Value]:
    x = channels_first(op, x)
    y = normalize_groups(x, group, epsilon) * per_channel(scale, x, 1) + per_channel(bias, x, 1)
    mean, variance = (moment.flatten() for moment in moments(_in_groups(x, group), [2]))
    return in_own_order(op, y), mean, _inverse_deviation(variance, epsilon)


def normalize_groups(x: Value, count: int, epsilon: float) -> Value:
    ones, zeros = np.ones(count, x.dtype), np.zeros(count, x.dtype)
    return x.g.op("InstanceNormalization", _in_groups(x, count), ones, zeros, epsilon=epsilon).reshape_like(x)


def _in_groups(x: Value, count: int) -> Value:
    return x.reshape([x.dim(0), count, x.size(1) // count])


@rule("LayerNorm")
def layer_norm(
    op: OpContext, x: Value, *affine: Value, axis: int = 1, epsilon: float = 1e-5, elementwise_affine: bool = False
) -> Sequence[Value]:
    axis = x.axis(axis)
    dims = x.dims[axis:]
    parameters = [value.reshape(dims) for value in affine] if elementwise_affine else [op.g.full(dims, 1, x.dtype)]
    y = op.g.op("LayerNormalization", x, *parameters, axis=axis, epsilon=epsilon)
    mean, variance = (moment.squeeze(*range(axis + 1, x.rank)) for moment in moments(x, range(axis, x.rank)))
    return y, mean, op.g.op("Sqrt", variance + epsilon)


@rule("RMSNorm")
def rms_norm(op: OpContext, x: Value, scale: Value, bias: Value, *, axis: int = 1, eps: float = 0.0) -> Sequence[Value]:
    axis = x.axis(axis)
    factors = _inverse_deviation((x * x).reduce("Mean", range(axis, x.rank)), eps)
    return x * factors.with_rank(x.rank) * scale.reshape(x.dims[axis:]) + bias.reshape(x.dims[axis:]), factors


@rule("LRN")
def local_response_norm(
    op: OpContext, x: Value, *, size: int, alpha: float = 0.0, beta: float = 0.0, bias: float = 1.0
) -> Sequence[Value]:
    if size < 1 or size % 2 == 0:
        raise op.error(f"its size is {size}. Make it odd and positive.")
    g, x = op.g, channels_first(op, x)
    if not op.wants(1) and alpha > 0 and beta > 0:
        return [in_own_order(op, g.op("LRN", x, size=size, alpha=alpha, beta=beta, bias=bias))]
    pads = [size // 2, 0, 0] * 2
    nearby = g.op("AveragePool", (x * x).unsqueeze(1), kernel_shape=[size, 1, 1], pads=pads, count_include_pad=1)
    scale = nearby.squeeze(1) * alpha + bias
    return in_own_order(op, x * g.op("Pow", scale, -beta)), in_own_order(op, scale)


@rule("Normalize")
def unit_length(op: OpContext, x: Value, *, axis: int = -1) -> Value:
    return x / op.g.op("Max", x.reduce("L2", [axis], keepdims=True), 1e-12)


@rule("NormalizeL1", note="a vector of zeros stays zero, where Caffe2 is arbitrary")
def unit_sum(op: OpContext, x: Value, *, axis: int = -1) -> Value:
    norm = x.reduce("L1", [axis], keepdims=True)
    return x / op.g.where(norm.equal(0), 1, norm)


@rule("NormalizePlanarYUV")
def normalize_planes(op: OpContext, x: Value, mean: Value, deviation: Value) -> Value:
    return (x - per_channel(mean, x, 1)) / per_channel(deviation, x, 1)


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance, with the reduced axes kept."""
    mean = x.reduce("Mean", axes, keepdims=True)
    centred = x - mean
    return mean, (centred * centred).reduce("Mean", axes, keepdims=True)


def _inverse_deviation(variance: Value, epsilon: float) -> Value:
    return variance.g.op("Reciprocal", variance.g.op("Sqrt", variance + epsilon))
