"""Integer keys: hashing, finding and sharding them."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.lists import places_where, sorting_order
from devplace.export.operators.common.searching import bisect, entries_at, last_places
from devplace.export.operators.common.segments import lengths_of
from devplace.export.rules import rule
from devplace.graph import Value
from devplace.net.dtypes import dtype_of


@rule("IndexHash")
def hashed(op: OpContext, ids: Value, *, modulo: int, seed: int = 0) -> Value:
    if not 0 < modulo <= np.iinfo(ids.dtype).max:
        raise op.error(f"its modulo, {modulo}, must be positive and fit {ids.dtype.name}. Correct the net.")
    # The hash overflows on purpose, so it is worked out in unsigned numbers.
    g, bits = op.g, ids.cast(np.uint64)
    state = g.constant(seed * 0xDEADBEEF % 2**64, np.uint64)
    for byte in range(ids.dtype.itemsize):
        shifted = g.op("BitShift", bits, 8 * byte, direction="RIGHT")
        state = state * 65537 + shifted.cast(np.int8).cast(np.uint64)
    return state.cast(ids.dtype) % modulo


@rule("Unique")
def unique(op: OpContext, keys: Value) -> Sequence[Value]:
    distinct, _, places = op.g.ops("Unique", keys, outputs=3)
    return op.g.refine(distinct, [None]), op.g.refine(places, keys.shape).cast(np.int32)


@rule("Find")
def find(op: OpContext, index: Value, needles: Value, *, missing_value: int = -1) -> Value:
    places = last_places(index.ravel(), needles)
    return op.g.where(places < 0, missing_value, places).cast(index.dtype)


@rule("IsMemberOf")
def is_member(op: OpContext, x: Value, *, value: Sequence[int] = (), dtype: int = 0) -> Value:
    if x.dtype.kind not in "bi" or (dtype and dtype_of(dtype) != x.dtype):
        raise op.error(f"its input, {x.spec}, must hold integers or flags, of its 'dtype'. Check `inputs=`.")
    table, keys = op.g.constant(sorted(value), np.int64), x.cast(np.int64)
    places = bisect(keys, table, lambda entry: entry < keys)
    return entries_at(table, places).equal(keys) & (places < len(value))


@rule("KeySplit")
def places_of_each_key(op: OpContext, keys: Value, *, categorical_limit: int) -> Sequence[Value]:
    keys = keys.ravel()
    order = sorting_order(keys).cast(np.int32)
    parts = op.g.ops("Split", order, lengths_of(keys, categorical_limit).cast(np.int64), outputs=categorical_limit)
    return [op.g.refine(part, [None]) for part in parts]


@rule("Partition")
def partition(op: OpContext, keys: Value, *others: Value, pack_first_input: bool = False) -> Sequence[Value]:
    count, surplus = divmod(op.output_count, 1 + len(others))
    if surplus or not count:
        raise op.error("it needs the same number of outputs for each input. Correct the net.")
    flat = keys.ravel()
    shards = flat % count
    columns = [(flat - shards) // count if pack_first_input else flat]
    columns += [other.reshape([flat.dim(0), *other.dims[keys.rank :]]) for other in others]
    return [column.gather(places_where(shards.equal(shard))) for shard in range(count) for column in columns]


@rule("GatherByKey")
def undo_partition(op: OpContext, keys: Value, first: Value, *rest: Value) -> Value:
    places = sorting_order(sorting_order(keys % (1 + len(rest))))
    return op.g.concat([first, *rest]).gather(places)
