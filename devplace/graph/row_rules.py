"""For each ONNX operator that can keep rows apart: when it does, and where the batch axis goes."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from devplace.graph.row_tracking import RowCount, Rows, Rule, Size, dims, rank, require
from devplace.registry import Registry

RULES: Registry[Rule] = Registry("row rule")


@RULES.register(
    *"""Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Where Xor""".split()
)
def elementwise(rows: Rows, node: ir.Node) -> int:
    operands = [value for value in node.inputs if value is not None]
    if len(operands) == 1:
        return rows.axis(node)
    require(rows.opset >= 7)  # Broadcasting had other rules before.
    return _broadcast(rows, operands, max(map(rank, operands)))


@RULES.register("QuantizeLinear", "DequantizeLinear")
def quantize(rows: Rows, node: ir.Node) -> int:
    axis, scale = rows.axis(node), dims(node.inputs[1])
    require(scale in ([], [1]) or (len(scale) == 1 and axis not in _axes(node, [rows.setting(node, "axis", None, 1)])))
    return axis


@RULES.register(
    *"""AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LRN LpPool MaxPool QLinearConv SpaceToDepth""".split()
)
def per_image(rows: Rows, node: ir.Node) -> int:
    # A second output holds the batch's statistics, or indices that count through the batch.
    require(rows.axis(node) == 0 and not any(value.name for value in node.outputs[1:]))
    require(not rows.setting(node, "training_mode") and rows.opset >= 7)
    return 0


@RULES.register("Softmax", "LogSoftmax", "Hardmax")
def softmax(rows: Rows, node: ir.Node) -> int:
    if rows.opset >= 13:
        return along_one_axis(rows, node)
    require(rows.axis(node) < _axes(node, [rows.setting(node, "axis", None, 1)])[0])
    return rows.axis(node)


@RULES.register("LpNormalization", "TopK", "Split", "CumSum")
def along_one_axis(rows: Rows, node: ir.Node) -> int:
    default = 0 if node.op_type == "Split" else -1
    along = rows.setting(node, "axis", 1) if node.op_type == "CumSum" else [rows.setting(node, "axis", None, default)]
    require(rows.axis(node) not in _axes(node, along))
    return rows.axis(node)


@RULES.register("LayerNormalization")
def layer_normalization(rows: Rows, node: ir.Node) -> int:
    require(rows.axis(node) < _axes(node, [rows.setting(node, "axis", None, -1)])[0])
    return elementwise(rows, node)


@RULES.register(
    *(
        f"Reduce{kind}"
        for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    ),
    "ArgMax",
    "ArgMin",
    "Squeeze",
)
def reduce(rows: Rows, node: ir.Node) -> int:
    is_arg = node.op_type.startswith("Arg")
    axes = _axes(node, [rows.setting(node, "axis", None, 0)] if is_arg else rows.setting(node, "axes", 1, []))
    axis = rows.axis(node)
    require(axes and axis not in axes)
    keeps = node.op_type != "Squeeze" and rows.setting(node, "keepdims", None, 1)
    return axis if keeps else axis - sum(other < axis for other in set(axes))


@RULES.register("Unsqueeze")
def unsqueeze(rows: Rows, node: ir.Node) -> int:
    axis, added = rows.axis(node), rows.setting(node, "axes", 1, [])
    total = rank(node.inputs[0]) + len(added)
    return [place for place in range(total) if place not in added and place - total not in added][axis]


@RULES.register("Transpose")
def transpose(rows: Rows, node: ir.Node) -> int:
    order = list(rows.setting(node, "perm") or reversed(range(rank(node.inputs[0]))))
    require(rows.axis(node) in order)
    return order.index(rows.axis(node))


@RULES.register("Flatten")
def flatten(rows: Rows, node: ir.Node) -> int:
    require(rows.axis(node) == 0)
    outer = dims(node.inputs[0])[: rows.setting(node, "axis", None, 1)]
    require(outer and all(size == 1 for size in outer[1:]))
    return 0


@RULES.register("Reshape")
def reshape(rows: Rows, node: ir.Node) -> int:
    require(node.inputs[0] in rows.axes and len(node.inputs) == 2)
    axis, old = rows.axes[node.inputs[0]], dims(node.inputs[0])
    old[axis] = RowCount.SIZE
    copies = not rows.setting(node, "allowzero")
    target = rows.elements(node.inputs[1])
    new = [old[place] if size == 0 and copies and place < len(old) else size for place, size in enumerate(target)]
    require(new.count(RowCount.SIZE) == 1 or (RowCount.SIZE not in new and -1 in new))
    new_axis = new.index(RowCount.SIZE if RowCount.SIZE in new else -1)
    require(_same_product(old[:axis], new[:new_axis]))
    require(RowCount.SIZE in new or _same_product(old[axis + 1 :], new[new_axis + 1 :]))
    return new_axis


@RULES.register("Gemm")
def gemm(rows: Rows, node: ir.Node) -> int:
    left, right, *bias = node.inputs
    require(rows.axes.get(left) == rows.setting(node, "transA", None, 0) and rows.is_fixed(right))
    _broadcast(rows, [value for value in bias if value is not None], 2, 0)
    return 0


@RULES.register("MatMul", "MatMulInteger")
def matmul(rows: Rows, node: ir.Node) -> int:
    left, right, *zero_points = node.inputs
    require(all(value is None or (rows.is_fixed(value) and dims(value) in ([], [1])) for value in zero_points))
    total = max(rank(left), rank(right))
    if rank(right) == 1:
        require(rows.axis(node) < total - 1)
        return rows.axis(node)
    if left in rows.axes and rows.axes[left] == rank(left) - 2 and rows.is_fixed(right):
        return total - 2
    if right in rows.axes and rows.axes[right] == rank(right) - 1 > 0 and rows.is_fixed(left) and rank(left) > 1:
        return total - 1
    require(min(rank(left), rank(right)) > 1)
    axis = _broadcast(rows, [left, right], total)
    require(axis < total - 2)
    return axis


@RULES.register("Concat", "GatherElements")
def concat(rows: Rows, node: ir.Node) -> int:
    require(all(value in rows.axes for value in node.inputs))
    axis = rows.axes[node.inputs[0]]
    require(all(rows.axes[value] == axis for value in node.inputs))
    require(axis not in _axes(node, [rows.setting(node, "axis", None, 0)]))
    return axis


@RULES.register("Slice")
def slice_(rows: Rows, node: ir.Node) -> int:
    axis = rows.axis(node)
    require(axis not in _axes(node, rows.setting(node, "axes", 3, [axis])))
    return axis


@RULES.register("Gather")
def gather(rows: Rows, node: ir.Node) -> int:
    data, indices = node.inputs
    (along,) = _axes(node, [rows.setting(node, "axis", None, 0)])
    if indices in rows.axes:
        require(rows.is_fixed(data))
        return along + rows.axes[indices]
    axis = rows.axis(node)
    require(axis != along)
    return axis if axis < along else axis + rank(indices) - 1


@RULES.register("Pad")
def pad(rows: Rows, node: ir.Node) -> int:
    axis, pads = rows.axis(node), rows.setting(node, "pads", 1, [])
    padded = _axes(node, rows.setting(node, "axes", 3, range(rank(node.inputs[0]))))
    require(len(pads) == 2 * len(padded))
    require(axis not in padded or not any(pads[padded.index(axis) :: len(padded)]))
    return axis


@RULES.register("Resize")
def resize(rows: Rows, node: ir.Node) -> int:
    data, *_, extent = node.inputs
    require(data in rows.axes and all(rows.is_fixed(value) for value in node.inputs[1:-1]))
    require(rows.setting(node, "coordinate_transformation_mode") not in ("tf_crop_and_resize", "tf_half_pixel_for_nn"))
    require(rows.setting(node, "keep_aspect_ratio_policy") in (None, "stretch"))
    axis, extents = rows.axes[data], rows.elements(extent)
    resized = _axes(node, rows.setting(node, "axes", None, range(rank(data))))
    require(len(extents) == len(resized))
    unchanged = RowCount.SIZE if len(node.inputs) == 4 else 1
    for place, size in zip(resized, extents, strict=True):
        require(size == unchanged if place == axis else size is not RowCount.SIZE)
    # Interpolation would weigh in the next row by zero, which is not nothing if that row holds an infinity.
    require(rows.setting(node, "mode", None, "nearest") == "nearest" or (axis == 0 and rank(data) >= 4))
    return axis


@RULES.register("Tile")
def tile(rows: Rows, node: ir.Node) -> int:
    axis = rows.axis(node)
    require(rows.elements(node.inputs[1])[axis : axis + 1] == [1])
    return axis


@RULES.register("Expand", "ConstantOfShape")
def expand(rows: Rows, node: ir.Node) -> int:
    *data, shape = node.inputs
    target = rows.elements(shape)
    total = max([len(target), *map(rank, data)])
    target = [*[1] * (total - len(target)), *target]
    axis = _broadcast(rows, data, total, target.index(RowCount.SIZE) if RowCount.SIZE in target else None)
    require(target.pop(axis) in (1, RowCount.SIZE) and RowCount.SIZE not in target)
    return axis


def _axes(node: ir.Node, axes: Sequence[int]) -> list[int]:
    return [axis if axis >= 0 else axis + rank(node.inputs[0]) for axis in axes]


def _broadcast(rows: Rows, operands: Sequence[ir.Value | None], total: int, axis: int | None = None) -> int:
    """The one batch axis of operands that are aligned at their ends. Those without rows must not vary along it."""
    found = {rows.axes[value] + total - rank(value) for value in operands if value in rows.axes}
    found.update([] if axis is None else [axis])
    require(len(found) == 1)
    axis = found.pop()
    for value in operands:
        if value not in rows.axes:
            require(rows.is_fixed(value) and (rank(value) < total - axis or dims(value)[axis - total] == 1))
    return axis


def _same_product(first: Sequence[Size], second: Sequence[Size]) -> bool:
    def product(sizes: Sequence[Size]) -> tuple[int, list[str]]:
        named = sorted(size for size in sizes if isinstance(size, str))
        return math.prod(size for size in sizes if isinstance(size, int)), named

    return None not in (*first, *second) and product(first) == product(second) and product(first)[0] > 0
