"""Operators on quantized values, as their floating-point operator between dequantizing and quantizing."""

from typing import Any

import numpy as np

from devplace.graph.definitions.table import DEFINITIONS, Outputs, definition, refuse
from devplace.graph.value import Value


@definition("com.microsoft.MatMulNBits")
def packed_product(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    **layout: int,
) -> Outputs:
    y = x @ unpacked_weights(packed, scales, zeros, groups, **layout).transpose()
    return [y if bias is None else y + bias]


def unpacked_weights(
    packed: Value,
    scales: Value,
    zeros: Value | None,
    groups: Value | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """MatMulNBits' weights, shaped [N, K]."""
    refuse(weight_prepacked=weight_prepacked, bits_that_do_not_divide_a_byte=8 % bits)
    blocks, dtype = -(-K // block_size), scales.dtype
    levels, scales = _unpacked(packed.reshape([N, -1]), bits).cast(dtype), scales.reshape([N, blocks])
    if zeros is None:
        zeros = packed.g.constant(np.full((1, blocks), 2 ** (bits - 1), dtype))
    elif zeros.dtype == np.uint8:
        zeros = _unpacked(zeros.reshape([N, -1]), bits).slice(1, 0, blocks).cast(dtype)
    else:
        zeros = zeros.reshape([N, blocks])
    if groups is not None:
        groups = groups.slice(0, 0, K)
        return (levels.slice(1, 0, K) - zeros.gather(groups, 1)) * scales.gather(groups, 1)
    weights = ((levels.reshape([N, blocks, block_size]) - zeros.unsqueeze(2)) * scales.unsqueeze(2)).flatten(1)
    return weights if blocks * block_size == K else weights.slice(1, 0, K)


@definition("com.microsoft.GatherBlockQuantized")
def gather_packed(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Outputs:
    if table.dtype == np.uint8:
        rows, width = table.shape[0], table.size(1) * 8 // bits
        refuse(a_table_that_is_no_matrix=table.rank != 2 or not isinstance(rows, int) or not isinstance(width, int))
        layout: dict[str, Any] = {"N": rows, "K": width, "block_size": block_size, "bits": bits}
        return [unpacked_weights(table, scales, zeros, None, **layout).gather(indices)]
    weights = table.g.op("DequantizeLinear", table, scales, zeros, axis=quantize_axis, block_size=block_size)
    return [weights.gather(indices, gather_axis)]


@definition("com.microsoft.DynamicQuantizeMatMul")
def quantizing_product(
    x: Value, w: Value, w_scale: Value, w_zero: Value | None = None, bias: Value | None = None
) -> Outputs:
    levels, scale, zero = x.g.ops("DynamicQuantizeLinear", x, outputs=3)
    return integer_product_to_float(levels, w, scale, w_scale, zero, w_zero, bias)


@definition("com.microsoft.MatMulIntegerToFloat")
def integer_product_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Outputs:
    y = a.g.op("MatMulInteger", a, b, a_zero, b_zero).cast(a_scale.dtype) * (a_scale * b_scale)
    return [y if bias is None else y + bias]


@definition("com.microsoft.QuantizeLinear")
def quantize(x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Outputs:
    return [x.g.op("QuantizeLinear", x, scale, zero, axis=axis)]


@definition("com.microsoft.DequantizeLinear")
def dequantize(x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Outputs:
    return [x.g.op("DequantizeLinear", x, scale, zero, axis=axis)]


@definition("QLinearConv")
def quantized_convolution(*inputs: Value, **geometry: Any) -> Outputs:
    g, (x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias) = inputs[0].g, inputs
    operands = [g.op("DequantizeLinear", x, x_scale, x_zero), g.op("DequantizeLinear", w, w_scale, w_zero, axis=0)]
    operands += [levels.cast(x_scale.dtype) * (x_scale * w_scale) for levels in bias]
    return [g.op("QuantizeLinear", g.op("Conv", *operands, **geometry), y_scale, y_zero)]


def _between_quantizations(op_type: str) -> Any:
    """The inputs come in threes, each with its scale and zero point, and those of the result follow."""

    def build(*inputs: Value | None, **settings: Any) -> Outputs:
        g = next(value for value in inputs if value is not None).g
        count = (len(inputs) - 1) // 3
        operands = [g.op("DequantizeLinear", *inputs[3 * at : 3 * at + 3], axis=-1) for at in range(count)]
        refuse(channels_last=settings.pop("channels_last", 0))
        return [g.op("QuantizeLinear", g.op(op_type, *operands, **settings), *inputs[3 * count :])]

    return build


DEFINITIONS.add("QLinearMatMul", _between_quantizations("MatMul"))
for _op_type in ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid"):
    DEFINITIONS.add(f"com.microsoft.QLinear{_op_type}", _between_quantizations(_op_type))


def _unpacked(rows: Value, bits: int) -> Value:
    """Each byte's numbers, the lowest bits first."""
    if bits == 8:
        return rows
    parts = [rows.g.op("BitShift", rows, shift, direction="RIGHT").unsqueeze(2) for shift in range(0, 8, bits)]
    return rows.g.op("BitwiseAnd", rows.g.concat(parts, 2), 2**bits - 1).flatten(1)
