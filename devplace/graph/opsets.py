"""Bringing a model from elsewhere to the one opset that our transformations read and write."""

import onnx
import onnx_ir as ir
from onnx import version_converter
from onnx_ir.passes.common import InlinePass

from devplace.errors import GraphError
from devplace.graph.builder import IR_VERSION, OPSET
from devplace.graph.files import from_proto
from devplace.graph.nodes import describe, operator_of
from devplace.graph.old_operators import keep_rounding_of_resize, modernise, without_ceil_mode

# The converter reads operands such as axes and shapes, which are all short. Larger weights are not copied for it.
_LONGEST_OPERAND = 64
_HIDDEN = "devplace.hidden"


def to_current_opset(model: ir.Model) -> ir.Model:
    """The model in opset 21, sorted, with its functions inlined. `model` is consumed: use only the result."""
    if model.functions:
        InlinePass()(model)
    model.graph.sort()
    version = model.opset_imports.pop("ai.onnx", None) or model.opset_imports.get("", OPSET)
    model.opset_imports[""] = version
    if version < 9 and (scans := [node for node in model.graph.all_nodes() if node.op_type == "Scan"]):
        raise GraphError(f"a Scan of opset 8, such as {scans[0].outputs[0].name!r}, cannot be converted. Use opset 9.")
    if version < OPSET:
        # ONNX Runtime's optimizers write these in the default domain of any opset, which the converter refuses.
        for node in model.graph.all_nodes():
            if node.op_type in ("LayerNormalization", "SimplifiedLayerNormalization") and _is_unknown(node, version):
                node.domain, model.opset_imports[_HIDDEN] = _HIDDEN, 1
        model = _upgraded(model, modernise(model, version))
        for node in model.graph.all_nodes() if model.opset_imports.pop(_HIDDEN, None) else ():
            node.domain = "" if node.domain == _HIDDEN else node.domain
        if version == 10:
            keep_rounding_of_resize(model)
    elif version > OPSET:
        from devplace.graph.inlining import inline_newer_operators

        inline_newer_operators(model, version)
    model.opset_imports[""] = OPSET
    if version > OPSET or any(map(_may_drop_a_window, model.graph.all_nodes())):
        without_ceil_mode(model)
    model.ir_version = max(model.ir_version, IR_VERSION)
    return model


def _upgraded(model: ir.Model, version: int) -> ir.Model:
    graph = model.graph
    inputs = {value.name for value in graph.inputs}
    notes = {name: value.metadata_props for name, value in graph.initializers.items()}
    weights = {
        name: value.const_value
        for name, value in graph.initializers.items()
        if value.const_value is not None and value.const_value.size > _LONGEST_OPERAND
    }
    for name, tensor in weights.items():
        value = graph.initializers.pop(name)
        if name not in inputs:
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
            graph.inputs.append(value)
    for value in (value for body in model.graphs() for value in body.initializers.values()):
        # A message does not say in which folder its external data lies.
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), value.const_value.dtype, name=value.name)
    try:
        result = from_proto(version_converter.convert_version(ir.to_proto(model), OPSET))
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        if unknown := next((node for node in graph.all_nodes() if _is_unknown(node, version)), None):
            raise GraphError(f"{describe(unknown)} is not in ONNX's opset {version}. Export the model again.") from None
        reason = str(error).splitlines()[0].rpartition("failed: ")[2].rstrip(". ")
        raise GraphError(f"opset {version} cannot be converted: {reason}. Export the model in opset {OPSET}.") from None
    for value in list(result.graph.inputs):
        if value.name in weights:
            value.const_value = weights[value.name]
            result.graph.register_initializer(value)
        # Before IR version 4, every weight had to be listed as an input.
        if value.name not in inputs or (model.ir_version < 4 and value.is_initializer()):
            result.graph.inputs.remove(value)
    # The converter drops metadata, and with it pins and StopGradient.
    facts = {value.name: node.metadata_props for node in graph.all_nodes() for value in node.outputs[:1]}
    for node in result.graph.all_nodes():
        node.metadata_props.update(facts.get(node.outputs[0].name, {}))
    for name, value in result.graph.initializers.items():
        value.metadata_props.update(notes.get(name, {}))
    result.metadata_props.update(model.metadata_props)
    return result


def _may_drop_a_window(node: ir.Node) -> bool:
    """ONNX Runtime, in every opset, leaves out a last window that `ceil_mode` starts behind the input."""
    if not node.attributes.get_int("ceil_mode"):
        return False
    kernel, strides, pads = (node.attributes.get_ints(name) or [1] for name in ("kernel_shape", "strides", "pads"))
    return max(strides) + (max(pads) if "pads" in node.attributes else 0) > min(kernel)


def _is_unknown(node: ir.Node, version: int) -> bool:
    return operator_of(node) == node.op_type and not onnx.defs.has(node.op_type, version)
