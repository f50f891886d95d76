"""The ATen operator: it names a PyTorch function, whose tensors are its inputs and whose scalars are its arguments."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from devplace.errors import suggestion
from devplace.export.context import Blob, OpContext
from devplace.export.rules import Function, Rule, rule
from devplace.graph import Value
from devplace.tensors import DType

FUNCTIONS: dict[str, Rule] = {}

_KINDS_BY_PRIORITY = {"b": 0, "u": 1, "i": 1, "f": 2}


def aten(*names: str, ignores: Collection[str] = ()) -> Callable[[Function], Function]:
    """Like `rule`, for PyTorch functions. A function's overloads are its optional parameters."""

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, Rule(function, ignores=ignores)))
        return function

    return register


@rule("ATen", note="the PyTorch functions that the page on operators lists")
def call_pytorch(op: OpContext, *inputs: Value, operator: str) -> Mapping[str, Blob]:
    remedy = "Export the model from PyTorch to ONNX, or choose outputs before it with `outputs=`."
    if (function := FUNCTIONS.get(operator)) is None:
        hint = suggestion(operator, FUNCTIONS)
        raise op.error(f"it calls PyTorch's {operator!r}, which is not supported.{hint} {remedy}")
    results = function.apply(op, inputs)
    op.handled.update(function.ignores)
    # Unlike other operators, ATen ignores no argument: their names choose the overload.
    if unread := [name for name in op.source.args if name not in op.handled]:
        raise op.error(f"it calls PyTorch's {operator!r} with {unread[0]!r}, which is not supported. {remedy}")
    return results


def called(op: OpContext) -> str:
    return op.arg("operator", str)


def operand(op: OpContext, tensor: Value | None, name: str) -> Value:
    """What one overload takes as a tensor, and another as the argument `name`."""
    if tensor is not None:
        return tensor
    is_whole = op.has(name) and isinstance(op.source.args[name], int)
    return op.g.constant(op.arg(name, int), np.int64) if is_whole else op.g.constant(op.arg(name, float), np.float32)


def promoted(a: Value, b: Value) -> tuple[Value, Value]:
    """Both in PyTorch's common type: floats win over integers, and among its kind a scalar yields to a tensor."""

    def priority(value: Value) -> tuple[int, bool]:
        return _KINDS_BY_PRIORITY[value.dtype.kind], value.known_shape != ()

    dtype: DType = np.promote_types(a.dtype, b.dtype) if priority(a) == priority(b) else max(a, b, key=priority).dtype
    return a.cast(dtype), b.cast(dtype)


def floating(x: Value) -> Value:
    return x if x.dtype.kind == "f" else x.cast(np.float32)


def widened(x: Value) -> Value:
    """PyTorch adds and multiplies up every kind of integer as int64."""
    return x if x.dtype.kind == "f" else x.cast(np.int64)
