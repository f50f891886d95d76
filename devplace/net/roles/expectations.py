"""What operators expect of the blobs that they read, carried back to the net's inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from devplace.net import Net, Op
from devplace.net.versions import do_bindings, effects, nested_net
from devplace.tensors import Dim

Shape = tuple[Dim, ...]
WeightShapes = Mapping[str, tuple[int, ...]]

BATCH = "N"


class Expectation(NamedTuple):
    dtype: str | None = None
    shape: Shape | None = None
    is_data: bool = False
    """Whether the blob is in a place that data takes, and never a weight."""
    any_rank: bool = False
    """Whether `shape` is only the simplest of those that fit, as for an operator that flattens its input."""
    is_size_fixed: bool = False
    """Whether a later layer flattens what comes of it, so that its weights fit only one image size, or a few."""

    def merged(self, other: "Expectation") -> "Expectation":
        first, second = sorted((self, other), key=lambda one: (one.shape is None, one.any_rank))
        shape = first.shape
        if shape is not None and second.shape is not None and len(shape) == len(second.shape):
            shape = tuple(b if a is None or isinstance(b, int) else a for a, b in zip(shape, second.shape, strict=True))
        is_data, is_size_fixed = self.is_data or other.is_data, self.is_size_fixed or other.is_size_fixed
        return Expectation(self.dtype or other.dtype, shape, is_data, first.any_rank, is_size_fixed)


_Reader = Callable[[Op, Expectation, WeightShapes], Sequence[Expectation]]
_READERS: dict[str, _Reader] = {}
_OF_BOXES = ("RoI", "PSRoI", "Int8RoI", "GenerateProposals", "BBox", "BoxWith")
_NOTHING = Expectation()
_FLOATS = Expectation("float32")
_PER_SAMPLE = Expectation("int32", (BATCH,), is_data=True)
_INDICES = Expectation("int64", (None,), is_data=True)
IMAGE_INFO = Expectation("float32", (BATCH, 3), is_data=True)


def expectations(
    ops: Sequence[Op], weights: WeightShapes, after: Mapping[str, Expectation] | None = None
) -> dict[str, Expectation]:
    """What `ops` expect of the blobs that they read before writing them, given what is expected `after` them."""
    expected = dict(after or {})
    for op in reversed(ops):
        if op.type in ("If", "While", "Do", "RecurrentNetwork"):
            found = list(_nested(op, weights, expected).items())
        else:
            result = expected.get(op.outputs[0], _NOTHING) if op.outputs else _NOTHING
            try:
                found = list(zip(op.inputs, _READERS[op.type](op, result, weights), strict=False))
            except (LookupError, TypeError, ValueError):
                found = []  # An unknown or malformed operator says nothing here; its rule reports it.
            if result.is_size_fixed and not op.args.get("global_pooling") and not op.type.startswith(_OF_BOXES):
                found = [(blob, expectation._replace(is_size_fixed=True)) for blob, expectation in found]
        for blob in effects(op).writes:
            expected.pop(blob, None)
        for blob, expectation in found:
            expected[blob] = expected.get(blob, _NOTHING).merged(expectation)
    return expected


def _nested(op: Op, weights: WeightShapes, after: Mapping[str, Expectation]) -> dict[str, Expectation]:
    if op.type == "Do":
        bound = do_bindings(op)
        inner_weights = {inner: weights[outer] for inner, outer in bound.items() if outer in weights}
        found = expectations((nested_net(op, "net") or Net()).ops, inner_weights)
        return {bound[inner]: expectation for inner, expectation in found.items() if inner in bound}
    if op.type == "RecurrentNetwork":
        found = expectations((nested_net(op, "step_net") or Net()).ops, weights)
        links = list(zip(op.args.get("link_internal", []), op.args.get("link_external", []), strict=False))
        starts = zip(op.args.get("recurrent_states", []), op.args.get("initial_recurrent_state_ids", []), strict=False)
        initial = {state: op.inputs[place] for state, place in starts if place in range(len(op.inputs))}
        for inner, outer in links:
            if (shape := found.pop(inner, _NOTHING).shape) is not None and len(shape) == 3:
                linked = Expectation("float32", (1 if outer in initial else "T", BATCH, shape[2]), outer not in initial)
                found[initial.get(outer, outer)] = linked
        return found
    carried = {blob: after[blob] for blob in effects(op).writes if blob in after}
    found = {}
    for net in op.nested_nets:
        for blob, expectation in expectations(net.ops, weights, carried).items():
            found[blob] = found.get(blob, _NOTHING).merged(expectation)
    return found


def _reads(op_types: str) -> Callable[[_Reader], _Reader]:
    def register(reader: _Reader) -> _Reader:
        _READERS.update(dict.fromkeys(op_types.split(), reader))
        return reader

    return register


def _image(op: Op, channels: Dim, spatial: int = 2) -> Expectation:
    sizes = ("D", "H", "W")[-spatial:]
    is_last = op.args.get("order", "NHWC" if op.type.startswith("Int8") else "NCHW") == "NHWC"
    return Expectation("float32", (BATCH, *sizes, channels) if is_last else (BATCH, channels, *sizes), is_data=True)


def _channel_axis(op: Op) -> int:
    return -1 if op.args.get("order") == "NHWC" else 1


@_reads("Conv Conv1D Conv2D Conv3D ConvFusion ConvRelu Int8Conv Int8ConvRelu")
def _convolution(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    kernel = weights.get(op.inputs[1])
    if kernel is None:
        return [_image(op, None, len(op.args.get("kernels", "hw")))]
    group = op.args.get("group", 1)
    channels = kernel[_channel_axis(op)] * group if isinstance(group, int) and group > 0 else None
    return [_image(op, channels, len(kernel) - 2)]


@_reads("ConvTranspose Int8ConvTranspose")
def _transposed_convolution(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [_image(op, weights.get(op.inputs[1], (None,))[0])]


@_reads(
    "MaxPool MaxPool1D MaxPool2D MaxPool3D AveragePool AveragePool1D AveragePool2D AveragePool3D LpPool LRN PadImage "
    "ResizeNearest UpsampleBilinear UpsampleNearest ChannelShuffle Int8MaxPool Int8AveragePool Int8ResizeNearest"
)
def _window(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    channels = result.shape[_channel_axis(op)] if result.shape and len(result.shape) > 2 else None
    return [_image(op, channels, int(op.type[-2]) if op.type[-1] == "D" else len(op.args.get("kernels", "hw")))]


@_reads("SpatialBN InstanceNorm GroupNorm AffineChannel NormalizePlanarYUV")
def _per_channel(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    channels = weights.get(op.inputs[1], (None,))[-1]
    if result.shape == (BATCH, channels) or (result.shape is not None and not result.any_rank):
        return [result._replace(dtype="float32", is_data=True)]
    return [_image(op, channels)]


@_reads("FC FCTransposed FbFCPacked Int8FC MatMul")
def _matrix(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    if op.inputs[1] not in weights or op.args.get("trans_a") or op.args.get("axis_w", 1) != 1:
        return [_FLOATS._replace(is_data=op.type != "MatMul")]
    rows, *rest = weights[op.inputs[1]]
    columns = math.prod(rest)
    width = rows if op.type == "FCTransposed" or (op.type == "MatMul" and not op.args.get("trans_b")) else columns
    leading = {1: (BATCH,), 2: ("T", BATCH)}.get(op.args.get("axis", op.args.get("axis_a", 1)))
    return [Expectation("float32", leading and (*leading, width), is_data=True, any_rank=True, is_size_fixed=True)]


@_reads("BatchMatMul")
def _batched_matrix(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    """PyTorch's Linear, where it has no bias or more than two axes."""
    matrix = weights.get(op.inputs[1], ())
    # An image is only the guess of a later normalisation, which takes a matrix as well.
    if len(matrix) != 2 or op.args.get("trans_a") or not result.shape or not result.shape[1:] or "H" in result.shape:
        return [_FLOATS]
    width = matrix[1 if op.args.get("trans_b") else 0]
    return [result._replace(dtype="float32", shape=(*result.shape[:-1], width))]


