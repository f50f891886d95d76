"""The kernel, stride and padding arguments that convolutions and pools share, with the legacy paddings."""

import enum
from dataclasses import dataclass, replace
from typing import Any

from devplace.export.context import OpContext
from devplace.graph import Size, Value

WINDOW_ARGUMENTS = [f"{name}{form}" for name in ("kernel", "stride", "dilation") for form in ("", "s", "_h", "_w")]
PAD_ARGUMENTS = ["pad", "pads", "pad_t", "pad_l", "pad_b", "pad_r", "legacy_pad"]


class LegacyPad(enum.IntEnum):
    NONE = 0
    VALID = 1
    SAME = 2
    ROUND_UP = 3


@dataclass(frozen=True)
class Caffe2Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    """All the heads, then all the tails."""
    legacy: LegacyPad = LegacyPad.NONE

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of ONNX's Conv and pools. The window must come from `resolve_padding`."""
        is_same = self.legacy == LegacyPad.SAME
        return {
            "kernel_shape": self.kernel,
            "strides": self.strides,
            "dilations": self.dilations if max(self.dilations) > 1 else None,
            "pads": None if is_same else self.pads,
            "auto_pad": "SAME_UPPER" if is_same else None,
        }


def spatial_argument(op: OpContext, name: str, sides: str = "hw") -> list[int]:
    """`kernels`, `kernel`, or `kernel_h` with `kernel_w`, and the like. As in Caffe2, half a pair is ignored."""
    listed = op.args(f"{name}s", int)
    given = [side for side in sides if op.has(f"{name}_{side}")]
    if op.has(name):
        return (listed + [op.arg(name, int)] * len(sides))[: len(sides)]
    if len(given) == len(sides):
        return listed + [op.arg(f"{name}_{side}", int) for side in sides]
    if given and not listed:
        op.warn(f"{name}_{given[0]} is ignored, as Caffe2 ignores it without the other sides.")
    return listed


def read_window(op: OpContext, x: Value) -> Caffe2Window:
    if op.arg("global_pooling", bool, False):
        raise op.error("global_pooling is for pools. Give it a kernel size instead.")
    axes = x.rank - 2
    kernel = spatial_argument(op, "kernel")
    window = Caffe2Window(
        kernel,
        spatial_argument(op, "stride") or [1] * axes,
        spatial_argument(op, "dilation") or [1] * axes,
        spatial_argument(op, "pad", "tlbr") or [0] * 2 * axes,
        LegacyPad(op.arg("legacy_pad", int, 0)),
    )
    if not kernel:
        raise op.error("it has no kernel size. Add the argument 'kernel'.")
    if {len(kernel), len(window.strides), len(window.dilations), len(window.pads) / 2} != {axes}:
        raise op.error(f"its kernel, strides, dilations or pads do not match its input, {x.spec}. Check `inputs=`.")
    if min(kernel + window.strides + window.dilations) < 1 or min(window.pads) < 0:
        raise op.error("its kernel, strides and dilations must be positive, and its pads not negative. Correct it.")
    return window


def resolve_padding(op: OpContext, x: Value, window: Caffe2Window) -> tuple[Value, Caffe2Window]:
    """Turn a legacy padding into ONNX's, for channels-first `x`, which comes back cropped if a pad is negative."""
    if window.legacy == LegacyPad.SAME:
        return _same(op, x, window)
    if window.legacy == LegacyPad.ROUND_UP:
        heads = window.pads[: len(window.kernel)]
        tails = map(_rounding_up_tail, x.shape[2:], window.kernel, window.strides, heads)
        window = replace(window, pads=[*heads, *tails])
    elif window.legacy == LegacyPad.VALID:
        window = replace(window, pads=[0] * len(window.pads))
    for axis, size in enumerate(x.shape[2:]):
        reach = window.dilations[axis] * (window.kernel[axis] - 1) + 1
        if isinstance(size, int) and size + sum(window.pads[axis :: len(window.kernel)]) < reach:
            raise op.error(f"its input, {x.spec}, is smaller than its kernel. Give a larger size with `inputs=`.")
    return x, window


def _rounding_up_tail(size: int | str, kernel: int, stride: int, head: int) -> int:
    """A tail with which rounding down gives Caffe's size: rounded up, less a last window that starts in the pad."""
    tail = min(head + stride - 1, kernel - 1) if head else stride - 1
    return tail if isinstance(size, str) else max(tail - (size + head + tail - kernel) % stride, 0)


def _same(op: OpContext, x: Value, window: Caffe2Window) -> tuple[Value, Caffe2Window]:
    if max(window.dilations) > 1:
        raise op.error("Caffe2 has no SAME padding with dilation. Give explicit pads.")
    heads: list[Size] = []
    tails: list[Size] = []
    for axis, (kernel, stride) in enumerate(zip(window.kernel, window.strides, strict=True), start=2):
        size = x.dim(axis)
        needed = kernel - 1 if stride == 1 else kernel - 1 - (size + stride - 1) % stride
        if kernel < stride:
            surplus = max(-needed, 0) if isinstance(needed, int) else op.g.op("Max", -needed, 0)
            if isinstance(surplus, Value) or surplus:
                x = x.slice(axis, surplus // 2, size - (surplus - surplus // 2))
            needed = needed + surplus
        heads.append(needed // 2)
        tails.append(needed - needed // 2)
    pads = [pad for pad in heads + tails if isinstance(pad, int)]
    return x, window if len(pads) < len(window.pads) else replace(window, pads=pads, legacy=LegacyPad.NONE)
