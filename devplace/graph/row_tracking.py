"""What the walk that proves rows independent knows of each value."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import onnx_ir as ir


class RowCount(Enum):
    SIZE = "the number of rows"


Size = int | str | RowCount | None
"""An element of a shape. Any but `RowCount.SIZE` is the same for a call alone and for calls joined."""


class Unproved(Exception):
    """The node may mix rows."""


def require(condition: object) -> None:
    if not condition:
        raise Unproved


@dataclass
class Rows:
    """A value that is in neither mapping does not depend on the rows, nor on how many there are."""

    opset: int
    axes: dict[ir.Value | None, int]
    """Values whose slice i along this axis depends on row i of the inputs alone."""
    sizes: dict[ir.Value | None, list[Size]] = field(default_factory=dict)
    """Shapes and parts of shapes, with their elements."""

    def axis(self, node: ir.Node) -> int:
        """The batch axis of the first input, where no other input depends on the batch."""
        require(node.inputs[0] in self.axes and all(self.is_fixed(value) for value in node.inputs[1:]))
        return self.axes[node.inputs[0]]

    def is_fixed(self, value: ir.Value | None) -> bool:
        return value not in self.axes and RowCount.SIZE not in self.sizes.get(value, ())

    def elements(self, value: ir.Value | None) -> list[Size]:
        """Of a scalar or a short vector of integers that does not depend on the rows' content."""
        if value in self.sizes:
            return self.sizes[value]
        require(value not in self.axes and len(shape := dims(value)) <= 1)
        assert value is not None
        length = shape[0] if shape else 1
        require(isinstance(length, int) and length <= _LONGEST_SHAPE)
        assert isinstance(length, int)
        tensor = ir.convenience.get_const_tensor(value)
        return [None] * length if tensor is None else np.ravel(tensor.numpy()).tolist()

    def setting(self, node: ir.Node, name: str, position: int | None = None, default: Any = None) -> Any:
        """An attribute; or, as a list, the constant input at `position` that later opsets use in its place."""
        if name in node.attributes:
            return node.attributes[name].value
        if position is None or position >= len(node.inputs) or node.inputs[position] is None:
            return default
        values = self.elements(node.inputs[position])
        require(all(isinstance(value, int | float) for value in values))
        return values


Rule = Callable[[Rows, ir.Node], int]
"""Gives the batch axis of the node's outputs, or raises Unproved."""

_LONGEST_SHAPE = 64


def infer_shapes(model: ir.Model) -> None:
    """Fill in the types and shapes that can be known."""
    from onnx_ir.passes.common import ShapeInferencePass

    ShapeInferencePass(check_type=False, strict_mode=False)(model)


def dims(value: ir.Value | None) -> list[Size]:
    if value is None or value.shape is None:
        raise Unproved
    return [(dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape]


def rank(value: ir.Value | None) -> int:
    return len(dims(value))


def follow_sizes(rows: Rows, node: ir.Node) -> bool:
    """Track a node that computes with shapes. False if it is not such a node."""
    first = node.inputs[0]
    if node.op_type == "Shape" and first in rows.axes:
        shape = dims(first)
        shape[rows.axes[first]] = RowCount.SIZE
        result = shape[rows.setting(node, "start") : rows.setting(node, "end")]
    elif any(value in rows.axes for value in node.inputs) or not all(
        value.shape is not None and len(value.shape) <= 1 for value in node.outputs
    ):
        return False
    elif node.op_type == "Concat":
        result = [size for value in node.inputs for size in rows.elements(value)]
    elif first not in rows.sizes or not all(rows.is_fixed(value) for value in node.inputs[1:]):
        return False
    elif node.op_type in ("Identity", "Squeeze", "Unsqueeze", "Reshape") or (
        node.op_type == "Cast" and rows.setting(node, "to") in (ir.DataType.INT32, ir.DataType.INT64)
    ):
        result = rows.sizes[first]
    elif node.op_type == "Gather":
        indices, count = rows.setting(node, "indices", 1), len(rows.sizes[first])
        require(all(-count <= index < count for index in indices))
        result = [rows.sizes[first][index] for index in indices]
    elif node.op_type == "Slice":
        require(list(rows.setting(node, "steps", 4, [1])) == [1])
        result = rows.sizes[first][rows.setting(node, "starts", 1)[0] : rows.setting(node, "ends", 2)[0]]
    else:
        return False
    rows.sizes[node.outputs[0]] = result
    return True
