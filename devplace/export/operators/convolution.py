"""Convolutions and transposed convolutions."""

from dataclasses import replace

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import channels_first, in_own_order, is_channels_last
from devplace.export.operators.common.windows import (
    Caffe2Window,
    LegacyPad,
    read_window,
    resolve_padding,
    spatial_argument,
)
from devplace.export.rules import rule
from devplace.graph import Size, Value


@rule("Conv", "Conv1D", "Conv2D", "Conv3D", "ConvRelu", ignores=["convolution_transform_strategy", "algo"])
def convolution(op: OpContext, x: Value, w: Value, b: Value | None = None, *, group: int = 1) -> Value:
    y = convolve(op, channels_first(op, x), channels_first(op, w), b, group)
    is_rectified = _has_nnpack_relu(op, x) or op.type == "ConvRelu"
    return in_own_order(op, op.g.op("Relu", y) if is_rectified else y)


@rule("ConvFusion", ignores=["conv_algorithm"])
def fused_convolution(op: OpContext, x: Value, w: Value, *rest: Value, fusion_type: int, group: int = 1) -> Value:
    """What Caffe2's optimiser for IDEEP makes of a Conv and the Relu (1), the Sum (2) or both (3) that follow it."""
    if fusion_type not in (1, 2, 3):
        raise op.error(f"its fusion_type is {fusion_type}. Make it 1, 2 or 3.")
    biases, addend = (rest, None) if fusion_type == 1 else (rest[:-1], rest[-1])
    y = convolve(op, channels_first(op, x), channels_first(op, w), biases[0] if biases else None, group)
    y = in_own_order(op, y) if addend is None else in_own_order(op, y) + addend
    return y if fusion_type == 2 else op.g.op("Relu", y)


def _has_nnpack_relu(op: OpContext, x: Value) -> bool:
    """Caffe2's mobile optimiser fuses a Relu into the argument `activation`, which only the NNPACK engine reads."""
    engine = next((name for name in op.source.engine.split(",") if name in ("NNPACK", "EIGEN")), None)
    if engine != "NNPACK" or op.type != "Conv" or is_channels_last(op):
        return False
    window = read_window(op, x)
    if any(pad >= kernel for pad, kernel in zip(window.pads, window.kernel * 2, strict=True)):
        return False  # Caffe2 falls back on its default engine.
    if max(window.dilations) > 1:
        raise op.error("its engine, NNPACK, cannot dilate, and Caffe2's result is arbitrary. Remove the engine.")
    if (activation := op.arg("activation", str, "identity")) not in ("identity", "Relu"):
        raise op.error(f"its activation is {activation!r}. Make it identity or Relu.")
    return activation == "Relu"


@rule("ConvTranspose")
def transposed_convolution(op: OpContext, x: Value, w: Value, b: Value | None = None, *, group: int = 1) -> Value:
    return in_own_order(op, convolve_transposed(op, channels_first(op, x), channels_first(op, w), b, group))


def convolve(op: OpContext, x: Value, w: Value, b: Value | None, group: int) -> Value:
    """The operator's convolution of channels-first tensors."""
    if group < 1:
        raise op.error(f"it cannot have {group} groups. Correct the net.")
    x, window = resolve_padding(op, x, read_window(op, x))
    _check_weights(op, x, w, b, window, w.dim(1) * group, w.dim(0))
    return op.g.op("Conv", x, w, b, group=group, **window.attributes)


def convolve_transposed(op: OpContext, x: Value, w: Value, b: Value | None, group: int) -> Value:
    """The same for a transposed one. `w` has the input channels first."""
    window = read_window(op, x)
    if max(window.dilations) > 1:
        op.warn("its dilation is ignored, as Caffe2 ignores it.")
    axes = len(window.kernel)
    pads = window.pads if window.legacy == LegacyPad.NONE else [0] * 2 * axes
    _check_weights(op, x, w, b, window, w.dim(0), w.dim(1) * group)
    extra = spatial_argument(op, "adj") or [0] * axes
    if any(not 0 <= rows < stride for rows, stride in zip(extra, window.strides, strict=True)):
        raise op.error("its 'adj' must be below its stride, or Caffe2 reads beyond its buffers. Correct the net.")
    attributes = replace(window, pads=pads, dilations=[1] * axes, legacy=LegacyPad.NONE).attributes
    return op.g.op("ConvTranspose", x, w, b, group=group, output_padding=extra if any(extra) else None, **attributes)


def _check_weights(
    op: OpContext, x: Value, w: Value, b: Value | None, window: Caffe2Window, inputs: Size, outputs: Size
) -> None:
    """ONNX's inference lets these through, and they are how weights of another net show."""
    pairs: list[tuple[object, object]] = [(x.dim(1), inputs), (w.rank, x.rank)]
    pairs += zip(w.shape[2:], window.kernel, strict=False)
    pairs += [] if b is None else [(b.rank, 1), (b.size(), outputs)]
    if any(isinstance(a, int) and isinstance(other, int) and a != other for a, other in pairs):
        bias = "" if b is None else f" and bias {b.spec}"
        raise op.error(
            f"its weight {w.spec}{bias} do not fit its input {x.spec} and kernel {window.kernel}. "
            "Check `inputs=`, and that these are not the weights of another net."
        )
