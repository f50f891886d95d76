"""Intel's OpenVINO, on the CPU. It holds float64 as float32 and int64 as int32, and every rank must be known."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from devplace.graph import Value, branch
from devplace.lowering.forms import ANY_OPERATOR, Forms, Lowered, NoFormError, Site
from devplace.lowering.older_forms import cast_like
from devplace.lowering.rebuilding import Rebuilder
from devplace.lowering.runtimes import common
from devplace.lowering.runtimes.integer_rounding import quantize_by_table, round_by_table, transpose_first
from devplace.lowering.runtimes.recurrence import without_lengths
from devplace.lowering.targets import Runtime
from devplace.tensors import Array

FORMS = Forms()

_INT32 = np.iinfo(np.int32)
_LONGEST_STABLE_SORT = 46_000  # Its square fits an int32.
_EXACT_BYTE_PRODUCTS = 256  # Their sum fits a float32.
_REFUSED_ORIGINS = {
    "*Rowwise*Quantized* *Fused8BitRowwise* *8BitRowwiseSparse": "its 32-bit integers cannot hold the bits of a float",
    "IndexHash": "it has no 64-bit integers",
    "CTCBeamSearchDecoder": "it mixes up the shapes inside such a Loop",
}
_REFUSED_SETTINGS = {
    "Pad": "mode=wrap",
    "Resize": "axes=* antialias=1 exclude_outside=1 *=tf_crop_and_resize *=half_pixel_symmetric *_policy=not_*",
    "Unique": "sorted=0",
}

FORMS.add("Cast")(round_by_table)
FORMS.add("Transpose")(transpose_first)
FORMS.add("Div")(quantize_by_table)
FORMS.add("GatherElements")(common.gather_from_a_corner)
FORMS.add("GridSample", "Col2Im")(common.images_only)
FORMS.add("LSTM", "GRU")(without_lengths)
FORMS.add("CastLike")(cast_like)
FORMS.add("Split")(common.split_by_slices)
FORMS.add("Dropout")(common.inference_dropout)
FORMS.add("Loop")(common.unrolled)
FORMS.add("Loop")(common.guarded_loop)


@FORMS.add("If")
def branches_of_one_rank(site: Site, condition: Value) -> Lowered:
    g, graphs = site.g, [site.attributes[name] for name in ("then_branch", "else_branch")]
    shapes = [[value.shape for value in graph.outputs] for graph in graphs]
    if all(spec.shape is not None for spec in site.results) or any(shape is None for row in shapes for shape in row):
        return None
    assert isinstance(g, Rebuilder)
    ranks = [max(map(len, pair)) for pair in zip(*shapes, strict=True)]
    site.warnings.append("a value whose rank differs between two branches has the higher rank, with leading axes of 1")

    def build(side: int) -> list[Value]:
        return [x.unsqueeze(*range(rank - x.rank)) for x, rank in zip(g.inline(graphs[side]), ranks, strict=True)]

    return branch(condition, lambda: build(0), lambda: build(1))


@FORMS.add("RoiAlign", "MaxRoiPool")
def boxes_of_known_width(site: Site, x: Value, boxes: Value, *rest: Value) -> Lowered:
    """Its own inference loses the width behind a NonZero or a Loop."""
    width = 4 if site.op_type == "RoiAlign" else 5
    return site.again(x, site.g.op("Reshape", boxes.ravel(), [-1, width]), *rest)


@FORMS.add("LSTM")
def no_peepholes(site: Site, *inputs: Value | None) -> None:
    if len(inputs) > 7:
        raise NoFormError("it ignores the peepholes of an LSTM")


@FORMS.add("NonMaxSuppression")
def strict_overlap(site: Site, *inputs: Value | None) -> Lowered:
    """It also suppresses a box whose overlap equals the threshold."""
    threshold = inputs[3] if len(inputs) > 3 else None
    if threshold is None or threshold.constant is None:
        return None
    above = np.maximum(np.nextafter(threshold.constant, np.float32(2)), np.finfo(np.float32).tiny)
    return site.again(*inputs[:3], above, *inputs[4:])


@FORMS.add("NonMaxSuppression")
def grouped_detections(site: Site, boxes: Value, scores: Value, *limits: Value | None) -> Lowered:
    """It sorts the boxes of all images and classes together by their score."""
    [kept] = site.again()
    if scores.shape[:2] == (1, 1):
        return kept
    groups = kept.gather(0, 1) * site.g.scalar(scores.dim(1)) + kept.gather(1, 1)
    return kept.gather(site.g.ops("TopK", groups, site.g.sizes([kept.dim(0)]), outputs=2, largest=0)[1])


@FORMS.add("TopK")
def stable_top(site: Site, x: Value, count: Value) -> Lowered:
    """Among equal elements, it takes any and in any order. ONNX takes the first ones, in their order."""
    g, axis = site.g, x.axis(site.attributes.get("axis", -1))
    if count.constant is not None and count.constant.item() > _LONGEST_STABLE_SORT:
        raise NoFormError(f"it cannot keep the order of equal values in a sort of more than {_LONGEST_STABLE_SORT:,}")

    def lowest_first(keys: Value) -> list[Value]:
        return g.ops("TopK", keys, count, outputs=2, axis=axis, largest=0)

    def counted(flags: Value) -> Value:
        return g.op("CumSum", flags.cast(np.int64), axis)

    length, wanted = g.scalar(x.dim(axis)), g.scalar(count)
    places = g.range(x.dim(axis)).with_rank(x.rank - axis)
    is_partial = count.elements != (x.shape[axis],)
    if is_partial:
        last = common.padded(site.again()[0], axis).gather(g.op("Max", count - 1, 0), axis)
        is_better, is_tied = x > last if site.attributes.get("largest", 1) else x < last, x.equal(last)
        room = wanted - is_better.cast(np.int64).sum([axis], keepdims=True)
        places = lowest_first(g.where(is_better | (is_tied & (counted(is_tied) <= room)), places, length))[1]
        x = g.op("GatherElements", x, places, axis=axis)
    values, order = site.again(x, count)
    runs = counted(~values.equal(values.gather(g.op("Max", g.range(count) - 1, 0), axis)))
    order = g.op("GatherElements", order, lowest_first(runs * wanted + order)[1], axis=axis)
    return values, g.op("GatherElements", places, order, axis=axis) if is_partial else order


@FORMS.add("Div")
def exact_quotient(site: Site, a: Value, b: Value) -> Lowered:
    """It divides integers in float32. The remainder is exact, and corrects that."""
    g = site.g
    if a.dtype.kind != "i" or a.dtype.itemsize < 4 or a.elements is not None:
        return None
    size, divisor = g.op("Abs", a), g.op("Abs", b)
    quotient = size // divisor
    quotient = quotient + (size - quotient * divisor) // divisor
    rest = size - quotient * divisor
    quotient = quotient - (rest < 0).cast(a.dtype) + (rest >= divisor).cast(a.dtype)
    return g.where((a < 0).equal(b < 0), quotient, 0 - quotient)


@FORMS.add("Abs")
def exact_size(site: Site, x: Value) -> Lowered:
    return site.g.op("Max", x, 0 - x) if x.dtype.kind == "i" else None


@FORMS.add("Mod")
def exact_remainder(site: Site, a: Value, b: Value) -> Lowered:
    if a.dtype.kind != "i" or a.dtype.itemsize < 4:
        return None
    rest = a - a // b * b
    has_other_sign = ~(rest < 0).equal(b < 0) & ~rest.equal(0)
    return rest if site.attributes.get("fmod") else rest + has_other_sign.cast(a.dtype) * b


@FORMS.add("MatMulInteger")
def exact_products(site: Site, a: Value, b: Value, *zero_points: Value | None) -> Lowered:
    length = a.shape[-1]
    if not isinstance(length, int) or length <= _EXACT_BYTE_PRODUCTS:
        return None
    runs = ((start, start + _EXACT_BYTE_PRODUCTS) for start in range(0, length, _EXACT_BYTE_PRODUCTS))
    first, *rest = (site.again(a.slice(-1, *run), b.slice(-2, *run), *zero_points)[0] for run in runs)
    return sum(rest, first)


@FORMS.add("Gather")
def gather_of_nothing(site: Site, x: Value, indices: Value) -> Lowered:
    """With no index at all, it crashes."""
    if (result := site.results[0]).nbytes == 0:
        return site.g.constant(np.zeros(result.shape, result.dtype))
    if x.known_shape is None or x.rank != 1 or not common.dynamic_axes(indices):
        return None
    table = common.padded(x, 0) if common.dynamic_axes(x) else x
    places = indices.ravel()
    places = places if table is x else site.g.where(places < 0, places - 1, places)
    return site.again(table, common.padded(places, 0))[0].slice(0, 0, -1).reshape_like(indices)


@FORMS.add("Range")
def range_of_nothing(site: Site, start: Value, limit: Value, step: Value) -> Lowered:
    """Where the step leads away from the limit, it counts all the same."""
    if step.constant is not None and start.elements == (0,) and limit.elements is not None and step.constant > 0:
        return None
    return site.again(start, site.g.where((limit > start).equal(step > 0), limit, start), step)


@FORMS.add("Conv", "ConvTranspose")
def fixed_kernel(site: Site, x: Value, w: Value, *_: Value) -> None:
    if common.dynamic_axes(w):
        raise NoFormError("it needs the shape of a convolution's weight to be fixed")


@FORMS.add("ConvTranspose")
def own_kernel(site: Site, x: Value, w: Value, *bias: Value) -> Lowered:
    """A weight that a Conv reads too is laid out for only one of them."""
    return None if w.constant is None else site.again(x, site.g.constant(w.constant, name=w.ir.name), *bias)


@FORMS.add("Flatten")
def flatten_of_nothing(site: Site, x: Value) -> Lowered:
    """It takes a size of 0 for the input's size."""
    axis = site.attributes.get("axis", 1)
    if common.dynamic_axes(x) in ([], [0]) and axis == 1:
        return None
    return site.g.op("Reshape", x, site.g.sizes([x.size(0, axis), x.size(axis)]), allowzero=1)


