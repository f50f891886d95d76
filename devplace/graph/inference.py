"""The type and shape of one node's outputs, by ONNX's own inference."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph.value import SequenceSpec, Value
from devplace.tensors import Dim, TensorSpec

Inputs = Sequence[Value | None]

# Inference reads the content of inputs such as axes, pads and scales, which are all short.
_LONGEST_OPERAND = 64


def has_schema(op_type: str, opset: int) -> bool:
    return bool(onnx.defs.has(op_type, opset))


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
    shape: tuple[Dim, ...] | None
    is_sequence: bool
    content: bytes | None

    @classmethod
    def of(cls, value: Value) -> "_Operand":
        array = value.constant
        if value.items is not None:
            return cls(value.dtype, value.items.shape, True, None)
        if array is None or array.size > _LONGEST_OPERAND or array.ndim > 1 or array.dtype.kind not in "biuf":
            return cls(value.dtype, value.known_shape, False, None)
        return cls(array.dtype, array.shape, False, array.tobytes())


@functools.lru_cache(4096)  # A net repeats its blocks.
def _infer(
    op_type: str, operands: tuple[_Operand | None, ...], attributes: tuple[bytes, ...], outputs: int, opset: int
) -> tuple[TensorSpec, ...]:
    names = ["" if operand is None else f"input {position}" for position, operand in enumerate(operands)]
    node = onnx.NodeProto(op_type=op_type, input=names, output=[f"output {index}" for index in range(outputs)])
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    present = {name: operand for name, operand in zip(names, operands, strict=True) if operand is not None}
    types = {name: _type_proto(*operand[:3]) for name, operand in present.items()}
    data = {
        name: onnx.numpy_helper.from_array(np.frombuffer(content, dtype).reshape(-1 if shape else ()))
        for name, (dtype, shape, _, content) in present.items()
        if content is not None
    }
    inferred = onnx.shape_inference.infer_node_outputs(
        schema_of(op_type, opset), node, types, data, opset_imports=[onnx.helper.make_opsetid("", opset)]
    )
    specs = tuple(_spec(inferred[name]) for name in node.output)
    if any(isinstance(dim, int) and dim < 0 for spec in specs for dim in spec.shape or ()):
        raise ValueError("its output would have a negative size")
    return specs


def type_proto(value: Value) -> onnx.TypeProto:
    return _type_proto(*_Operand.of(value)[:3])


@functools.lru_cache(4096)
def _type_proto(dtype: np.dtype[Any], shape: tuple[Dim, ...] | None, is_sequence: bool) -> onnx.TypeProto:
    tensor = onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)
    return onnx.helper.make_sequence_type_proto(tensor) if is_sequence else tensor


def _spec(proto: onnx.TypeProto) -> TensorSpec:
    if proto.HasField("sequence_type"):
        return SequenceSpec(*_spec(proto.sequence_type.elem_type))
    tensor = proto.tensor_type
    dims = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim)
    return TensorSpec(
        onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), dims if tensor.HasField("shape") else None
    )
