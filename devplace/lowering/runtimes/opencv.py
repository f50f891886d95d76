"""OpenCV's dnn module, from version 5 on."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from devplace.graph import Value, loop
from devplace.graph.files import load_onnx
from devplace.lowering.forms import ANY_OPERATOR, Forms, Lowered, NoFormError, Site
from devplace.lowering.older_forms import cast_like, scatter_by_sorting
from devplace.lowering.rebuilding import Rebuilder
from devplace.lowering.runtimes import common
from devplace.lowering.runtimes.recurrence import without_lengths
from devplace.lowering.targets import Runtime
from devplace.tensors import Array

FORMS = Forms()

_REFUSED_ORIGINS = {
    "CTCBeamSearchDecoder": "it mixes up the shapes inside such a Loop",
    "*ToFused*RowwiseQuantized*": "it gives other bytes",
}
_REFUSED_SETTINGS = {
    "BatchNormalization": "training_mode=1",
    "Pad": "mode=wrap",
    "Resize": "axes=* *=tf_crop_and_resize keep_aspect_ratio_policy=not_*",
}

FORMS.add("GatherElements")(common.gather_from_a_corner)
FORMS.add("Resize")(common.images_only)
FORMS.add("LSTM", "GRU")(without_lengths)
FORMS.add("CastLike")(cast_like)
FORMS.add("Split")(common.split_by_slices)
FORMS.add("Dropout")(common.inference_dropout)
FORMS.add("Loop")(common.unrolled)
FORMS.add("Loop")(common.guarded_loop)
# Its threads race where two updates have one place.
FORMS.add("ScatterElements")(scatter_by_sorting)


@FORMS.add("Loop")
def scalar_index(site: Site, count: Value | None, running: Value | None, *states: Value) -> Lowered:
    """It gives the body a matrix in place of the turn's number."""
    g, body = site.g, site.attributes["body"]
    assert isinstance(g, Rebuilder)
    if not body.inputs[0].uses():
        return None

    def one_turn(index: Value, current: list[Value]) -> tuple[Value | None, list[Value], list[Value]]:
        [number] = g.node("Reshape", [index, g.constant([], np.int64)], [], [index.spec])
        goes_on, *results = g.inline(body, [number, g.constant(True), *current])
        return None if goes_on.constant else goes_on, results[: len(states)], results[len(states) :]

    return loop(g, one_turn, states, count=count, condition=running)


@FORMS.add("Loop")
def own_states(site: Site, count: Value | None, running: Value | None, *states: Value) -> Lowered:
    """It writes the states into the memory of their first values, so each gets a copy."""
    copies = (site.g.node("Or" if x.dtype == np.bool_ else "Max", [x, x], [], [x.spec])[0] for x in states)
    return common.with_inputs(site, [count, running, *copies])


@FORMS.add("ScatterElements")
def scatter_into_enough_rows(site: Site, data: Value, indices: Value, updates: Value) -> Lowered:
    """It takes no more updates than the data has rows."""
    g, axis = site.g, data.axis(site.attributes.get("axis", 0))
    size, count = data.dim(axis), indices.dim(axis)
    if isinstance(size, int) and isinstance(count, int) and count <= size:
        return None
    places = g.where(indices < 0, indices + g.scalar(size, indices.dtype), indices)
    return site.again(common.padded(data, axis, count), places, updates)[0].slice(axis, 0, size)


@FORMS.add("Add", "Sub", "Mul", "Div", "Max", "Min", "Pow")
def expanded_doubles(site: Site, *inputs: Value) -> Lowered:
    """It broadcasts float64 wrongly along the last axis."""
    spread = [x for x in inputs if x.spec.nbytes != x.dtype.itemsize]
    if inputs[0].dtype != np.float64 or len({x.known_shape for x in spread}) < 2:
        return None
    whole = spread[0]
    for other in spread[1:]:
        whole = whole.expand(other.dims)
    return site.again(*(x.expand(whole.dims) if x in spread else x for x in inputs))


@FORMS.add(
    "ArgMax",
    "ArgMin",
    "CumSum",
    "Softmax",
    "LogSoftmax",
    *(f"Reduce{how}" for how in "Sum Max Min Mean Prod L1 L2".split()),
)
def never_empty(site: Site, x: Value, axes: Value | None = None) -> Lowered:
    """These fail on an empty tensor, such as a detector gives when it finds nothing. A row of zeros prevents that."""
    if x.known_shape is None or (axes is not None and axes.constant is None) or site.attributes.get("reverse"):
        return None
    own_axis = site.attributes.get("axis", -1 if "Softmax" in site.op_type else 0)
    along = [own_axis] if axes is None or axes.constant is None else axes.constant.ravel().tolist()
    is_total = axes is None and site.op_type.startswith("Reduce")
    reduced = [] if site.op_type == "CumSum" else range(x.rank) if is_total else list(map(x.axis, along))
    takes_zeros = site.op_type in ("ReduceSum", "ReduceL1", "ReduceL2")
    grown = [axis for axis in common.dynamic_axes(x) if takes_zeros or axis not in reduced]
    if not grown:
        return None
    wider = x
    for axis in grown:
        wider = common.padded(wider, axis)
    [y] = site.again(wider, axes)
    for axis in (axis for axis in grown if axis not in reduced):
        y = y.slice(axis - (y.rank < x.rank) * sum(other < axis for other in reduced), 0, -1)
    return y