@FORMS.add(ANY_OPERATOR)
def computed_empties(site: Site, *inputs: Value | None) -> Lowered:
    """It reads an empty constant as a scalar."""

    def computed(x: Value | None) -> Value | None:
        if x is None or x.constant is None or x.constant.size or site.op_type in ("Reshape", "Resize", "Expand"):
            return x
        shape = x.constant.shape
        bounds = (site.g.constant(numbers, np.int64) for numbers in ([0] * len(shape), shape))
        return site.g.node("Slice", [site.g.constant(np.zeros(np.maximum(shape, 1), x.dtype)), *bounds], [], [x.spec])[
            0
        ]

    changed = list(map(computed, inputs))
    return None if changed == list(inputs) else common.with_inputs(site, changed)


@FORMS.add(ANY_OPERATOR)
def narrow_types(site: Site, *inputs: Value | None) -> None:
    values = [value for value in inputs if value is not None]
    if any(spec.shape is None for spec in site.results):
        raise NoFormError("it needs every rank to be known")
    if any(value.ir.is_graph_input() and 0 in (value.known_shape or ()) for value in values):
        raise NoFormError("it may crash on an input that is empty")
    for value in values if site.op_type not in ("Slice", "NonMaxSuppression", "Loop") else ():
        if value.dtype == np.int64 and value.constant is not None and np.any(np.abs(value.constant) > _INT32.max):
            raise NoFormError("it has no 64-bit integers")
        if value.dtype == np.int64 and value.ir.is_graph_input() and value.ir.graph is site.g.model.graph:
            site.warnings.append("int64 inputs must stay within the range of int32")
    if any(value.dtype == np.float64 and value.constant is None for value in values):
        is_rounded = site.op_type in ("Floor", "Ceil", "Round") or (
            site.op_type == "Cast" and site.results[0].dtype.kind != "f"
        )
        # Nothing builds on the last bit of a probability.
        if is_rounded and site.origin != "Int8Softmax":
            hint = ", so Int8 values would drift (`int8='qdq'` accepts that)" if site.origin.startswith("Int8") else ""
            raise NoFormError(f"it rounds in float32 what needs float64{hint}")
        is_softmax = site.origin == "Int8Softmax"
        site.warnings.append(
            "an Int8 probability may be one step off" if is_softmax else "float64 is only as exact as float32"
        )


FORMS.add(ANY_OPERATOR)(common.refusing_origins(_REFUSED_ORIGINS))
FORMS.add(*_REFUSED_SETTINGS)(common.refusing_settings(_REFUSED_SETTINGS))


def run(path: Path, inputs: Mapping[str, Array]) -> list[Array]:
    import openvino

    # On some processors, it would otherwise compute in bfloat16.
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    # It takes only writable arrays, and only one of NumPy's two names for int64.
    arrays = {name: array.copy().view(array.dtype.name) for name, array in inputs.items()}
    results = compiled({port: arrays[name] for port in compiled.inputs for name in port.get_names() & arrays.keys()})
    return [np.array(results[port]) for port in compiled.outputs]


_MORE_OPERATORS = "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Col2Im MaxRoiPool RandomNormalLike RandomUniformLike"
OPENVINO = Runtime("OpenVINO", FORMS, common.COMMON_OPERATORS.union(_MORE_OPERATORS.split()), run)
