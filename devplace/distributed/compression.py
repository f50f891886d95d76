"""A sum over ranks that sends float16."""

import math

import numpy as np

from devplace.distributed.communicator import Communicator
from devplace.tensors import Array

_BIAS_GAP = 127 - 15
_DROPPED_BITS = 23 - 10


def allreduce_in_half(ranks: Communicator, array: Array, exact: int = 0) -> None:
    """Sum a float32 array in place, sending all but its first `exact` values as float16.

    Each rank adds up one row in float32, so a value is rounded twice however many ranks there are.
    """
    head, body = array[:exact], array[exact:]
    width = -(-len(body) // (2 * ranks.size)) * 2
    padding = ranks.size * width - len(body)
    rows = (np.pad(body, (0, padding)) if padding else body).reshape(ranks.size, width)
    heads, addends = _trade(ranks, head, rows)
    head[:] = heads.sum(axis=0)
    _, sums = _trade(ranks, head[:0], addends.sum(axis=0, keepdims=True))
    body[:] = sums.reshape(-1)[: len(body)]


def _trade(ranks: Communicator, head: Array, rows: Array) -> tuple[Array, Array]:
    """Send each rank `head` and its row (or the only row), and return the heads and rows that they sent."""
    outgoing, incoming = np.empty((2, ranks.size, 1 + len(head) + rows.shape[1] // 2), np.float32)
    largest = max(float(rows.max(initial=0)), -float(rows.min(initial=0)))
    # Scaled by a power of two to the top of float16's range, so nothing overflows and little vanishes. What is not
    # finite spoils the scale, and is reported where the sum is used.
    scale = 2.0 ** max(math.frexp(largest)[1] - 15, -126) if math.isfinite(largest) else math.nan
    first = 1 + len(head)
    outgoing[:, 0], outgoing[:, 1:first] = scale, head
    with np.errstate(all="ignore"):
        outgoing[:, first:].view(np.uint16)[...] = to_half_bits(rows * np.float32(1 / scale))
        ranks.alltoall(outgoing, incoming)
        received = from_half_bits(incoming[:, first:].view(np.int16))
        received *= incoming[:, :1]
    return incoming[:, 1:first], received


def to_half_bits(values: Array) -> Array:
    """Overwrite float32 values within float16's range with integers whose low 16 bits are the nearest float16.

    NumPy's own conversions go value by value, and take several times as long as these passes.
    """
    values *= np.float32(2.0**-_BIAS_GAP)
    bits = values.view(np.uint32)
    sign = bits >> 16
    sign &= 0x8000
    bits += 1 << (_DROPPED_BITS - 1)
    bits >>= _DROPPED_BITS
    bits |= sign
    return bits


def from_half_bits(halves: Array) -> Array:
    """The float32 values of finite float16 ones, given as int16."""
    bits = halves.astype(np.int32).view(np.uint32)
    bits <<= _DROPPED_BITS
    bits &= 0x8FFFFFFF  # Widening copied the sign into the top of the exponent.
    values = bits.view(np.float32)
    values *= np.float32(2.0**_BIAS_GAP)
    return values
