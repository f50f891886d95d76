"""Automatic padding that depends on a dynamic size, as a Pad that is computed at run time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devplace.graph.definitions.table import Outputs, definition
from devplace.graph.value import Size, Value


@definition("Conv")
def convolution(x: Value, w: Value, bias: Value | None = None, *, auto_pad: str = "NOTSET", **settings: Any) -> Outputs:
    pads = _dynamic_pads(x, auto_pad, **{"kernel_shape": w.dims[2:], **settings})
    return None if pads is None else [x.g.op("Conv", x.g.op("Pad", x, pads), w, bias, **settings)]


@definition("MaxPool")
def max_pool(x: Value, *, auto_pad: str = "NOTSET", **settings: Any) -> Outputs:
    pads = _dynamic_pads(x, auto_pad, **settings)
    return None if pads is None else [x.g.op("MaxPool", x.g.op("Pad", x, pads, -np.inf), **settings)]


@definition("AveragePool")
def average_pool(x: Value, *, auto_pad: str = "NOTSET", count_include_pad: int = 0, **settings: Any) -> Outputs:
    if (pads := _dynamic_pads(x, auto_pad, **settings)) is None:
        return None
    g = x.g
    y, share = (
        g.op("AveragePool", g.op("Pad", v, pads), **settings) for v in (x, g.full([1, 1, *x.dims[2:]], 1, x.dtype))
    )
    return [y if count_include_pad else y / share]


def _dynamic_pads(
    x: Value,
    auto_pad: str,
    *,
    kernel_shape: Sequence[Size],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    **others: Any,
) -> Value | None:
    """None where the padding is known before the graph runs."""
    g, axes = x.g, list(zip(x.dims[2:], strides or [1] * (x.rank - 2), kernel_shape, strict=True))
    if not auto_pad.startswith("SAME") or all(isinstance(size, int) or stride == 1 for size, stride, _ in axes):
        return None
    spans = [(taps - 1) * (dilations[axis] if dilations else 1) for axis, (_, _, taps) in enumerate(axes)]
    total = g.op(
        "Max", g.sizes([0, 0, *(span - (n - 1) % stride for span, (n, stride, _) in zip(spans, axes, strict=True))]), 0
    )
    halves = [total // 2, total - total // 2]
    return g.concat(halves if auto_pad == "SAME_UPPER" else halves[::-1])
