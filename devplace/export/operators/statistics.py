"""Histograms and quantiles, over all the elements of all inputs."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.searching import bisect
from devplace.export.operators.common.segments import lengths_of
from devplace.export.rules import rule
from devplace.graph import Value
from devplace.graph.control import loop

# Caffe2 widens the range by this much, so that the largest element falls inside the last bin.
_HEADROOM = 1.0001


@rule("Histogram")
def histogram(op: OpContext, first: Value, *rest: Value, bin_edges: Sequence[float]) -> Value:
    x = _elements([first, *rest], absolute=False)
    edges = op.g.constant(bin_edges, np.float32).cast(x.dtype)
    return lengths_of(_edges_passed(x, edges), len(bin_edges) + 1).slice(0, 1, -1).cast(np.int64)


@rule("SelfBinningHistogram")
def self_binning_histogram(
    op: OpContext,
    first: Value,
    *rest: Value,
    num_bins: int,
    bin_spacing: str = "linear",
    logspace_start: float = 1e-24,
    abs: bool = False,
) -> Sequence[Value]:
    if num_bins < 1 or bin_spacing not in ("linear", "logarithmic"):
        raise op.error("it needs at least one bin, and a linear or logarithmic 'bin_spacing'. Correct the net.")
    g, x = op.g, _elements([first, *rest], absolute=abs)
    low, high = x.reduce("Min"), x.reduce("Max")
    if bin_spacing == "logarithmic":
        low, high = (g.op("Max", bound, float(np.float32(logspace_start))) for bound in (low, high))
    top = low + (high - low) * _HEADROOM
    shares = np.arange(num_bins + 1, dtype=x.dtype) / num_bins
    if bin_spacing == "linear":
        edges = low + (top - low) * shares
    else:
        start, stop = low.cast(np.float64), top.cast(np.float64)
        exponents = (g.op("Log", stop) - g.op("Log", start)).cast(x.dtype) * shares
        edges = (start * g.op("Exp", exponents.cast(np.float64))).cast(x.dtype)
    # Where the range is too narrow to divide, everything goes to the first bin.
    is_narrow = edges.gather(-1) <= high
    bins = g.where(is_narrow, 0, g.op("Max", _edges_passed(x, edges) - 1, 0))
    edges = g.where(is_narrow & (shares == 1), top, edges)
    return g.where(g.scalar(x.dim(0)) > 0, edges, 0), lengths_of(bins, num_bins + 1).cast(np.int64)


@rule("Quantile")
def bisected_quantile(
    op: OpContext, first: Value, *rest: Value, quantile: float, abs: bool = True, tol: float = 1e-3
) -> Value:
    """Caffe2 stops halving within `tol` of the quantile, so the result depends on taking the same steps."""
    g, x = op.g, _elements([first, *rest], absolute=abs)
    total = g.scalar(x.dim(0))
    target = g.op("Ceil", total.cast(np.float32) * quantile).cast(np.int64)

    def count_up_to(bound: Value) -> Value:
        return (x <= bound).cast(np.int64).sum()

    def is_wide(low: Value, high: Value) -> Value:
        return high - low > (g.op("Abs", high) + g.op("Abs", low)) * float(np.float32(tol))

    def halve(_: Value, bounds: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        low, high = bounds
        middle = low + (high - low) / 2
        count, has_room = count_up_to(middle), (low < middle) & (middle < high)
        low, high = g.where(count <= target, middle, low), g.where(count >= target, middle, high)
        return is_wide(low, high) & has_room, [low, high], []

    lowest, highest = x.reduce("Min"), x.reduce("Max")
    highest = g.where(count_up_to(lowest) >= target, lowest, highest)
    _, found = loop(g, halve, [lowest, highest], condition=is_wide(lowest, highest) & (target < total))
    return found.reshape([1])


def _elements(inputs: Sequence[Value], *, absolute: bool) -> Value:
    x = inputs[0].g.concat([value.ravel() for value in inputs])
    return x.g.op("Abs", x) if absolute else x


def _edges_passed(x: Value, edges: Value) -> Value:
    return bisect(x, edges, lambda edge: ~(x < edge))
