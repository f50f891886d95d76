"""LoRA: a product of two thin matrices beside a linear layer, whose own weight stays as it is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.graph.nodes import operator_of
from devplace.graph.splicing import Splicer

# What may lie between a stored matrix and its layer.
_STEPS = ("Transpose", "Identity", "Cast", "DequantizeLinear", "QuantizeLinear")
_LAYERS = ("MatMul", "Gemm", "MatMulInteger", "com.microsoft.MatMulNBits", "com.microsoft.DynamicQuantizeMatMul")


class LinearUse(NamedTuple):
    node: ir.Node
    inputs: int
    outputs: int
    is_transposed: bool
    """Whether the stored weight is [outputs, inputs]."""
    is_plain: bool
    """Whether the node multiplies by the stored values themselves, and not by what they are dequantised to."""


def linear_layers(graph: ir.Graph) -> dict[ir.Value, list[LinearUse]]:
    """By each stored matrix, the layers that multiply by it."""
    found: dict[ir.Value, list[LinearUse]] = {}
    for node in graph.all_nodes():
        operator, settings = operator_of(node), node.attributes
        if operator not in _LAYERS or settings.get_int("transA") or _ends(node) is None:
            continue
        weight, is_transposed, is_plain = node.inputs[1], bool(settings.get_int("transB")), True
        while weight is not None and (step := weight.producer()) is not None:
            if step.op_type not in _STEPS:
                break
            is_transposed ^= step.op_type == "Transpose" and list(step.attributes.get_ints("perm", [1, 0])) == [1, 0]
            weight, is_plain = step.inputs[0], is_plain and "uantize" not in step.op_type
        if weight is None or (tensor := ir.convenience.get_const_tensor(weight)) is None:
            continue
        if node.op_type == "MatMulNBits":
            use = LinearUse(node, settings.get_int("K", 0), settings.get_int("N", 0), True, False)
        elif len(shape := tensor.shape.numpy()) == 2 and settings.get_float("alpha", 1.0) == 1:
            inputs, outputs = shape[::-1] if is_transposed else shape
            use = LinearUse(node, inputs, outputs, is_transposed, is_plain and tensor.dtype.is_floating_point())
        else:
            continue
        found.setdefault(weight, []).append(use)
    return found


def is_only_linear(weight: ir.Value, uses: Sequence[LinearUse]) -> bool:
    """Whether nothing else reads the matrix, as an embedding does that is tied to the head."""
    layers = {(use.node, 1) for use in uses}
    return not weight.is_graph_output() and all(
        (node, position) in layers or (node.op_type in _STEPS and is_only_linear(node.outputs[0], uses))
        for node, position in weight.uses()
    )


def graft(splicer: Splicer, uses: Sequence[LinearUse], down: ir.Value, up: ir.Value, scale: float = 1) -> None:
    """Add `scale * x @ down.T @ up.T` to each layer's result. `down` is [rank, inputs], and `up` [outputs, rank]."""
    for use in uses:
        ends = _ends(use.node)  # Only now, as the layer before may have got an adapter since.
        assert ends is not None
        x, last = ends
        result, end = last.outputs[0], splicer.reopen(last)
        thin = splicer.before(end, "MatMul", x, splicer.before(end, "Transpose", down, perm=[1, 0]))
        if scale != 1:
            thin = splicer.before(end, "Mul", thin, np.float32(scale))
        change = splicer.before(end, "MatMul", thin, splicer.before(end, "Transpose", up, perm=[1, 0]))
        end.replace_input_with(0, splicer.before(end, "Add", result, change))


def _ends(node: ir.Node) -> tuple[ir.Value, ir.Node] | None:
    """A layer's float input and its last node. Dynamic quantisation spreads a layer over four nodes."""
    x, last = node.inputs[0], node
    if node.op_type == "MatMulInteger":
        quantize = x and x.producer()
        x = (
            quantize.inputs[0]
            if isinstance(quantize, ir.Node) and quantize.op_type == "DynamicQuantizeLinear"
            else None
        )
        for operator in ("Cast", "Mul"):
            readers = last.outputs[0].consumers()
            if [reader.op_type for reader in readers] != [operator]:
                return None
            last = readers[0]
    return None if x is None else (x, last)
