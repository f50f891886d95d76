"""Int8 pooling of windows and of regions."""

import math
from dataclasses import replace

import numpy as np

from devplace.export.context import OpContext, Quantized
from devplace.export.operators.common.windows import read_window, resolve_padding
from devplace.export.operators.detection.boxes import UPRIGHT, check_columns
from devplace.export.operators.detection.roi_align import Alignment, BinSamples
from devplace.export.operators.int8.rounding import round_once, round_twice
from devplace.export.operators.int8.scales import (
    HIGHEST,
    Int8Target,
    at_least,
    centred,
    is_qdq,
    planar,
    real_values,
    rearranged,
)
from devplace.export.operators.pooling import is_global, pool
from devplace.export.rules import rule
from devplace.graph import Value

_LARGEST_EXACT_WINDOW = 4096
_MULTIPLIER_BITS = 31


@rule("Int8MaxPool", "Int8MaxPoolRelu", ignores=["group"])
def max_pool(op: OpContext, x: Quantized) -> Quantized:
    planes = planar(op, x).integers
    if is_global(op):
        y = planes.reduce("Max", [2, 3], keepdims=True)
    else:
        _, window = resolve_padding(op, planes, read_window(op, planes))
        if any(pad >= kernel for pad, kernel in zip(window.pads, window.kernel * 2, strict=True)):
            raise op.error("a window may lie wholly outside its input. Fix the image size with `inputs=`, or pad less.")
        y = pool(op, planes, "Max")
    return rearranged(op, x, at_least(y, x.zero_point if op.type.endswith("Relu") else 0).move_axis(1, -1))


@rule("Int8AveragePool", "Int8AveragePoolRelu", ignores=["count_include_pad", "group"])
def average_pool(op: OpContext, x: Quantized) -> Quantized:
    """The pads always count."""
    g, target, x = op.g, Int8Target.of(op), planar(op, x)
    if is_qdq(op):
        return target.holding(target.quantize(pool(op, real_values(x), "Average", count_pads=True)).move_axis(1, -1))
    if is_global(op):
        size, sums = x.integers.size(2), centred(x).cast(np.float64).sum([2, 3], keepdims=True)
    else:
        size = math.prod(read_window(op, x.integers).kernel)
        if size > _LARGEST_EXACT_WINDOW:
            raise op.error("its kernel is too large for exact sums. Use global_pooling, or `int8='qdq'`.")
        sums = g.op("Round", pool(op, centred(x), "Average", count_pads=True) * size).cast(np.float64)
    factor = x.scale / (g.scalar(size, np.float32) * target.scale)
    return target.holding(round_once(sums * factor.cast(np.float64), target).move_axis(1, -1))


@rule("Int8RoIAlign")
def roi_align(op: OpContext, x: Quantized, rois: Value) -> Quantized:
    g, target, alignment, planes = op.g, Int8Target.of(op), Alignment.of(op), planar(op, x)
    check_columns(op, rois, UPRIGHT, UPRIGHT + 1)
    if is_qdq(op):
        # In Caffe2, a sample outside the image is the integer 0, and not the zero point.
        pooled = alignment.natively(real_values(replace(planes, zero_point=0)), rois) - x.zero_point * x.scale
        return target.holding(target.quantize(pooled).move_axis(1, -1))
    powers_of_two = g.constant(0.5 ** np.arange(2 * _MULTIPLIER_BITS))

    def mean(samples: BinSamples) -> Value:
        weights = g.op("Round", samples.weights * HIGHEST).cast(np.uint8)
        count = samples.per_bin.cast(np.float64)
        sums = g.op("MatMulInteger", weights, samples.pixels).cast(np.float64) - count * (x.zero_point * HIGHEST)
        factor = x.scale / (g.op("Max", count, 1) * (target.scale * HIGHEST))
        last_bit = g.where(powers_of_two > factor, powers_of_two, 1).reduce("Min")
        unit = last_bit / 2**_MULTIPLIER_BITS
        return round_twice(sums * (g.op("Round", factor / unit) * unit), last_bit, target)

    return target.holding(alignment.in_turns(x.integers, rois, UPRIGHT, mean))
