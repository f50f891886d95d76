"""Operators that treat every pixel alike. They join the kernel before them, or else keep the channels last."""

import math
from functools import partial
from typing import Any

import onnx_ir as ir

from devplace.graph import Value, metadata
from devplace.graph.derivatives import Gradients, Step, attach_rule, attached_rule
from devplace.graph.nodes import operator_of
from devplace.kernels import DOMAIN
from devplace.tuning.gates import gate
from devplace.tuning.kernel_nodes import clip_gradient, kernel, suits_kernels, take_addend
from devplace.tuning.sites import NodeSite, Successor, is_read_once

ELEMENTWISE_OPERATORS = """Abs Add Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Max Min Mish
    Mul Neg PRelu Pow Reciprocal Relu Selu Sigmoid Softplus Softsign Sqrt Sub Sum Tanh""".split()

_BIAS = 2


def elementwise(site: NodeSite, *inputs: Value | None, **attributes: Any) -> Successor | None:
    return gate(site, inputs, attributes) or _joined(site, inputs) or _with_channels_last(site, inputs, attributes)


def concat(site: NodeSite, *parts: Value, axis: int) -> Successor | None:
    if not any(map(site.is_channels_last, parts)) or any(part.known_shape is None for part in parts):
        return None
    joined = site.y.g.concat([site.channels_last(part) for part in parts], (0, 3, 1, 2)[axis])
    return Successor(joined, is_channels_last=True, is_own=False)


def transpose(site: NodeSite, x: Value, *, perm: list[int] | None = None) -> Successor | None:
    """A model may move its channels by itself, as ConvNeXt does around each layer norm."""
    if perm is None or len(perm) != 4 or x.known_shape is None or x.ir not in site.findings.successors:
        return None
    if list(perm) == [0, 3, 1, 2]:
        return Successor(site.plain(x), is_channels_last=True, is_own=site.open_kernel(x) is not None)
    return Successor(site.plain(x).transpose(*perm), is_own=False) if site.is_channels_last(x) else None


def attach_gradient_kernels(y: Value, node: ir.Node, threads: int) -> None:
    """For standard operators that are fast forward, and whose gradient would pass over memory several times."""
    inputs = [None if x is None or x.type is None else y.g.wrap(x) for x in node.inputs]
    if attached_rule(node) or not suits_kernels(y) or not isinstance(y.shape[-1], int) or not y.shape[-1]:
        return
    if bounds := _bounds(node, inputs):
        attach_rule(y, partial(_clip_gradient, bounds | {"threads": threads}))
    elif operator_of(node) == "Softmax" and y.axis(node.attributes.get_int("axis", -1)) == y.rank - 1:
        attach_rule(y, partial(_softmax_gradient, threads))
    elif operator_of(node) == "Mul" and y.rank > 1:
        for position, (x, scale) in enumerate((inputs, inputs[::-1])):
            if x is not None and scale is not None and x.known_shape == y.shape and _is_per_channel(scale, y):
                attach_rule(y, partial(_scale_gradient, threads, position))


def _joined(site: NodeSite, inputs: tuple[Value | None, ...]) -> Successor | None:
    """Have the kernel that writes an operand do this node's work too."""
    operator, first = site.node.op_type, inputs[0]
    if operator == "Identity" and first is not None and (earlier := site.findings.successors.get(first.ir)):
        is_transparent = {metadata.STOP_GRADIENT, metadata.GLOBAL_SUM}.isdisjoint(site.node.metadata_props)
        return earlier._replace(is_own=earlier.is_own and is_read_once(first)) if is_transparent else None
    if (bounds := _bounds(site.node, inputs)) and first is not None and (found := site.open_kernel(first)):
        successor, node = found
        if operator_of(node) == f"{DOMAIN}.BatchNorm" and "low" not in node.attributes:
            node.attributes.update((each.name, each) for each in ir.convenience.convert_attributes(bounds))
            return successor
    if operator not in ("Add", "Sum") or len(inputs) != 2 or not suits_kernels(*inputs):
        return None
    for x, other in (inputs, inputs[::-1]):
        if x is None or other is None or x.shape != site.y.shape or not (found := site.open_kernel(x)):
            continue
        successor, node = found
        if other.shape == x.shape and take_addend(node, site.laid_out(other, successor.is_channels_last).ir):
            return successor
        is_open = operator_of(node) == f"{DOMAIN}.Linear" and node.inputs[_BIAS] is None
        if is_open and not successor.is_channels_last and other.shape == x.shape[-1:]:
            node.replace_input_with(_BIAS, other.ir)
            return successor
    return None


def _with_channels_last(
    site: NodeSite, inputs: tuple[Value | None, ...], attributes: dict[str, Any]
) -> Successor | None:
    given = [x for x in (*inputs, site.y) if x is not None]
    if any(x.known_shape is None or x.rank > 4 for x in given):
        return None
    if not any(site.is_channels_last(x) and x.shape == site.y.shape for x in given):
        return None
    g, operands = site.y.g, [None if x is None else site.channels_last(x) for x in inputs]
    # An Identity's metadata can stop gradients.
    with g.annotated(site.node.metadata_props if site.node.op_type == "Identity" else {}):
        return Successor(g.op(site.node.op_type, *operands, **attributes), is_channels_last=True, is_own=False)


def _bounds(node: ir.Node, inputs: Any) -> dict[str, float] | None:
    """Those of a Relu, or of a Clip where they are constants."""
    if operator_of(node) == "Relu":
        return {"low": 0.0, "high": math.inf}
    if operator_of(node) != "Clip" or any(x is not None and x.constant is None for x in inputs[1:]):
        return None
    if any(x is None and named is not None for x, named in zip(inputs, node.inputs, strict=True)):
        return None
    bounds = {
        name: float(x.constant.item()) for name, x in zip(("low", "high"), inputs[1:], strict=False) if x is not None
    }
    bounds = {"low": -math.inf, "high": math.inf} | bounds
    return bounds if bounds["low"] < bounds["high"] else None


def _is_per_channel(scale: Value, y: Value) -> bool:
    return scale.is_static and scale.shape[-1:] == y.shape[-1:] and set(scale.shape[:-1]) <= {1} and scale.rank > 0


def _clip_gradient(settings: dict[str, Any], step: Step, *inputs: Value | None) -> Gradients:
    return [clip_gradient(step.dy, step.y, **settings)]


def _softmax_gradient(threads: int, step: Step, x: Value, *, axis: int = -1) -> Gradients:
    return kernel("SoftmaxGradient", [step.dy, step.y], [step.y.shape], threads=threads)


def _scale_gradient(threads: int, position: int, step: Step, *inputs: Value) -> Gradients:
    order = -1 if position else 1
    x, scale = inputs[::order]
    if not step.needed[1 - position]:
        return [step.dy * scale, None][::order]
    shapes = [x.shape if step.needed[position] else None, scale.shape[-1:]]
    dx, dscale = kernel("ChannelScaleGradient", [step.dy, x, scale], shapes, threads=threads)
    return [dx, dscale.reshape_like(scale)][::order]