@FORMS.add("NonMaxSuppression")
def positive_scores(site: Site, boxes: Value, scores: Value, *limits: Value | None) -> None:
    lowest = limits[2] if len(limits) > 2 else None
    if lowest is not None and (lowest.constant is None or lowest.constant.item() < 0):
        raise NoFormError("it takes no score threshold below 0")


@FORMS.add("Cast")
def wrapping_cast(site: Site, x: Value) -> Lowered:
    """It saturates an integer that does not fit, where C keeps its low bits."""
    target = site.results[0].dtype
    if x.dtype.kind not in "iu" or target.kind not in "iu" or target.itemsize > 2 or np.can_cast(x.dtype, target):
        return None
    lowest = int(np.iinfo(target).min)
    return site.again((x.cast(np.int64) - lowest) % (1 << 8 * target.itemsize) + lowest)


@FORMS.add("Softmax", "LogSoftmax")
def softmax_in_steps(site: Site, x: Value) -> Lowered:
    """Its own takes only float32, and its logarithm underflows."""
    if site.op_type == "Softmax" and x.dtype == np.float32:
        return None
    axes = [site.attributes.get("axis", -1)]
    shifted = x - x.reduce("Max", axes, keepdims=True)
    powers = site.g.op("Exp", shifted)
    total = powers.sum(axes, keepdims=True)
    return powers / total if site.op_type == "Softmax" else shifted - site.g.op("Log", total)


@FORMS.add("Concat")
def without_empty_parts(site: Site, *parts: Value) -> Lowered:
    kept = [part for part in parts if part.known_shape is None or part.shape[site.attributes["axis"]] != 0]
    return site.again(*kept) if 0 < len(kept) < len(parts) else None


@FORMS.add("HardSigmoid")
def hard_sigmoid_in_steps(site: Site, x: Value) -> Lowered:
    """It takes any product with one for a HardSwish, also that of a squeeze-and-excitation block."""
    return site.g.op("Clip", x * site.attributes.get("alpha", 0.2) + site.attributes.get("beta", 0.5), 0, 1)


@FORMS.add("Add")
def spread_before_adding(site: Site, a: Value, b: Value) -> Lowered:
    """It fuses an Add of two images into the Conv before it, which then cannot be the one that is broadcast."""

    def spread(x: Value, other: Value) -> Value:
        is_image = len(x.known_shape or ()) == len(other.known_shape or ()) > 2 and x.constant is None
        is_smaller = is_image and any(own == 1 != size for own, size in zip(x.shape, other.shape, strict=True))
        return x.expand(other.dims) if is_smaller and x.dtype == np.float32 and other.constant is None else x

    spread_inputs = spread(a, b), spread(b, a)
    return None if spread_inputs == (a, b) else site.again(*spread_inputs)


@FORMS.add("Softplus")
def softplus_without_overflow(site: Site, x: Value) -> Lowered:
    return site.g.op("Relu", x) + site.again(-site.g.op("Abs", x))[0]


@FORMS.add("Clip")
def crossed_bounds(site: Site, x: Value, low: Value | None = None, high: Value | None = None) -> Lowered:
    if low is None or high is None or low.constant is None or high.constant is None or low.constant <= high.constant:
        return None
    return site.g.op("Min", site.g.op("Max", x, low), high)


@FORMS.add(ANY_OPERATOR)
def plain_tensors(site: Site, *inputs: Value | None) -> None:
    if any(spec.dtype == np.uint64 for spec in site.results):
        raise NoFormError("it has no uint64")
    reduced = [x.spec for x in inputs[:1] if x is not None and site.op_type.startswith("Reduce")]
    if site.op_type != "Identity" and any(0 in (spec.shape or ()) for spec in (*site.results, *reduced)):
        raise NoFormError("it fails on tensors that are always empty")


FORMS.add(ANY_OPERATOR)(common.refusing_origins(_REFUSED_ORIGINS))
FORMS.add(*_REFUSED_SETTINGS)(common.refusing_settings(_REFUSED_SETTINGS))


def run(path: Path, inputs: Mapping[str, Array]) -> list[Array]:
    import cv2

    net = cv2.dnn.readNetFromONNX(str(path))
    for name, array in inputs.items():
        net.setInput(array, name)
    return list(net.forward([value.name or "" for value in load_onnx(path).graph.outputs]))


OPENCV = Runtime("OpenCV", FORMS, common.COMMON_OPERATORS.union(("BitwiseAnd", "BitwiseOr", "BitwiseXor")), run)
