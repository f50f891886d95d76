"""Floats to and from their little-endian bytes. Opset 21 has no bit cast, so this is exact arithmetic."""

import math

import numpy as np

from devplace.graph import Value
from devplace.tensors import DType

# Lifts a power of two over the error of Log, and stays far below the gap to the float32 before it.
_LOG_MARGIN = 1e-10


def from_bytes(octets: Value, dtype: DType) -> Value:
    """As float32, the numbers of type `dtype` whose bytes lie along the last axis."""
    g, fraction_bits = octets.g, np.finfo(dtype).nmant
    word = (octets.cast(np.int64) * _byte_weights(dtype)).sum([-1])
    # For each sign and exponent: the first number that has them, and the gap between such numbers.
    firsts = np.arange(0, 256**dtype.itemsize, 1 << fraction_bits).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        bases = firsts.view(dtype).astype(np.float32)
        gaps = (firsts + 1).view(dtype).astype(np.float32) - bases
    leading, fraction = word // (1 << fraction_bits), (word % (1 << fraction_bits)).cast(np.float32)
    base = g.constant(bases).gather(leading)
    return g.where(fraction.equal(0), base, base + fraction * g.constant(gaps).gather(leading))


def to_bytes(numbers: Value, dtype: DType) -> Value:
    """The bytes, along a new last axis, of numbers that `dtype` holds exactly."""
    g, info, wide = numbers.g, np.finfo(dtype), numbers.cast(np.float64)
    # Infinity has the bits that the power of two after the largest number would have.
    magnitude = g.op("Min", g.op("Abs", wide), 2.0**info.maxexp)
    normal = g.op("Max", magnitude, 2.0**info.minexp)
    exponent = (g.op("Log", normal) / math.log(2) + (_LOG_MARGIN - info.minexp)).cast(np.int64)
    gaps = np.ldexp(1.0, np.arange(info.minexp, info.maxexp + 1) - info.nmant)
    word = exponent * (1 << info.nmant) + (magnitude / g.constant(gaps).gather(exponent)).cast(np.int64)
    is_negative = (wide < 0) | (1 / wide < 0)  # The second is for -0.
    word = word + is_negative.cast(np.int64) * (1 << (info.bits - 1))
    return (word.unsqueeze(-1) // _byte_weights(dtype) % 256).cast(np.uint8)


def _byte_weights(dtype: DType) -> list[int]:
    return [256**position for position in range(dtype.itemsize)]
