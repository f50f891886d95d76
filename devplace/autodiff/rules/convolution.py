"""Convolutions. Their gradients are convolutions too, so a GPU runs them with its own kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from devplace.autodiff.rules.common import rule
from devplace.errors import GraphError
from devplace.graph import Size, Value
from devplace.graph.derivatives import Gradients, Step
from devplace.graph.windows import Window, sliding_windows


@rule("Conv")
def convolution(
    step: Step,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Gradients:
    dy, windows = step.dy, sliding_windows(x.shape[2:], kernel_shape or w.shape[2:], **geometry)
    return [
        spread_windows(dy, w, windows, x.dims[2:], group) if step.needed[0] else None,
        _correlate(x, dy, w, windows, group) if step.needed[1] else None,
        dy.sum([0, *range(2, dy.rank)]),
    ]


@rule("ConvTranspose")
def transposed_convolution(
    step: Step,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **geometry: Any,
) -> Gradients:
    dy, windows = step.dy, sliding_windows(x.shape[2:], kernel_shape or w.shape[2:], **geometry)
    if output_shape or auto_pad.startswith("SAME"):
        sizes = zip(windows, x.dims[2:], step.y.dims[2:], output_padding or [0] * len(windows), strict=True)
        windows = [_with_implied_pads(*along_axis, auto_pad=auto_pad) for along_axis in sizes]
    dx = _convolve(dy, w, windows, group)
    return [_cropped(dx, x.dims[2:]), _correlate(dy, x, w, windows, group), dy.sum([0, *range(2, dy.rank)])]


def spread_windows(dy: Value, w: Value, windows: Sequence[Window], sizes: Sequence[Size], group: int = 1) -> Value:
    """The gradient of a convolution's input, whose spatial sizes are `sizes`."""
    trimmed, extra = [], []
    for window, outputs, size in zip(windows, dy.dims[2:], sizes, strict=True):
        # Up to a stride of the input can lie beyond the last window. Where sizes are free, make room for the most.
        known = isinstance(outputs, int) and isinstance(size, int)
        surplus = window.covered(outputs) - window.before - size if known else 1 - window.stride
        assert isinstance(surplus, int)
        trimmed.append(replace(window, after=max(surplus, 0)))
        extra.append(max(-surplus, 0))
    return _cropped(dy.g.op("ConvTranspose", dy, w, group=group, output_padding=extra, **_attributes(trimmed)), sizes)


def _correlate(x: Value, dy: Value, w: Value, windows: Sequence[Window], group: int) -> Value:
    """The gradient of the kernel: `dy` slides over `x`, with the batch in the role of the channels."""
    batch, channels, spatial = x.dim(0), w.dim(1), x.dims[2:]
    if group == 1:
        images = x.move_axis(1, 0)
    else:
        images = x.reshape([batch, group, channels, x.size(2)]).transpose(2, 1, 0, 3)
        images = images.reshape([channels, batch * group, *spatial])
    swapped = [replace(window, stride=window.dilation, dilation=window.stride) for window in windows]
    return _cropped(_convolve(images, dy.move_axis(1, 0), swapped, group), w.dims[2:]).move_axis(1, 0)


def _convolve(x: Value, kernel: Value, windows: Sequence[Window], group: int) -> Value:
    # Inference tells nothing, not even the rank, where the kernel's size is free.
    return x.g.refine(x.g.op("Conv", x, kernel, group=group, **_attributes(windows)), [None] * x.rank)


def _with_implied_pads(window: Window, inputs: Size, outputs: Size, extra: int, *, auto_pad: str) -> Window:
    total = window.covered(inputs) + extra - outputs
    if not isinstance(total, int):
        raise GraphError("its padding follows from a dynamic size. Use explicit pads")
    total = max(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


def _attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    return {
        "strides": [window.stride for window in windows],
        "dilations": [window.dilation for window in windows],
        "pads": [window.before for window in windows] + [window.after for window in windows],
    }


def _cropped(x: Value, sizes: Sequence[Size]) -> Value:
    for axis, size in enumerate(sizes, 2):
        if x.shape[axis] != size:
            x = x.slice(axis, 0, size)
    return x
