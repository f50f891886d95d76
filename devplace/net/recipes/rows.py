"""Changing some rows of a table, at the cost of those rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from devplace.tensors import Array

# So many values of each table are changed at a time, which then stay in the cache until they are put back.
_BLOCK = 1 << 14


class Occurrences:
    """A list of ids, grouped by id."""

    def __init__(self, ids: Array) -> None:
        # Sorting one key is many times faster than a stable sort of the ids.
        shift = ids.size.bit_length()
        keys = np.sort(ids.reshape(-1).astype(np.int64) << shift | np.arange(ids.size))
        ordered, is_bound = keys >> shift, np.ones(ids.size + 1, bool)
        np.not_equal(ordered[1:], ordered[:-1], out=is_bound[1:-1])
        bounds = np.flatnonzero(is_bound)
        self.order = keys & (1 << shift) - 1
        """The places in the list, sorted by id and then by place."""
        self.starts, self.repeats = bounds[:-1], bounds[1:] - bounds[:-1]
        """Of each id's run in `order`."""
        self.distinct = ordered[self.starts]

    def sums(self, values: Array) -> Array:
        """For each distinct id, given a row of `values` for each place."""
        sums = values.take(self.order[self.starts], 0)
        # reduceat is slow for each group, so it gets only those that have something to add.
        if (several := self.repeats > 1).any():
            rows, sizes = values.take(self.order[np.repeat(several, self.repeats)], 0), self.repeats[several]
            sums[several] = np.add.reduceat(rows, np.cumsum(sizes) - sizes)
        return sums

    def running_sums(self, first: Array, values: Array) -> Array:
        """For each place in `order`: its id's row of `first`, plus that id's `values` up to that place."""
        totals = np.cumsum(values, 0, np.float64)
        totals += np.repeat(first - (totals[self.starts] - values[self.starts]), self.repeats, 0)
        return totals.astype(values.dtype)

    def update(
        self, update: Callable[..., object], values: Array, tables: Sequence[Array], *, keep: bool = False
    ) -> None:
        """Call `update(values, *rows)`, which changes the rows of each table in place, as if for one id after another.

        So an id that repeats is updated once for each time. With `keep`, what `update` does to the values stays too.
        """
        values = values.reshape(len(self.order), *tables[0].shape[1:])
        # With the most frequent ids first, each round takes the leading rows.
        ranking, count = np.argsort(-self.repeats, kind="stable"), _BLOCK // max(math.prod(values.shape[1:]), 1) + 1
        for block in (ranking[start : start + count] for start in range(0, len(ranking), count)):
            ids, starts = self.distinct[block], self.starts[block]
            taken = [table.take(ids, 0) for table in tables]
            for turn, size in enumerate((len(block) - np.bincount(self.repeats[block]).cumsum()[:-1]).tolist()):
                chosen = self.order[starts[:size] + turn]
                part = values.take(chosen, 0)
                update(part, *[rows[:size] for rows in taken])
                if keep:
                    values[chosen] = part
            for table, rows in zip(tables, taken, strict=True):
                put_rows(table, ids, rows)


def sum_rows(ids: Array, values: Array) -> tuple[Array, Array]:
    """The distinct ids in order, and for each the sum of its values."""
    found = Occurrences(ids)
    return found.distinct, found.sums(values.reshape(ids.size, *values.shape[ids.ndim :]))


def put_rows(table: Array, ids: Array, rows: Array) -> None:
    """`table[ids] = rows`, several times faster where each row can move as one element."""
    if not (rows.size and table.flags.c_contiguous):
        table[ids] = rows
        return
    row = np.dtype((np.void, rows[0].nbytes))
    table.reshape(-1).view(row).put(ids, rows.reshape(-1).view(row))
