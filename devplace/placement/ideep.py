"""Where Caffe2's IDEEP kernels fail, or silently differ from the CPU's. Each limit was found by running both."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

from devplace.net import Model, Op
from devplace.net.versions import Dataflow, Version
from devplace.placement.contents import Content, reads_float32
from devplace.placement.kernels import kernels_of
from devplace.placement.request import BlobSpecs

_WRAPPED_FOR_FLOAT32 = ("Abs", "Sign", "Sqrt")
_WRAPPED_ELEMENTWISE = ("Abs", "AffineChannel", "Clip", "Div", "Mul", "PRelu", "Scale", "StopGradient", "Sub", "Tanh")
_WITH_A_LAYOUT = ("AveragePool", "ChannelShuffle", "Concat", "Conv", "LRN", "MaxPool", "SpatialBN", "Split")
_SAME_PADDING, _CAFFE_POOLING = 2, 3


class Surroundings(NamedTuple):
    """What the rest of the model means for an operator."""

    used: Container[str] = ()
    """The blobs that some operator or the caller reads."""
    sole_writes: Container[tuple[str, str]] = ()
    """Each type and blob such that only one operator of that type writes that blob."""
    plain_sums: Container[Op] = ()
    """The Adds that are known not to broadcast."""

    @classmethod
    def of(cls, model: Model, outputs: list[str], specs: BlobSpecs | None) -> "Surroundings":
        ops = [*model.init.walk(), *model.net.walk()]
        writes = Counter((op.type, blob) for op in ops for blob in op.outputs)
        sole = {write for write, count in writes.items() if count == 1}
        sums = [op for op in _plain_sums(model, specs) if (op.type, op.outputs[0]) in sole]
        return cls({blob for op in ops for blob in op.inputs}.union(outputs), sole, set(sums))


def _plain_sums(model: Model, specs: BlobSpecs | None) -> Iterator[Op]:
    if specs is None or not any(op.type == "Add" for op in model.net.ops):
        return
    flow, known = Dataflow(model.net.ops), specs(model)
    # A weight has the shape of a result only for one size of batch.
    constants = {Version(blob, 0) for blob in Dataflow(model.init.ops).written}
    for op, reads, writes in zip(model.net.ops, flow.reads, flow.writes, strict=True):
        if constants.issuperset(reads):
            constants.update(writes)
        elif op.type == "Add" and op.outputs and constants.isdisjoint(reads) and all(read in known for read in reads):
            first, *others = {known[read].shape for read in reads}
            if first and None not in first and not others:
                yield op


def ideep_obstacle(op: Op, contents: Mapping[str, Content], around: Surroundings) -> str | None:
    if op.type in kernels_of("ideep").wrapped:
        if not set(op.inputs).isdisjoint(op.outputs) and not _is_safe_in_place(op, contents, around):
            return "the ideep kernel can corrupt memory when it works in place"
        if op.type not in _WRAPPED_FOR_FLOAT32:
            return None
    if not reads_float32(op, contents):
        return "ideep holds only float32, and its data is not known to be that"
    if op.type.startswith(_WITH_A_LAYOUT) and op.args.get("order", "NCHW") != "NCHW":
        return "the ideep kernel takes only NCHW"
    if op.type in ("LRN", "Reshape") and any(blob in around.used for blob in op.outputs[1:]):
        return "the ideep kernel does not give the same second output"
    if op.type == "Add" and op not in around.plain_sums:
        return "it may broadcast, and the ideep kernel then fails or leaves its result on the host"
    limit = _LIMITS.get(op.type) or _LIMITS.get(op.type.removesuffix("Gradient"))
    fault = limit and limit(op)
    return f"the ideep kernel {fault}" if fault else None


def _is_safe_in_place(op: Op, contents: Mapping[str, Content], around: Surroundings) -> bool:
    """Wrapped operators of one type that write one blob share a buffer, and the second frees what it is to read."""
    return (
        op.type in _WRAPPED_ELEMENTWISE
        and op.outputs == op.inputs[:1]
        and op.outputs[0] not in op.inputs[1:]
        and (op.type, op.outputs[0]) in around.sole_writes
        and reads_float32(op, contents)
    )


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
    return None


def _convolution(op: Op) -> str | None:
    return "takes no uneven padding" if _pads(op)[:2] != _pads(op)[2:] else _window(op)


def _transposed_convolution(op: Op) -> str | None:
    return "ignores groups" if op.args.get("group", 1) != 1 else _convolution(op)


def _pooling(op: Op) -> str | None:
    if op.args.get("global_pooling"):
        return _window(op)
    is_average, rounding = op.type.startswith("Average"), op.args.get("legacy_pad")
    if (
        is_average
        and op.args.get("count_include_pad")
        and (any(_pads(op)) or rounding in (_SAME_PADDING, _CAFFE_POOLING))
    ):
        return "ignores count_include_pad"
    for kernel, stride, pad in zip(_sizes(op, "kernel", 0), _sizes(op, "stride", 1), _pads(op), strict=False):
        if rounding == _SAME_PADDING and stride > kernel:
            return "fails where SAME padding leaves gaps between windows"
        # Rounding up adds a whole stride to the padding at the end, which for an average must stay below the kernel.
        overhangs = stride > 1 and pad + stride >= kernel if is_average else stride > kernel and not pad
        if rounding == _CAFFE_POOLING and overhangs:
            return "fails where rounding up adds a window of padding alone"
    return _window(op)


def _always(fault: str) -> Callable[[Op], str]:
    return lambda op: fault


_LIMITS: dict[str, Callable[[Op], str | None]] = {
    "AveragePool": _pooling,
    "AveragePoolGradient": lambda op: _pooling(op) or _convolution(op),
    "ChannelShuffle": _window,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "FC": lambda op: "flattens the leading axes" if op.args.get("axis", 1) != 1 else None,
    "LRNGradient": _always("needs hidden state from the forward pass"),
    "MaxPool": _pooling,
    "MaxPoolGradient": _always("needs hidden state from the forward pass"),
    "NCHW2NHWC": _always("only serves Int8 operators"),
    "NHWC2NCHW": _always("only serves Int8 operators"),
    "SpatialBN": lambda op: None if op.args.get("is_test") else "keeps other statistics in training",
    "WeightedSum": _always("fails on a scalar factor, such as a learning rate"),
}
