"""Looking numbers up in tables, in time that grows only with the logarithm of the table."""

from collections.abc import Callable

import numpy as np

from devplace.export.operators.common.segments import combine_segments, starts_of
from devplace.graph import Value
from devplace.graph.control import loop


def bisect(x: Value, table: Value, is_passed: Callable[[Value], Value], lengths: Value | None = None) -> Value:
    """For each element of `x`, the place of the first entry of the sorted `table` for which `is_passed` fails.

    With `lengths`, each column of `x` has its own run of the table, and a place counts from the start of the whole.
    """
    g = x.g
    counts = g.scalar(table.dim(0)) if lengths is None else lengths.cast(np.int64)
    starts = g.scalar(0) if lengths is None else starts_of(lengths)

    def halve(places: Value, remaining: Value) -> list[Value]:
        half = remaining // 2
        is_later = is_passed(entries_at(table, places + half)) & (remaining > 0)
        return [g.where(is_later, places + half + 1, places), g.where(is_later, remaining - half - 1, half)]

    state = [starts.expand(x.dims), counts.expand(x.dims)]
    longest = table.dim(0) if counts.constant is None else int(counts.constant.max(initial=0))
    if isinstance(longest, int):
        for _ in range(longest.bit_length()):
            state = halve(*state)
    else:
        bits = (g.constant(1 << np.arange(63)) <= longest).cast(np.int64).sum()
        state = loop(g, lambda _, states: (None, halve(*states), []), state, count=bits)
    return g.refine(state[0], x.shape)


def entries_at(table: Value, places: Value) -> Value:
    """A vector's entries. The places just before and after it hold 0."""
    return table.g.concat([table, [0]]).gather(places)


def last_places(index: Value, needles: Value) -> Value:
    """For each of the integer `needles`, its last place in the vector `index`, or -1."""
    g, count = index.g, index.dim(0)
    both = g.concat([index.cast(np.int64), needles.ravel().cast(np.int64)])
    distinct, _, ids = g.ops("Unique", both, outputs=3)
    places = combine_segments(g.range(count), ids.slice(0, 0, count), distinct.dim(0), "max", -1)
    return places.gather(ids.slice(0, count)).reshape_like(needles)
