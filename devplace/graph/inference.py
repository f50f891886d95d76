"""The type and shape of one node's outputs: ONNX's own inference, and what it cannot tell of computed sizes."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph.value import Value
from devplace.tensors import Dim, TensorSpec

Inputs = Sequence[Value | None]
Attributes = Mapping[str, Any]

# Inference reads the content of inputs such as axes, pads and scales, which are all short.
_LONGEST_OPERAND = 64


@functools.cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema:
    try:
        return onnx.defs.get_schema(op_type, opset, "")
    except onnx.defs.SchemaError:
        raise GraphError(f"ONNX has no operator {op_type!r} in opset {opset}") from None


@functools.cache
def attribute_types(op_type: str, opset: int) -> dict[str, ir.AttributeType]:
    declared: dict[str, Any] = schema_of(op_type, opset).attributes
    return {name: ir.AttributeType[attribute.type.name] for name, attribute in declared.items()}


def infer(op_type: str, inputs: Inputs, attributes: Sequence[ir.Attr], outputs: int, opset: int) -> list[TensorSpec]:
    settings = tuple(ir.serde.serialize_attribute(attribute).SerializeToString() for attribute in attributes)
    operands = tuple(None if value is None else _Operand.of(value) for value in inputs)
    try:
        return list(_infer(op_type, operands, settings, outputs, opset))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, LookupError) as error:
        reason = str(error).splitlines()[0].split("] ", 1)[-1].rstrip(". ")
        given = ", ".join(str(value.spec) for value in inputs if value is not None)
        raise GraphError(f"ONNX's {op_type} cannot take {given}: {reason}") from None


class _Operand(NamedTuple):
    """All that inference sees of an input."""

    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None
    content: bytes | None

    @classmethod
    def of(cls, value: Value) -> "_Operand":
        array = value.constant
        if array is None or array.size > _LONGEST_OPERAND or array.ndim > 1 or array.dtype.kind not in "biuf":
            return cls(value.dtype, value.known_shape, None)
        return cls(array.dtype, array.shape, array.tobytes())


@functools.lru_cache(4096)  # A net repeats its blocks.
def _infer(
    op_type: str, operands: tuple[_Operand | None, ...], attributes: tuple[bytes, ...], outputs: int, opset: int
) -> tuple[TensorSpec, ...]:
    names = ["" if operand is None else f"input {position}" for position, operand in enumerate(operands)]
    node = onnx.NodeProto(op_type=op_type, input=names, output=[f"output {index}" for index in range(outputs)])
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    present = {name: operand for name, operand in zip(names, operands, strict=True) if operand is not None}
    types = {name: _type_proto(dtype, shape) for name, (dtype, shape, _) in present.items()}
    data = {
        name: onnx.numpy_helper.from_array(np.frombuffer(content, dtype).reshape(-1 if shape else ()))
        for name, (dtype, shape, content) in present.items()
        if content is not None
    }
    inferred = onnx.shape_inference.infer_node_outputs(
        schema_of(op_type, opset), node, types, data, opset_imports=[onnx.helper.make_opsetid("", opset)]
    )
    specs = tuple(_spec(inferred[name]) for name in node.output)
    if any(isinstance(dim, int) and dim < 0 for spec in specs for dim in spec.shape or ()):
        raise ValueError("its output would have a negative size")
    return specs


def computed_shape(op_type: str, inputs: Inputs, attributes: Attributes) -> Sequence[Dim] | None:
    """What the symbols in an input of sizes say about the shape of the first output."""
    first, last = (inputs[0], inputs[-1]) if inputs else (None, None)
    if first is None or last is None:
        return None
    if op_type in ("Reshape", "ConstantOfShape", "Expand") and last.constant is None:
        length = last.known_shape[0] if last.known_shape else None
        sizes = last.elements or ((None,) * length if isinstance(length, int) else None)
        if sizes is None or op_type == "ConstantOfShape":
            return sizes
        own = first.known_shape
        if op_type == "Reshape":
            copied = () if attributes.get("allowzero") else own or ()
            return [
                copied[axis] if size == 0 and axis < len(copied) else None if size in (0, -1) else size
                for axis, size in enumerate(sizes)
            ]
        if own is not None:
            pairs = zip((1,) * (len(sizes) - len(own)) + own, (1,) * (len(own) - len(sizes)) + sizes, strict=True)
            return [b if a == 1 else a if b in (1, a) or isinstance(a, int) else None for a, b in pairs]
    if op_type == "Range" and len(inputs) == 3 and (limit := inputs[1]) is not None:
        counts_up = first.elements == (0,) and last.elements == (1,)
        return limit.elements if counts_up and limit.constant is None else None
    if op_type == "Flatten" and first.known_shape is not None:
        axis = attributes.get("axis", 1)
        return [_product(first.known_shape[:axis]), _product(first.known_shape[axis:])]
    if op_type == "Slice" and first.known_shape is not None and len(inputs) > 3 and (axes := inputs[3]) is not None:
        cut = range(first.rank) if axes.constant is None else axes.constant % max(first.rank, 1)
        return [None if axis in cut else size for axis, size in enumerate(first.known_shape)]
    if op_type == "Pad" and first.known_shape is not None and len(inputs) < 4 and (pads := inputs[1]) is not None:
        amounts = pads.elements or (None,) * (2 * first.rank)
        return [size if amounts[axis :: first.rank] == (0, 0) else None for axis, size in enumerate(first.known_shape)]
    if op_type in ("Tile", "Resize", "Trilu", "TopK") and first.known_shape is not None:
        return [None] * first.rank
    return None


def computed_elements(op_type: str, inputs: Inputs, attributes: Attributes) -> tuple[Dim, ...] | None:
    """The content of an output that holds sizes. None stands for a size that is new."""
    values = [value for value in inputs if value is not None]
    if op_type == "Shape" and values[0].known_shape is not None:
        return values[0].known_shape[attributes.get("start") : attributes.get("end")]
    if op_type == "Size" and values[0].known_shape is not None:
        return (_product(values[0].known_shape),)
    parts = [value.elements for value in values if value.elements is not None]
    if not parts or len(parts) < len(values):
        return None
    if op_type == "Concat":
        return sum(parts, ())
    if op_type in ("Squeeze", "Unsqueeze", "Reshape", "Identity", "Cast"):
        return parts[0]
    operands = [value.constant for value in values[1:] if value.constant is not None]
    if op_type in ("Gather", "Slice") and len(operands) == len(values) - 1:
        source = np.array(parts[0], object)
        if op_type == "Gather":
            return tuple(source[operands[0].reshape(-1)])
        return tuple(source[operands[0][0] : operands[1][0] : operands[3][0] if len(operands) > 3 else 1])
    is_never_negative = all(isinstance(size, str) or (size or 0) >= 0 for part in parts for size in part)
    if op_type in ("Add", "Mul", "Div") and is_never_negative:
        return (None,) * max(map(len, parts))
    return None


def _product(sizes: Sequence[int | str]) -> Dim:
    free = [size for size in sizes if isinstance(size, str)]
    known = math.prod(size for size in sizes if isinstance(size, int))
    return known if not free or known == 0 else free[0] if len(free) == 1 and known == 1 else None


@functools.lru_cache(4096)
def _type_proto(dtype: np.dtype[Any], shape: tuple[int | str, ...] | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)


def _spec(proto: onnx.TypeProto) -> TensorSpec:
    tensor = proto.tensor_type
    dims = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim)
    return TensorSpec(
        onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), dims if tensor.HasField("shape") else None
    )