@_reads(
    "Alias AliasWithName Copy CopyCPUToGPU CopyGPUToCPU CopyCPUToIDEEP CopyIDEEPToCPU CopyFromCPUInput "
    "EnsureCPUOutput NanCheck StopGradient NegateGradient Negative"
)
def _unchanged(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [result]


@_reads(
    "Abs Clip Dropout Elu Exp FloatToHalf Gelu HardSigmoid Int8Quantize Int8Relu LayerNorm LeakyRelu Log Logit "
    "Normalize PRelu Relu ReluN ReplaceNaN Scale Selu Sigmoid Softmax Softplus Softsign Sqr Sqrt Swish Tanh"
)
def _same_shape(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [result._replace(dtype="float32")]


@_reads("Cast HalfToFloat")
def _converted(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [result._replace(dtype="float16" if op.type == "HalfToFloat" else None)]


@_reads("Add Sub Mul Div Sum Max Min Mean")
def _elementwise(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    if op.args.get("broadcast") or all(blob in weights for blob in op.inputs):
        return [result]
    return [_NOTHING if blob in weights else result for blob in op.inputs]


@_reads("NCHW2NHWC NHWC2NCHW Transpose")
def _permuted(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    shape = None if result.any_rank else result.shape
    if op.type != "Transpose" and shape is None:
        shape = (BATCH, "H", "W", None) if op.type == "NCHW2NHWC" else (BATCH, None, "H", "W")
    if shape is None:
        return [result._replace(shape=None)]
    spatial = range(2, len(shape))
    orders = {"NCHW2NHWC": [0, *spatial, 1], "NHWC2NCHW": [0, len(shape) - 1, *(axis - 1 for axis in spatial)]}
    order = orders.get(op.type) or op.args.get("axes") or list(reversed(range(len(shape))))
    source = tuple(shape[order.index(axis)] for axis in range(len(shape)))
    return [Expectation(result.dtype or "float32", source, result.is_data)]


@_reads("Flatten")
def _flattened(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [result._replace(any_rank=True, shape=result.shape if op.args.get("axis", 1) == 1 else None)]


@_reads("Reshape Slice Squeeze ExpandDims Tile")
def _rearranged(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [result._replace(shape=None)]


@_reads("Concat DepthConcat")
def _joined(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    shape = None if result.shape is None or op.args.get("add_axis") else list(result.shape)
    if shape is not None:
        shape[op.args.get("axis", _channel_axis(op))] = None
    part = result._replace(shape=None if shape is None else tuple(shape))
    return [_NOTHING if blob in weights else part for blob in op.inputs]


@_reads("Split DepthSplit")
def _divided(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return (_rearranged if result.any_rank else _joined)(op, result, weights)[:1]


@_reads("LabelCrossEntropy Accuracy SoftmaxWithLoss")
def _labelled(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    scores = Expectation("float32", (BATCH, None), is_data=True, any_rank=True)
    return [scores, scores if op.args.get("label_prob") else _PER_SAMPLE, Expectation("float32", (BATCH,))]


@_reads("SquaredL2Distance L1Distance CrossEntropy SigmoidCrossEntropyWithLogits DotProduct CosineSimilarity")
def _compared(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [Expectation("float32", (BATCH, None), any_rank=True)] * 2


@_reads(
    " ".join(
        f"SparseLengths{reduction}{form}"
        for reduction in ("Sum", "Mean", "WeightedSum")
        for form in ("", "Fused8BitRowwise", "Fused4BitRowwise", "Fused2BitRowwise", "8BitsRowwise")
    )
)
def _embedding_bag(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    factors = [Expectation("float32", (None,))] if "Weighted" in op.type else []
    return [_NOTHING, *factors, _INDICES, _PER_SAMPLE]


@_reads("Gather GatherFused8BitRowwise")
def _lookup(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    if op.inputs[0] not in weights or op.args.get("axis"):
        return []
    row = weights[op.inputs[0]][1:]
    shape = None if result.shape is None else result.shape[: len(result.shape) - len(row)]
    width = result.shape[-1] if result.shape and result.any_rank and op.type == "Gather" else None
    if result.shape and isinstance(width, int) and width > math.prod(row) > 0:
        shape = (*result.shape[:-1], width // math.prod(row))  # A layer flattens several rows for each sample.
    return [_NOTHING, Expectation("int64", shape or None, any_rank=True)]


@_reads("LengthsSum LengthsMean LengthsMax")
def _segments(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [result._replace(dtype="float32", shape=result.shape and (None, *result.shape[1:])), _PER_SAMPLE]


@_reads("LengthsRangeFill LengthsToOffsets LengthsToRanges LengthsToSegmentIds LengthsToWeights")
def _lengths(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [_PER_SAMPLE._replace(is_data=False)]


@_reads("SequenceMask ReversePackedSegs")
def _padded(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    has_lengths = op.type == "ReversePackedSegs" or op.args.get("mode") == "sequence"
    return [result, *[_PER_SAMPLE._replace(is_data=False)] * has_lengths]


@_reads("LSTMUnit GRUUnit")
def _cell(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    state = Expectation("float32", (1, BATCH, None))
    lengths = [_PER_SAMPLE] if op.args.get("sequence_lengths", 1) else []
    return [*[state] * (3 if op.type == "LSTMUnit" else 2), *lengths, Expectation("int32", (1,))]


@_reads("GenerateProposals GenerateProposalsCPP")
def _proposals(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    anchors, box = weights.get(op.inputs[3], (0, 0))
    return [_image(op, anchors or None), _image(op, anchors * box or None), IMAGE_INFO]


@_reads("RoIAlign RoIPool RoIPoolF RoIAlignRotated PSRoIPool Int8RoIAlign")
def _regions(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    boxes = Expectation("float32", (None, None), is_data=True)
    return [*_window(op, _NOTHING if op.type == "PSRoIPool" else result, weights), boxes]


@_reads("BBoxTransform")
def _box_transform(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [*[Expectation("float32", (None, None), is_data=True)] * 2, IMAGE_INFO]


@_reads("BoxWithNMSLimit")
def _box_limit(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [*[Expectation("float32", (None, None), is_data=True)] * 2, Expectation("float32", (BATCH,))]


@_reads("HeatmapMaxKeypoint")
def _heat_maps(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [Expectation("float32", (None,) * rank, is_data=True) for rank in (4, 2)]


@_reads("PackedInt8BGRANHWCToNCHWCStylizerPreprocess")
def _packed_pixels(op: Op, result: Expectation, weights: WeightShapes) -> Sequence[Expectation]:
    return [Expectation("uint8", (BATCH, "H", "W", 4), is_data=True)]
