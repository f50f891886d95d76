"""Arithmetic, comparisons, casts, copies and activations."""

import numpy as np

from cases import cases, single


@cases(*"Abs Ceil Cos Erf Exp Floor Relu Sigmoid Sin Softplus Softsign Sqr StopGradient Swish Tanh NanCheck".split())
@cases("NegateGradient")
def unary(draw, op_type):
    return single(op_type, [draw.floats(draw.shape(0), -4, 4)])


@cases("Log", "Reciprocal", "Rsqrt", "Sqrt")
def positive(draw, op_type):
    return single(op_type, [draw.floats(draw.shape(), 0.05, 9)])


@cases("Negative", "Sign", "Cube")
def numeric(draw, op_type):
    return single(op_type, [draw.array(draw.shape(), draw.number_type())])


@cases("Alias", "Copy", "CopyFromCPUInput", "EnsureCPUOutput", "CopyOnDeviceLike")
def copy(draw, op_type):
    return single(op_type, [draw.array(draw.shape(), draw.any_type())] * (2 if "Like" in op_type else 1))


@cases("Not")
def negation(draw, op_type):
    return single(op_type, [draw.array(draw.shape(), bool)])


FLOAT_ARGUMENTS = {
    "Elu": ["alpha"],
    "HardSigmoid": ["alpha", "beta"],
    "LeakyRelu": ["alpha"],
    "ReluN": ["n"],
    "Scale": ["scale"],
    "Selu": ["alpha", "scale"],
    "StumpFunc": ["threshold", "low_value", "high_value"],
    "ThresholdedRelu": ["alpha"],
}


@cases(*FLOAT_ARGUMENTS)
def with_numbers(draw, op_type):
    args = {name: draw.maybe(draw.float(1.1, 2)) for name in FLOAT_ARGUMENTS[op_type]}
    return single(op_type, [draw.floats(draw.shape(), -8, 8)], **args)


def broadcast_shapes(draw):
    """Two shapes and the arguments under which Caffe2 broadcasts them."""
    shape = draw.shape()
    if draw.flag():
        return [[draw.pick(size, size, 1) for size in shape[draw.int(0, start) :]] for start in (0, len(shape))], {}
    start = draw.int(0, len(shape) - 1)
    part = shape[start : draw.int(start + 1, len(shape))]
    return draw.pick(
        ([shape, part], {"broadcast": 1, "axis": start}),
        ([shape, [1, *part[1:]]], {"broadcast": 1, "axis": start}),
        ([shape, shape[start:]], {"broadcast": 1}),
        ([shape, [1] * draw.int(0, 5)], {"broadcast": 1}),
        ([[2, 3, 3, 3], [3]], {"broadcast": 1, "axis_str": "C", "order": draw.pick("NCHW", "NHWC")}),
    )


@cases(*"Add Sub Mul Div EQ NE LT LE GT GE And Or".split())
def binary(draw, op_type):
    dtype = bool if op_type in ("And", "Or") else draw.number_type()
    shapes, args = broadcast_shapes(draw)
    a, b = (draw.array(shape, dtype) for shape in shapes)
    return single(op_type, [a, np.where(b == 0, 3, b).astype(dtype) if op_type == "Div" else b], **args)


@cases("Pow")
def power(draw, op_type):
    (first, second), args = broadcast_shapes(draw)
    base = draw.floats(first, 0.1, 3)
    if draw.flag():
        return single(op_type, [base], exponent=draw.pick(2.0, -1.0, draw.float(-2, 3)))
    return single(op_type, [base, draw.floats(second if args else first)], **args)


@cases("Sum", "Mean", "Max", "Min")
def variadic(draw, op_type):
    shape, dtype = draw.shape(), draw.number_type() if op_type == "Sum" else np.float32
    return single(op_type, [draw.array(shape, dtype) for _ in range(draw.int(1, 4))])


@cases("WeightedSum")
def weighted(draw, op_type):
    shape = draw.shape()
    return single(op_type, [draw.floats(size) for _ in range(draw.int(1, 3)) for size in (shape, [1])])


@cases("Clip")
def clip(draw, op_type):
    return single(op_type, [draw.floats(draw.shape())], min=draw.maybe(-0.5), max=draw.maybe(draw.float(0, 1)))


@cases("ReplaceNaN")
def replace_nan(draw, op_type):
    x = draw.floats(draw.shape())
    return single(op_type, [np.where(x > 0, np.float32("nan"), x)], value=draw.maybe(2.5))


@cases("Where")
def where(draw, op_type):
    shape, dtype, by_rows = draw.shape(), draw.pick(draw.number_type(), bool), draw.flag()
    inputs = [draw.array(shape[:1] if by_rows else shape, bool), draw.array(shape, dtype), draw.array(shape, dtype)]
    return single(op_type, inputs, broadcast_on_rows=by_rows)


@cases("Cast")
def cast(draw, op_type):
    x = np.abs(draw.array(draw.shape(), draw.any_type()))
    return single(op_type, [x], to=draw.pick(1, 2, 5, 6, 7, 8, 9, 10, 13, "float", "int64"))


