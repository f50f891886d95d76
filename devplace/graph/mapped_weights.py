"""The weights inside a large .onnx file, left in the file until they are used."""

import math
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from devplace import wire
from devplace.files import release_pages
from devplace.tensors import Array

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
_MAPPED_FROM_BYTES = 1 << 16


def split_weights(content: wire.Buffer) -> tuple[bytes, dict[str, ir.LazyTensor]]:
    """The model's message without the values of its large initializers, and those by name. Raises WireError."""
    weights: dict[str, ir.LazyTensor] = {}

    def slimmed(field: wire.Field, path: tuple[int, ...]) -> bytes:
        if field[:2] != (path[0], wire.DELIMITED) or field.end - field.body < _MAPPED_FROM_BYTES:
            return content[field.start : field.end]
        inner = wire.fields(content, field.body, field.end)
        body = b"".join(slimmed(each, path[1:]) for each in inner) if path[1:] else _cut(content, field, weights)
        return wire.header(field.number, len(body)) + body

    return b"".join(slimmed(field, (MODEL_GRAPH, GRAPH_INITIALIZER)) for field in wire.fields(content)), weights


def _cut(content: wire.Buffer, tensor: wire.Field, weights: dict[str, ir.LazyTensor]) -> bytes:
    """A tensor without its values, which go to `weights`. Anything odd is left whole, to protobuf."""
    fields = [field for field, _ in zip(wire.fields(content, tensor.body, tensor.end), range(256), strict=False)]
    raw = [field for field in fields if field[:2] == (TENSOR_RAW_DATA, wire.DELIMITED)]
    if len(raw) == 1 and fields[-1].end == tensor.end:
        rest = content[tensor.body : raw[0].start] + content[raw[0].end : tensor.end]
        header, size = onnx.TensorProto.FromString(rest), raw[0].end - raw[0].body
        if (dtype := _whole_bytes(header.data_type)) and min(header.dims, default=0) > 0:
            values = np.frombuffer(content, np.uint8, size, raw[0].body)
            if math.prod(header.dims) * dtype.itemsize == size:
                release_pages(values)
                weights[header.name] = ir.LazyTensor(
                    partial(_aligned, values.view(dtype.numpy()).reshape(header.dims)),
                    dtype,
                    ir.Shape(header.dims),
                    name=header.name,
                    doc_string=header.doc_string or None,
                    metadata_props={entry.key: entry.value for entry in header.metadata_props},
                )
                return rest
    return content[tensor.body : tensor.end]


def _whole_bytes(data_type: int) -> ir.DataType | None:
    try:
        return dtype if (dtype := ir.DataType(data_type)).bitwidth % 8 == 0 else None
    except (ValueError, TypeError):
        return None


def _aligned(view: Array) -> ir.Tensor[Array]:
    """Protobuf puts a tensor at any offset, and native code expects its elements to be aligned."""
    array = np.require(view, requirements="A")
    release_pages(view)
    return ir.Tensor(array)
