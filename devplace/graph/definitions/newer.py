"""What the opsets after 21 add, where ONNX has no function for it."""

from typing import Any

import numpy as np
import onnx_ir as ir

from devplace.graph import inference
from devplace.graph.control import along_given_axis, loop
from devplace.graph.definitions.table import OWN_OPSET, Outputs, definition
from devplace.graph.nodes import operator_of
from devplace.graph.value import Value

_OPSET = 21


def is_newer(node: ir.Node) -> bool:
    """Later opsets add operators, attributes and forms, and leave the meaning of the rest as it was."""
    if node.meta.get(OWN_OPSET, _OPSET) <= _OPSET or operator_of(node) != node.op_type:
        return False
    if not inference.has_schema(node.op_type, _OPSET):
        return True
    schema, first = inference.schema_of(node.op_type, _OPSET), next(iter(node.inputs), None)
    if len(node.inputs) > schema.max_input or not set(node.attributes) <= set(schema.attributes):
        return True
    match node.op_type:
        case "Gemm" if node.meta[OWN_OPSET] >= 29:
            return first is None or first.shape is None or first.shape.rank() != 2
        case "Mod" if node.meta[OWN_OPSET] >= 28:
            is_whole = first is not None and first.dtype is not None and first.dtype.is_integer()
            return not is_whole and not node.attributes.get_int("fmod", 0)
        case "Range":
            return first is not None and first.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        case "GatherND" | "ScatterND" if node.meta[OWN_OPSET] >= 29 and node.inputs[1] is not None:
            return node.inputs[1].dtype != ir.DataType.INT64 or node.attributes.get_string("reduction") == "mean"
    return node.op_type == "ScatterElements" and node.attributes.get_string("reduction") == "mean"


@definition("Log1p")
def log_of_one_plus(x: Value) -> Outputs:
    # The second term gives back what rounding took from the sum, and is 0 to the first order.
    total = x + 1
    is_ordinary = (total > 0) & (x < 1)
    return [x.g.op("Log", total) - x.g.where(is_ordinary, total - 1 - x, 0) / x.g.where(is_ordinary, total, 1)]


@definition("Expm1")
def exp_minus_one(x: Value) -> Outputs:
    exponential = x.g.op("Exp", x)
    return [x.g.op("Tanh", x * 0.5) * (exponential + 1)]


@definition("CumProd")
def cumulative_product(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Outputs:
    """Factor by factor, which also holds for the gradient where some are 0."""
    return [along_given_axis(axis % x.rank, x.rank, lambda along: _products(x, along, exclusive, reverse))]


def _products(x: Value, along: int, exclusive: int, reverse: int) -> Value:
    rows = x.move_axis(along, 0)
    rows = rows.slice(0, -1, None, -1) if reverse else rows

    def multiply(index: Value, states: list[Value]) -> tuple[None, list[Value], list[Value]]:
        product = states[0] * rows.gather(index)
        return None, [product], [states[0] if exclusive else product]

    _, products = loop(x.g, multiply, [x.g.full(rows.dims[1:], 1, x.dtype)], count=rows.dim(0))
    return (products.slice(0, -1, None, -1) if reverse else products).move_axis(0, along)


@definition("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Outputs:
    g, axis = cache.g, cache.axis(axis)
    places = g.range(update.dim(axis)).with_rank(cache.rank - axis)
    places = places if starts is None else places + starts.with_rank(cache.rank)
    places = places % cache.dim(axis) if mode == "circular" else places
    return [g.op("ScatterElements", cache, places.expand(update.dims), update, axis=axis)]


@definition("Gemm")
def gemm_of_any_rank(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Outputs:
    product = (a.move_axis(-1, -2) if transA and a.rank > 1 else a) @ (b.transpose() if transB else b) * alpha
    return [product if c is None or not beta else product + c * beta]


@definition("Mod")
def floored_modulo(a: Value, b: Value, *, fmod: int = 0) -> Outputs:
    if fmod or a.dtype.kind in "iu":
        return [a.g.op("Mod", a, b, fmod=fmod)]
    rest = a.g.op("Mod", a, b, fmod=1)
    return [a.g.where(rest * a.g.op("Sign", b) < 0, rest + b, rest)]


@definition("GatherND")
def gather_by_narrow_indices(x: Value, indices: Value, *, batch_dims: int = 0) -> Outputs:
    return [x.g.op("GatherND", x, indices.cast(np.int64), batch_dims=batch_dims)]


@definition("ScatterND")
def scatter_tuples(x: Value, indices: Value, updates: Value, **settings: Any) -> Outputs:
    return _scatter("ScatterND", x, indices.cast(np.int64), updates, **settings)


@definition("ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, **settings: Any) -> Outputs:
    return _scatter("ScatterElements", x, indices, updates, **settings)


def _scatter(op_type: str, x: Value, indices: Value, updates: Value, reduction: str = "none", **axis: int) -> Outputs:
    g = x.g
    if reduction != "mean":
        return [g.op(op_type, x, indices, updates, reduction=reduction, **axis)]
    ones = [g.full(g.op("Shape", like), 1, x.dtype) for like in (x, updates)]
    counts = g.op(op_type, ones[0], indices, ones[1], reduction="add", **axis)
    return [g.op(op_type, x, indices, updates, reduction="add", **axis) / counts]


@definition("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Outputs:
    y = x.g.op("SpaceToDepth", x, blocksize=blocksize)
    if mode == "DCR":
        return [y]
    return [y.reshape([x.dim(0), blocksize**2, x.dim(1), y.size(2)]).transpose(0, 2, 1, 3).reshape_like(y)]


@definition("Cast")
def cast(x: Value, *, round_mode: str = "up", **settings: Any) -> Outputs:
    """The rounding mode only concerns a type that opset 21 lacks."""
    return [x.g.op("Cast", x, **settings)]


@definition("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Outputs:
    wide = np.float32 if start.dtype.itemsize == 2 and start.dtype.kind != "i" else start.dtype
    return [start.g.op("Range", start.cast(wide), limit.cast(wide), delta.cast(wide)).cast(start.dtype)]


@definition("QuantizeLinear")
def quantize(x: Value, scale: Value, zero: Value | None = None, *, precision: int = 0, **settings: Any) -> Outputs:
    dtype = ir.DataType(precision).numpy() if precision else scale.dtype
    return [x.g.op("QuantizeLinear", x.cast(dtype), scale.cast(dtype), zero, **settings)]


@definition("DequantizeLinear")
def dequantize(x: Value, scale: Value, zero: Value | None = None, *, output_dtype: int = 0, **settings: Any) -> Outputs:
    dtype = ir.DataType(output_dtype).numpy() if output_dtype else scale.dtype
    return [x.g.op("DequantizeLinear", x, scale.cast(dtype), zero, **settings)]
