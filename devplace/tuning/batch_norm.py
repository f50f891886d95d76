"""Batch norm from primitives, written so that the ordinary gradient rules give the fewest passes over the batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from devplace.graph import Size, Value, metadata
from devplace.tuning.images import Image


@dataclass(frozen=True)
class BatchStatistics:
    """Where one batch norm's statistics come out, and what they update. The graph no longer reads the running ones."""

    running_mean: str
    running_variance: str
    """The node's fourth and fifth inputs."""
    mean: str
    variance: str
    """New graph outputs, shaped [channels]. The variance is the unbiased one, which Caffe2 and PyTorch keep."""
    momentum: float
    """`running = momentum * running + (1 - momentum) * batch`."""


@dataclass(frozen=True)
class Channels:
    """A batch in either layout."""

    value: Value
    count: Size
    """Of the values in one channel."""
    total: Callable[[Value], Value]
    """Sums each channel."""
    spread: Callable[[Value], Value]
    """Makes one number for each channel broadcast against the batch."""

    @classmethod
    def plain(cls, x: Value) -> "Channels":
        wide = x.cast(np.promote_types(x.dtype, np.float32))
        axes = [0, *range(2, x.rank)]
        return cls(wide, x.dim(0) * x.size(2), lambda v: v.sum(axes), lambda v: v.with_rank(x.rank - 1))

    @classmethod
    def tuned(cls, x: Image) -> "Channels":
        return cls(x.value, x.value.size(0, 2), lambda v: v.sum([0]).sum([0]), x.spread)


def by_batch_statistics(
    x: Channels, scale: Value, bias: Value, epsilon: float, *, synchronised: bool
) -> tuple[Value, Value, Value]:
    """The result, the mean and the unbiased variance."""
    g, dtype = x.value.g, x.value.dtype
    sums, count = x.total(x.value), g.scalar(x.count, dtype)
    if synchronised:
        both = _tagged(g.concat([sums, count.unsqueeze(0)]), metadata.GLOBAL_SUM)
        sums, count = both.slice(0, 0, -1), _tagged(both, metadata.STOP_GRADIENT).gather(-1)
    mean = sums / count

    # The mean's gradient takes the cheap way, through the bias. The variance does not change as the mean does.
    fixed_mean = _tagged(mean, metadata.STOP_GRADIENT)
    centred = x.value - x.spread(fixed_mean)
    squares = x.total(centred * centred)
    if synchronised:
        squares = _tagged(squares, metadata.GLOBAL_SUM)
    slope = scale.cast(dtype) / g.op("Sqrt", squares / count + epsilon)
    y = centred * x.spread(slope) + x.spread(bias.cast(dtype) + (fixed_mean - mean) * slope)
    return y, mean, squares / g.op("Max", count - 1, 1)


def by_running_statistics(
    x: Channels, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float
) -> Value:
    scale, bias, mean, variance = (value.cast(x.value.dtype) for value in (scale, bias, mean, variance))
    slope = scale / x.value.g.op("Sqrt", variance + epsilon)
    return x.value * x.spread(slope) + x.spread(bias - mean * slope)


def _tagged(x: Value, key: str) -> Value:
    with x.g.annotated({key: "1"}):
        return x.g.op("Identity", x)
