"""Packing, padding and masking sequences."""

import numpy as np

from cases import Case, cases, operator, single
from cases.ragged import draw_lengths, draw_rows, index_type


@cases("PackSegments")
def pack(draw, op_type):
    lengths, has_mask = draw_lengths(draw).astype(index_type(draw)), draw.flag()
    rows = draw_rows(draw, lengths.sum(), draw.pick(np.float32, np.float32, np.int32, np.int64))
    # With no rows at all, Caffe2 leaves the padding unset.
    args = {"max_length": draw.maybe(draw.int(1, 6)) if len(rows) else None, "pad_minf": draw.flag()}
    return single(op_type, [lengths, rows], 1 + has_mask, return_presence_mask=has_mask, **args)


@cases("UnpackSegments")
def unpack(draw, op_type):
    lengths, limit = draw_lengths(draw).astype(index_type(draw)), draw.maybe(draw.int(1, 6))
    shape = [len(lengths), limit or lengths.max(initial=0) + draw.flag(), *draw.shape(0, 2, 3)]
    return single(op_type, [lengths, draw.array(shape, draw.pick(np.float32, np.int32, np.int64))], max_length=limit)


@cases("PackRNNSequence")
def pack_time_major(draw, op_type):
    lengths = draw_lengths(draw)
    return single(op_type, [draw_rows(draw, lengths.sum(), draw.number_type(), fewest=1), lengths])


@cases("UnpackRNNSequence", "ReversePackedSegs")
def time_major(draw, op_type):
    lengths, is_reversal = draw_lengths(draw), op_type == "ReversePackedSegs"
    shape = [lengths.max(initial=0) + draw.flag(), len(lengths), *draw.shape(1, 1 if is_reversal else 2, 3)]
    if is_reversal:
        return single(op_type, [draw.array(shape, draw.any_type()), lengths.astype(index_type(draw))])
    return single(op_type, [draw.array(shape, draw.number_type()), lengths])


@cases("VariableLengthSequencePadding")
def clear_after_ends(draw, op_type):
    lengths = draw_lengths(draw)
    inputs = {
        "x": draw.floats([lengths.max(initial=0) + draw.flag(), len(lengths), draw.int(1, 3)]),
        "lengths": lengths,
    }
    return Case([operator(op_type, list(inputs), ["x"]), operator("Copy", ["x"], ["y"])], inputs, ["y"])


@cases("AddPadding", "RemovePadding", "GatherPadding")
def padding(draw, op_type):
    before, after = draw.pick(None, 0, 1, 2), draw.pick(None, -1, 0, 1, 3)
    first = 1 if before is None else before
    width = first + (first if after in (None, -1) else after)
    lengths = draw_lengths(draw, shortest=0 if op_type == "AddPadding" else width)
    rows = draw_rows(draw, lengths.sum(), draw.number_type())
    inputs = [rows, lengths, *(draw.array(rows.shape[1:], rows.dtype) for _ in range(2))]
    count = {"AddPadding": draw.int(1, 4), "RemovePadding": draw.int(1, 2), "GatherPadding": 2}[op_type]
    count = 2 if count == 1 and op_type == "RemovePadding" and len(rows) < width else count
    outputs = draw.int(1, 2) if width or count > 1 else 1
    return single(op_type, inputs[:count], outputs, padding_width=before, end_padding_width=after)


@cases("PadEmptySamples")
def pad_empty(draw, op_type):
    """Caffe2 leaves the added rows unset, so only the other segments are compared."""
    lengths = draw_lengths(draw, draw.int(1, 5))
    inputs = {"lengths": lengths, "rows": draw_rows(draw, lengths.sum(), draw.any_type())}
    ops = [
        operator(op_type, list(inputs), ["padded_lengths", "padded"]),
        operator("LengthsGather", ["padded", "padded_lengths", "filled"], ["kept"]),
    ]
    return Case(ops, {**inputs, "filled": np.flatnonzero(lengths)}, ["padded_lengths", "kept"])


def mask_case(draw, op_type, mode):
    shape = draw.shape(2, 4)
    axis = draw.int(0, len(shape) - 1)
    args = draw.pick({}, {"batch": draw.int(0, axis - 1)}) if axis else {}
    if mode == "sequence" and not args:
        args = {"repeat_from_axis": draw.maybe(draw.int(axis, len(shape) - 1) - draw.pick(0, len(shape)))}
    rows = int(np.prod(shape[args.get("batch", -1) + 1 : axis]))
    bounds = [draw.integers([rows + draw.flag()], 0, 5)] * (mode in ("sequence", "window"))
    args.update(fill_val=draw.maybe(-7.5), grad=draw.pick(None, None, 1), radius=draw.maybe(draw.int(0, 2)))
    return single(op_type, [draw.floats(shape), *bounds], mode=mode, axis=axis - draw.pick(0, len(shape)), **args)


@cases("SequenceMask")
def mask_by_row(draw, op_type):
    return mask_case(draw, op_type, draw.pick("sequence", "sequence", "window"))


@cases("SequenceMask")
def mask_triangle(draw, op_type):
    return mask_case(draw, op_type, draw.pick("upper", "upperdiag", "lower", "lowerdiag"))
