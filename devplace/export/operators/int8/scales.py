"""The scale and zero point of an operator's result, and the ways into and out of Int8."""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from devplace.errors import DevplaceWarning
from devplace.export.context import OpContext, Quantized
from devplace.export.operators.common.layout import is_channels_last
from devplace.export.rules import rule
from devplace.graph import Value

HIGHEST = 255

_DRIFT = "the qdq form rounds differently from Caffe2, so Int8 values may drift. Leave `int8=` out for exact ones."


class Int8Target(NamedTuple):
    """What an operator's result is to be."""

    scale: float
    zero_point: int
    lowest: int
    """The zero point if the operator ends in a Relu, and else 0."""

    @classmethod
    def of(cls, op: OpContext) -> "Int8Target":
        scale, zero_point = op.arg("Y_scale", float, 1.0), op.arg("Y_zero_point", int, 0)
        if not 0 < scale < math.inf or not 0 <= zero_point <= HIGHEST:
            raise op.error(f"its Y_scale must be positive, and its Y_zero_point from 0 to {HIGHEST}. Correct the net.")
        has_relu = op.type.endswith("Relu") and op.type != "Int8LeakyRelu"
        return cls(scale, zero_point, zero_point if has_relu else 0)

    def holding(self, integers: Value) -> Quantized:
        return Quantized(integers, self.scale, self.zero_point)

    def quantize(self, real: Value) -> Value:
        """The integers, in the QDQ form. Its Relu comes last, as a runtime fuses nothing across one."""
        integers = real.g.op("QuantizeLinear", real, np.float32(self.scale), np.uint8(self.zero_point))
        return at_least(integers, self.lowest)


def is_qdq(op: OpContext) -> bool:
    """Whether to write the QDQ form. Ask only where its result can differ from Caffe2's."""
    if op.options.int8 == "qdq":
        warnings.warn(_DRIFT, DevplaceWarning, stacklevel=1)
    return op.options.int8 == "qdq"


def real_values(x: Quantized) -> Value:
    """In the QDQ form."""
    integers = x.integers
    return integers.g.op("DequantizeLinear", integers, np.float32(x.scale), np.array(x.zero_point, integers.dtype))


def centred(x: Quantized) -> Value:
    """The integers less the zero point, as float32."""
    return x.integers.cast(np.float32) - x.zero_point


def at_least(integers: Value, lowest: int) -> Value:
    return integers.g.op("Clip", integers, lowest) if lowest else integers


def planar(op: OpContext, x: Quantized) -> Quantized:
    """An image or a kernel of the operator, with the channels first."""
    if not is_channels_last(op, "NHWC") or x.integers.rank != 4:
        raise op.error("Caffe2 has it only for 4-D tensors in NHWC order. Correct the net.")
    return replace(x, integers=x.integers.move_axis(-1, 1))


def rearranged(op: OpContext, x: Quantized, integers: Value) -> Quantized:
    """The result of an operator that cannot change the scale of `x`."""
    stated = np.float32(op.arg("Y_scale", float, x.scale)), op.arg("Y_zero_point", int, x.zero_point)
    if stated != (np.float32(x.scale), x.zero_point):
        raise op.error(
            f"it cannot change the scale {x.scale:g} and zero point {x.zero_point} of its input. "
            "Make Y_scale and Y_zero_point the same."
        )
    return replace(x, integers=integers)


@rule("Int8Quantize")
def quantize(op: OpContext, x: Value) -> Quantized:
    g, target = op.g, Int8Target.of(op)
    if op.options.int8 == "qdq" and x.constant is None:
        return target.holding(target.quantize(x))
    # No QuantizeLinear here: a runtime would take it as leave to compute what comes before it in integers.
    steps = g.op("Round", x / target.scale) + target.zero_point
    return target.holding(g.op("Clip", steps, 0, HIGHEST).cast(np.uint8))


@rule("Int8Dequantize", ignores=["Y_scale", "Y_zero_point"])
def dequantize(op: OpContext, x: Quantized) -> Value:
    # No DequantizeLinear in either form: ONNX Runtime aborts when it moves one past a Transpose that an If reads.
    return centred(x) * x.scale
