"""QNNPACK's fixed-point rounding. Its products have at most 53 bits, so float64 holds them exactly."""

import math

import numpy as np

from devplace.export.context import OpContext, Quantized
from devplace.export.operators.int8.scales import HIGHEST, Int8Target
from devplace.graph import Value

# Below the last bit of any product that is rounded here, and above the last bit of a float64 under 512.
_TIE_BREAK = 2.0**-43


def round_once(steps: Value, target: Int8Target) -> Value:
    """The integers nearest to float64 `steps` from the zero point. Halves go away from it."""
    return _round(steps, steps.g.constant(_TIE_BREAK, np.float64), target)


def round_twice(steps: Value, last_bit: Value, target: Int8Target) -> Value:
    """The same after first rounding to multiples of `last_bit`, a power of two, with halves going up.

    Together, the two roundings move each threshold toward the zero point by half of `last_bit`.
    """
    return _round(steps, steps.g.where(last_bit < 1, last_bit * 0.5, 0), target)


def requantize(op: OpContext, sums: Value, x: Quantized, w: Quantized, target: Int8Target) -> Value:
    """The result of a convolution or a matrix product, from its float64 sums of products of integers."""
    factor = float(np.float32(x.scale) * np.float32(w.scale) / np.float32(target.scale))
    if not 0 < factor < 1:
        raise op.error("Caffe2 needs its Y_scale to exceed the product of its inputs' scales. Use `int8='qdq'`.")
    last_bit = 2.0 ** math.frexp(factor)[1]
    return round_twice(sums * factor, op.g.constant(last_bit, np.float64), target)


def _round(steps: Value, nudge: Value, target: Int8Target) -> Value:
    """Round to nearest, after moving away from zero by `nudge`. The cast does it, by truncating."""
    g, offset = steps.g, target.zero_point + 0.5
    if target.lowest == target.zero_point:
        shifted = steps + (nudge + offset)
    else:
        shifted = steps + g.op("Clip", steps, -nudge, nudge) + offset
    return g.op("Clip", shifted, target.lowest, HIGHEST).cast(np.uint8)
