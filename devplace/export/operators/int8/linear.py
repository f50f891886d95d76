"""Int8 convolutions and matrix products."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from devplace.export.context import OpContext, Quantized
from devplace.export.operators.common.layout import per_channel
from devplace.export.operators.convolution import convolve, convolve_transposed
from devplace.export.operators.int8.rounding import requantize
from devplace.export.operators.int8.scales import HIGHEST, Int8Target, centred, is_qdq, planar, real_values
from devplace.export.rules import rule
from devplace.graph import Value
from devplace.tensors import Array

_Convolve = Callable[[OpContext, Value, Value, Value | None, int], Value]

_EXACT_IN_FLOAT32 = 2**24


@rule("Int8Conv", "Int8ConvRelu")
def convolution(op: OpContext, x: Quantized, w: Quantized, b: Quantized, *, group: int = 1) -> Quantized:
    return _convolve(op, convolve, planar(op, x), planar(op, w), b, group, summed_axis=1)


@rule("Int8ConvTranspose")
def transposed_convolution(op: OpContext, x: Quantized, w: Quantized, b: Quantized, *, group: int = 1) -> Quantized:
    if group != 1:
        raise op.error("Caffe2 has no groups in it. Remove that argument.")
    return _convolve(op, convolve_transposed, planar(op, x), planar(op, w), b, group, summed_axis=0)


@rule("Int8FC")
def fully_connected(
    op: OpContext, x: Quantized, w: Quantized, b: Quantized, *, axis: int = 1, axis_w: int = 1
) -> Quantized:
    if (axis, axis_w) != (1, 1):
        op.warn("its axis and axis_w are ignored, as Caffe2 ignores them.")
    g, target = op.g, Int8Target.of(op)
    rows, weights = replace(x, integers=x.integers.flatten()), replace(w, integers=w.integers.flatten().transpose())
    bias = _bias(op, x, w, b)
    if is_qdq(op):
        return target.holding(target.quantize(g.op("Gemm", real_values(rows), real_values(weights), real_values(bias))))
    sums = g.op("MatMulInteger", rows.integers, weights.integers, np.uint8(x.zero_point), np.uint8(w.zero_point))
    return target.holding(requantize(op, (sums + bias.integers).cast(np.float64), x, w, target))


def _bias(op: OpContext, x: Quantized, w: Quantized, b: Quantized) -> Quantized:
    """Caffe2 adds the integers to the sums, whatever scale they state."""
    if [blob.integers.dtype.name for blob in (x, w, b)] != ["uint8", "uint8", "int32"]:
        raise op.error("its weight must come from an Int8GivenTensorFill, and its bias from an Int8GivenIntTensorFill.")
    return Quantized(b.integers.ravel(), float(np.float32(x.scale) * np.float32(w.scale)), 0)


def _convolve(
    op: OpContext, apply: _Convolve, x: Quantized, w: Quantized, b: Quantized, group: int, summed_axis: int
) -> Quantized:
    target, b = Int8Target.of(op), _bias(op, x, w, b)
    if is_qdq(op):
        y = target.quantize(apply(op, real_values(x), real_values(w), real_values(b), group))
    else:
        y = requantize(op, _exact_sums(op, apply, x, w, b.integers, group, summed_axis), x, w, target)
    return target.holding(y.move_axis(1, -1))


def _exact_sums(
    op: OpContext, apply: _Convolve, x: Quantized, w: Quantized, bias: Value, group: int, summed_axis: int
) -> Value:
    """By float32 convolutions, which ONNX Runtime has far better kernels for. Small enough sums are exact."""
    inputs, weights = centred(x), centred(w)
    reach = _reach(op, x, w, summed_axis)
    largest_bias = math.inf if bias.constant is None else np.abs(bias.constant.astype(np.int64))
    if np.all(reach.sum(1).max(0) + largest_bias < _EXACT_IN_FLOAT32):
        return apply(op, inputs, weights, bias.cast(np.float32), group).cast(np.float64)

    channels = reach.shape[1]
    op.g.refine(inputs, [None, group * channels, None, None])
    parts = []
    for start, stop in _channel_runs(op, reach):
        chosen = np.arange(group * channels, dtype=np.int64).reshape(group, channels)[:, start:stop].ravel()
        part = apply(op, inputs.gather(chosen, 1), weights.slice(summed_axis, start, stop), None, group)
        parts.append(part.cast(np.float64))
    return functools.reduce(operator.add, parts) + per_channel(bias.cast(np.float64), inputs, 1)


def _reach(op: OpContext, x: Quantized, w: Quantized, summed_axis: int) -> Array:
    """How far up and how far down each input channel can move each output's sum: 2 by inputs by outputs."""
    shape = [op.known(size, "the shape of its weight") for size in w.integers.shape]
    if w.integers.constant is None:
        return np.full([2, shape[summed_axis], shape[1 - summed_axis]], HIGHEST * HIGHEST * math.prod(shape[2:]))
    weights = w.integers.constant.astype(np.int16) - np.int16(w.zero_point)
    positive, negative = (np.maximum(signed, 0).sum((2, 3), np.int64) for signed in (weights, -weights))
    above, below = HIGHEST - x.zero_point, x.zero_point
    reach = np.stack([positive * above + negative * below, positive * below + negative * above])
    return np.moveaxis(reach, 1 + summed_axis, 1)


def _channel_runs(op: OpContext, reach: Array) -> list[tuple[int, int]]:
    """The fewest runs of input channels whose sums float32 holds exactly."""
    runs, start = [], 0
    while start < reach.shape[1]:
        length = int(np.sum(reach[:, start:].cumsum(1).max((0, 2)) < _EXACT_IN_FLOAT32))
        if not length:
            raise op.error("its kernel is too large for exact sums. Use `int8='qdq'`.")
        runs.append((start, start + length))
        start += length
    return runs
