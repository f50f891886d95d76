"""What opsets before 21 say in another way. Each table is for the opsets below its key."""

import math
from collections import defaultdict

import numpy as np

from devplace.graph import Value, branch, loop
from devplace.lowering.forms import Forms, Lowered, Site

BEFORE: defaultdict[int, Forms] = defaultdict(Forms)


@BEFORE[21].add("GroupNormalization")
def group_normalization(site: Site, x: Value, scale: Value, bias: Value) -> Lowered:
    count, epsilon = site.attributes["num_groups"], site.attributes.get("epsilon")
    groups, ones = x.reshape([x.dim(0), count, x.size(1) // count]), np.ones(count, x.dtype)
    normal = site.g.op("InstanceNormalization", groups, ones, ones * 0, epsilon=epsilon).reshape_like(x)
    return normal * scale.with_rank(x.rank - 1) + bias.with_rank(x.rank - 1)


@BEFORE[20].add("Gelu")
def gelu(site: Site, x: Value) -> Lowered:
    if site.attributes.get("approximate") == "tanh":
        return x * (site.g.op("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5
    return x * (site.g.op("Erf", x / math.sqrt(2)) + 1) * 0.5


@BEFORE[18].add("Mish")
def mish(site: Site, x: Value) -> Lowered:
    return x * site.g.op("Tanh", site.g.op("Softplus", x))


@BEFORE[18].add("Split")
def split_by_sizes(site: Site, x: Value, *_: Value) -> Lowered:
    if (count := site.attributes.get("num_outputs")) is None:
        return None
    length = x.dim(site.attributes.get("axis", 0))
    part = (length + count - 1) // count
    return site.again(x, site.g.sizes([*[part] * (count - 1), length - part * (count - 1)]), num_outputs=None)


@BEFORE[18].add("Pad")
def pad_every_axis(site: Site, x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None) -> Lowered:
    if axes is None or axes.constant is None:
        return None
    named = [x.axis(axis) for axis in axes.constant.tolist()]
    places = [
        side * len(named) + named.index(axis) if axis in named else 2 * len(named)
        for side in (0, 1)
        for axis in range(x.rank)
    ]
    return site.again(x, site.g.concat([pads, [0]]).gather(places), fill)


@BEFORE[18].add("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bit_by_bit(site: Site, a: Value, b: Value) -> Lowered:
    places = np.arange(a.dtype.itemsize * 8, dtype=np.uint64)

    def bits(x: Value) -> Value:
        return (site.g.op("BitShift", x.cast(np.uint64).unsqueeze(-1), places, direction="RIGHT") % 2).cast(np.bool_)

    combined = site.g.op(site.op_type.removeprefix("Bitwise"), bits(a), bits(b)).cast(np.int64)
    return (combined @ (1 << places).astype(np.int64)[:, None]).squeeze(-1).cast(a.dtype)


@BEFORE[18].add("BitwiseNot")
def complement(site: Site, x: Value) -> Lowered:
    return (-1 - x.cast(np.int64)).cast(x.dtype)


@BEFORE[18].add("ScatterElements")
def scatter_extremes(site: Site, *inputs: Value) -> Lowered:
    return scatter_by_sorting(site, *inputs) if site.attributes.get("reduction") in ("max", "min") else None


@BEFORE[17].add("LayerNormalization")
def layer_normalization(site: Site, x: Value, scale: Value, bias: Value | None = None) -> Lowered:
    axes = range(x.axis(site.attributes.get("axis", -1)), x.rank)
    wide = x if x.dtype == np.float64 else x.cast(np.float32)
    mean = wide.reduce("Mean", axes, keepdims=True)
    centred = wide - mean
    variance = (centred * centred).reduce("Mean", axes, keepdims=True)
    deviation = site.g.op("Sqrt", variance + site.attributes.get("epsilon", 1e-5))
    y = (centred / deviation).cast(x.dtype) * scale
    return y if bias is None else y + bias, mean.cast(np.float32), (1 / deviation).cast(np.float32)


@BEFORE[16].add("ScatterElements")
def scatter_by_sorting(site: Site, data: Value, indices: Value, updates: Value) -> Lowered:
    """Sort the updates by their place, combine each run in steps that double, and write the last of each run."""
    g, how, axis = site.g, site.attributes.get("reduction", "none"), data.axis(site.attributes.get("axis", 0))
    if how == "none":
        return None
    if 0 in updates.shape:
        return data
    count, size = g.scalar(updates.dim(axis)), g.scalar(data.dim(axis))
    indices = g.where(indices < 0, indices.cast(np.int64) + size, indices.cast(np.int64))
    indices, order = g.ops("TopK", indices, count.ravel(), outputs=2, axis=axis)
    places = g.range(count)

    def is_in_run_with(partners: Value) -> Value:
        exists = ((partners >= 0) & (partners < count)).with_rank(data.rank - axis)
        return exists & indices.equal(indices.gather(partners % g.op("Max", count, 1), axis))

    def combine(_: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        totals, reach = state
        combined = g.op(how.title(), totals, totals.gather(g.op("Max", places - reach, 0), axis))
        totals = g.refine(g.where(is_in_run_with(places - reach), combined, totals), totals.shape)
        return reach * 2 < count, [totals, reach * 2], []

    state = [g.op("GatherElements", updates, order, axis=axis), g.scalar(1)]
    if count.constant is None:
        state = loop(g, combine, state, condition=count > 1)
    for _ in range(0 if count.constant is None else (count.constant.item() - 1).bit_length()):
        state = combine(count, state)[1]
    # All but the last of each run go to a spare row.
    spare = g.full([1 if place == axis else dim for place, dim in enumerate(data.dims)], 0, data.dtype)
    padded, targets = g.concat([data, spare], axis), g.where(is_in_run_with(places + 1), size, indices)
    results = g.op(how.title(), g.op("GatherElements", padded, targets, axis=axis), state[0])
    return site.again(padded, targets, results, reduction=None)[0].slice(axis, 0, -1)


@BEFORE[15].add("Shape")
def whole_shape(site: Site, x: Value) -> Lowered:
    start, end = site.attributes.get("start", 0), site.attributes.get("end")
    return None if (start, end) == (0, None) else site.g.op("Shape", x).slice(0, start, end)


@BEFORE[15].add("CastLike")
def cast_like(site: Site, x: Value, other: Value) -> Lowered:
    return x.cast(other.dtype)


@BEFORE[14].add("Reshape")
def reshape_to_nothing(site: Site, x: Value, target: Value) -> Lowered:
    """Without `allowzero`, a 0 in the target keeps a size. It is only there when `x` is empty."""
    g = site.g
    if not site.attributes.get("allowzero"):
        return None
    if target.constant is not None and target.constant.all():
        return site.again(allowzero=None)
    is_empty = g.op("Size", x).equal(0)
    return branch(is_empty, lambda: [g.full(g.op("Max", target, 0), 0, x.dtype)], lambda: site.again(allowzero=None))


@BEFORE[14].add("HardSwish")
def hard_swish(site: Site, x: Value) -> Lowered:
    return x * site.g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@BEFORE[14].add("Trilu")
def triangle(site: Site, x: Value, diagonal: Value | None = None) -> Lowered:
    g = site.g
    beyond = g.range(x.dim(-1)) - g.range(x.dim(-2)).unsqueeze(1) - (0 if diagonal is None else diagonal)
    return g.where(beyond >= 0 if site.attributes.get("upper", 1) else beyond <= 0, x, 0)


@BEFORE[14].add("Add", "Sub", "Mul", "Div")
def on_words(site: Site, a: Value, b: Value) -> Lowered:
    is_short = a.dtype.kind in "iu" and a.dtype.itemsize < 4
    return site.again(a.cast(np.int32), b.cast(np.int32))[0].cast(a.dtype) if is_short else None


@BEFORE[14].add("Relu")
def integer_relu(site: Site, x: Value) -> Lowered:
    return site.g.op("Max", x, 0) if x.dtype.kind == "i" else None
