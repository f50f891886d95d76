"""A sum over ranks that sends float16."""

import math

import numpy as np

from devplace.distributed.communicator import Communicator
from devplace.tensors import Array


def allreduce_in_half(ranks: Communicator, array: Array, exact: int = 0) -> None:
    """Sum a float32 array in place, sending all but its first `exact` values as float16.

    Each rank adds up one row in float32, so a value is rounded twice however many ranks there are.
    """
    head, body = array[:exact], array[exact:]
    width = -(-len(body) // (2 * ranks.size)) * 2
    rows = np.zeros((ranks.size, width), np.float32)
    rows.reshape(-1)[: len(body)] = body
    heads, addends = _trade(ranks, head, rows)
    head[:] = heads.sum(axis=0)
    _, sums = _trade(ranks, head[:0], addends.sum(axis=0, keepdims=True))
    body[:] = sums.reshape(-1)[: len(body)]


def _trade(ranks: Communicator, head: Array, rows: Array) -> tuple[Array, Array]:
    """Send each rank `head` and its row (or the only row), and return the heads and rows that they sent."""
    outgoing, incoming = np.empty((2, ranks.size, 1 + len(head) + rows.shape[1] // 2), np.float32)
    # Scaled by a power of two to the top of float16's range, so nothing overflows and little vanishes.
    largest = max(float(rows.max(initial=0)), -float(rows.min(initial=0)))
    scale = 2.0 ** max(math.frexp(largest)[1] - 15, -126)
    first = 1 + len(head)
    outgoing[:, 0], outgoing[:, 1:first] = scale, head
    # What is not finite stays so, and is reported where the sum is used.
    with np.errstate(over="ignore", invalid="ignore"):
        outgoing[:, first:].view(np.float16)[...] = (rows * np.float32(1 / scale)).astype(np.float16)
        ranks.alltoall(outgoing, incoming)
        return incoming[:, 1:first], incoming[:, first:].view(np.float16) * incoming[:, :1]
