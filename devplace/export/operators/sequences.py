"""Sequences of different lengths: packing them into a batch, padding them and masking them."""

import math
from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common import segments
from devplace.export.rules import rule
from devplace.graph import Value
from devplace.graph.guards import checked, checked_indices

_TRIANGLES = {"upper": "Greater", "upperdiag": "GreaterOrEqual", "lower": "Less", "lowerdiag": "LessOrEqual"}


@rule("PackSegments")
def pack(
    op: OpContext,
    lengths: Value,
    rows: Value,
    *,
    max_length: int = -1,
    pad_minf: bool = False,
    return_presence_mask: bool = False,
) -> Sequence[Value]:
    lengths = segments.checked_lengths(lengths, rows.dim(0))
    slots = segments.slots_of(lengths, segments.largest_of(lengths) if max_length == -1 else max_length)
    packed = segments.gather_or_fill(rows, slots, -math.inf if pad_minf and rows.dtype.kind == "f" else 0)
    return [packed, slots >= 0] if return_presence_mask else [packed]


@rule("UnpackSegments")
def unpack(op: OpContext, lengths: Value, packed: Value, *, max_length: int = -1) -> Value:
    ids, positions = _places(lengths if max_length == -1 else op.g.op("Min", lengths, max_length))
    return _gather_pairs(packed, ids, positions)


@rule("PackRNNSequence")
def pack_time_major(op: OpContext, rows: Value, lengths: Value) -> Value:
    lengths = checked(lengths, segments.total_of(lengths) <= rows.dim(0), "there are rows for all lengths")
    return segments.gather_or_fill(rows, segments.slots_of(lengths, segments.largest_of(lengths)).transpose())


@rule("UnpackRNNSequence")
def unpack_time_major(op: OpContext, packed: Value, lengths: Value) -> Value:
    ids, positions = _places(lengths)
    return _gather_pairs(packed, positions, ids)


@rule("ReversePackedSegs")
def reverse(op: OpContext, packed: Value, lengths: Value) -> Value:
    times, ends = op.g.range(packed.dim(0)).unsqueeze(1), lengths.cast(np.int64)
    sources = op.g.where(times < ends, ends - 1 - times, times)
    return op.g.refine(_gather_pairs(packed, sources, op.g.range(packed.dim(1))), packed.shape)


@rule("VariableLengthSequencePadding")
def clear_after_ends(op: OpContext, packed: Value, lengths: Value) -> Value:
    is_present = op.g.range(packed.dim(0)).unsqueeze(1) < lengths.cast(np.int64)
    return op.g.where(is_present.with_rank(packed.rank), packed, 0)


@rule("AddPadding")
def add_padding(
    op: OpContext, rows: Value, lengths: Value | None = None, first: Value | None = None, last: Value | None = None
) -> tuple[Value, Value]:
    g, (before, after), lengths = op.g, _padding_widths(op), _lengths_or_whole(rows, lengths)
    row = [1, *rows.dims[1:]]
    first = g.full(row, 0, rows.dtype) if first is None else first.reshape(row)
    last = first if last is None else last.reshape(row)
    padded_lengths = lengths + (before + after)
    ids = segments.segment_ids(padded_lengths, rows.dim(0) + lengths.dim(0) * (before + after))
    positions = segments.positions_of(padded_lengths, ids) - before
    inside = segments.starts_of(lengths).gather(ids) + positions
    sources = g.where(positions < 0, -2, g.where(positions < lengths.cast(np.int64).gather(ids), inside, -1))
    return g.concat([rows, first, last]).gather(sources), padded_lengths


@rule("RemovePadding")
def remove_padding(op: OpContext, rows: Value, lengths: Value | None = None) -> tuple[Value, Value]:
    (before, after), lengths = _padding_widths(op), _lengths_or_whole(rows, lengths)
    inner = lengths - (before + after)
    return rows.gather(segments.rows_of_ranges(segments.starts_of(lengths) + before, inner)), inner


