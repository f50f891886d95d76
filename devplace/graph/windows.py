"""The sliding window of a convolution or a pooling node."""

from collections.abc import Sequence
from dataclasses import dataclass

from devplace.errors import GraphError
from devplace.graph.value import Size


@dataclass(frozen=True)
class Window:
    """Along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def covered(self, outputs: Size) -> Size:
        """The length that so many positions of the window reach over."""
        return (outputs - 1) * self.stride + self.span


def sliding_windows(
    sizes: Sequence[int | str],
    kernel_shape: Sequence[int | str],
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> list[Window]:
    """The windows that ONNX's attributes describe over these spatial sizes, with automatic padding made explicit."""
    rank = len(sizes)
    windows = []
    for axis, (size, taps) in enumerate(zip(sizes, kernel_shape, strict=True)):
        if not isinstance(taps, int):
            raise GraphError("the size of its kernel is only known at run time. Give the weights a fixed shape")
        stride, dilation = strides[axis] if strides else 1, dilations[axis] if dilations else 1
        before, after = (pads[axis], pads[rank + axis]) if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            if not isinstance(size, int) and stride > 1:
                raise GraphError("its padding depends on a dynamic size. Fix the input's size, or use explicit pads")
            last_step = (size - 1) % stride if isinstance(size, int) else 0
            total = max((taps - 1) * dilation - last_step, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        windows.append(Window(taps, stride, dilation, before, after))
    return windows
