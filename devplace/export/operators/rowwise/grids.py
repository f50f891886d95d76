"""Choosing each row's scale and bias, and rounding its numbers to codes. Every float32 rounding is Caffe2's."""

import numpy as np

from devplace.graph import Value, loop

_GREEDY_STEPS = 200
_GREEDY_STEPS_KEPT = 168


def reciprocal(x: Value) -> Value:
    # In float64, as ONNX Runtime would rewrite `y * (1 / x)` as `y / x`, which rounds otherwise.
    return (1 / x.cast(np.float64)).cast(np.float32)


def extremes(rows: Value) -> tuple[Value, Value]:
    """Of 0 and -0, whose bytes differ, the first counts. Caffe2's vector kernels may take the other."""
    g = rows.g
    low, high = (g.op("GatherElements", rows, g.op(find, rows, axis=1), axis=1) for find in ("ArgMin", "ArgMax"))
    return low, high


def single_grid(rows: Value) -> tuple[Value, Value, Value]:
    """The 8-bit codes, with a float32 scale and bias."""
    low, high = extremes(rows)
    span = high - low
    return rows.g.op("Round", (rows - low) * (255 / (span + 1e-8))), span / 255, low


def half_grid(rows: Value, low: Value, high: Value, bits: int) -> tuple[Value, Value, Value]:
    """The codes, with a scale and a bias that float16 holds. The scale is 0 where it is too small for that type."""
    g, top = rows.g, 2**bits - 1
    bias = _rounded_to_half(low)
    span = high - bias
    scale = g.where(span.equal(0), 1, _rounded_to_half(span / top))
    codes = g.op("Round", (rows - bias) * reciprocal(nonzero(scale)))
    return g.op("Clip", codes, 0, top), scale, bias


def nonzero(scale: Value) -> Value:
    return scale.g.where(scale.equal(0), 1, scale)


def greedy_range(rows: Value, bits: int) -> tuple[Value, Value]:
    """The range that the GREEDY engine picks: it trims whichever end costs less, and keeps the best local minimum."""
    g = rows.g
    lowest, highest = extremes(rows)
    step = (highest - lowest) / _GREEDY_STEPS
    narrowest = step * _GREEDY_STEPS_KEPT

    def error(low: Value, high: Value) -> Value:
        codes, scale, bias = half_grid(rows, low, high, bits)
        difference = rows - (codes * scale + bias)
        # Near ties hang on the order of the additions, and only CumSum keeps it.
        return g.op("Sqrt", g.op("CumSum", difference * difference, 1).gather([-1], 1))

    def trim(_: Value, states: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        low, high, current, *best = states
        is_open = low + narrowest < high
        raised, lowered = error(low + step, high), error(low, high - step)
        is_best = is_open & (current < raised) & (current < lowered) & (current < best[2])
        best = [g.where(is_best, new, old) for new, old in zip((low, high, current), best, strict=True)]
        raises = raised < lowered
        moved = [g.where(raises, low + step, low), g.where(raises, high, high - step), g.where(raises, raised, lowered)]
        return is_open.cast(np.int64).sum() > 0, [*moved, *best], []

    start = [lowest, highest, error(lowest, highest)]
    *_, low, high, _ = loop(g, trim, start * 2, count=_GREEDY_STEPS)
    # ONNX Runtime's Where has made 0 of -0.
    return g.op("GatherElements", g.concat([low, lowest], 1), low.equal(lowest).cast(np.int64), axis=1), high


def _rounded_to_half(x: Value) -> Value:
    return x.cast(np.float16).cast(np.float32)
