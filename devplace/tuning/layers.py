"""The kernels for convolutions, pooling, linear layers and norms."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

from devplace.errors import GraphError
from devplace.graph import Value, metadata
from devplace.graph.windows import Window, sliding_windows
from devplace.tuning.kernel_nodes import suits_kernels
from devplace.tuning.sites import NodeSite, Successor, is_image

# Below this many weights, calling a kernel takes longer than it saves.
_FEWEST_WEIGHTS = 1 << 14


def convolution(
    site: NodeSite,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Successor | None:
    if not (suits_kernels(x, w, bias) and is_image(x) and is_image(site.y) and w.is_static):
        return None
    if (windows := _windows(x, w.shape[2:], geometry)) is None:
        return None
    inputs = [site.channels_last(x), w.transpose(2, 3, 1, 0), bias, None]
    [y] = site.kernel("Convolution", inputs, [site.last_shape], windows=_flat(windows), group=group)
    return Successor(y, is_channels_last=True)


def pool(
    site: NodeSite,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **geometry: Any,
) -> Successor | None:
    if not (suits_kernels(x) and is_image(x)) or (windows := _windows(x, kernel_shape, geometry)) is None:
        return None
    for axis, window in enumerate(windows if ceil_mode else ()):
        size, count = x.shape[2 + axis], site.y.shape[2 + axis]
        # Where the last window starts beyond the image, ONNX counts it and ONNX Runtime does not.
        if (
            not (isinstance(size, int) and isinstance(count, int))
            or (count - 1) * window.stride - window.before >= size
        ):
            return None
        after = max((count - 1) * window.stride + window.span - window.before - size, window.after)
        if count_include_pad and after > window.after:
            return None
        windows[axis] = replace(window, after=after)
    op_type, mode = ("PoolLargest", {}) if site.node.op_type == "MaxPool" else ("PoolMean", {"mode": count_include_pad})
    [y] = site.kernel(op_type, [site.channels_last(x)], [site.last_shape], windows=_flat(windows), **mode)
    return Successor(y, is_channels_last=True)


def spatial_mean(
    site: NodeSite, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Successor | None:
    """GlobalAveragePool, and ReduceMean as PyTorch writes that."""
    is_spatial = axes is not None and axes.constant is not None and set(axes.constant % 4) == {2, 3}
    if not site.is_channels_last(x) or not (is_spatial or site.node.op_type == "GlobalAveragePool"):
        return None
    return Successor(site.channels_last(x).reduce("Mean", [1, 2], bool(keepdims)), is_channels_last=bool(keepdims))


def linear(
    site: NodeSite,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Successor | None:
    """MatMul and Gemm, by a stored matrix. It is read as it lies, so a frozen one needs no transposed copy."""
    if not (suits_kernels(x, w, bias, site.y) and w.is_static and w.rank == 2) or (alpha, beta, transA) != (1, 1, 0):
        return None
    if math.prod(map(int, w.shape)) < _FEWEST_WEIGHTS or (bias is not None and bias.shape != site.y.shape[-1:]):
        return None
    while (node := w.ir.producer()) is not None and node.inputs and node.inputs[0] is not None:
        if node.op_type not in ("Identity", "Transpose") or metadata.STOP_GRADIENT in node.metadata_props:
            return None
        transB ^= node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]
        w = w.g.wrap(node.inputs[0])
    return Successor(site.kernel("Linear", [site.plain(x), w, bias, None], [site.y.shape], mode=int(transB))[0])


def batch_norm(
    site: NodeSite, x: Value, scale: Value, bias: Value, epsilon: float, running: Sequence[Value | None] = (None, None)
) -> tuple[Successor, Value, Value] | None:
    """The result, the mean and the unbiased variance."""
    if not suits_kernels(x, scale, bias, *running) or not (is_image(x) or x.rank == 2):
        return None
    rows = site.laid_out(x, x.rank == 4)
    shapes = [rows.shape, *[scale.shape] * 3]
    y, mean, _, variance = site.kernel("BatchNorm", [rows, scale, bias, None, *running], shapes, epsilon=epsilon)
    return Successor(y, is_channels_last=x.rank == 4), mean, variance


def layer_norm(
    site: NodeSite,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Successor | None:
    if not suits_kernels(x, scale, bias) or x.axis(axis) != x.rank - 1 or not scale.is_static:
        return None
    if any(each is not None and each.shape != x.shape[-1:] for each in (scale, bias)):
        return None
    shapes = [x.shape, x.shape[:-1], x.shape[:-1]]
    return Successor(site.kernel("LayerNorm", [site.plain(x), scale, bias], shapes, epsilon=epsilon)[0])


def _windows(x: Value, taps: Sequence[int | str], geometry: dict[str, Any]) -> list[Window] | None:
    try:
        windows = sliding_windows(x.shape[2:], taps, **geometry)
    except GraphError:  # The padding depends on a dynamic size.
        return None
    return windows if min(_flat(windows)) >= 0 else None


def _flat(windows: Sequence[Window]) -> list[int]:
    return [number for window in windows for number in astuple(window)]
