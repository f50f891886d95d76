"""Kernels for the gradients of standard operators, whose own rules would pass over memory several times."""

import math
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from devplace.graph import Builder, Value
from devplace.graph.derivatives import Gradients, Step, attach_rule, attached_rule, without_empty_rows
from devplace.graph.nodes import operator_of
from devplace.tuning.kernel_nodes import clip_gradient, kernel, suits_kernels


def attach_gradient_kernel(g: Builder, node: ir.Node, threads: int) -> None:
    if attached_rule(node) or any(x is not None and x.type is None for x in (*node.inputs, node.outputs[0])):
        return
    operator, y = operator_of(node), g.wrap(node.outputs[0])
    if not suits_kernels(y) or not isinstance(y.shape[-1], int) or not y.shape[-1]:
        return
    inputs = [g.wrap(x) for x in node.inputs if x is not None]
    if bounds := clip_bounds(node, g):
        attach_rule(y, partial(_clip, bounds | {"threads": threads}))
    elif operator in ("Softmax", "LogSoftmax") and y.axis(node.attributes.get_int("axis", -1)) == y.rank - 1:
        attach_rule(y, partial(_softmax, threads))
    elif operator == "Gather" and not node.attributes.get_int("axis", 0) and len(inputs[0].known_shape or ()) == 2:
        if inputs[0].is_static and inputs[0].shape[0]:
            attach_rule(y, partial(_lookup, threads))
    elif operator == "Mul" and y.rank > 1:
        for position, (x, scale) in enumerate((inputs, inputs[::-1])):
            if x.known_shape == y.shape and _is_per_channel(scale, y):
                attach_rule(y, partial(_channel_scale, threads, position))


def clip_bounds(node: ir.Node, g: Builder) -> dict[str, float] | None:
    """Those of a Relu, or of a Clip where they are constants."""
    if operator_of(node) not in ("Relu", "Clip"):
        return None
    bounds = {"low": 0.0 if node.op_type == "Relu" else -math.inf, "high": math.inf}
    for name, value in zip(bounds, node.inputs[1:], strict=False):
        if value is not None:
            if (constant := g.wrap(value).constant) is None:
                return None
            bounds[name] = float(constant.item())
    return bounds if bounds["low"] < bounds["high"] else None


def _is_per_channel(scale: Value, y: Value) -> bool:
    return scale.is_static and scale.shape[-1:] == y.shape[-1:] and set(scale.shape[:-1]) <= {1} and scale.rank > 0


def _clip(settings: dict[str, Any], step: Step, *inputs: Value | None) -> Gradients:
    return [clip_gradient(step.dy, step.y, **settings)]


def _softmax(threads: int, step: Step, x: Value, *, axis: int = -1) -> Gradients:
    is_log = step.node.op_type == "LogSoftmax"
    y, dy = (step.y, step.dy) if is_log else without_empty_rows(step)
    return kernel("SoftmaxGradient", [dy, y], [y.shape], mode=int(is_log), threads=threads)


def _lookup(threads: int, step: Step, table: Value, indices: Value, *, axis: int = 0) -> Gradients:
    return kernel("LookupGradient", [step.dy, table, indices.cast(np.int64)], [table.shape], threads=threads)


def _channel_scale(threads: int, position: int, step: Step, *inputs: Value) -> Gradients:
    order = -1 if position else 1
    x, scale = inputs[::order]
    if not step.needed[1 - position]:
        return [step.dy * scale, None][::order]
    shapes = [x.shape if step.needed[position] else None, scale.shape[-1:]]
    dx, dscale = kernel("ChannelScaleGradient", [step.dy, x, scale], shapes, threads=threads)
    return [dx, dscale.reshape_like(scale)][::order]
