"""Max and average pooling."""



from devplace.export.context import OpContext
from devplace.export.operators.layout import channels_first, in_own_order
from devplace.export.operators.windows import PAD_ARGUMENTS, WINDOW_ARGUMENTS, read_window, resolve_padding
from devplace.export.rules import rule
from devplace.graph import Value

_RANKS = ("", "1D", "2D", "3D")


@rule(*(f"MaxPool{rank}" for rank in _RANKS), ignores=["group"])
def max_pool(op: OpContext, x: Value) -> Value:
    return in_own_order(op, pool(op, channels_first(op, x), "Max"))


@rule(*(f"AveragePool{rank}" for rank in _RANKS), ignores=["group"])
def average_pool(op: OpContext, x: Value, *, count_include_pad: bool = False) -> Value:
    return in_own_order(op, pool(op, channels_first(op, x), "Average", count_include_pad))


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
        raise op.error(
            "a window may lie outside its input, where Caffe2 is arbitrary. Fix the size with --input."
        )
    return op.g.op(f"{kind}Pool", x, count_include_pad=int(count_pads) or None, **window.attributes)
