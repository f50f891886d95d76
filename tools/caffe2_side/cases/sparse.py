"""Between sparse and dense tensors, and merging features."""

import numpy as np

from cases import cases, single
from cases.ragged import draw_indices, draw_lengths, draw_rows, index_type


@cases("SparseToDense")
def to_dense(draw, op_type):
    indices = draw_indices(draw, draw.int(0, 7), 5)
    rows = draw_rows(draw, len(indices), draw.pick(np.float32, np.int32, np.int64))
    like = [draw_rows(draw, draw.int(5, 7))] * draw.flag()
    return single(op_type, [indices, rows, *like], output_first_dim=None if like else draw.maybe(6))


@cases("SparseToDenseMask")
def to_dense_by_ids(draw, op_type):
    dtype, lengths, has_mask = index_type(draw), draw_lengths(draw), draw.flag()
    known = [*range(8), 200_000, 2**40 if dtype is np.int64 else 2**30]
    ids = draw.rng.choice([-1, *known], lengths.sum()).astype(dtype)
    rows = draw_rows(draw, len(ids), draw.any_type())
    inputs = [ids, rows, draw.array(rows.shape[1:], rows.dtype), lengths]
    mask = draw.rng.permutation(known)[: draw.int(1, 10)].tolist()
    return single(op_type, inputs[: draw.int(3, 4)], 1 + has_mask, mask=mask, return_presence_mask=has_mask)


@cases("BatchSparseToDense", "BatchDenseToSparse")
def batch(draw, op_type):
    lengths, width = draw_lengths(draw).astype(index_type(draw)), draw.int(1, 5)
    columns, dense = draw_indices(draw, lengths.sum(), width), draw.floats([len(lengths), width])
    if op_type == "BatchDenseToSparse":
        return single(op_type, [lengths, columns, dense])
    like = [dense] * draw.flag()
    args = {"dense_last_dim": draw.maybe(width) if like else width, "default_value": draw.maybe(2.5)}
    return single(op_type, [lengths, columns, draw.floats(columns.shape), *like], **args)


@cases("SegmentOneHot")
def one_hot(draw, op_type):
    lengths, width = draw_lengths(draw), draw.int(1, 5)
    size = np.full(draw.pick([], [1]), width, np.int64)
    return single(op_type, [lengths, draw.integers([lengths.sum()], 0, width - 1, np.int64), size])


@cases("GatherRanges", "GatherRangesToDense")
def ranges(draw, op_type):
    expected, examples = draw.shape(1, 3, 4), draw.int(0, 4)
    lengths = np.where(draw.integers([examples, len(expected)], 0, 2), expected, draw.int(0, 3))
    starts = draw.integers(lengths.shape, 0, 5)
    inputs = [draw.array([9], draw.any_type()), np.stack([starts, lengths], -1).astype(index_type(draw))]
    if op_type == "GatherRanges":
        return single(op_type, inputs, 2)
    return single(op_type, inputs + [draw.array([9], np.int64)] * draw.flag(), len(expected), lengths=expected)


@cases("BooleanMask")
def mask(draw, op_type):
    count = draw.int(0, 6)
    return single(op_type, [draw_rows(draw, count, draw.any_type()), draw.array([count], bool)], draw.int(1, 2))


@cases("BooleanMaskLengths")
def mask_lengths(draw, op_type):
    lengths = draw_lengths(draw).astype(index_type(draw))
    return single(op_type, [lengths, draw.array([lengths.sum()], bool)])


@cases("BooleanUnmask")
def unmask(draw, op_type):
    count, dtype, inputs = draw.int(1, 4), draw.pick(draw.any_type(), np.float16, np.int16), []
    owners = draw.integers([draw.int(0, 8)], 0, count - 1)
    for index in range(count):
        is_overruled = (owners < index) & draw.array(owners.shape, bool)
        inputs += [(owners == index) | is_overruled, draw.array([np.sum(owners == index)], dtype)]
    return single(op_type, inputs)


@cases("MergeIdLists")
def id_lists(draw, op_type):
    examples, dtype, inputs = draw.int(0, 4), index_type(draw), []
    for _ in range(draw.int(1, 3)):
        lengths = draw_lengths(draw, examples)
        inputs += [lengths, draw.integers([lengths.sum()], -2, 4, dtype) * dtype(np.iinfo(dtype).max // 5)]
    return single(op_type, inputs, 2)


def feature_type(draw):
    return draw.pick(draw.number_type(), draw.number_type(), bool)


@cases("MergeDenseFeatureTensors")
def dense_features(draw, op_type):
    shape = [draw.int(0, 4), draw.int(1, 4)]
    inputs = [draw.array(shape, feature_type(draw)), draw.array(shape, bool)]
    return single(op_type, inputs, 3, feature_ids=draw.ints(shape[1], 0, 2**40))


@cases(*(f"Merge{count}{kind}FeatureTensors" for count in ("Single", "Multi") for kind in ("Scalar", "List", "Map")))
def features(draw, op_type):
    examples, groups, is_single, inputs = draw.int(0, 4), draw.int(1, 3), "Single" in op_type, []
    types = [feature_type(draw) for _ in range(2 if "Map" in op_type else 1)]
    for _ in range(groups):
        counts = draw.array([examples], bool) if is_single else draw_lengths(draw, examples)
        entries = examples if is_single else counts.sum()
        if "Scalar" in op_type:
            fields = [draw.array([entries], types[0])]
        else:
            lengths = draw_lengths(draw, entries)
            items = draw.pick(lengths[counts], lengths).sum() if is_single else lengths.sum()
            fields = [lengths, *(draw.array([items], dtype) for dtype in types)]
        inputs += [*fields, counts] if is_single else [counts, draw.array([entries], np.int64), *fields]
    return single(op_type, inputs, 2 + len(fields), feature_ids=draw.ints(groups, 0, 2**40) if is_single else None)