@cases("FloatToHalf")
def to_half(draw, op_type):
    clip = draw.flag()
    return single(op_type, [draw.floats(draw.shape()) * np.float32(1e5 if clip else 1)], clip=clip)


@cases("HalfToFloat")
def from_half(draw, op_type):
    return single(op_type, [draw.array(draw.shape(), np.float16)])


@cases("PRelu")
def parametric_relu(draw, op_type):
    shape, order = draw.shape(2), draw.pick("NCHW", "NHWC")
    slopes = draw.floats([draw.pick(1, shape[1 if order == "NCHW" else -1])])
    return single(op_type, [draw.floats(shape), slopes], order=order)


@cases("Gelu")
def gelu(draw, op_type):
    return single(op_type, [draw.floats(draw.shape())], fast_gelu=draw.flag())


@cases("Glu")
def glu(draw, op_type):
    shape = [2 * size for size in draw.shape(1, 3, 3)]
    return single(op_type, [draw.floats(shape)], dim=draw.maybe(draw.int(0, len(shape) - 1)))


@cases("Logit")
def logit(draw, op_type):
    return single(op_type, [draw.floats(draw.shape(), -0.1, 1.1)], eps=draw.maybe(draw.float(0.001, 0.2)))


@cases("Softmax", "Normalize", "NormalizeL1")
def along_an_axis(draw, op_type):
    shape = draw.shape(2)
    return single(op_type, [draw.floats(shape)], axis=draw.maybe(draw.int(-len(shape), len(shape) - 1)))


@cases("Dropout")
def dropout(draw, op_type):
    is_test = draw.flag()
    return single(op_type, [draw.floats(draw.shape())], 2 - is_test, is_test=is_test, ratio=0.4 * is_test)


@cases("Acos", "Asin", "Atan", "Cbrt", "Cosh", "EnsureDense", "Sinh", "Tan")
def unary_within_one(draw, op_type):
    return single(op_type, [draw.floats(draw.shape(0), -1, 1)])


@cases("Mish")
def mish(draw, op_type):
    return single(op_type, [draw.array(draw.shape(), draw.pick(np.float32, np.float64)) * draw.pick(1, 60)])


@cases("Log1p")
def near_zero(draw, op_type):
    shape = draw.shape(2)
    return single(op_type, [draw.floats(shape, -1, 2) * 10 ** draw.floats(shape, -4, 0)])._replace(rtol=1e-5, atol=0)


@cases("IsNaN")
def is_nan(draw, op_type):
    x = draw.array(draw.shape(), draw.pick(np.float32, np.float64))
    x[x > 0] = np.nan
    return single(op_type, [x])


@cases("Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bitwise(draw, op_type):
    dtype = bool if op_type == "Xor" else draw.pick(bool, np.int32, np.int64)
    shapes, args = broadcast_shapes(draw)
    return single(op_type, [draw.array(shape, dtype) for shape in shapes], **args)


@cases("SumReduceLike")
def undo_broadcast(draw, op_type):
    shapes, args = broadcast_shapes(draw)
    shapes = shapes if args else [shapes[0], shapes[0][1:]]
    dtype = draw.pick(np.float32, np.float32, np.float64)
    return single(op_type, [draw.array(shape, dtype) for shape in shapes], **args)


@cases("Mod")
def remainder(draw, op_type):
    dtype = draw.pick(np.int32, np.int64)
    largest = draw.pick(9, np.iinfo(dtype).max - 1)
    x, divisor = draw.integers(draw.shape(), -largest, largest, dtype), draw.pick(3, -4, 2**40 + 1, -1234567)
    return single(op_type, [x], divisor=divisor, sign_follow_divisor=draw.maybe(1))


@cases("SumRelu", "SumInt")
def sums(draw, op_type):
    shape, dtype = draw.shape(), np.int32 if op_type == "SumInt" else draw.number_type()
    return single(op_type, [draw.array(shape, dtype) for _ in range(draw.int(1, 3))])


@cases("ScaleBlobs")
def each_scaled(draw, op_type):
    count = draw.int(1, 3)
    return single(op_type, [draw.floats(draw.shape()) for _ in range(count)], count, scale=draw.maybe(1.7))


@cases("RowMul", "SquareRootDivide")
def by_rows(draw, op_type):
    x = draw.floats(draw.shape())
    dtype = np.float32 if op_type == "RowMul" else draw.pick(np.float32, np.int32, np.int64)
    return single(op_type, [x, draw.integers(len(x), 0, 3).astype(dtype)])


@cases("Conditional")
def choose_rows(draw, op_type):
    shape, dtype = draw.shape(), draw.any_type()
    return single(op_type, [draw.array(shape[:1], bool), draw.array(shape, dtype), draw.array(shape, dtype)])


@cases("ByteWeightDequant")
def byte_weights(draw, op_type):
    x = draw.integers(draw.shape(), 0, 255, np.uint8)
    return single(op_type, [x.ravel()], shape=x.shape, min=draw.maybe(-0.4), max=draw.maybe(1.3))


@cases("Add", "LT")
def axis_without_broadcast(draw, op_type):
    size = draw.int(2, 4)
    return single(op_type, [draw.floats([size, size]), draw.floats([size])], axis=0, order=draw.maybe("NHWC"))
