"""Changes, in place, that make a finished graph fit for CUDA."""

import math

import onnx_ir as ir

from devplace.graph.pins import pin
from devplace.graph.splicing import Splicer

_WIDEST_CONCAT = 32
_SCATTERS = ("ScatterElements", "ScatterND")


def fold_sizes(model: ir.Model) -> None:
    """ONNX Runtime does not fold a Size, and computes all that follows from one on the host."""
    for node in model.graph:
        shape = node.inputs[0].shape if node.op_type == "Size" and node.inputs[0] is not None else None
        if shape is not None and shape.is_static():
            node.op_type = "Constant"
            node.resize_inputs(0)
            node.attributes.add(ir.AttrInt64("value_int", math.prod(shape.numpy())))


def narrow_concats(model: ir.Model) -> None:
    """Join many inputs in rounds. A wider Concat uploads tables at each run, and so cannot be captured."""
    wide = [node for node in model.graph if node.op_type == "Concat" and len(node.inputs) > _WIDEST_CONCAT]
    splicer = Splicer(model) if wide else None
    for node in wide:
        assert splicer is not None
        parts, axis = [value for value in node.inputs if value is not None], node.attributes.get_int("axis")
        while len(parts) > _WIDEST_CONCAT:
            groups = (parts[start : start + _WIDEST_CONCAT] for start in range(0, len(parts), _WIDEST_CONCAT))
            parts = [splicer.before(node, "Concat", *group, axis=axis) for group in groups]
            for part in parts:
                part.type = node.outputs[0].type
        node.resize_inputs(len(parts))
        for place, part in enumerate(parts):
            node.replace_input_with(place, part)


def pin_unordered_sums(model: ir.Model) -> None:
    """Scatters add atomically, and so may cuDNN's transposed convolution. ONNX Runtime has no switch for either."""
    for node in model.graph.all_nodes():
        adds = node.op_type in _SCATTERS and node.attributes.get_string("reduction", "none") != "none"
        if adds or node.op_type == "ConvTranspose":
            pin(node, "the GPU may add in any order, and the run is to be deterministic")
