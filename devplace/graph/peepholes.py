"""Nodes that need not be built. Each rewrite gives the value to use in place of a node, or None."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from devplace.graph.value import Value

Rewrite = Callable[[str, Sequence[Value], Mapping[str, Any]], Value | None]

_NEUTRAL_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_ELEMENTWISE = frozenset(
    """Abs Add Cast Ceil Clip Div Elu Erf Exp Floor Gelu HardSigmoid LeakyRelu Log Max Min Mul Neg PRelu Pow Reciprocal
    Relu Selu Sigmoid Softplus Softsign Sqrt Sub Sum Tanh""".split()
)


def skip_identity(op_type: str, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Value | None:
    x = inputs[0]
    if op_type == "Cast":
        return x if ir.DataType(attributes["to"]).numpy() == x.dtype else None
    if op_type in ("Concat", "Sum", "Max", "Min"):
        return x if len(inputs) == 1 else None
    if op_type == "Transpose":
        return x if "perm" in attributes and list(attributes["perm"]) == list(range(len(attributes["perm"]))) else None
    if op_type in ("Reshape", "Expand"):
        return x if x.known_shape is not None and inputs[1].elements == x.known_shape else None
    if op_type in _NEUTRAL_ELEMENTS and (operand := inputs[1].constant) is not None and operand.dtype == x.dtype:
        return x if operand.ndim == 0 and operand == _NEUTRAL_ELEMENTS[op_type] else None
    return None


def merge_transposes(op_type: str, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Value | None:
    if op_type != "Transpose" or "perm" not in attributes or (earlier := _transposed(inputs[0])) is None:
        return None
    source, perm = earlier
    return source.transpose(*(perm[axis] for axis in attributes["perm"]))


def sink_transposes(op_type: str, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Value | None:
    """Move a Transpose past a node that works in any layout, so that it meets the one that undoes it."""
    if op_type not in _ELEMENTWISE and op_type != "Concat":
        return None
    origins = [_transposed(value) for value in inputs]
    perms = {origin[1] for origin in origins if origin is not None}
    if len(perms) != 1 or len(perm := perms.pop()) < 3:
        return None
    sources = []
    for value, origin in zip(inputs, origins, strict=True):
        if origin is not None:
            sources.append(origin[0])
        elif value.known_shape == ():
            sources.append(value)
        elif value.constant is not None and value.rank <= len(perm):
            sources.append(value.unsqueeze(*range(len(perm) - value.rank)).transpose(*np.argsort(perm).tolist()))
        else:
            return None
    moved = {"axis": perm[attributes["axis"]]} if op_type == "Concat" else attributes
    return inputs[0].g.op(op_type, *sources, **moved).transpose(*perm)


def _transposed(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    node = value.ir.producer()
    if node is None or node.op_type != "Transpose" or "perm" not in node.attributes or node.inputs[0] is None:
        return None
    return value.g.wrap(node.inputs[0]), tuple(node.attributes["perm"].as_ints())
