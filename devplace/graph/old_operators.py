"""The older forms of operators that ONNX's version converter refuses, or relabels though their meaning changed."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from devplace.errors import GraphError
from devplace.graph.nodes import describe, operator_of
from devplace.graph.splicing import Splicer
from devplace.tensors import Array

OLDEST_OPSET = 7
"""From here on, operators broadcast as NumPy does, and ONNX Runtime has kernels for them."""

_DROPPED = ("consumed_inputs", "broadcast", "is_test")


def modernise(model: ir.Model, version: int) -> int:
    """In place, what the converter cannot be left to do. Gives the opset that the model is then in."""
    nodes = [node for node in model.graph.all_nodes() if operator_of(node) == node.op_type]
    splicer = Splicer(model)
    if version < OLDEST_OPSET:
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        for node in nodes:
            _to_opset_7(splicer, node, version)
    for node in nodes:
        if replacement := _REPLACEMENTS.get(node.op_type):
            end = splicer.reopen(node)
            end.replace_input_with(0, replacement(splicer, end, node))
            assert node.graph is not None
            node.graph.remove(node, safe=True)
    model.opset_imports[""] = max(version, OLDEST_OPSET)
    return model.opset_imports[""]


def keep_rounding_of_resize(model: ir.Model) -> None:
    """After converting from opset 10, in which the nearest value lies ahead on an axis that shrinks."""
    for node in model.graph.all_nodes():
        if operator_of(node) != "Resize" or node.attributes.get_string("mode", "nearest") != "nearest":
            continue
        tensor = None if node.inputs[2] is None else ir.convenience.get_const_tensor(node.inputs[2])
        if tensor is not None and ((scales := tensor.numpy()) < 1).any():
            if (scales > 1).any():
                raise GraphError(f"{describe(node)} both shrinks and grows, which opset 11 rounds otherwise. Use that.")
            node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "ceil")


def without_ceil_mode(model: ir.Model) -> None:
    """Give pools explicit pads. Shape inference before opset 22 counts a last window that ONNX Runtime leaves out."""
    pools = [node for node in model.graph.all_nodes() if operator_of(node) in ("MaxPool", "AveragePool", "LpPool")]
    pools = [node for node in pools if node.attributes.get_int("ceil_mode")]
    if not pools:
        return
    splicer = Splicer(model)
    for node in pools:
        settings = node.attributes
        if settings.get_string("auto_pad", "NOTSET").startswith("SAME"):
            del settings["ceil_mode"]
            continue
        kernel = np.array(settings["kernel_shape"].as_ints())
        strides, dilations = (np.array(settings.get_ints(name, [1] * len(kernel))) for name in ("strides", "dilations"))
        pads = np.reshape(settings.get_ints("pads", [0, 0] * len(kernel)), (2, -1))
        extra = np.array([0 * kernel, np.minimum(strides - 1, (kernel - 1) * dilations - pads[1])])
        is_too_wide = (pads + extra >= kernel).any()  # ONNX Runtime refuses such pads, even where it dilates.
        if node.op_type == "AveragePool":
            if is_too_wide and (extra[1] < strides - 1).any():
                raise GraphError(
                    f"{describe(node)} has dilations and a ceil_mode that opset 21 reads otherwise. Pad it."
                )
            if is_too_wide:
                continue  # No window starts in the pads.
            if settings.get_int("count_include_pad") and extra.any():
                # The pads count towards the mean, and what a last window reaches beyond them does not.
                pads = _pad_in_front(splicer, node, pads, 0)
                del settings["count_include_pad"]
        elif is_too_wide:
            if any(value.uses() for value in node.outputs[1:]):
                continue
            pads = extra = _pad_in_front(splicer, node, pads + extra, -np.inf if node.op_type == "MaxPool" else 0)
        del settings["ceil_mode"]
        settings.pop("auto_pad", None)
        settings["pads"] = ir.AttrInt64s("pads", (pads + extra).ravel().tolist())


def _pad_in_front(splicer: Splicer, node: ir.Node, pads: Array, fill: float) -> Array:
    x = _input(node, 0)
    if pads.any():
        value = splicer.before(node, "CastLike", np.float32(fill), x)
        node.replace_input_with(0, splicer.before(node, "Pad", x, np.pad(pads, [(0, 0), (2, 0)]).ravel(), value))
    return 0 * pads


def _to_opset_7(splicer: Splicer, node: ir.Node, version: int) -> None:
    settings, operator = node.attributes, node.op_type
    is_per_channel = operator == "PRelu" and len(_input(node, 1).shape or ()) == 1
    if is_per_channel or (settings.get_int("broadcast") and "axis" in settings):
        # The second operand was aligned at this axis, not at the end.
        axis, (x, operand) = settings.pop("axis").as_int() if "axis" in settings else 1, map(_shape, node.inputs)
        if x is None or operand is None:
            raise GraphError(f"opset {version} broadcasts {describe(node)} by its ranks, which are not known.")
        if added := list(range(len(operand), len(x) - axis % max(len(x), 1))):
            node.replace_input_with(1, splicer.before(node, "Unsqueeze", _input(node, 1), axes=added))
    for name in _DROPPED:
        settings.pop(name, None)
    if operator == "Pad" and "paddings" in settings:
        settings["pads"] = ir.AttrInt64s("pads", settings.pop("paddings").as_ints())
    elif operator == "Reshape" and "shape" in settings:
        node.resize_inputs(2)
        sizes = np.array(settings.pop("shape").as_ints(), np.int64)
        node.replace_input_with(1, splicer.initializer(f"{node.outputs[0].name}/sizes", sizes))
    elif operator == "Cast" and settings["to"].type == ir.AttributeType.STRING:
        settings["to"] = ir.AttrInt64("to", ir.DataType[settings["to"].as_string()].value)
    elif operator == "Concat" and "axis" not in settings:
        settings["axis"] = ir.AttrInt64("axis", 1)
    elif operator.endswith("LpPool") and "p" in settings:
        settings["p"] = ir.AttrInt64("p", int(settings["p"].value))
    elif operator == "Upsample" and "height_scale" in settings:
        scales = [settings.pop(name).as_float() for name in ("height_scale", "width_scale")]
        settings["scales"] = ir.AttrFloat32s("scales", [1, 1, *scales])
        if settings.get_string("mode") == "bilinear":
            settings["mode"] = ir.AttrString("mode", "linear")
    elif (operator, len(node.inputs)) in (("Tile", 3), ("Split", 2)):
        raise GraphError(f"{describe(node)} has a form of opset {version} that cannot be converted. Use opset 7.")


def _affine(splicer: Splicer, end: ir.Node, node: ir.Node) -> ir.Value:
    """ImageScaler and Affine were experimental, and the first model zoo has them."""
    settings = node.attributes
    if node.op_type == "ImageScaler":
        scale, bias = settings.get_float("scale", 1.0), np.reshape(settings.get_floats("bias", [0.0]), (-1, 1, 1))
    else:
        scale, bias = settings.get_float("alpha", 1.0), np.array(settings.get_float("beta", 0.0))
    product = splicer.before(end, "Mul", _input(node, 0), np.float32(scale))
    return splicer.before(end, "Add", product, bias.astype(np.float32))


def _group_norm(splicer: Splicer, end: ir.Node, node: ir.Node) -> ir.Value:
    """Before opset 21, its scale and bias are for each group, not for each channel."""
    x, scale, bias = (_input(node, position) for position in range(3))
    groups = splicer.before(end, "Reshape", x, [0, node.attributes["num_groups"].as_int(), -1])
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    normal = splicer.before(end, "InstanceNormalization", groups, scale, bias, epsilon=epsilon)
    return splicer.before(end, "Reshape", normal, splicer.before(end, "Shape", x))


_REPLACEMENTS: dict[str, Callable[[Splicer, ir.Node, ir.Node], ir.Value]] = {
    "Affine": _affine,
    "GroupNormalization": _group_norm,
    "ImageScaler": _affine,
}


def _input(node: ir.Node, position: int) -> ir.Value:
    if position >= len(node.inputs) or (value := node.inputs[position]) is None:
        raise GraphError(f"{describe(node)} lacks its input {position}. Export the model again.")
    return value


def _shape(value: ir.Value | None) -> ir.Shape | None:
    return None if value is None else value.shape
