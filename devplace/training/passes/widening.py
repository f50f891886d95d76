"""A model that is stored in half precision, computed in float32."""

import numpy as np
import onnx_ir as ir

HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type", "softmax_precision", "precision")


def half_types(model: ir.Model) -> set[ir.DataType]:
    """The half-precision types in which the model has weights. A Cast alone does not count."""
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    tensors = (value.const_value for value in values if value.const_value is not None)
    return {tensor.dtype for tensor in tensors if tensor.dtype in HALF_TYPES and tensor.size > 1}


def widen(model: ir.Model) -> None:
    """In place, every float16 and bfloat16 becomes float32: weights, constants, inputs, outputs and casts."""
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs)):
            if value.type is not None:
                value.type = _wide_type(value.type)
            if value.const_value is not None:
                value.const_value = _wide_tensor(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, _wide_tensor(attribute.as_tensor()))
                elif name in _TYPE_ATTRIBUTES and attribute.value in HALF_TYPES:
                    node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT.value)


def _wide_type(given: ir.TypeProtocol) -> ir.TypeProtocol:
    """A new object, since a clone of a model shares its types."""
    if given.dtype not in HALF_TYPES:
        return given
    if isinstance(given, ir.SequenceType | ir.OptionalType):
        return type(given)(_wide_type(given.elem_type))
    return ir.TensorType(ir.DataType.FLOAT)


def _wide_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name) if tensor.dtype in HALF_TYPES else tensor
