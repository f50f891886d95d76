"""Matching the items of two sequences in order, in time that grows in step with their length."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

_WINDOW = 4096


def matches(first: Sequence[Hashable], second: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """The positions of a common subsequence. It is a longest one, unless both have thousands of shared items."""
    shared = set(first).intersection(second)
    old, new = ([at for at, item in enumerate(items) if item in shared] for items in (first, second))
    done_old = done_new = 0
    while done_old < len(old) and done_new < len(new):
        old_part, new_part = old[done_old : done_old + _WINDOW], new[done_new : done_new + _WINDOW]
        is_last = max(len(old) - done_old, len(new) - done_new) <= _WINDOW
        # Near a window's end the choices depend on what lies beyond it, so only its first half is settled.
        reach = _WINDOW if is_last else _WINDOW // 2
        for i, j, is_match in _walk([first[at] for at in old_part], [second[at] for at in new_part]):
            if max(i, j) >= reach and not is_last:
                break
            if is_match:
                yield old_part[i], new_part[j]
        done_old, done_new = done_old + i, done_new + j


def _walk(first: Sequence[Hashable], second: Sequence[Hashable]) -> Iterator[tuple[int, int, bool]]:
    """The pairs of positions along a longest common subsequence, each with whether it matches, and then the end.

    The lengths come from the bit-parallel recurrence of Crochemore and others, run from the back: bit `k` of `rows[i]`
    is clear if the item `k` places before the end of `second` lengthens what it has in common with `first[i:]`.
    """
    places: dict[Hashable, int] = defaultdict(int)
    for bit, item in enumerate(reversed(second)):
        places[item] |= 1 << bit
    every = (1 << len(second)) - 1
    rows = [every]
    for item in reversed(first):
        matched = rows[-1] & places[item]
        rows.append((rows[-1] + matched | rows[-1] - matched) & every)
    rows.reverse()
    i = j = 0
    while i < len(first) and j < len(second):
        is_match = first[i] == second[j]
        yield i, j, is_match
        skips_second = not is_match and rows[i] >> len(second) - 1 - j & 1
        i, j = i + (not skips_second), j + bool(is_match or skips_second)
    yield i, j, False
