"""Max, average and Lp pooling."""

import math
from dataclasses import replace

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import channels_first, in_own_order
from devplace.export.operators.common.windows import (
    PAD_ARGUMENTS,
    WINDOW_ARGUMENTS,
    LegacyPad,
    read_window,
    resolve_padding,
)
from devplace.export.rules import rule
from devplace.graph import Value

_RANKS = ("", "1D", "2D", "3D")


@rule(*(f"MaxPool{rank}" for rank in _RANKS), ignores=["group"])
def max_pool(op: OpContext, x: Value) -> Value:
    return in_own_order(op, pool(op, channels_first(op, x), "Max"))


@rule(*(f"AveragePool{rank}" for rank in _RANKS), ignores=["group"])
def average_pool(op: OpContext, x: Value, *, count_include_pad: bool = False) -> Value:
    return in_own_order(op, pool(op, channels_first(op, x), "Average", count_include_pad))


@rule("LpPool", ignores=["group"])
def norm_pool(op: OpContext, x: Value, *, p: float = 2.0) -> Value:
    # ONNX's LpPool takes only a whole p, and has no CUDA kernel.
    g = op.g
    powers = g.op("Pow", g.op("Abs", channels_first(op, x)), p)
    if is_global(op):
        return in_own_order(op, g.op("Pow", powers.sum(range(2, x.rank), keepdims=True), 1 / p))
    powers, window = resolve_padding(op, powers, read_window(op, x))
    if max(window.dilations) > 1:
        raise op.error("Caffe2 has no pooling with dilation. Remove that argument.")
    if any(window.pads) and window.legacy != LegacyPad.SAME:
        # A window may hold only padding, which AveragePool refuses.
        powers = g.op("Pad", powers, window.pads, None, list(range(2, x.rank)))
        window = replace(window, pads=[0] * len(window.pads))
    means = g.op("AveragePool", powers, count_include_pad=1, **window.attributes)
    return in_own_order(op, g.op("Pow", means * math.prod(window.kernel), 1 / p))


def is_global(op: OpContext) -> bool:
    """Whether the operator pools whole images, which leaves its window arguments without effect."""
    if whole := op.arg("global_pooling", bool, False):
        op.handled.update(WINDOW_ARGUMENTS, PAD_ARGUMENTS)
    return whole


def pool(op: OpContext, x: Value, kind: str, count_pads: bool = False) -> Value:
    """The operator's `Max` or `Average` pooling of channels-first `x`."""
    if is_global(op):
        return op.g.op(f"Global{kind}Pool", x)
    x, window = resolve_padding(op, x, read_window(op, x))
    if max(window.dilations) > 1:
        raise op.error("Caffe2 has no pooling with dilation. Remove that argument.")
    if any(pad >= kernel for pad, kernel in zip(window.pads, window.kernel * 2, strict=True)):
        # Rounding up with a stride beyond the kernel does this at some image sizes.
        raise op.error("a window may lie outside its input, where Caffe2 is arbitrary. Fix the size with `inputs=`.")
    return op.g.op(f"{kind}Pool", x, count_include_pad=int(count_pads) or None, **window.attributes)
