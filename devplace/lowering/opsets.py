"""Writing an opset 21 model in another opset, once its forms are ones that this opset has."""

import functools
import operator
from typing import Any

import onnx
import onnx_ir as ir

from devplace.errors import UsageError
from devplace.graph.builder import OPSET
from devplace.graph.cleanup import remove_unused
from devplace.graph.nodes import describe, operator_of
from devplace.lowering.forms import Forms
from devplace.lowering.older_forms import BEFORE

OLDEST_OPSET = 13
NEWEST_OPSET = 28
"""The newest that ONNX Runtime 1.32 loads."""

# An attribute that ONNX's schema does not tell apart from the older one: the opset that added each of these values.
_LATER_VALUES = {
    ("ScatterElements", "reduction"): {"max": 18, "min": 18},
    ("ScatterND", "reduction"): {"max": 18, "min": 18},
    ("Pad", "mode"): {"wrap": 19},
    ("Resize", "coordinate_transformation_mode"): {"half_pixel_symmetric": 19},
}
_OLDER_SAMPLING_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def check_opset(opset: object) -> None:
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if isinstance(opset, bool) or not isinstance(opset, int) or not OLDEST_OPSET <= opset <= newest:
        raise UsageError(f"`opset=` cannot be {opset!r}. Choose one from {OLDEST_OPSET} to {newest}.")


def forms_for(opset: int) -> Forms:
    return functools.reduce(operator.or_, (forms for version, forms in BEFORE.items() if opset < version), Forms())


def relabel(model: ir.Model, opset: int) -> dict[str, ir.Node]:
    """Give the model this opset and the oldest IR version that allows it, in place. Returns the obstacles."""
    obstacles: dict[tuple[str, int], ir.Node] = {}
    for node in list(model.graph.all_nodes()):
        if operator_of(node) != node.op_type:
            continue
        if _fits(node, opset):
            _respell(node, opset)
        else:
            needed = next((version for version in range(opset, OPSET) if _fits(node, version)), OPSET)
            obstacles.setdefault((node.op_type, needed), node)
    remove_unused(model.graph)
    model.opset_imports[""] = opset
    imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    model.ir_version = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    return {
        f"{describe(node)} cannot be written in opset {opset}. Use `opset={needed}` or a later one.": node
        for (_, needed), node in obstacles.items()
    }


def _fits(node: ir.Node, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    inputs, attributes = _spelling(node, opset)
    if len(inputs) > schema.max_input or not attributes.keys() <= schema.attributes.keys():
        return False
    if node.op_type == "GridSample" and opset < 20 and len(getattr(node.outputs[0], "shape", None) or ()) != 4:
        return False
    if any(
        opset < _LATER_VALUES.get((node.op_type, name), {}).get(str(value), 0) for name, value in attributes.items()
    ):
        return False
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    return all(
        f"tensor({onnx.TensorProto.DataType.Name(value.type.dtype).lower()})" in allowed.get(name, [name])
        for formals, values in ((schema.inputs, inputs), (schema.outputs, node.outputs))
        for place, value in enumerate(values)
        if value is not None and isinstance(value.type, ir.TensorType)
        for name in [formals[min(place, len(formals) - 1)].type_str]
    )


def _spelling(node: ir.Node, opset: int) -> tuple[list[ir.Value | None], dict[str, Any]]:
    """The node's inputs and attributes as that opset writes them, where it can."""
    inputs, attributes = list(node.inputs), {name: attribute.value for name, attribute in node.attributes.items()}
    schema, current = (onnx.defs.get_schema(node.op_type, version) for version in (opset, OPSET))
    if "axes" in schema.attributes and node.op_type.startswith("Reduce") and inputs[1:] and (axes := inputs[1]):
        if axes.const_value is not None and not axes.is_graph_input() and axes.const_value.size:
            inputs, attributes["axes"] = inputs[:1], axes.const_value.numpy().tolist()
            attributes.pop("noop_with_empty_axes", None)
    elif node.op_type == "GridSample" and opset < 20 and "mode" in attributes:
        attributes["mode"] = _OLDER_SAMPLING_MODES.get(attributes["mode"], attributes["mode"])
    elif node.op_type == "RoiAlign" and opset < 16:
        # The default changed: what opset 10 does is now called output_half_pixel.
        mode = attributes.pop("coordinate_transformation_mode", "half_pixel")
        return inputs, attributes if mode == "output_half_pixel" else {**attributes, "aligned": True}
    for name in attributes.keys() - schema.attributes.keys():
        default = current.attributes[name].default_value
        is_default = default.type and attributes[name] == ir.serde.deserialize_attribute(default).value
        if is_default or (name == "dilations" and set(attributes[name]) == {1}):
            del attributes[name]
    return inputs, attributes


def _respell(node: ir.Node, opset: int) -> None:
    inputs, attributes = _spelling(node, opset)
    node.resize_inputs(len(inputs))
    for name in node.attributes.keys() - attributes.keys():
        del node.attributes[name]
    for name, value in attributes.items():
        if name not in node.attributes or node.attributes[name].value is not value:
            node.attributes[name] = ir.convenience.convert_attribute(name, value)
