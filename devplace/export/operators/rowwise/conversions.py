"""Quantising and restoring whole tables."""

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.rowwise import grids
from devplace.export.operators.rowwise.layouts import RowLayout, bits_of, scaled
from devplace.export.rules import rule
from devplace.graph import Value

_NARROWEST_SPAN = 1e-10


@rule("FloatToFused8BitRowwiseQuantized", "HalfFloatToFused8BitRowwiseQuantized")
def quantize_with_single_scales(op: OpContext, table: Value) -> Value:
    return _with_leading_axes(RowLayout.of(op.type).fuse(*grids.single_grid(_rows(table).cast(np.float32))), table)


@rule(
    *(f"{source}ToFused8BitRowwiseQuantizedHalfScaleBias" for source in ("Float", "HalfFloat")),
    *(
        f"{source}ToFused{form}RowwiseQuantized"
        for source in ("Float", "Half")
        for form in ("2Bit", "4Bit", "2BitFake", "4BitFake")
    ),
)
def quantize_with_half_scales(op: OpContext, table: Value) -> Value:
    rows, bits, layout = _rows(table).cast(np.float32), bits_of(op.type), RowLayout.of(op.type)
    if isinstance(width := rows.dim(1), int) and width % layout.codes_per_byte:
        raise op.error(f"its rows have {width} numbers, not a multiple of {layout.codes_per_byte}. Pad the table.")
    is_greedy = bits < 8 and "GREEDY" in op.source.engine.split(",")
    low, high = grids.greedy_range(rows, bits) if is_greedy else grids.extremes(rows)
    codes, scale, bias = grids.half_grid(rows, low, high, bits)
    return _with_leading_axes(layout.fuse(codes, scale if "Fake" in op.type else grids.nonzero(scale), bias), table)


@rule(
    *(f"Fused{bits}BitRowwiseQuantizedToFloat" for bits in (2, 4, 8)),
    "Fused8BitRowwiseQuantizedHalfScaleBiasToFloat",
    "Fused8BitRowwiseQuantizedHalfScaleBiasToHalfFloat",  # In spite of its name, Caffe2 gives float32.
)
def restore(op: OpContext, table: Value) -> Value:
    return _with_leading_axes(RowLayout.of(op.type).restore(_rows(table)), table)


@rule("Fused2BitRowwiseQuantizedToHalf", "Fused4BitRowwiseQuantizedToHalf", "Fused8BitRowwiseQuantizedToHalfFloat")
def restore_as_half(op: OpContext, table: Value) -> Value:
    # Caffe2 multiplies and adds with one rounding, and a second would at times give the next float16.
    rows = RowLayout.of(op.type).restore(_rows(table), np.float64)
    return _with_leading_axes(rows.cast(np.float32).cast(np.float16), table)


@rule("FloatToRowwiseQuantized8Bits")
def quantize_with_separate_scales(op: OpContext, table: Value) -> tuple[Value, Value]:
    rows = table.flatten()
    low, high = grids.extremes(rows)
    scale = op.g.where(high - low < _NARROWEST_SPAN, 1, (high - low) / 255)
    halves_rounded_up = ((rows - low) * grids.reciprocal(scale)).cast(np.float64) + 0.5
    return halves_rounded_up.cast(np.uint8).reshape_like(table), op.g.concat([scale, low], 1)


@rule("Rowwise8BitQuantizedToFloat")
def restore_with_separate_scales(op: OpContext, codes: Value, scale_bias: Value) -> Value:
    return scaled(codes, scale_bias)


def _rows(table: Value) -> Value:
    return table.flatten(table.rank - 1)


def _with_leading_axes(rows: Value, table: Value) -> Value:
    return rows if table.rank == 2 else rows.reshape([*table.dims[:-1], rows.dim(1)])
