"""Where Caffe2's IDEEP kernels fail, or silently differ from the CPU's. Each limit was found by running both."""

from collections.abc import Callable, Container, Mapping

from devplace.net import Op
from devplace.placement.contents import Content, reads_float32
from devplace.placement.kernels import kernels_of

_WRAPPED_FOR_FLOAT32 = ("Abs", "Sign", "Sqrt")
_SAME_PADDING, _CAFFE_POOLING = 2, 3


def ideep_obstacle(op: Op, contents: Mapping[str, Content], used: Container[str]) -> str | None:
    """`used` holds the blobs that some operator or the caller reads."""
    if op.type in kernels_of("ideep").wrapped:
        if not set(op.inputs).isdisjoint(op.outputs):
            return "the ideep kernel can corrupt memory when it works in place"
        if op.type not in _WRAPPED_FOR_FLOAT32:
            return None
    if not reads_float32(op, contents):
        return "ideep holds only float32, and its data is not known to be that"
    if op.args.get("order", "NCHW") != "NCHW":
        return "the ideep kernel takes only NCHW"
    if op.type in ("LRN", "Reshape") and any(blob in used for blob in op.outputs[1:]):
        return "the ideep kernel does not give the same second output"
    limit = _LIMITS.get(op.type) or _LIMITS.get(op.type.removesuffix("Gradient"))
    fault = limit and limit(op)
    return f"the ideep kernel {fault}" if fault else None


def _sizes(op: Op, name: str, default: int) -> list[int]:
    """A window's `kernel` or `stride` in whichever form it is given."""
    args = op.args
    if name in args:
        return [args[name]] * 2
    return args.get(f"{name}s") or [args.get(f"{name}_{axis}", default) for axis in "hw"]


def _pads(op: Op) -> list[int]:
    if "pad" in op.args:
        return [op.args["pad"]] * 4
    return op.args.get("pads") or [op.args.get(f"pad_{side}", 0) for side in "tlbr"]


def _window(op: Op) -> str | None:
    kernel = _sizes(op, "kernel", 0)
    if len(kernel) != 2 or not (all(kernel) or op.args.get("global_pooling")):
        return "needs a 2-D kernel size among its arguments"
    if _pads(op)[:2] != _pads(op)[2:] or op.args.get("legacy_pad") == _SAME_PADDING:
        return "takes no uneven padding"
    return None


def _pooling(op: Op) -> str | None:
    if op.args.get("count_include_pad"):
        return "ignores count_include_pad"
    gaps = any(s > k for s, k in zip(_sizes(op, "stride", 1), _sizes(op, "kernel", 0), strict=False))
    if op.args.get("legacy_pad") == _CAFFE_POOLING and (gaps or any(_pads(op))):
        return "fails where rounding up adds a window of padding alone"
    return _window(op)


def _transposed_convolution(op: Op) -> str | None:
    return "ignores groups" if op.args.get("group", 1) != 1 else _window(op)


def _joining(op: Op) -> str | None:
    return "takes no negative axis" if op.args.get("axis", 0) < 0 else None


def _always(fault: str) -> Callable[[Op], str]:
    return lambda op: fault


_LIMITS: dict[str, Callable[[Op], str | None]] = {
    "Add": _always("leaves its result on either side, depending on the shapes"),
    "AveragePool": _pooling,
    "ChannelShuffle": _window,
    "Concat": _joining,
    "Conv": _window,
    "ConvTranspose": _transposed_convolution,
    "FC": lambda op: "flattens the leading axes" if op.args.get("axis", 1) != 1 else None,
    "LRNGradient": _always("needs hidden state from the forward pass"),
    "LeakyRelu": lambda op: None if "alpha" in op.args else "has another default slope",
    "MaxPool": _pooling,
    "MaxPoolGradient": _always("needs hidden state from the forward pass"),
    "NCHW2NHWC": _always("only serves Int8 operators"),
    "NHWC2NCHW": _always("only serves Int8 operators"),
    "SpatialBN": lambda op: None if op.args.get("is_test") else "keeps other statistics in training",
    "Split": _joining,
    "WeightedSum": _always("fails on a scalar factor, such as a learning rate"),
}
