"""Batch norm from primitives, written so that the ordinary gradient rules give the fewest passes over the batch."""

from dataclasses import dataclass

import numpy as np

from devplace.graph import Value, metadata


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


def by_batch_statistics(
    x: Value, axis: int, scale: Value, bias: Value, epsilon: float, *, synchronised: bool
) -> tuple[Value, Value, Value]:
    """The result, the mean and the unbiased variance, for the channels along `axis`."""
    g, dtype = x.g, np.promote_types(x.dtype, np.float32)
    x, others = x.cast(dtype), [other for other in range(x.rank) if other != axis]
    sums, count = x.sum(others), g.scalar(x.size(0, axis) * x.size(axis + 1), dtype)
    if synchronised:
        both = _tagged(g.concat([sums, count.unsqueeze(0)]), metadata.GLOBAL_SUM)
        sums, count = both.slice(0, 0, -1), _tagged(both, metadata.STOP_GRADIENT).gather(-1)
    mean = sums / count

    # The mean's gradient takes the cheap way, through the bias. The variance does not change as the mean does.
    fixed_mean = _tagged(mean, metadata.STOP_GRADIENT)
    centred = x - fixed_mean.with_rank(x.rank - axis)
    squares = (centred * centred).sum(others)
    if synchronised:
        squares = _tagged(squares, metadata.GLOBAL_SUM)
    slope = scale.cast(dtype) / g.op("Sqrt", squares / count + epsilon)
    shift = bias.cast(dtype) + (fixed_mean - mean) * slope
    y = centred * slope.with_rank(x.rank - axis) + shift.with_rank(x.rank - axis)
    return y, mean, squares / g.op("Max", count - 1, 1)


def _tagged(x: Value, key: str) -> Value:
    with x.g.annotated({key: "1"}):
        return x.g.op("Identity", x)
