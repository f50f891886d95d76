"""value_info.json, which gives inputs as `{"data": [1, [1, 3, 224, 224]]}`. The type is ONNX's number, not Caffe2's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from devplace import near_misses
from devplace.errors import FileError
from devplace.files import read_bytes, read_text
from devplace.net import limits
from devplace.tensors import TensorSpec

_ONNX_TYPES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64"),
    *("object", "bool", "float16", "float64", "uint32", "uint64"),
)
_EXAMPLE = '{"data": [1, [1, 3, 224, 224]]}'


def read_value_info(path: Path) -> dict[str, TensorSpec]:
    if mistake := near_misses.explain(read_bytes(path)):
        raise FileError(f"{path} {mistake}")
    text = read_text(path)
    try:
        entries = json.loads(text, parse_float=_whole_if_possible)
    except (ValueError, RecursionError) as error:
        cause = "truncated" if text.count("{") > text.count("}") else "not valid JSON"
        raise FileError(f"{path} is {cause}: {error}. Write it as {_EXAMPLE}, or remove it.") from None
    if not isinstance(entries, dict):
        raise FileError(f"{path} does not map names to types and shapes. Write it as {_EXAMPLE}, or remove it.")
    return {name: _spec(path, name, entry) for name, entry in entries.items()}


def _whole_if_possible(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _spec(path: Path, name: str, entry: Any) -> TensorSpec:
    match entry:
        case [int(number), shape] if type(number) is int and 1 <= number <= len(_ONNX_TYPES) and _is_shape(shape):
            dims = None if shape is None else tuple(None if dim == -1 else dim for dim in shape)
            return TensorSpec(np.dtype(_ONNX_TYPES[number - 1]), dims)
    raise FileError(
        f"{path}: the entry {name!r} is not an ONNX type number and a shape. Write it as {_EXAMPLE}, or remove it."
    )


def _is_shape(shape: object) -> bool:
    if not isinstance(shape, list):
        return shape is None
    return len(shape) <= limits.MAX_RANK and all(
        dim is None or (isinstance(dim, str) and not dim.isdigit()) or (type(dim) is int and -1 <= dim < 2**63)
        for dim in shape
    )


def value_info_json(specs: Mapping[str, TensorSpec]) -> bytes:
    entries = {name: [_ONNX_TYPES.index(np.dtype(spec.dtype).name) + 1, spec.shape] for name, spec in specs.items()}
    return f"{json.dumps(entries)}\n".encode()
