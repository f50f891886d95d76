"""PyTorch's functions of single elements."""

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.aten.calls import aten, called, floating, operand, promoted
from devplace.graph import Value

_OF_FLOATS = {
    name.lower(): name for name in "Acos Asin Atan Cos Erf Exp Gelu Log Reciprocal Sigmoid Sin Sqrt Tanh".split()
}
_OF_ANY_TYPE = {name.lower(): name for name in "Abs Ceil Floor Neg Relu Round Sign".split()}
_BINARY = {
    "mul": "Mul",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "maximum": "Max",
    "minimum": "Min",
}
_CASTS = {
    "_cast_Byte": np.uint8,
    "_cast_Char": np.int8,
    "_cast_Short": np.int16,
    "_cast_Int": np.int32,
    "_cast_Long": np.int64,
    "_cast_Half": np.float16,
    "_cast_Float": np.float32,
    "_cast_Double": np.float64,
}


@aten(*_OF_FLOATS)
def of_floats(op: OpContext, x: Value) -> Value:
    return op.g.op(_OF_FLOATS[called(op)], floating(x))


@aten(*_OF_ANY_TYPE)
def of_any_type(op: OpContext, x: Value) -> Value:
    return op.g.op(_OF_ANY_TYPE[called(op)], x)


@aten("rsqrt")
def reciprocal_root(op: OpContext, x: Value) -> Value:
    return op.g.op("Reciprocal", op.g.op("Sqrt", floating(x)))


@aten(*_BINARY)
def binary(op: OpContext, a: Value, b: Value | None = None) -> Value:
    return op.g.op(_BINARY[called(op)], *promoted(a, operand(op, b, "other")))


@aten("ne")
def not_equal(op: OpContext, a: Value, b: Value | None = None) -> Value:
    return ~op.g.op("Equal", *promoted(a, operand(op, b, "other")))


@aten("add", "sub", "rsub")
def scaled_sum(op: OpContext, a: Value, b: Value | None = None, *, alpha: float = 1.0) -> Value:
    a, b = promoted(a, operand(op, b, "other"))
    return b - a * alpha if called(op) == "rsub" else a - b * alpha if called(op) == "sub" else a + b * alpha


@aten("div")
def quotient(op: OpContext, a: Value, b: Value | None = None) -> Value:
    a, b = promoted(a, operand(op, b, "other"))
    if a.dtype.kind != "f":
        op.warn("it divides integers into floats, as PyTorch does from 1.7 on. Earlier releases rounded toward zero.")
    return floating(a) / floating(b)


@aten("pow")
def power(op: OpContext, x: Value, exponent: Value | None = None) -> Value:
    return op.g.op("Pow", *promoted(x, operand(op, exponent, "exponent")))


@aten("fmod", "remainder")
def remainder(op: OpContext, a: Value, b: Value | None = None) -> Value:
    a, b = promoted(a, operand(op, b, "other"))
    rest = op.g.op("Mod", a, b, fmod=1) if a.dtype.kind == "f" else a - a // b * b
    return rest if called(op) == "fmod" else op.g.where(rest * op.g.op("Sign", b) < 0, rest + b, rest)


@aten("__and__", "__or__", "__xor__")
def bitwise(op: OpContext, a: Value, b: Value | None = None) -> Value:
    a, b = promoted(a, operand(op, b, "other"))
    name = called(op).strip("_").title()
    return op.g.op(name if a.dtype.kind == "b" else f"Bitwise{name}", a, b)


@aten("clamp", "clamp_min", "clamp_max")
def clamp(op: OpContext, x: Value, *given: Value) -> Value:
    names = ["min", "max"] if called(op) == "clamp" else [called(op).removeprefix("clamp_")]
    bounds = dict(zip(names, given, strict=False))
    for name in names:
        if name in bounds or op.has(name):
            x = op.g.op("Max" if name == "min" else "Min", *promoted(x, operand(op, bounds.get(name), name)))
    return x


@aten("where", "_s_where")
def where(op: OpContext, condition: Value, chosen: Value, otherwise: Value) -> Value:
    return op.g.where(condition.cast(np.bool_), chosen, otherwise)


@aten("masked_fill")
def masked_fill(op: OpContext, x: Value, mask: Value, value: Value | None = None) -> Value:
    return op.g.where(mask.cast(np.bool_), operand(op, value, "value").cast(x.dtype), x)


@aten(*_CASTS, ignores=["non_blocking"])
def cast(op: OpContext, x: Value) -> Value:
    return x.cast(_CASTS[called(op)])


@aten("type_as")
def cast_like(op: OpContext, x: Value, other: Value) -> Value:
    return x.cast(other.dtype)
