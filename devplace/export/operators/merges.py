"""Merging features, example by example. Each group of inputs holds one feature, or one set of features."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common import segments
from devplace.export.operators.common.lists import places_where, sorting_order
from devplace.export.rules import rule
from devplace.graph import Value

# How many tensors hold the values of a feature: a list has lengths and items, a map lengths, keys and items.
_FIELDS = {"Scalar": 1, "List": 2, "Map": 3}


@rule(*(f"MergeMulti{kind}FeatureTensors" for kind in _FIELDS))
def merge_sets(op: OpContext, *inputs: Value) -> Sequence[Value]:
    return _merge(_groups(op, inputs, 2 + _field_count(op)))


@rule(*(f"MergeSingle{kind}FeatureTensors" for kind in _FIELDS))
def merge_features(op: OpContext, *inputs: Value, feature_ids: Sequence[int]) -> Sequence[Value]:
    groups, sets = _groups(op, inputs, _field_count(op) + 1), []
    _check_ids(op, feature_ids, len(groups))
    for feature_id, (first, *items, presence) in zip(feature_ids, groups, strict=False):
        present = places_where(presence.ravel())
        first = first.ravel().gather(present)
        items = [item.slice(0, 0, segments.total_of(first)) for item in items]
        sets.append([presence.ravel().cast(np.int32), op.g.full(present.dims, feature_id, np.int64), first, *items])
    return _merge(sets)


@rule("MergeDenseFeatureTensors")
def merge_columns(op: OpContext, values: Value, presence: Value, *, feature_ids: Sequence[int]) -> Sequence[Value]:
    if isinstance(width := values.dim(1), int):
        _check_ids(op, feature_ids, width)
    present = places_where(presence.ravel())
    keys = op.g.constant(feature_ids, np.int64).gather(present % width)
    return segments.lengths_of(present // width, values.dim(0)), keys, values.ravel().gather(present)


@rule("MergeIdLists")
def merge_id_lists(op: OpContext, *inputs: Value) -> tuple[Value, Value]:
    """Each example gets the distinct ids of all its lists, in ascending order."""
    g, lists = op.g, _groups(op, inputs, 2)
    examples = g.concat([segments.segment_ids(lengths, ids.dim(0)) for lengths, ids in lists])
    ids = g.concat([ids for _, ids in lists])
    by_id = sorting_order(ids)
    order = by_id.gather(sorting_order(examples.gather(by_id)))
    examples, ids, previous = examples.gather(order), ids.gather(order), g.range(order.dim(0)) - 1
    is_repeat = (previous >= 0) & examples.equal(examples.gather(previous)) & ids.equal(ids.gather(previous))
    kept = places_where(~is_repeat)
    return segments.lengths_of(examples.gather(kept), inputs[0].dim(0)), ids.gather(kept)


def _merge(sets: Sequence[Sequence[Value]]) -> Sequence[Value]:
    """Each set holds the number of features of each example, their ids, and then their fields."""
    g, examples = sets[0][0].g, sets[0][0].dim(0)
    counts, feature_ids, first, *items = map(g.concat, zip(*sets, strict=True))
    by_example = g.range(examples).unsqueeze(1) + g.range(len(sets)) * examples
    features = segments.rows_of_segments(counts, by_example.ravel())
    merged = [counts.gather(by_example).sum([1]), feature_ids.gather(features), first.gather(features)]
    return [*merged, *(item.gather(segments.rows_of_segments(first, features)) for item in items)]


def _field_count(op: OpContext) -> int:
    return next(count for kind, count in _FIELDS.items() if kind in op.type)


def _groups(op: OpContext, inputs: Sequence[Value], size: int) -> list[Sequence[Value]]:
    if not inputs or len(inputs) % size:
        raise op.error(f"it has {len(inputs)} inputs, but takes them in groups of {size}. Correct the net.")
    return [inputs[start : start + size] for start in range(0, len(inputs), size)]


def _check_ids(op: OpContext, feature_ids: Sequence[int], count: int) -> None:
    if len(feature_ids) < count:
        raise op.error(f"it has {count} features, but {len(feature_ids)} 'feature_ids'. Correct the net.")
