"""Changing some rows of a table, at the cost of those rows."""

from collections.abc import Callable, Sequence

import numpy as np

from devplace.tensors import Array


def sum_rows(ids: Array, values: Array) -> tuple[Array, Array]:
    """The distinct ids in order, and for each the sum of its values."""
    values = values.reshape(ids.size, *values.shape[ids.ndim :])
    distinct, starts, order = _grouped(ids)
    sums = values.take(order[starts], 0)
    # reduceat is slow for each group, so it gets only those that have something to add.
    repeats = np.diff(starts, append=ids.size)
    if (several := repeats > 1).any():
        rows, sizes = values.take(order[np.repeat(several, repeats)], 0), repeats[several]
        sums[several] = np.add.reduceat(rows, np.cumsum(sizes) - sizes)
    return distinct, sums


def update_rows(
    update: Callable[..., object], ids: Array, values: Array, tables: Sequence[Array], *, keep: bool = False
) -> None:
    """Call `update(values, *rows)`, which changes the rows of each table in place, as if for one id after another.

    So an id that repeats is updated once for each time. With `keep`, what `update` does to the values stays too.
    """
    values = values.reshape(ids.size, *tables[0].shape[1:])
    distinct, starts, order = _grouped(ids)
    repeats = np.diff(starts, append=ids.size)
    # With the most frequent ids first, each round takes the leading rows.
    ranking = np.argsort(-repeats)
    distinct, starts = distinct[ranking], starts[ranking]
    taken = [table.take(distinct, 0) for table in tables]
    for turn, size in enumerate((len(starts) - np.cumsum(np.bincount(repeats))[:-1]).tolist()):
        chosen = order[starts[:size] + turn]
        part = values.take(chosen, 0)
        update(part, *[rows[:size] for rows in taken])
        if keep:
            values[chosen] = part
    for table, rows in zip(tables, taken, strict=True):
        table[distinct] = rows


def _grouped(ids: Array) -> tuple[Array, Array, Array]:
    """The distinct ids, where each one's run starts once they are sorted, and the order that sorts them stably."""
    # Sorting one key is many times faster than a stable sort of the ids.
    shift = ids.size.bit_length()
    keys = np.sort(ids.reshape(-1).astype(np.int64) << shift | np.arange(ids.size))
    ordered = keys >> shift
    starts = np.flatnonzero(np.diff(ordered, prepend=-1))
    return ordered[starts], starts, keys & (1 << shift) - 1
