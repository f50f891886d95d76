"""Nodes of the CPU kernels, with their gradients. The C sources in `devplace.kernels` list the operands of each."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Rule, Step, attach_rule, shares_ties
from devplace.kernels import DOMAIN
from devplace.tensors import Dim, TensorSpec

_MOST_AXES = 8
_ADDEND = 3


def suits_kernels(*values: Value | None) -> bool:
    return all(x is None or (x.dtype == np.float32 and 0 < len(x.known_shape or ()) <= _MOST_AXES) for x in values)


def kernel(
    op_type: str, inputs: Sequence[Value | None], shapes: Sequence[Sequence[Dim] | None], **settings: Any
) -> list[Value]:
    """A node with outputs of these shapes. One whose shape is None is not computed, and is left empty."""
    g = next(x for x in inputs if x is not None).g
    g.model.opset_imports[DOMAIN] = 1
    if None in shapes:
        settings["wanted"] = sum(1 << index for index, shape in enumerate(shapes) if shape is not None)
    specs = [TensorSpec(np.dtype(np.float32), (0,) if shape is None else tuple(shape)) for shape in shapes]
    results = g.node(op_type, inputs, ir.convenience.convert_attributes(settings), specs)
    node_of(results[0]).domain = DOMAIN
    if op_type in _RULES:
        attach_rule(results[0], _RULES[op_type])
    return results


def node_of(value: Value) -> ir.Node:
    node = value.ir.producer()
    assert node is not None
    return node


def take_addend(node: ir.Node, addend: ir.Value) -> bool:
    """Make a kernel add this to its first output, which has the same shape, if it can."""
    takers = ("BatchNorm", "Convolution", "ConvolutionGradient", "Linear", "LinearGradient")
    if node.domain != DOMAIN or node.op_type not in takers or node.inputs[_ADDEND] or "low" in node.attributes:
        return False
    node.replace_input_with(_ADDEND, addend)
    return True


def clip_gradient(dy: Value, y: Value, **settings: Any) -> Value:
    return kernel("ClipGradient", [dy, y], [y.shape], **settings)[0]


def _needed(step: Step, *inputs: Value | None) -> list[Sequence[Dim] | None]:
    return [x.shape if x is not None and is_needed else None for x, is_needed in zip(inputs, step.needed, strict=False)]


def _layer(step: Step, x: Value, w: Value, bias: Value | None, addend: Value | None, **settings: Any) -> Gradients:
    shapes = _needed(step, x, w, bias)
    return [*kernel(f"{step.node.op_type}Gradient", [step.dy, x, w, None], shapes, **settings), step.dy]


def _batch_norm(
    step: Step, x: Value, scale: Value, bias: Value, residual: Value | None, *given: Value | None, **settings: Any
) -> Gradients:
    dy, (mean, variance) = step.dy, map(step.g.wrap, step.node.outputs[1:3])
    if residual is not None and "low" in settings:
        dy = clip_gradient(dy, step.y, **settings)
        settings |= {"low": -math.inf, "high": math.inf}
    inputs, shapes = [dy, x, scale, bias, mean, variance], _needed(step, x, scale, bias)
    if learns_given := any(step.needed[4:]):
        shapes[1:] = scale.shape, bias.shape
    dx, dscale, dbias = kernel("BatchNormGradient", inputs, shapes, mode=int(given[0] is not None), **settings)
    if not learns_given:
        return [dx, dscale, dbias, dy]
    spread = variance + settings["epsilon"]
    return [dx, dscale, dbias, dy, -dbias * scale / step.g.op("Sqrt", spread), dscale * scale * -0.5 / spread]


def _layer_norm(step: Step, x: Value, scale: Value, bias: Value | None, **settings: Any) -> Gradients:
    moments = map(step.g.wrap, step.node.outputs[1:])
    return kernel("LayerNormGradient", [step.dy, x, scale, *moments], _needed(step, x, scale, bias), **settings)


def _from_input(step: Step, x: Value, **settings: Any) -> Gradients:
    return kernel(f"{step.node.op_type}Gradient", [step.dy, x], [x.shape], **settings)


_RULES: dict[str, Rule] = {
    "BatchNorm": _batch_norm,
    "Convolution": _layer,
    "Gate": _from_input,
    "LayerNorm": _layer_norm,
    "Linear": _layer,
    "PoolLargest": lambda step, x, **settings: _from_input(step, x, mode=int(shares_ties(step)), **settings),
    "PoolMean": _from_input,
}
