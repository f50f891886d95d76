"""Fills in a predict net, and those whose shape comes from another blob. The init net's others are weights."""

from dataclasses import replace

import numpy as np

from devplace.export.context import OpContext, Quantized
from devplace.export.rules import rule
from devplace.graph import Value
from devplace.net import Op
from devplace.net.fills import evaluate_fill, is_quantized

_GIVEN = ("", "Bool", "ByteStringToUInt8", "Double", "Int", "Int16", "Int64")
_SHAPE_ARGUMENTS = ("shape", "extra_shape", "input_as_shape")
_RANDOM_NOTE = "draws anew on each run, from ONNX Runtime's generator"


def fill_shape(op: OpContext, like: Value | None) -> Value:
    """The shape that a fill makes, as an int64 vector."""
    shape, extra, is_shape = op.args("shape", int), op.args("extra_shape", int), op.arg("input_as_shape", bool, False)
    if like is None:
        return op.g.sizes(shape)
    sizes = like.cast(np.int64) if is_shape else op.g.op("Shape", like)
    return op.g.concat([sizes, extra]) if extra else sizes


def _with_shape(op: OpContext, shape: list[int]) -> Op:
    """The fill alone, with no inputs."""
    op.handled.update(("value", "values", "dtype", "Y_scale", "Y_zero_point"))
    alone = replace(op.source, type=op.type, inputs=())
    return alone.with_args(**{**dict.fromkeys(_SHAPE_ARGUMENTS), "shape": shape})


@rule(*(f"GivenTensor{kind}Fill" for kind in _GIVEN), "Int8GivenTensorFill", "Int8GivenIntTensorFill")
def given_fill(op: OpContext, like: Value | None = None) -> Value | Quantized:
    shape = op.constant(fill_shape(op, like), "the shape of its input")
    array = evaluate_fill(fill := _with_shape(op, shape.tolist()))
    if array.dtype.kind == "O":
        raise op.error("it makes strings, which are not supported. Choose outputs that do not need it.")
    value = op.g.constant(array, name=op.source.outputs[0])
    if is_quantized(fill):
        return Quantized(value, op.arg("Y_scale", float, 1.0), op.arg("Y_zero_point", int, 0))
    return value


@rule("ConstantFill", "Float16ConstantFill")
def constant_fill(op: OpContext, like: Value | None = None, given: Value | None = None) -> Value:
    shape, value = fill_shape(op, like), evaluate_fill(_with_shape(op, []))
    if value.dtype.kind == "O":
        raise op.error("it makes strings, which are not supported. Choose outputs that do not need it.")
    if given is None:
        return op.g.full(shape, value.item(), value.dtype)
    return op.g.op("Expand", op.g.scalar(given, value.dtype), shape)


@rule("UniformFill", note=_RANDOM_NOTE)
def uniform_fill(op: OpContext, like: Value | None = None, *bounds: Value, min: float = 0.0, max: float = 1.0) -> Value:
    zeros = op.g.full(fill_shape(op, like), 0, np.float32)
    if not bounds:
        return op.g.op("RandomUniformLike", zeros, low=min, high=max)
    low, high = (bound.reshape([]) for bound in bounds)
    return op.g.op("RandomUniformLike", zeros) * (high - low) + low


@rule("GaussianFill", note=_RANDOM_NOTE)
def gaussian_fill(op: OpContext, like: Value | None = None, *, mean: float = 0.0, std: float = 1.0) -> Value:
    return op.g.op("RandomNormalLike", op.g.full(fill_shape(op, like), 0, np.float32), mean=mean, scale=std)


@rule("UniformIntFill", note=_RANDOM_NOTE)
def integer_fill(op: OpContext, like: Value | None = None, *bounds: Value, min: int = 0, max: int = 1) -> Value:
    g = op.g
    low, high = (g.scalar(bound, np.float64) for bound in bounds or (min, max))
    shares = g.op("RandomUniformLike", g.full(fill_shape(op, like), 0, np.float64))
    return g.op("Min", g.op("Floor", shares * (high - low + 1)) + low, high).cast(np.int32)


@rule("XavierFill", "MSRAFill", note=_RANDOM_NOTE)
def fan_scaled_fill(op: OpContext, like: Value | None = None) -> Value:
    g, shape = op.g, fill_shape(op, like)
    zeros, size = g.full(shape, 0, np.float32), shape.reduce("Prod").cast(np.float32)
    if op.type == "XavierFill":
        bound = g.op("Sqrt", shape.gather(0).cast(np.float32) * 3 / size)
        return g.op("RandomUniformLike", zeros, low=-1.0, high=1.0) * bound
    return g.op("RandomNormalLike", zeros) * g.op("Sqrt", shape.gather(1).cast(np.float32) * 2 / size)


@rule("RangeFill")
def counting_fill(op: OpContext, like: Value | None = None) -> Value:
    return _flat_places(fill_shape(op, like)).cast(np.float32)


@rule("DiagonalFill")
def diagonal_fill(op: OpContext, like: Value | None = None) -> Value:
    g, shape = op.g, fill_shape(op, like)
    value = evaluate_fill(replace(_with_shape(op, []), type="ConstantFill"))
    # Caffe2 steps through the flat tensor, so the diagonal of a tall matrix starts again below.
    step = g.scalar(1)
    for axis in range(1, op.known(shape.dim(0), "the rank of its result")):
        step = step * shape.gather(axis) + 1
    return g.constant(np.stack([np.zeros_like(value), value])).gather(
        (_flat_places(shape) % step).equal(0).cast(np.int64)
    )


def _flat_places(shape: Value) -> Value:
    return shape.g.op("Reshape", shape.g.range(shape.reduce("Prod")), shape, allowzero=1)


@rule("Range")
def counted_range(op: OpContext, first: Value, stop: Value | None = None, step: Value | None = None) -> Value:
    g, dtype = op.g, first.dtype
    start, stop = (0, first) if stop is None else (first, stop)
    return g.op("Range", *(g.scalar(bound, dtype) for bound in (start, stop, 1 if step is None else step)))
