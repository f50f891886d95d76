"""Arithmetic, comparisons, casts and copies."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from devplace.export.context import Absent, OpContext, Quantized, Workspace
from devplace.export.rules import rule
from devplace.graph import Value, metadata
from devplace.net.copies import COPY_OPS
from devplace.net.dtypes import dtype_of

_HOST_COPIES = ("Alias", "Copy", "CopyFromCPUInput", "EnsureCPUOutput", "EnsureDense")
_BINARY = {
    "Add": "Add",
    "Sub": "Sub",
    "Mul": "Mul",
    "Div": "Div",
    "And": "And",
    "Or": "Or",
    "Xor": "Xor",
    "EQ": "Equal",
    "LT": "Less",
    "LE": "LessOrEqual",
    "GT": "Greater",
    "GE": "GreaterOrEqual",
}


def aligned(op: OpContext, a: Value, b: Value) -> Value:
    """`b`, shaped so that NumPy's broadcasting against `a` does what the operator's `broadcast` and `axis` ask."""
    if op.arg("broadcast", bool, False):
        return aligned_at_axis(op, a, b)
    op.handled.update(("axis_str", "order"))
    if op.arg("axis", int, -1) != -1 or op.arg("axis_str", str, ""):
        op.warn("its axis is ignored, as Caffe2 ignores it without broadcast=1.")
    return b


def aligned_at_axis(op: OpContext, a: Value, b: Value) -> Value:
    """The same with `broadcast` taken as set."""
    axis, axis_name, order = op.arg("axis", int, -1), op.arg("axis_str", str, ""), op.arg("order", str, "NCHW")
    if b.rank > a.rank:
        return b.reshape([])
    if all(size == 1 for size in b.shape):
        return b
    if axis == -1 and axis_name:
        axis = order.index(axis_name)
    start = a.rank - b.rank if axis == -1 else axis
    sizes = zip(a.shape[start:], b.shape, strict=False)
    fits = all(own == other or other == 1 or isinstance(own, str) or isinstance(other, str) for own, other in sizes)
    if start < 0 or not fits or any(size != 1 for size in b.shape[a.rank - start :]):
        raise op.error(f"{b.spec} does not fit {a.spec} from axis {start}. Check the weights and `inputs=`.")
    if start + b.rank > a.rank:
        return b.reshape(b.dims[: a.rank - start])
    return b.with_rank(a.rank - start)


@rule(*_BINARY)
def binary(op: OpContext, a: Value, b: Value) -> Value:
    return op.g.op(_BINARY[op.type], a, aligned(op, a, b))


@rule("NE")
def not_equal(op: OpContext, a: Value, b: Value) -> Value:
    return ~a.equal(aligned(op, a, b))


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bitwise(op: OpContext, a: Value, b: Value) -> Value:
    return op.g.op(op.type.removeprefix("Bitwise") if a.dtype.kind == "b" else op.type, a, aligned(op, a, b))


@rule("Mod")
def remainder(op: OpContext, x: Value, *, divisor: int, sign_follow_divisor: bool = False) -> Value:
    if not divisor:
        raise op.error("its divisor is 0. Correct the net.")
    wide = x.cast(np.int64)
    # ONNX Runtime takes C's remainder in floating point, which loses the low bits of large numbers.
    return (wide % divisor if sign_follow_divisor else wide - wide // divisor * divisor).cast(x.dtype)


@rule("Pow")
def power(op: OpContext, x: Value, y: Value | None = None) -> Value:
    return op.g.op("Pow", x, np.array(op.arg("exponent", float), x.dtype) if y is None else aligned(op, x, y))


@rule("Sum", "SumInt")
def total(op: OpContext, first: Value, *rest: Value) -> Value:
    # A chain of Adds, as ONNX Runtime's Sum lacks the integers and is not fused into convolutions.
    return functools.reduce(operator.add, rest, first)


@rule("SumRelu")
def rectified_total(op: OpContext, first: Value, *rest: Value) -> Value:
    y = total(op, first, *rest)
    return op.g.op("Relu", y) if y.dtype == np.float32 else op.g.op("Max", y, 0)


@rule("Mean")
def mean(op: OpContext, first: Value, *rest: Value) -> Value:
    return total(op, first, *rest) / (1 + len(rest))


@rule("WeightedSum", ignores=["grad_on_w"])
def weighted_sum(op: OpContext, *pairs: Value) -> Value:
    terms = [x * weight.reshape([]) for x, weight in zip(pairs[::2], pairs[1::2], strict=True)]
    return total(op, *terms)


@rule("Scale")
def scaled(op: OpContext, x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@rule("ScaleBlobs")
def each_scaled(op: OpContext, *inputs: Value, scale: float = 1.0) -> Sequence[Value]:
    return [x * scale for x in inputs]


@rule("RowMul")
def scaled_rows(op: OpContext, x: Value, factors: Value) -> Value:
    return x * factors.ravel().with_rank(x.rank)


@rule("SquareRootDivide")
def rows_over_roots(op: OpContext, x: Value, divisors: Value) -> Value:
    divisors = divisors.cast(x.dtype)
    return scaled_rows(op, x, reciprocal_root(op, op.g.where(divisors.equal(0), 1, divisors)))


@rule("Cube")
def cube(op: OpContext, x: Value) -> Value:
    return x * x * x


@rule("Cbrt")
def cube_root(op: OpContext, x: Value) -> Value:
    return op.g.op("Sign", x) * op.g.op("Pow", op.g.op("Abs", x), np.array(1 / 3, x.dtype))


@rule("Log1p")
def log_of_one_plus(op: OpContext, x: Value) -> Value:
    # Adding 1 would round away most of a small number, so those take the series.
    return op.g.where(op.g.op("Abs", x) < 0.02, x * (1 - x * (0.5 - x / 3)), op.g.op("Log", x + 1))


@rule("Sqr")
def square(op: OpContext, x: Value) -> Value:
    return x * x


@rule("Rsqrt")
def reciprocal_root(op: OpContext, x: Value) -> Value:
    return op.g.op("Reciprocal", op.g.op("Sqrt", x))


@rule("Clip")
def clip(op: OpContext, x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return op.g.op("Clip", x, min, max)


@rule("IsNaN")
def is_nan(op: OpContext, x: Value) -> Value:
    return op.g.op("IsNaN", x).cast(np.uint8)


@rule("ReplaceNaN")
def replace_nan(op: OpContext, x: Value, *, value: float = 0.0) -> Value:
    return op.g.where(op.g.op("IsNaN", x), value, x)


@rule("Where")
def where(op: OpContext, condition: Value, a: Value, b: Value, *, broadcast_on_rows: bool = False) -> Value:
    return op.g.where(condition.with_rank(a.rank) if broadcast_on_rows else condition, a, b)


@rule("Conditional")
def choose_rows(op: OpContext, condition: Value, a: Value, b: Value) -> Value:
    return where(op, condition, a, b, broadcast_on_rows=True)


@rule("ByteWeightDequant")
def byte_weights(op: OpContext, x: Value, *, shape: Sequence[int], min: float = -3.0, max: float = 3.0) -> Value:
    if x.dtype != np.uint8:
        raise op.error(f"its input is {x.spec}. Make it uint8, with GivenTensorByteStringToUInt8Fill.")
    return x.reshape(shape).cast(np.float32) * ((max - min) / 255) + min


@rule("Cast", ignores=["from_type"])
def cast(op: OpContext, x: Value) -> Value:
    dtype = dtype_of(op.source.args["to"] if op.has("to") else "FLOAT")
    if dtype.kind == "O":
        raise op.error("it makes strings, which are not supported. Choose outputs that do not need it.")
    return x.cast(dtype)


@rule("FloatToHalf")
def float_to_half(op: OpContext, x: Value, *, clip: bool = False) -> Value:
    largest = float(np.finfo(np.float16).max)
    return (op.g.op("Clip", x, -largest, largest) if clip else x).cast(np.float16)


@rule("HalfToFloat")
def half_to_float(op: OpContext, x: Value) -> Value:
    return x.cast(np.float32)


@rule(*_HOST_COPIES)
@rule(*sorted(COPY_OPS.difference(_HOST_COPIES)), note="a copy between devices, which ONNX Runtime makes by itself")
def copy(op: OpContext, x: Value | Quantized) -> Value | Quantized:
    return x


@rule("CopyOnDeviceLike")
def first_input(op: OpContext, x: Value, *others: Value) -> Value:
    return x


@rule("NanCheck", note="passes its input on unchecked")
def unchecked(op: OpContext, x: Value, *others: Value) -> Value:
    op.warn("its check is left out, so a NaN does not stop the ONNX model.")
    return x


@rule("Free", nested=True)
def free(op: OpContext) -> Workspace:
    return {blob: Absent(f"{op.source} frees {blob!r}. Remove it, or choose another blob.") for blob in op.wanted}


@rule("StopGradient")
def stop_gradient(op: OpContext, x: Value) -> Value:
    with op.g.annotated({metadata.STOP_GRADIENT: "1"}):
        return op.g.op("Identity", x)


@rule("NegateGradient")
def negate_gradient(op: OpContext, x: Value) -> Value:
    if x.dtype.kind != "f":
        return x
    # The value is x and the slope is -1, whichever tool goes on to rewrite the graph.
    fixed = stop_gradient(op, x)
    return op.g.where(op.g.op("IsInf", fixed), fixed, fixed - (x - fixed))
