"""Segments: their lengths, their ids and reductions over them."""

import numpy as np

from cases import cases, single

REDUCTIONS = ("Sum", "Mean", "WeightedSum")


def draw_lengths(draw, count=None, shortest=0):
    """At times there is no segment, or all are empty."""
    count = draw.pick(0, 1, 2, 3, 3, 4, 5, 6) if count is None else count
    return draw.integers([count], 0, draw.pick(0, 2, 3, 3, 4, 4, 5)) + np.int32(shortest)


def draw_rows(draw, count, dtype=np.float32, fewest=0):
    return draw.array([count, *draw.shape(fewest, 2, 3)], dtype)


def index_type(draw):
    return draw.pick(np.int32, np.int64)


def draw_indices(draw, count, limit):
    return draw.integers([count], 0, limit - 1, index_type(draw))


def ids_of(lengths):
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)


@cases("LengthsToSegmentIds", "LengthsRangeFill", "LengthsToRanges")
def rewrite_lengths(draw, op_type):
    return single(op_type, [draw_lengths(draw)])


@cases("LengthsToOffsets")
def offsets(draw, op_type):
    return single(op_type, [draw_lengths(draw)], include_last_offset=draw.maybe(1))


@cases("LengthsToShape")
def equal_lengths(draw, op_type):
    return single(op_type, [np.full(draw.int(1, 4), draw.int(0, 5), np.int32)])


@cases("LengthsToWeights")
def weights(draw, op_type):
    return single(op_type, [draw_lengths(draw).astype(index_type(draw))], power=draw.pick(None, 1.0, 0.0, 1.7, -1.0))


@cases("SegmentIdsToLengths", "SegmentIdsToRanges")
def from_ids(draw, op_type):
    lengths = draw_lengths(draw)
    ids = ids_of(lengths).astype(index_type(draw))
    ids = ids if "Ranges" in op_type else draw.pick(ids, ids[None], ids[:, None])
    has_count = ids.size > 0 and draw.flag()  # With a count and no ids, Caffe2 crashes.
    return single(op_type, [ids, *[draw_rows(draw, len(lengths) + draw.int(0, 2))] * has_count])


@cases("LengthsSplit")
def split_evenly(draw, op_type):
    given = [draw.integers([1], 1, 4)] * draw.flag()
    return single(op_type, [draw_lengths(draw) * 2, *given], n_split=draw.maybe(2) if given else draw.int(1, 4))


@cases("LengthsTile")
def tile(draw, op_type):
    lengths = draw_lengths(draw)
    return single(op_type, [draw_rows(draw, len(lengths), draw.any_type()), lengths])


@cases("LengthsGather")
def gather(draw, op_type):
    lengths = draw_lengths(draw, draw.int(1, 5))
    chosen = draw_indices(draw, draw.int(0, 5), len(lengths))
    return single(op_type, [draw_rows(draw, lengths.sum(), draw.any_type()), lengths, chosen])


@cases("LengthsPad")
def pad(draw, op_type):
    lengths = draw_lengths(draw)
    args = {"target_length": int(lengths.max(initial=1)) + draw.int(0, 2), "padding_value": draw.pick(None, -2.7, 3.5)}
    return single(op_type, [draw_rows(draw, lengths.sum(), draw.number_type()), lengths], **args)


@cases("LengthsTopK")
def top(draw, op_type):
    lengths = draw_lengths(draw)
    return single(op_type, [np.round(draw.floats([lengths.sum()]), draw.flag()), lengths], 2, k=draw.int(1, 5))


@cases("LengthsPartition")
def partition(draw, op_type):
    lengths = draw_lengths(draw)
    keys = draw.array(draw.pick([lengths.sum()], [lengths.sum(), 1]), index_type(draw))
    others = [draw.array([*keys.shape, *draw.shape(0, 1)], draw.any_type()) for _ in range(draw.int(0, 2))]
    outputs = (2 + len(others)) * draw.int(1, 3)
    return single(op_type, [lengths, keys, *others], outputs, pack_first_input=draw.flag())


@cases("SplitByLengths")
def split(draw, op_type):
    outputs, scale, shape = draw.int(1, 3), draw.pick(1, 1, 2), draw.shape(4, 4, 2)
    lengths = draw_lengths(draw, outputs * draw.int(1, 3))
    axis, args = draw.pick((1, {}), (3, {"order": "NHWC"}), (0, {"axis": 0}), (2, {"axis": -2}))
    shape[axis] = lengths.sum() * scale
    return single(
        op_type, [draw.array(shape, draw.any_type()), lengths], outputs, use_scaling_lengths=scale - 1, **args
    )


@cases(
    *(f"{form}Segment{how}" for form in ("Sorted", "Unsorted", "SparseSorted", "SparseUnsorted") for how in REDUCTIONS),
    *(f"SortedSegmentRange{how}" for how in ("Sum", "Mean", "Max", "LogSumExp", "LogMeanExp")),
)
def reduce_by_ids(draw, op_type):
    ids, count = ids_of(draw_lengths(draw, shortest=1)), None
    if "Unsorted" in op_type:
        ids, count = draw.integers(ids.shape, 0, 4), draw.maybe(draw.int(5, 7))
    indices = [draw_indices(draw, len(ids), 5)] * op_type.startswith("Sparse")
    rows = draw_rows(draw, 5 if indices else len(ids)) * np.float32(draw.pick(1, 100) if "Exp" in op_type else 1)
    weights = [draw.floats(ids.shape)] * ("Weighted" in op_type)
    return single(op_type, [rows, *weights, *indices, ids], num_segments=count)


@cases("LengthsMax", "LengthsWeightedSum", "SparseLengthsPositionalWeightedSum")
def reduce_by_lengths(draw, op_type):
    lengths = draw_lengths(draw)
    indices = [draw_indices(draw, lengths.sum(), 5)] * op_type.startswith("Sparse")
    is_positional = "Positional" in op_type
    rows = draw_rows(draw, 5 if indices else lengths.sum(), draw.pick(np.float16, "f") if is_positional else "f")
    weights = [draw.floats([6 if is_positional else lengths.sum()])] * ("Weighted" in op_type)
    return single(op_type, [rows, *weights, *indices, lengths])


@cases("SparseLengthsSumSparseLookup")
def drop_pruned(draw, op_type):
    lengths = draw_lengths(draw)
    weights = [draw.floats([lengths.sum()])] * draw.flag()
    inputs = [draw_indices(draw, lengths.sum(), 6), lengths, draw.integers([6], -3, 4).clip(-1), *weights]
    return single(op_type, inputs, 2 + len(weights))


@cases("TTSparseLengthsSum")
def tensor_train(draw, op_type):
    rows, columns, ranks = draw.ints(3, 1, 3), draw.ints(3, 1, 3), [1, *draw.ints(2, 1, 3), 1]
    cores = [draw.floats([rows[i], ranks[i], columns[i], ranks[i + 1]]) for i in range(3)]
    lengths = draw_lengths(draw)
    indices = draw.integers([lengths.sum()], 0, np.prod(rows) - 1, np.int64)
    args = {"factor_i": rows, "factor_j": columns, "ranks": ranks, "emb_size": int(np.prod(columns))}
    return single(op_type, [*cores, indices, lengths], 4, **args)
