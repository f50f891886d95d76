"""Pooling. cuDNN is slow on the convolutions of single planes that the plain rules spread gradients with."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from devplace.autodiff.accelerated.convolution import has_fixed_image, image_of, pixels_seen, read
from devplace.autodiff.accelerated.table import form_of
from devplace.autodiff.rules import pooling as plain
from devplace.autodiff.rules.common import expand_like, masked
from devplace.autodiff.rules.convolution import spread_windows
from devplace.autodiff.rules.indexing import readers
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step, shares_ties
from devplace.graph.windows import sliding_windows

# Each window that a pixel lies in costs a kernel and a copy of the input.
_MOST_OVERLAPS = 9


@form_of(plain.average_pool)
def average_pool(
    step: Step,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    ceil_mode: int = 0,
    **geometry: Any,
) -> Gradients | None:
    if not isinstance(channels := x.shape[1], int):
        return None
    windows = sliding_windows(x.shape[2:], kernel_shape, **geometry)
    shares = step.dy / plain.window_sizes(x, step.y, windows, count_include_pad)
    if x.shape[2:] == tuple(kernel_shape) and not any(window.before or window.after for window in windows):
        return [expand_like(shares, x)]
    kernel = step.g.constant(np.ones((channels, 1, *kernel_shape), x.dtype))
    return [spread_windows(shares, kernel, windows, x.dims[2:], channels)]


@form_of(plain.max_pool)
def max_pool(
    step: Step, x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> Gradients | None:
    if not (has_fixed_image(x) and has_fixed_image(step.y)):
        return None
    windows = sliding_windows(x.shape[2:], kernel_shape, **geometry)
    seen = pixels_seen(windows, image_of(x), image_of(step.y))
    places = readers(seen.ravel(), math.prod(image_of(x)))
    if not 0 < places.shape[1] <= _MOST_OVERLAPS:
        return None
    planes = x.size(0, 2)
    y, dy = (value.reshape([planes, 1, seen.shape[1]]) for value in (step.y, step.dy))
    is_largest = read(x.reshape([planes, x.size(2)]), 1, seen, -np.inf).equal(y)
    if shares_ties(step):
        dy = dy / is_largest.cast(dy.dtype).sum([1], keepdims=True)
    shares = masked(dy, is_largest).flatten()
    return [step.g.op("Sum", *(read(shares, 1, column) for column in places.T)).reshape_like(x)]
