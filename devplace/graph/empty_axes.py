"""ONNX Runtime's CUDA provider reduces an empty axis only if it may keep it."""

import numpy as np
import onnx_ir as ir

from devplace.graph.nodes import operator_of
from devplace.graph.splicing import Splicer


def keep_empty_axes(model: ir.Model) -> ir.Model:
    """Give each reduction over an axis that may be empty `keepdims` and a Squeeze. It changes `model`, in opset 21."""
    nodes = list(filter(_may_drop_empty_axis, model.graph.all_nodes()))
    splicer = Splicer(model) if nodes else None
    for node in nodes:
        assert splicer is not None
        squeeze, kept = splicer.reopen(node), node.outputs[0]
        node.attributes["keepdims"], kept.shape = ir.AttrInt64("keepdims", 1), None
        squeeze.op_type = "Squeeze"
        if _axes(node) != []:
            squeeze.resize_inputs(2)
            squeeze.replace_input_with(1, node.inputs[1])
    return model


def _may_drop_empty_axis(node: ir.Node) -> bool:
    if not operator_of(node).startswith("Reduce") or node.attributes.get_int("keepdims") != 0:
        return False
    axes, shape = _axes(node), node.inputs[0].shape if node.inputs[0] else None
    if axes is None or (not axes and node.attributes.get_int("noop_with_empty_axes")):
        return False
    sizes = [None] if shape is None else [shape[axis] for axis in axes or range(len(shape))]
    return not all(isinstance(size, int) and size > 0 for size in sizes)


def _axes(node: ir.Node) -> list[int] | None:
    """None where they are only known at run time."""
    if len(node.inputs) < 2 or node.inputs[1] is None:
        return []
    tensor = ir.convenience.get_const_tensor(node.inputs[1])
    return None if tensor is None else np.ravel(tensor.numpy()).tolist()
