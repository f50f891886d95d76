"""Forms that more than one runtime needs."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import onnx_ir as ir

from devplace.graph import Value, branch
from devplace.lowering.forms import Form, Lowered, NoFormError, Site
from devplace.lowering.rebuilding import Rebuilder

_MOST_UNROLLED_TURNS = 16

COMMON_OPERATORS = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Clip Concat
    Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout Einsum Elu
    Equal Erf Exp Expand Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool
    Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Identity If InstanceNormalization IsInf
    IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop MatMul MatMulInteger Max MaxPool
    Mean Min Mish Mod Mul Neg NonMaxSuppression NonZero Not Or PRelu Pad Pow QuantizeLinear Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize
    RoiAlign Round ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign
    SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Where
    Xor""".split()
)


def refusing_origins(reasons: Mapping[str, str]) -> Form:
    """A form that refuses the nodes made of certain source operators: a reason for each list of globs."""

    def refuse(site: Site, *_: Value | None) -> None:
        for globs, reason in reasons.items():
            if any(fnmatchcase(site.origin, glob) for glob in globs.split()):
                raise NoFormError(reason)

    return refuse


def refusing_settings(settings: Mapping[str, str]) -> Form:
    """A form that refuses some attributes: for each operator, a list of `name=glob`."""

    def refuse(site: Site, *_: Value | None) -> None:
        for name, value in site.attributes.items() if site.op_type in settings else ():
            if any(fnmatchcase(f"{name}={value}", glob) for glob in settings[site.op_type].split()):
                raise NoFormError(f"it does not compute {site.op_type} right with {name}={value}")

    return refuse


def images_only(site: Site, x: Value, *_: Value | None) -> None:
    if len(site.results[0].shape or x.shape) != 4:
        raise NoFormError(f"it has {site.op_type} only for images")


def inference_dropout(site: Site, x: Value, ratio: Value | None = None, training: Value | None = None) -> Lowered:
    if len(site.results) > 1 or (training is not None and (training.constant is None or training.constant.item())):
        raise NoFormError("it has no dropout in training mode")
    return x


def unrolled(site: Site, count: Value | None, running: Value | None, *states: Value) -> Lowered:
    """A Loop of a few turns that are known, such as one over the images of a batch."""
    g, body = site.g, site.attributes["body"]
    if count is None or count.constant is None or not 0 < count.constant.item() <= _MOST_UNROLLED_TURNS:
        return None
    if (running is not None and not (running.constant is not None and running.constant.item())) or not _goes_on(body):
        return None
    assert isinstance(g, Rebuilder)
    turns = []
    for index in range(count.constant.item()):
        _, *results = g.inline(body, [g.scalar(index), g.constant(True), *states])
        states = tuple(results[: len(states)])
        turns.append(results[len(states) :])
    return [*states, *(g.concat([row.unsqueeze(0) for row in rows]) for rows in zip(*turns, strict=True))]


def guarded_loop(site: Site, count: Value | None, running: Value | None, *states: Value) -> Lowered:
    """A Loop that takes no turn at all loses its states, so an If skips it."""
    g = site.g
    if not states or any(spec.shape is None for spec in site.results):
        return None
    turns = g.constant(True) if running is None else running.reshape([])
    turns = turns if count is None else turns & (count.reshape([]) > 0)

    def unchanged() -> list[Value]:
        stacks = ((spec.shape or (), spec.dtype) for spec in site.results[len(states) :])
        return [
            *states,
            *(g.full([0, *(n if isinstance(n, int) else 0 for n in shape[1:])], 0, t) for shape, t in stacks),
        ]

    return branch(turns, lambda: with_inputs(site, list(site.inputs)), unchanged)


def _goes_on(body: ir.Graph) -> bool:
    flag: ir.Value | None = body.outputs[0]
    while flag is not None and (node := flag.producer()) is not None and node.op_type == "Identity":
        flag = node.inputs[0]
    return flag is body.inputs[1]


def gather_from_a_corner(site: Site, x: Value, indices: Value) -> Lowered:
    """A GatherElements whose other axes are as long as those of the indices."""
    axis, part = x.axis(site.attributes.get("axis", 0)), x
    for other in range(x.rank):
        if other != axis and x.shape[other] != indices.shape[other]:
            part = part.slice(other, 0, indices.dim(other))
    return None if part is x else site.again(part, indices)


def split_by_slices(site: Site, x: Value, sizes: Value | None = None) -> Lowered:
    """For a Split into parts whose sizes are computed, or of which one is empty."""
    if sizes is None or (sizes.constant is not None and sizes.constant.all()):
        return None
    ends, axis = site.g.op("CumSum", sizes, 0), x.axis(site.attributes.get("axis", 0))
    return [x.slice(axis, (ends - sizes).gather([part]), ends.gather([part])) for part in range(len(site.results))]


def with_inputs(site: Site, inputs: list[Value | None]) -> list[Value]:
    """The same node on inputs of the same types and shapes, also if it has subgraphs."""
    attributes = [
        ir.convenience.convert_attribute(name, ir.tensor(value) if hasattr(value, "dtype") else value)
        for name, value in site.attributes.items()
    ]
    return site.g.node(site.op_type, inputs, attributes, site.results)


def padded(x: Value, axis: int, count: Value | int = 1) -> Value:
    """`x` with rows of zeros appended along `axis`."""
    dims = [count if place == axis else size for place, size in enumerate(x.dims)]
    return x.g.concat([x, x.g.full(dims, 0, x.dtype)], axis)


def dynamic_axes(x: Value) -> list[int]:
    return [axis for axis, size in enumerate(x.known_shape or ()) if isinstance(size, str)]