@rule("GatherPadding")
def sum_padding(op: OpContext, rows: Value, lengths: Value) -> Sequence[Value]:
    before, after = _padding_widths(op)
    if before == after == 0:
        return [op.g.constant(0, np.int64)] * 2  # As in Caffe2, whatever the rows are.
    starts = segments.starts_of(lengths).unsqueeze(1)
    ends = starts + lengths.cast(np.int64).unsqueeze(1)
    first, last = (
        rows.gather(places.ravel()).sum([0]) for places in (starts + np.arange(before), ends + np.arange(-after, 0))
    )
    return [first, last] if op.output_count == 2 else [first + last]


@rule("PadEmptySamples", note="The added rows are zeros. Caffe2 leaves their memory unset.")
def pad_empty(op: OpContext, lengths: Value, *fields: Value) -> Sequence[Value]:
    padded_lengths = op.g.op("Max", lengths, 1)
    starts = op.g.where(lengths > 0, segments.starts_of(lengths), -1)
    slots = segments.rows_of_ranges(starts, padded_lengths)
    return [padded_lengths, *(segments.gather_or_fill(field, slots) for field in fields)]


@rule("SequenceMask")
def mask(
    op: OpContext,
    x: Value,
    bounds: Value | None = None,
    *,
    mode: str,
    axis: int = 1,
    batch: int | None = None,
    repeat_from_axis: int | None = None,
    radius: int = 10,
    fill_val: float = -math.inf,
    grad: bool = False,
) -> Value:
    g, axis = op.g, x.axis(axis)
    first = 0 if batch is None else x.axis(batch) + 1
    stop = x.rank if repeat_from_axis is None else x.axis(repeat_from_axis)
    if not first <= axis <= stop:
        raise op.error("'batch' must come before 'axis', and 'repeat_from_axis' must not. Correct the net.")
    rows, columns = g.range(x.size(first, axis)).unsqueeze(1), g.range(x.size(axis, stop))
    if mode in _TRIANGLES:
        is_masked = g.op(_TRIANGLES[mode], columns, rows)
    elif mode not in ("sequence", "window"):
        raise op.error(f"its mode {mode!r} is none of sequence, window, {', '.join(_TRIANGLES)}. Correct the net.")
    elif bounds is None:
        raise op.error(f"the mode {mode!r} needs a second input. Correct the net.")
    else:
        distances = columns - bounds.ravel().cast(np.int64).gather(rows)
        is_masked = distances >= 0 if mode == "sequence" else g.op("Abs", distances) > radius
    is_masked = is_masked.reshape([*x.dims[first:stop], *[1] * (x.rank - stop)])
    return g.refine(g.where(is_masked, 0 if grad else fill_val, x), x.shape)


def _places(lengths: Value) -> tuple[Value, Value]:
    """Each row's segment, and its position there."""
    ids = segments.segment_ids(lengths, segments.total_of(lengths))
    return ids, segments.positions_of(lengths, ids)


def _gather_pairs(packed: Value, outer: Value, inner: Value) -> Value:
    """`packed[outer, inner]`."""
    rows = packed.reshape([packed.size(0, 2), *packed.dims[2:]])
    claim = "the lengths fit the packed tensor"
    outer, inner = checked_indices(outer, packed.dim(0), claim), checked_indices(inner, packed.dim(1), claim)
    return rows.gather(outer * packed.dim(1) + inner)


def _padding_widths(op: OpContext) -> tuple[int, int]:
    before, after = op.arg("padding_width", int, 1), op.arg("end_padding_width", int, -1)
    if before < 0:
        raise op.error("its 'padding_width' is negative. Correct the net.")
    return before, before if after < 0 else after


def _lengths_or_whole(rows: Value, lengths: Value | None) -> Value:
    return rows.g.sizes([rows.dim(0)]).cast(np.int32) if lengths is None else lengths
