"""Caffe2's two storage orders. ONNX operators take the channels first."""

from devplace.export.context import OpContext
from devplace.graph import Value


def is_channels_last(op: OpContext, default: str = "NCHW") -> bool:
    order = op.arg("order", str, default).upper()
    if order not in ("NCHW", "NHWC"):
        raise op.error(f"its order is {order!r}. Make it NCHW or NHWC.")
    return order == "NHWC"


def channel_axis(op: OpContext, x: Value) -> int:
    return x.rank - 1 if is_channels_last(op) else 1


def channels_first(op: OpContext, x: Value) -> Value:
    """An input or a kernel of the operator, in ONNX's order."""
    return x.move_axis(-1, 1) if is_channels_last(op) else x


def in_own_order(op: OpContext, y: Value) -> Value:
    """A channels-first result, in the operator's order."""
    return y.move_axis(1, -1) if is_channels_last(op) else y


def per_channel(factors: Value, x: Value, axis: int) -> Value:
    """One number for each channel, shaped to broadcast along `axis` of `x`."""
    return factors.ravel().with_rank(x.rank - axis)
