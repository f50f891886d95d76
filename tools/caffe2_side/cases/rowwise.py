"""Row-wise quantised tables and their look-ups."""

import numpy as np

from cases import cases, single
from cases.ragged import draw_indices, draw_lengths

BITS = (2, 4, 8)


def numbers(draw, shape, dtype=np.float32):
    """Rows of many magnitudes, some of them constant, far from zero, or with ties to round. None mixes 0 and -0."""
    x = draw.rng.normal(size=shape) * draw.pick(1, 1, 1, 1e-3, 1e-6, 1e-8, 900)
    x = draw.pick(x, x, x + 3, np.round(x * 4) / 4).astype(dtype) + dtype(0)
    if x.ndim > 1:
        x[:1] = draw.pick(x[:1], x[:1], 0, -0.0, 0.3)
    return x


def fused_table(draw, op_type, leading):
    scale_type = np.float32 if "8Bit" in op_type and "HalfScale" not in op_type else np.float16
    scale_bias = draw.floats([*leading, 2]) * draw.pick([0.01, 1], [0.01, 1], [1e-6, 0], [0, 100])
    codes = draw.integers([*leading, draw.int(1, 9)], 0, 255, np.uint8)
    return np.concatenate([codes, scale_bias.astype(scale_type).view(np.uint8)], -1)


@cases(
    *(f"{x}ToFused8BitRowwiseQuantized{form}" for x in ("Float", "HalfFloat") for form in ("", "HalfScaleBias")),
    *(f"{x}ToFused{n}Bit{form}RowwiseQuantized" for x in ("Float", "Half") for n in (2, 4) for form in ("", "Fake")),
)
def quantize(draw, op_type):
    rows = [draw.int(0, 4)]
    leading = rows if "Fake" in op_type else draw.pick(rows, rows, [], [2, *rows])
    width = 4 * draw.int(1, 10) if "8Bit" not in op_type and "Fake" not in op_type else draw.int(1, 40)
    x = numbers(draw, [*leading, width], np.float16 if op_type.startswith("Half") else np.float32)
    # Caffe2's greedy search never ends on a row so narrow that float32 loses its steps.
    spans = np.ptp(x.astype(np.float64), axis=-1)
    is_narrow = np.any((spans > 0) & (spans < 1e-4 * np.abs(x).max(-1)))
    return single(op_type, [x], engine=None if is_narrow else draw.maybe("GREEDY"))


@cases(
    *(f"Fused{bits}BitRowwiseQuantizedTo{target}" for bits in (2, 4) for target in ("Float", "Half")),
    *(f"Fused8BitRowwiseQuantized{form}To{y}" for form in ("", "HalfScaleBias") for y in ("Float", "HalfFloat")),
)
def restore(draw, op_type):
    table = fused_table(draw, op_type, draw.ints(draw.pick(0, 1, 1, 2), 0, 4))
    return single(op_type, [table])._replace(rtol=1e-6, atol=3e-7)


@cases("FloatToRowwiseQuantized8Bits")
def quantize_separately(draw, op_type):
    return single(op_type, [numbers(draw, [draw.int(0, 4), *draw.shape(0, 2, 6)])], 2)._replace(rtol=0, atol=0)


@cases("Rowwise8BitQuantizedToFloat")
def restore_separately(draw, op_type):
    codes = draw.integers([draw.int(0, 4), *draw.shape(0, 2)], 0, 255, np.uint8)
    return single(op_type, [codes, draw.floats([len(codes), 2])])


@cases("GatherFused8BitRowwise")
def gather(draw, op_type):
    return single(op_type, [fused_table(draw, op_type, [5]), draw_indices(draw, draw.int(0, 6), 5)])


@cases(
    *(f"SparseLengths{how}Fused{bits}BitRowwise" for how in ("Sum", "Mean", "WeightedSum") for bits in BITS),
    *(f"SparseLengths{how}{bits}BitRowwiseSparse" for how in ("Sum", "Mean", "WeightedSum") for bits in BITS),
    *(f"SparseLengths{how}8BitsRowwise" for how in ("Sum", "Mean", "WeightedSum", "WeightedMean")),
)
def bags(draw, op_type):
    lengths, table, extras = draw_lengths(draw), fused_table(draw, op_type, [5]), []
    indices = draw_indices(draw, lengths.sum(), 5)
    if op_type.endswith("Sparse"):
        mapping = draw.integers([5], -2, 4).clip(-1)
        extras = [draw.pick(mapping, mapping, np.int32([0]))]
    elif "8Bits" in op_type:
        table = draw.integers([5, *draw.shape(0, 2)], 0, 255, np.uint8)
        extras = [draw.floats([5, 2]) * np.float32([0.01, 1])]
    weights = [draw.floats(indices.shape)] * ("Weighted" in op_type)
    return single(op_type, [table, *weights, indices, lengths, *extras])._replace(atol=5e-5)
