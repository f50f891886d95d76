"""The arrays in TensorProto messages. What is malformed raises ValueError, for the caller to say where."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from devplace.errors import NetError
from devplace.net import limits
from devplace.net.dtypes import dtype_of
from devplace.net.schema import Message
from devplace.tensors import Array, DType

_BFLOAT16_FORMAT = 1
_FIELDS = {"f4": "float_data", "f8": "double_data", "i8": "int64_data"}


def tensor_array(first: Message, others: Iterable[Message] = ()) -> Array:
    """The array that one message holds, or that several hold a segment each of. It is in memory only once."""
    pieces = [(first.segment.begin, _elements(first))]
    for segment in others:
        if (segment.dims, segment.data_type) != (first.dims, first.data_type):
            raise ValueError("its segments overlap, leave a gap or disagree")
        pieces.append((segment.segment.begin, _elements(segment)))
    if len(pieces) == 1:
        return shaped(pieces[0][1], first.dims)
    pieces.sort(key=lambda piece: piece[0])
    whole = np.empty(end := sum(len(elements) for _, elements in pieces), _dtype(first))
    while pieces:
        begin, elements = pieces.pop()
        if begin != end - len(elements):
            raise ValueError("its segments overlap, leave a gap or disagree")
        whole[begin:end], end = elements, begin
    return shaped(whole, first.dims)


def shaped(elements: Array, dims: Sequence[int]) -> Array:
    if len(dims) > limits.MAX_RANK:
        raise ValueError(f"it has more than {limits.MAX_RANK} dimensions")
    shape = tuple(dims)
    if min(shape, default=0) < 0 or math.prod(shape) != len(elements):
        raise ValueError(f"it has {len(elements):,} values for the shape {list(shape)}")
    return elements.reshape(shape)


def _elements(tensor: Message) -> Array:
    dtype = _dtype(tensor)
    if tensor.data_format:
        if tensor.data_format != _BFLOAT16_FORMAT or dtype != np.float32:
            raise ValueError(f"it has the unknown data format {tensor.data_format}")
        return (np.frombuffer(tensor.raw_data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype.kind == "O":
        return np.array(list(tensor.string_data), object)
    if stored := tensor.byte_data or tensor.raw_data:
        return np.frombuffer(stored, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(stored, dtype)
    if field := _FIELDS.get(dtype.str[1:]):
        return np.array(getattr(tensor, field), dtype)
    integers = np.array(tensor.int32_data, np.int32)
    return integers.astype(np.uint16).view(dtype) if dtype == np.float16 else integers.astype(dtype, copy=False)


def _dtype(tensor: Message) -> DType:
    try:
        return dtype_of(tensor.data_type)
    except NetError:
        raise ValueError(f"its element type ({tensor.data_type}) is not a number or a string") from None
